// The ops that Hopper does in one matmul kernel.

#include "kernels/gemm.h"

#include <algorithm>

#include "common/arithmetic.h"
#include "worker/ops/cuda/cuda_ops.h"
#include "worker/ops/cuda/launch.h"

namespace ft::ops {
namespace {

// With fewer outputs than this, most multiprocessors would get no tile. Where each tile is also a
// long sum, cuBLAS wins by splitting the sums.
constexpr int64_t kFewOutputs = 1 << 20;
constexpr int64_t kLongSum = 2048;

bool Forward(const Tensor& b) { return b.stride(-2) == 1; }

// Whether x is stored by rows that the copy engine can read.
bool Copyable(const Tensor& x) {
  const auto whole_chunks = [&](int64_t elements) { return elements * x.element_size() % 16 == 0; };
  return (x.scalar_type() == at::kBFloat16 || x.scalar_type() == at::kByte) && x.stride(-1) == 1 &&
         whole_chunks(x.storage_offset()) && whole_chunks(x.stride(-2)) &&
         whole_chunks(x.stride(0));
}

kernels::Operand OperandOf(const Tensor& x) {
  return {x.const_data_ptr(), std::max(x.stride(-1), x.stride(-2)), x.stride(0)};
}

kernels::GemmArgs GemmArguments(const Product& product) {
  kernels::GemmArgs args = {
      .rows = static_cast<int>(product.a.size(0)),
      .columns = Width(product.b),
      .depth = Width(product.a),
      .left = OperandOf(product.a),
      .right = OperandOf(product.b),
      .forward = Forward(product.terms.empty() ? product.b : product.terms[0].b),
      .float8 = product.a.scalar_type() == at::kByte,
      .row_scales = Data<float>(product.a_scales),
      .column_scales = Data<float>(product.b_scales),
      .bias = Data(product.bias),
      .groups = product.group_ends.defined() ? Width(product.group_ends) : 1,
      .group_ends = Data<int32_t>(product.group_ends)};
  for (const Term& term : product.terms) {
    args.terms[args.term_count++] = {OperandOf(term.a), OperandOf(term.b), Width(term.a),
                                     static_cast<int>(term.first_column), Width(term.b)};
  }
  return args;
}

Tensor EmptyOutput(const Product& product, int64_t columns) {
  return EmptyBeside(product.a, {product.a.size(0), columns}, at::kBFloat16);
}

}  // namespace

bool CudaOps::GemmTakes(const Product& product) const {
  const auto copyable = [](const Tensor& a, const Tensor& b) {
    return Copyable(a) && Copyable(Forward(b) ? b.mT() : b);
  };
  const bool starved = product.a.size(0) * product.b.size(-1) < kFewOutputs &&
                       product.a.size(1) >= kLongSum && !product.group_ends.defined();
  return hopper_ && !starved && !product.addend.defined() &&
         Width(product.b) % kernels::kVector == 0 && copyable(product.a, product.b) &&
         std::ranges::all_of(product.terms,
                             [&](const Term& term) { return copyable(term.a, term.b); });
}

Tensor CudaOps::RunGemm(const Product& product, Tensor out) {
  if (!out.defined()) out = EmptyOutput(product, Width(product.b));
  kernels::Gemm(GemmArguments(product), Data(out), CurrentStream());
  return out;
}

Tensor CudaOps::Project(const Product& product) {
  const bool plain = product.terms.empty() && !product.group_ends.defined();
  return !plain && GemmTakes(product) ? RunGemm(product, {}) : Ops::Project(product);
}

Activated CudaOps::ProjectAndSwiglu(const Product& product, const Tensor& row_scale, bool kept) {
  const int width = Width(product.b) / 2;
  if (!GemmTakes(product) || width % kernels::kGemmColumns != 0) {
    return Ops::ProjectAndSwiglu(product, row_scale, kept);
  }
  Activated out = {kept ? EmptyOutput(product, 2 * width) : Tensor(), EmptyOutput(product, width)};
  kernels::GemmAndSwiglu(GemmArguments(product),
                         {Data(out.gate_up), Data(out.activation), Data<float>(row_scale)},
                         CurrentStream());
  return out;
}

SwigluGradient CudaOps::ProjectAndSwigluBackward(const Product& product, const Tensor& gate_up,
                                                 const Tensor& row_scale, bool recompute) {
  const int width = Width(product.b);
  if (!GemmTakes(product) || width % kernels::kGemmColumns != 0) {
    return Ops::ProjectAndSwigluBackward(product, gate_up, row_scale, recompute);
  }
  SwigluGradient out = {recompute ? EmptyOutput(product, width) : Tensor()};
  Tensor parts;
  if (row_scale.defined()) {
    parts = EmptyBeside(gate_up, {width / kernels::kGemmColumns, gate_up.size(0)}, at::kFloat);
  }
  kernels::GemmAndSwigluBackward(
      GemmArguments(product),
      {Data(gate_up), Data(out.activation), Data<float>(row_scale), Data<float>(parts)},
      CurrentStream());
  if (parts.defined()) out.d_row_scale = parts.sum(0);
  return out;
}

void CudaOps::AdamWOfProduct(const kernels::AdamWConfig& config, const Tensor& record,
                             const AdamWShard& matrix, const Tensor& dy, const Tensor& x) {
  if (!hopper_ || matrix.weights.scalar_type() != at::kBFloat16 || !Copyable(dy) || !Copyable(x) ||
      Width(x) % kernels::kGemmColumns != 0) {
    Ops::AdamWOfProduct(config, record, matrix, dy, x);
    return;
  }
  kernels::GemmAndAdamW(GemmArguments({.a = dy.t(), .b = x}),
                        AdamWArguments(config, record, matrix), CurrentStream());
}

}  // namespace ft::ops
