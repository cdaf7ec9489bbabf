import contextlib
import io
import os
import pty
import subprocess
import sys

import pytest
from rich.console import Console

from d2f_ext.cli import live_view, main
from d2f_ext.cli.answerer import Answerer
from d2f_ext.cli.draft import Draft
from tests.cli.running import DREAM

STOP = 256
ESCAPES = "a\x1b]0;title\x07\x9b2J\rb\u202e"
SPELLED_OUT = r"a\x1b]0;title\x07\x9b2J\rb\u202e"


def draft_of(text, masked=(), block_size=1):
    """A token is a byte."""
    data = text.encode()
    draft = Draft(lambda x: bytes(x).decode(errors="replace"), {STOP}, len(data), block_size)
    draft.commit([(i, byte) for i, byte in enumerate(data) if i not in masked])
    return draft


def screen(draft, width=80, height=24):
    return [row.plain for row in live_view.visible_rows(draft.pieces(), width, height)]


def test_masks_reach_to_the_end_of_the_block():
    assert screen(draft_of("abcdefghijkl", {1, *range(5, 12)}, block_size=4)) == ["a░cde░░░"]


def test_a_revoked_token_is_masked_again():
    draft = draft_of("abc")
    draft.commit([(1, None)])
    assert screen(draft) == ["a░c"]


def test_nothing_shows_behind_a_stop_token():
    draft = draft_of("abcde", {1})
    draft.commit([(3, STOP)])
    assert screen(draft) == ["a░c"]


def test_a_character_shows_once_it_is_whole():
    draft = draft_of("a世b", {2})
    assert screen(draft) == ["a░b"]
    draft.commit([(2, "世".encode()[1])])
    assert screen(draft) == ["a世b"]


def test_rows_wrap_by_cells_and_keep_empty_lines():
    rows = screen(draft_of("a世界世界世界\n\n\tbcd"), width=10)
    assert rows == ["a世界世界", "世界", "", "        bc", "d"]


@pytest.mark.parametrize("separator", ["\n", " "])
@pytest.mark.parametrize("mask", [0, 500, 998])
def test_a_tall_answer_is_cut_around_its_first_mask(separator, mask):
    rows = screen(draft_of(f"word{separator}" * 200, {mask}), width=12, height=6)
    assert len(rows) == 6
    assert "░" in "".join(rows)


def test_a_draft_cannot_control_the_terminal():
    terminal = io.StringIO()
    console = Console(file=terminal, force_terminal=True, width=80, _environ={"TERM": "xterm"})
    with live_view.showing(draft_of(ESCAPES + "[red]:smile:"), console) as update:
        update([])
    assert SPELLED_OUT + "[red]:smile:" in terminal.getvalue()
    assert "\x07" not in terminal.getvalue()


@pytest.mark.parametrize(("is_terminal", "expected"), [(True, SPELLED_OUT), (False, ESCAPES)])
def test_only_a_pipe_gets_control_characters(is_terminal, expected, monkeypatch, capsys):
    monkeypatch.setattr(Answerer, "decode", lambda self, tokens: ESCAPES)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert main(["generate", "ab", *DREAM, "--max-new-tokens=4"]) == 0
    out = capsys.readouterr().out
    assert out.endswith(expected + "\n")
    assert ("\x07" in out) != is_terminal


def test_a_narrow_locale_keeps_the_answer(monkeypatch):
    monkeypatch.setattr(Answerer, "decode", lambda self, tokens: "a世")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe := io.BytesIO(), "ascii"))
    assert main(["generate", "ab", *DREAM, "--max-new-tokens=4"]) == 0
    assert pipe.getvalue() == b"a\\u4e16\n"


def test_a_terminal_gets_a_chat_with_a_live_view():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "d2f_ext", "generate", *DREAM, "--decoder=d2f"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **streams) as process:
        os.close(theirs)
        os.write(ours, b"$CDE\n/exit\n")
        output = b""
        with contextlib.suppress(OSError):  # Linux reports the end as an error
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    assert process.returncode == 0
    live, _, final = output.decode().rpartition(live_view.WRAPPING_ON)
    assert "░" in live
    assert final.startswith("FGHIJK")
    assert "░" not in final
