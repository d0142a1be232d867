#include <cuda_fp8.h>

#include "kernels/device.cuh"
#include "kernels/float8.h"

namespace ft::kernels {
namespace {

constexpr int kMaxThreads = 512;
// Vectors of a row that a thread keeps in registers. The rest of a longer row is read twice.
constexpr int kHeld = 8;

// In a transposition a thread turns a patch of kPatchRows rows. A warp takes 8 patches across and
// 4 down, so both its reads and its writes fill whole sectors.
constexpr int kPatchRows = kFloat8Alignment;
constexpr int kPatchesAcross = 8;
constexpr int kPatchesDown = 16;
constexpr int kTileThreads = kPatchesAcross * kPatchesDown;
constexpr int kTileRows = kPatchRows * kPatchesDown;
// As many threads as a warp reads columns, so that each can finish one.
constexpr int kScanWarps = kVector;

__device__ int64_t PatchRow() {
  return (int64_t{blockIdx.y} * kPatchesDown + threadIdx.x / kPatchesAcross) * kPatchRows;
}

__device__ int64_t PatchColumn(int patch_width) {
  return (blockIdx.x * kPatchesAcross + threadIdx.x % kPatchesAcross) * patch_width;
}

dim3 TileGrid(int count, int64_t rows, int64_t width, int patch_width) {
  return dim3(CeilDiv(width, kPatchesAcross * patch_width), CeilDiv(rows, kTileRows), count);
}

// Counts the groups that end before this block's row.
__device__ int GroupOfRow(const int32_t* group_ends, int groups) {
  int group = 0;
  for (int i = threadIdx.x % kWarp; i < groups - 1; i += kWarp)
    group += group_ends[i] <= blockIdx.x;
  return __reduce_add_sync(kWholeWarp, group);
}

__device__ uint32_t FourBytes(float a, float b, float c, float d) {
  return __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3) |
         uint32_t{__nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, __NV_E4M3)} << 16;
}

__device__ float Magnitude(const Floats& x, float so_far) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) so_far = fmaxf(so_far, fabsf(x[i]));
  return so_far;
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) == 2 ? 2 : 1)
    QuantizeRowsKernel(const QuantizeArgs args, const int32_t* group_ends) {
  AwaitPreviousKernel();
  const float* factors = args.factors + GroupOfRow(group_ends, args.groups) * args.width;
  const int64_t row = int64_t{blockIdx.x} * args.width;
  const int stride = blockDim.x * kVector;
  const int first = threadIdx.x * kVector;
  const auto factored = [&](const Packed<T>& x, int column) {
    return factors ? x.Widen() * Load<float>(factors, column) : x.Widen();
  };
  const auto read = [&](int column) {
    return factored(LoadPacked<T>(args.x, row + column), column);
  };
  Packed<T> held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (first + i * stride < args.width) held[i] = LoadPacked<T>(args.x, row + first + i * stride);
  }
  float top = kSmallestMagnitude;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = first + i * stride;
    if (column < args.width) top = Magnitude(factored(held[i], column), top);
  }
  for (int column = first + kHeld * stride; column < args.width; column += stride) {
    top = Magnitude(read(column), top);
  }
  top = BlockReduce<Max>(top);
  if (threadIdx.x == 0) args.scales[blockIdx.x] = top / kFloat8Max;
  const float inverse = kFloat8Max / top;
  const auto write = [&](int column, const Floats& unscaled) {
    const Floats x = unscaled * inverse;
    *reinterpret_cast<uint2*>(args.values + row + column) = {FourBytes(x[0], x[1], x[2], x[3]),
                                                             FourBytes(x[4], x[5], x[6], x[7])};
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = first + i * stride;
    if (column < args.width) write(column, factored(held[i], column));
  }
  for (int column = first + kHeld * stride; column < args.width; column += stride) {
    write(column, read(column));
  }
}

// Not a memset, which could not start early.
__global__ void ClearScalesKernel(const QuantizeArgs args) {
  AwaitPreviousKernel();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < args.groups * args.width) args.scales[i] = kSmallestMagnitude / kFloat8Max;
}

// Raises each column's scale. A warp takes kPatchRows rows. A maximum does not depend on the
// atomics' order, and floats that are not negative compare as their bits do.
template <typename T>
__global__ void __launch_bounds__(kScanWarps* kWarp) ColumnScalesKernel(const QuantizeArgs args) {
  __shared__ Floats of_warp[kScanWarps][kWarp];
  AwaitPreviousKernel();
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  // Reading the last row or column again changes no maximum.
  const int column = min((blockIdx.x * kWarp + lane) * kVector, args.width - kVector);
  const int64_t first = (int64_t{blockIdx.y} * kScanWarps + warp) * kPatchRows;
  const float factor = args.factors ? args.factors[min(first + lane, args.rows - 1)] : 1;
  Floats top = {};
#pragma unroll
  for (int i = 0; i < kPatchRows; ++i) {
    const int64_t row = blockIdx.z * args.rows + min(first + i, args.rows - 1);
    const Floats x =
        Load<T>(args.x, row * args.width + column) * __shfl_sync(kWholeWarp, factor, i);
#pragma unroll
    for (int j = 0; j < kVector; ++j) top[j] = fmaxf(top[j], fabsf(x[j]));
  }
  of_warp[warp][lane] = top;
  __syncthreads();
  const int own = blockIdx.x * blockDim.x + threadIdx.x;
  if (own >= args.width) return;
  float largest = 0;
  for (const auto& part : of_warp)
    largest = fmaxf(largest, part[threadIdx.x / kVector][threadIdx.x % kVector]);
  atomicMax(reinterpret_cast<int*>(args.scales + blockIdx.z * args.width + own),
            __float_as_int(largest / kFloat8Max));
}

