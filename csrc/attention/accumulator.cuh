// One warp's running attention output, under the online softmax.
//
// In a 16x8 fragment, a lane holds columns 2 * (lane % 4) and the next, of row lane / 4
// (elements 0 and 1) and of the row eight below (elements 2 and 3).
#pragma once

#include "attention/spans.cuh"
#include "common/ptx.cuh"

namespace d2f::attention {

template <typename C>
struct Accumulator {
  static constexpr int kFragments = C::kFragments;
  using Scores = float[kFragments][kTileKeys / 8][4];

  float out[kFragments][C::kHeadDim / 8][4] = {};
  float best[kFragments][2];      // the largest scaled score so far
  float sum[kFragments][2] = {};  // this lane's share of the softmax's denominator

  __device__ __forceinline__ Accumulator() {
    // Finite, so that a row that has seen no key yet does not subtract infinity from infinity.
#pragma unroll
    for (int f = 0; f < kFragments; ++f) best[f][0] = best[f][1] = -kLargest<float>;
  }

  // The row within the warp that this lane holds in half `half` of fragment `f`.
  static __device__ __forceinline__ int row(int f, int half) {
    return f * 16 + half * 8 + lane_id() / 4;
  }

  static __device__ __forceinline__ void mask(Scores& scores, const RowSpans* spans, Span tile) {
#pragma unroll
    for (int r = 0; r < 2 * kFragments; ++r) {
      const int f = r / 2, half = r % 2;
      const RowSpans seen = spans[row(f, half)];
      const uint64_t visible =
          (visible_bits(seen.first, tile) | visible_bits(seen.second, tile)) >> (lane_id() % 4 * 2);
#pragma unroll
      for (int i = 0; i < kTileKeys / 4; ++i) {
        const int n = i / 2, column = i % 2;
        if ((visible >> (8 * n + column) & 1) == 0) scores[f][n][2 * half + column] = -kInfinity;
      }
    }
  }

  // Raises `best` to cover these scores, and rescales what came before to match.
  __device__ __forceinline__ void track_best(const Scores& scores, float scale_log2) {
    float new_best[2 * kFragments];
    bool raised = false;
#pragma unroll
    for (int r = 0; r < 2 * kFragments; ++r) {
      const int f = r / 2, half = r % 2;
      float tile_best = -kInfinity;
#pragma unroll
      for (int n = 0; n < kTileKeys / 8; ++n) {
        tile_best = larger(tile_best, larger(scores[f][n][2 * half], scores[f][n][2 * half + 1]));
      }
      new_best[r] = larger(best[f][half], warp_max<4>(tile_best) * scale_log2);
      raised |= new_best[r] > best[f][half];
    }
    if (!__any_sync(kAllLanes, raised)) return;
#pragma unroll
    for (int r = 0; r < 2 * kFragments; ++r) {
      const int f = r / 2, half = r % 2;
      const float rescale = ptx::fast_exp2(best[f][half] - new_best[r]);
      best[f][half] = new_best[r];
      sum[f][half] *= rescale;
      scale_row(f, half, rescale);
    }
  }

  // Turns scores into unnormalised probabilities.
  __device__ __forceinline__ void exponentiate(Scores& scores, float scale_log2) {
#pragma unroll
    for (int r = 0; r < 2 * kFragments; ++r) {
      const int f = r / 2, half = r % 2;
#pragma unroll
      for (int i = 0; i < kTileKeys / 4; ++i) {
        float& value = scores[f][i / 2][2 * half + i % 2];
        value = ptx::fast_exp2(fmaf(value, scale_log2, -best[f][half]));
        sum[f][half] += value;
      }
    }
  }

  // Divides by the denominator, and leaves the whole denominator in `sum`.
  __device__ __forceinline__ void normalise() {
#pragma unroll
    for (int r = 0; r < 2 * kFragments; ++r) {
      const int f = r / 2, half = r % 2;
      sum[f][half] = warp_sum<4>(sum[f][half]);
      scale_row(f, half, sum[f][half] == 0.f ? 0.f : __fdividef(1.f, sum[f][half]));
    }
  }

  __device__ __forceinline__ void scale_row(int f, int half, float factor) {
#pragma unroll
    for (int i = 0; i < C::kHeadDim / 4; ++i) out[f][i / 2][2 * half + i % 2] *= factor;
  }
};

}  // namespace d2f::attention
