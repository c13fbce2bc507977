"""The training loop: its clock, its checkpoints and its reports."""

import math
import signal
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from . import backends, metrics, replay, selfcheck, storage
from .classifier import Classifier
from .data import Split
from .errors import InputError, TrainingError
from .run_folder import RunFolder
from .settings import DEFAULT_STEPS, Settings
from .step import Step

CHECKPOINT_SECONDS = 30.0
_BURST_SECONDS = 0.25  # the host looks at the device, the clock and signals this often
_RECORDS, _VALIDATIONS = 100, 10  # in a run


@dataclass
class Reporter:
    """Where a run's news goes."""

    note: Callable[[str], None] = lambda text: None
    progress: Callable[[float, dict[str, float]], None] = lambda share, record: None


class Interrupted(TrainingError):
    def __init__(self, number: int, step: int) -> None:
        name = signal.Signals(number).name
        super().__init__(f"stopped by {name} and saved at step {step}; --resume continues the run")
        self.number = number


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that a run stops between steps."""
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _fingerprint(data: Split) -> str:
    labels = data.require_labels()
    return f"{data.images.shape} {zlib.crc32(labels.tobytes(), zlib.crc32(data.images.data)):08x}"


def stored_settings(out: str | Path) -> Settings | None:
    """The settings of the run that `resume` would continue."""
    path = RunFolder(out).checkpoint
    training = storage.read(path)[1] if path.exists() else None
    return Settings().updated(**training["settings"]) if training else None


def _check_same_run(training: dict[str, Any], settings: Settings, fingerprint: str) -> None:
    if training["data"] != fingerprint:
        raise InputError("cannot resume: the run was started on other training data")
    for name, value in Settings().updated(**training["settings"]).flat().items():
        if name not in ("steps", "minutes") and value != (asked := settings.flat()[name]):
            raise InputError(f"cannot resume with {name} = {asked!r}: the run has {value!r}")


@dataclass
class _Run:
    step: Step
    folder: RunFolder
    fingerprint: str
    held_out: Split | None
    reporter: Reporter
    origin: float  # on the clock, as if the run had never paused
    done: int = field(init=False)
    saved: int = field(init=False)

    def __post_init__(self) -> None:
        self.done = self.saved = int(self.step.count)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.origin

    def share_done(self) -> float:
        settings = self.step.settings
        if settings.minutes is None:
            return self.done / (settings.steps or DEFAULT_STEPS)
        return self.seconds / (60 * settings.minutes)

    def plan(self, seconds_per_step: float) -> int:
        """Set the learning-rate schedule, and return how many steps to take without a look."""
        settings, burst = self.step.settings, max(1, int(_BURST_SECONDS / seconds_per_step))
        if settings.minutes is None:
            total = settings.steps or DEFAULT_STEPS
            self.step.plan(0, 1, 1 / total)
            return min(burst, total - self.done)
        left, per_step = 1 - self.share_done(), seconds_per_step / (60 * settings.minutes)
        self.step.plan(self.done, left, per_step)
        return max(1, min(burst, int(left / per_step)))

    def fail(self, what: str) -> TrainingError:
        return TrainingError(
            f"{what} by step {self.done}. The checkpoint from step {self.saved} is kept in "
            f"{self.folder.path}. Try a lower learning rate."
        )

    def save(self) -> None:
        classifier = self.step.classifier
        if not all(tensor.isfinite().all() for tensor in self.step.state().values()):
            raise self.fail("a parameter became NaN or infinite")
        training = {
            "settings": self.step.settings.flat(),
            "data": self.fingerprint,
            "seconds": self.seconds,
        }
        storage.save(classifier, self.folder.checkpoint, training, self.step.optimiser_state())
        storage.save(classifier, self.folder.model)
        self.saved = self.done

    def take_steps(self, advance: Callable[[], None], count: int) -> float:
        """Returns the sum of their ELBOs for each image. Only here does the host wait for a GPU."""
        self.step.elbo_sum.zero_()
        for index in range(self.done, self.done + count):
            self.step.prepare(index)
            advance()
        self.done += count
        if not math.isfinite(total := float(self.step.elbo_sum)):
            raise self.fail("the loss became NaN or infinite")
        return total

    def loop(self, advance: Callable[[], None], signals: list[int]) -> None:
        seconds_per_step, last_save, share = _BURST_SECONDS, self.seconds, self.share_done()
        steps, elbo, busy = 0, 0.0, 0.0  # since the last record
        while share < 1 and not signals:
            count, began = self.plan(seconds_per_step), self.seconds
            elbo += self.take_steps(advance, count)
            seconds_per_step = (self.seconds - began) / count
            steps, busy = steps + count, busy + seconds_per_step * count
            before, share = share, min(1, self.share_done())
            record = {
                "step": self.done,
                "seconds": round(self.seconds, 2),
                "elbo": elbo / steps,
                "images_per_second": round(steps * self.step.batch_size / busy, 1),
            }
            if self.held_out and int(share * _VALIDATIONS) > int(before * _VALIDATIONS):
                scores = metrics.evaluate(self.step.classifier, self.held_out, samples=2)
                record |= {f"validation_{name}": scores[name] for name in ("accuracy", "nll")}
            self.reporter.progress(share, record)
            if int(share * _RECORDS) > int(before * _RECORDS):
                self.folder.log(record)
                steps, elbo, busy = 0, 0.0, 0.0
            if self.seconds - last_save > CHECKPOINT_SECONDS:
                self.save()
                last_save = self.seconds
        self.save()
        if share < 1:
            raise Interrupted(signals[0], self.done)


def _fastest_way(step: Step, reporter: Reporter) -> Callable[[], None]:
    if step.device.type != "cuda":
        return step
    try:
        advance = replay.checked_replay(step)
    except replay.NoGraph as reason:
        reporter.note(f"Going on without a CUDA graph, which is slower, because {reason}")
        return step
    reporter.note("Each step replays as one CUDA graph")
    return advance


def train(
    data: Split,
    out: str | Path,
    settings: Settings | None = None,
    *,
    device: str | torch.device | None = None,
    resume: bool = False,
    grow_from: Classifier | None = None,
    reporter: Reporter | None = None,
) -> Classifier:
    """Train a classifier into the run folder `out`. `grow_from` lends its hidden layers."""
    origin, folder = time.monotonic(), RunFolder(out)
    settings, reporter = settings or Settings(), reporter or Reporter()
    device, fingerprint = backends.choose_device(device), _fingerprint(data)
    folder.check_start(resume)
    settings.architecture.plan(data.shape, len(set(data.require_labels().tolist())))
    backend = backends.current(device)
    reporter.note(f"Back end: {backend} on {backends.describe(device)}")
    if settings.kl_weight < 1:
        reporter.note(f"The ELBO is tempered: its KL term has a weight of {settings.kl_weight:g}")
    if device.type == "cuda":
        selfcheck.check(device, backend)
    data, held_out = data.hold_out(settings.validation, 0) if settings.validation else (data, None)

    gpus = [device] if device.type == "cuda" else []
    with folder.locked(), torch.random.fork_rng(gpus), _deferred_signals() as signals:
        folder.check_start(resume)  # another run may have ended in the meantime
        if folder.checkpoint.exists():
            classifier, training, tensors = storage.read(folder.checkpoint)
            if not training:
                raise InputError(f"{folder.checkpoint} holds a model, but no state of training")
            _check_same_run(training, settings, fingerprint)
            origin -= training["seconds"]
            reporter.note(f"Resuming at step {int(tensors['count'])}")
        else:
            classifier, tensors = Classifier.from_data(data, settings, grow_from), {}
        step = Step(classifier.to(device), data, settings)
        for name, tensor in tensors.items():
            step.optimiser_state()[name].copy_(tensor)

        run = _Run(step, folder, fingerprint, held_out, reporter, origin)
        run.save()
        folder.write_settings(settings.flat())
        folder.forget_after(run.done)
        if not run.done and run.share_done() >= 1:
            raise TrainingError(
                f"setting up took {run.seconds:.1f} s, which is all of the time given; "
                "--resume with more --minutes continues the run"
            )
        run.loop(_fastest_way(step, reporter), signals)
    return classifier
