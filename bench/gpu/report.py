"""The report of a GPU check, from the latest outcome of each stage in its folder."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path

OPTIONAL_PACKAGES = "pooch", "umap", "matplotlib", "gpytorch", "tensorboard"
OPTIONAL_PROGRAMS = "compute-sanitizer", "make"
_LOG_LINES = 200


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

    def forget(self, stages: Iterable[str]) -> None:
        """So that an earlier run's results are not taken for this one's."""
        for stage in stages:
            for path in self.log(stage), self._outcome(stage), self._tables(stage):
                path.unlink(missing_ok=True)

    def note(self, stage: str, outcome: Outcome) -> None:
        """Keep the outcome, and write the whole report again."""
        self._outcome(stage).write_text(json.dumps(asdict(outcome)))
        draft = self.path.with_suffix(".draft")
        draft.write_text("\n\n".join(self._paragraphs()) + "\n")
        draft.replace(self.path)

    def _paragraphs(self) -> Iterable[str]:
        yield "# GPU check"
        if self.rehearsal:
            yield "**A rehearsal on the stand-in. No GPU was used, and nothing was measured.**"
        missing = [name for name in OPTIONAL_PACKAGES if not find_spec(name)]
        if missing := missing + [name for name in OPTIONAL_PROGRAMS if not shutil.which(name)]:
            yield f"Not installed, so what needs them is skipped: {', '.join(missing)}."
        for stage in self.stages:
            stored, log, tables = self._outcome(stage), self.log(stage), self._tables(stage)
            outcome = Outcome(**json.loads(stored.read_text())) if stored.exists() else Outcome()
            yield f"# {stage}: {outcome}"
            if outcome.findings:
                yield "\n".join(f"- {finding}" for finding in outcome.findings)
            if self.rehearsal:  # a log holds times
                continue
            if tables.exists():
                yield tables.read_text()
            if log.exists():
                lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
                yield "\n".join(["```", *lines, "```"])
