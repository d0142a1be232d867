#pragma once

#include <cstdint>

namespace ft::server {

// A job's place in line: by priority, then by arrival. The lesser goes first.
struct Place {
  int32_t priority = 0;
  int64_t ticket = 0;

  friend bool operator<(const Place& a, const Place& b) {
    return a.priority != b.priority ? a.priority > b.priority : a.ticket < b.ticket;
  }
};

struct QueuedJob {
  Place place;
  int32_t gpus = 1;
  // When its back-off ends.
  double ready_time = 0;
};

}  // namespace ft::server
