"""The report of a GPU check: one file, with all that the stages left in its folder."""

import json
import platform
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .packages import DISPENSABLE, version

OPTIONAL_PACKAGES = *DISPENSABLE, "umap-learn", "matplotlib", "gpytorch", "tensorboard"
OPTIONAL_PROGRAMS = "compute-sanitizer", "make"
PASSED, FAILED, SKIPPED, CUT_SHORT = "passed", "FAILED", "skipped", "cut short"
_FIRST_LINES, _LAST_LINES = 100, 300  # of a log; a compiler's first error is the one that counts
_RESULTS = {"tune": "winners.json"}  # any other stage's figures are in STAGE.json


def _fenced(lines: list[str]) -> str:
    return "\n".join(["````", *lines, "````"])


def _shortened(lines: list[str]) -> list[str]:
    if (left_out := len(lines) - _FIRST_LINES - _LAST_LINES) <= 0:
        return lines
    return [*lines[:_FIRST_LINES], f"[{left_out} more lines]", *lines[-_LAST_LINES:]]


@dataclass(frozen=True)
class Outcome:
    verdict: str = "not run"
    findings: list[str] = field(default_factory=list)
    seconds: int | None = None

    def __str__(self) -> str:
        return self.verdict + ("" if self.seconds is None else f" after {self.seconds} s")


@dataclass(frozen=True)
class Report:
    folder: Path
    stages: Iterable[str]
    rehearsal: bool

    @property
    def path(self) -> Path:
        return self.folder / "gpu-check.md"

    def log(self, stage: str) -> Path:
        return self.folder / f"{stage}.log"

    def _outcome(self, stage: str) -> Path:
        return self.folder / f"{stage}.outcome.json"

    def _tables(self, stage: str) -> Path:
        return self.folder / f"{stage}.md"

    def _results(self, stage: str) -> Path:
        return self.folder / _RESULTS.get(stage, f"{stage}.json")

    def forget(self, stages: Iterable[str]) -> None:
        """So that an earlier run's results are not taken for this one's."""
        for stage in stages:
            for path in self.log, self._outcome, self._tables, self._results:
                path(stage).unlink(missing_ok=True)

    def note(self, stage: str, outcome: Outcome) -> None:
        """Keep the outcome, and write the whole report again."""
        self._outcome(stage).write_text(json.dumps(asdict(outcome)))
        draft = self.path.with_suffix(".draft")
        draft.write_text("\n\n".join(self._paragraphs()) + "\n")
        draft.replace(self.path)

    def _paragraphs(self) -> Iterable[str]:
        yield "# GPU check"
        yield f"On {platform.platform()}."
        if self.rehearsal:
            yield "**A rehearsal on the stand-in. No GPU was used, and nothing was measured.**"
        missing = [name for name in OPTIONAL_PACKAGES if not version(name)]
        if missing := missing + [name for name in OPTIONAL_PROGRAMS if not shutil.which(name)]:
            yield f"Not installed, so what needs them is skipped: {', '.join(missing)}."
        for stage in self.stages:
            stored, log, tables = self._outcome(stage), self.log(stage), self._tables(stage)
            outcome = Outcome(**json.loads(stored.read_text())) if stored.exists() else Outcome()
            yield f"# {stage}: {outcome}"
            if outcome.findings:
                yield "\n".join(f"- {finding}" for finding in outcome.findings)
            if self.rehearsal and outcome.verdict != FAILED:  # a log holds times
                continue
            if tables.exists():
                yield tables.read_text()
            if log.exists():
                yield _fenced(_shortened(log.read_text(errors="replace").splitlines()))
            if (results := self._results(stage)).exists():
                yield f"`{results.name}`:"
                yield _fenced(["".join(map(str.strip, results.read_text().splitlines()))])
