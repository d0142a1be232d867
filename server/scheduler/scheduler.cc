#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

namespace ft::server {
namespace {

// A number of devices for each machine.
using Counts = std::vector<int>;

void AddShares(Counts& counts, const std::vector<Share>& shares, int sign) {
  for (const Share& share : shares) counts[share.machine] += sign * share.devices;
}

// One pass over the queue.
class Round {
 public:
  Round(std::vector<RunningJob> running, std::span<const Machine> machines) : machines_(machines) {
    for (int i = 0; i < std::ssize(machines); ++i) {
      pools_[machines[i].pool].push_back(i);
      free_.push_back(machines[i].free);
    }
    soon_ = free_;
    for (RunningJob& job : running) {
      if (job.stopping) {
        AddShares(soon_, job.shares, 1);
      } else {
        preemptible_.push_back(std::move(job));
      }
    }
    std::ranges::sort(preemptible_, std::less{}, &RunningJob::place);
  }

  void Serve(const QueuedJob& job, bool ready) {
    if (hopeless_sizes_.contains(job.gpus)) return;
    std::vector<Share> shares = Fit(job.gpus, free_);
    if (!shares.empty() && ready) decisions_.starts.push_back({job.place, shares});
    if (!shares.empty()) AddShares(free_, shares, -1);
    if (shares.empty()) shares = Fit(job.gpus, soon_);
    if (shares.empty() && ready && MakeWay(job)) shares = Fit(job.gpus, soon_);
    // A later job of this size has no more to choose from, and can preempt no more.
    if (shares.empty() && ready) hopeless_sizes_.insert(job.gpus);
    AddShares(soon_, shares, -1);
    // A job that waits counts on the devices being given up, and on free ones only for the rest.
    for (const Share& share : shares) {
      free_[share.machine] = std::min(free_[share.machine], soon_[share.machine]);
    }
  }

  Decisions Finish() { return std::move(decisions_); }

 private:
  // Where `gpus` of the `available` devices would go. Empty if nowhere.
  std::vector<Share> Fit(int gpus, const Counts& available) const {
    // The tightest machine, which keeps the roomy ones for large jobs.
    int best = -1;
    for (int i = 0; i < std::ssize(available); ++i) {
      if (available[i] >= gpus && (best < 0 || available[i] < available[best])) best = i;
    }
    if (best >= 0) return {{best, gpus}};

    for (const std::vector<int>& pool : pools_ | std::views::values) {
      int total = 0;
      int largest = 0;
      for (const int machine : pool) {
        total += available[machine];
        largest = std::max(largest, machines_[machine].devices);
      }
      if (largest < gpus && total >= gpus) return Spread(gpus, pool, available);
    }
    return {};
  }

  static std::vector<Share> Spread(int gpus, std::vector<int> pool, const Counts& available) {
    std::ranges::sort(pool, {},
                      [&](int machine) { return std::pair(-available[machine], machine); });
    std::vector<Share> shares;
    for (auto machine = pool.begin(); gpus > 0; ++machine) {
      shares.push_back({*machine, std::min(gpus, available[*machine])});
      gpus -= shares.back().devices;
    }
    return shares;
  }

  // Preempts jobs behind `job`, if that makes it fit. All are taken at first, and then each that is
  // not needed is spared, from the front of the line.
  bool MakeWay(const QueuedJob& job) {
    auto victim =
        std::ranges::upper_bound(preemptible_, job.place, std::less{}, &RunningJob::place);
    Counts room = soon_;
    for (auto later = victim; later != preemptible_.end(); ++later) {
      AddShares(room, later->shares, 1);
    }
    if (Fit(job.gpus, room).empty()) return false;
    while (victim != preemptible_.end()) {
      AddShares(room, victim->shares, -1);
      if (Fit(job.gpus, room).empty()) {
        AddShares(room, victim->shares, 1);
        decisions_.preemptions.push_back({.victim = victim->place, .for_job = job.place});
        victim = preemptible_.erase(victim);
      } else {
        ++victim;
      }
    }
    soon_ = std::move(room);
    return true;
  }

  std::span<const Machine> machines_;
  std::map<int, std::vector<int>> pools_;
  // The unclaimed devices that are free now, and those that are free once stopping jobs have gone.
  Counts free_;
  Counts soon_;
  // In order.
  std::vector<RunningJob> preemptible_;
  std::set<int> hopeless_sizes_;
  Decisions decisions_;
};

}  // namespace

Decisions Schedule(std::span<const QueuedJob> queue, std::vector<RunningJob> running,
                   std::span<const Machine> machines, double now) {
  Round round(std::move(running), machines);
  for (const QueuedJob& job : queue) round.Serve(job, job.ready_time <= now);
  return round.Finish();
}

int LargestJob(std::span<const Machine> machines) {
  std::map<int, int> pools;
  int largest = 0;
  for (const Machine& machine : machines) {
    largest = std::max(largest, pools[machine.pool] += machine.devices);
  }
  return largest;
}

}  // namespace ft::server
