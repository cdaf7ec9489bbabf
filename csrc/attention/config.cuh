// Tile sizes and the layout of shared memory.
#pragma once

#include "attention/attention.h"
#include "common/swizzle.cuh"
#include "common/warp.cuh"

namespace d2f::attention {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kTileKeys = 64;

// A tile's rows are (query, head) pairs of one KV head, so grouped heads share each key they load.
// With kWarpgroups, the four warps multiply together with Hopper's wgmma instead of each with mma.
template <typename T, int kHeadDim_, Tiling kTiling>
struct Config : Swizzle<kHeadDim_ * sizeof(T)> {
  using Element = T;
  static constexpr int kHeadDim = kHeadDim_, kRows = kTiling == Tiling::kLarge ? 128 : 64;
  static constexpr bool kWarpgroups = kTiling >= Tiling::kWarpgroup;
  // For mma, two fragments of 16 rows a warp halve the shared-memory reads of each product.
  static constexpr int kWarpRows = kRows / kWarps;
  static constexpr int kFragments = kWarpRows / 16;
  // The rows that must take or skip a tile of keys together.
  static constexpr int kTeamRows = kWarpgroups ? kRows : kWarpRows;

  static constexpr int kRowBytes = kHeadDim * sizeof(T);
  static constexpr int kRowChunks = kRowBytes / 16;
  static constexpr int kKeyTileBytes = kTileKeys * kRowBytes;

  // Shared memory: stages of keys and values, the queries, each row's spans and output slot.
  static constexpr int kStages = kTiling == Tiling::kLoneWarpgroup ? 3 : 2;
  static constexpr int kStageBytes = 2 * kKeyTileBytes;
  static constexpr int kQueriesOffset = kStages * kStageBytes;
  static constexpr int kSpansOffset = kQueriesOffset + kRows * kRowBytes;
  static constexpr int kSlotsOffset = kSpansOffset + kRows * 16;
  static constexpr int kSharedBytes = kSlotsOffset + kRows * 8;
  static_assert(kWarpgroups || kSharedBytes <= 99 * 1024, "the limit of sm_86, sm_89 and sm_120");
};

}  // namespace d2f::attention
