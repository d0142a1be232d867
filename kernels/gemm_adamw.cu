#include "kernels/adamw_vector.cuh"
#include "kernels/gemm_kernel.cuh"

namespace ft::kernels {
namespace {

using namespace gemm;

struct AdamWEpilogue : PlainEpilogue<AdamWEpilogue> {
  static constexpr int kFinisherWarps = 11;

  AdamWArgs args;
  int columns;

  // The weights and the two moments.
  struct Inputs {
    Vector stored[3];
  };

  __device__ int64_t OffsetOf(Place at) const { return int64_t{at.row} * columns + at.column; }

  __device__ Inputs Read(Place at) const {
    const auto read = [&](const void* array) {
      return LoadInOrder(static_cast<const BFloat16*>(array) + OffsetOf(at));
    };
    return {{read(args.weights), read(args.first_moment), read(args.second_moment)}};
  }

  __device__ void Prefetch(Place at, int count) const {
    for (const void* array : {args.weights, args.first_moment, args.second_moment}) {
      PrefetchRow(static_cast<const BFloat16*>(array) + OffsetOf(at), count);
    }
  }

  struct Work {
    const AdamWEpilogue& epilogue;
    AdamWUpdate update;

    __device__ void Finish(const Vector* outputs, const Inputs& in, Place at) const {
      UpdateVector(epilogue.args, update, epilogue.OffsetOf(at), outputs[0].Widen(), in.stored);
    }
  };

  __device__ bool Skips() const { return args.record->applied == 0; }
  __device__ Work Start() const { return {*this, {args.config, *args.record, args.buffer}}; }
};

}  // namespace

void GemmAndAdamW(const GemmArgs& args, const AdamWArgs& update, Stream stream) {
  LaunchGemm<Layout<GemmForm::kWeightGradient>>(
      args, AdamWEpilogue{{}, update, args.product.columns}, stream);
}

}  // namespace ft::kernels
