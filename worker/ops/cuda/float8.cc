#include "kernels/float8.h"

#include "common/arithmetic.h"
#include "worker/ops/cuda/cublas.h"
#include "worker/ops/cuda/cuda_ops.h"
#include "worker/ops/cuda/launch.h"

namespace ft::ops {
namespace {

int Stacked(const Tensor& x) { return x.dim() == 3 ? static_cast<int>(x.size(0)) : 1; }

Tensor EmptyTranspose(const Tensor& x) {
  std::vector<int64_t> shape = x.mT().sizes().vec();
  shape.back() = RoundUp(shape.back(), kernels::kFloat8Alignment);
  return EmptyBeside(x, shape, at::kByte);
}

Quantized WithScales(const Tensor& values) {
  return {values, EmptyBeside(values, values.sizes().slice(0, values.dim() - 1), at::kFloat)};
}

kernels::QuantizeArgs QuantizeArguments(const Tensor& x, int64_t rows, const Tensor& factors,
                                        int groups, const Quantized& out) {
  return {.type = TypeOf(x),
          .rows = rows,
          .width = Width(x),
          .x = Data(x),
          .factors = Data<float>(factors),
          .values = Data<uint8_t>(out.values),
          .scales = Data<float>(out.scales),
          .groups = groups};
}

}  // namespace

Quantized CudaOps::QuantizeRows(const Tensor& x, const Tensor& column_factors,
                                const Tensor& group_ends) {
  Quantized out = WithScales(EmptyBeside(x, x.sizes(), at::kByte));
  const int groups = column_factors.defined() && group_ends.defined() ? Width(group_ends) : 1;
  kernels::QuantizeRows(QuantizeArguments(x, out.scales.numel(), column_factors, groups, out),
                        Data<int32_t>(group_ends), CurrentStream());
  return out;
}

Quantized CudaOps::QuantizeColumns(const Tensor& x, const Tensor& row_factors) {
  Quantized out = WithScales(EmptyTranspose(x));
  kernels::QuantizeColumns(QuantizeArguments(x, x.size(-2), row_factors, Stacked(x), out),
                           CurrentStream());
  return out;
}

Tensor CudaOps::Transpose(const Tensor& bytes) {
  Tensor out = EmptyTranspose(bytes);
  kernels::TransposeBytes(Data<uint8_t>(bytes), Stacked(bytes), bytes.size(-2), bytes.size(-1),
                          Data<uint8_t>(out), CurrentStream());
  return out;
}

// Dense products go to cuBLAS, whose sums are fp32. A weight's gradient comes this way, and its
// terms can all have one sign. Sums of 14 bits would then lose a quarter of it over 28,000 tokens.
Tensor CudaOps::ScaledMatmul(const Quantized& a, const Quantized& b, const MatmulOptions& options) {
  if (options.group_ends.defined()) {
    return TryGemm({.a = a.values,
                    .b = b.values.mT(),
                    .a_scales = a.scales,
                    .b_scales = b.scales,
                    .group_ends = options.group_ends},
                   options);
  }
  const auto scales = [&](const Quantized& x) {
    if (x.scales.defined()) return x.scales;
    Tensor& ones = ones_[x.values.size(0)];
    if (!ones.defined()) ones = x.values.new_ones({x.values.size(0)}, at::kFloat);
    return ones;
  };
  return cublas_->Matmul(a.values, b.values.t(), options, {scales(a), scales(b)});
}

}  // namespace ft::ops
