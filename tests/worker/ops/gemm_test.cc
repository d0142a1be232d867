// The ops that Hopper fuses into one matmul, against the same ops composed in fp32.

#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>

#include "tests/worker/ops/kernel_test.h"

namespace ft::ops {
namespace {

struct ProductCase {
  int64_t rows;
  int64_t depth;
  int64_t columns;
  int64_t rank;
  // The first column and the width of each term.
  std::vector<std::pair<int64_t, int64_t>> terms;
  std::vector<int32_t> group_ends;
};

const std::vector<ProductCase>& ProductCases() {
  static const std::vector<ProductCase> cases = {
      {1, 16, 128, 8, {{0, 128}}},
      {1, 512, 128, 0},
      {130, 720, 384, 16, {{0, 192}, {192, 192}}},
      {1517, 896, 1152, 8, {{0, 896}, {896, 128}, {1024, 128}}},
      {300, 144, 272, 72, {{16, 48}, {208, 64}}},
      // Several tiles to a block, the last of them halved.
      {4099, 512, 2304, 24, {{0, 2304}}},
      // Large and even enough to be taken without terms, in each of the three forms.
      {3070, 528, 5632, 0},
      {260, 3072, 5632, 0},
      {777, 656, 640, 16, {{0, 320}, {320, 320}}, {0, 3, 3, 260, 261, 777, 777}},
      {9000, 512, 1536, 0, {}, {2500, 2500, 4607, 9000}}};
  return cases;
}

class GemmTest : public KernelTest {
 protected:
  void SetUp() override {
    KernelTest::SetUp();
    if (!IsSkipped() && !DescribeGpu(0).hopper) GTEST_SKIP() << "the fused matmuls need Hopper";
  }

  static Product Make(const ProductCase& shape, bool forward, bool float8) {
    const auto right = [&](int64_t depth, int64_t columns, bool transposed) {
      std::vector<int64_t> sizes = {transposed ? columns : depth, transposed ? depth : columns};
      if (!shape.group_ends.empty()) sizes.insert(sizes.begin(), std::ssize(shape.group_ends));
      const Tensor stored = Random(sizes) / std::sqrt(depth);
      return transposed ? stored.mT() : stored;
    };
    Product product = {Random({shape.rows, shape.depth}),
                       right(shape.depth, shape.columns, forward || float8)};
    if (float8) {
      const Quantized a = fast().QuantizeRows(product.a, {}, {});
      const Quantized b = fast().QuantizeRows(product.b.mT(), {}, {});
      product = {a.values, b.values.mT(), a.scales, b.scales};
    }
    const Tensor low = Random({shape.rows, 3 * shape.rank});
    for (const auto& [first, columns] : shape.terms) {
      product.terms.push_back({low.narrow(1, std::ssize(product.terms) * shape.rank, shape.rank),
                               right(shape.rank, columns, forward), first});
    }
    if (!shape.group_ends.empty()) {
      product.group_ends = at::tensor(at::ArrayRef(shape.group_ends), OnGpu(at::kInt));
    } else if (forward) {
      product.bias = Random({shape.columns});
    }
    return product;
  }

  Tensor Exact(Product product) {
    const auto wide = [](const Tensor& x, const Tensor& scales, int64_t dim) {
      return scales.defined() ? Wide(x.view(at::kFloat8_e4m3fn)) * scales.unsqueeze(dim) : Wide(x);
    };
    product.a = wide(product.a, product.a_scales, -1);
    product.b = wide(product.b, product.b_scales, -2);
    for (Term& term : product.terms) term = {Wide(term.a), Wide(term.b), term.first_column};
    return plain.Project(product);
  }

  template <typename Check>
  void ForEachCase(const Check& check) {
    for (const ProductCase& shape : ProductCases()) {
      for (const bool float8 : {false, true}) {
        SCOPED_TRACE(testing::Message() << shape.rows << " rows, FP8 " << float8);
        check(shape, float8);
      }
    }
  }

