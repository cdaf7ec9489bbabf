#include "commit/select.h"
#include "rows/simd_row.h"

namespace d2f {

template <Isa kIsa>
void commit_cpu(const CommitParams& p, int threads) {
  with_float_type(p.logits.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_for(p.logits.rows, p.logits.vocabulary, threads, [&](int64_t row) {
      const SimdRow<T> logits(p.logits.row<T>(row), p.logits.vocabulary);
      (is_masked(p, row) ? propose(p, logits, row) : Proposal::settled(p.tokens[row]))
          .store(p, row);
    });
  });
  parallel_for(p.blocks, p.logits.rows / larger<int64_t>(p.blocks, 1), threads, [&](int64_t index) {
    const Block block(p, index);
    if (!block.commit_passing(0, 1)) block.commit_quota(0, 1);
  });
}

template void commit_cpu<Isa::D2F_ISA>(const CommitParams&, int);

}  // namespace d2f
