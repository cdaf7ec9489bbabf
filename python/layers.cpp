#include "layers/layers.h"

#include "bindings.h"

namespace d2f {
namespace {

// Reads the tensors of one call, which all have the dtype of the first and are read in chunks.
struct Operands {
  const Target& target;
  const Tensor first;

  Operands(const Target& target, py::handle object, const char* name, size_t dimensions)
      : target(target), first(object, name, dimensions, target) {
    require(first.dtype == DType::kBFloat16 || first.dtype == DType::kFloat16, name,
            "is not bf16 or fp16");
    data(object, name, first.shape);
  }

  void* data(py::handle object, const char* name, const Shape& shape) const {
    void* data = dense<void>(object, name, first.dtype, shape, target);
    require(
        shape.back() > 0 && shape.back() % 8 == 0 && reinterpret_cast<uintptr_t>(data) % 16 == 0,
        name, "has rows that are not whole, aligned 16-byte chunks");
    return data;
  }
};

void add_rms_norm(const Target& target, py::handle residual, py::handle update, py::handle weight,
                  float epsilon, py::handle out) {
  const Operands in(target, residual, "residual", 2);
  const Tensor& x = in.first;
  require(x.size(1) <= kMaxNormWidth, "residual", "is too wide");
  const NormParams p{x.dtype,
                     x.size(0),
                     x.size(1),
                     epsilon,
                     x.data,
                     update.is_none() ? nullptr : in.data(update, "update", x.shape),
                     in.data(weight, "weight", {x.shape[1]}),
                     in.data(out, "out", x.shape)};
  run_on_gpu(target, [&](auto stream) { add_rms_norm_cuda(p, stream); });
}

void rotate_and_cache(const Target& target, py::handle qkv, py::handle rotation, py::handle slots,
                      py::handle cache) {
  const Operands in(target, qkv, "qkv", 3);
  const Tensor store(cache, "cache", 4, target);
  RotaryParams p{};
  p.dtype = in.first.dtype;
  p.tokens = in.first.size(0);
  p.head_dim = in.first.size(2);
  p.kv_heads = store.size(1);
  p.capacity = store.size(2);
  p.heads = in.first.size(1) - 2 * p.kv_heads;
  require(p.heads > 0 && p.head_dim % 16 == 0 && in.first.shape[1] * p.head_dim <= 1 << 29, "qkv",
          "has the wrong shape");
  p.qkv = in.first.data;
  p.rotation =
      dense<float>(rotation, "rotation", DType::kFloat32, {p.tokens, 2, p.head_dim / 2}, target);
  p.slots = dense<int64_t>(slots, "slots", DType::kInt64, {p.tokens}, target);
  p.cache = in.data(cache, "cache", {2, p.kv_heads, p.capacity, p.head_dim});
  run_on_gpu(target, [&](auto stream) { rotate_and_cache_cuda(p, stream); });
}

void swiglu(const Target& target, py::handle gate_up, py::handle out) {
  const Operands in(target, gate_up, "gate_up", 3);
  const Tensor& x = in.first;
  require(x.size(1) == 2, "gate_up", "has the wrong shape");
  const SwigluParams p{x.dtype, x.size(0), x.size(2), x.data,
                       in.data(out, "out", {x.shape[0], x.shape[2]})};
  run_on_gpu(target, [&](auto stream) { swiglu_cuda(p, stream); });
}

}  // namespace

void bind_layers(py::module_& module) {
  module.def("add_rms_norm", add_rms_norm);
  module.def("rotate_and_cache", rotate_and_cache);
  module.def("swiglu", swiglu);
  module.attr("max_norm_width") = kMaxNormWidth;
}

}  // namespace d2f
