#include "common/launch.cuh"
#include "rows/block_row.cuh"
#include "sampling/sample.h"
#include "sampling/sample_row.h"

namespace d2f {
namespace {

constexpr int kNarrowThreads = 256, kManyRows = 256;

// Without the filters' registers, 1,024 threads fit on a multiprocessor.
template <typename T, bool kFiltered, int kThreads>
__global__ void __launch_bounds__(kThreads, kFiltered ? 1 : 1024 / kThreads)
    sample_rows(const __grid_constant__ SampleParams p) {
  ptx::follow_previous_kernel();
  const BlockRow<T, kThreads> row{p.logits.row<T>(blockIdx.x), p.logits.vocabulary};
  const int token = sample_row<kFiltered>(row, p.sampling, blockIdx.x);
  if (threadIdx.x == 0) p.tokens[blockIdx.x] = token;
}

}  // namespace

void sample_cuda(const SampleParams& p, Stream stream) {
  with_float_type(p.logits.dtype, [&](auto element) {
    using T = decltype(element);
    const auto run = [&](auto kernel, int threads) {
      launch(kernel, p.logits.rows, threads, BlockRow<T>::shared_bytes(p.sampling), stream, p);
    };
    if (p.sampling.filters()) return run(sample_rows<T, true, kRowThreads>, kRowThreads);
    if (p.logits.rows < kManyRows) return run(sample_rows<T, false, kRowThreads>, kRowThreads);
    run(sample_rows<T, false, kNarrowThreads>, kNarrowThreads);
  });
}

}  // namespace d2f
