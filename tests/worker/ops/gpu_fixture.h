#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "worker/ops/device.h"

// Random inputs on the GPU, for the kernels' tests and their benchmark.
namespace ft::ops {

inline Device& Gpu() {
  static Device* const device = OpenDevice("cuda:0", {}).release();
  return *device;
}

inline at::TensorOptions OnGpu(at::ScalarType type) {
  return at::TensorOptions(Gpu().place()).dtype(type);
}

inline Tensor Normal(at::IntArrayRef shape, at::ScalarType type) {
  return at::randn(shape, OnGpu(type));
}

inline Tensor Indices(int64_t low, int64_t high, at::IntArrayRef shape) {
  return at::randint(low, high, shape, OnGpu(at::kInt));
}

// Rows of these lengths, in a job whose longest has `spare` more tokens than any of these.
inline RowBounds BoundsOf(const std::vector<int32_t>& lengths, int64_t spare = 0) {
  RowBounds rows = {.on_host = {0}, .longest = std::ranges::max(lengths) + spare};
  std::inclusive_scan(lengths.begin(), lengths.end(), std::back_inserter(rows.on_host));
  rows.on_device = at::tensor(at::ArrayRef(rows.on_host), at::kInt).to(Gpu().place());
  return rows;
}

inline Qkv HeadsOf(const Tensor& fused, int64_t kv_heads) {
  const auto parts = fused.split_with_sizes({fused.size(1) - 2 * kv_heads, kv_heads, kv_heads}, 1);
  return {parts[0].contiguous(), parts[1].contiguous(), parts[2].contiguous()};
}

inline Tensor Joined(const Qkv& heads) { return at::cat({heads.q, heads.k, heads.v}, 1); }

}  // namespace ft::ops
