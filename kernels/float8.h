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
  const float* factors;  // Multiply x first. May be null.
  uint8_t* values;
  float* scales;
  int groups;
};

// A scale for each row. The factors are [groups, width], and with several groups `group_ends` says
// where the rows of each end.
void QuantizeRows(const QuantizeArgs& args, const int32_t* group_ends, Stream stream);

// A scale for each column of each of `groups` matrices. The factors are [rows]. `values` is their
// transposes, with rows padded with zeros to a multiple of kFloat8Alignment.
void QuantizeColumns(const QuantizeArgs& args, Stream stream);

// Of `count` matrices, padded in the same way. `width` is a multiple of kFloat8Alignment.
void TransposeBytes(const uint8_t* x, int count, int64_t rows, int64_t width, uint8_t* out,
                    Stream stream);

}  // namespace ft::kernels
