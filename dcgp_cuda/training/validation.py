"""Scores a run as it goes, and keeps the model that has done best."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .batches import Data
from .settings import RunSettings
from .trainable import Learner

_TRAINED_PER_SCORED = 8  # between two validations, so that they take under a tenth of the time
_MIN_COST = 400  # of a validation, in images or rows
_MIN_COUNT = 10  # of validations in a run of known length
_PREFIX = "best."


class Verdict(NamedTuple):
    scores: dict[str, float]  # for the log
    losses: Tensor  # (N,) on the CPU: by which models are compared


class Validation:
    """The kept model is the latest that is within a standard error of the best.

    On a small part, the very best is mostly luck, and a later model has seen more.
    """

    def __init__(self, data: Data, judge: Callable[[Any, Any], Verdict], run: RunSettings) -> None:
        self.data, self.judge = data, judge
        self.interval = math.ceil(_TRAINED_PER_SCORED * max(len(data), _MIN_COST) / run.batch_size)
        if run.minutes is None:
            self.interval = min(self.interval, math.ceil(run.total_steps / _MIN_COUNT))
        self.kept: Learner | None = None
        self.kept_step = torch.zeros((), dtype=torch.long)
        self.best_losses = torch.zeros(len(data), dtype=torch.float64)

    def next_step(self, done: int) -> int:
        """When the next is due. They thin out in a long run, and depend on no clock."""
        step = 0
        while step <= done:
            step += max(self.interval, step // 10)
        return step

    def score(self, learner: Learner, step: int) -> dict[str, float]:
        """The judge gets a copy, which it may put into its best form."""
        candidate = copy.deepcopy(learner)
        scores, losses = self.judge(candidate, self.data)
        excess = losses - self.best_losses
        if self.kept is None or excess.mean() <= 0:
            self.best_losses.copy_(losses)
        if self.kept is None or excess.mean() <= excess.std(correction=0) / len(excess) ** 0.5:
            self.kept = candidate
            self.kept_step.fill_(step)
        return {f"validation_{name}": value for name, value in scores.items()}

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint holds of it. These are the live tensors."""
        if self.kept is None:
            return {}
        own = {"step": self.kept_step, "losses": self.best_losses}
        return {_PREFIX + name: t for name, t in (self.kept.state_dict() | own).items()}

    def resume(self, learner: Learner, tensors: dict[str, Tensor]) -> None:
        """A validation part that has changed its size starts the comparison anew."""
        if len(tensors.get(f"{_PREFIX}losses", ())) == len(self.data):
            self.kept = copy.deepcopy(learner)
            for name, tensor in self.state().items():
                tensor.copy_(tensors[name])
