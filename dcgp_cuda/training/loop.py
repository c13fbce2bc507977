"""The training loop: its clock, its checkpoints and its reports."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import TrainingError
from . import storage
from .reporting import Reporter
from .run_folder import RunFolder
from .step import Step
from .trainable import Learner
from .validation import Validation

CHECKPOINT_SECONDS = 30.0  # between two, or this many for each second that the last one took
_BURST_SECONDS = 0.25  # the host looks at the device, the clock and signals this often
_RECORDS = 100  # in a run, beside those of its validations


@dataclass
class Loop:
    step: Step
    folder: RunFolder | None  # only in the process that writes
    fingerprint: str
    validation: Validation | None
    reporter: Reporter
    seconds: float  # of training so far

    def __post_init__(self) -> None:
        self.settings, self.leads = self.step.settings, self.step.team.rank == 0
        self.done = self.saved = int(self.step.count)

    def look(self) -> None:
        """Read the clock and the signals. All processes get one answer, so they stop together."""
        mine = time.monotonic() - self.origin, max(self.signals, default=0)
        self.seconds, self.stop_signal = self.step.team.greatest(*mine)

    def share_done(self) -> float:
        if self.settings.minutes is None:
            return min(1, self.done / self.settings.total_steps)
        return min(1, self.seconds / (60 * self.settings.minutes))

    def plan(self, seconds_per_step: float) -> int:
        """Set the learning-rate schedule, and return how many steps to take without a look."""
        settings, burst = self.settings, max(1, int(_BURST_SECONDS / seconds_per_step))
        if settings.minutes is None:
            self.step.plan(0, 1, 1 / settings.total_steps)
            return min(burst, settings.total_steps - self.done)
        left, per_step = 1 - self.share_done(), seconds_per_step / (60 * settings.minutes)
        self.step.plan(self.done, left, per_step)
        return max(1, min(burst, int(left / per_step)))

    def failure(self) -> TrainingError:
        text = f"{self.cause_of_nan()} by step {self.done}."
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

    @property
    def best(self) -> Learner:
        return (self.validation and self.validation.kept) or self.step.learner

    def save(self) -> None:
        if not all(tensor.isfinite().all() for tensor in self.step.state().values()):
            raise self.failure()
        if self.folder:
            training = {
                "settings": self.settings.flat(),
                "data": self.fingerprint,
                "seconds": self.seconds,
            }
            state = self.step.optimiser_state()
            state |= self.validation.state() if self.validation else {}
            storage.save(self.step.learner, self.folder.checkpoint, training, state)
            storage.save(self.best, self.folder.model)
        self.saved = self.done

    def take_steps(self, advance: Callable[[], None], count: int) -> float:
        """Returns the sum of their ELBOs for each datum. Only here does the host wait for a GPU."""
        self.step.elbo_sum.zero_()
        for index in range(self.done, self.done + count):
            self.step.prepare(index)
            advance()
        self.done += count
        if not math.isfinite(total := self.step.team.mean(self.step.elbo_sum)):
            raise self.failure()
        return total

    def run(self, advance: Callable[[], None], signals: list[int]) -> int:
        """Take steps until the end or a signal. Returns the signal's number, or else zero."""
        self.origin, self.signals = time.monotonic() - self.seconds, signals
        seconds_per_step, last_save, saving = _BURST_SECONDS, self.seconds, 0.0
        batches, validation = self.step.batches, self.validation
        steps, elbo, busy = 0, 0.0, 0.0  # since the last record
        share, self.stop_signal = self.share_done(), 0.0
        while share < 1 and not self.stop_signal:
            due = validation.next_step(self.done) if validation else sys.maxsize
            count, began = min(self.plan(seconds_per_step), due - self.done), self.seconds
            elbo += self.take_steps(advance, count)
            self.look()
            seconds_per_step = (self.seconds - began) / count
            steps, busy = steps + count, busy + seconds_per_step * count
            before, share = share, self.share_done()
            rate = steps * batches.size * self.step.team.size / busy
            record = {
                "step": self.done,
                "seconds": round(self.seconds, 2),
                "elbo": elbo / steps,
                f"{batches.data.unit}_per_second": round(rate, 1),
            }
            if validation and self.leads and (self.done == due or share == 1):
                record |= validation.score(self.step.learner, self.done)
            self.reporter.progress(share, record)
            if self.done == due or int(share * _RECORDS) > int(before * _RECORDS):
                if self.folder:
                    self.folder.log(record)
                steps, elbo, busy = 0, 0.0, 0.0
            if saves := self.seconds - last_save > CHECKPOINT_SECONDS * max(1, saving):
                last_save = self.seconds
                self.save()
            self.look()
            saving = self.seconds - last_save if saves else saving
        self.save()
        return int(self.stop_signal) if share < 1 else 0