template <typename T>
__global__ void __launch_bounds__(kTileThreads) QuantizeColumnsKernel(const QuantizeArgs args) {
  AwaitPreviousKernel();
  const int64_t row = PatchRow();
  const int64_t column = PatchColumn(kVector);
  if (row >= args.rows || column >= args.width) return;
  Packed<T> patch[kPatchRows];
  float factors[kPatchRows];
#pragma unroll
  for (int i = 0; i < kPatchRows; ++i) {
    const int64_t from = min(row + i, args.rows - 1);
    patch[i] = LoadPacked<T>(args.x, (blockIdx.z * args.rows + from) * args.width + column);
    factors[i] = row + i >= args.rows ? 0 : args.factors ? args.factors[from] : 1;
  }
  const int64_t out_row = blockIdx.z * args.width + column;
  const Floats scales = Load<float>(args.scales, out_row);
  const int64_t padded_rows = RoundUp(args.rows, kPatchRows);
#pragma unroll
  for (int j = 0; j < kVector; ++j) {
    const float inverse = 1 / scales[j];
    const auto at = [&](int i) { return patch[i][j] * factors[i] * inverse; };
    const auto four = [&](int i) { return FourBytes(at(i), at(i + 1), at(i + 2), at(i + 3)); };
    *reinterpret_cast<uint4*>(args.values + (out_row + j) * padded_rows + row) = {
        four(0), four(4), four(8), four(12)};
  }
}

__global__ void __launch_bounds__(kTileThreads)
    TransposeBytesKernel(const uint8_t* x, int64_t rows, int64_t width, uint8_t* out) {
  AwaitPreviousKernel();
  const int64_t row = PatchRow();
  const int64_t column = PatchColumn(kPatchRows);
  if (row >= rows || column >= width) return;
  alignas(16) uint32_t patch[kPatchRows][4];
#pragma unroll
  for (int i = 0; i < kPatchRows; ++i) {
    *reinterpret_cast<uint4*>(patch[i]) =
        row + i < rows
            ? *reinterpret_cast<const uint4*>(x + (blockIdx.z * rows + row + i) * width + column)
            : uint4{};
  }
#pragma unroll
  for (int j = 0; j < kPatchRows; ++j) {
    const auto two = [&](int i) {
      return __byte_perm(patch[i][j / 4], patch[i + 1][j / 4], 0x40 + 0x11 * (j % 4));
    };
    const auto four = [&](int i) { return __byte_perm(two(i), two(i + 2), 0x5410); };
    *reinterpret_cast<uint4*>(out + (blockIdx.z * width + column + j) * RoundUp(rows, kPatchRows) +
                              row) = {four(0), four(4), four(8), four(12)};
  }
}

}  // namespace

void QuantizeRows(const QuantizeArgs& args, const int32_t* group_ends, Stream stream) {
  Dispatch("QuantizeRows", args.type, [&](auto element) {
    const int threads = ThreadsFor(CeilDiv(args.width, kHeld * kVector), kMaxThreads);
    Launch(QuantizeRowsKernel<decltype(element)>, {dim3(args.rows), dim3(threads)}, stream, args,
           group_ends);
  });
}

void QuantizeColumns(const QuantizeArgs& args, Stream stream) {
  Launch(ClearScalesKernel, {dim3(CeilDiv(args.groups * args.width, kMaxThreads)), kMaxThreads},
         stream, args);
  Dispatch("QuantizeColumns", args.type, [&](auto element) {
    const dim3 grid = TileGrid(args.groups, args.rows, args.width, kVector);
    const dim3 scan(CeilDiv(args.width, kWarp * kVector),
                    CeilDiv(args.rows, kScanWarps * kPatchRows), args.groups);
    Launch(ColumnScalesKernel<decltype(element)>, {scan, kScanWarps * kWarp}, stream, args);
    Launch(QuantizeColumnsKernel<decltype(element)>, {grid, kTileThreads}, stream, args);
  });
}

void TransposeBytes(const uint8_t* x, int count, int64_t rows, int64_t width, uint8_t* out,
                    Stream stream) {
  Launch(TransposeBytesKernel, {TileGrid(count, rows, width, kPatchRows), kTileThreads}, stream, x,
         rows, width, out);
  CheckLaunch("TransposeBytes");
}

}  // namespace ft::kernels
