#include "worker/train/dpo.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>

namespace ft::train {

// Through a mask, since index_add's atomics would not repeat.
Tensor RowLogProbabilities(const model::Batch& batch, const Tensor& scores) {
  const Tensor rows = at::arange(batch.real_rows, batch.row_of_prediction.options()).unsqueeze(1);
  const Tensor losses = rows.eq(batch.row_of_prediction) * scores.select(1, 0);
  return losses.sum(1, /*keepdim=*/false, at::kDouble).neg_().to(at::kFloat);
}

Tensor RewardMargins(const model::Batch& batch, const Tensor& scores, double beta) {
  const Tensor gains = (RowLogProbabilities(batch, scores) - batch.reference)
                           .to(at::kDouble)
                           .view({batch.real_rows / 2, 2});
  return (gains.select(1, 0) - gains.select(1, 1)) * beta;
}

Tensor PreferenceLosses(const Tensor& margins) { return at::softplus(-margins); }

Tensor PreferenceWeights(const model::Batch& batch, const Tensor& scores, double beta) {
  if (batch.real_rows == 0) return batch.weights;
  const Tensor pull = ((-RewardMargins(batch, scores, beta)).sigmoid() * beta).to(at::kFloat);
  const Tensor by_row = at::stack({pull, -pull}, 1).flatten();
  return by_row.index_select(0, batch.row_of_prediction.clamp_min(0)) * batch.weights;
}

}  // namespace ft::train
