"""A likelihood together with all else that a model of images needs to know of its targets."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .deep import Likelihood
from .predictions import Prediction


class Task(Likelihood):
    """`found` is a tuple of tensors with a row for each image, as `predictive` gives it.

    Each buffer in the `state_dict` has a row for each name.
    """

    latents = 1  # outputs of the last layer for each name
    numeric = True  # whether its labels are a column of numbers for each name, or one class
    watched: tuple[str, ...]  # the scores that a validation logs
    exported: tuple[str, ...] = ("probs",)  # the fields of `found` that say all about y

    def __init__(self, names: Sequence[Any] = ()) -> None:
        super().__init__()
        self.names = list(names)  # the user's own, of the classes, labels or targets
        self.temperature: Any = 1.0  # what `calibrate` has found, as JSON can hold it

    def start(self, values: np.ndarray) -> None:
        """Take what it needs from the training labels."""

    def doubt(self, mean: Tensor) -> Tensor:
        """(N,): a sign of novelty in the (N, R) means of f, where they have one."""
        return mean.new_zeros(len(mean))

    def calibrate(self, found: Any, y: Tensor) -> None:
        """Set the temperature from held-out predictions that were made without one."""
        raise NotImplementedError

    def adjusted(self, found: Any, trust: Tensor) -> Any:
        """At its temperature, and the less sure the further the (N,) `trust` lies below one."""
        raise NotImplementedError

    def unpacked(self, rows: Tensor) -> Any:
        """`found` again, from its tensors side by side."""
        return Prediction(rows[:, :-2].contiguous(), rows[:, -2].clone(), rows[:, -1].clone())

    def losses(self, found: Any, y: Tensor) -> Tensor:
        """(N,): −log p(y)"""
        raise NotImplementedError

    def verdict(self, found: Any, y: Tensor) -> tuple[dict[str, float], Tensor]:
        """The watched scores and the losses, as they would be if it were calibrated on these."""
        twin = copy.deepcopy(self)
        twin.calibrate(found, y)
        found = twin.adjusted(found, found[0].new_ones(len(y)))
        scores = self.scores(found, y)
        return {name: scores[name] for name in self.watched}, self.losses(found, y)

    def told(self, y: Tensor) -> list[Any]:
        """Each y in the user's terms."""
        raise NotImplementedError

    def guesses(self, found: Any) -> list[Any]:
        """What it says of each image, in the user's terms."""
        raise NotImplementedError

    def columns(self, found: Any) -> list[tuple[str, Any]]:
        """Of a table of predictions."""
        return [
            ("label", self.guesses(found)),
            *zip((f"p_{n}" for n in self.names), found.probs.T.float().numpy(), strict=True),
            ("entropy", found.entropy.float().numpy()),
            ("mutual_information", found.mutual_information.float().numpy()),
        ]
