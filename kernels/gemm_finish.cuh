#pragma once

#include "kernels/gemm_block.cuh"

// The finishers, which run an epilogue on each vector of the output. An epilogue has:
//
//   kGated   whether it takes the left and right halves of the columns together
//   kInputs  how many other vectors it wants, and Input(i, place), where they are
//   Skips()  whether there is nothing to do
//   Start()  which gives whatever has Finish(vectors, place): the output's vector or two, and then
//            the inputs
namespace ft::kernels::gemm {

using Vector = Packed<BFloat16>;

struct Place {
  int group;
  int row;
  int column;
};

#ifndef FT_AHEAD
#define FT_AHEAD 2
#endif
#ifndef FT_PREFETCH
#define FT_PREFETCH 1
#endif

template <typename L, typename Epilogue>
class Finisher {
 public:
  __device__ explicit Finisher(const Problem<L, Epilogue>& problem)
      : problem_(problem), thread_(threadIdx.x - kMultiplierWarps * kWarp) {}

  __device__ void Run() const {
    const auto& work = problem_.epilogue.Start();
    TileWalk walk(problem_.tiling);
    for (Tile tile = walk.Next(); tile.strips > 0; tile = walk.Next()) {
      if (FT_PREFETCH == 2) Prefetch(tile, 0), Prefetch(tile, 1);
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        if (FT_PREFETCH == 1) Prefetch(tile, half);
        FinishHalf(work, tile, half);
      }
    }
  }

 private:
  static constexpr int kCount = kFinisherWarps * kWarp;
  static constexpr int kOutputs = Epilogue::kGated ? 2 : 1;
  static constexpr int kInputs = Epilogue::kInputs;
  static constexpr int kVectorsOfStrip = kGemmColumns / kVector;

  struct Vectors {
    Vector at[kOutputs + kInputs];
  };

  // As far as the L2 cache, a row to each thread.
  __device__ void Prefetch(const Tile& tile, int half) const {
    const Place place = {tile.group, Tray::RowOf(tile, half, thread_), tile.column};
    const int columns = min(tile.strips * kGemmColumns, problem_.tiling.columns - tile.column);
    if constexpr (kInputs > 0) {
      if (thread_ >= kTrayLines || place.row >= tile.row_end) return;
#pragma unroll
      for (int i = 0; i < kInputs; ++i) {
        asm volatile(
            "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(problem_.epilogue.Input(i, place)),
            "r"(2 * columns));
      }
    }
  }

  template <typename Work>
  __device__ void FinishHalf(const Work& work, const Tile& tile, int half) const {
    const int shift = __ffs(tile.strips / kOutputs * kVectorsOfStrip) - 1;
    const int vector = thread_ & ((1 << shift) - 1);
    const int strip = vector / kVectorsOfStrip * kOutputs;
    const int chunk = vector % kVectorsOfStrip;
    const int column = problem_.ColumnOf(tile, strip) + chunk * kVector;
    const int lines_at_once = kCount >> shift;
    const auto place = [&](int line) {
      return Place{tile.group, Tray::RowOf(tile, half, line), column};
    };
    // Rows rise with lines, so those that exist come first.
    const int rows = min(tile.row_end - tile.row, kTileRows) - half * 8;
    const int lines = column < problem_.tiling.columns / kOutputs && rows > 0
                          ? rows / kRowsOfWarp * 8 + min(rows % kRowsOfWarp, 8)
                          : 0;
    const auto read = [&](int line, Vectors& to) {
      if (line >= lines) return;
#pragma unroll
      for (int i = 0; i < kOutputs; ++i) {
        CopyPacked<BFloat16>(__cvta_shared_to_generic(Tray::At(strip + i, line, chunk)), to.at + i);
      }
      if constexpr (kInputs > 0) {
#pragma unroll
        for (int i = 0; i < kInputs; ++i) {
          CopyPacked<BFloat16>(problem_.epilogue.Input(i, place(line)), to.at + kOutputs + i);
        }
      }
    };

    int line = thread_ >> shift;
    Vectors ahead[FT_AHEAD + 1] = {};
    Tray::full().Wait(half);
#pragma unroll
    for (int i = 0; i < FT_AHEAD; ++i) read(line + i * lines_at_once, ahead[i]);
#pragma unroll 1
    while (line < lines) {
#pragma unroll
      for (int turn = 0; turn <= FT_AHEAD; ++turn, line += lines_at_once) {
        if (line >= lines) break;
        read(line + FT_AHEAD * lines_at_once, ahead[(turn + FT_AHEAD) % (FT_AHEAD + 1)]);
        work.Finish(ahead[turn].at, place(line));
      }
    }
    Tray::WarpArrives(Tray::empty());
  }

  const Problem<L, Epilogue>& problem_;
  int thread_;
};

// What most epilogues leave as it is.
template <typename Epilogue>
struct PlainEpilogue {
  static constexpr bool kGated = false;
  static constexpr int kInputs = 0;

  __device__ bool Skips() const { return false; }
  __device__ const Epilogue& Start() const { return static_cast<const Epilogue&>(*this); }
};

}  // namespace ft::kernels::gemm
