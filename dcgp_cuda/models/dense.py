"""The dense deep GP: h_l = f_l(h_{l−1}) + ε_l from h_0 = x, and y = f_L(h_{L−1}) + ε."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from .dense_layers import DenseLayer

_JOINT_VALUES = 1 << 22  # in the covariances of the joint draws that are made at a time


def _stratified(order: Tensor, offset: Tensor | float) -> Tensor:
    """Normal draws, one from each of K equally likely slices, shuffled by `order` of (K, …)."""
    return torch.special.ndtri(((order.argsort(0) + offset) / len(order)).clamp(1e-7, 1 - 1e-7))


class DeepGP(nn.Module):
    """On standardised rows. `side` is a second output layer on hidden layer `side_layer`, from 1.

    The columns of y, and of every prediction, are the output layer's and then the side's.
    """

    def __init__(
        self,
        hidden: Sequence[DenseLayer],
        output: DenseLayer,
        side: DenseLayer | None = None,
        side_layer: int = 1,
    ) -> None:
        super().__init__()
        self.hidden, self.output = nn.ModuleList(hidden), output
        self.side, self.side_layer = side, side_layer

    @property
    def chain(self) -> list[DenseLayer]:
        return [*self.hidden, self.output]

    @property
    def observed(self) -> list[tuple[DenseLayer, int]]:
        """Each layer whose output is seen, and the depth of its input."""
        side = [(self.side, self.side_layer)] if self.side else []
        return [(self.output, len(self.hidden)), *side]

    def kl(self) -> Tensor:
        layers = [*self.chain[:-1], *(layer for layer, _ in self.observed)]
        return torch.stack([layer.kl() for layer in layers]).sum()

    def _outputs(self, values: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The mean and the variance of f, both (K, N, T), and the noise (T,)."""
        parts = [(*layer(values[depth]), layer.noise) for layer, depth in self.observed]
        mean, var, noise = (torch.cat(each, -1) for each in zip(*parts, strict=True))
        return mean, var, noise

    def elbo(
        self, x: Tensor, y: Tensor, num_data: int, samples: int = 8, kl_weight: float = 1.0
    ) -> Tensor:
        """(num_data / N) Σ_n E log[(1/K) Σ_k exp E log p(y_n | f_L(h_nk))] − Σ_layers KL

        A row's K paths h_nk differ in their noise, and share one draw of each hidden function.
        That keeps it a lower bound. K = 1 is the plain doubly stochastic one.
        """
        values = [x[None]]
        for layer in self.chain[:-1]:
            f = layer.draw(values[-1].transpose(0, 1)).transpose(0, 1)
            order = torch.rand(samples, 1, f.shape[2], device=x.device)
            noise = _stratified(order, torch.rand_like(f[0]))
            values.append(torch.addcmul(f, layer.noise.sqrt(), noise))
        mean, var, noise = self._outputs(values)
        if y.shape != mean.shape[1:]:
            raise ValueError(f"y must have shape {tuple(mean.shape[1:])}; found {tuple(y.shape)}")
        logs = -0.5 * (((y - mean).square() + var) / noise + (2 * math.pi * noise).log()).sum(-1)
        expected = num_data * (logs.logsumexp(0).mean() - math.log(len(logs)))
        return expected.sub(self.kl(), alpha=kl_weight)

    def mixtures(self, batches: Iterable[Tensor], draws: int) -> Iterator[tuple[Tensor, Tensor]]:
        """For each batch, y as a mixture of equal Gaussians: means and variances of (K, N, T).

        All rows share the same draws, so that none depends on its batch.
        """
        generator = torch.Generator().manual_seed(0)
        noises = [
            _stratified(torch.rand(draws, 1, len(layer.q_mu), generator=generator), 0.5)
            for layer in self.chain[:-1]
        ]
        for x in batches:
            values = [x[None]]
            for layer, noise in zip(self.chain, noises, strict=False):
                mean, var = layer(values[-1])
                values.append(torch.addcmul(mean, (var + layer.noise).sqrt(), noise.to(mean)))
            mean, var, noise = self._outputs(values)
            yield mean, var + noise

    def sample(self, x: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """(count, N, T) joint draws of y."""

        def noisy(layer: DenseLayer, h: Tensor) -> Tensor:
            f = layer.draw(h, generator)
            return f + layer.noise.sqrt() * torch.randn(f.shape, generator=generator).to(f)

        draws, most = [], max(1, _JOINT_VALUES // (len(x) + len(self.output.z)) ** 2)
        for done in range(0, count, most):
            values = [x.expand(min(most, count - done), -1, -1)]
            for layer in self.chain[:-1]:
                values.append(noisy(layer, values[-1]))
            draws.append(torch.cat([noisy(layer, values[d]) for layer, d in self.observed], -1))
        return torch.cat(draws)
