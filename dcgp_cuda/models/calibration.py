"""Makes probabilities as sure as held-out data allows, and less sure for unfamiliar inputs.

Neither changes the order of an input's classes.
"""

import torch
from torch import Tensor

from .categorical import Probabilities, entropy
from .metrics import losses

_PRIOR_SD = 0.4  # of log T; without it, a few images that are all right would drive T to zero


def cooled(probs: Tensor, temperature: float) -> Tensor:
    """In proportion to p^(1/T)."""
    return (probs.log() / temperature).softmax(-1)


def best_temperature(probs: Tensor, y: Tensor) -> float:
    """The most probable T, given held-out predictions and their true classes."""

    def cost(log: Tensor) -> float:
        return float(losses(cooled(probs, float(log.exp())), y).sum() + (log / _PRIOR_SD) ** 2 / 2)

    return float(min(torch.linspace(-1, 3, 81, dtype=torch.float64), key=cost).exp())


def adjusted(found: Probabilities, temperature: float, trust: Tensor) -> Probabilities:
    """At that temperature, with a share of 1 − trust spread evenly over the classes.

    The temperature keeps the mutual information's share of the entropy. What distrust adds to the
    entropy is all uncertainty about f.
    """
    probs = cooled(found.probs, temperature)
    share = found.mutual_information / found.entropy.clamp_min(1e-300)
    noise = trust * entropy(probs) * (1 - share)
    probs = trust[:, None] * probs + (1 - trust[:, None]) / probs.shape[1]
    total = entropy(probs)
    return Probabilities(probs, total, (total - noise).clamp_min(0))
