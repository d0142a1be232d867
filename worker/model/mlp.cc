#include "worker/model/mlp.h"

#include "worker/model/linear.h"

namespace ft::model {
namespace {

// A row for each of a token's experts. Its gradient is Combine, and Combine's is this, so neither
// pass needs atomics.
Tensor Spread(const Pass& pass, const Routing& routing, const Tensor& by_token) {
  return routing.exists() ? pass.ops.GatherRows(by_token, routing.token_of_row) : by_token;
}

Tensor Combine(const Pass& pass, const Routing& routing, const Tensor& by_row) {
  return routing.exists() ? pass.ops.GatherRows(by_row, routing.rows_of_token) : by_row;
}

}  // namespace

SavedMlp MlpActivate(const Pass& pass, const UnitView& unit, const BlockLayout& block,
                     const Residual& input) {
  SavedMlp saved = {.normed = pass.ops.AddRmsNorm(input, unit.Weight(block.mlp_norm),
                                                  pass.layout.config.norm_epsilon)};
  if (block.router.exists()) {
    saved.routing = Route(pass, saved.normed.output, unit.Weight(block.router));
  }
  const Linear gate_up(pass, unit, block.gate_up, saved.routing.rows);
  Tensor rows = Spread(pass, saved.routing, saved.normed.output);
  saved.gate_up_low = gate_up.Lower(rows);
  saved.gate_up = gate_up.Forward(rows, saved.gate_up_low);
  rows.reset();
  saved.activation = pass.ops.Swiglu(saved.gate_up, saved.routing.row_weights);
  saved.down_low = Linear(pass, unit, block.down, saved.routing.rows).Lower(saved.activation);
  return saved;
}

Residual MlpProject(const Pass& pass, const UnitView& unit, const BlockLayout& block, Keep keep,
                    SavedMlp& saved) {
  const Linear down(pass, unit, block.down, saved.routing.rows);
  Residual result = {saved.normed.input,
                     Combine(pass, saved.routing, down.Forward(saved.activation, saved.down_low))};
  if (keep == Keep::kInput) saved = {};
  if (keep == Keep::kCostly) saved.normed.output.reset();
  if (keep == Keep::kCostly || !down.NeedsInput()) saved.activation.reset();
  return result;
}

Tensor MlpBackward(const Pass& pass, const UnitView& unit, const BlockLayout& block, SavedMlp saved,
                   const Residual& d_residual) {
  const Routing& routing = saved.routing;
  Tensor d_row_weights;
  {
    Linear down(pass, unit, block.down, routing.rows);
    const Tensor dy = Spread(pass, routing, d_residual.sum);
    const Tensor d_activation = down.BackwardInput(dy);
    const bool recompute = down.NeedsInput() && !saved.activation.defined();
    d_row_weights =
        pass.ops.SwigluBackward(saved.gate_up, routing.row_weights, d_activation, recompute);
    down.BackwardWeights(dy, recompute ? d_activation : saved.activation, saved.down_low);
    saved.activation.reset();
  }

  const Tensor& d_gate_up = saved.gate_up;
  const Tensor norm = unit.Weight(block.mlp_norm);
  Linear gate_up(pass, unit, block.gate_up, routing.rows);
  const Tensor d_normed = Combine(pass, routing, gate_up.BackwardInput(d_gate_up));
  if (gate_up.NeedsInput()) {
    const Tensor rows = Spread(pass, routing, NormedOutput(pass, saved.normed, norm));
    gate_up.BackwardWeights(d_gate_up, rows, saved.gate_up_low);
  }
  if (routing.exists()) {
    RouteBackward(pass, routing, d_row_weights, NormedOutput(pass, saved.normed, norm),
                  unit.Weight(block.router), unit.Gradient(block.router), d_normed);
  }
  return pass.ops.RmsNormBackward(saved.normed, norm, d_normed, d_residual,
                                  unit.Gradient(block.mlp_norm));
}

}  // namespace ft::model
