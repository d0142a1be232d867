#include <ATen/ops/cat.h>
#include <ATen/ops/rand.h>

#include "tests/worker/ops/kernel_test.h"

namespace ft::ops {
namespace {

INSTANTIATE_TEST_SUITE_P(Gpu, KernelTest, testing::Values(at::kFloat, at::kBFloat16, at::kHalf),
                         [](const auto& info) { return c10::toString(info.param); });

TEST_P(KernelTest, RmsNormMatchesInBothDirections) {
  for (const auto& [rows, width] : {std::pair(1, 8), {37, 584}, {3001, 1032}, {5, 8192}, {7, 30}}) {
    for (const bool residual : {false, true}) {
      SCOPED_TRACE(testing::Message() << rows << " x " << width << " " << residual);
      const Tensor x = Random({rows, width});
      const Tensor delta = residual ? Random({rows, width}) : Tensor();
      const Tensor weight = Random({width});
      const Normed normed = fast().AddRmsNorm({x, delta}, weight, {1e-5});
      FT_EXPECT_CLOSE(normed.input, residual ? Wide(x) + delta : x, Tolerance());
      const Normed expected = plain.AddRmsNorm({Wide(normed.input)}, Wide(weight), {1e-5});
      FT_EXPECT_CLOSE(normed.output, expected.output, Tolerance());

      const Tensor dy = Random({rows, width});
      const Sink d_weight = {Normal({width}, at::kFloat), /*accumulate=*/residual};
      const Sink expected_d_weight = {Wide(d_weight.tensor), residual};
      const Tensor dx =
          plain.RmsNormBackward(expected, Wide(weight), Wide(dy), {Wide(delta)}, expected_d_weight);
      FT_EXPECT_CLOSE(fast().RmsNormBackward(normed, weight, dy.clone(), {delta}, d_weight), dx,
                      Tolerance());
      FT_EXPECT_CLOSE(d_weight.tensor, expected_d_weight.tensor, 1e-5);
      FT_EXPECT_CLOSE(fast().RmsNormBackward(normed, weight, dy, {delta}, {}), dx, Tolerance());
    }
  }
}

TEST_P(KernelTest, ACarryKeepsRoundingFromAddingUp) {
  if (type() == at::kFloat) return;
  const Tensor weight = Random({584});
  for (Ops* ops : {&fast(), &plain}) {
    const Tensor start = Random({37, 584}) * 8;
    Residual stream = {.sum = start, .carry = start.new_zeros(start.sizes(), at::kChar)};
    Residual gradient = {.sum = start, .carry = stream.carry.clone()};
    const Tensor exact = Wide(start);
    const Tensor exact_gradient = Wide(start);
    for (int addition = 0; addition < 64; ++addition) {
      stream.delta = Random(start.sizes());
      stream.settle = addition % 2 == 1;
      exact.add_(stream.delta);
      const Normed normed = ops->AddRmsNorm(stream, weight, {1e-5});
      EXPECT_TRUE(stream.settle || normed.input.equal(stream.sum + stream.delta));
      stream.sum = normed.input;
      const Tensor dy = Random(start.sizes()) * 8;
      exact_gradient.add_(plain.RmsNormBackward(normed, weight, Wide(dy), {}, {}));
      gradient.sum = ops->RmsNormBackward(normed, weight, dy, gradient, {});
    }
    // Without the carry, 64 roundings come to three times one rounding's bound.
    FT_EXPECT_CLOSE(stream.sum, exact, Tolerance());
    FT_EXPECT_CLOSE(gradient.sum, exact_gradient, Tolerance());
  }
}

TEST_P(KernelTest, ASumThatDoesNotSettleIsNormalisedBeforeItIsRounded) {
  const Residual stream = {.sum = Random({37, 584}), .delta = Random({37, 584}), .settle = false};
  const Tensor weight = Random({584});
  const Tensor exact =
      plain.AddRmsNorm({Wide(stream.sum) + stream.delta}, Wide(weight), {1e-5}).output;
  for (Ops* ops : {&fast(), &plain}) {
    // Rounding the sum first would tip about a quarter of the results, for an error of half of one.
    FT_EXPECT_CLOSE(ops->AddRmsNorm(stream, weight, {1e-5}).output, exact.to(type()),
                    Tolerance(0.1));
  }
}

TEST_P(KernelTest, ANormQuantisesItsOutputAsQuantizeRowsDoes) {
  if (type() != at::kBFloat16) return;
  for (const int64_t width : {16, 584, 8192}) {
    const Normed normed = fast().AddRmsNorm({Random({37, width}), Random({37, width})},
                                            Random({width}), {1e-5, /*float8=*/true});
    const Quantized expected = fast().QuantizeRows(normed.output, {}, {});
    EXPECT_TRUE(normed.float8.values.equal(expected.values)) << width;
    EXPECT_TRUE(normed.float8.scales.equal(expected.scales)) << width;
  }
}

TEST_P(KernelTest, RopeMatchesInBothDirections) {
  for (const auto& [tokens, q_heads, kv_heads, head_dim] : {std::array{1, 1, 1, 16},
                                                            {77, 9, 3, 64},
                                                            {3001, 16, 8, 128},
                                                            {13, 5, 5, 96},
                                                            {9, 2, 1, 256}}) {
    for (const bool norm : {false, true}) {
      SCOPED_TRACE(testing::Message() << tokens << " x " << head_dim << " " << norm);
      RopeInputs in = RandomRope(tokens, q_heads, kv_heads, head_dim);
      in.qkv = Random({tokens, q_heads + 2 * kv_heads, head_dim});
      if (norm) {
        in.q_norm = Random({head_dim});
        in.k_norm = Random({head_dim});
      }
      RopeInputs wide = in;
      for (Tensor* x : {&wide.qkv, &wide.q_norm, &wide.k_norm}) *x = Wide(*x);
      FT_EXPECT_CLOSE(Joined(fast().Rope(in)), Joined(plain.Rope(wide)), Tolerance());

      const Qkv d = HeadsOf(Random(in.qkv.sizes()), kv_heads);
      const auto sink = [&, width = head_dim] {
        return norm ? Sink{Normal({width}, at::kFloat)} : Sink();
      };
      const std::array sinks = {sink(), sink(), sink(), sink()};
      FT_EXPECT_CLOSE(
          fast().RopeBackward(in, d, sinks[0], sinks[1]),
          plain.RopeBackward(wide, {Wide(d.q), Wide(d.k), Wide(d.v)}, sinks[2], sinks[3]),
          Tolerance());
      for (int i = 0; norm && i < 2; ++i)
        FT_EXPECT_CLOSE(sinks[i].tensor, sinks[i + 2].tensor, 1e-5);
    }
  }
}

TEST_P(KernelTest, SwigluMatchesInBothDirections) {
  for (const auto& [rows, width] : {std::pair(1, 8), {131, 776}, {17, 14344}}) {
    for (const bool scaled : {false, true}) {
      SCOPED_TRACE(testing::Message() << rows << " x " << width << " " << scaled);
      const Tensor gate_up = Random({rows, 2 * width}) * 4;
      const Tensor scale = scaled ? at::rand({rows}, OnGpu(at::kFloat)) : Tensor();
      const Tensor d = Random({rows, width});
      const Tensor wide_gate_up = Wide(gate_up);
      const Tensor output = plain.Swiglu(wide_gate_up, scale);
      FT_EXPECT_CLOSE(fast().Swiglu(gate_up, scale), output, Tolerance());
      const Tensor expected_d_scale = plain.SwigluBackward(wide_gate_up, scale, Wide(d), false);
      const Tensor d_scale = fast().SwigluBackward(gate_up, scale, d, /*recompute=*/true);
      FT_EXPECT_CLOSE(gate_up, wide_gate_up, Tolerance());
      FT_EXPECT_CLOSE(d, output, Tolerance());
      if (scaled) {
        FT_EXPECT_CLOSE(d_scale, expected_d_scale, 1e-5);
      }
    }
  }
}

TEST_P(KernelTest, GatherSumsRowsAndSkipsNegativeIndices) {
  const Tensor source = Random({53, 2056});
  for (const Tensor& index : {Indices(-1, 53, {301}), Indices(-1, 53, {45, 7})}) {
    FT_EXPECT_CLOSE(fast().GatherRows(source, index), plain.GatherRows(Wide(source), index),
                    Tolerance());
  }
}

TEST_P(KernelTest, EmbeddingBackwardSumsRepeatedTokensAndSkipsPadding) {
  const Tensor ids = at::cat({Indices(0, 211, {700}), Indices(3, 5, {901})});
  const Tensor order = ids.argsort(/*stable=*/true, 0).to(at::kInt);
  const Tensor d = Random({ids.size(0), 264});
  for (const at::ScalarType table_type : {type(), at::kFloat}) {
    const Tensor table = Normal({211, 264}, table_type);
    const Tensor expected = Wide(table);
    plain.EmbeddingBackward(Wide(d), ids, order, /*skipped_id=*/4, expected);
    fast().EmbeddingBackward(d, ids, order, 4, table);
    FT_EXPECT_CLOSE(table, expected, Tolerance());
  }
}

TEST_P(KernelTest, CrossEntropyScoresAndDifferentiatesWithAWeightForEachRow) {
  const Tensor loss_scale = at::tensor(1024.0, OnGpu(at::kDouble)).squeeze();
  for (const auto& [rows, vocab] : {std::pair(64, 3), {9001, 517}, {33, 50257}, {301, 151936}}) {
    SCOPED_TRACE(testing::Message() << rows << " x " << vocab);
    // Coarse logits tie often, and the first of the tied ones must win.
    const Tensor logits = (Random({rows, (vocab + 7) / 8 * 8}) * 3).round_().narrow(1, 0, vocab);
    const Tensor targets = Indices(-1, vocab, {rows});
    targets.slice(0, 0, rows / 3).copy_(logits.argmax(1).slice(0, 0, rows / 3));
    const Tensor weights = Normal({rows}, at::kFloat);
    weights[0].zero_();
    const Tensor wide = Wide(logits);
    const Tensor expected = Normal({rows, 3}, at::kFloat);
    const Tensor scores = Normal({rows, 3}, at::kFloat);
    fast().CrossEntropy(logits, targets, {}, {}, scores);
    EXPECT_TRUE(Wide(logits).equal(wide));
    plain.CrossEntropy(wide, targets, weights, loss_scale, expected);
    for (int i = 0; i < 2; ++i) FT_EXPECT_CLOSE(scores.select(1, i), expected.select(1, i), 1e-5);
    EXPECT_TRUE(scores.select(1, 2).equal(expected.select(1, 2)));
    fast().CrossEntropy(logits, targets, weights, loss_scale, scores);
    FT_EXPECT_CLOSE(logits, wide, Tolerance());
  }
}

TEST_P(KernelTest, NoiseIsTheSameAsOnTheCpu) {
  const Tensor x = Random({35, 2120});
  const Tensor noise = Indices(0, INT32_MAX, {35});
  EXPECT_TRUE(fast().Dropout(x, noise, {0.5, 7}).equal(plain.Dropout(x, noise, {0.5, 7})));
  for (const bool normal : {false, true}) {
    const Tensor values = Random({10003}).slice(0, 1);
    const Tensor expected = Wide(values).cpu();
    fast().FillRandom(values, {normal, 0.5, 99}, int64_t{1} << 33);
    plain.FillRandom(expected, {normal, 0.5, 99}, int64_t{1} << 33);
    FT_EXPECT_CLOSE(values.cpu(), expected, Tolerance());
  }
}

}  // namespace
}  // namespace ft::ops
