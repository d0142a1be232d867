#pragma once

#include <vector>

#include "worker/ops/ops.h"

namespace ft::weights {

// A matrix's gradient as dy's transpose times x. With few tokens these are far smaller than their
// product, which then exists only inside the optimizer's kernel.
struct Factors {
  // Where the matrix starts in its buffer.
  int64_t offset = 0;
  at::Tensor dy;
  at::Tensor x;
};

// Where the backward pass puts a unit's gradient.
struct OpenGradient {
  // For the buffer from `first` on.
  ops::Sink sink;
  int64_t first = 0;
  // The matrices before this go to `factors`.
  int64_t factors_end = 0;
  std::vector<Factors>* factors = nullptr;
};

}  // namespace ft::weights
