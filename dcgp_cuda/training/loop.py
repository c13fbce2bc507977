"""The training loop: its clock, its checkpoints and its reports."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import backends, selfcheck
from ..errors import InputError, TrainingError
from . import cuda_graph, storage
from .batches import Data
from .distributed import Team
from .run_folder import RunFolder
from .settings import RunSettings
from .step import Step
from .trainable import Learner

CHECKPOINT_SECONDS = 30.0
_BURST_SECONDS = 0.25  # the host looks at the device, the clock and signals this often
_RECORDS, _VALIDATIONS = 100, 10  # in a run


@dataclass
class Reporter:
    """Where a run's news goes."""

    note: Callable[[str], None] = lambda text: None
    progress: Callable[[float, dict[str, float]], None] = lambda share, record: None


@dataclass(frozen=True)
class Job:
    kind: type[Learner]
    data: Data
    settings: RunSettings
    start: Callable[[Any], Learner]  # from the data that is left to train on
    validate: Callable[[Any, Any], dict[str, float]]  # the learner, on the held-out data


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


@dataclass
class _Run:
    job: Job
    step: Step
    folder: RunFolder | None  # only in the process that writes
    fingerprint: str
    held_out: Data | None
    reporter: Reporter
    signals: list[int]
    origin: float  # on the clock, as if the run had never paused
    done: int = field(init=False)
    saved: int = field(init=False)

    def __post_init__(self) -> None:
        self.done = self.saved = int(self.step.count)
        self.look()

    def look(self) -> None:
        """Read the clock and the signals. All processes get one answer, so they stop together."""
        mine = time.monotonic() - self.origin, max(self.signals, default=0)
        self.seconds, self.stop_signal = self.step.team.greatest(*mine)

    def share_done(self) -> float:
        settings = self.job.settings
        if settings.minutes is None:
            return self.done / settings.total_steps
        return self.seconds / (60 * settings.minutes)

    def plan(self, seconds_per_step: float) -> int:
        """Set the learning-rate schedule, and return how many steps to take without a look."""
        settings, burst = self.job.settings, max(1, int(_BURST_SECONDS / seconds_per_step))
        if settings.minutes is None:
            self.step.plan(0, 1, 1 / settings.total_steps)
            return min(burst, settings.total_steps - self.done)
        left, per_step = 1 - self.share_done(), seconds_per_step / (60 * settings.minutes)
        self.step.plan(self.done, left, per_step)
        return max(1, min(burst, int(left / per_step)))

    def fail(self, what: str) -> TrainingError:
        text = f"{what} by step {self.done}."
        if self.folder:
            text += f" The checkpoint from step {self.saved} is kept in {self.folder.path}."
        return TrainingError(f"{text} Try a lower learning rate.")

    def cause_of_nan(self) -> str:
        for name, layer in self.step.learner.model.named_layers().items():
            if not all(parameter.isfinite().all() for parameter in layer.parameters()):
                return f"a parameter of {name} became NaN or infinite"
            if not layer.whitener().isfinite().all():
                return f"the Cholesky factorisation of {name} failed"
        return "the loss became NaN or infinite"

    def save(self) -> None:
        if not all(tensor.isfinite().all() for tensor in self.step.state().values()):
            raise self.fail(self.cause_of_nan())
        if self.folder:
            training = {
                "settings": self.job.settings.flat(),
                "data": self.fingerprint,
                "seconds": self.seconds,
            }
            learner, state = self.step.learner, self.step.optimiser_state()
            storage.save(learner, self.folder.checkpoint, training, state)
            storage.save(learner, self.folder.model)
        self.saved = self.done

    def take_steps(self, advance: Callable[[], None], count: int) -> float:
        """Returns the sum of their ELBOs for each datum. Only here does the host wait for a GPU."""
        self.step.elbo_sum.zero_()
        for index in range(self.done, self.done + count):
            self.step.prepare(index)
            advance()
        self.done += count
        if not math.isfinite(total := self.step.team.mean(self.step.elbo_sum)):
            raise self.fail(self.cause_of_nan())
        return total

    def loop(self, advance: Callable[[], None]) -> None:
        seconds_per_step, last_save = _BURST_SECONDS, self.seconds
        batch = self.step.batches.size * self.step.team.size
        steps, elbo, busy = 0, 0.0, 0.0  # since the last record
        self.look()
        share = self.share_done()
        while share < 1 and not self.stop_signal:
            count, began = self.plan(seconds_per_step), self.seconds
            elbo += self.take_steps(advance, count)
            self.look()
            seconds_per_step = (self.seconds - began) / count
            steps, busy = steps + count, busy + seconds_per_step * count
            before, share = share, min(1, self.share_done())
            record = {
                "step": self.done,
                "seconds": round(self.seconds, 2),
                "elbo": elbo / steps,
                f"{self.job.data.unit}_per_second": round(steps * batch / busy, 1),
            }
            if self.held_out and int(share * _VALIDATIONS) > int(before * _VALIDATIONS):
                scores = self.job.validate(self.step.learner, self.held_out)
                record |= {f"validation_{name}": value for name, value in scores.items()}
            self.reporter.progress(share, record)
            if int(share * _RECORDS) > int(before * _RECORDS):
                if self.folder:
                    self.folder.log(record)
                steps, elbo, busy = 0, 0.0, 0.0
            if self.seconds - last_save > CHECKPOINT_SECONDS:
                self.save()
                last_save = self.seconds
            self.look()
        self.save()
        if share < 1:
            raise Interrupted(int(self.stop_signal), self.done)


