#pragma once

#include <algorithm>
#include <functional>

#include "common/errors.h"
#include "common/files.h"
#include "ft/v1/fleet.pb.h"

namespace ft::server {

// A worker's side of the protocol, with no processes behind it.
class PaperWorker {
 public:
  PaperWorker(const std::string& name, int devices, const std::string& incarnation = "first") {
    report_.mutable_worker()->set_name(name);
    report_.set_incarnation(name + incarnation);
    for (int i = 0; i < devices; ++i) {
      report_.mutable_worker()->add_devices()->set_name(fmt::format("cuda:{}", i));
    }
  }

  const v1::ReportRequest& NextReport() {
    report_.set_number(report_.number() + 1);
    return report_;
  }

  // Takes the answer to the last report. Ranks that are no longer wanted stay until they are ended.
  void Accept(const v1::ReportResponse& response) {
    orders = response;
    auto& ranks = *report_.mutable_ranks();
    ranks.erase(
        std::remove_if(ranks.begin(), ranks.end(), std::mem_fn(&v1::RankReport::has_outcome)),
        ranks.end());
    for (v1::RankReport& rank : ranks) {
      rank.set_first_message(rank.first_message() + rank.messages_size());
      rank.clear_messages();
    }
    for (const v1::RankOrder& order : response.ranks()) {
      if (!order.has_task()) continue;
      task = order.task();
      v1::RankReport& rank = *report_.add_ranks();
      *rank.mutable_id() = order.id();
      rank.set_device(order.device());
    }
  }

  int ranks() const { return report_.ranks_size(); }
  void Leave() { report_.set_leaving(true); }

  // `rank` counts this worker's ranks, in the order in which they came.
  v1::TrainerMessage& Say(int rank = 0) { return *report_.mutable_ranks(rank)->add_messages(); }

  void Step(int step, int rank = 0) { Say(rank).mutable_event()->mutable_step()->set_step(step); }

  // Writes the folder too.
  fs::path Publish(v1::ArtifactEvent::Kind kind, int step) {
    fs::path folder = fs::path(task.attempt_dir()) / fmt::format("{}-{}", int{kind}, step);
    fs::create_directories(folder);
    WriteFileAtomically(folder / "weights", "0123456789");
    v1::ArtifactEvent& artifact = *Say().mutable_event()->mutable_artifact();
    artifact.set_kind(kind);
    artifact.set_step(step);
    artifact.set_path(folder);
    return folder;
  }

  void End(v1::Outcome::Kind kind, const std::string& message = "", int rank = 0) {
    report_.mutable_ranks(rank)->mutable_outcome()->set_kind(kind);
    report_.mutable_ranks(rank)->mutable_outcome()->set_message(message);
  }

  v1::ReportResponse orders;
  // The newest.
  v1::TrainerTask task;

 private:
  v1::ReportRequest report_;
};

}  // namespace ft::server
