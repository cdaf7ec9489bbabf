// The two tensor-core products of attention: queries by keys, and weights by values.
#pragma once

#include "attention/accumulator.cuh"

namespace d2f::attention {

// Two neighbouring fragments of weights, rounded, as the left operand of a product.
template <typename T>
__device__ __forceinline__ void pack_weights(uint32_t (&packed)[4], const float (*weights)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    packed[i] = ptx::pack<T>(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
  }
}

// For sm_80 and newer.
template <typename C>
class WarpProducts {
  using T = typename C::Element;
  using Scores = typename Accumulator<C>::Scores;
  static constexpr int kFragments = C::kFragments;
  // Unrolled fully, the largest tile's loads are hoisted until registers spill.
  static constexpr int kScoreUnroll = kFragments * C::kHeadDim > 128 ? 4 : 8;

 public:
  __device__ __forceinline__ explicit WarpProducts(uint32_t queries)
      : queries_(queries + C::offset(warp_id() * C::kWarpRows + lane_id() % 16, lane_id() / 16)) {}

  __device__ __forceinline__ void score(Scores& scores, uint32_t keys) const {
    const int lane = lane_id();
    keys += C::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll kScoreUnroll
    for (int step = 0; step < C::kHeadDim / 16; ++step) {
      uint32_t q[kFragments][4];
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        ptx::load_matrices(q[f], C::advance(queries_, step) + f * 16 * C::kRowBytes);
      }
#pragma unroll
      for (int n = 0; n < kTileKeys / 16; ++n) {
        uint32_t k[4];
        ptx::load_matrices(k, C::advance(keys, step) + n * 16 * C::kRowBytes);
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          ptx::mma<T>(scores[f][2 * n], q[f], k[0], k[1]);
          ptx::mma<T>(scores[f][2 * n + 1], q[f], k[2], k[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void add_values(Accumulator<C>& result, const Scores& weights,
                                             uint32_t values) const {
    values += C::offset(lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int n = 0; n < kTileKeys / 16; ++n) {
      uint32_t p[kFragments][4];
#pragma unroll
      for (int f = 0; f < kFragments; ++f) pack_weights<T>(p[f], &weights[f][2 * n]);
#pragma unroll
      for (int step = 0; step < C::kHeadDim / 16; ++step) {
        uint32_t v[4];
        ptx::load_matrices_transposed(v, C::advance(values, step) + n * 16 * C::kRowBytes);
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          ptx::mma<T>(result.out[f][2 * step], p[f], v[0], v[1]);
          ptx::mma<T>(result.out[f][2 * step + 1], p[f], v[2], v[3]);
        }
      }
    }
  }

 private:
  uint32_t queries_;
};

// For sm_90a. The tensor cores read straight from shared memory. So they do the queries: kept in
// registers from one tile to the next, ptxas 13.0 overwrites them with the weights.
template <typename C>
class WarpgroupProducts {
  using T = typename C::Element;
  using Scores = typename Accumulator<C>::Scores;
  static constexpr int kSteps = C::kHeadDim / 16;

 public:
  __device__ __forceinline__ explicit WarpgroupProducts(uint32_t queries) : queries_(queries) {}

  __device__ __forceinline__ void score(Scores& scores, uint32_t keys) const {
    ptx::warpgroup_begin();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::warpgroup_mma<T>(scores[0], C::describe(queries_, 0, step), C::describe(keys, 0, step),
                            step > 0);
    }
    ptx::warpgroup_finish();
    ptx::pin(scores[0]);
  }

  __device__ __forceinline__ void add_values(Accumulator<C>& result, const Scores& weights,
                                             uint32_t values) const {
    uint32_t p[kTileKeys / 16][4];
#pragma unroll
    for (int n = 0; n < kTileKeys / 16; ++n) pack_weights<T>(p[n], &weights[0][2 * n]);
    ptx::pin(p);
    ptx::pin(result.out[0]);
    ptx::warpgroup_begin();
#pragma unroll
    for (int n = 0; n < kTileKeys / 16; ++n) {
#pragma unroll
      for (int block = 0; block < C::kHeadDim / 64; ++block) {
        ptx::warpgroup_mma_by_rows<T>(&result.out[0][8 * block], p[n],
                                      C::describe(values, 16 * n, 4 * block));
      }
    }
    ptx::warpgroup_finish();
    ptx::pin(result.out[0]);
  }

 private:
  uint32_t queries_;
};

template <typename C>
using Products = std::conditional_t<C::kWarpgroups, WarpgroupProducts<C>, WarpProducts<C>>;

}  // namespace d2f::attention
