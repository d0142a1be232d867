#include "kernels/device.cuh"
#include "kernels/rope.h"

namespace ft::kernels {
namespace {

constexpr int kThreads = 128;

// Element i of a head turns with element i + head_dim / 2, so a thread holds a vector of each half.
struct Halves {
  Floats low;
  Floats high;
};

// A few neighbouring lanes share a head, and a block's groups of lanes share a token's heads.
struct Seat {
  int half;
  int lanes;
  int column;
  int group;
  int groups;
  bool active;

  __device__ explicit Seat(int head_dim) : half(head_dim / 2) {
    lanes = 1 << (32 - __clz(half / kVector - 1));
    column = threadIdx.x % lanes * kVector;
    group = threadIdx.x / lanes;
    groups = blockDim.x / lanes;
    active = column < half;
  }

  template <typename T>
  __device__ Halves Read(const void* base, int64_t head) const {
    return {Load<T>(base, head + column), Load<T>(base, head + half + column)};
  }

  template <typename T>
  __device__ void Write(void* base, int64_t head, const Halves& x) const {
    Store<T>(base, head + column, x.low);
    Store<T>(base, head + half + column, x.high);
  }

  __device__ float HeadDot(const Halves& a, const Halves& b) const {
    return WarpReduce<Add>(Dot(a.low, b.low) + Dot(a.high, b.high), lanes);
  }
};

__device__ Halves operator*(const Halves& a, const Halves& b) {
  return {a.low * b.low, a.high * b.high};
}

__device__ Halves operator*(const Halves& a, float b) { return {a.low * b, a.high * b}; }

__device__ void operator+=(Halves& a, const Halves& b) {
  a.low += b.low;
  a.high += b.high;
}

// `angle` holds cosines and sines. A `direction` of -1 turns back.
__device__ Halves Turn(const Halves& x, const Halves& angle, float direction) {
  Halves turned = {x.low * angle.low, x.high * angle.low};
  turned += {x.high * angle.high * -direction, x.low * angle.high * direction};
  return turned;
}

__device__ Halves ReadAngle(const RopeInputs& in, const Seat& seat, int64_t token) {
  if (!seat.active) return {};
  return seat.Read<float>(in.table, int64_t{in.positions[token]} * in.head_dim);
}

template <typename T, bool kNorm>
__global__ void __launch_bounds__(kThreads)
    RopeKernel(const RopeInputs in, void* out, int64_t out_stride) {
  const Seat seat(in.head_dim);
  const int64_t token = blockIdx.x;
  const int heads = in.q_heads + in.kv_heads;
  const Halves angle = ReadAngle(in, seat, token);
  for (int first = 0; first < heads; first += seat.groups) {
    const int head = first + seat.group;
    const bool active = seat.active && head < heads;
    Halves x = {};
    if (active) x = seat.Read<T>(in.qkv, (token * (heads + in.kv_heads) + head) * in.head_dim);
    if (kNorm) x = x * InverseRms(seat.HeadDot(x, x), in.head_dim, in.epsilon);
    if (!active) continue;
    if (kNorm) x = x * seat.Read<T>(head < in.q_heads ? in.q_norm : in.k_norm, 0);
    seat.Write<T>(out, token * out_stride + head * in.head_dim, Turn(x, angle, 1));
  }
}

// Sums the block's groups into one part of a norm's weight gradient.
__device__ void WritePart(const Seat& seat, const Halves& d_weight, float* part) {
  __shared__ Halves of_thread[kThreads];
  of_thread[threadIdx.x] = d_weight;
  __syncthreads();
  if (seat.group != 0 || !seat.active) return;
  Halves sum = d_weight;
  for (int group = 1; group < seat.groups; ++group) {
    sum += of_thread[group * seat.lanes + threadIdx.x];
  }
  seat.Write<float>(part, 0, sum);
}

// blockIdx.y picks q, k or v. A block's groups take (token, head) pairs in turn.
template <typename T, bool kNorm>
__global__ void __launch_bounds__(kThreads)
    RopeBackwardKernel(const RopeInputs in, const RopeGradients out) {
  const Seat seat(in.head_dim);
  const int which = blockIdx.y;
  const unsigned heads = which == 0 ? in.q_heads : in.kv_heads;
  const int first_head = which == 0 ? 0 : in.q_heads + (which - 1) * in.kv_heads;
  const void* source = which == 0 ? out.dq : which == 1 ? out.dk : out.dv;
  const unsigned pairs = in.tokens * heads;
  Halves d_weight = {};
  for (unsigned first = blockIdx.x * seat.groups; first < pairs; first += gridDim.x * seat.groups) {
    const unsigned pair = first + seat.group;
    const bool active = seat.active && pair < pairs;
    const int64_t token = pair / heads;
    const int64_t fused =
        (token * (in.q_heads + 2 * in.kv_heads) + first_head + pair % heads) * in.head_dim;
    Halves d = {};
    Halves x = {};
    if (active) d = seat.Read<T>(source, int64_t{pair} * in.head_dim);
    if (active && which != 2) {
      if (kNorm) x = seat.Read<T>(in.qkv, fused);
      d = Turn(d, ReadAngle(in, seat, token), -1);
    }
    if (kNorm && which != 2) {
      const float inverse_rms = InverseRms(seat.HeadDot(x, x), in.head_dim, in.epsilon);
      x = x * inverse_rms;
      d_weight += d * x;
      if (active) d = d * seat.Read<T>(which == 0 ? in.q_norm : in.k_norm, 0);
      d += x * (-seat.HeadDot(d, x) / in.head_dim);
      d = d * inverse_rms;
    }
    if (active) seat.Write<T>(out.d_qkv, fused, d);
  }
  if (kNorm && out.d_norm_parts && which != 2) {
    WritePart(seat, d_weight, out.d_norm_parts + (which * gridDim.x + blockIdx.x) * in.head_dim);
  }
}

}  // namespace

void Rope(const RopeInputs& in, void* out, int64_t out_stride, Stream stream) {
  Dispatch("Rope", in.type, [&](auto element) {
    using T = decltype(element);
    const auto kernel = in.q_norm ? RopeKernel<T, true> : RopeKernel<T, false>;
    kernel<<<in.tokens, kThreads / 2, 0, stream>>>(in, out, out_stride);
  });
}

int RopeBackwardParts(int64_t tokens) { return std::min<int64_t>(tokens, Multiprocessors() * 12); }

void RopeBackward(const RopeInputs& in, const RopeGradients& gradients, Stream stream) {
  Dispatch("RopeBackward", in.type, [&](auto element) {
    using T = decltype(element);
    const auto kernel = in.q_norm ? RopeBackwardKernel<T, true> : RopeBackwardKernel<T, false>;
    kernel<<<dim3(RopeBackwardParts(in.tokens), 3), kThreads, 0, stream>>>(in, gradients);
  });
}

}  // namespace ft::kernels
