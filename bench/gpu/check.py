"""Checks a GPU within a total time, and rewrites its report after each stage. It works offline."""

import argparse
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from . import stages
from .commands import OutOfTime, succeeds
from .report import CUT_SHORT, FAILED, PASSED, SKIPPED, Outcome, Report
from .stages import Failed, Stage


def _run_commands(stage: Stage, log: Path, deadline: float) -> Outcome:
    with log.open("a") as file, tempfile.TemporaryDirectory() as scratch:
        setting = file, deadline, {"OUT": log.parent, "SCRATCH": Path(scratch)}, stage.environment
        try:
            for name, probe in stage.needs.items():
                if not succeeds(probe, *setting):
                    return Outcome(SKIPPED, [f"It needs {name}"])
            for command in stage.commands:
                if not succeeds(command, *setting):
                    return Outcome(FAILED, [f"`{command}` failed; see {log.name}"])
        except OutOfTime:
            return Outcome(CUT_SHORT, ["Its time ran out. Run it alone, or give more --minutes"])
    return Outcome(PASSED)


def _run_stage(stage: Stage, log: Path, deadline: float) -> Outcome:
    outcome = _run_commands(stage, log, deadline)
    if outcome.verdict == SKIPPED:
        return outcome
    try:
        findings = stage.findings(log.read_text(errors="replace"))
    except Failed as reason:
        return Outcome(FAILED, [*outcome.findings, *reason.args])
    return replace(outcome, findings=[*outcome.findings, *findings])


def run(chosen: dict[str, Stage], report: Report, seconds: float) -> bool:
    """Whether no stage failed, and the essential ones finished."""
    end, passed, waiting = time.monotonic() + seconds, True, dict(chosen)
    report.folder.mkdir(parents=True, exist_ok=True)
    report.forget(chosen)
    for name, stage in chosen.items():
        report.note(name, Outcome("started, and not finished"))
        part = stage.weight / sum(each.weight for each in waiting.values()) if stage.weight else 1
        began = time.monotonic()
        outcome = _run_stage(waiting.pop(name), report.log(name), began + part * (end - began))
        if not report.rehearsal:
            outcome = replace(outcome, seconds=round(time.monotonic() - began))
        report.note(name, outcome)
        print(f"{name}: {outcome}", *outcome.findings, sep="\n  ", flush=True)
        passed &= outcome.verdict != FAILED if stage.weight else outcome.verdict == PASSED
        if name in ("packages", "build") and not passed:  # the rest would check an earlier build
            break
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(stages.on_a_card())
    parser.add_argument("stages", nargs="*", help=f"any of {names}; default: all")
    parser.add_argument("--minutes", type=float, default=30, help="for all stages; default: 30")
    parser.add_argument("--out", type=Path, help="default: reports, or reports/rehearsal")
    parser.add_argument("--rehearse", action="store_true", help="in miniature, on the stand-in GPU")
    parser.add_argument("--cifar", type=Path, metavar="DATA", help="CIFAR-10, for its stage")
    arguments = parser.parse_args()
    if arguments.cifar and not arguments.cifar.exists():
        parser.error(f"--cifar must name the data on this machine; there is no {arguments.cifar}")
    cifar = arguments.cifar and arguments.cifar.resolve()
    known = stages.rehearsal() if arguments.rehearse else stages.on_a_card(cifar)
    if unknown := set(arguments.stages) - set(known):
        parser.error(f"there is no stage {unknown.pop()!r}; there are {names}")
    if not 0 < arguments.minutes < float("inf"):
        parser.error(f"--minutes must be a positive number; found {arguments.minutes:g}")
    folder = arguments.out or Path("reports/rehearsal" if arguments.rehearse else "reports")
    report = Report(folder.resolve(), list(known), arguments.rehearse)
    chosen = {name: known[name] for name in known if name in (arguments.stages or known)}
    # As an exception, so that the running command is ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    passed = run(chosen, report, 60 * arguments.minutes)
    print(f"The whole report is the one file {report.path}")
    sys.exit(0 if passed else 1)
