#pragma once

#include "kernels/gemm_tiles.cuh"

// A block's shared memory: a ring of stages on the way in, and each warp's slots on the way out.
namespace ft::kernels::gemm {

using namespace hopper;

constexpr int kConsumerWarps = kTileRows / Fragment::kLines;
// A stage is three panels of a tile's height: one for the left operand and two for the right's
// strips, or one for each of an epilogue's inputs.
constexpr int kPanelBytes = kTileRows * kLineBytes;
constexpr int kStripBytes = kGemmColumns * kLineBytes;
constexpr int kStageBytes = 3 * kPanelBytes;
constexpr int kStages = 4;
constexpr int kSlots = 2;
constexpr int kSlotsStart = kStages * kStageBytes;
constexpr int kBarriersStart = kSlotsStart + kConsumerWarps * kSlots * Fragment::kBytes;
constexpr int kSharedBytes = kBarriersStart + 2 * kStages * 8;

__device__ inline Shared SharedStart() {
  extern __shared__ __align__(kSwizzleBytes) char shared[];
  return SharedAddress(shared);
}

__device__ inline int Lane() { return threadIdx.x % kWarp; }
// The consumers are the block's first warps. The shuffle tells the compiler that a warp agrees.
__device__ inline int ConsumerWarp() { return __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0); }
__device__ inline int Warpgroup() { return ConsumerWarp() / 4; }

// A place in the ring.
struct Stage {
  int index = 0;
  int parity = 0;

  __device__ Shared start() const { return SharedStart() + index * kStageBytes; }
  __device__ Barrier full() const { return {SharedStart() + kBarriersStart + index * 8}; }
  __device__ Barrier empty() const { return {full().address + kStages * 8}; }

  __device__ void Advance() {
    if (++index < kStages) return;
    index = 0;
    parity ^= 1;
  }

  __device__ void AwaitEmpty() const { empty().Wait(parity ^ 1); }

  __device__ void AwaitRoomFor(int bytes) const {
    AwaitEmpty();
    full().ArriveAndExpect(bytes);
  }

  __device__ void AwaitFull() const { full().Wait(parity); }

  // Each consumer warp tells every block that writes here.
  __device__ void Release(const Tiling& tiling) const {
    if (Lane() < tiling.blocks) empty().ArriveAt(Lane());
  }

  // This warp's lines of a panel.
  __device__ Fragment Read(int panel) const {
    Fragment fragment;
    fragment.Read(start() + panel * kPanelBytes + ConsumerWarp() * Fragment::kBytes);
    return fragment;
  }
};

// A matrix that an epilogue reads.
inline CUtensorMap InputMap(const void* data, int rows, int columns) {
  return TileMap({data, rows, columns, columns}, 2, kTileRows);
}

// A matrix that an epilogue writes, if it is not null.
struct Output {
  CUtensorMap map = {};
  __nv_bfloat16* data;
  int columns;

  Output(void* data, int rows, int columns)
      : data(static_cast<__nv_bfloat16*>(data)), columns(columns) {
    if (data) map = TileMap({data, rows, columns, columns}, 2, Fragment::kLines);
  }
};

// One warp's way out.
class Writer {
 public:
  __device__ void Put(const Fragment& fragment, const Output& out, const Tile& tile, int column) {
    const Shared slot =
        SharedStart() + kSlotsStart + (ConsumerWarp() * kSlots + slot_) * Fragment::kBytes;
    slot_ = slot_ + 1 == kSlots ? 0 : slot_ + 1;
    AwaitStores<kSlots - 1>();
    __syncwarp();
    fragment.Write(slot);
    FenceForAsyncReaders();
    __syncwarp();
    const int row = tile.row + ConsumerWarp() * Fragment::kLines;
    if (row + Fragment::kLines > tile.row_end) {
      CopyLines(slot, tile.row_end - row, out.data + int64_t{row} * out.columns + column,
                out.columns, out.columns - column);
    } else if (Lane() == 0) {
      StoreTile(out.map, {column, row}, slot);
    }
    CommitStores();
  }

 private:
  // The copy engine would run on into the next group's rows.
  __device__ static void CopyLines(Shared slot, int lines, __nv_bfloat16* to, int pitch,
                                   int columns) {
    const int chunk = Lane() % 8;
#pragma unroll 1
    for (int line = Lane() / 8; line < lines && chunk * kVector < columns; line += kWarp / 8) {
      *reinterpret_cast<uint4*>(to + line * pitch + chunk * kVector) =
          *static_cast<const uint4*>(__cvta_shared_to_generic(Swizzled(slot, line, chunk)));
    }
  }

  int slot_ = 0;
};

__device__ inline uint32_t PackPair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

__device__ inline float2 WidenPair(uint32_t word) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000)};
}

// The row of a Fragment's word in the matrix, and its first column in the strip.
__device__ inline int RowOfWord(const Tile& tile, int word) {
  return tile.row + ConsumerWarp() * Fragment::kLines + word % 2 * 8 + Lane() / 4;
}
__device__ inline int ColumnOfWord(int word) { return word / 2 * 8 + Lane() % 4 * 2; }

}  // namespace ft::kernels::gemm
