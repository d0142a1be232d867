#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <array>

#include "common/errors.h"
#include "server/metrics/families.h"

namespace ft::server {
namespace {

// gRPC's status codes, in order.
constexpr std::array kStatusNames = {
    "OK",        "CANCELLED",      "UNKNOWN",           "INVALID_ARGUMENT",   "DEADLINE_EXCEEDED",
    "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION",
    "ABORTED",   "OUT_OF_RANGE",   "UNIMPLEMENTED",     "INTERNAL",           "UNAVAILABLE",
    "DATA_LOSS", "UNAUTHENTICATED"};

}  // namespace

class Metrics::Collector : public prometheus::Collectable {
 public:
  explicit Collector(Coordinator& coordinator) : coordinator_(coordinator) {}

  void CountCall(const std::string& method, int status_code, double seconds, bool timed) {
    static const prometheus::Histogram::BucketBoundaries kBuckets = {
        0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5};
    calls_.Add({{"method", method}, {"code", kStatusNames.at(status_code)}}).Increment();
    if (timed) latency_.Add({{"method", method}}, kBuckets).Observe(seconds);
  }

  std::vector<prometheus::MetricFamily> Collect() const override {
    std::vector<prometheus::MetricFamily> families = registry_.Collect();
    try {
      AddFamilies(coordinator_.Call([](Cluster& cluster) { return cluster.TakeCensus(); }),
                  families);
    } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch)
      // The coordinator has logged why it cannot answer, and the counts of failed calls show it.
    }
    return families;
  }

 private:
  Coordinator& coordinator_;
  prometheus::Registry registry_;
  prometheus::Family<prometheus::Counter>& calls_ =
      prometheus::BuildCounter()
          .Name("ft_rpc_calls_total")
          .Help("Calls that have finished, by method and status.")
          .Register(registry_);
  prometheus::Family<prometheus::Histogram>& latency_ =
      prometheus::BuildHistogram()
          .Name("ft_rpc_duration_seconds")
          .Help("How long calls took, streams aside.")
          .Register(registry_);
};

Metrics::Metrics(Coordinator& coordinator) : collector_(std::make_shared<Collector>(coordinator)) {}

Metrics::~Metrics() = default;

int Metrics::Listen(const MetricsListener& listener) {
  std::vector<std::string> options = {"num_threads", "2", "listening_ports", listener.address};
  if (!listener.tls_file.empty()) {
    options.back() += "s";
    options.insert(options.end(),
                   {"ssl_certificate", listener.tls_file, "ssl_protocol_version", "4"});
  }
  try {
    exposer_ = std::make_unique<prometheus::Exposer>(options);
  } catch (const std::exception&) {
    throw InputError("cannot serve metrics on {}; is that a HOST:PORT that is free?",
                     listener.address);
  }
  if (listener.admits) {
    exposer_->RegisterAuth(
        [admits = listener.admits](const std::string& /*user*/, const std::string& password) {
          return admits(password);
        });
  }
  exposer_->RegisterCollectable(collector_);
  return exposer_->GetListeningPorts().front();
}

void Metrics::CountCall(std::string_view method, int status_code, double seconds, bool timed) {
  if (exposer_) collector_->CountCall(std::string(method), status_code, seconds, timed);
}

}  // namespace ft::server