  static Tensor RowScale(const ProductCase& shape) {
    return shape.group_ends.empty() ? Tensor() : Normal({shape.rows}, at::kFloat);
  }
};

TEST_P(GemmTest, ProjectAddsTermsAndBiasInBothDirections) {
  ForEachCase([&](const ProductCase& shape, bool float8) {
    for (const bool forward : {true, false}) {
      const Product product = Make(shape, forward, float8);
      FT_EXPECT_CLOSE(fast().Project(product), Exact(product), Tolerance()) << forward;
    }
  });
}

TEST_P(GemmTest, AWeightsGradientSumsOverItsOwnGroupOnly) {
  for (const ProductCase& shape : ProductCases()) {
    SCOPED_TRACE(testing::Message() << shape.rows << " rows");
    const Product layer = Make(shape, /*forward=*/true, /*float8=*/false);
    const Tensor dy = Random({shape.rows, shape.columns});
    const MatmulOptions options = {.group_ends = layer.group_ends};
    FT_EXPECT_CLOSE(fast().Matmul(dy.t(), layer.a, options),
                    plain.Matmul(Wide(dy).t(), Wide(layer.a), options), Tolerance());
  }
}

TEST_P(GemmTest, SwigluFollowsTheProduct) {
  ForEachCase([&](const ProductCase& shape, bool float8) {
    const Product product = Make(shape, /*forward=*/true, float8);
    const Tensor scale = RowScale(shape);
    const Activated got = fast().ProjectAndSwiglu(product, scale, /*kept=*/true);
    FT_EXPECT_CLOSE(got.gate_up, Exact(product), Tolerance());
    FT_EXPECT_CLOSE(got.activation, plain.Swiglu(Wide(got.gate_up), scale), Tolerance());
    EXPECT_TRUE(fast().ProjectAndSwiglu(product, scale, false).activation.equal(got.activation));
  });
}

TEST_P(GemmTest, SwigluBackwardFollowsTheProduct) {
  ForEachCase([&](const ProductCase& shape, bool float8) {
    const Product product = Make(shape, /*forward=*/false, float8);
    const Tensor scale = RowScale(shape);
    for (const bool recompute : {true, false}) {
      const Tensor gate_up = Random({shape.rows, 2 * shape.columns});
      const Tensor expected = Wide(gate_up);
      const Tensor activation = Exact(product);
      const Tensor d_scale = plain.SwigluBackward(expected, scale, activation, /*recompute=*/true);
      const SwigluGradient got =
          fast().ProjectAndSwigluBackward(product, gate_up, scale, recompute);
      FT_EXPECT_CLOSE(gate_up, expected, Tolerance());
      if (recompute) {
        FT_EXPECT_CLOSE(got.activation, activation, Tolerance());
      }
      if (scale.defined()) {
        FT_EXPECT_CLOSE(got.d_row_scale, d_scale, Tolerance());
      }
    }
  });
}

TEST_P(GemmTest, AdamWOfAProductRoundsAsAdamWDoesAndSkipsAfterANan) {
  const kernels::AdamWConfig config = {
      .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8, .weight_decay = 0.1, .rounding_key = 5};
  for (const auto& [tokens, rows, columns] :
       {std::array{1, 8, 64}, {511, 1096, 320}, {70, 4104, 2304}}) {
    for (const double squares : {1.0, double{NAN}}) {
      SCOPED_TRACE(testing::Message() << tokens << " tokens, squares " << squares);
      // Whole numbers, so that the order of the sums does not change how they round.
      const Tensor dy = Random({tokens, rows}).round_();
      const Tensor x = Random({tokens, columns}).round_();
      const Tensor state = Random({3, int64_t{rows} * columns});
      state[2].square_();
      const Tensor expected = state.clone();
      const auto shard = [&](const Tensor& of) {
        return AdamWShard{
            of[0], of[1], of[2], dy.t().mm(x).view(-1), {}, 3, int64_t{1} << 33, int64_t{1} << 34};
      };
      kernels::StepRecord numbers = {.squares = squares, .step = 7, .learning_rate = 0.05};
      const Tensor record = at::from_blob(&numbers, {sizeof(numbers) / sizeof(double)}, at::kDouble)
                                .to(Gpu().place());
      fast().DecideUpdate(config, record);
      fast().AdamW(config, record, shard(expected));
      fast().AdamWOfProduct(config, record, shard(state), dy, x);
      // The random bits are the same, so bf16 differs only where fp32's last digit tips it.
      for (int i = 0; i < 3; ++i) FT_EXPECT_CLOSE(state[i], expected[i], 1e-4) << i;
    }
  }
}

TEST_P(GemmTest, AFloat8WeightGradientKeepsALongSumOfOneSign) {
  const Quantized dy = fast().QuantizeRows(Random({4096, 32768}).add_(2), {}, {});
  const Quantized x = fast().QuantizeRows(Random({1024, 32768}).add_(2), {}, {});
  FT_EXPECT_CLOSE(fast().ScaledMatmul(dy, x, {}), plain.ScaledMatmul(dy, x, {}), Tolerance(2));
}

TEST_P(GemmTest, Float8CopiesTakeStacksFactorsAndAnyNumberOfRows) {
  const auto values = [](const Quantized& x) {
    return Wide(x.values.view(at::kFloat8_e4m3fn)) * x.scales.unsqueeze(-1);
  };
  const Tensor stack = Random({3, 301, 80});
  const Tensor by_row = Normal({301}, at::kFloat);
  // A value at a boundary may round either way. FP8's own error is 0.026.
  FT_EXPECT_CLOSE(values(fast().QuantizeColumns(stack, by_row)),
                  values(plain.QuantizeColumns(stack, by_row)), 0.002);
  const Tensor bytes = fast().QuantizeRows(stack, {}, {}).values;
  EXPECT_TRUE(fast().Transpose(bytes).equal(plain.Transpose(bytes)));
  const Tensor ends = at::arange(40, OnGpu(at::kInt)).square_().floor_divide_(5).clamp_max_(301);
  const Tensor by_expert = Normal({40, 80}, at::kFloat);
  FT_EXPECT_CLOSE(values(fast().QuantizeRows(stack[0], by_expert, ends)),
                  values(plain.QuantizeRows(stack[0], by_expert, ends)), 0.002);
}

INSTANTIATE_TEST_SUITE_P(Gpu, GemmTest, testing::Values(at::kBFloat16));

}  // namespace
}  // namespace ft::ops
