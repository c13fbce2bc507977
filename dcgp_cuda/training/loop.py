"""The training loop: its clock, its validations and its reports."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch

from .. import threads
from ..errors import TrainingError
from ..options import resolved
from .replay import fastest_way
from .reporting import Reporter
from .step import Step
from .validation import Validation

CHECKPOINT_SECONDS = 30.0  # between two, or this many for each second that the last one took
_BURST_SECONDS = 0.25  # the host looks at the device, the clock and signals this often
_RECORDS = 100  # in a run, beside those of its validations


@dataclass
class Loop:
    """Takes steps until a run's steps or minutes are spent.

    Attributes:
        step: The step.
        validation: What scores the model now and then, if anything.
        reporter: Takes the progress.
        seconds: The time that the run has taken so far.
        search_seconds: The part of that which went into choosing its settings.
        unit: What the log calls the data.
        log: Is called with each record of the log.
        save: Is called about every 30 seconds and at the end, while all tensors are finite.
    """

    step: Step
    validation: Validation | None = None
    reporter: Reporter = field(default_factory=Reporter)
    seconds: float = 0.0
    search_seconds: float = 0.0
    unit: str = "images"
    log: Callable[[dict[str, float]], None] = lambda record: None
    save: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.settings, self.done = self.step.settings, int(self.step.count)

    def fraction_done(self) -> float:
        """Tell how much of the run is done, from 0 to 1."""
        if self.settings.minutes is None:
            return min(1, self.done / resolved(self.settings.steps))
        return min(1, (self.seconds - self.search_seconds) / self._seconds_to_train())

    def _seconds_to_train(self) -> float:
        return max(60 * resolved(self.settings.minutes) - self.search_seconds, 1e-3)

    def best_loaded(self) -> AbstractContextManager[None]:
        """Within this, the model has the state that validation kept, if any."""
        return self.validation.best_loaded() if self.validation else nullcontext()

    def _look(self) -> None:
        """Read the clock and the signals. All processes get one answer, so they stop together."""
        mine = time.monotonic() - self._origin, max(self._signals, default=0)
        self.seconds, self._stop_signal = self.step.group.greatest(*mine)

    def _plan(self, seconds_per_step: float) -> int:
        """Set the learning-rate schedule, and return how many steps to take without a look."""
        burst = max(1, int(_BURST_SECONDS / seconds_per_step))
        if self.settings.minutes is None:
            steps = resolved(self.settings.steps)
            self.step.plan(0, 1, 1 / steps)
            return min(burst, steps - self.done)
        left, per_step = 1 - self.fraction_done(), seconds_per_step / self._seconds_to_train()
        self.step.plan(self.done, left, per_step)
        return max(1, min(burst, int(left / per_step)))

    def _failure(self) -> TrainingError:
        cause = "the loss became NaN or infinite"
        for name, layer in reversed(self.step.model.named_layers().items()):
            if not all(parameter.isfinite().all() for parameter in layer.parameters()):
                cause = f"a parameter of {name} became NaN or infinite"
            elif not layer.whitener().isfinite().all():
                cause = f"the Cholesky factorisation of {name} failed"
        return TrainingError(f"{cause} by step {self.done}. Try a lower learning rate.")

    def checkpoint(self) -> None:
        """Call `save`, unless the run has broken down, which is a `TrainingError`."""
        if not all(tensor.isfinite().all() for tensor in self.step.state().values()):
            raise self._failure()
        self.save()

    def _take_steps(self, advance: Callable[[], None], count: int) -> float:
        """Return the sum of their ELBOs for each datum. Only here does the host wait for a GPU."""
        self.step.elbo_sum.zero_()
        with threads.for_kernels(self.step.device):
            for index in range(self.done, self.done + count):
                self.step.prepare(index)
                advance()
        self.done += count
        if not math.isfinite(total := float(self.step.elbo_sum)):
            raise self._failure()
        return total

    def run(self, signals: Sequence[int] = ()) -> int:
        """Train, and leave the model in `eval()` mode with the state that validation kept.

        Args:
            signals: A list to which a handler adds the signals that are to stop the run.

        Returns:
            The number of the signal that stopped the run early, or else zero.
        """
        step, validation = self.step, self.validation
        step.model.train()
        try:
            # On a GPU, the steps seed that device's own generator.
            with (
                torch.random.fork_rng([step.device])
                if step.device.type == "cuda"
                else nullcontext()
            ):
                with threads.for_kernels(step.device):
                    advance = fastest_way(step, self.reporter.note)
                self._train(advance, signals)
        finally:
            step.batches.close()
        self.checkpoint()
        step.model.eval()
        stopped_by = int(self._stop_signal) if self.fraction_done() < 1 else 0
        if validation:
            validation.load_best()
            if 0 < (kept := int(validation.kept_step)) < self.done and not stopped_by:
                text = f"Keeping the model of step {kept:,}, which did better in validation"
                self.reporter.note(text)
        return stopped_by

    def _train(self, advance: Callable[[], None], signals: Sequence[int]) -> None:
        self._origin, self._signals = time.monotonic() - self.seconds, signals
        seconds_per_step, last_save, saving = _BURST_SECONDS, self.seconds, 0.0
        group, validation = self.step.group, self.validation
        steps, elbo, busy = 0, 0.0, 0.0  # since the last record
        fraction, self._stop_signal = self.fraction_done(), 0.0
        while fraction < 1 and not self._stop_signal:
            due = validation.next_step(self.done) if validation else sys.maxsize
            count, began = min(self._plan(seconds_per_step), due - self.done), self.seconds
            elbo += self._take_steps(advance, count)
            self._look()
            seconds_per_step = (self.seconds - began) / count
            steps, busy = steps + count, busy + seconds_per_step * count
            before, fraction = fraction, self.fraction_done()
            rate = steps * self.step.batches.size * group.size / busy
            record = {
                "step": self.done,
                "seconds": round(self.seconds, 2),
                "elbo": elbo / steps,
                "kl_weight": resolved(self.settings.kl_weight),
                f"{self.unit}_per_second": round(rate, 1),
            }
            if validation and group.rank == 0 and (self.done == due or fraction == 1):
                with threads.for_kernels(self.step.device):
                    record |= validation.score(self.done)
            self.reporter.progress(fraction, record)
            if self.done == due or int(fraction * _RECORDS) > int(before * _RECORDS):
                self.log(record)
                steps, elbo, busy = 0, 0.0, 0.0
            if saves := self.seconds - last_save > CHECKPOINT_SECONDS * max(1, saving):
                last_save = self.seconds
                self.checkpoint()
            self._look()
            saving = self.seconds - last_save if saves else saving
