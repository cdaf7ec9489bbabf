#include "commit/select.h"
#include "common/launch.cuh"
#include "rows/block_row.cuh"

namespace d2f {
namespace {

constexpr int kScanThreads = 128, kSelectThreads = 1024;

D2F_INLINE int slices_per_row(const Logits& logits) {
  return ceil_div(logits.vocabulary, kSliceTokens);
}

D2F_INLINE bool takes_one_pass(const Sampling& sampling) {
  return sampling.temperature == 0 && !sampling.filters();
}

template <typename T>
__global__ void __launch_bounds__(kScanThreads, 4)
    scan_slices(const __grid_constant__ CommitParams p) {
  using Real = RealOf<T>;
  ptx::follow_previous_kernel();
  const int64_t slice = grid_warp_id(), row = slice / slices_per_row(p.logits);
  if (row >= p.logits.rows || !is_masked(p, row)) return;
  const int begin = (slice - row * slices_per_row(p.logits)) * kSliceTokens;
  const int end = smaller(begin + kSliceTokens, p.logits.vocabulary);
  const Stats<Real> stats = warp_scan<4>(p.logits.row<T>(row), begin, end, all_but_mask<Real>(p),
                                         exponent_scale<Real>(1));
  if (lane_id() == 0) static_cast<Stats<Real>*>(p.workspace)[slice] = stats;
}

template <typename T>
__device__ __forceinline__ Proposal propose_from_slices(const CommitParams& p, int64_t row) {
  using Real = RealOf<T>;
  const Real scale = exponent_scale<Real>(1);
  const int count = slices_per_row(p.logits);
  const Stats<Real>* slices = static_cast<Stats<Real>*>(p.workspace) + row * count;
  Stats<Real> stats;
  for (int i = lane_id(); i < count; i += kWarpSize) stats.merge(slices[i], scale);
  stats = warp_merge(stats, scale);
  return measure<T>(p, row, stats.token, stats, all_but_mask<Real>(p), scale);
}

template <typename T>
__global__ void __launch_bounds__(kRowThreads, 1)
    propose_rows(const __grid_constant__ CommitParams p) {
  ptx::follow_previous_kernel();
  const int64_t row = blockIdx.x;
  const BlockRow<T> logits{p.logits.row<T>(row), p.logits.vocabulary};
  const Proposal proposal =
      is_masked(p, row) ? propose(p, logits, row) : Proposal::settled(p.tokens[row]);
  if (threadIdx.x == 0) proposal.store(p, row);
}

template <typename T>
__global__ void __launch_bounds__(kSelectThreads, 1)
    select_in_blocks(const __grid_constant__ CommitParams p) {
  ptx::follow_previous_kernel();
  const Block block(p, blockIdx.x);
  if (takes_one_pass(p.sampling)) {
    for (int64_t row = block.begin + warp_id(); row < block.end;
         row += kSelectThreads / kWarpSize) {
      const Proposal proposal =
          is_masked(p, row) ? propose_from_slices<T>(p, row) : Proposal::settled(p.tokens[row]);
      if (lane_id() == 0) proposal.store(p, row);
    }
    __syncthreads();
  }
  if (!__syncthreads_or(block.commit_passing(threadIdx.x, kSelectThreads))) {
    block.commit_quota(threadIdx.x, kSelectThreads);
  }
}

}  // namespace

void commit_cuda(const CommitParams& p, Stream stream) {
  with_float_type(p.logits.dtype, [&](auto element) {
    using T = decltype(element);
    if (takes_one_pass(p.sampling)) {
      const int64_t slices = p.logits.rows * slices_per_row(p.logits);
      const int64_t blocks = ceil_div<int64_t>(slices, kScanThreads / kWarpSize);
      launch(scan_slices<T>, blocks, kScanThreads, 0, stream, p);
    } else {
      launch(propose_rows<T>, p.logits.rows, kRowThreads, BlockRow<T>::shared_bytes(p.sampling),
             stream, p);
    }
    launch(select_in_blocks<T>, p.blocks, kSelectThreads, 0, stream, p);
  });
}

}  // namespace d2f
