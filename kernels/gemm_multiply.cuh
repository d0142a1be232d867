#pragma once

#include "kernels/gemm_block.cuh"

// The multipliers: two warpgroups, each with half of a tile's rows. A thread's sum 4 j + 2 i is in
// its warp's row 8 i + lane / 4 and column 8 j + 2 (lane % 4), and the next sum is beside it.
namespace ft::kernels::gemm {

constexpr int kSumsOfStrip = 32;
constexpr int kSums = kStrips * kSumsOfStrip;
// One instruction sums over this much of a line.
constexpr int kStepBytes = 32;
constexpr int kSteps = kLineBytes / kStepBytes;

// Starts adding one step of a stage's product to `kCount` of the sums, from `kFirst` on.
template <typename L, int kFirst, int kCount>
__device__ void MultiplyStep(float* sums, Shared stage, int warpgroup, int step) {
  const auto describe = [&](Shared start, bool crosswise) {
    return crosswise ? Describe(start, kStripBytes) + step * kLineBytes
                     : Describe(start) + step * kStepBytes / 16;
  };
  const uint64_t left = describe(stage + warpgroup * kLeftBytes / 2, L::kLeftCrosswise);
  const uint64_t right =
      describe(stage + kLeftBytes + kFirst / kSumsOfStrip * kStripBytes, L::kRightCrosswise);
#define FT_WGMMA(text, ...)                             \
  asm volatile("wgmma.mma_async.sync.aligned." text ";" \
               : __VA_ARGS__                            \
               : "l"(left), "l"(right), "n"(int{L::kLeftCrosswise}), "n"(int{L::kRightCrosswise}))
  if constexpr (kCount == kSums && L::kFloat8) {
    FT_WGMMA("m64n256k32.f32.e4m3.e4m3 {" FT_FIRST_128 "}, %128, %129, 1, 1, 1",
             FT_SUMS_64(sums, 0), FT_SUMS_64(sums, 64));
  } else if constexpr (kCount == kSums) {
    FT_WGMMA("m64n256k16.f32.bf16.bf16 {" FT_FIRST_128 "}, %128, %129, 1, 1, 1, %130, %131",
             FT_SUMS_64(sums, 0), FT_SUMS_64(sums, 64));
  } else if constexpr (L::kFloat8) {
    FT_WGMMA("m64n128k32.f32.e4m3.e4m3 {" FT_FIRST_64 "}, %64, %65, 1, 1, 1",
             FT_SUMS_64(sums, kFirst));
  } else {
    FT_WGMMA("m64n128k16.f32.bf16.bf16 {" FT_FIRST_64 "}, %64, %65, 1, 1, 1, %66, %67",
             FT_SUMS_64(sums, kFirst));
  }
#undef FT_WGMMA
}

// A thread's share of a tile's FP8 scales, read long before it is needed.
struct Scales {
  float of_row[2];
  float2 of_strip[kStrips];

  template <typename P>
  __device__ void Read(const P& problem, const Tile& tile, int warp) {
    const Tiling& tiling = problem.tiling;
    for (int half = 0; half < 2; ++half) {
      const int row = min(Tray::RowOf(tile, half, 8 * warp + Lane() / 4), tiling.rows - 1);
      of_row[half] = problem.row_scales ? problem.row_scales[row] : 1;
    }
    for (int strip = 0; strip < kStrips; ++strip) {
      const int column = min(problem.ColumnOf(tile, strip) + 2 * Lane(), tiling.columns - 2);
      const float* scales = problem.column_scales + int64_t{tile.group} * tiling.columns + column;
      of_strip[strip] =
          problem.column_scales ? *reinterpret_cast<const float2*>(scales) : float2{1, 1};
    }
  }

  template <int kCount>
  __device__ void Apply(float (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const int lane = i % kSumsOfStrip + Lane() % 4;
      const float x = __shfl_sync(kWholeWarp, of_strip[i / kSumsOfStrip].x, lane);
      const float y = __shfl_sync(kWholeWarp, of_strip[i / kSumsOfStrip].y, lane);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] *= (j % 2 == 0 ? x : y) * of_row[j / 2];
    }
  }
};

template <typename L, typename Epilogue>
class Multiplier {
 public:
  __device__ Multiplier(const Problem<L, Epilogue>& problem, int warp)
      : problem_(problem), warp_(warp) {}

  __device__ void Run() {
    while (true) {
      stage_.AwaitFull();
      const Tile& next = stage_.tile();
      const Tile tile = {Uniform(next.group),  Uniform(next.row),    0,
                         Uniform(next.column), Uniform(next.strips), Uniform(next.depth)};
      if (tile.strips == 0) break;
      const bool wide = kMostSums == kSums && tile.strips == kStrips;
      wide ? MultiplyTile<kMostSums>(tile) : MultiplyTile<kSums / 2>(tile);
      holds_ = true;
    }
    if (holds_) HandOver(1);
  }

