#include <mma.h>

#include "kernels/device.cuh"
#include "kernels/short_attention.h"

namespace ft::kernels {
namespace {

namespace wmma = nvcuda::wmma;

constexpr int kRow = kMaxShortRow;
constexpr int kTile = 16;
// A warp to each tile of the scores, and a thread to each vector of them.
constexpr int kWarps = (kRow / kTile) * (kRow / kTile);
constexpr int kThreads = kWarps * kWarp;
constexpr int kThreadsToAQuery = kRow / kVector;

using Tile = wmma::fragment<wmma::accumulator, kTile, kTile, kTile, float>;

// In shared memory. Each row has 16 spare bytes, against bank conflicts.
template <typename T, int kWidth>
struct alignas(32) Matrix {
  static constexpr int kStride = kWidth + 16 / sizeof(T);
  T at[kRow * kStride];
};

// Adds tile (row, column) of a times b, either of which may be taken transposed, to `sum`.
template <bool kTransposeA, bool kTransposeB, int kDepth, typename A, typename B>
__device__ void Multiply(const A& a, const B& b, int row, int column, Tile& sum) {
  using T = std::decay_t<decltype(a.at[0])>;
  using LayoutA = std::conditional_t<kTransposeA, wmma::col_major, wmma::row_major>;
  using LayoutB = std::conditional_t<kTransposeB, wmma::col_major, wmma::row_major>;
#pragma unroll
  for (int i = 0; i < kDepth; i += kTile) {
    wmma::fragment<wmma::matrix_a, kTile, kTile, kTile, T, LayoutA> left;
    wmma::fragment<wmma::matrix_b, kTile, kTile, kTile, T, LayoutB> right;
    wmma::load_matrix_sync(left, a.at + (kTransposeA ? i * A::kStride + row : row * A::kStride + i),
                           A::kStride);
    wmma::load_matrix_sync(right,
                           b.at + (kTransposeB ? column * B::kStride + i : i * B::kStride + column),
                           B::kStride);
    wmma::mma_sync(sum, left, right, sum);
  }
}

// One row of the batch and one KV head.
template <typename T, int kDim>
struct Row {
  // Of a [kRow, kDim] result.
  static constexpr int kTilesToAWarp = (kRow / kTile) * (kDim / kTile) / kWarps;

  int64_t first_token;
  int length;

  __device__ static int TileRow() { return threadIdx.x / kWarp % 2 * kTile; }
  __device__ static int TileColumn(int tile) {
    return (threadIdx.x / kWarp / 2 + 2 * tile) * kTile;
  }

  // Tokens past the row's end are zeros.
  __device__ void Read(const void* source, int heads, int head, Matrix<T, kDim>& to) const {
#pragma unroll
    for (int i = threadIdx.x * kVector; i < kRow * kDim; i += kThreads * kVector) {
      const int token = i / kDim;
      const Packed<T> values =
          token < length
              ? LoadPacked<T>(source, ((first_token + token) * heads + head) * kDim + i % kDim)
              : Narrow<T>({});
      StorePacked(to.at, token * to.kStride + i % kDim, values);
    }
  }

  // A tile's layout in registers is the hardware's own, so it passes through `scratch`.
  __device__ void Write(const Tile& values, int tile, Matrix<float, kRow>& scratch, void* target,
                        int heads, int head) const {
    float* own = scratch.at + TileRow() * scratch.kStride + TileColumn(0);
    wmma::store_matrix_sync(own, values, scratch.kStride, wmma::mem_row_major);
    __syncwarp();
    const int line = threadIdx.x % kWarp / 2;
    const int column = threadIdx.x % 2 * kVector;
    if (TileRow() + line < length) {
      Store<T>(target,
               ((first_token + TileRow() + line) * heads + head) * kDim + TileColumn(tile) + column,
               Load<float>(own, line * scratch.kStride + column));
    }
    __syncwarp();
  }

  // scores = a times b's transpose.
  __device__ static void Score(const Matrix<T, kDim>& a, const Matrix<T, kDim>& b,
                               Matrix<float, kRow>& scores) {
    Tile tile;
    wmma::fill_fragment(tile, 0);
    Multiply<false, true, kDim>(a, b, TileRow(), TileColumn(0), tile);
    wmma::store_matrix_sync(scores.at + TileRow() * scores.kStride + TileColumn(0), tile,
                            scores.kStride, wmma::mem_row_major);
  }
};

__device__ int Query() { return threadIdx.x / kThreadsToAQuery; }
__device__ int FirstKey() { return threadIdx.x % kThreadsToAQuery * kVector; }

template <typename M>
__device__ int OwnVector(const M& matrix) {
  return Query() * matrix.kStride + FirstKey();
}

// This thread's vector of the softmax.
__device__ Floats Probabilities(const Matrix<float, kRow>& scores, float scale, int window) {
  Floats x = Load<float>(scores.at, OwnVector(scores));
  float top = Max::kIdentity;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const int distance = Query() - FirstKey() - i;
    x[i] = distance < 0 || (window > 0 && distance >= window) ? -INFINITY : x[i] * scale;
    top = fmaxf(top, x[i]);
  }
  top = WarpReduce<Max>(top, kThreadsToAQuery);
  float mass = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) mass += x[i] = __expf(x[i] - top);
  return x * (1 / WarpReduce<Add>(mass, kThreadsToAQuery));
}

