import sys

from PIL import Image

from d2f_ext.cli import trace
from tests.cli.running import DREAM, error_of, results_of


def test_a_token_counts_at_its_last_commit():
    forwards = [[(1, 5), (3, 9)], [(0, 4), (2, 6), (1, None)], [], [(1, 7)]]
    assert trace.replay(forwards, 3) == ([4, 7, 6], [2, 4, 2], [(1, 2)])


def test_the_picture_is_of_the_printed_answer(tmp_path, monkeypatch, capsys):
    drawn, draw, path = [], trace.draw, tmp_path / "trace.png"

    def recording(steps, tokenizer, *rest):
        drawn.append((tokenizer.decode(steps.tokens, skip_special_tokens=True), max(steps.steps)))
        draw(steps, tokenizer, *rest)

    monkeypatch.setattr(trace, "draw", recording)
    options = "--decoder=block-diffusion", "--revoke-below=0.95", "--max-new-tokens=24"
    [result] = results_of(capsys, "$CDE", *DREAM, *options, "--trace", path)
    assert drawn == [(result["text"], result["forwards"])]
    with Image.open(path) as picture:
        assert picture.format == "PNG"
    assert "--overwrite" in error_of(capsys, "a", *DREAM, "--trace", path)


def test_a_missing_matplotlib_is_reported_early(tmp_path, monkeypatch, no_loading, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "d2f_ext[plot]" in error_of(capsys, "a", *DREAM, "--trace", tmp_path / "trace.png")
