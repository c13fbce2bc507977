"""What every GP layer has.

All R outputs of a layer share M inducing patches Z and an RBF kernel. The posterior is whitened:
with L Lᵀ = k(Z, Z) + jitter·I, output r has u_r = L v_r and q(v_r) = N(q_mu_r, S_r S_rᵀ).
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import ops
from ..ops import linalg
from ..ops.arguments import Pair, Posterior, Prior, pair
from .kernel import WithRBF

# The part of S below its diagonal is stored divided by this, so Adam moves it a tenth as fast.
OFF_DIAGONAL_SCALE = 0.1


def convolve(x: Tensor, filters: Tensor, stride: Pair = 1, padding: Pair = 0) -> Tensor:
    """conv2d at full precision: cuDNN's float32 is TF32 by default."""
    dtype = torch.float64 if x.is_cuda else x.dtype
    with torch.autocast(x.device.type, enabled=False):
        return functional.conv2d(x.to(dtype), filters.to(dtype), None, stride, padding).to(x.dtype)


class PatchGP(WithRBF):
    """What both kinds of layer have: Z as (M, C, h, w), the kernel, and q(v)."""

    rounded = False  # whether the kernel sees its inputs rounded to bfloat16

    printed: tuple[str, ...] = "stride", "padding"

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

    def extra_repr(self) -> str:
        inducing, inputs, *patch = self.z.shape
        sizes = {"inputs": inputs, "outputs": len(self.q_mu), "inducing": inducing}
        window = {"patch": tuple(patch)} if self.printed else {}
        window |= {name: getattr(self, name) for name in self.printed}
        full = {"full": self.raw_q_lower is not None}
        return ", ".join(f"{name}={value}" for name, value in (sizes | window | full).items())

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

    def prior(self) -> Prior:
        kernel = self.log_lengthscale, self.log_variance
        return Prior(self.z, *kernel, self.jitter, rounded=self.rounded)

    def stored_posterior(self) -> Posterior:
        return self.q_mu, self.log_q_diag, self.raw_q_lower

    def whitener(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """L⁻¹. Nothing is cached; pass it to `forward` to use it for several batches."""
        prior: list[Any] = [t.to(dtype) if isinstance(t, Tensor) else t for t in self.prior()]
        return ops.whiteners([Prior(*prior)])[0]

    def _factor(self, whitener: Tensor | None) -> Tensor:
        return self.whitener(self.z.dtype) if whitener is None else whitener.to(self.z.dtype)

    def _patch_input(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The padded images and the inducing patches, as the kernel compares them."""
        if any(self.padding):
            x = functional.pad(x, (self.padding[1],) * 2 + (self.padding[0],) * 2)
        return x, self.z

    def unexplained(self, x: Tensor) -> Tensor:
        """(N, H, W): 1 − |a|²/σ², averaged over the patches that cover each pixel."""
        (padded, z), zeros = self._patch_input(self._input(x)), torch.zeros_like(self.q_mu[:1])
        operands = self.whitener(z.dtype), zeros, zeros, None, self.lengthscale, self.variance
        shares = ops.whitened_conditional(padded, z, *operands, stride=self.stride)[1].flatten(2)
        both = torch.cat([shares.new_ones(1, 1, shares.shape[2]), shares / self.variance])
        spread = both.expand(-1, math.prod(z.shape[2:]), -1)
        sums = functional.fold(spread, x.shape[2:], z.shape[2:], 1, self.padding, self.stride)[:, 0]
        return sums[1:] / sums[0].clamp_min(1)

    def kl(self) -> Tensor:
        """Σ_r KL[q(v_r) ‖ N(0, I)] = ½ Σ_r (|q_mu_r|² + |S_r|² − M − 2 log det S_r)"""
        return ops.kl([self.stored_posterior()])
