"""A convolutional GP layer that hands an image on to the next."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import ops
from ..ops.arguments import Pair, pair, patches_like
from .layers import PatchGP, convolve

MOMENTUM = 0.1  # a training batch's share in the running statistics


class Statistics(nn.Module):
    """Each channel's running mean and variance."""

    mean: Tensor
    var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("var", torch.ones(channels))

    def follow(self, found: Tensor, share: float) -> None:
        torch._foreach_lerp_([self.mean, self.var], found.unbind(), share)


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
        self.normalise = Statistics(channels).to(z) if normalise else None

    def forward(self, x: Tensor, whitener: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The marginal mean and variance at each patch or pooled block, both (N, R, Ho, Wo)."""
        x, kernel = self._input(x), (self.lengthscale, self.variance)
        posterior = self._factor(whitener), self.q_mu, self.log_q_diag.exp(), self.q_lower
        mean, var = ops.whitened_conditional(
            x, self.z, *posterior, *kernel, stride=self.stride, padding=self.padding
        )
        if self.mean_filter is not None:
            mean = mean + convolve(x, self.mean_filter, self.stride, self.padding)
        if self.pool == (1, 1):
            return mean, var
        # Patches are drawn independently, so pooling the moments is pooling the draws.
        mean, var, count = (
            functional.avg_pool2d(moment, self.pool, ceil_mode=True, divisor_override=1)
            for moment in (mean, var, mean.new_ones(1, 1, *mean.shape[2:]))
        )
        return mean / count, var / count.square()

    def noise_shape(self, x: Tensor) -> tuple[int, ...]:
        """(R, Ho, Wo), as the moments of one of these images have it."""
        grid = patches_like(self._input(x), self.z, self.stride, self.padding).grid
        return len(self.q_mu), *(-(-n // side) for n, side in zip(grid, self.pool, strict=True))

    def draw(
        self,
        x: Tensor,
        noise: Tensor,
        draws: int = 1,
        whitener: Tensor | None = None,
        *,
        share: float | None = None,
        level: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """What the next layer takes: mean + √var · noise, pooled and normalised, in one operator.

        Given a `share`, the batch is normalised by its own statistics, which get that share in
        the running ones. `ops.hidden_layer` describes the rest.
        """
        running, x = self.normalise, self._input(x)
        if share is not None and draws * len(x) < 2:  # one value would have no variance
            cells = zip(self.noise_shape(x)[1:], self.max_pool, strict=True)
            share = share if len(x) and any(count > side for count, side in cells) else None
        y, found, levels = ops.hidden_layer(
            x,
            self.z,
            self._factor(whitener),
            self.q_mu,
            self.log_q_diag,
            self.raw_q_lower,
            self.log_lengthscale,
            self.log_variance,
            noise.to(self.z),
            mean_filter=self.mean_filter,
            stride=self.stride,
            padding=self.padding,
            pool=self.pool,
            max_pool=self.max_pool,
            draws=draws,
            normalise=running is not None and (share is not None or (running.mean, running.var)),
            rounded=self.rounded,
            level=level,
        )
        if running and share is not None and found is not None:
            running.follow(found, share)
        if levels is not None and y.requires_grad:
            # The operator's value has no gradient, and the moments' own differs in its rounding.
            again = self(x, whitener)[1].mean(1)
            levels = levels + (again - again.detach())
        return y, levels
