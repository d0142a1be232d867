#include "worker/ops/cuda/cudnn_graphs.h"

#include <cudnn_frontend.h>

#include <cmath>
#include <map>
#include <stdexcept>

// Only the frontend's opt-in engines call the driver. Linking it would keep the trainer from
// starting on a machine with no GPU.
#pragma weak cuDeviceGet
#pragma weak cuGetErrorString
#pragma weak cuKernelSetAttribute
#pragma weak cuLaunchKernel
#pragma weak cuLibraryGetKernel
#pragma weak cuLibraryLoadData
#pragma weak cuLibraryUnload
#pragma weak cuTensorMapEncodeTiled

namespace ft::ops::cudnn {
namespace {

namespace fe = cudnn_frontend;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

void Check(fe::error_t status) {
  if (status.is_bad()) throw std::runtime_error("cuDNN attention: " + status.get_message());
}

void Check(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuDNN: ") + cudnnGetErrorString(status));
}

class AttentionGraph : public Graph {
 public:
  explicit AttentionGraph(const Shape& shape) : shape_(shape) {
    Check(cudnnCreate(&handle_));
    graph_.set_io_data_type(shape.bfloat16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    const Node q = LikeQ(Input(), kQ);
    const Node k = LikeK(Input(), kK);
    const Node v = LikeK(Input(), kV);
    shape.backward ? AddBackward(q, k, v) : AddForward(q, k, v);
    Check(graph_.build(handle_, {fe::HeurMode_t::A}));
    Check(graph_.get_workspace_size(workspace_bytes_));
  }
  ~AttentionGraph() override { cudnnDestroy(handle_); }
  AttentionGraph(const AttentionGraph&) = delete;
  AttentionGraph& operator=(const AttentionGraph&) = delete;

  int64_t workspace_bytes() const override { return workspace_bytes_; }

  void Run(Arguments& arguments, void* workspace, kernels::Stream stream) override {
    Check(cudnnSetStream(handle_, stream));
    Check(graph_.execute(handle_, arguments, workspace));
  }

 private:
  Node Input() { return graph_.tensor(fe::graph::Tensor_attributes()); }

  // An array with an entry for each row, or for each bound.
  Node PerRow(Argument argument) {
    Node& node = per_row_[argument];
    if (node) return node;
    const bool lengths = argument == kLengths;
    node = Input();
    node->set_uid(argument)
        .set_dim({shape_.rows + (lengths ? 0 : 1), 1, 1, 1})
        .set_stride({1, 1, 1, 1})
        .set_data_type(lengths ? fe::DataType_t::INT32 : fe::DataType_t::INT64);
    return node;
  }

  Node Describe(Node node, Argument argument, int64_t heads, int64_t width, Argument offsets) {
    node->set_uid(argument)
        .set_dim({shape_.rows, heads, shape_.longest, width})
        .set_stride({shape_.longest * heads * width, width, heads * width, 1})
        .set_ragged_offset(PerRow(offsets))
        .set_is_virtual(false);
    return node;
  }

  Node LikeQ(const Node& node, Argument argument) {
    return Describe(node, argument, shape_.q_heads, shape_.head_dim, kQOffsets);
  }

  Node LikeK(const Node& node, Argument argument) {
    return Describe(node, argument, shape_.kv_heads, shape_.head_dim, kKvOffsets);
  }

  Node Statistics(const Node& node) {
    node->set_data_type(fe::DataType_t::FLOAT);
    return Describe(node, kStatistics, shape_.q_heads, 1, kStatisticsOffsets);
  }

  template <typename Attributes>
  Attributes Masked() {
    Attributes attributes;
    attributes.set_attn_scale(1 / std::sqrt(static_cast<float>(shape_.head_dim)))
        .set_causal_mask(true)
        .set_padding_mask(true)
        .set_seq_len_q(PerRow(kLengths))
        .set_seq_len_kv(PerRow(kLengths));
    if (shape_.window > 0) attributes.set_sliding_window_length(static_cast<int>(shape_.window));
    return attributes;
  }

  void AddForward(const Node& q, const Node& k, const Node& v) {
    const auto [output, statistics] =
        graph_.sdpa(q, k, v, Masked<fe::graph::SDPA_attributes>().set_generate_stats(true));
    LikeQ(output, kOutput);
    Statistics(statistics);
  }

  void AddBackward(const Node& q, const Node& k, const Node& v) {
    const auto [dq, dk, dv] = graph_.sdpa_backward(
        q, k, v, LikeQ(Input(), kOutput), LikeQ(Input(), kDOutput), Statistics(Input()),
        Masked<fe::graph::SDPA_backward_attributes>()
            .set_max_total_seq_len_q(shape_.most_tokens)
            .set_max_total_seq_len_kv(shape_.most_tokens));
    LikeQ(dq, kDQ);
    LikeK(dk, kDK);
    LikeK(dv, kDV);
  }

  Shape shape_;
  cudnnHandle_t handle_ = nullptr;
  fe::graph::Graph graph_;
  std::map<Argument, Node> per_row_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Graph> BuildGraph(const Shape& shape) {
  return std::make_unique<AttentionGraph>(shape);
}

}  // namespace ft::ops::cudnn
