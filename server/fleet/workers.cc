#include "server/fleet/workers.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <ranges>

#include "common/text.h"
#include "server/fleet/orders.h"
#include "server/jobs/refusal.h"

namespace ft::server {
namespace {

constexpr double kSettlingSeconds = 3;
// A lost worker stays listed for this long, so that people and alerts notice it.
constexpr double kForgetSeconds = 3600;

bool SameDevices(const v1::Worker& a, const v1::Worker& b) {
  return std::ranges::equal(a.devices(), b.devices(), [](const auto& x, const auto& y) {
    return x.name() == y.name() && x.model() == y.model();
  });
}

}  // namespace

Workers::Workers(Context& context, Attempts& attempts) : context_(context), attempts_(attempts) {
  for (v1::Worker& worker : context_.store.Workers()) {
    worker.clear_connected();
    members_[worker.name()].info = worker;
  }
}

Workers::Member& Workers::Admit(const v1::ReportRequest& request) {
  const std::string& name = request.worker().name();
  if (name.empty() || name.size() > 255 || request.incarnation().empty()) {
    throw Refusal(grpc::INVALID_ARGUMENT,
                  "a worker needs a name of 1 to 255 bytes, and an incarnation");
  }
  Member& member = members_[name];
  if (member.earlier_incarnations.contains(request.incarnation())) {
    throw Refusal(grpc::FAILED_PRECONDITION,
                  "a newer worker has taken the name {}; give each its own --name", name);
  }
  if (member.incarnation != request.incarnation()) {
    member.earlier_incarnations.insert(std::exchange(member.incarnation, request.incarnation()));
    attempts_.LoseRanks(name, member.incarnation, fmt::format("worker {} restarted", name));
    context_.reschedule = true;
  } else if (request.number() <= member.last_report) {
    throw Refusal(grpc::ABORTED, "a later report has overtaken this one");
  }
  member.last_report = request.number();
  member.silent_seconds = 0;
  member.lost = false;
  member.leaving = request.leaving();

  const bool changed = !member.info.connected() || !SameDevices(member.info, request.worker());
  member.info.set_name(name);
  member.info.set_connected(true);
  *member.info.mutable_devices() = request.worker().devices();
  if (changed) {
    spdlog::info("worker {} offers {} devices", Printable(name), member.info.devices_size());
    context_.store.SaveWorker(member.info);
    context_.reschedule = true;
  }
  return member;
}

v1::ReportResponse Workers::Report(const v1::ReportRequest& request) {
  Member& member = Admit(request);
  const std::string& name = request.worker().name();
  if (member.leaving) Evict(name, fmt::format("worker {} is shutting down", name));

  std::set<std::string> occupied;
  for (const v1::RankReport& rank : request.ranks()) {
    attempts_.Accept(member.incarnation, rank);
    if (!rank.has_outcome() && !rank.device().empty()) occupied.insert(rank.device());
  }
  if (occupied != member.occupied) context_.reschedule = true;
  member.occupied = std::move(occupied);

  v1::ReportResponse orders = MakeOrders(context_, attempts_.JobsOn(name), request);
  if (member.leaving && orders.ranks().empty() &&
      std::ranges::all_of(request.ranks(), &v1::RankReport::has_outcome)) {
    Forget(name);
  }
  return orders;
}

void Workers::Evict(const std::string& name, const std::string& reason) {
  context_.reschedule = true;
  for (const JobPtr& record : attempts_.JobsOn(name)) {
    attempts_.Stop(*record, v1::StateEvent::QUEUED, reason);
  }
}

void Workers::Forget(const std::string& name) {
  v1::Worker& info = members_.at(name).info;
  info.clear_connected();
  // A drained machine must still be drained when it comes back from repair.
  if (info.drained()) return;
  context_.store.RemoveWorker(name);
  members_.erase(name);
}

void Workers::GiveUp(const std::string& name, const std::string& reason) {
  const auto found = members_.find(name);
  if (found == members_.end()) return;
  spdlog::warn("{}", Printable(reason));
  found->second.lost = true;
  found->second.info.clear_connected();
  attempts_.LoseRanks(name, "", reason);
  context_.reschedule = true;
}

void Workers::Age(double seconds) {
  std::vector<std::string> forgotten;
  for (auto& [name, member] : members_) {
    member.silent_seconds += seconds;
    if (member.silent_seconds < context_.policy.worker_timeout_seconds) continue;
    if (!member.lost) {
      GiveUp(name, fmt::format("worker {} was silent for {}", name,
                               FormatDuration(member.silent_seconds)));
    }
    if (member.silent_seconds > kForgetSeconds) forgotten.push_back(name);
  }
  for (const std::string& name : forgotten) Forget(name);
}

void Workers::Drain(const std::string& name, bool drained) {
  const auto found = members_.find(name);
  if (found == members_.end()) {
    throw Refusal(grpc::NOT_FOUND, "there is no worker {}; `ftctl workers` lists them", name);
  }
  found->second.info.set_drained(drained);
  context_.store.SaveWorker(found->second.info);
  context_.reschedule = true;
  if (drained) Evict(name, fmt::format("worker {} was drained", name));
}

v1::Worker Workers::Describe(const Member& member) const {
  v1::Worker worker = member.info;
  for (const JobPtr& record : attempts_.JobsOn(worker.name())) {
    if (!HoldsDevices(*record)) continue;
    for (const Attempt::Rank& rank : record->attempt().ranks()) {
      if (rank.worker() != worker.name() || rank.has_outcome()) continue;
      for (v1::Device& device : *worker.mutable_devices()) {
        if (device.name() == rank.device()) device.set_job(record->job().id());
      }
    }
  }
  return worker;
}

bool Workers::Settling() const {
  return std::ranges::any_of(members_ | std::views::values, [](const Member& member) {
    return member.incarnation.empty() && !member.info.drained() && !member.lost &&
           member.silent_seconds < kSettlingSeconds;
  });
}

bool Workers::AnyHandingOver() const {
  return std::ranges::any_of(members_ | std::views::values, [](const Member& member) {
    return member.leaving && member.info.connected();
  });
}

}  // namespace ft::server
