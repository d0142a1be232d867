#pragma once

#include "worker/model/batch.h"

// Direct preference optimisation. A batch's rows come in pairs: the chosen reply, then the
// rejected.
namespace ft::train {

using at::Tensor;

// fp32: the log-probability of each row's supervised tokens.
Tensor RowLogProbabilities(const model::Batch& batch, const Tensor& scores);

// fp64, by pair: beta times how much more the model prefers the chosen reply than its reference
// does.
Tensor RewardMargins(const model::Batch& batch, const Tensor& scores, double beta);

// Each pair's loss.
Tensor PreferenceLosses(const Tensor& margins);

// The gradient of the mean of those losses, for each prediction's cross-entropy.
Tensor PreferenceWeights(const model::Batch& batch, const Tensor& scores, double beta);

}  // namespace ft::train
