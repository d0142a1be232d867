#include <random>

#include "tests/worker/ops/kernel_test.h"

namespace ft::ops {
namespace {

struct AdaptedLayer {
  int64_t tokens;
  int64_t width;
  int64_t rank;
  std::vector<std::pair<int64_t, int64_t>> columns;  // Each adapter's first, and how many.
};

class LoraTest : public KernelTest {
 protected:
  void Check(const AdaptedLayer& layer) {
    SCOPED_TRACE(testing::Message() << layer.tokens << " x " << layer.width << ", rank "
                                    << layer.rank << ", " << testing::PrintToString(layer.columns));
    std::vector<Adapter> adapters;
    std::vector<Adapter> repeated;
    std::vector<Adapter> wide;
    for (const auto& [first, outputs] : layer.columns) {
      const Tensor up = Random({outputs, layer.rank});
      const Tensor d_up = Normal(up.sizes(), at::kFloat);
      const bool accumulate = adapters.size() == 1;
      adapters.push_back({first, up, {d_up, accumulate}});
      repeated.push_back({first, up, {Wide(d_up), accumulate}});
      wide.push_back({first, Wide(up), {Wide(d_up), accumulate}});
    }
    const Tensor dy = Random({layer.tokens, layer.width});
    const Tensor low = Random({layer.tokens, std::ssize(adapters) * layer.rank});
    const Tensor d_low = fast().AdaptersBackward(dy, low, adapters, 0.3, {});
    FT_EXPECT_CLOSE(d_low, plain.AdaptersBackward(Wide(dy), Wide(low), wide, 0.3, {}), Tolerance());
    EXPECT_TRUE(d_low.equal(fast().AdaptersBackward(dy, low, repeated, 0.3, {})));
    for (size_t i = 0; i < adapters.size(); ++i) {
      FT_EXPECT_CLOSE(adapters[i].d_up.tensor, wide[i].d_up.tensor, 1e-5);
      EXPECT_TRUE(adapters[i].d_up.tensor.equal(repeated[i].d_up.tensor));
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Gpu, LoraTest, testing::Values(at::kFloat, at::kBFloat16, at::kHalf),
                         [](const auto& info) { return c10::toString(info.param); });

TEST_P(LoraTest, GradientsMatchAndRepeatAtTheShapesOfModels) {
  Check({4099, 6144, 16, {{0, 4096}, {4096, 1024}, {5120, 1024}}});
  Check({2048, 37888, 16, {{0, 18944}, {18944, 18944}}});
  Check({1500, 28672, 32, {{0, 14336}, {14336, 14336}}});
  Check({700, 59136, 64, {{0, 29568}, {29568, 29568}}});
  Check({1, 8, 8, {{0, 8}}});
}

TEST_P(LoraTest, GradientsMatchAndRepeatAtRandomShapes) {
  std::mt19937 random(1);
  const auto up_to = [&](int64_t most) { return std::uniform_int_distribution(1L, most)(random); };
  for (int trial = 0; trial < 32; ++trial) {
    AdaptedLayer layer = {.tokens = up_to(900), .width = 0, .rank = 8L * (trial % 8 + 1)};
    for (int64_t left = up_to(3); left > 0; --left) {
      // Some columns belong to no adapter.
      layer.columns.emplace_back(layer.width + 8 * (up_to(3) - 1), 8 * up_to(200));
      layer.width = layer.columns.back().first + layer.columns.back().second;
    }
    Check(layer);
  }
}

TEST_P(LoraTest, ShapesThatTheKernelCannotTakeGoToMatmuls) {
  Check({33, 64, 4, {{0, 64}}});
  Check({33, 64, 72, {{0, 64}}});
  Check({33, 64, 8, {{0, 20}, {20, 44}}});
}

}  // namespace
}  // namespace ft::ops
