#pragma once

#include "kernels/adamw.h"
#include "kernels/types.h"

// Hopper's matmuls with more work folded in than cuBLAS takes: LoRA's terms, SwiGLU, experts in
// FP8, and AdamW. Everything that is not FP8 or said to be fp32 is bf16.
namespace ft::kernels {

constexpr int kMaxTerms = 3;
// SwiGLU's width, and that of a weight that AdamW updates, are multiples of this.
constexpr int kGemmColumns = 64;

// A matrix, or one for each group. Its pitch makes whole 16-byte chunks.
struct Operand {
  const void* data = nullptr;
  int64_t pitch = 0;
  int64_t group_pitch = 0;
};

// left [rows, rank] times right [rank, columns], added to the product from `first_column` on.
struct GemmTerm {
  Operand left;
  Operand right;
  int rank = 0;
  int first_column = 0;
  int columns = 0;
};

// left [rows, depth] times right [depth, columns], plus the terms and the bias.
struct GemmArgs {
  int rows = 0;
  int columns = 0;
  int depth = 0;
  Operand left;
  Operand right;
  // Whether the right operands are stored as [columns, depth], as in a forward pass. One in FP8
  // always is.
  bool forward = false;

  // Of `left` and `right`. The tensor cores keep such sums to 14 bits.
  bool float8 = false;
  // For FP8. Null stands for ones.
  const float* row_scales = nullptr;
  const float* column_scales = nullptr;  // [groups, columns]

  int term_count = 0;
  GemmTerm terms[kMaxTerms];  // NOLINT(*-avoid-c-arrays): kernels index it.
  const void* bias = nullptr;

  // For experts: where each group of rows ends. Each has its own right operands.
  int groups = 1;
  const int32_t* group_ends = nullptr;
};

void Gemm(const GemmArgs& args, void* out, Stream stream);

struct GemmSwiglu {
  void* gate_up;           // [rows, 2 * width]
  void* activation;        // [rows, width]
  const float* row_scale;  // Multiplies the activation. May be null.
  float* d_row_scale;      // [width / kGemmColumns, rows], to be summed. Null with `row_scale`.
};

// The product is `gate_up`, which is written unless it is null.
void GemmAndSwiglu(const GemmArgs& args, const GemmSwiglu& swiglu, Stream stream);

// The product is the activation's gradient, and `gate_up` is replaced by its own. `activation` is
// written unless it is null.
void GemmAndSwigluBackward(const GemmArgs& args, const GemmSwiglu& swiglu, Stream stream);

// The product is the gradient of bf16 `update.weights`. `left` is stored as [depth, rows].
void GemmAndAdamW(const GemmArgs& args, const AdamWArgs& update, Stream stream);

}  // namespace ft::kernels
