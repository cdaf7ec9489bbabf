// How GPU threads read a stretch of logits, and the statistics that they gather from it.
#pragma once

#include "common/ptx.cuh"
#include "common/warp.cuh"
#include "rows/logits.h"
#include "rows/stats.h"

namespace d2f {

// The 16 bytes that a thread takes at a time. Groups are cut by index, not by address, so equal
// rows give equal sums wherever they lie; a row that is less aligned only gets narrower loads.
template <typename T>
struct Group {
  static constexpr int kSize = 16 / sizeof(T);
  using Values = RealOf<T>[kSize];

  uint4 bytes;

  __device__ __forceinline__ void load(const T* source) {
    const auto address = reinterpret_cast<uintptr_t>(source);
    if (address % 16 == 0) return load_as<uint4>(source);
    if (address % 8 == 0) return load_as<uint2>(source);
    if (sizeof(T) > 2 || address % 4 == 0) return load_as<uint32_t>(source);
    load_as<uint16_t>(source);
  }

  __device__ __forceinline__ void widen_into(Values& values) const {
    T elements[kSize];
    memcpy(elements, &bytes, sizeof(bytes));
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = widen(elements[i]);
  }

 private:
  template <typename Word>
  __device__ __forceinline__ void load_as(const T* source) {
    Word words[16 / sizeof(Word)];
#pragma unroll
    for (int i = 0; i < int(16 / sizeof(Word)); ++i) {
      words[i] = reinterpret_cast<const Word*>(source)[i];
    }
    memcpy(&bytes, words, sizeof(bytes));
  }
};

// Calls `visit(values, first_token)` on this thread's groups of [begin, end), in rising order,
// with kInFlight loads under way. The last group is filled up with -inf.
template <int kInFlight, typename T, typename Visit>
__device__ __forceinline__ void for_each_group(const T* row, int begin, int end, int thread,
                                               int threads, Visit visit) {
  constexpr int kSize = Group<T>::kSize;
  const int stride = threads * kSize;
  typename Group<T>::Values values;
  int first = begin + thread * kSize;
  for (; first + (kInFlight - 1) * stride + kSize <= end; first += kInFlight * stride) {
    Group<T> groups[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) groups[i].load(row + first + i * stride);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      groups[i].widen_into(values);
      visit(values, first + i * stride);
    }
  }
#pragma unroll 1
  for (; first < end; first += stride) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      values[i] = first + i < end ? widen(row[first + i]) : RealOf<T>(-kInfinity);
    }
    visit(values, first);
  }
}

template <typename Real, int kSize>
__device__ __forceinline__ void drop_filtered(Real (&values)[kSize], int first, Keep<Real> keep) {
  if (keep.keeps_all(first, first + kSize)) return;
#pragma unroll
  for (int i = 0; i < kSize; ++i) values[i] = keep.apply(values[i], first + i);
}

template <typename Real>
__device__ __forceinline__ Stats<Real> warp_merge(Stats<Real> stats, Real scale) {
  const Real best = warp_max(stats.best);
  const int token = __reduce_min_sync(kAllLanes, stats.best == best ? stats.token : stats.kNoToken);
  const Real second = warp_max(stats.token == token ? stats.second : stats.best);
  if (stats.token != token) stats.yield_to(best, scale);
  return {best, second, warp_sum(stats.rest), warp_sum(stats.moment), token};
}

// The statistics of [begin, end), gathered by one warp.
template <int kInFlight, typename T, typename Real>
__device__ __forceinline__ Stats<Real> warp_scan(const T* row, int begin, int end, Keep<Real> keep,
                                                 Real scale) {
  constexpr int kSize = Group<T>::kSize;
  Stats<Real> stats;
  const auto add = [&](Real(&values)[kSize], int first) {
    drop_filtered(values, first, keep);
    Real best = stats.best;
#pragma unroll
    for (const Real value : values) {
      stats.second = larger(stats.second, smaller(best, value));
      best = larger(best, value);
    }
    if (best > stats.best) {
      stats.yield_to(best, scale);
#pragma unroll
      for (int i = kSize - 1; i >= 0; --i) {
        if (values[i] == best) stats.token = first + i;
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (first + i == stats.token) values[i] = -kInfinity;
      }
    }
    const Real reference = stats.reference();
#pragma unroll
    for (const Real value : values) {
      const Real exponent = (value - reference) * scale, weight = ptx::fast_exp2(exponent);
      stats.rest += weight;
      stats.moment += weight * larger(exponent, Real(stats.kNegligible));
    }
  };
  for_each_group<kInFlight>(row, begin, end, lane_id(), kWarpSize, add);
  return warp_merge(stats, scale);
}

}  // namespace d2f