template <typename T, int kDim, bool kBackward>
__global__ void __launch_bounds__(kThreads) ShortAttentionKernel(const ShortAttentionArgs args) {
  AwaitPreviousKernel();
  using ThisRow = Row<T, kDim>;
  __shared__ Matrix<T, kDim> q, k, v, d_output;
  __shared__ Matrix<float, kRow> scores, d_probabilities;
  __shared__ Matrix<T, kRow> probabilities, d_scores;
  const ThisRow row = {args.bounds[blockIdx.x],
                       args.bounds[blockIdx.x + 1] - args.bounds[blockIdx.x]};
  if (row.length == 0) return;
  const float scale = rsqrtf(kDim);
  const int group = args.q_heads / args.kv_heads;
  row.Read(args.k, args.kv_heads, blockIdx.y, k);
  row.Read(args.v, args.kv_heads, blockIdx.y, v);
  Tile dk[ThisRow::kTilesToAWarp];
  Tile dv[ThisRow::kTilesToAWarp];
#pragma unroll
  for (int tile = 0; tile < ThisRow::kTilesToAWarp; ++tile) {
    wmma::fill_fragment(dk[tile], 0);
    wmma::fill_fragment(dv[tile], 0);
  }

  for (int head = blockIdx.y * group; head < (blockIdx.y + 1) * group; ++head) {
    row.Read(args.q, args.q_heads, head, q);
    if (kBackward) row.Read(args.output, args.q_heads, head, d_output);
    __syncthreads();
    ThisRow::Score(q, k, scores);
    if (kBackward) ThisRow::Score(d_output, v, d_probabilities);
    __syncthreads();
    const Floats p = Probabilities(scores, scale, args.window);
    Store<T>(probabilities.at, OwnVector(probabilities), p);
    if (kBackward) {
      Floats d = Load<float>(d_probabilities.at, OwnVector(d_probabilities));
      const float along = WarpReduce<Add>(Dot(p, d), kThreadsToAQuery);
#pragma unroll
      for (int i = 0; i < kVector; ++i) d[i] = p[i] * (d[i] - along) * scale;
      Store<T>(d_scores.at, OwnVector(d_scores), d);
    }
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < ThisRow::kTilesToAWarp; ++tile) {
      const int column = ThisRow::TileColumn(tile);
      Tile result;
      wmma::fill_fragment(result, 0);
      Multiply<false, false, kRow>(kBackward ? d_scores : probabilities, kBackward ? k : v,
                                   ThisRow::TileRow(), column, result);
      row.Write(result, tile, scores, kBackward ? args.dq : args.output, args.q_heads, head);
      if (!kBackward) continue;
      Multiply<true, false, kRow>(d_scores, q, ThisRow::TileRow(), column, dk[tile]);
      Multiply<true, false, kRow>(probabilities, d_output, ThisRow::TileRow(), column, dv[tile]);
    }
    __syncthreads();
  }
#pragma unroll
  for (int tile = 0; kBackward && tile < ThisRow::kTilesToAWarp; ++tile) {
    row.Write(dk[tile], tile, scores, args.dk, args.kv_heads, blockIdx.y);
    row.Write(dv[tile], tile, scores, args.dv, args.kv_heads, blockIdx.y);
  }
}

template <typename T, int kDim>
void LaunchIfDim(const ShortAttentionArgs& args, Stream stream) {
  if (args.head_dim != kDim) return;
  const auto kernel =
      args.dq ? ShortAttentionKernel<T, kDim, true> : ShortAttentionKernel<T, kDim, false>;
  Launch(kernel, {dim3(args.rows, args.kv_heads), kThreads}, stream, args);
}

}  // namespace

void ShortAttention(const ShortAttentionArgs& args, Stream stream) {
  Dispatch("ShortAttention", args.type, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 2) {
      LaunchIfDim<T, 32>(args, stream);
      LaunchIfDim<T, 64>(args, stream);
      LaunchIfDim<T, 128>(args, stream);
    }
  });
}

}  // namespace ft::kernels
