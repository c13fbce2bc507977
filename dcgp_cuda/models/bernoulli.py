"""The likelihood of several labels for one image. `y` is (N, labels), of zeros and ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..errors import InputError
from . import calibration, metrics
from .predictions import Probabilities, entropy
from .task import Task

_POINTS = 20  # of the Gauss–Hermite quadrature
_VARIANCE_FLOOR = 1e-10


def as_classes(probs: Tensor) -> Tensor:
    """(…, 2): each label as two classes, absent and present."""
    return torch.stack([1 - probs, probs], -1)


class Bernoulli(Task):
    """p(label r | f) = sigmoid(f_r + offset_r), each label by itself."""

    watched = "accuracy", "nll"
    offset: Tensor  # the log odds in the training data, so that f need not learn how rare each is
    nodes: Tensor
    weights: Tensor

    def __init__(self, names: Sequence[Any], smoothing: float = 0.0) -> None:
        super().__init__(names)
        self.smoothing = smoothing
        nodes, weights = np.polynomial.hermite_e.hermegauss(_POINTS)
        self.register_buffer("offset", torch.zeros(len(self.names)))
        self.register_buffer("nodes", torch.tensor(nodes), persistent=False)
        self.register_buffer("weights", torch.tensor(weights / weights.sum()), persistent=False)

    def targets(self, values: np.ndarray) -> Tensor:
        if (wrong := np.argwhere((values != 0) & (values != 1))).size:
            raise InputError(
                "the bernoulli likelihood needs a column of 0 and 1 for each label; found "
                f"{values[tuple(wrong[0])]:g} for {self.names[wrong[0, 1]]!r}"
            )
        return torch.tensor(values, dtype=torch.float32)

    def start(self, values: np.ndarray) -> None:
        self.offset.copy_(((self.targets(values).sum(0) + 1) / (len(values) + 2)).logit())

    def _logits(self, mean: Tensor, var: Tensor) -> Tensor:
        sd = (var + _VARIANCE_FLOOR).sqrt()
        return torch.addcmul((mean + self.offset)[..., None], sd[..., None], self.nodes.to(mean))

    def expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        if y.shape != mean.shape[-2:]:
            raise ValueError(f"y must have shape {tuple(mean.shape[-2:])}; found {tuple(y.shape)}")
        y = y.to(mean).lerp(self.offset.to(mean).sigmoid(), self.smoothing)
        softplus = functional.softplus(self._logits(mean, var)) @ self.weights.to(mean)
        return (y * (mean + self.offset) - softplus).sum(-1)

    def predictive(self, mean: Tensor, var: Tensor) -> Probabilities:
        """The entropies are sums over the labels."""
        each, weights = self._logits(mean, var).sigmoid(), self.weights.to(mean)
        probs, noise = (each @ weights).mean(0), (entropy(as_classes(each)) @ weights).mean(0)
        probs = probs.clamp(1e-15, 1 - 1e-15)
        total = entropy(as_classes(probs)).sum(1)
        return Probabilities(probs, total, (total - noise.sum(1)).clamp_min(0))

    def calibrate(self, found: Probabilities, y: Tensor) -> None:
        pairs = as_classes(found.probs.flatten())
        self.temperature = calibration.best_temperature(pairs, y.flatten().long())

    def adjusted(self, found: Probabilities, trust: Tensor) -> Probabilities:
        pairs = found._replace(probs=as_classes(found.probs))
        pairs = calibration.adjusted(pairs, self.temperature, trust)
        return pairs._replace(probs=pairs.probs[..., 1])

    def losses(self, found: Probabilities, y: Tensor) -> Tensor:
        return -found.probs.where(y == 1, 1 - found.probs).clamp_min(1e-16).log().sum(1)

    def scores(self, found: Probabilities, y: Tensor) -> dict[str, Any]:
        """`accuracy` counts the images whose labels are all right. `nll` is for one label."""
        called, present = found.probs > 0.5, y == 1
        _, confidence, right = metrics.reliability(
            as_classes(found.probs.flatten()), y.flatten().long()
        )
        return {
            "accuracy": float((called == present).all(1).double().mean()),
            "nll": float(self.losses(found, y).mean()) / y.shape[1],
            "ece": float((confidence - right).abs().sum()) / math.prod(y.shape),
            "count": len(y),
        } | metrics.by_label(found.probs, called, present, self.names)

    def told(self, y: Tensor) -> list[Any]:
        names = np.array(self.names, str)
        return ["|".join(names[row]) for row in y.bool().numpy()]

    def guesses(self, found: Probabilities) -> list[Any]:
        return self.told(found.probs > 0.5)
