#pragma once

#include "kernels/types.h"

namespace ft::kernels {

struct SumPartsArgs {
  const float* parts;  // [count, width]
  int count;
  int width;
  Array out;  // [width]
  bool accumulate;
};
void SumParts(const SumPartsArgs& args, Stream stream);

constexpr int kSquareParts = 1024;

// Writes kSquareParts numbers that add up to the sum of the squares of `x`.
void SumSquares(Array x, int64_t size, float* parts, Stream stream);

}  // namespace ft::kernels
