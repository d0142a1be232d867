#pragma once

#include <vector>

#include "ft/v1/fleet.pb.h"
#include "server/jobs/context.h"

namespace ft::server {

// The ranks of `jobs` that the worker which sent `report` should be running, with a task for each
// that it lacks.
v1::ReportResponse MakeOrders(const Context& context, const std::vector<JobPtr>& jobs,
                              const v1::ReportRequest& report);

}  // namespace ft::server
