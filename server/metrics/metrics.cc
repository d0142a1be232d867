#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <array>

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

struct Metrics::Calls {
  prometheus::Registry registry;
  prometheus::Family<prometheus::Counter>& counts =
      prometheus::BuildCounter()
          .Name("ft_rpc_calls_total")
          .Help("Calls that have finished, by method and status.")
          .Register(registry);
  prometheus::Family<prometheus::Histogram>& durations =
      prometheus::BuildHistogram()
          .Name("ft_rpc_duration_seconds")
          .Help("How long calls took, streams aside.")
          .Register(registry);
  const prometheus::Histogram::BucketBoundaries buckets = {0.001, 0.0025, 0.005, 0.01, 0.025,
                                                           0.05,  0.1,    0.25,  1,    5};
};

Metrics::Metrics(Coordinator& coordinator)
    : coordinator_(coordinator), calls_(std::make_unique<Calls>()) {}

Metrics::~Metrics() = default;

void Metrics::CountCall(std::string_view method, int status_code, double seconds, bool timed) {
  const std::string name(method);
  calls_->counts.Add({{"method", name}, {"code", kStatusNames.at(status_code)}}).Increment();
  if (timed) calls_->durations.Add({{"method", name}}, calls_->buckets).Observe(seconds);
}

std::string Metrics::Exposition() const {
  std::vector<prometheus::MetricFamily> families = calls_->registry.Collect();
  AddFamilies(coordinator_.Call([](Cluster& cluster) { return cluster.TakeCensus(); }), families);
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace ft::server
