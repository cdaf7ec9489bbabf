#include "common/chunk.cuh"
#include "common/launch.cuh"
#include "common/warp.cuh"
#include "layers/layers.h"

namespace d2f {
namespace {

constexpr int kThreads = 128;

D2F_INLINE int threads_per_token(const RotaryParams& p) {
  return (p.heads + 2 * p.kv_heads) * (p.head_dim / 2 / kChunkSize);
}

// A thread takes a chunk from the first half of a head, and its partner from the second.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    rotate_and_cache(const __grid_constant__ RotaryParams p) {
  const int blocks_per_token = ceil_div(threads_per_token(p), kThreads);
  const int64_t token = blockIdx.x / blocks_per_token;
  const int thread = blockIdx.x % blocks_per_token * kThreads + threadIdx.x;
  ptx::follow_previous_kernel();
  const int half = p.head_dim / 2 / kChunkSize, head = thread / half, chunk = thread % half;
  const bool exists = thread < threads_per_token(p);

  uint4* place = static_cast<uint4*>(p.qkv) + token * p.qkv_stride + 2 * head * half;
  uint4 low = exists ? place[chunk] : uint4{}, high = exists ? place[half + chunk] : uint4{};
  if (p.q_norm != nullptr) {  // then a head's threads are 4 or 8 neighbouring lanes
    float squares =
        Chunk<T>::unpack(low).sum_of_squares() + Chunk<T>::unpack(high).sum_of_squares();
    squares = half == 8 ? warp_sum<8>(squares) : warp_sum<4>(squares);
    if (head < p.heads + p.kv_heads) {
      const uint4* weight = static_cast<const uint4*>(head < p.heads ? p.q_norm : p.k_norm);
      const float scale = rsqrtf(squares / p.head_dim + p.epsilon);
      low = normalised<T>(low, scale, weight[chunk]);
      high = normalised<T>(high, scale, weight[half + chunk]);
    }
  }
  if (!exists) return;
  if (head < p.heads + p.kv_heads) {
    const auto* angles = reinterpret_cast<const Chunk<T>*>(p.rotation) + token * 2 * half + chunk;
    Chunk<T> cosines = angles[0], sines = angles[half];
    auto x = Chunk<T>::unpack(low), y = Chunk<T>::unpack(high);
#pragma unroll
    for (int i = 0; i < kChunkSize; ++i) {
      const float rotated = x[i] * cosines[i] - y[i] * sines[i];
      y[i] = y[i] * cosines[i] + x[i] * sines[i];
      x[i] = rotated;
    }
    low = x.pack();
    high = y.pack();
  }
  if (head >= p.heads) {
    const int64_t slot = p.slots[token];
    if (slot < 0 || slot >= p.capacity) return;
    place = static_cast<uint4*>(p.cache) + (int64_t{head - p.heads} * p.capacity + slot) * 2 * half;
  }
  place[chunk] = low;
  place[half + chunk] = high;
}

}  // namespace

void rotate_and_cache_cuda(const RotaryParams& p, Stream stream) {
  launch(p.dtype == DType::kBFloat16 ? rotate_and_cache<BFloat16> : rotate_and_cache<Float16>,
         int64_t{p.tokens} * ceil_div(threads_per_token(p), kThreads), kThreads, 0, stream, p);
}

}  // namespace d2f
