#include "common/launch.cuh"
#include "rows/block_row.cuh"
#include "sampling/sample.h"
#include "sampling/sample_row.h"

namespace d2f {
namespace {

// Without the filters' registers, two blocks fit on a multiprocessor.
template <typename T, bool kFiltered>
__global__ void __launch_bounds__(kRowThreads, kFiltered ? 1 : 2)
    sample_rows(const __grid_constant__ SampleParams p) {
  const BlockRow<T> row{p.logits.row<T>(blockIdx.x), p.logits.vocabulary};
  const int token = sample_row<kFiltered>(row, p.sampling, blockIdx.x);
  if (threadIdx.x == 0) p.tokens[blockIdx.x] = token;
}

}  // namespace

void sample_cuda(const SampleParams& p, Stream stream) {
  with_float_type(p.logits.dtype, [&](auto element) {
    using T = decltype(element);
    launch(p.sampling.filters() ? sample_rows<T, true> : sample_rows<T, false>, p.logits.rows,
           kRowThreads, BlockRow<T>::shared_bytes(p.sampling), stream, p);
  });
}

}  // namespace d2f
