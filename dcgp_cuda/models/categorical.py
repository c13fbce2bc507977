"""The likelihoods of classes, and their predictions. `y` holds class indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import ops, reference
from ..errors import InputError
from ..ops.arguments import cast_up
from . import calibration, metrics
from .predictions import Probabilities, entropy
from .task import Task

_VARIANCE_FLOOR = 1e-10
_CHUNK_VALUES = 1 << 19  # in the integrals that are taken at a time


class Categorical(Task):
    """`names[i]` is the user's label for output i."""

    numeric = False
    watched = "accuracy", "nll"

    def targets(self, values: np.ndarray) -> Tensor:
        """Labels are compared as text, so a folder named 7 is the class 7."""
        found, inverse = np.unique(values, return_inverse=True)
        indices = {str(label): index for index, label in enumerate(self.names)}
        if unknown := [label for label in found.tolist() if str(label) not in indices]:
            raise InputError(
                f"the data has the label {unknown[0]!r}, which the model was not trained on; "
                f"it knows {self.names}"
            )
        return torch.tensor([indices[str(label)] for label in found.tolist()])[inverse]

    def expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        """An index that is no class's is an error or, where a check would have to wait, NaN."""
        if y.shape != mean.shape[-2:-1]:
            raise ValueError(f"y must have shape ({mean.shape[-2]},); found {tuple(y.shape)}")
        (mean, var), classes = cast_up(mean, var), mean.shape[-1]
        readable = y.is_cpu and not torch.compiler.is_compiling()
        if readable and (wrong := set(y.tolist()).difference(range(classes))):
            raise ValueError(f"y must hold classes from 0 to {classes - 1}; found {min(wrong)}")
        if y.dtype != torch.long:
            y = y.long().where(y.long() == y, -1)
        if mean.ndim == 3:
            return self._expected_log_prob(mean, var, y)
        shape = math.prod(mean.shape[:-2]), *mean.shape[-2:]
        found = self._expected_log_prob(mean.reshape(shape), var.expand_as(mean).reshape(shape), y)
        return found.view(mean.shape[:-1])

    def _expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def predict(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """The expectations of p(y | f), as (..., R), and of its entropy, as (...)."""
        raise NotImplementedError

    def _nodes(self, classes: int) -> int:
        """How many values `predict` holds for each of its inputs."""
        return 1

    def predictive(self, mean: Tensor, var: Tensor) -> Probabilities:
        draws, count, classes = mean.shape
        rows = max(1, _CHUNK_VALUES // (draws * classes * self._nodes(classes)))
        probs, noise = mean.new_empty(count, classes), mean.new_empty(count)
        for start in range(0, count, rows):
            part = slice(start, start + rows)
            each, entropies = self.predict(mean[:, part], var[:, part])
            probs[part], noise[part] = each.sum(0) / each.sum((0, 2))[:, None], entropies.mean(0)
        total = entropy(probs)
        return Probabilities(probs, total, (total - noise).clamp_min(0))

    def doubt(self, mean: Tensor) -> Tensor:
        """How faintly it favours its best class."""
        return mean.mean(1) - mean.amax(1)

    def calibrate(self, found: Probabilities, y: Tensor) -> None:
        self.temperature = calibration.best_temperature(found.probs, y)

    def adjusted(self, found: Probabilities, trust: Tensor) -> Probabilities:
        return calibration.adjusted(found, self.temperature, trust)

    def losses(self, found: Probabilities, y: Tensor) -> Tensor:
        return metrics.losses(found.probs, y)

    def scores(self, found: Probabilities, y: Tensor) -> dict[str, Any]:
        return metrics.scores(found.probs, y) | metrics.by_class(found.probs, y, self.names)

    def told(self, y: Tensor) -> list[Any]:
        return [self.names[index] for index in y.tolist()]

    def guesses(self, found: Probabilities) -> list[Any]:
        return self.told(found.probs.argmax(1))


class Softmax(Categorical):
    """Expectations are averages over draws of f, in antithetic pairs.

    With `smoothing`, that share of each training label is spread evenly over the classes.
    """

    def __init__(
        self,
        training_pairs: int = 4,
        prediction_pairs: int = 32,
        smoothing: float = 0.0,
        names: Sequence[Any] = (),
    ) -> None:
        super().__init__(names)
        self.smoothing = smoothing
        self.training_pairs, self.prediction_pairs = training_pairs, prediction_pairs

    def _expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        noise = torch.randn(self.training_pairs, *mean.shape, device=mean.device).to(mean.dtype)
        return ops.softmax_log_prob(mean, var, y, noise, self.smoothing)

    def predict(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        # The same draws for every image, so that its result does not depend on its batch.
        draws, classes = math.prod(mean.shape[:-2]), mean.shape[-1]
        shape = self.prediction_pairs, draws, classes
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(1)).permute(1, 2, 0)
        means, variances = (moment.reshape(draws, -1, classes) for moment in (mean, var))
        probs, entropies = ops.softmax_moments(
            means, variances, torch.cat([noise, -noise], 2).to(mean)
        )
        return probs.view(mean.shape), entropies.view(mean.shape[:-1])


class RobustMax(Categorical):
    """The paper's: the class with the largest f has probability 1 − ε, and the others share ε."""

    _MANY, _CELLS = 128, 256  # past so many classes, all share one grid of so many cells
    quadrature: Tensor  # Gauss–Hermite's nodes and weights
    single_quadrature: Tensor  # the same in float32, so that a step need not convert it

    def __init__(self, epsilon: float = 1e-3, points: int = 20, names: Sequence[Any] = ()) -> None:
        super().__init__(names)
        self.epsilon = epsilon
        nodes, weights = np.polynomial.hermite.hermgauss(points)
        rule = torch.tensor(np.array([nodes * 2**0.5, weights / math.pi**0.5]))
        self.register_buffer("quadrature", rule, persistent=False)
        self.register_buffer("single_quadrature", rule.float(), persistent=False)

    def _quadrature(self, like: Tensor) -> Tensor:
        return (self.single_quadrature if like.dtype == torch.float32 else self.quadrature).to(like)

    def _expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        return ops.robust_max_log_prob(mean, var, y, self._quadrature(mean), self.epsilon)

    def _chances_on_a_grid(self, mean: Tensor, var: Tensor) -> Tensor:
        """Every class's chance, in a time that is linear in their number.

        The largest f has the CDF Π_r Φ_r. What that gains in a cell is shared among the classes in
        proportion to the rise of each log Φ_r.
        """
        sd = var.clamp_min(_VARIANCE_FLOOR).sqrt()
        low, high = ((mean + reach * sd).amax(-1)[..., None, None] for reach in (-6, 6))
        edges = low + (high - low) * torch.linspace(0, 1, self._CELLS + 1).to(mean)
        logs = torch.special.log_ndtr((edges - mean[..., None]) / sd[..., None])
        total = logs.sum(-2)
        gains = total.exp().diff() / total.diff().clamp_min(torch.finfo(total.dtype).tiny)
        return (logs.diff() @ gains[..., None])[..., 0]

    def _nodes(self, classes: int) -> int:
        return self._CELLS if classes > self._MANY else self.quadrature.shape[1]

    def predict(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """By quadrature, so the probabilities sum to one only roughly."""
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
