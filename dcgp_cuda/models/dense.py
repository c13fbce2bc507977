"""The dense deep GP: h_l = f_l(h_{l−1}) + ε_l from h_0 = x, and y = f_L(h_{L−1}) + ε."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..likelihoods import Gaussian, Mixture
from ..modules import noise_on
from .convolutional import DeepModel
from .dense_layers import DenseLayer, Posterior
from .sparse import SparseGP

_JOINT_VALUES = 1 << 22  # in the covariances of the joint draws that are made at a time
_MANY_ROWS = 20_000  # after so many, draws counted, `quick_posterior` repays its cost


def _stratified(order: Tensor, offset: Tensor | float) -> Tensor:
    """Normal draws, one from each of K equally likely slices, shuffled by `order` of (K, …)."""
    return torch.special.ndtri(((order.argsort(0) + offset) / len(order)).clamp(1e-7, 1 - 1e-7))


def _matched(draws: int, width: int, generator: torch.Generator) -> Tensor:
    """(draws, 1, width) normal draws in opposite pairs, whose covariance is exactly I."""
    half = _stratified(torch.rand(draws // 2, width, generator=generator), 0.5).double()
    left, _, right = torch.linalg.svd(half, full_matrices=False)
    half = len(half) ** 0.5 * left @ right
    return torch.cat([half, -half])[:, None]


def _noisy(layer: DenseLayer, h: Tensor, generator: torch.Generator) -> Tensor:
    f = layer.draw(h, generator)
    return f + layer.noise.sqrt() * torch.randn(f.shape, generator=generator).to(f)


class DeepGP(DeepModel):
    """A deep GP for regression, on standardised rows in float64.

    The columns of y, and of every prediction, are the output layer's and then the side node's.

    Args:
        hidden: Any number of hidden layers, from the input on.
        output: The last layer.
        side: A second output layer, which takes its input from a hidden one.
        side_layer: That hidden layer, counted from 1.
    """

    training_samples = 8
    max_grad_norm = 10.0  # with little noise, a row that all samples miss has an enormous gradient
    output: DenseLayer
    likelihood: Gaussian

    def __init__(
        self,
        hidden: Sequence[DenseLayer],
        output: DenseLayer,
        side: DenseLayer | None = None,
        side_layer: int = 1,
    ) -> None:
        super().__init__(hidden, output, Gaussian(output, *([side] if side else [])))
        self.side, self.side_layer = side, side_layer

    @property
    def observed(self) -> list[tuple[DenseLayer, int]]:
        """Each layer whose output is seen, and the depth of its input."""
        side = [(self.side, self.side_layer)] if self.side else []
        return [(self.output, len(self.hidden)), *side]

    def named_layers(self) -> dict[str, SparseGP]:
        """Give every layer that has a posterior, the side node included."""
        return super().named_layers() | ({"the side node": self.side} if self.side else {})

    def _outputs(
        self, values: list[Tensor], known: Mapping[DenseLayer, Posterior] = {}
    ) -> tuple[Tensor, Tensor]:
        """The mean and the variance of f, both (K, N, T)."""
        parts = [layer(values[depth], known.get(layer)) for layer, depth in self.observed]
        mean, var = (torch.cat(each, -1) for each in zip(*parts, strict=True))
        return mean, var

    def expected_log_prob(
        self, x: Tensor, y: Tensor, samples: int, whiteners: Sequence[Tensor] | None = None
    ) -> Tensor:
        """Estimate the mean over the rows of E log[(1/K) Σ_k exp E log p(y_n | f_L(h_nk))].

        A row's K = `samples` paths h_nk differ in their noise, and share one sample of each hidden
        function. That keeps it a lower bound. K = 1 is the plain doubly stochastic one.
        """
        layers = self.named_layers().values()
        whitener_of = dict(zip(layers, whiteners or self.whiteners(), strict=True))
        values, random = [x[None]], noise_on(x.device)
        for layer in self.layers[:-1]:
            f = layer.draw(values[-1].transpose(0, 1), None, whitener_of[layer]).transpose(0, 1)
            order = torch.rand(samples, 1, f.shape[2], **random)
            noise = _stratified(order, torch.rand(f.shape[1:], dtype=f.dtype, **random))
            values.append(torch.addcmul(f, layer.noise.sqrt(), noise))
        known = {layer: layer.posterior(whitener_of[layer]) for layer, _ in self.observed}
        logs = self.likelihood.expected_log_prob(*self._outputs(values, known), y)
        return logs.logsumexp(0).mean() - math.log(len(logs))

    def mixtures(
        self, batches: Iterable[Tensor], draws: int, matched: bool = False
    ) -> Iterator[Mixture]:
        """Yield the distribution of y for each batch of (N, D) rows, from so many samples.

        All rows share the same noise, so that none depends on its batch. If it is `matched`, it has
        a normal's first three moments exactly, and few samples then give the mean and variance of y
        well. That needs twice as many samples as a hidden layer is wide.
        """
        generator = torch.Generator().manual_seed(0)
        noises = [
            _matched(draws, len(layer.q_mu), generator)
            if matched
            else _stratified(torch.rand(draws, 1, len(layer.q_mu), generator=generator), 0.5)
            for layer in self.layers[:-1]
        ]
        known: dict[DenseLayer, Posterior] = {}
        rows = 0
        for x in batches:
            rows += len(x) * (draws if self.hidden else 1)
            if not known and rows >= _MANY_ROWS:
                known = {layer: layer.quick_posterior() for layer, _ in self.observed}
            values = [x[None]]
            for layer, noise in zip(self.layers, noises, strict=False):
                mean, var = layer(values[-1])
                values.append(torch.addcmul(mean, (var + layer.noise).sqrt(), noise.to(mean)))
            yield self.likelihood.predictive(*self._outputs(values, known))

    def _paths(self, x: Tensor, count: int, generator: torch.Generator) -> list[Tensor]:
        """The input of each layer, (count, N, ·), in joint draws of the hidden ones."""
        values = [x.expand(count, -1, -1)]
        for layer in self.layers[:-1]:
            values.append(_noisy(layer, values[-1], generator))
        return values

    def sample(self, x: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Sample y jointly over the (N, D) rows x, so many times, as (count, N, T)."""
        draws, at_once = [], max(1, _JOINT_VALUES // (len(x) + len(self.output.z)) ** 2)
        for done in range(0, count, at_once):
            values = self._paths(x, min(at_once, count - done), generator)
            parts = [_noisy(layer, values[depth], generator) for layer, depth in self.observed]
            draws.append(torch.cat(parts, -1))
        return torch.cat(draws)

    def covariance(self, x: Tensor, draws: int) -> Tensor:
        """Estimate Cov y = E Cov(y | h) + Cov E(y | h) as (T, N, N), from joint samples of h."""
        generator, means, total = torch.Generator().manual_seed(0), [], x.new_zeros(())
        for _ in range(draws if self.hidden else 1):
            values = self._paths(x, 1, generator)
            parts = [layer.joint(values[depth][0]) for layer, depth in self.observed]
            mean, covariance = (torch.cat(each) for each in zip(*parts, strict=True))
            means.append(mean)
            total = total + covariance
        spread = torch.stack(means, -1)
        spread = spread - spread.mean(-1, keepdim=True)
        return (total + spread @ spread.mT) / len(means)
