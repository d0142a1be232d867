#pragma once

#include <prometheus/metric_family.h>

#include <vector>

#include "server/fleet/cluster.h"

namespace ft::server {

// Appends the metrics of the jobs, devices and queue in `census`.
void AddFamilies(const Census& census, std::vector<prometheus::MetricFamily>& families);

}  // namespace ft::server
