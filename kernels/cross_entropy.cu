#include "kernels/cross_entropy.h"
#include "kernels/device.cuh"

namespace ft::kernels {
namespace {

constexpr int kMaxThreads = 1024;
// Vectors that a thread has in flight.
constexpr int kDepth = 4;
constexpr float kLog2E = 1.4426950408889634F;
// Stands for the logits past the vocabulary's end. Finite, so that 0 times it is 0.
constexpr float kAbsent = -1e30F;

__device__ float Exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// The softmax's sums over the logits seen so far, relative to their maximum.
struct OnlineSoftmax {
  float top = kAbsent;
  float mass = 0;      // The sum of exp(x - top).
  float weighted = 0;  // The sum of exp(x - top) * (x - top).

  __device__ void Raise(float new_top) {
    const float shift = top - new_top;
    const float factor = Exp2(shift * kLog2E);
    weighted = (weighted + mass * shift) * factor;
    mass *= factor;
    top = new_top;
  }

  __device__ void Add(float x) {
    const float term = Exp2((x - top) * kLog2E);
    mass += term;
    weighted += term * (x - top);
  }
};

template <typename T>
__device__ void LoadAhead(const T* row, int first, int vocab, Packed<T> (&ahead)[kDepth]) {
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    const int column = first + i * blockDim.x * kVector;
    if (column < vocab) ahead[i] = LoadPacked<T>(row, column);
  }
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads) CrossEntropyKernel(const CrossEntropyArgs args) {
  AwaitPreviousKernel();
  T* row = static_cast<T*>(args.logits) + blockIdx.x * args.stride;
  const int target = args.targets[blockIdx.x];
  const float target_logit = static_cast<float>(row[max(target, 0)]);
  const int sweep = blockDim.x * kVector * kDepth;

  OnlineSoftmax softmax;
  // The largest logit before the target's, which wins a tie as it does in argmax.
  float top_before = kAbsent;
  int first = threadIdx.x * kVector;
  for (; first < args.vocab; first += sweep) {
    Packed<T> ahead[kDepth];
    LoadAhead(row, first, args.vocab, ahead);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int column = first + i * blockDim.x * kVector;
      if (column >= args.vocab) break;
      Floats x = ahead[i].Widen();
      if (column + kVector > args.vocab || (column < target && target < column + kVector)) {
#pragma unroll
        for (int j = 0; j < kVector; ++j) {
          if (column + j >= args.vocab) x[j] = kAbsent;
          if (column + j < target) top_before = fmaxf(top_before, x[j]);
        }
      }
      float top = x[0];
#pragma unroll
      for (int j = 1; j < kVector; ++j) top = fmaxf(top, x[j]);
      if (column + kVector <= target) top_before = fmaxf(top_before, top);
      if (top > softmax.top) softmax.Raise(top);
#pragma unroll
      for (int j = 0; j < kVector; ++j) softmax.Add(x[j]);
    }
  }
  softmax.Raise(BlockReduce<Max>(softmax.top));
  const float mass = BlockReduce<Add>(softmax.mass);
  const float weighted = BlockReduce<Add>(softmax.weighted);
  top_before = BlockReduce<Max>(top_before);
  const float log_mass = logf(mass);
  if (threadIdx.x == 0) {
    float* scores = args.scores + 3 * int64_t{blockIdx.x};
    scores[0] = target < 0 ? 0 : softmax.top - target_logit + log_mass;
    scores[1] = target < 0 ? 0 : log_mass - weighted / mass;
    scores[2] = target >= 0 && target_logit == softmax.top && top_before < target_logit;
  }
  if (!args.weights) return;

  const float weight = target < 0 ? 0 : args.weights[blockIdx.x] * *args.loss_scale;
  const float factor = weight / mass;
  // Backwards, since the end of the row was read last.
  for (first -= sweep; first >= 0; first -= sweep) {
    Packed<T> ahead[kDepth];
    LoadAhead(row, first, args.vocab, ahead);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int column = first + i * blockDim.x * kVector;
      if (column >= args.vocab) break;
      Floats x = ahead[i].Widen();
#pragma unroll
      for (int j = 0; j < kVector; ++j) x[j] = Exp2((x[j] - softmax.top) * kLog2E) * factor;
      if (column <= target && target < column + kVector) {
#pragma unroll
        for (int j = 0; j < kVector; ++j) x[j] -= column + j == target ? weight : 0;
      }
      Store<T>(row, column, x);
    }
  }
}

}  // namespace

void CrossEntropy(const CrossEntropyArgs& args, Stream stream) {
  Dispatch("CrossEntropy", args.type, [&](auto element) {
    // Long rows take whole multiprocessors, so that the rows in flight fit in the L2 cache.
    const int threads = ThreadsFor(CeilDiv(args.vocab, 2 * kDepth * kVector), kMaxThreads);
    Launch(CrossEntropyKernel<decltype(element)>, {args.rows, threads}, stream, args);
  });
}

}  // namespace ft::kernels
