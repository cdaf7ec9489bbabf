// What code shared by the CUDA and CPU kernels needs from its compiler.
#pragma once

#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

// Always inlined: the CPU kernels are compiled once per instruction set, and the linker must not
// find an AVX-512 copy of a function to give to the baseline build.
#ifdef __CUDACC__
#define D2F_INLINE __host__ __device__ __forceinline__
#else
#define D2F_INLINE inline __attribute__((always_inline))
#endif

namespace d2f {

constexpr float kInfinity = HUGE_VALF;
constexpr double kLog2E = 1.4426950408889634;
constexpr double kLn2 = 0.6931471805599453;

template <typename Real>
constexpr Real kLargest = sizeof(Real) == 4 ? Real(FLT_MAX) : Real(DBL_MAX);

template <typename To, typename From>
D2F_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The result for a NaN operand is unspecified.
template <typename T>
D2F_INLINE T larger(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_floating_point_v<T>) return fmax(a, b);
#endif
  return a > b ? a : b;
}

template <typename T>
D2F_INLINE T smaller(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_floating_point_v<T>) return fmin(a, b);
#endif
  return a < b ? a : b;
}

template <typename T>
D2F_INLINE T clamp(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

template <typename T>
D2F_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace d2f
