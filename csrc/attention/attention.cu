#include "attention/kernels.cuh"
#include "common/launch.cuh"

namespace d2f {
namespace {

using namespace attention;

template <typename C>
void launch_tiles(const AttentionParams& p, Stream stream) {
  const int64_t blocks = int64_t{Tile<C>::per_head(p)} * p.splits * p.kv_heads * p.batch;
  launch(attend<C>, blocks, kThreads, C::kSharedBytes, stream, p);
}

template <typename T, int kHeadDim>
void launch_for_head(const AttentionParams& p, Stream stream) {
  if (p.tile_rows == 128) {
    launch_tiles<Config<T, kHeadDim, 128>>(p, stream);
  } else {
    launch_tiles<Config<T, kHeadDim, 64>>(p, stream);
  }
  if (p.splits == 1) return;
  const int64_t rows = int64_t{p.batch} * p.queries * p.heads;
  launch(join_splits<T, kHeadDim>, ceil_div<int64_t>(rows, kWarps), kThreads, 0, stream, p);
}

template <typename T>
void launch_for_type(const AttentionParams& p, Stream stream) {
  p.head_dim == 128 ? launch_for_head<T, 128>(p, stream) : launch_for_head<T, 64>(p, stream);
}

}  // namespace

void attention_cuda(const AttentionParams& p, Stream stream) {
  p.dtype == DType::kBFloat16 ? launch_for_type<BFloat16>(p, stream)
                              : launch_for_type<Float16>(p, stream);
}

}  // namespace d2f
