// 2^x without branches, for scalars and SIMD vectors alike. `Real` is the type of one element.
#pragma once

#include "common/portable.h"

namespace d2f {

template <typename Real>
using WordOf = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

// The exponent that gives the largest power of two. Its negative gives exactly 0.
template <typename Real>
constexpr Real kExp2Limit = sizeof(Real) == 4 ? 127 : 1023;

template <int kPower>
constexpr double kExp2Coefficient = kExp2Coefficient<kPower - 1> * kLn2 / kPower;
template <>
inline constexpr double kExp2Coefficient<0> = 1;

// About one ulp from 2^x on [-1/2, 1/2].
template <typename Real, int kPower = 0, typename Values>
D2F_INLINE Values exp2_series(Values x) {
  if constexpr (kPower == (sizeof(Real) == 4 ? 6 : 11)) {
    return Real(kExp2Coefficient<kPower + 1>) * x + Real(kExp2Coefficient<kPower>);
  } else {
    return exp2_series<Real, kPower + 1>(x) * x + Real(kExp2Coefficient<kPower>);
  }
}

// These two leave NaN as it is.
template <typename Real, typename Values>
D2F_INLINE Values floor_exponent(Values x) {
  const Values floor = Values{} - kExp2Limit<Real>;
  return floor > x ? floor : x;
}

template <typename Real, typename Values>
D2F_INLINE Values clamp_exponent(Values x) {
  const Values ceiling = Values{} + kExp2Limit<Real>;
  return floor_exponent<Real>(ceiling < x ? ceiling : x);
}

// For x within the limits, or NaN. `Words` are unsigned integers of the same shape as `Values`.
template <typename Real, typename Words = WordOf<Real>, typename Values>
D2F_INLINE Values bounded_exp2(Values x) {
  constexpr int kMantissaBits = sizeof(Real) == 4 ? 23 : 52;
  // Adding this rounds x to an integer and leaves its biased exponent in the lowest bits.
  constexpr Real kRounder = Real(WordOf<Real>{3} << (kMantissaBits - 1)) + kExp2Limit<Real>;
  const Values rounded = x + kRounder;
  const Values power = bit_cast<Values>(bit_cast<Words>(rounded) << kMantissaBits);
  return exp2_series<Real>(x - (rounded - kRounder)) * power;
}

}  // namespace d2f
