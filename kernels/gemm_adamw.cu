#include "kernels/gemm_kernel.cuh"

namespace ft::kernels {
namespace {

using namespace gemm;

// Its inputs and outputs are the weights and the two moments.
struct AdamWEpilogue : PlainEpilogue {
  static constexpr int kInputs = 3;

  CUtensorMap inputs[kInputs];
  Output outputs[kInputs];
  AdamWArgs args;

  __device__ bool Skips() const { return args.record->applied == 0; }

  __device__ Source Input(int i, const Tile& tile, int column) const {
    return {inputs[i], {column, tile.row}};
  }

  __device__ void Finish(const float* sums, const Tile& tile, int column, const Stage& stage,
                         Writer& writer) const {
    const AdamWUpdate update(args.config, *args.record, args.buffer);
    const bool decays = args.first_index < args.decay_end;
    Fragment state[] = {stage.Read(0), stage.Read(1), stage.Read(2)};
#pragma unroll
    for (int i = 0; i < Fragment::kWords; ++i) {
      const uint64_t pair = args.first_index / 2 + column / 2 + ColumnOfWord(i) / 2 +
                            int64_t{RowOfWord(tile, i)} * (outputs[0].columns / 2);
      float2 x[kInputs];
      for (int j = 0; j < kInputs; ++j) x[j] = WidenPair(state[j].words[i]);
      update.Apply(sums[2 * i], decays, x[0].x, x[1].x, x[2].x);
      update.Apply(sums[2 * i + 1], decays, x[0].y, x[1].y, x[2].y);
      const uint64_t bits = update.BitsOfPair(pair);
      AdamWUpdate::Round(static_cast<uint32_t>(bits), x[0].x, x[1].x, x[2].x);
      AdamWUpdate::Round(static_cast<uint32_t>(bits >> 32), x[0].y, x[1].y, x[2].y);
      for (int j = 0; j < kInputs; ++j) {
        state[j].words[i] = __byte_perm(__float_as_uint(x[j].x), __float_as_uint(x[j].y), 0x7632);
      }
    }
#pragma unroll
    for (int j = 0; j < kInputs; ++j) writer.Put(state[j], outputs[j], tile, column);
  }
};

}  // namespace

void GemmAndAdamW(const GemmArgs& args, const AdamWArgs& update, Stream stream) {
  const auto in = [&](void* data) { return InputMap(data, args.rows, args.columns); };
  const auto out = [&](void* data) { return Output(data, args.rows, args.columns); };
  const AdamWEpilogue epilogue = {
      {},
      {in(update.weights), in(update.first_moment), in(update.second_moment)},
      {out(update.weights), out(update.first_moment), out(update.second_moment)},
      update};
  using Crosswise = Layout<false, true, true>;
  Launch<Crosswise, Crosswise>(args, epilogue, stream);
}

}  // namespace ft::kernels
