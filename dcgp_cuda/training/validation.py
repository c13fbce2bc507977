"""Scores a run as it goes, and keeps the model that has done best."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..options import resolved
from .settings import RunSettings

_TRAINED_PER_SCORED = 8  # between two validations, so that they take under a tenth of the time
_MIN_COST = 400  # of a validation, in images or rows
_MIN_COUNT = 10  # of validations in a run of known length
_PREFIX = "best."


class Score(NamedTuple):
    """How a model did on the held-out data."""

    metrics: dict[str, float]  # for the log
    losses: Tensor  # (N,) on the CPU, by which models are compared


class Validation:
    """Keeps the latest state of a model that is within a standard error of the best.

    On few images, the very best is mostly luck, and a later model has seen more.

    Args:
        model: The model in training.
        evaluate: Scores it as it is now. It may first change its buffers, to put it into its best
            form. Those changes are kept with the state, and then undone.
        count: The number of held-out images or rows.
        settings: The run's, with nothing left open.
    """

    def __init__(
        self, model: nn.Module, evaluate: Callable[[], Score], count: int, settings: RunSettings
    ) -> None:
        self.model, self.evaluate = model, evaluate
        cost = max(count, _MIN_COST)
        self.interval = math.ceil(_TRAINED_PER_SCORED * cost / resolved(settings.batch_size))
        if settings.steps:
            self.interval = min(self.interval, math.ceil(settings.steps / _MIN_COUNT))
        self.kept: dict[str, Tensor] = {}
        self.kept_step = torch.zeros((), dtype=torch.long)
        self.best_losses = torch.zeros(count, dtype=torch.float64)

    def next_step(self, done: int) -> int:
        """Give the step of the next validation. They thin out, and depend on no clock."""
        step = 0
        while step <= done:
            step += max(self.interval, step // 10)
        return step

    @contextmanager
    def _undoing_changes(self) -> Iterator[None]:
        before, training = copy.deepcopy(self.model.state_dict()), self.model.training
        try:
            yield
        finally:
            self.model.load_state_dict(before)
            self.model.train(training)

    def score(self, step: int) -> dict[str, float]:
        """Score the model at this step, keep it if it is good, and give the log's entries."""
        with self._undoing_changes():
            self.model.eval()
            metrics, losses = self.evaluate()
            excess = losses - self.best_losses
            if not self.kept or excess.mean() <= 0:
                self.best_losses.copy_(losses)
            if not self.kept or excess.mean() <= excess.std(correction=0) / len(excess) ** 0.5:
                self.kept = copy.deepcopy(self.model.state_dict())
                self.kept_step.fill_(step)
        return {f"validation_{name}": value for name, value in metrics.items()}

    def load_best(self) -> None:
        """Give the model the state that was kept, if there is one."""
        if self.kept:
            self.model.load_state_dict(self.kept)

    @contextmanager
    def best_loaded(self) -> Iterator[None]:
        """Within this, the model has the state that was kept."""
        with self._undoing_changes():
            self.load_best()
            yield

    def state(self) -> dict[str, Tensor]:
        """Give the live tensors that a checkpoint holds, by their names there."""
        if not self.kept:
            return {}
        own = {"step": self.kept_step, "losses": self.best_losses}
        kept = {f"model.{name}": tensor for name, tensor in self.kept.items()}
        return {_PREFIX + name: tensor for name, tensor in (kept | own).items()}

    def resume(self, tensors: dict[str, Tensor]) -> None:
        """Go on from a checkpoint. If the held-out data has changed its size, start anew."""
        if len(tensors.get(f"{_PREFIX}losses", ())) == len(self.best_losses):
            self.kept = copy.deepcopy(self.model.state_dict())
            for name, tensor in self.state().items():
                tensor.copy_(tensors[name])
