#pragma once

#include "worker/plan/plan.h"

namespace ft::plan {

// The arithmetic that training needs, as MFU counts it: recomputation is left out, and a frozen
// weight costs 4 operations a token where a trained one costs 6.
class FlopCounter {
 public:
  explicit FlopCounter(const model::ModelLayout& layout);

  double Row(int64_t tokens, int64_t predictions) const;

  double per_token() const { return per_token_; }
  double per_prediction() const { return per_prediction_; }
  double Attention(double tokens) const;

 private:
  double per_token_ = 0;
  double per_prediction_ = 0;
  double per_pair_of_tokens_ = 0;
  // Each distinct attention window, and how many blocks have it.
  std::vector<std::pair<double, double>> windows_;
};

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

  // While each unit runs backward, and at the fullest of those moments.
  std::vector<MemoryEstimate> MemoryByUnit(const Plan& plan) const;
  MemoryEstimate Memory(const Plan& plan) const;
  // What the largest block that is not resident takes when it is whole.
  int64_t FetchedBlockBytes(const weights::StoragePlan& storage) const;
  double StepSeconds(const Plan& plan) const;
  // What the device takes for a step, and what the host takes to launch it.
  double DeviceSeconds(const Plan& plan) const;
  double LaunchSeconds(const Plan& plan) const;

 private:
  double MicroBatches(const Plan& plan) const;
  double MeanRankTokens() const;
  double FactoringSeconds(double element, double matmul_rate, double memory_rate) const;

  const model::ModelLayout& layout_;
  Workload workload_;
  Machine machine_;
  FlopCounter flops_;
  int64_t rank_tokens_;
};

}  // namespace ft::plan
