#pragma once

#include "kernels/gemm_memory.cuh"

// A persistent kernel. One thread keeps the ring full, and two warpgroups each multiply half of a
// tile's rows and hand the sums to an epilogue, which has:
//
//   kGated   whether strips alternate between the left and right halves of the columns
//   kInputs  how many panels it wants with each strip, and Input(i, tile, column), where they are
//   Skips()  whether there is nothing to do
//   Finish(sums, tile, column, stage, writer), for each strip, or each pair of gated ones
namespace ft::kernels::gemm {

constexpr int kConsumerThreads = kConsumerWarps * kWarp;
constexpr int kThreads = kConsumerThreads + kWarpgroup;
constexpr int kSumsOfStrip = 2 * Fragment::kWords;
constexpr int kSums = kStrips * kSumsOfStrip;
// One instruction sums over this much of a line.
constexpr int kStepBytes = 32;
constexpr int kSteps = kLineBytes / kStepBytes;

// An operand is crosswise if its lines run across the summed dimension.
template <bool kIsFloat8, bool kIsLeftCrosswise, bool kIsRightCrosswise>
struct Layout {
  static constexpr bool kFloat8 = kIsFloat8;
  static constexpr bool kLeftCrosswise = kIsLeftCrosswise;
  static constexpr bool kRightCrosswise = kIsRightCrosswise;
  static constexpr int kElementBytes = kFloat8 ? 1 : 2;
  static constexpr int kStageDepth = kLineBytes / kElementBytes;
};

struct Source {
  const CUtensorMap& map;
  Corner corner;
};

// The product, or one of its terms.
struct Factors {
  CUtensorMap left;
  CUtensorMap right;
  int depth;
  int first_column;
  int columns;

  template <typename L>
  static Factors Of(const GemmArgs& args, const GemmTerm& term) {
    const auto map = [&](const Operand& x, int size, int count, bool crosswise, int tile_size) {
      return TileMap({x.data, crosswise ? term.rank : size, crosswise ? size : term.rank, x.pitch,
                      count, x.group_pitch},
                     L::kElementBytes, crosswise ? L::kStageDepth : tile_size);
    };
    return {map(term.left, args.rows, 1, L::kLeftCrosswise, kTileRows),
            map(term.right, term.columns, args.groups, L::kRightCrosswise, kGemmColumns), term.rank,
            term.first_column, term.columns};
  }
};

template <typename Main, typename Terms, typename Epilogue>
struct Problem {
  Tiling tiling;
  Factors product;
  Factors terms[kMaxTerms];
  int term_count;
  const float* row_scales;
  const float* column_scales;
  const uint32_t* bias;
  Epilogue epilogue;

  static constexpr int kStripsAtOnce = Epilogue::kGated ? 2 : 1;

  __device__ int ColumnOf(const Tile& tile, int strip) const {
    if (!Epilogue::kGated) return tile.column + strip * kGemmColumns;
    return tile.column / 2 + strip / 2 * kGemmColumns + strip % 2 * (tiling.columns / 2);
  }

  __device__ bool Exists(const Tile& tile, int strip) const {
    return strip < tile.strips && tile.column + strip * kGemmColumns < tiling.columns;
  }

