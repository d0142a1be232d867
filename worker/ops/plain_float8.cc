// FP8 on plain ATen: the same rounding as the kernels, with the products in fp32.

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>

#include "common/arithmetic.h"
#include "kernels/float8.h"
#include "worker/ops/ops.h"

namespace ft::ops {
namespace {

Tensor Dequantize(const Quantized& x) {
  const Tensor values = x.values.view(at::kFloat8_e4m3fn).to(at::kFloat);
  return x.scales.defined() ? values * x.scales.unsqueeze(1) : values;
}

}  // namespace

Quantized Ops::QuantizeRows(const Tensor& x, const Tensor& column_factors) {
  const Tensor wide = column_factors.defined() ? x * column_factors : x.to(at::kFloat);
  const Tensor scales =
      wide.abs().amax(1).clamp_min_(kernels::kSmallestMagnitude) / kernels::kFloat8Max;
  return {(wide / scales.unsqueeze(1)).to(at::kFloat8_e4m3fn).view(at::kByte), scales};
}

Quantized Ops::QuantizeColumns(const Tensor& x) {
  const int64_t padding = RoundUp(x.size(0), kernels::kFloat8Alignment) - x.size(0);
  return Ops::QuantizeRows(at::constant_pad_nd(x.t(), {0, padding}).contiguous(), {});
}

Tensor Ops::Transpose(const Tensor& bytes) { return bytes.t().contiguous(); }

Tensor Ops::ScaledMatmul(const Quantized& a, const Quantized& b, const MatmulOptions& options) {
  const Tensor product = Dequantize(a).mm(Dequantize(b).t()).mul_(options.scale);
  if (options.bias.defined()) product.add_(options.bias);
  if (!options.into.wanted()) return product.to(at::kBFloat16);
  options.into.Put(product);
  return options.into.tensor;
}

}  // namespace ft::ops
