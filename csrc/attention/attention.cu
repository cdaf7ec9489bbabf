#include "attention/kernels.cuh"
#include "common/dispatch.h"
#include "common/launch.cuh"

namespace d2f {
namespace {

using namespace attention;

template <typename C>
void launch_kernels(const AttentionParams& p, Stream stream) {
  const int64_t blocks = int64_t{Tile<C>::per_head(p)} * p.splits * p.kv_heads * p.batch;
  launch(attend<C>, blocks, kThreads, C::kSharedBytes, stream, p);
  if (p.splits == 1) return;
  const int64_t chunks = int64_t{p.batch} * p.queries * p.heads * C::kRowChunks;
  launch(join_splits<typename C::Element>, ceil_div<int64_t>(chunks, kThreads), kThreads, 0, stream,
         p);
}

}  // namespace

void attention_cuda(const AttentionParams& p, Stream stream) {
  with_half_type(p.dtype, [&](auto element) {
    with_constant<64, 128>(p.head_dim, [&](auto head_dim) {
      with_constant<0, 1, 2, 3>(static_cast<int>(p.tiling), [&](auto tiling) {
        constexpr Tiling kTiling = static_cast<Tiling>(decltype(tiling)::value);
        launch_kernels<Config<decltype(element), decltype(head_dim)::value, kTiling>>(p, stream);
      });
    });
  });
}

}  // namespace d2f
