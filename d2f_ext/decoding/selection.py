"""Fast-dLLM's two rules for committing several tokens at once, which block diffusion shares."""

import numpy as np

from d2f_ext.checks import check_number
from d2f_ext.ops.rule import CommitRule


def check_selection(threshold: float | None, factor: float | None) -> None:
    if threshold is not None:
        check_number("threshold", threshold, 0, 1)
    if factor is not None:
        check_number("factor", factor, 0, above=True)


def with_selection(rule: CommitRule, threshold: float | None, factor: float | None) -> CommitRule:
    """A factor overrides the threshold, which here admits equality."""
    if factor is not None:
        return rule._replace(factor=factor)
    if threshold is None:
        return rule
    return rule._replace(threshold=float(np.nextafter(np.float32(threshold), np.float32(-1))))
