#include "worker/ops/cuda/cudnn_attention.h"

#include <c10/cuda/CUDAFunctions.h>

#include "common/arithmetic.h"
#include "worker/ops/cuda/launch.h"

namespace ft::ops {
namespace {

int64_t WholeTiles(int64_t tokens) { return RoundUp(tokens, 128); }

cudnn::Shape ShapeOf(const Qkv& in, const RowBounds& rows, int64_t window, bool backward) {
  return {.backward = backward,
          .bfloat16 = in.q.scalar_type() == at::kBFloat16,
          .rows = rows.on_device.size(0) - 1,
          .longest = WholeTiles(rows.longest),
          .most_tokens = WholeTiles(rows.most_tokens),
          .q_heads = in.q.size(1),
          .kv_heads = in.k.size(1),
          .head_dim = in.q.size(2),

          .window = window < rows.longest ? window : 0};
}

// The bounds times `stride`, or with 0 the rows' lengths.
void* Derived(const RowBounds& rows, int64_t stride) {
  Tensor& derived = rows.derived[stride];
  if (!derived.defined()) {
    derived = stride == 0 ? rows.on_device.diff() : rows.on_device.to(at::kLong).mul_(stride);
  }
  return derived.data_ptr();
}

}  // namespace

const CudnnAttention::PendingGraph& CudnnAttention::GraphFor(const cudnn::Shape& shape) {
  PendingGraph& graph = graphs_[shape];
  if (graph.valid()) return graph;
  graph = std::async(std::launch::async, [shape, device = c10::cuda::current_device()] {
    c10::cuda::set_device(device, /*force=*/true);
    return cudnn::BuildGraph(shape);
  });
  return graph;
}

void CudnnAttention::Run(const cudnn::Shape& shape, const Qkv& in, const RowBounds& rows,
                         const Attended& attended, cudnn::Arguments arguments) {
  arguments.insert({{cudnn::kQ, Data(in.q)},
                    {cudnn::kK, Data(in.k)},
                    {cudnn::kV, Data(in.v)},
                    {cudnn::kOutput, Data(attended.output)},
                    {cudnn::kStatistics, Data(attended.log_sums)},
                    {cudnn::kLengths, Derived(rows, 0)},
                    {cudnn::kKvOffsets, Derived(rows, shape.kv_heads * shape.head_dim)},
                    {cudnn::kQOffsets, Derived(rows, shape.q_heads * shape.head_dim)},
                    {cudnn::kStatisticsOffsets, Derived(rows, shape.q_heads)}});
  cudnn::Graph& graph = *GraphFor(shape).get();
  const Tensor workspace = EmptyBeside(in.q, {graph.workspace_bytes()}, at::kByte);
  graph.Run(arguments, workspace.data_ptr(), CurrentStream());
}

Attended CudnnAttention::Forward(const Qkv& in, const RowBounds& rows, int64_t window) {
  // The backward graph compiles meanwhile.
  GraphFor(ShapeOf(in, rows, window, /*backward=*/true));
  const cudnn::Shape shape = ShapeOf(in, rows, window, /*backward=*/false);
  Attended attended = {EmptyLike(in.q),
                       EmptyBeside(in.q, {shape.most_tokens, shape.q_heads}, at::kFloat)};
  Run(shape, in, rows, attended, {});
  return attended;
}

Qkv CudnnAttention::Backward(const Qkv& in, const RowBounds& rows, int64_t window,
                             const Attended& attended, const Tensor& d_output) {
  Qkv gradients = {EmptyLike(in.q), EmptyLike(in.k), EmptyLike(in.v)};
  Run(ShapeOf(in, rows, window, /*backward=*/true), in, rows, attended,
      {{cudnn::kDOutput, Data(d_output)},
       {cudnn::kDQ, Data(gradients.q)},
       {cudnn::kDK, Data(gradients.k)},
       {cudnn::kDV, Data(gradients.v)}});
  return gradients;
}

}  // namespace ft::ops