  // A term's right operand reads as zeros outside its own columns.
  __device__ bool Touches(const Factors& term, const Tile& tile) const {
    return term.first_column < ColumnOf(tile, tile.strips - 1) + kGemmColumns &&
           tile.column / kStripsAtOnce < term.first_column + term.columns;
  }
};

template <typename L, typename P>
__device__ void LoadStage(const P& problem, const Factors& factors, const Tile& tile, int depth,
                          Stage& stage) {
  stage.AwaitRoomFor(kPanelBytes + tile.strips * kStripBytes);
  if (L::kLeftCrosswise) {
    for (int half = 0; half < 2; ++half) {
      LoadTile(factors.left, {tile.row + half * kGemmColumns, depth},
               stage.start() + half * kStripBytes, stage.full());
    }
  } else {
    LoadTile(factors.left, {depth, tile.row}, stage.start(), stage.full());
  }
  const int blocks = problem.tiling.blocks;
  for (int strip = blockIdx.x & (blocks - 1); strip < tile.strips; strip += blocks) {
    const int column = problem.ColumnOf(tile, strip) - factors.first_column;
    const Corner corner =
        L::kRightCrosswise ? Corner{column, depth, tile.group} : Corner{depth, column, tile.group};
    const Shared to = stage.start() + kPanelBytes + strip * kStripBytes;
    blocks == 2 ? LoadTileForPair(factors.right, corner, to, stage.full())
                : LoadTile(factors.right, corner, to, stage.full());
  }
  stage.Advance();
}

template <typename Main, typename Terms, typename Epilogue>
__device__ void Produce(const Problem<Main, Terms, Epilogue>& problem) {
  const int part = RoundUp(CeilDiv(problem.product.depth, kStrips), Main::kStageDepth);
  const auto for_each_input = [&](const Tile& tile, int strip, auto use) {
    if constexpr (Epilogue::kInputs > 0) {
      for (int i = 0; i < Epilogue::kInputs; ++i) {
        use(i, problem.epilogue.Input(i, tile, problem.ColumnOf(tile, strip)));
      }
    }
  };
  Stage stage;
  Tile tile;
  for (TileWalk walk(problem.tiling); walk.Next(tile);) {
    for (int strip = 0, depth = 0; strip < kStrips; ++strip) {
      // The epilogue's inputs come as far as the L2 cache while the tensor cores work.
      if (problem.Exists(tile, strip)) {
        for_each_input(tile, strip, [](int, Source from) { PrefetchTile(from.map, from.corner); });
      }
      for (; depth < min(problem.product.depth, (strip + 1) * part); depth += Main::kStageDepth) {
        LoadStage<Main>(problem, problem.product, tile, depth, stage);
      }
    }
    for (int i = 0; i < problem.term_count; ++i) {
      const Factors& term = problem.terms[i];
      if (!problem.Touches(term, tile)) continue;
      for (int depth = 0; depth < term.depth; depth += Terms::kStageDepth) {
        LoadStage<Terms>(problem, term, tile, depth, stage);
      }
    }
    for (int strip = 0; Epilogue::kInputs > 0 && problem.Exists(tile, strip); ++strip) {
      stage.AwaitRoomFor(Epilogue::kInputs * kPanelBytes);
      for_each_input(tile, strip, [&](int i, Source from) {
        LoadTile(from.map, from.corner, stage.start() + i * kPanelBytes, stage.full());
      });
      stage.Advance();
    }
  }
  // A block may not leave while its neighbour can still reach its barriers.
  for (int i = 0; i < kStages; ++i, stage.Advance()) stage.AwaitEmpty();
}

// Starts adding one step of a stage's product to `sums`.
template <typename L, int kCount>
__device__ void Multiply(float (&sums)[kCount], Shared stage, int step) {
  const auto describe = [&](Shared start, bool crosswise) {
    return crosswise ? Describe(start, kStripBytes) + step * kLineBytes
                     : Describe(start) + step * kStepBytes / 16;
  };
  const uint64_t left = describe(stage + Warpgroup() * kStripBytes, L::kLeftCrosswise);
  const uint64_t right = describe(stage + kPanelBytes, L::kRightCrosswise);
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
    FT_WGMMA("m64n128k32.f32.e4m3.e4m3 {" FT_FIRST_64 "}, %64, %65, 1, 1, 1", FT_SUMS_64(sums, 0));
  } else {
    FT_WGMMA("m64n128k16.f32.bf16.bf16 {" FT_FIRST_64 "}, %64, %65, 1, 1, 1, %66, %67",
             FT_SUMS_64(sums, 0));
  }
}

// A thread's share of a tile's FP8 scales, read long before it is needed.
struct Scales {
  float of_row[2];
  float2 of_strip[kStrips];

  template <typename P>
  __device__ void Read(const P& problem, const Tile& tile) {
    const Tiling& tiling = problem.tiling;
    for (int i = 0; i < 2; ++i) {
      of_row[i] =
          problem.row_scales ? problem.row_scales[min(RowOfWord(tile, i), tiling.rows - 1)] : 1;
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
      const int lane = ColumnOfWord(i % kSumsOfStrip / 2) / 2;
      const float x = __shfl_sync(kWholeWarp, of_strip[i / kSumsOfStrip].x, lane);
      const float y = __shfl_sync(kWholeWarp, of_strip[i / kSumsOfStrip].y, lane);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] *= (j % 2 == 0 ? x : y) * of_row[j / 2];
    }
  }
};

