"""The folder that a training run writes."""

import fcntl
import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import InputError, require_extra
from . import storage
from .settings import RunSettings
from .trainable import Learner


# The command, the trainer and its job all look at a checkpoint, which may be large. A new one is a
# new file, so it has another stamp.
@functools.lru_cache(maxsize=1)
def _read(path: Path, kind: Any, stamp: object) -> tuple[Learner, Any, dict[str, Tensor]]:
    return storage.read(path, [kind])


class RunFolder:
    def __init__(self, path: str | Path, tensorboard: bool = False) -> None:
        self.path = Path(path)
        self.model = self.path / storage.MODEL_FILE
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.settings = self.path / "settings.json"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = tensorboard
        self._board: Any = None
        if tensorboard:
            require_extra("tensorboard", "tensorboard")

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
    def claimed(self, resume: bool) -> Iterator[None]:
        """Create the folder, and keep other runs out of it. The lock ends with the process."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another run is writing to {self.path}") from None
            self.check_start(resume)  # another run may have ended just now
            yield

    def read_checkpoint(self, kind: Any) -> tuple[Learner, Any, Any, dict[str, Tensor]]:
        """Until `resume` takes them, all callers share these objects."""
        status = self.checkpoint.stat()
        stamp = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
        learner, training, tensors = _read(self.checkpoint, kind, stamp)
        if not training:
            raise InputError(f"{self.checkpoint} holds a model, but no state of training")
        return learner, learner.settings_from(training["settings"]), training, tensors

    def stored_settings(self, kind: type[Learner]) -> Any:
        """The settings of the run that `resume` would continue, or None."""
        return self.read_checkpoint(kind)[1] if self.checkpoint.exists() else None

    def resume(
        self, kind: type[Learner], settings: RunSettings, fingerprint: str
    ) -> tuple[Learner, float, dict[str, Tensor]]:
        """The model, the seconds so far and the optimiser's state, if this is the same run."""
        learner, stored, training, tensors = self.read_checkpoint(kind)
        _read.cache_clear()
        for name, value in stored.flat().items():
            if name not in ("steps", "minutes") and value != (asked := settings.flat()[name]):
                raise InputError(
                    f"cannot resume with {name} = {asked!r}: the run has {value!r}. Leave out "
                    "the options and the preset to go on with its own."
                )
        if training["data"] != fingerprint:
            raise InputError("cannot resume: the run was started on other training data")
        return learner, training["seconds"], tensors

    def write_settings(self, values: dict[str, Any]) -> None:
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
        with self.metrics.open("a") as file:
            file.write(json.dumps(record) + "\n")
        if self._board:
            for name in record.keys() - {"step"}:
                self._board.add_scalar(name, record[name], record["step"])
            self._board.flush()

    def records(self) -> list[dict[str, float]]:
        """The log, without a last line that a crash cut short."""
        text = self.metrics.read_text() if self.metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]
