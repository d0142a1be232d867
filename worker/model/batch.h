#pragma once

#include "worker/ops/ops.h"

namespace ft::model {

using at::Tensor;

// A micro-batch on the device: one run of tokens with row boundaries. Tensors are int32 unless
// they say otherwise. Filler tokens, if any, come last, in rows of their own with no target.
struct Batch {
  ops::RowBounds rows;
  // 0 for a rank that has no rows but must join the collectives.
  int64_t real_rows = 0;

  // By token.
  Tensor ids;
  Tensor positions;
  // The tokens sorted by id.
  Tensor order;
  // Seeds dropout.
  Tensor noise;
  // The token's place in `predictors`, or -1.
  Tensor prediction_of_token;

  // By prediction. Filler has -1 as its predictor, target and row.
  Tensor predictors;
  Tensor targets;
  Tensor row_of_prediction;
  // fp32: the gradient of each prediction's loss.
  Tensor weights;

  // By row, fp32: the reference model's log-probability, for DPO.
  Tensor reference;
};

}  // namespace ft::model
