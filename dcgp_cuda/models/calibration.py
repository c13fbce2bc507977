"""Makes probabilities as sure as held-out data allows, and less sure for unfamiliar inputs.

Neither changes the order of an input's classes.
"""

import math

from torch import Tensor

from .metrics import losses
from .predictions import Probabilities, entropy

# The prior's deviations of log T, below and above zero. Without the first, a few images that are
# all right would drive T to zero.
_SHARPER_SD, _SOFTER_SD = 0.4, 2.0


def cooled(probs: Tensor, temperature: float) -> Tensor:
    """In proportion to p^(1/T)."""
    return (probs.log() / temperature).softmax(-1)


def best_temperature(probs: Tensor, y: Tensor) -> float:
    """The most probable T, given held-out predictions and their true classes."""
    from scipy.optimize import minimize_scalar  # slow to import

    def cost(log: float) -> float:
        prior = (log / (_SOFTER_SD if log > 0 else _SHARPER_SD)) ** 2 / 2
        return float(losses(cooled(probs, math.exp(log)), y).sum()) + prior

    return math.exp(minimize_scalar(cost, bounds=(-1.5, 4), method="bounded").x)


def adjusted(found: Probabilities, temperature: float, trust: Tensor) -> Probabilities:
    """At that temperature, with a share of 1 − trust spread evenly over the classes.

    The temperature keeps the mutual information's share of the entropy. What distrust adds to the
    entropy is all uncertainty about f. The probabilities may be (N, labels, 2).
    """
    probs = cooled(found.probs, temperature)
    share = found.mutual_information / found.entropy.clamp_min(1e-300)
    noise = trust * entropy(probs.flatten(1)) * (1 - share)
    kept = trust[:, None] if probs.ndim == 2 else trust[:, None, None]
    probs = kept * probs + (1 - kept) / probs.shape[-1]
    total = entropy(probs.flatten(1))
    return Probabilities(probs, total, (total - noise).clamp_min(0))
