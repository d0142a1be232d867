#pragma once

#include "kernels/types.h"

namespace ft::kernels {

struct Total {
  Array out;  // [width]
  bool accumulate;
};

struct SumPartsArgs {
  const float* parts;  // [count, 1 or 2 totals, width]
  int count;
  int width;
  Total first;
  Total second;  // Its array may be null.
};
void SumParts(const SumPartsArgs& args, Stream stream);

constexpr int kSquareParts = 1024;

// Writes kSquareParts numbers that add up to the sum of the squares of `x`.
void SumSquares(Array x, int64_t size, float* parts, Stream stream);

}  // namespace ft::kernels
