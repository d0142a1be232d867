#include "server/scheduler/scheduler.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <map>

namespace ft::server {
namespace {

// A cluster that carries out the scheduler's decisions.
struct Simulation {
  std::vector<Machine> machines;
  std::vector<QueuedJob> queue;
  std::vector<RunningJob> running;
  std::map<int64_t, int> gpus;

  void Submit(int priority, int size) {
    const int64_t ticket = std::ssize(gpus) + 1;
    gpus[ticket] = size;
    Enqueue({priority, ticket});
  }

  void Enqueue(const Place& place) {
    queue.push_back({.place = place, .gpus = gpus[place.ticket]});
    std::ranges::sort(queue, std::less{}, &QueuedJob::place);
  }

  RunningJob& Running(int64_t ticket) {
    return *std::ranges::find(running, ticket, [](const auto& job) { return job.place.ticket; });
  }

  Decisions Decide() {
    Decisions decisions = Schedule(queue, running, machines, 0);
    for (const auto& preemption : decisions.preemptions) {
      Running(preemption.victim.ticket).stopping = true;
    }
    for (const Decisions::Start& start : decisions.starts) {
      for (const Share& share : start.shares) machines[share.machine].free -= share.devices;
      running.push_back({.place = start.job, .shares = start.shares});
      std::erase_if(queue, [&](const auto& job) { return job.place.ticket == start.job.ticket; });
    }
    return decisions;
  }

  // A job that was stopping queues again. Any other has finished.
  void End(int64_t ticket) {
    const RunningJob job = Running(ticket);
    for (const Share& share : job.shares) machines[share.machine].free += share.devices;
    std::erase_if(running, [&](const auto& other) { return other.place.ticket == ticket; });
    if (job.stopping) Enqueue(job.place);
  }

  // Decides, and lets victims stop, until nothing more happens.
  void Settle() {
    for (int round = 0;; ++round) {
      RC_ASSERT(round < 200);
      Decide();
      const auto victim = std::ranges::find(running, true, &RunningJob::stopping);
      if (victim == running.end()) return;
      End(victim->place.ticket);
    }
  }

