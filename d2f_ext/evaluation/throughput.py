"""How fast generation requests were answered."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Usage:
    """One process's totals. A forward counts once for each request that took part in it."""

    tokens: int = 0
    forwards: int = 0
    seconds: float = 0.0


def throughput(processes: Sequence[Usage]) -> dict[str, float]:
    """Empty if nothing was generated. Processes run side by side, so the slowest sets the time."""
    tokens, forwards = sum(x.tokens for x in processes), sum(x.forwards for x in processes)
    if forwards == 0:
        return {}
    seconds = max(x.seconds for x in processes)
    return {
        "tokens": tokens,
        "forwards": forwards,
        "seconds": seconds,
        "processes": len(processes),
        "tokens_per_second": tokens / seconds,
        "tokens_per_second_per_process": tokens / sum(x.seconds for x in processes),
        "tokens_per_forward": tokens / forwards,
    }


def describe(figures: dict[str, float]) -> str:
    return (
        "d2f: {tokens} tokens in {seconds:.1f} s, {tokens_per_second:.1f} tokens/s "
        "({tokens_per_second_per_process:.1f} per process), {tokens_per_forward:.2f} tokens/forward"
    ).format_map(figures)
