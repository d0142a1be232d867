#include "kernels/gemm_kernel.cuh"
#include "kernels/swiglu_math.cuh"

namespace ft::kernels {
namespace {

using namespace gemm;

struct SwigluEpilogue : PlainEpilogue {
  Output gate_up;
  Output activation;
  const float* row_scale;

  SwigluEpilogue(const GemmSwiglu& swiglu, int rows, int width)
      : gate_up(swiglu.gate_up, rows, 2 * width),
        activation(swiglu.activation, rows, width),
        row_scale(swiglu.row_scale) {}

  __device__ float ScaleOf(const Tile& tile, int word) const {
    return row_scale ? row_scale[min(RowOfWord(tile, word), tile.row_end - 1)] : 1;
  }
};

struct SwigluForward : SwigluEpilogue {
  static constexpr bool kGated = true;

  __device__ void Finish(const float* sums, const Tile& tile, int column, const Stage&,
                         Writer& writer) const {
    const float scale[] = {ScaleOf(tile, 0), ScaleOf(tile, 1)};
    // Rounded first, as the backward pass will find them.
    const Fragment gates = Narrowed(sums);
    const Fragment ups = Narrowed(sums + kSumsOfStrip);
    if (gate_up.data) {
      writer.Put(gates, gate_up, tile, column);
      writer.Put(ups, gate_up, tile, activation.columns + column);
    }
    Fragment values;
#pragma unroll
    for (int i = 0; i < Fragment::kWords; ++i) {
      const float2 gate = WidenPair(gates.words[i]);
      const float2 up = WidenPair(ups.words[i]);
      values.words[i] = PackPair(Gated(gate.x, up.x).value() * scale[i % 2],
                                 Gated(gate.y, up.y).value() * scale[i % 2]);
    }
    writer.Put(values, activation, tile, column);
  }
};

struct SwigluBackward : SwigluEpilogue {
  static constexpr int kInputs = 2;

  CUtensorMap inputs;
  float* d_row_scale;
  int rows;

  __device__ Source Input(int i, const Tile& tile, int column) const {
    return {inputs, {i * activation.columns + column, tile.row}};
  }

  __device__ void Finish(const float* sums, const Tile& tile, int column, const Stage& stage,
                         Writer& writer) const {
    const float scale[] = {ScaleOf(tile, 0), ScaleOf(tile, 1)};
    Fragment gates = stage.Read(0);
    Fragment ups = stage.Read(1);
    Fragment values;
    float d_scale[2] = {};
#pragma unroll
    for (int i = 0; i < Fragment::kWords; ++i) {
      const float2 gate = WidenPair(gates.words[i]);
      const float2 up = WidenPair(ups.words[i]);
      const Gated x(gate.x, up.x);
      const Gated y(gate.y, up.y);
      const float2 d = {sums[2 * i] * scale[i % 2], sums[2 * i + 1] * scale[i % 2]};
      gates.words[i] = PackPair(d.x * x.slope_of_gate(), d.y * y.slope_of_gate());
      ups.words[i] = PackPair(d.x * x.slope_of_up(), d.y * y.slope_of_up());
      values.words[i] = PackPair(x.value() * scale[i % 2], y.value() * scale[i % 2]);
      d_scale[i % 2] += sums[2 * i] * x.value() + sums[2 * i + 1] * y.value();
    }
    writer.Put(gates, gate_up, tile, column);
    writer.Put(ups, gate_up, tile, activation.columns + column);
    if (activation.data) writer.Put(values, activation, tile, column);
    for (int i = 0; row_scale && i < 2; ++i) {
      const float sum = WarpReduce<Add>(d_scale[i], 4);
      const int row = RowOfWord(tile, i);
      if (row < tile.row_end && Lane() % 4 == 0) {
        d_row_scale[int64_t{column / kGemmColumns} * rows + row] = sum;
      }
    }
  }
};

}  // namespace

void GemmAndSwiglu(const GemmArgs& args, const GemmSwiglu& swiglu, Stream stream) {
  LaunchLinear<true>(args, SwigluForward{{swiglu, args.rows, args.columns / 2}}, stream);
}

void GemmAndSwigluBackward(const GemmArgs& args, const GemmSwiglu& swiglu, Stream stream) {
  const SwigluBackward epilogue = {{swiglu, args.rows, args.columns},
                                   InputMap(swiglu.gate_up, args.rows, 2 * args.columns),
                                   swiglu.d_row_scale,
                                   args.rows};
  LaunchLinear<false>(args, epilogue, stream);
}

}  // namespace ft::kernels
