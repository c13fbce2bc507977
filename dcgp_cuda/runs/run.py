"""Sets a run up, afresh or from its checkpoint, and finishes the model that comes of it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .. import backends, threads
from ..errors import InputError, TrainingError
from ..options import resolved
from ..training.distributed import ProcessGroup, joined
from ..training.loop import Loop
from ..training.reporting import Reporter, display
from ..training.settings import RunSettings
from ..training.validation import Score, Validation
from . import storage
from .folder import RunFolder
from .predictor import Predictor

P = TypeVar("P", bound=Predictor)


class Interrupted(TrainingError):
    """A signal stopped the run, which has been saved. `number` is the signal's."""

    def __init__(self, number: int, step: int) -> None:
        name = signal.Signals(number).name
        super().__init__(f"stopped by {name} and saved at step {step}; --resume continues the run")
        self.number = number


@contextmanager
def _deferred_signals(wanted: bool) -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that a run stops between steps."""
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if wanted and in_main else ()
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@dataclass(frozen=True)
class Job(Generic[P]):
    """What is particular to a run's kind of model.

    Attributes:
        settings: With nothing left open.
        fingerprint: Of the data as it was given, by which a resumed run knows it.
        training: The data to train on.
        start: Makes the model, unless a checkpoint has one.
        held_out: How many images or rows `evaluate` scores, or zero for no validation.
        evaluate: Scores the model on those.
        finish: Fits what comes after the last step, such as the calibration.
        search_seconds: The time that has gone into choosing the settings.
        kept: Tensors that `finish` needs, which the checkpoint therefore holds.
    """

    settings: RunSettings
    fingerprint: str
    training: Any
    start: Callable[[], P]
    held_out: int
    evaluate: Callable[[P], Score]
    finish: Callable[[P], None]
    search_seconds: float = 0.0
    kept: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class Run(Generic[P]):
    """Where a job trains, where its files and its news go, and what it resumes from."""

    group: ProcessGroup
    folder: RunFolder | None
    reporter: Reporter
    stack: ExitStack
    checkpoint: storage.Contents[P] | None = None

    @property
    def own_folder(self) -> Path | None:
        """The run's folder, if it has one and this process is the one that writes there."""
        return self.folder.path if self.folder and self.group.rank == 0 else None

    def claim_folder(self) -> None:
        """Create a new run's folder, and keep other runs out of it until this one ends."""
        if self.folder and not self.checkpoint:
            claim = self.folder.claimed(resume=False)
            self.group.from_rank_zero(lambda: self.stack.enter_context(claim))

    def _require_same_run(self, job: Job[P]) -> None:
        given = self.group.from_rank_zero(lambda: job.fingerprint)
        if any(self.group.greatest(job.fingerprint != given)):
            raise InputError("every process must be given all of the data, in one order")
        if not self.checkpoint:
            return
        asked = job.settings.as_dict()
        for name, value in self.checkpoint.settings.as_dict().items():
            if name not in ("steps", "minutes") and value != asked[name]:
                raise InputError(
                    f"cannot resume with {name} = {asked[name]!r}: the run has {value!r}. Leave "
                    "out the options and the preset to go on with its own."
                )
        if self.checkpoint.training["data"] != job.fingerprint:
            raise InputError("cannot resume: the run was started on other training data")

    def _loop(self, job: Job[P], predictor: P) -> Loop:
        """Make the loop, at the place where the checkpoint left it."""
        stored = self.checkpoint.tensors if self.checkpoint else {}
        if stored:  # a parameter that has no moments was frozen
            for name, parameter in predictor.model.named_parameters():
                parameter.requires_grad_(f"muon.{name}" in stored or f"adam.age.{name}" in stored)
        step = predictor.training_step(job.training, job.settings, self.group)
        validation, seconds = None, job.search_seconds
        if job.held_out:
            validation = Validation(
                predictor.model, lambda: job.evaluate(predictor), job.held_out, job.settings
            )
        if self.checkpoint:
            for name, tensor in step.optimiser_state().items():
                tensor.copy_(stored[name])
            if validation:
                validation.resume(stored)
            seconds = self.checkpoint.training["seconds"]
            self.reporter.note(f"Resuming at step {int(step.count)}")
        return Loop(step, validation, self.reporter, seconds, job.search_seconds, predictor.unit)

    def _write_as_it_goes(self, folder: RunFolder, job: Job[P], predictor: P, loop: Loop) -> None:
        """A finished model stays until a finished one replaces it."""
        keeps_model = folder.has_finished_model(type(predictor))

        def save() -> None:
            training = {
                "settings": job.settings.as_dict(),
                "data": job.fingerprint,
                "seconds": loop.seconds,
                "search_seconds": job.search_seconds,
            }
            tensors = loop.step.optimiser_state() | job.kept
            tensors |= loop.validation.state() if loop.validation else {}
            storage.write(predictor, folder.checkpoint, False, training, tensors)
            self._saved_step = loop.done
            if not keeps_model:
                with loop.best_loaded():
                    storage.write(predictor, folder.model, finished=False)

        loop.save, loop.log = save, folder.log
        loop.checkpoint()
        folder.write_settings(job.settings.as_dict())
        self.stack.enter_context(folder.logging_after(loop.done))

    def announce(self, notes: list[str]) -> None:
        """Say what the run is on, and then what was understood of its data."""
        device, size = self.group.device, self.group.size
        others = f", in each of {size} processes" if size > 1 else ""
        backend = f"Back end: {backends.current(device)} on {backends.describe(device)}{others}"
        for note in backend, *notes:
            self.reporter.note(note)

    def train(self, job: Job[P]) -> P:
        """Train the job's model, finish it, and return it. Without a folder, nothing is written."""
        group, folder = self.group, self.folder if self.group.rank == 0 else None
        self._require_same_run(job)
        if (weight := resolved(job.settings.kl_weight)) < 1:
            self.reporter.note(
                f"The objective is tempered, and no bound: its KL term has a weight of {weight:g}"
            )
        predictor = (
            self.checkpoint.predictor if self.checkpoint else group.from_rank_zero(job.start)
        )
        loop = self._loop(job, predictor.to(group.device))
        if folder:
            self._write_as_it_goes(folder, job, predictor, loop)
        try:
            with _deferred_signals(self.folder is not None) as signals:
                stopped_by = loop.run(signals)
        except TrainingError as error:
            if not folder:
                raise
            kept = f"The checkpoint from step {self._saved_step} is kept in {folder.path}."
            raise TrainingError(f"{error} {kept}") from None

        def finish() -> P:
            with threads.for_kernels(group.device):
                job.finish(predictor)
            if folder:
                predictor.write_finished(folder.path)
            return predictor.cpu() if group.size > 1 else predictor

        finished = group.from_rank_zero(finish).to(group.device).eval()
        if stopped_by:
            raise Interrupted(stopped_by, loop.done)
        return finished


@contextmanager
def opened(
    kind: type[P],
    out: str | Path | None,
    device: str | torch.device | None,
    resume: bool,
    tensorboard: bool,
    reporter: Reporter | None,
    progress: bool,
) -> Iterator[Run[P]]:
    """Open a run, from the arguments that `train` and `regress` share. Gradients are on in it."""
    if out is None and (resume or tensorboard):
        raise InputError("resuming and TensorBoard need a run folder: give --out")
    folder = None if out is None else RunFolder(out, tensorboard)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # Processes share only a run with a folder, so that an estimator's fit waits for no other.
        group = stack.enter_context(joined(device, alone=folder is None))
        reporter = stack.enter_context(display()) if progress else reporter

        def read_checkpoint() -> storage.Contents[P] | None:
            if folder is None:
                return None
            folder.check_start(resume)
            if not folder.checkpoint.exists():
                return None
            stack.enter_context(folder.claimed(resume))
            return folder.read_checkpoint(kind)

        shown = reporter if reporter and group.rank == 0 else Reporter()
        yield Run(group, folder, shown, stack, group.from_rank_zero(read_checkpoint))
