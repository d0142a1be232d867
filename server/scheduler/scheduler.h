#pragma once

// Decides which jobs start and which make way, as a pure function of the queue and the devices.
//
//  1. Jobs are served by their place: priority, then arrival.
//  2. A job gets all its devices at once, and all of one model. They are on one machine if any
//     machine is large enough, and otherwise on as few as are free.
//  3. A job that cannot start holds nothing back, so later jobs fill the gaps.
//  4. A job waits only for jobs ahead of it. Once later ones are all that is in its way, they are
//     preempted. That serves priorities, and keeps small jobs from starving a large one without
//     any guess at how long a job runs.

#include <span>
#include <vector>

#include "server/jobs/queue.h"

namespace ft::server {

// A worker's devices of one model.
struct Machine {
  // Machines of one pool have the same model of device. Pools are numbered from 0.
  int pool = 0;
  int devices = 0;
  int free = 0;
};

// Some of a machine's devices.
struct Share {
  int machine = 0;
  int devices = 0;
};

struct RunningJob {
  Place place;
  // It is on its way out already.
  bool stopping = false;
  std::vector<Share> shares;
};

struct Decisions {
  struct Start {
    Place job;
    std::vector<Share> shares;
  };
  struct Preemption {
    Place victim;
    Place for_job;
  };
  std::vector<Start> starts;
  std::vector<Preemption> preemptions;
};

// `queue` is in order. A job whose back-off lasts past `now` keeps its devices without starting.
Decisions Schedule(std::span<const QueuedJob> queue, std::vector<RunningJob> running,
                   std::span<const Machine> machines, double now);

// The most devices that one job could get.
int LargestJob(std::span<const Machine> machines);

}  // namespace ft::server
