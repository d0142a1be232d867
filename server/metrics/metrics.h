#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "server/fleet/coordinator.h"

namespace ft::server {

// Prometheus metrics. The figures of jobs and devices are read from the cluster at each scrape, so
// they cost nothing in between, and a series ends with its subject. Any thread may call.
class Metrics {
 public:
  explicit Metrics(Coordinator& coordinator);
  ~Metrics();

  // A stream's length says nothing of latency, so it is not `timed`.
  void CountCall(std::string_view method, int status_code, double seconds, bool timed);

  // In Prometheus's text format.
  std::string Exposition() const;

 private:
  struct Calls;

  Coordinator& coordinator_;
  std::unique_ptr<Calls> calls_;
};

}  // namespace ft::server
