#include "kernels/adamw.h"
#include "kernels/device.cuh"

namespace ft::kernels {
namespace {

constexpr int kThreads = 256;
// Vectors to a thread, over which it spreads the cost of reading the step's factors.
constexpr int kItems = 4;

__global__ void DecideUpdateKernel(const AdamWConfig config, StepRecord* record) {
  DecideUpdate(config, *record);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) AdamWKernel(const AdamWArgs args) {
  if (args.record->applied == 0) return;
  const AdamWUpdate update(args.config, *args.record, args.buffer);
#pragma unroll 1
  for (int item = 0; item < kItems; ++item) {
    const int64_t offset =
        ((int64_t{blockIdx.x} * kItems + item) * kThreads + threadIdx.x) * kVector;
    if (offset >= args.size) return;
    const Packed<T> stored[] = {LoadPacked<T>(args.weights, offset),
                                LoadPacked<T>(args.first_moment, offset),
                                LoadPacked<T>(args.second_moment, offset)};
    const Floats gradient = Load(args.gradient, offset);
    Floats weight = stored[0].Widen();
    Floats first = stored[1].Widen();
    Floats second = stored[2].Widen();
    // The mask changes nothing, but tells the compiler which elements share their random bits.
    const uint64_t index = (args.first_index + offset) & ~uint64_t{kVector - 1};
    const bool decays = index < args.decay_end;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      update.Apply(gradient[i], decays, weight[i], first[i], second[i]);
      if (sizeof(T) == 2) update.RoundAt(index | i, weight[i], first[i], second[i]);
    }
    Store<T>(args.weights, offset, weight);
    Store<T>(args.first_moment, offset, first);
    Store<T>(args.second_moment, offset, second);
    if (sizeof(T) == 4 && args.copy.data) Store(args.copy, offset, weight);
  }
}

}  // namespace

void LaunchDecideUpdate(const AdamWConfig& config, StepRecord* record, Stream stream) {
  DecideUpdateKernel<<<1, 1, 0, stream>>>(config, record);
  CheckLaunch("DecideUpdate");
}

void AdamW(const AdamWArgs& args, Stream stream) {
  const auto kernel = args.type == Type::kFloat32 ? AdamWKernel<float> : AdamWKernel<__nv_bfloat16>;
  kernel<<<CeilDiv(args.size, kItems * kThreads * kVector), kThreads, 0, stream>>>(args);
  CheckLaunch("AdamW");
}

}  // namespace ft::kernels
