#include "worker/model/linear.h"

namespace ft::model {

Linear::Linear(const Pass& pass, const UnitView& unit, const LinearLayout& layout, ExpertRows rows)
    : pass_(pass), unit_(unit), layout_(layout), rows_(std::move(rows)) {
  if (!rows_.ends.defined()) rows_.noise = pass.batch.noise;
}

Tensor Linear::Multiply(const Tensor& a, const Tensor& b, const ops::Sink& into,
                        double scale) const {
  return pass_.ops.Matmul(a, b, {.into = into, .scale = scale, .group_ends = rows_.ends});
}

// The same mask every time, so the backward pass needs none kept.
Tensor Linear::Dropped(const Tensor& x) const {
  const auto rate = static_cast<float>(pass_.layout.adapter->dropout);
  if (!pass_.training || rate == 0) return x;
  return pass_.ops.Dropout(x, rows_.noise, {.rate = rate, .layer = layout_.id});
}

ops::Quantized Linear::QuantizedWeight() const {
  const Tensor weight = unit_.Weight(layout_.weight);
  if (layout_.scales.exists()) return {weight, unit_.Weight(layout_.scales)};
  return pass_.ops.QuantizeRows(weight, {});
}

Tensor Linear::Outputs(const Tensor& y, size_t adapter) const {
  const AdapterSlot& slot = layout_.adapters[adapter];
  return y.narrow(1, slot.first_output, slot.up.shape.end()[-2]);
}

Tensor Linear::Ranks(const Tensor& low, size_t adapter) const {
  const int64_t rank = pass_.layout.adapter->rank;
  return low.narrow(1, static_cast<int64_t>(adapter) * rank, rank);
}

Tensor Linear::Lower(const Tensor& x) const {
  if (!layout_.down.exists()) return {};
  return Multiply(Dropped(x), unit_.Weight(layout_.down).mT(), {}, pass_.layout.lora_scale());
}

void Linear::Raise(const Tensor& low, const ops::Sink& y) const {
  for (size_t i = 0; i < layout_.adapters.size(); ++i) {
    Multiply(Ranks(low, i), unit_.Weight(layout_.adapters[i].up).mT(),
             {Outputs(y.tensor, i), y.accumulate});
  }
}

Tensor Linear::Forward(const Tensor& x, const Tensor& low) const {
  const int64_t outputs = layout_.weight.shape.end()[-2];
  int64_t adapted = 0;
  for (const AdapterSlot& adapter : layout_.adapters) adapted += adapter.up.shape.end()[-2];
  // The large matmul can add to the adapters' output for nearly nothing, where adding to its own
  // output would cost a pass over memory.
  const bool adapters_first = adapted == outputs && !rows_.ends.defined();
  const Tensor bias = unit_.Weight(layout_.bias);
  ops::MatmulOptions options = {.bias = bias, .group_ends = rows_.ends};
  if (adapters_first) {
    options.into = {x.new_empty({x.size(0), outputs}), /*accumulate=*/true};
    Raise(low, {options.into.tensor, /*accumulate=*/false});
  }
  Tensor y = pass_.layout.float8
                 ? pass_.ops.ScaledMatmul(pass_.ops.QuantizeRows(x, {}), QuantizedWeight(), options)
                 : pass_.ops.Matmul(x, unit_.Weight(layout_.weight).mT(), options);
  if (!adapters_first) Raise(low, {y, /*accumulate=*/true});
  return y;
}

Tensor Linear::BackwardInput(const Tensor& dy) {
  ops::Sink dx;
  if (layout_.down.exists()) {
    d_low_ = dy.new_empty({dy.size(0), layout_.down.shape.end()[-2]});
    for (size_t i = 0; i < layout_.adapters.size(); ++i) {
      Multiply(Outputs(dy, i), unit_.Weight(layout_.adapters[i].up), {Ranks(d_low_, i)},
               pass_.layout.lora_scale());
    }
    dx = {Dropped(Multiply(d_low_, unit_.Weight(layout_.down))), /*accumulate=*/true};
  }
  if (!pass_.layout.float8) return Multiply(dy, unit_.Weight(layout_.weight), dx);
  // The weight's scales run along the summed dimension here, so they move into dy.
  const ops::Quantized weight = QuantizedWeight();
  return pass_.ops.ScaledMatmul(pass_.ops.QuantizeRows(dy, weight.scales),
                                {.values = pass_.ops.Transpose(weight.values)}, {.into = dx});
}

void Linear::BackwardWeights(const Tensor& dy, const Tensor& x, const Tensor& low) const {
  if (const ops::Sink d_weight = unit_.Gradient(layout_.weight); !d_weight.wanted()) {
    if (layout_.down.exists()) Multiply(d_low_.t(), Dropped(x), unit_.Gradient(layout_.down));
    for (size_t i = 0; i < layout_.adapters.size(); ++i) {
      Multiply(Outputs(dy, i).t(), Ranks(low, i), unit_.Gradient(layout_.adapters[i].up));
    }
  } else if (pass_.layout.float8) {
    pass_.ops.ScaledMatmul(pass_.ops.QuantizeColumns(dy), pass_.ops.QuantizeColumns(x),
                           {.into = d_weight});
  } else {
    Multiply(dy.t(), x, d_weight);
  }
  const ops::Sink d_bias = unit_.Gradient(layout_.bias);
  if (d_bias.wanted()) d_bias.Put(dy.sum(0, /*keepdim=*/false, at::kFloat));
}

}  // namespace ft::model
