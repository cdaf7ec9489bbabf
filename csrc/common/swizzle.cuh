// How tiles of 16-bit elements lie in shared memory, for both ldmatrix and wgmma.
#pragma once

#include <cuda_runtime.h>

#include "common/portable.h"

namespace d2f {

// Blocks of 8 rows by 128 bytes. A tile starts at a multiple of kBlockBytes.
template <int kRowBytes>
struct Swizzle {
  static constexpr int kBlockBytes = 1024;

  // Where a row's 16-byte chunk lies. The XOR spreads a column of a block over all banks.
  static __device__ __forceinline__ uint32_t offset(int row, int chunk) {
    return row / 8 * 8 * kRowBytes + chunk / 8 * kBlockBytes + row % 8 * 128 +
           (chunk % 8 ^ row % 8) * 16;
  }

  // The address 2 * step chunks on from that of a row's chunk 0 or 1. Adding offset() instead makes
  // the compiler hold a register for every step.
  static __device__ __forceinline__ uint32_t advance(uint32_t first, int step) {
    return (first ^ (step % 4 * 32)) + step / 4 * kBlockBytes;
  }

  // A wgmma descriptor of a tile from `row` and chunk 2 * step on: its address, the strides of
  // blocks along and down the rows, all in units of 16 bytes, and the 128-byte swizzle.
  static __device__ __forceinline__ uint64_t describe(uint32_t tile, int row, int step) {
    constexpr uint64_t kStrides = uint64_t{8 * kRowBytes / 16} << 32 | kBlockBytes / 16 << 16;
    const uint32_t start = (tile / 16 & 0x3fff) + (row * kRowBytes + advance(0, step)) / 16;
    return uint64_t{1} << 62 | kStrides | start;
  }
};

}  // namespace d2f