 private:
  static constexpr int kMostSums = kNarrow<Epilogue> ? kSums / 2 : kSums;

  template <int kCount>
  __device__ void MultiplyTile(const Tile& tile) {
    float sums[kCount] = {};
    Pin(sums);
    int depth = 0;
    const auto multiply_stage = [&] {
      stage_.AwaitFull();
      BeginMultiplies();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) Step<L>(sums, step);
      CommitMultiplies();
      EndStage(depth > 0);
      depth += L::kStageDepth;
    };
    do multiply_stage();
    while (2 * depth < tile.depth);
    // By now the finishers should be through with the last tile's first half.
    if (holds_) HandOver(1);
    Scales scales;
    if (L::kFloat8) scales.Read(problem_, tile, warp_);
    while (depth < tile.depth) multiply_stage();
    if (L::kFloat8) {
      AwaitMultiplies<0>();
      Pin(sums);
      scales.Apply(sums);
      Pin(sums);
    }
    AddTerms(sums, tile);
    AwaitMultiplies<0>();
    Pin(sums);
    stage_.ReleasePrevious(problem_.tiling.blocks);
    if (problem_.bias) AddBias(sums, tile);
    Hold(sums, 0);
    HandOver(0);
    Hold(sums, 1);
  }

  template <typename Operands, int kCount>
  __device__ void Step(float (&sums)[kCount], int step) const {
    // In a larger block, a thread starts with fewer registers than the widest instruction names.
    constexpr int kAtOnce = kThreads<Epilogue> > 3 * kWarpgroup ? kSums / 2 : kCount;
    MultiplyStep<Operands, 0, kAtOnce>(sums, stage_.start(), warp_ / 4, step);
    if constexpr (kAtOnce < kCount) {
      MultiplyStep<Operands, kAtOnce, kAtOnce>(sums, stage_.start(), warp_ / 4, step);
    }
  }

  __device__ void EndStage(bool follows_another) {
    AwaitMultiplies<1>();
    if (follows_another) stage_.ReleasePrevious(problem_.tiling.blocks);
    stage_.Advance();
  }

  template <int kCount>
  __device__ void AddTerms(float (&sums)[kCount], const Tile& tile) {
    using Terms = typename L::OfTerms;
    constexpr int kStepDepth = Terms::kStageDepth / kSteps;
    for (int i = 0; !L::kLeftCrosswise && i < problem_.term_count; ++i) {
      const Factors& term = problem_.terms[i];
      if (!problem_.Touches(term, tile)) continue;
      for (int depth = 0; depth < term.depth; depth += Terms::kStageDepth) {
        stage_.AwaitFull();
        int step = 0;
#pragma unroll 1
        do {
          BeginMultiplies();
          Step<Terms>(sums, step);
          CommitMultiplies();
        } while (++step < kSteps && depth + step * kStepDepth < term.depth);
        EndStage(true);
      }
    }
  }

  template <int kCount>
  __device__ void AddBias(float (&sums)[kCount], const Tile& tile) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const int pair =
          problem_.ColumnOf(tile, i / kSumsOfStrip) / 2 + i % kSumsOfStrip + Lane() % 4;
      const Packed<BFloat16> bias = {problem_.bias[min(pair, problem_.tiling.columns / 2 - 1)]};
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] += bias[j % 2];
    }
  }

  template <int kCount>
  __device__ void Hold(const float (&sums)[kCount], int half) {
#pragma unroll
    for (int j = 0; j < kMostSums / 4; ++j) {
      // A narrow tile fills them all too, so that no old value has to be kept.
      const int i = 4 * j % kCount + 2 * half;
      const auto pair = __floats2bfloat162_rn(sums[i], sums[i + 1]);
      held_[j] = *reinterpret_cast<const uint32_t*>(&pair);
    }
  }

  __device__ void HandOver(int half) {
    Tray::empty().Wait(half ^ 1);
#pragma unroll
    for (int j = 0; j < kMostSums / 4; j += 4) {
      const Shared to = Tray::At(j / 8, 8 * warp_ + Lane() % 8, j % 8 + Lane() / 8);
      asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                   "r"(held_[j]), "r"(held_[j + 1]), "r"(held_[j + 2]), "r"(held_[j + 3])
                   : "memory");
    }
    Tray::WarpArrives(Tray::full());
  }

  const Problem<L, Epilogue>& problem_;
  int warp_;
  Stage stage_;

  // The tray has room for half of a tile. The other half waits here.
  uint32_t held_[kMostSums / 4] = {};
  bool holds_ = false;
};

}  // namespace ft::kernels::gemm
