// Eight 16-bit elements: one 16-byte load or store, and eight floats in between.
#pragma once

#include "common/ptx.cuh"

namespace d2f {

constexpr int kChunkSize = 8;

template <typename T>
struct alignas(16) Chunk {
  float values[kChunkSize];

  static __device__ __forceinline__ Chunk unpack(uint4 bytes) {
    T elements[kChunkSize];
    memcpy(elements, &bytes, sizeof(bytes));
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunkSize; ++i) chunk[i] = widen(elements[i]);
    return chunk;
  }

  __device__ __forceinline__ uint4 pack() const {
    return {ptx::pack<T>(values[0], values[1]), ptx::pack<T>(values[2], values[3]),
            ptx::pack<T>(values[4], values[5]), ptx::pack<T>(values[6], values[7])};
  }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (float& value : values) value *= factor;
  }

  __device__ __forceinline__ float sum_of_squares() const {
    float sum = 0;
#pragma unroll
    for (const float value : values) sum += value * value;
    return sum;
  }

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
};

// The last step of an RMSNorm, rounding where transformers does.
template <typename T>
__device__ __forceinline__ uint4 normalised(uint4 input, float scale, uint4 weights) {
  auto x = Chunk<T>::unpack(input), weight = Chunk<T>::unpack(weights);
  x.scale(scale);
  x = Chunk<T>::unpack(x.pack());
#pragma unroll
  for (int i = 0; i < kChunkSize; ++i) x[i] *= weight[i];
  return x.pack();
}

}  // namespace d2f
