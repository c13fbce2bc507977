"""The check of a GPU tells passed from failed, skipped and unfinished, and can be rehearsed."""

import contextlib
import json
import re
import runpy
import shlex
import signal
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from bench.gpu import check, commands, packages, report, stages
from bench.gpu.stages import Stage
from tests import standin
from tests.gpu.runs import perturb_few_copies

CARD = stages.on_a_card()


def python(code):
    return f"python -S -c {shlex.quote(code)}"


def printing(stage, text, *then):
    """The real stage, with commands that only print."""
    return replace(CARD[stage], commands=[python(f"print({text!r})"), *then], needs={})


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "GRACE_SECONDS", 0.2)

    def run(seconds=600, **chosen):
        page = report.Report(tmp_path, list(CARD), rehearsal=False)
        return check.run(chosen, page, seconds), page.path.read_text()

    return run


def test_verdicts(run, monkeypatch):
    monkeypatch.setattr(report, "OPTIONAL_PACKAGES", ["pytest", "no_such_package"])
    absent = Stage([python("exit(1)")], weight=1, needs={"a tool": "no-such-program"})
    passed, text = run(build=Stage([python("print(6 * 7)")]), sanitizer=absent)
    assert passed
    for part in "build: passed", "\n42\n", "sanitizer: skipped", "needs a tool", "train: not run":
        assert part in text
    assert "skipped: no_such_package" in text

    passed, text = run(tests=Stage([python("exit(1)"), python("print(7 * 8)")], weight=1))
    assert not passed
    assert "tests: FAILED" in text
    assert "build: passed" in text
    assert "\n56\n" not in text


def test_the_report_alone_has_the_winners_the_figures_and_both_ends_of_a_log(run, tmp_path):
    for name in "winners", "steps":
        (tmp_path / name).write_text(json.dumps({name: [1, 2]}, indent=1))
    long = python("print(*range(1000), sep=chr(10))")
    _, text = run(
        tune=Stage(["cp OUT/winners OUT/winners.json"]),
        steps=Stage([long, "cp OUT/steps OUT/steps.json"]),
    )
    for part in '{"winners": [1,2]}', '{"steps": [1,2]}', "\n0\n", "more lines]", "\n999\n":
        assert part in text
    assert "[1,2]" not in run(tune=Stage([]), steps=Stage([]))[1]


