// What one pass over logits learns, in a form in which parts of a row can be merged.
#pragma once

#include "common/portable.h"

namespace d2f {

// With z = (logit - best) * scale, `rest` sums 2^z and `moment` sums z 2^z. The best token's own 1
// is kept out of `rest`, where it would round away the small terms that rank confident rows.
template <typename Real>
struct Stats {
  static constexpr int kNoToken = INT_MAX;
  // 2^z is 0 from here down; flooring z keeps -inf * 0 out of the moment.
  static constexpr Real kNegligible = -2048;

  Real best = -kInfinity, second = -kInfinity, rest = 0, moment = 0;
  int token = kNoToken;  // the lowest one whose logit is `best`

  static D2F_INLINE Stats of_one(Real logit, int token) {
    if (logit == -kInfinity) return {};
    return {logit, -kInfinity, logit - logit, 0, token};  // NaN shows in `rest`
  }

  D2F_INLINE Real total() const { return 1 + rest; }
  D2F_INLINE bool is_broken() const { return rest != rest || best == kInfinity; }
  D2F_INLINE bool is_distribution() const { return !is_broken() && token != kNoToken; }

  // `best`, made finite so that it can be subtracted from -inf.
  D2F_INLINE Real reference() const { return larger(best, -kLargest<Real>); }

  // Moves the best token into the sums, and restates them against a logit that is no lower.
  D2F_INLINE void yield_to(Real new_best, Real scale) {
    const Real old_reference = reference(), sum = rest + (token != kNoToken);
    best = new_best;
    const Real shift = larger((old_reference - reference()) * scale, Real(kNegligible));
    const Real factor = std::exp2(shift);
    moment = factor * (moment + shift * sum);
    rest = factor * sum;
  }

  D2F_INLINE void merge(Stats other, Real scale) {
    if (other.best > best || (other.best == best && other.token < token)) {
      const Stats loser = *this;
      *this = other;
      other = loser;
    }
    second = larger(second, other.best);
    other.yield_to(best, scale);
    rest += other.rest;
    moment += other.moment;
  }
};

}  // namespace d2f
