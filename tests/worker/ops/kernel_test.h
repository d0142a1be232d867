#pragma once

#include <ATen/Context.h>
#include <gtest/gtest.h>

#include "tests/worker/ops/gpu_fixture.h"
#include "worker/ops/gpu.h"

namespace ft::ops {

// Runs a test in each type, with the GPU's ops as `fast` and the plain ones as the reference.
class KernelTest : public testing::TestWithParam<at::ScalarType> {
 protected:
  void SetUp() override {
    if (CountGpus() == 0) GTEST_SKIP() << "the kernels' tests need a GPU";
    Gpu();
    at::manual_seed(1);
  }

  static Ops& fast() { return Gpu().ops(); }
  static at::ScalarType type() { return GetParam(); }
  static Tensor Random(at::IntArrayRef shape) { return Normal(shape, type()); }
  // An fp32 copy, for the reference to work on.
  static Tensor Wide(const Tensor& x) {
    return x.defined() ? x.to(at::kFloat, false, /*copy=*/true) : x;
  }

  static double Error(const Tensor& actual, const Tensor& expected) {
    return ((Wide(actual) - expected).norm() / Wide(expected).norm().clamp_min(1e-30))
        .item<double>();
  }

  // What rounding to the type `roundings` times may cost, in relative L2. fp32's covers the order
  // of sums and the hardware's approximate functions.
  static double Tolerance(double roundings = 1) {
    return roundings * (type() == at::kBFloat16 ? 0x1p-8 : type() == at::kHalf ? 0x1p-11 : 4e-6);
  }

  Ops plain;
};

#define FT_EXPECT_CLOSE(actual, expected, tolerance) EXPECT_LE(Error(actual, expected), tolerance)

}  // namespace ft::ops
