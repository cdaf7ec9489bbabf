// Top-p and top-k without sorting: a radix search for the lowest logit that is kept.
//
// Written once for both devices, over a `Row` (BlockRow or SimdRow) that makes the passes.
#pragma once

#include "rows/logits.h"

namespace d2f {

// Unsigned integers in the order of the logits, with no more bits than T can make differ.
template <typename T>
struct OrderedKey {
  using Real = RealOf<T>;
  using Word = WordOf<Real>;
  static constexpr int kBits = std::is_same_v<T, Float16> ? 24 : 8 * sizeof(T);
  static constexpr int kUnusedBits = 8 * sizeof(Word) - kBits;
  static constexpr Word kSign = Word{1} << (kBits - 1), kAll = kSign | (kSign - 1);

  static D2F_INLINE Word of(Real logit) {
    const Word bits = bit_cast<Word>(logit + Real(0)) >> kUnusedBits;  // -0 ties with +0
    return bits ^ (bits & kSign ? kAll : kSign);
  }

  static D2F_INLINE Real logit(Word key) {
    return bit_cast<Real>((key ^ (key & kSign ? kSign : kAll)) << kUnusedBits);
  }
};

// One pass of the search: the weight of the logits in [low, high], by one digit of their keys.
template <typename Real>
struct HistogramPass {
  Real low, high;
  int shift;
  Weighting weighting;  // a scale of 0 counts tokens instead
};

template <typename Real>
struct Boundary {
  Real logit;
  double above, tied;  // the weight of the higher logits, and of the equal ones
};

// The lowest logit in [low, high] that has at most `budget` of weight strictly above it.
template <typename Row, typename Real>
D2F_INLINE Boundary<Real> find_boundary(const Row& row, Real low, Real high, Weighting weighting,
                                        double budget) {
  using Key = OrderedKey<typename Row::Element>;
  using Word = typename Key::Word;
  Boundary<Real> found{low, 0, 0};
  Word prefix = 0;
  for (int shift = Key::kBits - Row::kDigitBits; shift >= 0; shift -= Row::kDigitBits) {
    const double* bins = row.histogram({low, high, shift, weighting});
    int digit = -1;
    double above = found.above;
    for (int bin = (1 << Row::kDigitBits) - 1; bin >= 0; --bin) {
      if (bins[bin] == 0) continue;
      if (digit >= 0 && above > budget) break;
      digit = bin;
      found.above = above;
      found.tied = bins[bin];
      above += bins[bin];
    }
    prefix |= Word(larger(digit, 0)) << shift;
    // Keys at either end of the range are NaNs, which lose these comparisons.
    const Real first = Key::logit(prefix), last = Key::logit(prefix | ((Word{1} << shift) - 1));
    low = first > low ? first : low;
    high = last < high ? last : high;
  }
  found.logit = Key::logit(prefix);
  return found;
}

// Top-p keeps a token if the mass ranked before it is at most top_p, ranking ties by index. Top-k
// follows, and keeps ties at its cut. `total` is the row's weight relative to its `best` logit.
template <typename Row, typename Real>
D2F_INLINE Keep<Real> find_kept(const Row& row, const Sampling& sampling, Real best, double total) {
  Keep<Real> keep;
  Real low = -kLargest<Real>;
  int last_tie_rank = -1;
  if (sampling.top_p < 1) {
    const Weighting weighting{best, exponent_scale<double>(sampling.temperature)};
    // Tokens lighter than this cannot add up to the mass that is cut, so the search skips them.
    const double light = (1 - sampling.top_p) * total / (2.0 * row.length);
    low = Real(larger<double>(best + log2(light) / weighting.scale, low));
    const double budget = sampling.top_p * total;
    const Boundary<Real> cut = find_boundary(row, low, best, weighting, budget);
    const double each = weighting.of(double(cut.logit));
    const double rank = (budget - cut.above) / each;
    if (floor(rank) + 1 < round(cut.tied / each)) last_tie_rank = int(rank);
    keep.floor = low = cut.logit;
  }
  if (sampling.top_k > 0) {
    const Real cut = find_boundary(row, low, best, Weighting{0, 0}, sampling.top_k - 1).logit;
    if (cut > keep.floor) return {cut};
  }
  if (last_tie_rank >= 0) keep.last_tie = row.find_equal(keep.floor, last_tie_rank);
  return keep;
}

}  // namespace d2f
