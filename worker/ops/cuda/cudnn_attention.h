#pragma once

#include <future>
#include <map>

#include "worker/ops/cuda/cudnn_graphs.h"
#include "worker/ops/ops.h"

namespace ft::ops {

// Attention through cuDNN, with a graph kept for each shape.
class CudnnAttention {
 public:
  Attended Forward(const Qkv& in, const RowBounds& rows, int64_t window);
  Qkv Backward(const Qkv& in, const RowBounds& rows, int64_t window, const Attended& attended,
               const Tensor& d_output);

 private:
  using PendingGraph = std::shared_future<std::unique_ptr<cudnn::Graph>>;

  const PendingGraph& GraphFor(const cudnn::Shape& shape);
  void Run(const cudnn::Shape& shape, const Qkv& in, const RowBounds& rows,
           const Attended& attended, cudnn::Arguments arguments);

  std::map<cudnn::Shape, PendingGraph> graphs_;
};

}  // namespace ft::ops
