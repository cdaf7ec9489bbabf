#include "rows/simd_row.h"
#include "sampling/sample.h"
#include "sampling/sample_row.h"

namespace d2f {

template <Isa kIsa>
void sample_cpu(const SampleParams& p, int threads) {
  with_float_type(p.logits.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_for(p.logits.rows, p.logits.vocabulary, threads, [&](int64_t index) {
      const SimdRow<T> row(p.logits.row<T>(index), p.logits.vocabulary);
      p.tokens[index] = p.sampling.filters() ? sample_row<true>(row, p.sampling, index)
                                             : sample_row<false>(row, p.sampling, index);
    });
  });
}

template void sample_cpu<Isa::D2F_ISA>(const SampleParams&, int);

}  // namespace d2f
