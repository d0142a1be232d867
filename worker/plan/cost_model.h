#pragma once

#include "worker/plan/compute_time.h"
#include "worker/plan/plan.h"

namespace ft::plan {

// One device's memory at a moment of a step.
struct MemoryEstimate {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;
  int64_t activations = 0;
  int64_t logits = 0;
  // Not part of the total.
  int64_t on_host = 0;

  int64_t total() const { return weights + gradients + optimizer + activations + logits; }
};

// Predicts what a plan costs.
class CostModel {
 public:
  CostModel(const model::ModelLayout& layout, const Workload& workload, const Machine& machine);

  // The most that one rank gets of a step.
  int64_t rank_tokens() const { return rank_tokens_; }

  // In a micro-batch, filler included.
  int64_t MostTokens(const Plan& plan) const;
  int64_t MostPredictions(const Plan& plan) const;

  // At the fullest moment of a step.
  MemoryEstimate Memory(const Plan& plan) const;
  // What the largest block that is not resident takes when it is whole.
  int64_t FetchedBlockBytes(const weights::StoragePlan& storage) const;
  double StepSeconds(const Plan& plan) const;
  // What the device takes for a step of one micro-batch, over what the host takes to launch it.
  double DeviceOverLaunchTime(const Plan& plan) const;

 private:
  double MicroBatches(const Plan& plan) const;
  double MeanRankTokens() const;
  ComputeTime Compute(const Plan& plan) const;

  const model::ModelLayout& layout_;
  Workload workload_;
  Machine machine_;

  int64_t rank_tokens_;
};

}  // namespace ft::plan
