// SIMD vectors as wide as the instruction set that this file is being compiled for.
#pragma once

#include "common/dtype.h"
#include "common/exp2.h"

namespace d2f {
namespace {  // one copy per instruction set

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename T, int kCount>
struct VectorType {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};

template <typename T, int kCount = kLanes<T>>
using Vector = typename VectorType<T, kCount>::type;

template <typename Real>
D2F_INLINE Vector<Real> splat(Real value) {
  return value - Vector<Real>{};
}

// Loads kCount elements from any alignment, and widens them.
template <int kCount, typename T>
D2F_INLINE Vector<RealOf<T>, kCount> load_widened(const T* source) {
  using Floats = Vector<RealOf<T>, kCount>;
  Vector<std::conditional_t<sizeof(T) == 2, uint16_t, T>, kCount> stored;
  memcpy(&stored, source, sizeof(stored));
  if constexpr (sizeof(T) == 2) {
    const auto words = __builtin_convertvector(stored, Vector<uint32_t, kCount>);
    if constexpr (std::is_same_v<T, BFloat16>) {
      return bit_cast<Floats>(words << 16);
    } else {
      return widen_float16<Floats>(words);
    }
  } else {
    return stored;
  }
}

template <typename Real>
D2F_INLINE Vector<double> to_doubles(const Real* source) {
  return __builtin_convertvector(load_widened<kLanes<double>>(source), Vector<double>);
}

// With one rounding, on any instruction set: a product of floats is exact in float64.
D2F_INLINE Vector<float> fused_multiply_add(Vector<float> a, float b, Vector<float> c) {
  Vector<float> result;
  for (int lane = 0; lane < kLanes<float>; ++lane) {
#ifdef __FP_FAST_FMAF
    result[lane] = __builtin_fmaf(a[lane], b, c[lane]);
#else
    result[lane] = float(double(a[lane]) * b + c[lane]);
#endif
  }
  return result;
}

template <typename Real>
D2F_INLINE Real lane_sum(Vector<Real> values) {
  Real sum = 0;
  for (int lane = 0; lane < kLanes<Real>; ++lane) sum += values[lane];
  return sum;
}

template <typename Real>
D2F_INLINE Vector<Real> vector_exp2(Vector<Real> x) {
  return bounded_exp2<Real, Vector<WordOf<Real>>>(x);
}

}  // namespace
}  // namespace d2f
