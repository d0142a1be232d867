#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "server/fleet/coordinator.h"

namespace prometheus {
class Exposer;
}

namespace ft::server {

struct MetricsListener {
  // HOST:PORT.
  std::string address;
  // The key and certificates, if it is to speak TLS.
  fs::path tls_file;
  // If set, says whether the password of a scrape's basic authentication is good.
  std::function<bool(const std::string& password)> admits;
};

// Prometheus metrics. The figures of jobs and devices are read from the cluster at each scrape, so
// they cost nothing in between, and a series ends with its subject.
class Metrics {
 public:
  explicit Metrics(Coordinator& coordinator);
  ~Metrics();

  // Serves /metrics until destruction. Returns the port.
  int Listen(const MetricsListener& listener);

  // Any thread may call. A stream's length says nothing of latency, so it is not `timed`.
  void CountCall(std::string_view method, int status_code, double seconds, bool timed);

 private:
  class Collector;
  std::shared_ptr<Collector> collector_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace ft::server
