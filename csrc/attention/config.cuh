// Tile sizes and the layout of shared memory.
#pragma once

#include "common/warp.cuh"

namespace d2f::attention {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileKeys = 64;
// A launch is planned for the whole cache. Where less of it is visible, some splits stay idle.
constexpr int kMinSplitTiles = 2;

// A tile's rows are (query, head) pairs of one KV head, so grouped heads share each key they load.
template <typename T, int kHeadDim_, int kRows_>
struct Config {
  using Element = T;
  static constexpr int kHeadDim = kHeadDim_;
  static constexpr int kRows = kRows_;
  static constexpr int kWarpRows = kRows / kWarps;
  // Fragments of 16 rows per warp. Two halve the shared-memory reads for each product.
  static constexpr int kFragments = kWarpRows / 16;
  // Unrolled fully, the largest tile's loads are hoisted until registers spill.
  static constexpr int kScoreUnroll = kFragments * kHeadDim > 128 ? 4 : 8;

  static constexpr int kRowBytes = kHeadDim * sizeof(T);
  static constexpr int kRowChunks = kRowBytes / 16;
  static constexpr int kKeyTileBytes = kTileKeys * kRowBytes;

  // Shared memory: the queries, two stages of keys and values, each row's spans and output slot.
  static constexpr int kStagesOffset = kRows * kRowBytes;
  static constexpr int kStageBytes = 2 * kKeyTileBytes;
  static constexpr int kSpansOffset = kStagesOffset + 2 * kStageBytes;
  static constexpr int kSlotsOffset = kSpansOffset + kRows * 16;
  static constexpr int kSharedBytes = kSlotsOffset + kRows * 8;
  static_assert(kSharedBytes <= 99 * 1024, "the limit of sm_86, sm_89 and sm_120");

  // Where a row's 16-byte chunk lies. The XOR spreads a column of eight rows over all banks.
  static __device__ __forceinline__ uint32_t offset(int row, int chunk) {
    return row * kRowBytes + ((chunk ^ (row % 8)) * 16);
  }

  // The address 2 * step chunks on from that of a row's chunk 0 or 1, given that tiles are 128-byte
  // aligned. Adding offset() instead makes the compiler hold a register for every step.
  static __device__ __forceinline__ uint32_t advance(uint32_t first, int step) {
    return (first ^ (step % 4 * 32)) + step / 4 * 128;
  }
};

}  // namespace d2f::attention
