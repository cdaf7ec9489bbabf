"""An answer, and the speed at which answers came."""

from dataclasses import dataclass

# One forward's (position in the answer, token). None stands for a revoked token.
Commits = list[tuple[int, int | None]]


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int
    forwards: int
    seconds: float


def describe_speed(tokens: int, forwards: int, seconds: float) -> str:
    return (
        f"{tokens} tokens in {seconds:.2f} s and {forwards} forwards: "
        f"{tokens / seconds:.1f} tokens per second, {tokens / forwards:.2f} tokens per forward"
    )
