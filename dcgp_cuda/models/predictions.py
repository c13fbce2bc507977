"""What a model of images says about each of them."""

from typing import NamedTuple

import torch
from torch import Tensor

_Z_95 = 1.959963984540054
_TINY = 1e-37  # the entropy has no gradient at a probability of zero


def entropy(probs: Tensor) -> Tensor:
    """In nats, over the last axis."""
    return torch.special.entr(probs.clamp_min(_TINY)).sum(-1)


class Probabilities(NamedTuple):
    probs: Tensor  # (N, classes or labels)
    entropy: Tensor  # (N,), in nats: all of the uncertainty
    mutual_information: Tensor  # (N,): the part of it that comes from uncertainty about f


class Forecast(NamedTuple):
    """Of y, noise included. Both are (N, targets)."""

    mean: Tensor
    variance: Tensor


class Flags:
    """They need a model with a novelty score, and are not among what a prediction unpacks into."""

    novelty: Tensor | None = None  # (N,): larger is less familiar
    unfamiliar: Tensor | None = None  # (N,) bool: whether that is past the model's limit


class Prediction(Probabilities, Flags):
    """Of classes, or of several labels."""


class Estimate(Forecast, Flags):
    """Of continuous targets: a Gaussian for each, in the user's units."""

    @property
    def sd(self) -> Tensor:
        return self.variance.sqrt()

    @property
    def interval(self) -> tuple[Tensor, Tensor]:
        """The ends of the central 95%."""
        return self.mean - _Z_95 * self.sd, self.mean + _Z_95 * self.sd

    def holds(self, y: Tensor) -> Tensor:
        """(N, targets) bool: whether y lies in that interval."""
        return (y - self.mean).abs() <= _Z_95 * self.sd
