#pragma once

#include "kernels/device.cuh"
#include "kernels/rope.h"

namespace ft::kernels {

// RoPE on a wgmma's fp32 sums, in which a thread has both elements of each pair that turns
// together. Turns the first `heads` heads of one of the thread's two lines. A `direction` of -1
// turns back.
template <int kDim, int kCount>
__device__ void TurnSums(float (&sums)[kCount], int half, int heads, const Angles& angles,
                         int token, float direction) {
  const float* own = angles.table + int64_t{angles.positions[token]} * kDim + Lane() % 4 * 2;
#pragma unroll
  for (int column = 0; column < kDim / 2; column += 8) {
    const float2 cosines = __ldg(reinterpret_cast<const float2*>(own + column));
    const float2 sines = __ldg(reinterpret_cast<const float2*>(own + kDim / 2 + column));
#pragma unroll
    for (int i = 0; i < 4 * kCount / kDim; ++i) {
      if (i / 2 >= heads) continue;
      const int low = i / 2 * kDim / 2 + column / 2 + 2 * half + i % 2;
      const float cosine = i % 2 == 0 ? cosines.x : cosines.y;
      const float sine = (i % 2 == 0 ? sines.x : sines.y) * direction;
      const float x = sums[low];
      const float y = sums[low + kDim / 4];
      sums[low] = x * cosine - y * sine;
      sums[low + kDim / 4] = y * cosine + x * sine;
    }
  }
}

}  // namespace ft::kernels
