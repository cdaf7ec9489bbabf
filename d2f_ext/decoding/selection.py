"""Fast-dLLM's two rules for committing several tokens at once, which block diffusion shares."""

import numpy as np

from d2f_ext.ops.rule import CommitRule


def with_selection(rule: CommitRule, threshold: float | None, factor: float | None) -> CommitRule:
    """A factor overrides the threshold, which here admits equality."""
    if factor is not None:
        return rule._replace(factor=factor)
    if threshold is None:
        return rule
    return rule._replace(threshold=float(np.nextafter(np.float32(threshold), np.float32(-1))))
