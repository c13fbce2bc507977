"""Takes the marks of training out of predictions, and makes them as sure as they should be."""

import math

import torch
from torch import Tensor, nn

from ..likelihoods import Estimate
from ..models import lbfgs

# The prior's deviations of log T, below and above zero. Without the first, a few images that are
# all right would drive T to zero.
_SHARPER_SD, _SOFTER_SD = 0.4, 2.0
_BIAS_SD = 0.25  # of what the log odds of a class that was not repeated may gain
_SOFTNESS = 0.1  # a probability at the floor keeps this fraction of it
_ROUNDS = 60  # of the variances' calibration


def _adjust(probs: Tensor, floor: Tensor, temperature: Tensor, bias: Tensor) -> Tensor:
    """Give the calibrated log probabilities, over the last axis."""
    probs = probs.clamp_min(1e-300)
    # A smooth max(p − floor, 0) that rises with p, and so keeps the order of the images. It is the
    # positive root u of u² − (p − floor)·u = softness²·floor·p, in the form that does not cancel.
    excess, product = probs - floor, _SOFTNESS**2 * floor * probs
    larger = (excess.abs() + (excess.square() + 4 * product).clamp_min(1e-300).sqrt()) / 2
    above = larger.where(excess >= 0, product / larger).clamp_min(1e-300)
    return (above.log() / temperature + bias).log_softmax(-1)


class ProbabilityCalibration(nn.Module):
    """Maps probabilities p to ones in proportion to max(p − floor, 0)^(1/temperature) · exp(bias).

    The floor undoes label smoothing, and the bias undoes the repetition of rare classes. `fit` sets
    the bias so that a high temperature leads to the base rate, and not to equal probabilities.

    Args:
        shape: (classes,), or (labels, 2) for labels that are each absent or present.
    """

    floor: Tensor
    temperature: Tensor
    bias: Tensor
    base_rate: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("floor", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("temperature", torch.ones((), dtype=torch.float64))
        self.register_buffer("bias", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("base_rate", torch.ones_like(self.bias) / shape[-1])

    def forward(self, probs: Tensor) -> Tensor:
        """Calibrate probabilities of shape (N, *shape)."""
        return _adjust(
            probs, *(t.to(probs) for t in (self.floor, self.temperature, self.bias))
        ).exp()

    def fit(self, probs: Tensor, counts: Tensor) -> None:
        """Set the temperature and the bias to their most probable values. Call it only once.

        Args:
            probs: Held-out predictions without calibration, (N, *shape), on the CPU.
            counts: Of the same shape: one for what was observed, and otherwise zero.
        """
        floor, balancing, log_rate = self.floor.cpu(), self.bias.cpu(), self.base_rate.cpu().log()
        # A model learns a repeated class partly by heart, so how much it was swayed is unsure.
        gain_sd = _BIAS_SD + (balancing - balancing.amax(-1, keepdim=True)).abs() / 4
        fitted = nn.ParameterDict(
            {"log_temperature": floor.new_zeros(()), "gain": torch.zeros_like(floor)}
        )

        def temperature_and_bias() -> tuple[Tensor, Tensor]:
            temperature = fitted["log_temperature"].exp()
            log_trained_rate = log_rate - balancing
            return temperature, log_rate - log_trained_rate / temperature + gain_sd * fitted["gain"]

        def log_posterior() -> Tensor:
            log = fitted["log_temperature"]
            prior = (log / (_SOFTER_SD if log > 0 else _SHARPER_SD)) ** 2
            prior = prior + fitted["gain"].square().sum()
            return (counts * _adjust(probs, floor, *temperature_and_bias())).sum() - prior / 2

        lbfgs.maximise(fitted, log_posterior, 30, {"temperature": (math.exp(-1.5), math.exp(4))})
        temperature, bias = temperature_and_bias()
        self.temperature.copy_(temperature.detach())
        self.bias.copy_(bias.detach())


class VarianceCalibration(nn.Module):
    """Maps each standardised target's predictive variance v to factor · v + addend.

    Args:
        targets: How many there are.
    """

    factor: Tensor
    addend: Tensor

    def __init__(self, targets: int) -> None:
        super().__init__()
        self.register_buffer("factor", torch.ones(targets, dtype=torch.float64))
        self.register_buffer("addend", torch.zeros(targets, dtype=torch.float64))

    def forward(self, estimate: Estimate) -> Estimate:
        """Calibrate an estimate's variances."""
        mean, variance = estimate
        return Estimate(mean, self.factor.to(mean) * variance + self.addend.to(mean))

    def fit(self, estimate: Estimate, y: Tensor) -> None:
        """Find the most likely factors and addends, by the MM steps of variance components.

        Where the model has learnt its training images by heart, the addend takes over.

        Args:
            estimate: Held-out predictions without calibration, on the CPU.
            y: Their standardised targets, (N, targets), with NaN for those that are not known.
        """
        for target, known in enumerate(y.isfinite().T):
            if not known.any():
                continue
            errors = (y - estimate.mean)[known, target].square()
            variance = estimate.variance[known, target]
            parts = torch.stack([variance, variance.mean().expand_as(variance)], 1)
            weights = torch.full_like(parts[0], 0.5)
            for _ in range(_ROUNDS):
                fractions = parts / (total := (parts * weights).sum(1, keepdim=True))
                gain = (fractions * errors[:, None] / total).sum(0) / fractions.sum(0)
                weights = (weights * gain.sqrt()).clamp_min(1e-6)
            # From few images, a variance is itself unsure: this is about as wide as Student's t.
            weights *= 1 + 3 / len(errors)
            self.factor[target], self.addend[target] = weights[0], weights[1] * variance.mean()
