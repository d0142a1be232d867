#include "kernels/gemm_kernel.cuh"

namespace ft::kernels {
namespace {

using namespace gemm;

struct StoreEpilogue : PlainEpilogue {
  Output out;

  __device__ void Finish(const float* sums, const Tile& tile, int column, const Stage&,
                         Writer& writer) const {
    writer.Put(Narrowed(sums), out, tile, column);
  }
};

}  // namespace

void Gemm(const GemmArgs& args, void* out, Stream stream) {
  const StoreEpilogue epilogue = {{}, Output(out, args.rows, args.columns)};
  args.forward ? LaunchLinear<true>(args, epilogue, stream)
               : LaunchLinear<false>(args, epilogue, stream);
}

}  // namespace ft::kernels