def _fastest_way(step: Step, reporter: Reporter) -> Callable[[], None]:
    if step.device.type != "cuda":
        return step
    try:
        advance = cuda_graph.checked_replay(step)
    except cuda_graph.NoGraph as reason:
        reporter.note(f"Going on without a CUDA graph, which is slower, because {reason}")
        return step
    reporter.note("Each step replays as one CUDA graph")
    return advance


def _announce(job: Job, team: Team, reporter: Reporter) -> None:
    backend = backends.current(team.device)
    others = f", in each of {team.size} processes" if team.size > 1 else ""
    reporter.note(f"Back end: {backend} on {backends.describe(team.device)}{others}")
    for note in job.data.notes:
        reporter.note(note)
    if (weight := job.settings.kl_weight) < 1:
        reporter.note(f"The ELBO is tempered: its KL term has a weight of {weight:g}")
    if team.device.type == "cuda":
        selfcheck.check(team.device, backend)


def run(
    job: Job, team: Team, folder: RunFolder | None, resume: bool, reporter: Reporter | None
) -> Any:
    """Train the job's learner, and return it. Without a folder, nothing is written."""
    origin, settings, leads = time.monotonic(), job.settings, team.rank == 0
    reporter = reporter if reporter and leads else Reporter()
    fingerprint, data = job.data.fingerprint(), job.data
    held_out: Data | None = None
    if any(team.greatest(fingerprint != team.from_leader(lambda: fingerprint))):
        raise InputError("every process must be given all of the data, in one order")
    _announce(job, team, reporter)
    if settings.validation:
        data, held_out = data.hold_out(settings.validation, 0)

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([team.device] * (team.device.type == "cuda")))
        signals = stack.enter_context(_deferred_signals()) if folder else []

        def begin() -> tuple[Learner, float, dict[str, Tensor]]:
            if folder:
                stack.enter_context(folder.claimed(resume))
                if folder.checkpoint.exists():
                    return folder.resume(job.kind, settings, fingerprint)
            return job.start(data), 0.0, {}

        learner, seconds, tensors = team.from_leader(begin)
        step = Step(learner.to(team.device), data, settings, team)
        stack.enter_context(closing(step.batches))
        for name, tensor in tensors.items():
            step.optimiser_state()[name].copy_(tensor)
        if tensors:
            reporter.note(f"Resuming at step {int(step.count)}")

        folder, held_out = (folder, held_out) if leads else (None, None)
        state = _Run(job, step, folder, fingerprint, held_out, reporter, signals, origin - seconds)
        state.save()
        if folder:
            folder.write_settings(settings.flat())
            stack.enter_context(folder.logging_after(state.done))
        if not state.done and state.share_done() >= 1:
            raise TrainingError(
                f"setting up took {state.seconds:.1f} s, which is all of the time given; "
                "--resume with more --minutes continues the run"
            )
        state.loop(_fastest_way(step, reporter))
    return learner
