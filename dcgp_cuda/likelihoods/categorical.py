"""The likelihoods of classes."""

import math

import numpy as np
import torch
from torch import Tensor

from .. import reference
from ..errors import InputError
from ..modules import noise_on
from ..ops.arguments import cast_up
from .base import Likelihood, require_shape
from .predictions import Prediction, entropy

_VARIANCE_FLOOR = 1e-10
_CHUNK_VALUES = 1 << 19  # in the integrals that are taken at a time


def require_classes(y: Tensor, classes: int) -> None:
    """Refuse observations that are not all indices of so many classes."""
    if wrong := set(y.flatten().tolist()).difference(range(classes)):
        raise InputError(f"y must hold classes from 0 to {classes - 1}; found {min(wrong)}")


class Categorical(Likelihood):
    """The base class of likelihoods with an output for each class. y holds (N,) class indices."""

    def expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        """Compute E[log p(y | f)], from moments of shape (..., N, classes) to (..., N).

        An index that is no class's gives NaN. Where y is on the CPU and nothing is being traced, it
        is a `ValueError`; on a GPU, that check would make the host wait.
        """
        require_shape(y, mean.shape[-2:-1])
        (mean, var), classes = cast_up(mean, var), mean.shape[-1]
        if y.is_cpu and not torch.compiler.is_compiling():
            require_classes(y, classes)
        if y.dtype != torch.long:
            y = y.long().where(y.long() == y, -1)
        if mean.ndim == 3:
            return self._expected_log_prob(mean, var, y)
        shape = math.prod(mean.shape[:-2]), *mean.shape[-2:]
        logs = self._expected_log_prob(mean.reshape(shape), var.expand_as(mean).reshape(shape), y)
        return logs.view(mean.shape[:-1])

    def _expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def expected_probs(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """Average p(y | f) and its entropy over f ~ N(mean, var), both of shape (..., classes).

        Returns:
            The probabilities as (..., classes), and the entropies as (...).
        """
        raise NotImplementedError

    def _nodes(self, classes: int) -> int:
        """How many values `expected_probs` holds for each of its inputs."""
        return 1

    def predictive(self, mean: Tensor, var: Tensor) -> Prediction:
        """Give the classes' probabilities, their entropy and the mutual information."""
        samples, count, classes = mean.shape
        rows = max(1, _CHUNK_VALUES // (samples * classes * self._nodes(classes)))
        probs, noise = mean.new_empty(count, classes), mean.new_empty(count)
        for start in range(0, count, rows):
            chunk = slice(start, start + rows)
            by_sample, entropies = self.expected_probs(mean[:, chunk], var[:, chunk])
            probs[chunk] = by_sample.sum(0) / by_sample.sum((0, 2))[:, None]
            noise[chunk] = entropies.mean(0)
        total = entropy(probs)
        return Prediction(probs, total, (total - noise).clamp_min(0))


class Softmax(Categorical):
    """p(class r | f) = exp(f_r) / Σ exp(f).

    Its expectations are averages over samples of f, in pairs that mirror each other about the mean.

    Args:
        training_pairs: The pairs of fresh samples in `expected_log_prob`.
        prediction_pairs: The pairs of fixed samples in `predictive`.
        smoothing: The fraction of each training label that is spread evenly over the classes.
    """

    def __init__(
        self, training_pairs: int = 4, prediction_pairs: int = 32, smoothing: float = 0.0
    ) -> None:
        super().__init__()
        self.smoothing = smoothing
        self.training_pairs, self.prediction_pairs = training_pairs, prediction_pairs

    def _expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        noise = torch.randn(self.training_pairs, *mean.shape, **noise_on(mean.device))
        return self.operators.softmax_log_prob(mean, var, y, noise.to(mean.dtype), self.smoothing)

    def expected_probs(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """Average over the same noise for every image, so that none depends on its batch."""
        samples, classes = math.prod(mean.shape[:-2]), mean.shape[-1]
        shape = self.prediction_pairs, samples, classes
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(1)).permute(1, 2, 0)
        means, variances = (moment.reshape(samples, -1, classes) for moment in (mean, var))
        probs, entropies = self.operators.softmax_moments(
            means, variances, torch.cat([noise, -noise], 2).to(mean)
        )
        return probs.view(mean.shape), entropies.view(mean.shape[:-1])


class RobustMax(Categorical):
    """The paper's likelihood: the class with the largest f has probability 1 − ε.

    Args:
        epsilon: The probability ε that the other classes share.
        points: The nodes of the Gauss–Hermite quadrature.
    """

    _MANY, _CELLS = 128, 256  # past so many classes, all share one grid of so many cells
    quadrature: Tensor  # (2, points): the nodes and weights
    single_quadrature: Tensor  # the same in float32, so that a step need not convert it

    def __init__(self, epsilon: float = 1e-3, points: int = 20) -> None:
        super().__init__()
        self.epsilon = epsilon
        nodes, weights = np.polynomial.hermite.hermgauss(points)
        rule = torch.tensor(np.array([nodes * 2**0.5, weights / math.pi**0.5]))
        self.register_buffer("quadrature", rule, persistent=False)
        self.register_buffer("single_quadrature", rule.float(), persistent=False)

    def _quadrature(self, like: Tensor) -> Tensor:
        return (self.single_quadrature if like.dtype == torch.float32 else self.quadrature).to(like)

    def _expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        rule = self._quadrature(mean)
        return self.operators.robust_max_log_prob(mean, var, y, rule, self.epsilon)

    def _chances_on_a_grid(self, mean: Tensor, var: Tensor) -> Tensor:
        """Every class's chance of being the largest, in a time that is linear in their number.

        The largest f has the CDF Π_r Φ_r. What that gains in a cell is shared among the classes in
        proportion to the rise of each log Φ_r.
        """
        sd = var.clamp_min(_VARIANCE_FLOOR).sqrt()
        low, high = ((mean + sds * sd).amax(-1)[..., None, None] for sds in (-6, 6))
        edges = low + (high - low) * torch.linspace(0, 1, self._CELLS + 1).to(mean)
        logs = torch.special.log_ndtr((edges - mean[..., None]) / sd[..., None])
        total = logs.sum(-2)
        gains = total.exp().diff() / total.diff().clamp_min(torch.finfo(total.dtype).tiny)
        return (logs.diff() @ gains[..., None])[..., 0]

    def _nodes(self, classes: int) -> int:
        return self._CELLS if classes > self._MANY else self.quadrature.shape[1]

    def expected_probs(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """Average by quadrature, so the probabilities sum to one only roughly."""
        classes = torch.arange(mean.shape[-1], device=mean.device)
        if len(classes) > self._MANY:
            chance = self._chances_on_a_grid(mean, var)
        else:
            rule = self._quadrature(mean)
            chance = torch.stack(
                [reference.chance_largest(mean, var, y, rule) for y in classes], -1
            )
        best, other = 1 - self.epsilon, self.epsilon / (len(classes) - 1)
        fixed_entropy = -best * math.log(best) - self.epsilon * math.log(other)
        return chance * best + (1 - chance) * other, mean.new_full(mean.shape[:-1], fixed_entropy)
