#pragma once

#include "worker/model/context.h"

namespace ft::model {

// What the first half of a block keeps for its backward pass.
struct SavedAttention {
  ops::Normed normed;
  Tensor qkv_low;
  // Only QK-norm needs it. `heads` can then be made again from it.
  Tensor qkv;
  ops::Qkv heads;
  ops::Attended attended;
  Tensor output_low;
};

Residual AttentionForward(const Pass& pass, const UnitView& unit, const BlockLayout& block,
                          const Residual& input, Keep keep, SavedAttention& saved);

// From the gradient of the residual stream after this half to its gradient before.
Tensor AttentionBackward(const Pass& pass, const UnitView& unit, const BlockLayout& block,
                         SavedAttention saved, const Residual& d_residual);

}  // namespace ft::model
