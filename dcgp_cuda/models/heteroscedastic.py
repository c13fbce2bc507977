"""The likelihood of continuous targets whose noise depends on the image. `y` is standardised."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .predictions import Estimate, Forecast
from .task import Task

# What a unit of the last layer's outputs is worth. It is made for logits, which reach about ±10.
_MEAN_UNIT, _NOISE_UNIT = 0.2, 0.4
_MAX_LOG = 12.0  # of the noise's variance or precision, in a standardised target
_ROUNDS = 60  # of the calibration


class Heteroscedastic(Task):
    """y ~ N(f, exp g) for each target, where f and g are neighbouring outputs of the last layer.

    Its temperature has, for each target, a factor for the predictive variance and an addend.
    """

    latents = 2
    watched = ("log_density",)
    exported = "mean", "variance"
    centre: Tensor  # of the training targets
    scale: Tensor

    def __init__(self, names: Sequence[Any]) -> None:
        super().__init__(names)
        self.temperature = [[1.0, 0.0]] * len(self.names)
        self.register_buffer("centre", torch.zeros(len(self.names), dtype=torch.float64))
        self.register_buffer("scale", torch.ones_like(self.centre))

    def start(self, values: np.ndarray) -> None:
        if (constant := np.flatnonzero(np.ptp(values, 0) == 0)).size:
            name, value = self.names[constant[0]], values[0, constant[0]]
            raise InputError(f"the target {name!r} is {value:g} for every image. Leave it out.")
        self.centre.copy_(torch.tensor(values.mean(0)))
        self.scale.copy_(torch.tensor(values.std(0)))

    def targets(self, values: np.ndarray) -> Tensor:
        return ((torch.tensor(values) - self.centre.cpu()) / self.scale.cpu()).float()

    @staticmethod
    def _split(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The mean and variance of f, then the mean of g and half of its variance."""
        (f, g), (f_var, g_var) = (each.unflatten(-1, (-1, 2)).unbind(-1) for each in (mean, var))
        return _MEAN_UNIT * f, _MEAN_UNIT**2 * f_var, _NOISE_UNIT * g, _NOISE_UNIT**2 / 2 * g_var

    def expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        f, f_var, g, spread = self._split(mean, var)
        if y.shape != f.shape[-2:]:
            raise ValueError(f"y must have shape {tuple(f.shape[-2:])}; found {tuple(y.shape)}")
        g = g.clamp_min(-_MAX_LOG)  # targets without noise would drive it down for ever
        misfit = ((y - f).square() + f_var) * (spread - g).exp()
        return -0.5 * (misfit + g + math.log(2 * math.pi)).sum(-1)

    def predictive(self, mean: Tensor, var: Tensor) -> Forecast:
        """The moments of the mixture, in the user's units."""
        f, f_var, g, spread = self._split(mean, var)
        middle, noise = f.mean(0), (g + spread).clamp(-_MAX_LOG, _MAX_LOG).exp()
        variance = (f_var + noise + (f - middle).square()).mean(0)
        return Forecast(self.centre + self.scale * middle, self.scale.square() * variance)

    def observed(self, y: Tensor) -> Tensor:
        """y in the user's units again."""
        return self.centre.cpu() + self.scale.cpu() * y

    def calibrate(self, found: Forecast, y: Tensor) -> None:
        """The most likely a and b in a·variance + b, by the MM steps of variance components.

        Where the model has learnt its training images by heart, b takes over.
        """
        errors = (self.observed(y) - found.mean).square()
        parts = torch.stack([found.variance, found.variance.mean(0).expand_as(errors)], -1)
        weights = torch.full_like(parts[0], 0.5)  # (targets, 2)
        for _ in range(_ROUNDS):
            shares = parts / (total := (parts * weights).sum(-1, keepdim=True))
            gain = (shares * errors[..., None] / total).sum(0) / shares.sum(0)
            weights = (weights * gain.sqrt()).clamp_min(1e-6)
        weights[:, 1] *= parts[0, :, 1]
        # From few images, a variance is itself unsure: this is about as wide as Student's t.
        self.temperature = (weights * (1 + 3 / len(y))).tolist()

    def adjusted(self, found: Forecast, trust: Tensor) -> Forecast:
        """Without trust, it adds the squared error that a random training target would show."""
        factor, addend = found.mean.new_tensor(self.temperature).T
        centre, scale = self.centre.to(found.mean), self.scale.to(found.mean)
        blind = (1 - trust[:, None]) * (scale.square() + (found.mean - centre).square())
        return Forecast(found.mean, factor * found.variance + addend + blind)

    def unpacked(self, rows: Tensor) -> Estimate:
        return Estimate(*(half.contiguous() for half in rows.tensor_split(2, 1)))

    def losses(self, found: Forecast, y: Tensor) -> Tensor:
        misfit = (self.observed(y) - found.mean).square() / found.variance
        return 0.5 * (misfit + (2 * math.pi * found.variance).log()).sum(1)

    def scores(self, found: Forecast, y: Tensor) -> dict[str, Any]:
        """`rmse` is a list for several targets. `coverage` is of all their 95% intervals."""
        observed = self.observed(y)
        return {
            "rmse": (observed - found.mean).square().mean(0).sqrt().squeeze().tolist(),
            "log_density": -float(self.losses(found, y).mean()),
            "coverage": float(Estimate(*found).holds(observed).double().mean()),
            "count": len(y),
        }

    def told(self, y: Tensor) -> list[Any]:
        """The first target alone, as in `guesses`."""
        return [f"{value:.4g}" for value in self.observed(y)[:, 0].tolist()]

    def guesses(self, found: Estimate) -> list[Any]:
        pairs = zip(found.mean[:, 0].tolist(), found.sd[:, 0].tolist(), strict=True)
        return [f"{mean:.4g} ± {sd:.2g}" for mean, sd in pairs]

    def columns(self, found: Estimate) -> list[tuple[str, Any]]:
        return forecast_columns(self.names, found.mean, found.sd, *found.interval)


def forecast_columns(names: Sequence[str], *parts: Tensor) -> list[tuple[str, Any]]:
    """From the mean, the sd and the ends of the 95% interval, each as (N, targets)."""
    prefixes = [f"{name}_" for name in names] if len(names) > 1 else [""]
    return [
        (prefix + name, values[:, target].numpy())
        for target, prefix in enumerate(prefixes)
        for name, values in zip(("mean", "sd", "lower_95", "upper_95"), parts, strict=True)
    ]