  // Whether `job` would fit if the running jobs behind it were gone. Written from the rules.
  bool FitsBesideThoseAhead(const QueuedJob& job) const {
    std::vector<Machine> rest = machines;
    for (const RunningJob& other : running) {
      if (other.place < job.place) continue;
      for (const Share& share : other.shares) rest[share.machine].free += share.devices;
    }
    std::map<int, int> free;
    std::map<int, int> largest;
    for (const Machine& machine : rest) {
      if (machine.free >= job.gpus) return true;
      free[machine.pool] += machine.free;
      largest[machine.pool] = std::max(largest[machine.pool], machine.devices);
    }
    return std::ranges::any_of(free, [&](const auto& pool) {
      return largest[pool.first] < job.gpus && pool.second >= job.gpus;
    });
  }
};

Simulation AnyCluster() {
  Simulation simulation;
  for (int count = *rc::gen::inRange(1, 6); count > 0; --count) {
    const int devices = *rc::gen::element(1, 2, 4, 8);
    simulation.machines.push_back({*rc::gen::element(0, 0, 1), devices, devices});
  }
  return simulation;
}

void DoAnything(Simulation& simulation) {
  if (simulation.running.empty() || *rc::gen::element(true, true, false)) {
    simulation.Submit(*rc::gen::element(0, 0, 1, 2), *rc::gen::element(1, 1, 2, 3, 4, 8, 12));
  } else {
    simulation.End((*rc::gen::elementOf(simulation.running)).place.ticket);
  }
}

RC_GTEST_PROP(Scheduler, StartsWholeJobsOnFreeDevicesOfOneModel, ()) {
  Simulation simulation = AnyCluster();
  for (int step = 0; step < 40; ++step) {
    DoAnything(simulation);
    for (const auto& [job, shares] : simulation.Decide().starts) {
      const int pool = simulation.machines[shares.front().machine].pool;
      int devices = 0;
      for (const Share& share : shares) {
        RC_ASSERT(share.devices > 0);
        RC_ASSERT(simulation.machines[share.machine].pool == pool);
        devices += share.devices;
      }
      RC_ASSERT(devices == simulation.gpus[job.ticket]);
      for (const Machine& machine : simulation.machines) {
        RC_ASSERT(machine.free >= 0);
        if (machine.pool == pool && machine.devices >= devices) RC_ASSERT(shares.size() == 1U);
      }
    }
  }
}

RC_GTEST_PROP(Scheduler, PreemptsOnlyLaterJobsAndOnlyAsManyAsANewJobNeeds, ()) {
  Simulation simulation = AnyCluster();
  for (int step = 0; step < 40; ++step) {
    DoAnything(simulation);
    simulation.Settle();
    simulation.Submit(*rc::gen::inRange(0, 4), *rc::gen::inRange(1, 13));
    const auto victims = [&, ticket = std::ssize(simulation.gpus)](const Decisions& decisions) {
      std::vector<int64_t> tickets;
      for (const auto& [victim, for_job] : decisions.preemptions) {
        RC_ASSERT(for_job < victim);
        if (for_job.ticket == ticket) tickets.push_back(victim.ticket);
      }
      return tickets;
    };
    const Simulation before = simulation;
    const std::vector<int64_t> chosen = victims(simulation.Decide());
    RC_ASSERT(victims(simulation.Decide()).empty());
    for (const int64_t spared : chosen) {
      Simulation without = before;
      for (const int64_t victim : chosen) without.Running(victim).stopping = victim != spared;
      RC_ASSERT(!victims(without.Decide()).empty());
    }
  }
}

// So no job starves, no priority is inverted, and no device idles while a job could use it.
RC_GTEST_PROP(Scheduler, LeavesAJobWaitingOnlyForJobsAheadOfIt, ()) {
  Simulation simulation = AnyCluster();
  for (int step = 0; step < 40; ++step) {
    DoAnything(simulation);
    simulation.Settle();
    for (const QueuedJob& job : simulation.queue) RC_ASSERT(!simulation.FitsBesideThoseAhead(job));
  }
}

TEST(Scheduler, SmallJobsFillAGapAndGiveItBack) {
  Simulation simulation{.machines = {{0, 4, 4}}};
  for (const int gpus : {2, 4, 1, 1}) simulation.Submit(0, gpus);
  EXPECT_EQ(simulation.Decide().starts.size(), 3);
  simulation.End(1);
  simulation.Submit(0, 1);
  const Decisions decisions = simulation.Decide();
  EXPECT_EQ(decisions.preemptions.size(), 2);
  EXPECT_TRUE(decisions.starts.empty());
  simulation.End(3);
  simulation.End(4);
  EXPECT_EQ(simulation.Decide().starts.at(0).job.ticket, 2);
}

TEST(Scheduler, SparesEveryJobThatItCan) {
  Simulation simulation{.machines = {{0, 5, 5}}};
  for (const int gpus : {4, 1}) simulation.Submit(0, gpus);
  simulation.Decide();
  simulation.Submit(1, 4);
  const Decisions decisions = simulation.Decide();
  ASSERT_EQ(decisions.preemptions.size(), 1);
  EXPECT_EQ(decisions.preemptions[0].victim.ticket, 1);
}

TEST(Scheduler, AJobInBackOffKeepsItsDevices) {
  Simulation simulation{.machines = {{0, 3, 3}}};
  for (const int gpus : {2, 2, 1}) simulation.Submit(0, gpus);
  simulation.queue[0].ready_time = 1;
  const Decisions decisions = simulation.Decide();
  ASSERT_EQ(decisions.starts.size(), 1);
  EXPECT_EQ(decisions.starts[0].job.ticket, 3);
}

}  // namespace
}  // namespace ft::server