def test_a_missing_package_is_named_or_taken_from_a_wheel(tmp_path, monkeypatch):
    monkeypatch.setattr(packages, "required", lambda: ["pytest", "not-here", "spare"])
    monkeypatch.setattr(packages, "DISPENSABLE", ["spare"])
    monkeypatch.syspath_prepend(target := tmp_path / "packages")
    monkeypatch.setattr(sys, "argv", ["", "--wheels", str(tmp_path), "--target", str(target)])
    with pytest.raises(SystemExit, match=r"Missing: not-here\. .*pip download .* not-here`"):
        packages.main()
    for name in "not_here", "pytest":
        with zipfile.ZipFile(tmp_path / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1")
            wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0")
            wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    packages.main()
    assert [path.name for path in target.iterdir()] == ["not_here-1.dist-info"]


def test_a_failed_build_leaves_no_earlier_result_standing(run):
    run(doctor=Stage([]))
    passed, text = run(build=Stage(["no-such-program"]), doctor=Stage([]))
    assert not passed
    assert "doctor: not run" in text


@pytest.mark.parametrize("accuracy", [0.1, 0.99])
def test_training_must_reach_its_accuracy_and_says_whether_it_was_graphed(run, accuracy):
    note = "Going on without a CUDA graph, which is slower"
    passed, text = run(train=printing("train", f"{note}\n{json.dumps({'accuracy': accuracy})}"))
    assert passed == (accuracy > 0.9)
    assert f"- {note}" in text


def test_stages_share_the_time_and_an_essential_one_must_finish(run, tmp_path):
    (tmp_path / "tables").write_text("| so far |")
    endless = python("import signal; signal.pause()")
    slow = Stage(["cp OUT/tables OUT/steps.md", endless], weight=1)
    passed, text = run(600, steps=slow, operators=Stage([python("pass")], weight=299))
    assert passed
    assert all(part in text for part in ("steps: cut short", "| so far |", "operators: passed"))
    assert not run(0.5, doctor=Stage([endless]))[0]


def test_a_failure_counts_even_in_a_stage_that_is_cut_short(run):
    endless = python("import signal; signal.pause()")
    passed, text = run(1.5, tests=printing("tests", "FAILED tests/a.py::b - wrong", endless))
    assert not passed
    assert "- FAILED tests/a.py::b" in text


def test_a_check_that_is_killed_leaves_a_report_so_far(tmp_path):
    kill = python("import os; os.kill(os.getppid(), 9)")
    script = f"""
from bench.gpu import check, stages
stages.on_a_card = lambda *_: dict(build=stages.Stage([]), train=stages.Stage([{kill!r}]))
check.main()"""
    done = subprocess.run([sys.executable, "-c", script, "--out", tmp_path], cwd=commands.ROOT)
    assert done.returncode == -signal.SIGKILL
    text = (tmp_path / "gpu-check.md").read_text()
    assert "build: passed" in text
    assert "train: started, and not finished" in text


def test_a_test_that_needs_an_absent_optional_package_is_skipped_by_name(tmp_path):
    files = {
        "conftest.py": "from tests import optional\noptional.OPTIONAL['absent'] = 'some'",
        "test_top.py": "import absent",
        "test_inside.py": (
            "def test_import(): import absent.part\n"
            "def test_extra(): raise ValueError('this needs the some extra')\n"
            "def test_required(): import not_optional\n"
            "def test_installed(): raise ImportError(\"No module named 'pytest'\")\n"
        ),
    }
    files["conftest.py"] += "\noptional.OPTIONAL['pytest'] = None"
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-ra", "-p", "tests.optional", tmp_path]
    output = subprocess.run(command, cwd=commands.ROOT, capture_output=True, text=True).stdout
    assert "2 failed, 3 skipped" in output
    skips = "\n".join(line for line in output.splitlines() if not line.startswith("FAILED"))
    assert "Skipped what needs absent" in CARD["tests"].findings(skips)


def in_this_process(command, log, deadline, folders, environment):
    """Commands on the stand-in share their imports and their self-check. The rest run as usual."""
    words = commands.words_of(command, folders)
    if words[1:3] != ["-m", "tests.standin"] or words[3] == "pytest":
        return commands.succeeds(command, log, deadline, folders, environment)
    with (
        mock.patch.object(sys, "argv", words[3:]),
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
        standin.gpus(),
    ):
        try:
            runpy.run_module(words[3], run_name="__main__")
        except SystemExit as stop:
            return not stop.code
    return True


@pytest.mark.standin
def test_the_rehearsal_passes_and_publishes_no_times(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(check, "succeeds", in_this_process)
    perturb_few_copies(monkeypatch)
    monkeypatch.setattr("bench.speed.run._fair_settings", lambda: None)
    monkeypatch.setattr("bench.speed.steps.FORMS", ["conv2d"])  # test_speed.py has the others
    monkeypatch.setattr(signal, "signal", lambda *_: signal.SIG_DFL)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--rehearse", "--out", str(tmp_path)])
    with pytest.raises(SystemExit) as stop:
        check.main()
    output = capsys.readouterr().out
    assert stop.value.code == 0, [output, *map(Path.read_text, tmp_path.glob("*.log"))]
    text = (tmp_path / "gpu-check.md").read_text()
    verdicts = dict(re.findall(r"^# (\w+): (.*)", text, re.M))
    assert verdicts == dict.fromkeys(CARD, "passed") | dict.fromkeys(
        ["sanitizer", "compiled"], "skipped"
    )
    assert "Each step replays as one CUDA graph" in text
    assert "fused graph" in text
    assert "Tuned tiny" in text
    assert not re.search(r"\d ?(m?s|×)(?!\w)", text + output)
    assert {path.name for path in tmp_path.glob("*.md")} == {"gpu-check.md"}
