#include <ATen/ops/arange.h>
#include <rapidcheck/gtest.h>

#include "tests/worker/ops/kernel_test.h"

namespace ft::ops {
namespace {

bool Restores(Ops& ops, const Tensor& packed, const Tensor& weights) {
  const Tensor unpacked = weights.new_zeros(weights.sizes());
  ops.Unpack(packed, unpacked);
  return unpacked.view(at::kShort).equal(weights.view(at::kShort));
}

// Normal weights, with every pattern of 16 bits among them in runs of similar ones, and some zeros.
Tensor WeightsWithEveryValue() {
  const Tensor every = at::arange(-32768, 32768, at::kShort).view(at::kBFloat16);
  Tensor weights = at::cat({(at::randn({128 * 1001}) / 50).to(at::kBFloat16), every});
  weights.slice(0, 5, 100000, 1000).zero_();
  return weights;
}

RC_GTEST_PROP(Pack, LosesNothingWhateverTheOutliers, (const std::vector<int16_t>& outliers)) {
  Ops plain;
  at::manual_seed(outliers.size());
  const Tensor weights = at::randn({128 * 1024}).to(at::kBFloat16);
  for (size_t i = 0; i < std::min<size_t>(outliers.size(), 3); ++i) {
    weights.view(at::kShort)[static_cast<int64_t>(i) * 333].fill_(outliers[i]);
  }
  RC_ASSERT(Restores(plain, plain.Pack(weights), weights));
}

TEST(Pack, TakesThreeQuartersOfTheRoomOrElseDeclines) {
  Ops plain;
  const Tensor weights = WeightsWithEveryValue();
  const Tensor packed = plain.Pack(weights);
  EXPECT_LT(packed.nbytes(), 0.76 * weights.nbytes());
  EXPECT_TRUE(Restores(plain, packed, weights));
  weights.slice(0, 0, weights.numel(), 2).zero_();
  EXPECT_FALSE(plain.Pack(weights).defined());
}

TEST_P(KernelTest, PackingAgreesWithTheHost) {
  if (type() != at::kBFloat16) return;
  const Tensor weights = WeightsWithEveryValue().to(Gpu().place());
  const Tensor packed = fast().Pack(weights);
  EXPECT_EQ(packed.numel(), plain.Pack(weights).numel());
  EXPECT_TRUE(Restores(plain, packed, weights));
  EXPECT_TRUE(Restores(fast(), packed, weights));
  weights.slice(0, 0, weights.numel(), 2).zero_();
  EXPECT_FALSE(fast().Pack(weights).defined());
}

}  // namespace
}  // namespace ft::ops
