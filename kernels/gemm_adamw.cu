#include "kernels/adamw_vector.cuh"
#include "kernels/gemm_kernel.cuh"

namespace ft::kernels {
namespace {

using namespace gemm;

struct AdamWEpilogue {
  static constexpr bool kGated = false;
  static constexpr int kInputs = 3;

  AdamWArgs args;
  int columns;

  struct Work {
    const AdamWEpilogue& epilogue;
    AdamWUpdate update;

    __device__ void Finish(const Vector* vectors, Place at) const {
      UpdateVector(epilogue.args, update, epilogue.OffsetOf(at), vectors[0].Widen(), vectors + 1);
    }
  };

  __device__ bool Skips() const { return args.record->applied == 0; }
  __device__ Work Start() const { return {*this, {args.config, *args.record, args.buffer}}; }
  __device__ int64_t OffsetOf(Place at) const { return int64_t{at.row} * columns + at.column; }

  __device__ const BFloat16* Input(int i, Place at) const {
    const void* array = i == 0 ? args.weights : i == 1 ? args.first_moment : args.second_moment;
    return static_cast<const BFloat16*>(array) + OffsetOf(at);
  }
};

}  // namespace

void GemmAndAdamW(const GemmArgs& args, const AdamWArgs& update, Stream stream) {
  Launch<Layout<GemmForm::kWeightGradient>>(args, AdamWEpilogue{update, args.product.columns},
                                            stream);
}

}  // namespace ft::kernels
