"""A convolutional GP layer that hands an image on to the next."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import ops
from ..ops.arguments import Pair, pair
from .layers import PatchGP, convolve


def _block_sums(x: Tensor, sides: tuple[int, int]) -> Tensor:
    """Sums over blocks of the last two axes; those at the edge may be partial.

    On a CPU, this is three times as fast as avg_pool2d.
    """
    if any(rest := (0, -x.shape[-1] % sides[1], 0, -x.shape[-2] % sides[0])):
        x = functional.pad(x, rest)
    for axis, side in zip((-2, -1), sides, strict=True):
        x = functools.reduce(
            torch.add, x.unflatten(axis, (x.shape[axis] // side, side)).unbind(axis)
        )
    return x


class Normalise(nn.Module):
    """Gives each channel a mean of zero and a variance of one. It learns no parameter."""

    mean: Tensor
    var: Tensor
    momentum = 0.1  # a batch's share in the running statistics

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("var", torch.ones(channels))

    def forward(self, x: Tensor, by_batch: bool) -> Tensor:
        """By the batch's own statistics, which the running ones then follow, or else by those."""
        by_batch = by_batch and x.numel() > x.shape[1]
        return functional.batch_norm(
            x, self.mean, self.var, None, None, by_batch, self.momentum, 1e-8
        )


class HiddenLayer(PatchGP):
    """Applies R functions to every patch, which makes an image of R channels.

    `mean_filter`, of shape (R, C, h, w), is a fixed linear mean. `pool` averages each draw over
    blocks of that size, and `max_pool` takes its largest value in them. With `normalise`, the next
    layer gets channels that have a mean of zero and a variance of one.
    """

    mean_filter: Tensor | None
    printed = "stride", "padding", "pool", "max_pool"

    def __init__(
        self,
        z: Tensor,
        channels: int,
        *,
        lengthscale: float,
        variance: float = 1.0,
        q_std: float = 0.1,
        full: bool = False,
        stride: Pair = 1,
        padding: Pair = 0,
        jitter: float | None = None,
        mean_filter: Tensor | None = None,
        pool: Pair = 1,
        max_pool: Pair = 1,
        normalise: bool = False,
    ) -> None:
        super().__init__(
            z,
            channels,
            lengthscale=lengthscale,
            variance=variance,
            q_std=q_std,
            full=full,
            stride=stride,
            padding=padding,
            jitter=jitter,
        )
        self.register_buffer("mean_filter", mean_filter)
        self.pool, self.max_pool = pair("pool", pool, 1), pair("max_pool", max_pool, 1)
        self.normalise = Normalise(channels).to(z) if normalise else None

    def forward(self, x: Tensor, whitener: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The marginal mean and variance at each patch or pooled block, both (N, R, Ho, Wo)."""
        x, kernel = self._input(x), (self.lengthscale, self.variance)
        if whitener is None:
            whitener = ops.whitener(self.z, *kernel, self.jitter)
        posterior = whitener.to(self.z.dtype), self.q_mu, self.log_q_diag.exp(), self.q_lower
        mean, var = ops.whitened_conditional(
            x, self.z, *posterior, *kernel, stride=self.stride, padding=self.padding
        )
        if self.mean_filter is not None:
            mean = mean + convolve(x, self.mean_filter, self.stride, self.padding)
        if self.pool == (1, 1):
            return mean, var
        # Patches are drawn independently, so pooling the moments is pooling the draws.
        share = 1 / _block_sums(mean.new_ones(mean.shape[2:]), self.pool)
        return _block_sums(mean, self.pool) * share, _block_sums(var, self.pool) * share.square()

    def draw(self, mean: Tensor, var: Tensor, noise: Tensor, by_batch: bool = False) -> Tensor:
        """What the next layer takes: mean + √var · noise, pooled and normalised.

        The shapes are those of `ops.pooled_draw`, or all (N or 1, R, H, W). Axes before the last
        three are flattened into the batch.
        """
        if noise.ndim == 4:  # the noise of one image's draws, or of one draw of the images
            noise = noise.unsqueeze(1 if mean.shape[0] == 1 else 0)
        if mean.ndim == 4:
            mean, var = mean[None], var[None]
        x = ops.pooled_draw(mean, var, noise.to(mean), self.max_pool).flatten(0, 1)
        return self.normalise(x, by_batch) if self.normalise else x

    def settled_draw(self, x: Tensor, generator: torch.Generator, share: float = 1.0) -> Tensor:
        """One draw for these inputs, whose statistics get that share in the normalisation's."""
        mean, var = self(x)
        noise = torch.randn(mean.shape, generator=generator).to(mean)
        if not self.normalise:
            return self.draw(mean, var, noise)
        before, self.normalise.momentum = self.normalise.momentum, share
        x, self.normalise.momentum = self.draw(mean, var, noise, by_batch=True), before
        return x
