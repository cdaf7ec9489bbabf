"""Shows a draft on the terminal, and erases it at the end."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.cells import chop_cells
from rich.console import Console
from rich.live import Live
from rich.text import Text

from d2f_ext.cli.answer import Commits
from d2f_ext.cli.draft import Draft, Piece

FRAME_SECONDS = 1 / 30
# Drawing holds up decoding, so slow frames are spaced out to this share of the time.
DRAWING_SHARE = 0.05
# Terminals disagree on the width of some characters, and a row that wrapped would not be erased.
WRAPPING_OFF, WRAPPING_ON = "\x1b[?7l", "\x1b[?7h"


def wrap(text: Text, width: int) -> list[Text]:
    """Breaks rows where a terminal will break the finished text."""
    rows: list[Text] = []
    for line in text.split(allow_blank=True):
        line.expand_tabs(8)
        ends, end = [], 0
        for row in chop_cells(line.plain, width)[:-1]:
            ends.append(end := end + len(row))
        rows += line.divide(ends)
    return rows


def visible_rows(pieces: list[Piece], width: int, height: int) -> list[Text]:
    """As much as fits. The first mask, where the work is, stays on the screen."""
    settled = pieces[0].text if pieces and not pieces[0].is_masked else ""
    text = Text("\n".join(settled.split("\n")[-height:]))
    first_open_row = len(wrap(text, width)) - 1
    for piece in pieces[1:] if settled else pieces:
        text.append(piece.text, "dim" if piece.is_masked else "cyan")
    rows = wrap(text, width)
    top = max(0, min(len(rows) - height, first_open_row - height // 4))
    return rows[top : top + height]


@contextmanager
def showing(draft: Draft, console: Console) -> Iterator[Callable[[Commits], None]]:
    """Yields what takes each forward's commits."""
    next_frame = 0.0

    def update(commits: Commits) -> None:
        nonlocal next_frame
        draft.commit(commits)
        if (start := time.perf_counter()) < next_frame:
            return
        # Rows that scroll off the screen cannot be erased, and closing the view takes a row.
        rows = visible_rows(draft.pieces(), console.width, max(1, console.height - 1))
        live.update(Text("\n", no_wrap=True, overflow="crop").join(rows), refresh=True)
        next_frame = start + max(FRAME_SECONDS, (time.perf_counter() - start) / DRAWING_SHARE)

    if console.is_dumb_terminal:
        yield draft.commit
        return
    console.file.write(WRAPPING_OFF)
    try:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            update([])
            next_frame = 0.0
            yield update
    finally:
        console.file.write(WRAPPING_ON)
        console.file.flush()
