#include "server/jobs/attempts.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "common/errors.h"
#include "common/text.h"

namespace ft::server {
namespace {

constexpr int kMaxBackoffDoublings = 6;

int Finality(State state) {
  constexpr std::array kOrder = {v1::StateEvent::STATE_UNSPECIFIED, v1::StateEvent::QUEUED,
                                 v1::StateEvent::PAUSED, v1::StateEvent::FAILED,
                                 v1::StateEvent::CANCELLED};
  return std::ranges::find(kOrder, state) - kOrder.begin();
}

bool AllRanksEnded(const Attempt& attempt) {
  return std::ranges::all_of(attempt.ranks(), &Attempt::Rank::has_outcome);
}

}  // namespace

Attempts::Attempts(Context& context, JobTable& table) : context_(context), table_(table) {
  for (const JobPtr& record : table_.running() | std::views::values) {
    for (const Attempt::Rank& rank : record->attempt().ranks()) {
      by_worker_[rank.worker()].insert(record);
    }
    // Only a delivery keeps a job running after its ranks, and a restart interrupted this one.
    if (AllRanksEnded(record->attempt())) {
      context_.effects.deliveries.push_back(
          {record->job().id(), record->attempt().result().path(), record->output_dir()});
    }
  }
}

std::vector<JobPtr> Attempts::JobsOn(const std::string& worker) const {
  const auto found = by_worker_.find(worker);
  if (found == by_worker_.end()) return {};
  return {found->second.begin(), found->second.end()};
}

void Attempts::Notify(const JobRecord& record) {
  for (const Attempt::Rank& rank : record.attempt().ranks()) {
    if (!rank.has_outcome()) context_.effects.ordered_workers.insert(rank.worker());
  }
}

void Attempts::Start(const JobPtr& record, const std::vector<Attempt::Rank>& ranks) {
  v1::Job& job = *record->mutable_job();
  job.set_attempt(job.attempt() + 1);
  if (!job.has_start_time()) *job.mutable_start_time() = ToTimestamp(context_.now);
  record->set_safe_time(context_.now);
  record->clear_told_too_large();
  record->mutable_attempt()->set_start_time(context_.now);
  for (const Attempt::Rank& rank : ranks) {
    *record->mutable_attempt()->add_ranks() = rank;
    by_worker_[rank.worker()].insert(record);
  }
  if (HoldsDevices(*record)) {
    ++context_.totals.starts;
    context_.totals.waited_seconds += context_.now - record->queued_time();
  }
  table_.Transition(record, v1::StateEvent::RUNNING,
                    job.attempt() > 1 ? fmt::format("attempt {}", job.attempt()) : "");
  Notify(*record);
}

void Attempts::Stop(JobRecord& record, State next, const std::string& reason) {
  if (Finality(next) <= Finality(record.attempt().stop().state())) return;
  v1::StateEvent& stop = *record.mutable_attempt()->mutable_stop();
  stop.set_state(next);
  stop.set_message(reason);
  table_.Log(record, v1::LogEvent::INFO, "stopping: " + reason);
  context_.reschedule = true;
  Notify(record);
}

void Attempts::Capture(JobRecord& record, v1::ArtifactEvent::Kind kind) {
  Attempt& attempt = *record.mutable_attempt();
  if (kind == v1::ArtifactEvent::TRACE) {
    attempt.set_traces(attempt.traces() + 1);
  } else {
    attempt.set_snapshots(attempt.snapshots() + 1);
  }
  context_.store.SaveJob(record);
  Notify(record);
}

void Attempts::EnforceTimeLimits() {
  for (const JobPtr& record : table_.running() | std::views::values) {
    const int64_t limit = record->time_limit_seconds();
    const double used = record->run_seconds() + context_.now - record->attempt().start_time();
    if (limit == 0 || used < limit) continue;
    Stop(*record, v1::StateEvent::FAILED,
         fmt::format("the time limit of {} was reached; `ftctl resume {}` goes on from here",
                     FormatDuration(limit), record->job().id()));
  }
}

void Attempts::Accept(const std::string& incarnation, const v1::RankReport& report) {
  const v1::RankId& id = report.id();
  const JobPtr record = table_.Find(id.job());
  if (!record) return;
  const int current = record->job().attempt();
  if (!record->has_attempt() || id.attempt() != current) {
    // It may have written more since its folder was cleared.
    if (report.has_outcome() && id.attempt() <= current) {
      table_.Discard(id.job(), context_.storage.Attempt(id.job(), id.attempt()));
    }
    return;
  }
  if (id.rank() < 0 || id.rank() >= record->attempt().ranks_size()) return;
  const Attempt::Rank& rank = record->attempt().ranks(id.rank());
  if (rank.incarnation() != incarnation || rank.has_outcome()) return;
  if (!report.messages().empty()) AcceptMessages(*record, report);
  if (report.has_outcome()) EndRank(record, id.rank(), report.outcome());
}

void Attempts::AcceptMessages(JobRecord& record, const v1::RankReport& report) {
  Attempt::Rank& rank = *record.mutable_attempt()->mutable_ranks(report.id().rank());
  std::vector<v1::Event> events;
  int64_t count = report.first_message();
  for (const v1::TrainerMessage& message : report.messages()) {
    if (++count <= rank.received()) continue;
    rank.set_received(count);
    v1::Event event = message.event();
    if (event.has_log()) {
      v1::LogEvent& log = *event.mutable_log();
      log.set_attempt(report.id().attempt());
      log.set_rank(report.id().rank());
      log.set_message(InUsersTerms(record, log.message()));
    } else if (report.id().rank() != 0 || event.has_state()) {
      continue;
    }
    if (message.has_pins()) {
      record.mutable_pins()->MergeFrom(message.pins());
    } else if (event.has_artifact()) {
      table_.Log(record, std::exchange(events, {}));
      AcceptArtifact(record, event.artifact());
    } else if (event.body_case() != v1::Event::BODY_NOT_SET) {
      events.push_back(std::move(event));
    }
  }
  table_.Log(record, std::move(events));
}

void Attempts::AcceptArtifact(JobRecord& record, v1::ArtifactEvent artifact) {
  const std::string& id = record.job().id();
  const fs::path folder = context_.storage.Attempt(id, record.job().attempt());
  const fs::path name = fs::path(artifact.path()).lexically_relative(folder);
  if (!IsPlainRelativePath(name.string())) {
    table_.Log(record, v1::LogEvent::ERROR,
               fmt::format("ignored the artifact {}, which is not in the attempt's folder",
                           artifact.path()));
    return;
  }
  if (artifact.kind() == v1::ArtifactEvent::RESULT) {
    *record.mutable_attempt()->mutable_result() = std::move(artifact);
    return;
  }
  if (artifact.kind() == v1::ArtifactEvent::CHECKPOINT) {
    record.set_safe_time(context_.now);
    record.clear_faults_in_a_row();
    int kept = 1;
    const std::vector<v1::Artifact> checkpoints = table_.Checkpoints(id);
    for (const v1::Artifact& older : checkpoints | std::views::reverse) {
      // The job comes to a step again only if it could not use that step's checkpoint.
      const bool replaced = older.step() >= artifact.step();
      if (replaced || ++kept > record.kept_checkpoints()) table_.Prune(id, older);
    }
  }
  table_.Commit(record, artifact, artifact.path());
}

void Attempts::LoseRanks(const std::string& worker, const std::string& spared,
                         const std::string& reason) {
  v1::Outcome lost;
  lost.set_kind(v1::Outcome::FAULTED);
  lost.set_message(reason);
  for (const JobPtr& record : JobsOn(worker)) {
    // Ending the last rank clears the attempt, and so ends the loop.
    for (int i = 0; i < record->attempt().ranks_size(); ++i) {
      const Attempt::Rank& rank = record->attempt().ranks(i);
      if (rank.worker() == worker && rank.incarnation() != spared && !rank.has_outcome()) {
        EndRank(record, i, lost);
      }
    }
  }
}

void Attempts::EndRank(const JobPtr& record, int rank, const v1::Outcome& outcome) {
  Attempt& attempt = *record->mutable_attempt();
  const bool failed =
      outcome.kind() != v1::Outcome::SUCCEEDED && outcome.kind() != v1::Outcome::STOPPED;
  if (failed && !IsSettled(attempt)) {
    const std::string message = outcome.message().empty() ? "no reason given" : outcome.message();
    attempt.set_first_fault(attempt.ranks_size() > 1 ? fmt::format("rank {}: {}", rank, message)
                                                     : message);
  }
  *attempt.mutable_ranks(rank)->mutable_outcome() = outcome;
  context_.store.SaveJob(*record);
  context_.reschedule = true;
  Notify(*record);
  if (AllRanksEnded(attempt)) Conclude(record);
}

void Attempts::Conclude(const JobPtr& record) {
  const Attempt attempt = record->attempt();
  const std::string& id = record->job().id();
  const v1::Outcome& leader = attempt.ranks(0).outcome();
  const auto rejecting = std::ranges::find(attempt.ranks(), v1::Outcome::REJECTED,
                                           [](const auto& rank) { return rank.outcome().kind(); });
  if (attempt.has_result() && !record->output_dir().empty()) {
    context_.effects.deliveries.push_back({id, attempt.result().path(), record->output_dir()});
  } else if (attempt.has_result()) {
    Delivered(id, "");
  } else if (leader.kind() == v1::Outcome::SUCCEEDED) {
    Finish(record, v1::StateEvent::SUCCEEDED, "");
  } else if (rejecting != attempt.ranks().end()) {
    Finish(record, v1::StateEvent::FAILED, InUsersTerms(*record, rejecting->outcome().message()));
  } else if (attempt.has_stop()) {
    if (!attempt.first_fault().empty()) {
      table_.Log(*record, v1::LogEvent::WARNING,
                 "the job may have stopped without a new checkpoint: " + attempt.first_fault());
    }
    Finish(record, attempt.stop().state(), attempt.stop().message());
  } else if (leader.kind() == v1::Outcome::STOPPED && attempt.first_fault().empty()) {
    Finish(record, v1::StateEvent::QUEUED, "the trainer was told to stop");
  } else {
    Retry(record);
  }
}

void Attempts::Retry(const JobPtr& record) {
  v1::Job& job = *record->mutable_job();
  const std::string fault = InUsersTerms(*record, record->attempt().first_fault());
  if (job.retries() >= record->max_retries()) {
    Finish(record, v1::StateEvent::FAILED,
           job.retries() == 0
               ? fault
               : fmt::format("gave up after {} attempts: {}", job.retries() + 1, fault));
    return;
  }
  const double delay = context_.policy.backoff_seconds *
                       (1 << std::min(record->faults_in_a_row(), kMaxBackoffDoublings));
  job.set_retries(job.retries() + 1);
  record->set_faults_in_a_row(record->faults_in_a_row() + 1);
  record->set_ready_time(context_.now + delay);
  ++context_.totals.retries;
  Finish(record, v1::StateEvent::QUEUED,
         fmt::format("retry {} of {} in {}: {}", job.retries(), record->max_retries(),
                     FormatDuration(delay), fault));
}

void Attempts::Delivered(const std::string& id, const std::string& error) {
  const JobPtr record = table_.FindUnended(id);
  if (!record || !record->attempt().has_result()) return;
  v1::ArtifactEvent result = record->attempt().result();
  const std::string stored = result.path();
  std::string message;
  if (!error.empty()) {
    message = fmt::format(
        "the result was not put in {}: {}. It is kept; get it with `ftctl download {} DIR`",
        record->output_dir(), error, id);
    table_.Log(*record, v1::LogEvent::WARNING, message);
  } else if (!record->output_dir().empty()) {
    result.set_path(record->output_dir());
  }
  record->mutable_job()->set_result_path(result.path());
  table_.Commit(*record, result, stored);
  Finish(record, v1::StateEvent::SUCCEEDED, message);
}

void Attempts::Finish(const JobPtr& record, State state, const std::string& message) {
  const std::string& id = record->job().id();
  for (const Attempt::Rank& rank : record->attempt().ranks()) {
    by_worker_[rank.worker()].erase(record);
    if (by_worker_[rank.worker()].empty()) by_worker_.erase(rank.worker());
  }
  record->set_run_seconds(record->run_seconds() + context_.now - record->attempt().start_time());
  record->clear_attempt();
  if (state == v1::StateEvent::QUEUED) record->set_requeue_cause(message);
  table_.Discard(id, context_.storage.Attempt(id, record->job().attempt()));
  table_.Transition(record, state, message);
}

std::string Attempts::InUsersTerms(const JobRecord& record, std::string message) const {
  return ReplaceAll(std::move(message), context_.storage.Inputs(record.job().id()).string() + "/",
                    kUploadPrefix);
}

}  // namespace ft::server
