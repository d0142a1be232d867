#pragma once

#include <vector>

#include "worker/plan/plan.h"

namespace ft::plan {

// What a step's kernels take, with every weight at hand.
struct ComputeTime {
  // By unit, for one micro-batch. The head's are all in `backward`.
  std::vector<double> forward;
  std::vector<double> backward;
  double update = 0;
  // Of one micro-batch.
  double kernels = 0;

  double OfMicroBatch() const;
};

// For micro-batches of `tokens`, of which a step has several if it is `accumulating`.
ComputeTime TimeKernels(const model::ModelLayout& layout, const Workload& workload,
                        const ops::DeviceInfo& device, const Plan& plan, double tokens,
                        bool accumulating);

}  // namespace ft::plan
