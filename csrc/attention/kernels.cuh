// The attention kernel, and the kernel that joins its results when the keys were split.
#pragma once

#include "attention/tile.cuh"

namespace d2f::attention {

template <typename C>
__global__ void __launch_bounds__(kThreads) attend(const __grid_constant__ AttentionParams p) {
  const Tile<C> tile(p);
  char* shared = ptx::shared_memory();
  const uint32_t queries = ptx::shared_address(shared);
  const auto stage = [&](int i) { return queries + C::kStagesOffset + (i & 1) * C::kStageBytes; };
  RowSpans* spans = reinterpret_cast<RowSpans*>(shared + C::kSpansOffset);
  int64_t* slots = reinterpret_cast<int64_t*>(shared + C::kSlotsOffset);

  tile.fetch_queries(queries);
  if (const int row = threadIdx.x; row < C::kRows) {
    spans[row] = row < tile.rows ? query_spans(p, tile.batch, tile.query(row)) : RowSpans{};
    slots[row] = tile.slot(row);
  }
  __syncthreads();

  // The splits share out the visible tiles, so they stay even whatever the spans are.
  KeyWalk<C::kRows> walk(spans);
  const int visible = walk.count_tiles();
  const int busy_splits = clamp(visible / kMinSplitTiles, 1, p.splits);
  const int first = tile.split < busy_splits ? visible * tile.split / busy_splits : 0;
  const int count = tile.split < busy_splits ? visible * (tile.split + 1) / busy_splits - first : 0;
  walk.skip(first);

  const int warp_row = warp_id() * C::kWarpRows;
  const WarpBounds bounds(spans + warp_row, smaller(C::kWarpRows, tile.rows - warp_row));
  const float scale_log2 = p.scale * float(kLog2E);
  Accumulator<C> result;
  Span upcoming{};
  if (count > 0) tile.fetch_keys_and_values(stage(count), upcoming = walk.next());
  for (int left = count;; --left) {
    // Past this barrier the next tile has arrived, and no warp still reads the other stage.
    ptx::wait_for_copies();
    __syncthreads();
    if (left == 0) break;
    const Span keys = upcoming;
    if (left > 1) tile.fetch_keys_and_values(stage(left - 1), upcoming = walk.next());
    if (!bounds.sees_some_of(keys)) continue;

    typename Accumulator<C>::Scores scores = {};
    result.score(scores, queries + warp_row * C::kRowBytes, stage(left));
    if (bounds.needs_mask(keys)) result.mask(scores, spans + warp_row, keys);
    result.track_best(scores, scale_log2);
    result.exponentiate(scores, scale_log2);
    result.add_values(scores, stage(left) + C::kKeyTileBytes);
  }

  result.normalise();
  if (p.splits == 1) {
    store_output(p, result, slots + warp_row, shared + warp_row * C::kRowBytes);
  } else {
    store_partial(p, result, slots + warp_row);
  }
}

// A warp per output row, a lane per split.
template <typename T, int kHeadDim>
__global__ void __launch_bounds__(kThreads) join_splits(const __grid_constant__ AttentionParams p) {
  static_assert(kMaxAttentionSplits <= kWarpSize);
  constexpr int kPairs = kHeadDim / 2 / kWarpSize;
  const int64_t row = grid_warp_id();
  if (row >= int64_t{p.batch} * p.queries * p.heads) return;

  const int lane = lane_id();
  const float log_sum = lane < p.splits ? p.partial_log_sums[row * p.splits + lane] : -kInfinity;
  const float share = ptx::fast_exp2(log_sum - larger(warp_max(log_sum), -kLargest<float>));
  const float total = warp_sum(share);
  const float weight = total == 0.f ? 0.f : share / total;

  const float2* partials = reinterpret_cast<float2*>(p.partial_out + row * p.splits * kHeadDim);
  float2 sums[kPairs] = {};
#pragma unroll 8
  for (int split = 0; split < p.splits; ++split) {
    const float factor = __shfl_sync(kAllLanes, weight, split);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      // A split that saw no key wrote no output.
      const float2 pair =
          factor == 0.f ? float2{} : partials[(split * kPairs + i) * kWarpSize + lane];
      sums[i].x += factor * pair.x;
      sums[i].y += factor * pair.y;
    }
  }
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    static_cast<uint32_t*>(p.out)[(row * kPairs + i) * kWarpSize + lane] =
        ptx::pack<T>(sums[i].x, sums[i].y);
  }
}

}  // namespace d2f::attention
