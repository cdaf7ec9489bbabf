"""Draws which step committed each token."""

import importlib.util
import math
from pathlib import Path
from typing import IO, Any, NamedTuple

from d2f_ext.cli.answer import Commits

COLUMNS = 16
# Longer answers get the chart alone.
MOST_LABELLED_TOKENS = 1024


class Trace(NamedTuple):
    tokens: list[int]
    steps: list[int]  # per token, the forward that last committed it, counted from 1
    revocations: list[tuple[int, int]]  # (position, forward)


def check_trace(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise ValueError(f"--trace writes a PNG image, so {path} must end in .png")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--trace needs matplotlib: pip install 'd2f_ext[plot]'")


def replay(forwards: list[Commits], length: int) -> Trace:
    trace = Trace([0] * length, [0] * length, [])
    for step, commits in enumerate(forwards, 1):
        for position, token in commits:
            if position >= length:  # behind the stop token
                continue
            if token is None:
                trace.revocations.append((position, step))
            else:
                trace.tokens[position], trace.steps[position] = token, step
    return trace


def draw(trace: Trace, tokenizer: Any, title: str, output: IO[bytes]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    length = len(trace.steps)
    rows = math.ceil(length / COLUMNS) if length <= MOST_LABELLED_TOKENS else 0
    heights = [4, 0.3 * rows] if rows else [4]
    figure = Figure((12, sum(heights) + 1.2), dpi=120, layout="constrained")
    chart, *grid = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    dots = chart.scatter(range(length), trace.steps, c=trace.steps, s=14, cmap="viridis", vmin=0)
    if trace.revocations:
        positions, steps = zip(*trace.revocations, strict=True)
        chart.scatter(positions, steps, marker="x", s=14, c="tab:red", lw=0.8, label="revoked")
        chart.legend(loc="upper left")
    chart.set(xlabel="position in the answer", ylabel="step that committed it")
    chart.set_title(title, fontsize=10)
    for axis in (chart.xaxis, chart.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(dots, ax=chart, label="step", ticks=MaxNLocator(integer=True), pad=0.01)
    for axes in grid:
        draw_tokens(axes, trace, tokenizer, dots, rows)
    figure.savefig(output, format="png")


def draw_tokens(axes: Any, trace: Trace, tokenizer: Any, dots: Any, rows: int) -> None:
    """The answer as a table of tokens, in the colours of their dots."""
    from matplotlib import font_manager

    glyphs = font_manager.get_font(font_manager.findfont("monospace")).get_charmap()
    steps = trace.steps + [math.nan] * (rows * COLUMNS - len(trace.steps))
    table = [steps[row * COLUMNS : (row + 1) * COLUMNS] for row in range(rows)]
    axes.pcolormesh(table, cmap=dots.cmap, norm=dots.norm, edgecolors="white")
    for position, (token, step) in enumerate(zip(trace.tokens, trace.steps, strict=True)):
        label = repr(tokenizer.decode([token]))[1:-1].replace(" ", "·")
        if not all(ord(letter) in glyphs and letter != "\ufffd" for letter in label):
            label = f"#{token}"
        axes.text(
            position % COLUMNS + 0.5,
            position // COLUMNS + 0.5,
            label if len(label) <= 10 else label[:9] + "…",
            color="black" if dots.norm(step) > 0.6 else "white",
            family="monospace",
            size=7.5,
            ha="center",
            va="center",
            parse_math=False,
            in_layout=False,
        )
    axes.set(xticks=[], ylim=(rows, 0), ylabel="position", frame_on=False)
    axes.set_yticks([row + 0.5 for row in range(rows)], range(0, rows * COLUMNS, COLUMNS), size=8)
