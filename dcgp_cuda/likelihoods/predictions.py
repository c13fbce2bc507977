"""What a model says about each image."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

Z_95 = 1.959963984540054  # so many standard deviations each way hold 95% of a Gaussian
_TINY = 1e-37  # the entropy has no gradient at a probability of zero


def entropy(probs: Tensor) -> Tensor:
    """Compute the entropy in nats, over the last axis."""
    return torch.special.entr(probs.clamp_min(_TINY)).sum(-1)


def as_two_classes(probs: Tensor) -> Tensor:
    """Turn each label's probability into those of absent and present, on a new last axis."""
    return torch.stack([1 - probs, probs], -1)


class Probabilities(NamedTuple):
    """The three tensors that a `Prediction` unpacks into."""

    probs: Tensor
    entropy: Tensor
    mutual_information: Tensor


class Forecast(NamedTuple):
    """The mean and variance of y, noise included. Both are (N, targets)."""

    mean: Tensor
    variance: Tensor


class Flags:
    """A prediction's novelty. All three attributes are None if the model has no novelty score."""

    novelty: Tensor | None = None
    """(N,): the larger it is, the less familiar is the image."""

    unfamiliar: Tensor | None = None
    """(N,) bool: whether the novelty is past the model's limit."""

    trust: Tensor | None = None
    """(N,), from 0 to 1: the weight that the model's own prediction kept against the base rate."""


class Prediction(Probabilities, Flags):
    """The probabilities of classes. It unpacks into its first three attributes.

    Attributes:
        probs: (N, classes).
        entropy: (N,), in nats: all of the uncertainty about the class.
        mutual_information: (N,), in nats: the part of the entropy that comes from uncertainty
            about f, and that more data could remove.
        novelty: (N,): the larger it is, the less familiar is the image.
        unfamiliar: (N,) bool: whether the novelty is past the model's limit.
        trust: (N,), from 0 to 1: the weight that the model's own prediction kept.
    """

    @staticmethod
    def entropy_of(probs: Tensor) -> Tensor:
        """Compute the (N,) entropies of (N, classes) probabilities."""
        return entropy(probs)

    def cross_entropy(self, truth: Self) -> Tensor:
        """Compute the (N,) expected negative log probabilities of classes that follow `truth`."""
        return -(truth.probs * self.probs.clamp_min(_TINY).log()).sum(1)

    def with_probs(self, probs: Tensor) -> Self:
        """Replace the probabilities. The mutual information keeps its fraction of the entropy."""
        total = self.entropy_of(probs)
        return type(self)(
            probs, total, total * self.mutual_information / self.entropy.clamp_min(1e-300)
        )

    def average(self) -> Tensor:
        """Give the (classes,) mean probabilities, which `towards` can fall back on."""
        return self.probs.mean(0)

    def towards(self, base_rate: Tensor, trust: Tensor) -> Self:
        """Mix in the (classes,) base rate, with a weight of 1 − trust for each image.

        What that adds to the entropy counts as mutual information.
        """
        probs = trust[:, None] * self.probs + (1 - trust[:, None]) * base_rate
        total, noise = self.entropy_of(probs), trust * (self.entropy - self.mutual_information)
        return type(self)(probs, total, (total - noise).clamp_min(0))


class LabelPrediction(Prediction):
    """A `Prediction` of several labels. Each has its own probability, and the entropies add up."""

    @staticmethod
    def entropy_of(probs: Tensor) -> Tensor:
        """Compute the (N,) summed entropies of (N, labels) probabilities."""
        return entropy(as_two_classes(probs)).sum(-1)

    def cross_entropy(self, truth: Self) -> Tensor:
        """Compute the (N,) expected negative log probabilities of one label, given `truth`."""
        logs = as_two_classes(self.probs).clamp_min(_TINY).log()
        return -(as_two_classes(truth.probs) * logs).sum(2).mean(1)


class Estimate(Forecast, Flags):
    """A prediction of continuous targets. It unpacks into its first two attributes.

    Attributes:
        mean: (N, targets).
        variance: (N, targets), noise included.
        novelty: (N,): the larger it is, the less familiar is the image.
        unfamiliar: (N,) bool: whether the novelty is past the model's limit.
        trust: (N,), from 0 to 1: the weight that the model's own prediction kept.
    """

    @property
    def sd(self) -> Tensor:
        """The standard deviations, (N, targets)."""
        return self.variance.sqrt()

    @property
    def interval(self) -> tuple[Tensor, Tensor]:
        """The lower and the upper end of the central 95% interval, each (N, targets)."""
        return self.mean - Z_95 * self.sd, self.mean + Z_95 * self.sd

    def holds(self, y: Tensor) -> Tensor:
        """Tell for each of the (N, targets) values of y whether it lies in the 95% interval."""
        low, high = self.interval
        return (low <= y) & (y <= high)

    def cross_entropy(self, truth: Self) -> Tensor:
        """Compute the (N,) expected negative log densities of targets that follow `truth`."""
        misfit = (truth.variance + (truth.mean - self.mean).square()) / self.variance
        return 0.5 * (misfit + (2 * math.pi * self.variance).log()).sum(1)

    def average(self) -> Tensor:
        """Give the mean and variance over all images as (2, targets), for `towards`."""
        spread = self.variance.mean(0) + self.mean.var(0, correction=0)
        return torch.stack([self.mean.mean(0), spread])

    def towards(self, base_rate: Tensor, trust: Tensor) -> Self:
        """Widen the variance by 1 − trust times the squared error on a random training target.

        `base_rate` is the mean and the variance of those targets, (2, targets).
        """
        blind_error = base_rate[1] + (self.mean - base_rate[0]).square()
        return type(self)(self.mean, self.variance + (1 - trust[:, None]) * blind_error)
