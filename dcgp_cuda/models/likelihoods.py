"""p(y | f) for classification. `mean` and `var` are (..., R), and `y` holds class indices."""

import math

import numpy as np
import torch
from torch import Tensor, nn

_VARIANCE_FLOOR = 1e-10


def entropy(probs: Tensor) -> Tensor:
    """In nats, over the last axis."""
    return torch.special.entr(probs).sum(-1)


class Likelihood(nn.Module):
    def expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        """E[log p(y | f)] for f ~ N(mean, var), as (...)."""
        raise NotImplementedError

    def predict(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """The expectations of p(y | f), as (..., R), and of its entropy, as (...)."""
        raise NotImplementedError


class Softmax(Likelihood):
    """Expectations are averages over draws of f, in antithetic pairs."""

    def __init__(self, training_pairs: int = 4, prediction_pairs: int = 32) -> None:
        super().__init__()
        self.training_pairs, self.prediction_pairs = training_pairs, prediction_pairs

    @staticmethod
    def _draw(mean: Tensor, var: Tensor, noise: Tensor) -> Tensor:
        return torch.addcmul(mean, (var + _VARIANCE_FLOOR).sqrt(), torch.cat([noise, -noise]))

    def expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        noise = torch.randn(self.training_pairs, *mean.shape, device=mean.device).to(mean.dtype)
        log_probs = self._draw(mean, var, noise).log_softmax(-1).mean(0)
        return log_probs.gather(-1, y.expand(mean.shape[:-1])[..., None])[..., 0]

    def predict(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        # The same draws for every image, so that its result does not depend on its batch.
        shape = self.prediction_pairs, *mean.shape[:-2], 1, mean.shape[-1]
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(mean)
        probs = self._draw(mean, var, noise).softmax(-1)
        return probs.mean(0), entropy(probs).mean(0)


class RobustMax(Likelihood):
    """The paper's: the class with the largest f has probability 1 − ε, and the others share ε."""

    _SQUASH = 1e-6  # keeps each normal CDF off 0 and 1, as GPflow does
    nodes: Tensor
    weights: Tensor

    def __init__(self, epsilon: float = 1e-3, points: int = 20) -> None:
        super().__init__()
        self.epsilon = epsilon
        nodes, weights = np.polynomial.hermite.hermgauss(points)
        self.register_buffer("nodes", torch.tensor(nodes * 2**0.5), persistent=False)
        self.register_buffer("weights", torch.tensor(weights / math.pi**0.5), persistent=False)

    def _chance_largest(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        """P(f_y > f_r for all other r), by Gauss–Hermite quadrature over f_y."""
        mean, sd = mean[..., None], var.clamp_min(_VARIANCE_FLOOR).sqrt()[..., None]
        chosen = (y[..., None] == torch.arange(mean.shape[-2], device=y.device))[..., None]
        f = ((mean + sd * self.nodes) * chosen).sum(-2, keepdim=True)
        below = (1 - 2 * self._SQUASH) * torch.special.ndtr((f - mean) / sd) + self._SQUASH
        # The backward pass of `prod` would synchronise a GPU.
        return (below.log() * ~chosen).sum(-2).exp() @ self.weights.to(below.dtype)

    def expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        chance, other = self._chance_largest(mean, var, y), self.epsilon / (mean.shape[-1] - 1)
        return chance * math.log(1 - self.epsilon) + (1 - chance) * math.log(other)

    def predict(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """By quadrature, so the probabilities sum to one only roughly."""
        classes = torch.arange(mean.shape[-1], device=mean.device)
        chance = torch.stack([self._chance_largest(mean, var, y) for y in classes], -1)
        best, other = 1 - self.epsilon, self.epsilon / (len(classes) - 1)
        fixed_entropy = -best * math.log(best) - self.epsilon * math.log(other)
        return chance * best + (1 - chance) * other, mean.new_full(mean.shape[:-1], fixed_entropy)


LIKELIHOODS = {"softmax": Softmax, "robust-max": RobustMax}
