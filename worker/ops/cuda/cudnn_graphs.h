#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <unordered_map>

#include "kernels/types.h"

// Causal attention over packed rows, as cuDNN graphs. No LibTorch here: the frontend's headers take
// a minute to compile.
namespace ft::ops::cudnn {

// What a graph is built for.
struct Shape {
  bool backward = false;
  bool bfloat16 = false;
  int64_t rows = 0;
  int64_t longest = 0;
  int64_t most_tokens = 0;
  int64_t q_heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;

  int64_t window = 0;

  auto operator<=>(const Shape&) const = default;
};

// A graph's arguments. All are dense: cuDNN 9.19 writes dq and dk at q's and k's offsets, whatever
// it is told. The statistics are [tokens, q_heads]: with heads first, gradients are silently zero.
// Offsets are the int64 row bounds times the elements of a token.
enum Argument : int64_t {
  kQ = 1,
  kK,
  kV,
  kOutput,
  kStatistics,
  kDOutput,
  kDQ,
  kDK,
  kDV,
  kLengths,
  kQOffsets,
  kKvOffsets,
  kStatisticsOffsets,
};
using Arguments = std::unordered_map<int64_t, void*>;

class Graph {
 public:
  virtual ~Graph() = default;

  virtual int64_t workspace_bytes() const = 0;
  virtual void Run(Arguments& arguments, void* workspace, kernels::Stream stream) = 0;
};

// Compiles kernels for the current device, which takes a good part of a second. Any thread may.
std::unique_ptr<Graph> BuildGraph(const Shape& shape);

}  // namespace ft::ops::cudnn
