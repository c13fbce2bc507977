"""Convolutional GP layers.

All R outputs of a layer share M inducing patches Z and an RBF kernel. The posterior is whitened:
with L Lᵀ = k(Z, Z) + jitter·I, output r has u_r = L v_r and q(v_r) = N(q_mu_r, S_r S_rᵀ).
"""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import ops
from ..ops import linalg
from ..ops.arguments import Pair, pair
from .kernel import WithRBF

# The part of S below its diagonal is stored divided by this, so Adam moves it a tenth as fast.
OFF_DIAGONAL_SCALE = 0.1
OUTPUT_VARIANCE = 25.0  # at the start: wide enough for confident logits


def convolve(x: Tensor, filters: Tensor, stride: Pair = 1, padding: Pair = 0) -> Tensor:
    """conv2d at full precision: cuDNN's float32 is TF32 by default."""
    dtype = torch.float64 if x.is_cuda else x.dtype
    with torch.autocast(x.device.type, enabled=False):
        return functional.conv2d(x.to(dtype), filters.to(dtype), None, stride, padding).to(x.dtype)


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


class PatchGP(WithRBF):
    """What both kinds of layer have: Z as (M, C, h, w), the kernel, and q(v)."""

    def __init__(
        self,
        z: Tensor,
        outputs: int,
        *,
        lengthscale: Tensor | float,
        variance: float,
        q_std: float,
        full: bool,
        stride: Pair,
        padding: Pair,
        jitter: float | None,
    ) -> None:
        super().__init__(z.new_ones(()) * lengthscale, variance)
        m = len(z)
        self.stride, self.padding = pair("stride", stride, 1), pair("padding", padding, 0)
        self.jitter = jitter
        self.z = nn.Parameter(z.detach().clone())
        self.q_mu = nn.Parameter(z.new_zeros(outputs, m))
        self.log_q_diag = nn.Parameter(z.new_full((outputs, m), math.log(q_std)))
        self.raw_q_lower = nn.Parameter(z.new_zeros(outputs, m * (m - 1) // 2)) if full else None

    @property
    def q_lower(self) -> Tensor | None:
        return None if self.raw_q_lower is None else OFF_DIAGONAL_SCALE * self.raw_q_lower

    @property
    def q_sqrt(self) -> Tensor:
        """S, as (R, M) standard deviations or as (R, M, M)."""
        diagonal, lower = self.log_q_diag.exp(), self.q_lower
        return diagonal if lower is None else linalg.join_factor(diagonal, lower)

    def _input(self, x: Tensor) -> Tensor:
        """Under autocast, the module below may hand on 16 bits."""
        return x.to(self.z.dtype) if x.dtype in (torch.float16, torch.bfloat16) else x

    def inducing_patches(self) -> Tensor:
        return self.z

    def whitener(self) -> Tensor:
        """L⁻¹. Nothing is cached; pass it to `forward` to use it for several batches."""
        return ops.whitener(self.inducing_patches(), self.lengthscale, self.variance, self.jitter)

    def _patch_input(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The padded images and the inducing patches, as the kernel compares them."""
        if any(self.padding):
            x = functional.pad(x, (self.padding[1],) * 2 + (self.padding[0],) * 2)
        return x, self.z

    def unexplained(self, x: Tensor) -> Tensor:
        """(N, H, W): 1 − |a|²/σ², averaged over the patches that cover each pixel."""
        (padded, z), zeros = self._patch_input(self._input(x)), torch.zeros_like(self.q_mu[:1])
        operands = self.whitener().to(z.dtype), zeros, zeros, None, self.lengthscale, self.variance
        shares = ops.whitened_conditional(padded, z, *operands, stride=self.stride)[1].flatten(2)
        both = torch.cat([shares.new_ones(1, 1, shares.shape[2]), shares / self.variance])
        spread = both.expand(-1, math.prod(z.shape[2:]), -1)
        sums = functional.fold(spread, x.shape[2:], z.shape[2:], 1, self.padding, self.stride)[:, 0]
        return sums[1:] / sums[0].clamp_min(1)

    def kl(self) -> Tensor:
        """Σ_r KL[q(v_r) ‖ N(0, I)] = ½ Σ_r (|q_mu_r|² + |S_r|² − M − 2 log det S_r)"""
        log_variances = 2 * self.log_q_diag
        twice = (self.q_mu.square() + log_variances.expm1() - log_variances).sum()
        if self.raw_q_lower is not None:
            twice = twice + OFF_DIAGONAL_SCALE**2 * linalg.squared_norm(self.raw_q_lower)
        return 0.5 * twice


class HiddenLayer(PatchGP):
    """Applies R functions to every patch, which makes an image of R channels.

    `mean_filter`, of shape (R, C, h, w), is a fixed linear mean. `pool` averages each draw over
    blocks of that size, and `max_pool` takes its largest value in them. With `normalise`, the next
    layer gets channels that have a mean of zero and a variance of one.
    """

    mean_filter: Tensor | None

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


class OutputLayer(PatchGP):
    """f_r(x) = Σ_p w_p g_r(patch p of x), for a `grid` of (Ho, Wo) patches.

    Given `locations`, the (M, 2) rows and columns of the inducing patches from −1 to 1, g also
    knows where a patch lies: its kernel is multiplied by an RBF kernel on positions (TICK).
    """

    pixels: Tensor
    spacing: Tensor

    def __init__(
        self,
        z: Tensor,
        outputs: int,
        grid: tuple[int, int],
        *,
        lengthscale: float,
        variance: float = OUTPUT_VARIANCE,
        q_std: float = 0.1,
        stride: Pair = 1,
        padding: Pair = 0,
        jitter: float | None = None,
        locations: Tensor | None = None,
    ) -> None:
        super().__init__(
            z,
            outputs,
            lengthscale=lengthscale,
            variance=variance,
            q_std=q_std,
            full=True,
            stride=stride,
            padding=padding,
            jitter=jitter,
        )
        self.raw_w = nn.Parameter(z.new_ones(grid))
        self.locations = None if locations is None else nn.Parameter(locations.detach().clone())
        self.log_reach = None if locations is None else nn.Parameter(z.new_zeros(()))
        # Each pixel's row and column, and what a pixel is worth on the scale of `locations`.
        axes = list(zip(grid, self.stride, z.shape[2:], strict=True))
        counts = [torch.arange(n * step + size).to(z) for n, step, size in axes]
        spacing = z.new_tensor([2 / (max(n - 1, 1) * step) for n, step, _ in axes])
        self.register_buffer("pixels", torch.stack(torch.meshgrid(*counts, indexing="ij")), False)
        self.register_buffer("spacing", spacing[:, None, None], persistent=False)

    @property
    def w(self) -> Tensor:
        return self.raw_w / self.raw_w.numel()

    def _with_positions(self) -> tuple[Tensor, Tensor | None]:
        """Z with two more channels that hold each pixel's row and column, and those of an image.

        A product of RBF kernels is one RBF kernel on the joined inputs. So with these channels,
        scaled to add |Δposition|² / reach² to the exponent, the fused operators compute TICK.
        """
        if self.locations is None or self.log_reach is None:
            return self.z, None
        height, width = self.z.shape[2:]
        scale = (self.log_lengthscale - self.log_reach).exp() / (height * width) ** 0.5
        offsets = self.pixels * self.spacing
        planes = self.locations[:, :, None, None] + offsets[:, :height, :width]
        return torch.cat([self.z, planes * scale], 1), (offsets - 1) * scale

    def inducing_patches(self) -> Tensor:
        return self._with_positions()[0]

    def _patch_input(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x, (z, planes) = super()._patch_input(x)[0], self._with_positions()
        if planes is not None:
            planes = planes[:, : x.shape[2], : x.shape[3]]
            x = torch.cat([x, planes.expand(x.shape[0], -1, -1, -1)], 1)
        return x, z

    def forward(self, x: Tensor, whitener: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The marginal mean and variance of each output, both (N, R) in float64."""
        (x, z), w = self._patch_input(self._input(x)), self.w
        kernel = self.lengthscale, self.variance
        k = ops.patch_rbf_sum(x, z, w, *kernel, stride=self.stride)
        prior = ops.patch_rbf_diag(x, w, (z.shape[2], z.shape[3]), *kernel, stride=self.stride)

        if whitener is None:
            whitener = ops.whitener(z, *kernel, self.jitter)
        a = k.double() @ whitener.T
        assert self.raw_q_lower is not None
        diagonal = self.log_q_diag.exp() / OFF_DIAGONAL_SCALE  # cheaper than scaling the rest of S
        spread = OFF_DIAGONAL_SCALE**2 * linalg.spread(a, diagonal, self.raw_q_lower)
        return a @ self.q_mu.double().T, (prior - a.square().sum(1)).clamp_min(0)[:, None] + spread
