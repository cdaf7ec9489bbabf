import json
import sys

from scripts import gpu_check


def program(code):
    return [sys.executable, "-c", code]


def test_carries_on_past_failures_and_adds_to_its_report(tmp_path, monkeypatch):
    def stages(folder, results):
        return {
            "build": program("print('built')"),
            "absent": [str(tmp_path / "no-such-program")],
            "broken": program("raise SystemExit('it broke')"),
            "timed": program(f"open({str(results)!r}, 'w').write('[1.5]')"),
        }

    monkeypatch.setattr(gpu_check, "stages", stages)
    monkeypatch.setattr(gpu_check, "SITE", tmp_path / "site")
    assert gpu_check.main(["--out", str(tmp_path), "absent", "broken"]) == 1
    assert gpu_check.main(["--out", str(tmp_path), "timed"]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    outcomes = {name: stage["outcome"] for name, stage in report.items()}
    assert outcomes == {
        "build": "passed",
        "absent": "failed",
        "broken": "failed",
        "timed": "passed",
    }
    assert report["timed"]["results"] == [1.5]
    assert "it broke" in (tmp_path / "report.md").read_text()


def test_a_stage_that_hangs_is_ended_and_keeps_its_output():
    stage = gpu_check.run_stage(program("import time; print('so far'); time.sleep(60)"), seconds=2)
    assert (stage["outcome"], stage["output"]) == ("timed out", "so far\n")
