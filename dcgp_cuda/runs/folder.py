"""The folder that a training run writes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from ..errors import InputError, require_extra
from . import storage
from .predictor import Predictor

P = TypeVar("P", bound=Predictor)


class RunFolder:
    """The files of one run: its model, its checkpoint, its settings and its log.

    Args:
        path: The folder, which need not exist yet.
        tensorboard: Whether the log also goes to TensorBoard.
    """

    def __init__(self, path: str | Path, tensorboard: bool = False) -> None:
        self.path = Path(path)
        self.model = self.path / storage.MODEL_FILE
        self.memory = self.path / storage.MEMORY_FILE
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.settings = self.path / "settings.json"
        self.metrics = self.path / "metrics.jsonl"
        self._files = self.checkpoint, self.model, self.memory, self.settings, self.metrics
        self.tensorboard = tensorboard
        self._board: Any = None
        if tensorboard:
            require_extra("tensorboard", "tensorboard")

    def check_start(self, resume: bool) -> None:
        """Refuse to overwrite anything. With `resume`, a folder that has no run starts one."""
        if resume and self.checkpoint.exists():
            return
        for file in self._files:
            if file.exists():
                advice = (
                    "Pass --resume to continue it, or choose"
                    if self.checkpoint.exists()
                    else "It has no checkpoint to resume from; choose"
                )
                raise InputError(
                    f"{self.path} already holds a run ({file.name}). {advice} another folder."
                )

    def require_no_run(self) -> None:
        """Refuse a folder that has any of a run's files, for work that cannot be resumed."""
        if any(file.exists() for file in self._files):
            raise InputError(f"{self.path} already holds a run. Choose another folder.")

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Create the folder, and keep other runs out of it. The lock ends with the process."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            held = lock.acquire()
        except Timeout:
            raise InputError(f"another run is writing to {self.path}") from None
        try:
            with held:
                self.check_start(resume)  # another run may have ended just now
                yield
        finally:
            if self.path.exists():  # the file also tells a reader of pictures to skip this folder
                (self.path / ".lock").touch()

    def read_checkpoint(self, kind: type[P]) -> storage.Contents[P]:
        """Read the checkpoint, which must be of this kind of model."""
        contents = storage.read(self.checkpoint, [kind])
        if not contents.training:
            raise InputError(f"{self.checkpoint} holds a model, but no state of training")
        return contents

    def stored_settings(self, kind: type[Predictor]) -> Any:
        """Give the settings of the run that would be resumed, or None if there is none."""
        return self.read_checkpoint(kind).settings if self.checkpoint.exists() else None

    def has_finished_model(self, kind: type[Predictor]) -> bool:
        """Tell whether the model file is sound, and was written as a run ended."""
        try:
            return storage.read(self.model, [kind]).finished
        except InputError:
            return False

    def write_settings(self, values: dict[str, Any]) -> None:
        """Write the settings, for people to read."""
        storage.write_atomically(self.settings, (json.dumps(values, indent=2) + "\n").encode())

    @contextmanager
    def logging_after(self, step: int) -> Iterator[None]:
        """Open the logs, without the records of later steps, which no checkpoint kept."""
        kept = [json.dumps(record) + "\n" for record in self.records() if record["step"] <= step]
        storage.write_atomically(self.metrics, "".join(kept).encode())
        if not self.tensorboard:
            yield
            return
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(self.path / "tensorboard", purge_step=step + 1) as self._board:
            yield

    def log(self, record: dict[str, float]) -> None:
        """Add a record to the logs."""
        with self.metrics.open("a") as file:
            file.write(json.dumps(record) + "\n")
        if self._board:
            for name in record.keys() - {"step"}:
                self._board.add_scalar(name, record[name], record["step"])
            self._board.flush()

    def records(self) -> list[dict[str, float]]:
        """Read the log, without a last line that a crash cut short."""
        text = self.metrics.read_text() if self.metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]
