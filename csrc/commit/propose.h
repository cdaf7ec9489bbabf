// One row's proposal and its measures, on either device.
#pragma once

#include "commit/commit.h"
#include "rows/draw.h"
#include "rows/filter.h"
#include "rows/stats.h"

namespace d2f {

struct Proposal {
  int64_t token;
  Measures measures;

  static D2F_INLINE Proposal invalid() { return {kInvalidToken, {0, 0, 0, -kInfinity}}; }
  static D2F_INLINE Proposal settled(int64_t token) { return {token, {1, 1, 0, -kInfinity}}; }

  D2F_INLINE void store(const CommitParams& p, int64_t row) const {
    p.proposals[row] = token;
    p.measures[row] = measures;
  }
};

D2F_INLINE bool is_masked(const CommitParams& p, int64_t row) {
  return p.tokens[row] == p.mask_token;
}

// Passes leave the mask token out, because it is never proposed. It rejoins for the softmax.
template <typename T, typename Real>
D2F_INLINE Stats<Real> with_mask_token(Stats<Real> stats, const T* logits, Keep<Real> keep,
                                       Real scale) {
  const Real logit = widen(logits[keep.banned]);
  if (keep.passes_filters(logit, keep.banned)) {
    stats.merge(Stats<Real>::of_one(logit, keep.banned), scale);
  }
  return stats;
}

template <typename Real>
D2F_INLINE Keep<Real> all_but_mask(const CommitParams& p) {
  return {-kInfinity, INT_MAX, p.mask_token};
}

// Measures `token` in the distribution over the `kept` tokens and the mask token.
template <typename T, typename Real>
D2F_INLINE Proposal measure(const CommitParams& p, int64_t row, int token, Stats<Real> kept,
                            Keep<Real> keep, Real scale) {
  const T* logits = p.logits.row<T>(row);
  const Stats<Real> all = with_mask_token(kept, logits, keep, scale);
  if (all.is_broken() || token == kept.kNoToken || token == kInvalidToken)
    return Proposal::invalid();

  Measures m;
  const Real logit = keep.apply(widen(logits[token]), token);
  m.confidence = std::exp2((logit - all.best) * scale) / all.total();
  m.margin = (1 - std::exp2((all.second - all.best) * scale)) / all.total();
  m.entropy = std::log1p(all.rest) - Real(kLn2) * all.moment / all.total();
  m.score = p.rule.score == Score::kConfidence ? m.confidence
            : p.rule.score == Score::kMargin   ? m.margin
                                               : -m.entropy;
  if (p.rule.score_temperature > 0) {
    // Ranking with Gumbel noise is drawing without replacement.
    const double uniform = larger(to_uniform(p.sampling.random(row).second), 0x1p-54);
    m.score -= p.rule.score_temperature * float(log(-log(uniform)));
  }
  return {token, m};
}

// The general case. Greedy decoding without filters ends after the first pass.
template <typename Row>
D2F_INLINE Proposal propose(const CommitParams& p, const Row& logits, int64_t row) {
  using Real = typename Row::Real;
  const Sampling& sampling = p.sampling;
  const Real tempered = exponent_scale<Real>(sampling.temperature);
  const Real scale = p.rule.tempered_confidence ? tempered : exponent_scale<Real>(1);

  Keep<Real> keep = all_but_mask<Real>(p);
  Stats<Real> kept = logits.scan(keep, sampling.filters() ? tempered : scale);
  int token = kept.token;  // stands even if the filters keep nothing but the mask token
  if (sampling.filters()) {
    const Stats<Real> all = with_mask_token(kept, logits.data, keep, tempered);
    if (all.is_broken() || !kept.is_distribution()) return Proposal::invalid();
    keep = find_kept(logits, sampling, all.best, all.total());
    keep.banned = p.mask_token;
    kept = logits.scan(keep, scale);
  }
  if (sampling.temperature > 0 && kept.is_distribution()) {
    const Weighting weighting{kept.best, exponent_scale<double>(sampling.temperature)};
    token = draw(logits, keep, weighting, to_uniform(sampling.random(row).first));
  }
  return measure<typename Row::Element>(p, row, token, kept, keep, scale);
}

}  // namespace d2f
