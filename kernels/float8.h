#pragma once

#include "kernels/types.h"

// Quantisation to FP8 (e4m3). A value times its scale is the number that it stands for.
namespace ft::kernels {

constexpr float kFloat8Max = 448;
// Keeps a scale's inverse finite for a row of zeros.
constexpr float kSmallestMagnitude = 1e-30F;
// FP8 matmuls sum over a multiple of this many elements.
constexpr int kFloat8Alignment = 16;

struct QuantizeArgs {
  Type type;
  int64_t rows;
  int width;
  const void* x;
  uint8_t* values;
  float* scales;
};

// A scale for each row of x * column_factors. The factors may be null.
void QuantizeRows(const QuantizeArgs& args, const float* column_factors, Stream stream);

// A scale for each column. `values` is [width, rows rounded up to kFloat8Alignment], padded with
// zeros.
void QuantizeColumns(const QuantizeArgs& args, Stream stream);

// Both sizes are multiples of kFloat8Alignment.
void TransposeBytes(const uint8_t* x, int64_t rows, int64_t width, uint8_t* out, Stream stream);

}  // namespace ft::kernels
