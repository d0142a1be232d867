#pragma once

#include "worker/model/context.h"

namespace ft::model {

// What the first half of a block keeps for its backward pass.
struct SavedAttention {
  ops::Normed normed;
  Tensor qkv_low;
  Tensor qkv;
  // The rotated q and k: a view of `qkv`, unless QK-norm needs them as they were.
  Tensor qk;
  ops::Attended attended;
  Tensor output_low;
};

Residual AttentionForward(const Pass& pass, const UnitView& unit, const BlockLayout& block,
                          const Residual& input, Keep keep, SavedAttention& saved);

// From the gradient of the residual stream after this half to its gradient before.
Tensor AttentionBackward(const Pass& pass, const UnitView& unit, const BlockLayout& block,
                         SavedAttention saved, const Tensor& d_residual);

}  // namespace ft::model