template <int kTileStrips, typename Main, typename Terms, typename Epilogue>
__device__ void ConsumeTile(const Problem<Main, Terms, Epilogue>& problem, const Tile& tile,
                            Stage& stage, Writer& writer) {
  Scales scales;
  if (Main::kFloat8) scales.Read(problem, tile);
  float sums[kTileStrips * kSumsOfStrip] = {};
  Pin(sums);
  Stage behind;
  int depth = 0;
  do {
    stage.AwaitFull();
    BeginMultiplies();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Multiply<Main>(sums, stage.start(), step);
    }
    CommitMultiplies();
    AwaitMultiplies<1>();
    if (depth > 0) behind.Release(problem.tiling);
    behind = stage;
    stage.Advance();
  } while ((depth += Main::kStageDepth) < problem.product.depth);
  AwaitMultiplies<0>();
  Pin(sums);
  behind.Release(problem.tiling);
  if (Main::kFloat8) scales.Apply(sums);

  for (int i = 0; i < problem.term_count; ++i) {
    const Factors& term = problem.terms[i];
    if (!problem.Touches(term, tile)) continue;
    for (int depth = 0; depth < term.depth; depth += Terms::kStageDepth) {
      stage.AwaitFull();
#pragma unroll 1
      for (int step = 0; step < kSteps && depth + step * 16 < term.depth; ++step) {
        Pin(sums);
        BeginMultiplies();
        Multiply<Terms>(sums, stage.start(), step);
        CommitMultiplies();
        AwaitMultiplies<0>();
        Pin(sums);
      }
      stage.Release(problem.tiling);
      stage.Advance();
    }
  }

  if (problem.bias) {
#pragma unroll
    for (int i = 0; i < kTileStrips * kSumsOfStrip; i += 2) {
      const int column =
          problem.ColumnOf(tile, i / kSumsOfStrip) + ColumnOfWord(i % kSumsOfStrip / 2);
      const float2 bias = WidenPair(problem.bias[min(column, problem.tiling.columns - 2) / 2]);
      sums[i] += bias.x;
      sums[i + 1] += bias.y;
    }
  }

#pragma unroll
  for (int strip = 0; strip < kTileStrips; strip += problem.kStripsAtOnce) {
    if (!problem.Exists(tile, strip)) break;
    if (Epilogue::kInputs > 0) stage.AwaitFull();
    problem.epilogue.Finish(sums + strip * kSumsOfStrip, tile, problem.ColumnOf(tile, strip), stage,
                            writer);
    if (Epilogue::kInputs == 0) continue;
    stage.Release(problem.tiling);
    stage.Advance();
  }
}

template <typename P>
__global__ void __launch_bounds__(kThreads, 1) GemmKernel(const __grid_constant__ P problem) {
  if (threadIdx.x < kStages) {
    const Stage stage = {static_cast<int>(threadIdx.x)};
    stage.full().Initialize(1);
    stage.empty().Initialize(kConsumerWarps * problem.tiling.blocks);
  }
  SyncCluster();
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  if (problem.epilogue.Skips()) return;

  if (threadIdx.x >= kConsumerThreads) {
    LowerRegisters<40>();
    if (threadIdx.x == kConsumerThreads) Produce(problem);
  } else {
    RaiseRegisters<232>();
    Stage stage;
    Writer writer;
    Tile tile;
    for (TileWalk walk(problem.tiling); walk.Next(tile);) {
      if (tile.strips == kStrips) {
        ConsumeTile<kStrips>(problem, tile, stage, writer);
      } else {
        ConsumeTile<kStrips / 2>(problem, tile, stage, writer);
      }
    }
    AwaitStores<0>();
  }
}

template <typename Main, typename Terms, typename Epilogue>
void Launch(const GemmArgs& args, const Epilogue& epilogue, Stream stream) {
  using P = Problem<Main, Terms, Epilogue>;
  P problem = {Tiling(args),
               Factors::Of<Main>(args, {args.left, args.right, args.depth, 0, args.columns}),
               {},
               args.term_count,
               args.row_scales,
               args.column_scales,
               static_cast<const uint32_t*>(args.bias),
               epilogue};
  for (int i = 0; i < args.term_count; ++i) {
    problem.terms[i] = Factors::Of<Terms>(args, args.terms[i]);
  }
  cudaFuncSetAttribute(GemmKernel<P>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeClusterDimension},
                                       {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.clusterDim = {static_cast<unsigned>(problem.tiling.blocks), 1, 1};
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(problem.tiling.clusters * problem.tiling.blocks),
                                     dim3(kThreads),
                                     kSharedBytes,
                                     stream,
                                     attributes,
                                     2};
  cudaLaunchKernelEx(&config, GemmKernel<P>, problem);
  CheckLaunch("Gemm");
}

// For a linear layer's forward pass, or the gradient of its input.
template <bool kForward, typename Epilogue>
void LaunchLinear(const GemmArgs& args, const Epilogue& epilogue, Stream stream) {
  using Half = Layout<false, false, !kForward>;
  args.float8 ? Launch<Layout<true, false, false>, Half>(args, epilogue, stream)
              : Launch<Half, Half>(args, epilogue, stream);
}

// What most epilogues leave as it is.
struct PlainEpilogue {
  static constexpr bool kGated = false;
  static constexpr int kInputs = 0;
  __device__ bool Skips() const { return false; }
};

__device__ inline Fragment Narrowed(const float* sums) {
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < Fragment::kWords; ++i) {
    fragment.words[i] = PackPair(sums[2 * i], sums[2 * i + 1]);
  }
  return fragment;
}

}  // namespace ft::kernels::gemm
