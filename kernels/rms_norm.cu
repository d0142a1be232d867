#include "kernels/device.cuh"
#include "kernels/rms_norm.h"

namespace ft::kernels {
namespace {

// A block holds a row in registers, this many vectors to a thread.
constexpr int kItems = 2;
constexpr int kMaxThreads = kMaxNormWidth / (kItems * kVector);

int NormThreads(int width) { return ThreadsFor(CeilDiv(width, kItems * kVector), kMaxThreads); }

__device__ int Column(int item) { return (item * blockDim.x + threadIdx.x) * kVector; }

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) AddRmsNormKernel(const AddRmsNormArgs args) {
  const int64_t row = int64_t{blockIdx.x} * args.width;
  Floats x[kItems] = {};
  Floats delta[kItems] = {};
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (Column(i) >= args.width) continue;
    x[i] = Load<T>(args.x, row + Column(i));
    if (args.delta) delta[i] = Load<T>(args.delta, row + Column(i));
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (args.delta && Column(i) < args.width) {
      x[i] += delta[i];
      Store<T>(args.sum, row + Column(i), x[i]);
      // The backward pass and recomputation see the rounded sum, so the norm must too.
      x[i] = Narrow<T>(x[i]).Widen();
    }
    squares += Dot(x[i], x[i]);
  }
  const float inverse_rms = InverseRms(BlockReduce<Add>(squares), args.width, args.epsilon);
  if (threadIdx.x == 0) args.inverse_rms[blockIdx.x] = inverse_rms;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (Column(i) >= args.width) continue;
    Store<T>(args.normed, row + Column(i), x[i] * inverse_rms * Load<T>(args.weight, Column(i)));
  }
}

template <typename T, bool kTrained>
__global__ void __launch_bounds__(kMaxThreads)
    RmsNormBackwardKernel(const RmsNormBackwardArgs args) {
  Floats d_weight[kItems] = {};
  for (int64_t index = blockIdx.x; index < args.rows; index += gridDim.x) {
    const int64_t row = index * args.width;
    const float inverse_rms = args.inverse_rms[index];
    Packed<T> x[kItems];
    Packed<T> dy[kItems];
    Packed<T> d_residual[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (Column(i) >= args.width) continue;
      x[i] = LoadPacked<T>(args.x, row + Column(i));
      dy[i] = LoadPacked<T>(args.gradient, row + Column(i));
      if (args.d_residual) d_residual[i] = LoadPacked<T>(args.d_residual, row + Column(i));
    }
    float along = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (Column(i) >= args.width) continue;
      const Floats product = dy[i].Widen() * x[i].Widen() * inverse_rms;
      if (kTrained) d_weight[i] += product;
      along += Dot(product, Load<T>(args.weight, Column(i)));
    }
    along = BlockReduce<Add>(along) * inverse_rms / args.width;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (Column(i) >= args.width) continue;
      Floats dx = dy[i].Widen() * Load<T>(args.weight, Column(i));
      dx += x[i].Widen() * -along;
      dx = dx * inverse_rms;
      if (args.d_residual) dx += d_residual[i].Widen();
      Store<T>(args.gradient, row + Column(i), dx);
    }
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (!kTrained || Column(i) >= args.width) continue;
    Store<float>(args.d_weight_parts, int64_t{blockIdx.x} * args.width + Column(i), d_weight[i]);
  }
}

}  // namespace

void AddRmsNorm(const AddRmsNormArgs& args, Stream stream) {
  Dispatch("AddRmsNorm", args.type, [&](auto element) {
    AddRmsNormKernel<decltype(element)><<<args.rows, NormThreads(args.width), 0, stream>>>(args);
  });
}

int RmsNormBackwardParts(int64_t rows, int width) {
  // As many blocks as are resident at once: more would only add parts to sum.
  return std::min<int64_t>(rows, Multiprocessors() * std::max(1, 768 / NormThreads(width)));
}

void RmsNormBackward(const RmsNormBackwardArgs& args, Stream stream) {
  Dispatch("RmsNormBackward", args.type, [&](auto element) {
    using T = decltype(element);
    const int threads = NormThreads(args.width);
    if (args.d_weight_parts) {
      const int parts = RmsNormBackwardParts(args.rows, args.width);
      RmsNormBackwardKernel<T, true><<<parts, threads, 0, stream>>>(args);
    } else {
      RmsNormBackwardKernel<T, false><<<args.rows, threads, 0, stream>>>(args);
    }
  });
}

}  // namespace ft::kernels
