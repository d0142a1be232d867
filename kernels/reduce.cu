#include "kernels/device.cuh"
#include "kernels/reduce.h"

namespace ft::kernels {
namespace {

constexpr int kThreads = 256;

// A block sums one vector of columns.
__global__ void __launch_bounds__(kThreads) SumPartsKernel(const SumPartsArgs args) {
  AwaitPreviousKernel();
  __shared__ Floats of_warp[kThreads / kWarp];
  const int column = blockIdx.x * kVector;
  Floats sum = {};
#pragma unroll 4
  for (int64_t part = threadIdx.x; part < args.count; part += kThreads) {
    sum += Load<float>(args.parts, part * args.width + column);
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) sum[i] = WarpReduce<Add>(sum[i]);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kThreads / kWarp; ++warp) sum += of_warp[warp];
  if (args.accumulate) sum += Load(args.out, column);
  Store(args.out, column, sum);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    SumSquaresKernel(const void* x, int64_t size, float* parts) {
  AwaitPreviousKernel();
  constexpr int64_t kStride = int64_t{kSquareParts} * kThreads * kVector;
  float sum = 0;
#pragma unroll 4
  for (int64_t i = (blockIdx.x * kThreads + threadIdx.x) * kVector; i < size; i += kStride) {
    const Floats values = Load<T>(x, i);
    sum += Dot(values, values);
  }
  sum = BlockReduce<Add>(sum);
  if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

}  // namespace

void SumParts(const SumPartsArgs& args, Stream stream) {
  Launch(SumPartsKernel, {args.width / kVector, kThreads}, stream, args);
  CheckLaunch("SumParts");
}

void SumSquares(Array x, int64_t size, float* parts, Stream stream) {
  Dispatch("SumSquares", x.type, [&](auto element) {
    Launch(SumSquaresKernel<decltype(element)>, {kSquareParts, kThreads}, stream, x.data, size,
           parts);
  });
}

}  // namespace ft::kernels
