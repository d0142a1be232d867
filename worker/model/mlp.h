#pragma once

#include "worker/model/context.h"
#include "worker/model/router.h"

// The second half of a block: one SwiGLU MLP, or a mixture of them. Experts scale their activations
// by the routing weights before the down projection, so its output need not be kept.
namespace ft::model {

struct SavedMlp {
  ops::Normed normed;
  // That of `normed.input`.
  Tensor carry;
  Routing routing;
  LinearRows rows;
  Tensor gate_up_low;
  Tensor gate_up;
  Tensor activation;
  Tensor down_low;
};

// Everything up to the down projection, which is all that recomputation needs. With
// `predictors_only`, a dense MLP and its residual stream have a row for each prediction.
SavedMlp MlpActivate(const Pass& pass, const UnitView& unit, const BlockLayout& block,
                     const Residual& input, Keep keep, bool predictors_only);

Residual MlpProject(const Pass& pass, const UnitView& unit, const BlockLayout& block, Keep keep,
                    SavedMlp& saved);

// From the gradient of the residual stream after this half to its gradient before.
Tensor MlpBackward(const Pass& pass, const UnitView& unit, const BlockLayout& block, SavedMlp saved,
                   const Residual& d_residual);

}  // namespace ft::model
