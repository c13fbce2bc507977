"""The folder that a training run writes."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import InputError
from .storage import MODEL_FILE, write_atomically


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.model = self.path / MODEL_FILE
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.settings = self.path / "settings.json"
        self.metrics = self.path / "metrics.jsonl"

    def check_start(self, resume: bool) -> None:
        """Refuse to overwrite anything. With `resume`, a folder that has no run starts one."""
        if resume and self.checkpoint.exists():
            return
        for file in self.checkpoint, self.model, self.settings, self.metrics:
            if file.exists():
                advice = (
                    "Pass --resume to continue it, or choose"
                    if self.checkpoint.exists()
                    else "It has no checkpoint to resume from; choose"
                )
                raise InputError(
                    f"{self.path} already holds a run ({file.name}). {advice} another folder."
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and keep other runs out of it. The lock ends with the process."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another run is writing to {self.path}") from None
            yield

    def write_settings(self, values: dict[str, Any]) -> None:
        write_atomically(self.settings, (json.dumps(values, indent=2) + "\n").encode())

    def log(self, record: dict[str, float]) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def records(self) -> list[dict[str, float]]:
        """The log, without a last line that a crash cut short."""
        text = self.metrics.read_text() if self.metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def forget_after(self, step: int) -> None:
        """Drop the records of steps that no checkpoint kept."""
        kept = [json.dumps(record) + "\n" for record in self.records() if record["step"] <= step]
        write_atomically(self.metrics, "".join(kept).encode())
