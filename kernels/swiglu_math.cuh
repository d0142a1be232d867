#pragma once

namespace ft::kernels {

// SwiGLU of one element, for its own kernels and the matmuls' epilogues.
class Gated {
 public:
  __device__ Gated(float gate, float up) : up_(up) {
    sigmoid_ = __fdividef(1, 1 + __expf(-gate));
    silu_ = gate * sigmoid_;
  }

  __device__ float value() const { return silu_ * up_; }
  __device__ float slope_of_gate() const { return up_ * (sigmoid_ + silu_ * (1 - sigmoid_)); }
  __device__ float slope_of_up() const { return silu_; }

 private:
  float sigmoid_;
  float silu_;
  float up_;
};

}  // namespace ft::kernels
