// Reductions over a warp, or over aligned groups of its lanes. Every lane gets the result.
#pragma once

#include <cuda_runtime.h>

#include "common/portable.h"

namespace d2f {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__device__ __forceinline__ int lane_id() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_id() { return threadIdx.x / kWarpSize; }

// This warp's number in the whole grid.
__device__ __forceinline__ int64_t grid_warp_id() {
  return int64_t{blockIdx.x} * (blockDim.x / kWarpSize) + warp_id();
}

template <int kLanes = kWarpSize, typename T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

template <int kLanes = kWarpSize, typename T>
__device__ __forceinline__ T warp_max(T value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = larger(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

}  // namespace d2f
