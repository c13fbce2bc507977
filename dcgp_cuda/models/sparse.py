"""The parameters that every GP layer has, and how they are stored and trained."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import kernels
from ..modules import FusedModule
from ..ops import linalg
from ..ops.arguments import Pair, Posterior, Prior, pair
from ..ops.update import ParameterGroup

# The part of S below its diagonal is stored divided by this, so Adam moves it a tenth as fast.
OFF_DIAGONAL_SCALE = 0.1


class Rates(NamedTuple):
    """The settings on which a layer's learning rates depend. `Settings` explains them."""

    muon: bool = False
    kl_weight: float = 1.0
    mean_rate: float = 1.0
    covariance_rate: float = 1.0

    def group(self, scale: float = 1.0, matrix: bool = False) -> ParameterGroup:
        """Make a group with `scale` times the learning rate. Muon moves only a `matrix`."""
        if not self.muon:
            return ParameterGroup(scale)
        return ParameterGroup(scale, warm_up=0.05, muon=matrix, beta2=0.99)


def _times_channels(x: Tensor, factors: Tensor) -> Tensor:
    """Multiply each channel of an (N, C, H, W) tensor by its own one of (C,) factors."""
    if x.ndim != 4 or x.shape[1] != len(factors):  # or one channel would be broadcast to all
        raise ValueError(f"x must have shape (N, {len(factors)}, H, W); found {tuple(x.shape)}")
    # With a factor for every value of an image, the product and the sum in its gradient run along
    # whole images. Along a channel of 3×3 values they would not be vectorised.
    return x * factors[:, None, None].expand(x.shape[1:]).contiguous()


class WithKernel(FusedModule):
    """A module that has a covariance function."""

    kernel: kernels.Kernel

    @property
    def lengthscale(self) -> Tensor:
        """The covariance function's lengthscale."""
        return self.kernel.lengthscale

    @property
    def variance(self) -> Tensor:
        """The covariance function's variance, σ²."""
        return self.kernel.variance

    def kernel_matrix(self, a: Tensor, b: Tensor) -> Tensor:
        """Compute k(a_i, b_j) as (A, B), for rows a of shape (A, D) and b of shape (B, D)."""
        lengthscale = self.lengthscale
        a, b = ((rows / lengthscale)[:, :, None, None] for rows in (a, b))
        k = self.operators.patch_rbf(a, b, 1.0, self.variance, kernel=self.kernel.name)
        return k.flatten(1)


class SparseGP(WithKernel):
    """R sparse variational GPs that share M inducing patches and a covariance function.

    This is the base class of all layers. The posterior of function r is whitened: its values at Z
    are L v_r, where L Lᵀ = k(Z, Z) + jitter·I and q(v_r) = N(q_mu_r, S_r S_rᵀ).

    Attributes:
        z: The inducing patches, (M, C, h, w).
        kernel: The covariance function. Its lengthscale is 0-d, or (C,) with one for each input
            channel, which is known as automatic relevance determination (ARD).
        q_mu: The whitened posterior means, (R, M).
        log_q_diag: The logarithm of the diagonal of each S, (R, M).
        raw_q_lower: Ten times what lies below that diagonal, row by row, as (R, M(M − 1)/2). It is
            None if S is diagonal.
    """

    rounded = False  # whether the kernel sees its inputs rounded to bfloat16
    printed: tuple[str, ...] = "stride", "padding"

    def __init__(
        self,
        z: Tensor,
        outputs: int,
        lengthscale: Tensor | float,
        variance: float,
        q_std: float,
        full: bool,
        jitter: float | None,
        stride: Pair = 1,
        padding: Pair = 0,
        kernel: str = "rbf",
        ard: bool = False,
    ) -> None:
        super().__init__()
        m = len(z)
        self.stride, self.padding = pair("stride", stride, 1), pair("padding", padding, 0)
        self.jitter = jitter
        if isinstance(lengthscale, Tensor) and lengthscale.shape not in ((), z.shape[1:2]):
            raise ValueError(
                f"lengthscale must be one number, or one for each of the {z.shape[1]} input "
                f"channels; found shape {tuple(lengthscale.shape)}"
            )
        ones = z.new_ones(z.shape[1:2] if ard else ())
        self.kernel = kernels.named(kernel)(ones * lengthscale, variance)
        self.z = nn.Parameter(z.detach().clone(memory_format=torch.contiguous_format))
        self.q_mu = nn.Parameter(z.new_zeros(outputs, m))
        self.log_q_diag = nn.Parameter(z.new_full((outputs, m), math.log(q_std)))
        self.raw_q_lower = nn.Parameter(z.new_zeros(outputs, m * (m - 1) // 2)) if full else None

    def extra_repr(self) -> str:
        """Show the layer's sizes when it is printed."""
        inducing, inputs, *patch = self.z.shape
        sizes = {"inputs": inputs, "outputs": len(self.q_mu), "inducing": inducing}
        window = {"patch": tuple(patch)} if self.printed else {}
        window |= {name: getattr(self, name) for name in self.printed}
        full = {"full": self.raw_q_lower is not None}
        return ", ".join(f"{name}={value}" for name, value in (sizes | window | full).items())

    @property
    def q_lower(self) -> Tensor | None:
        """What lies below the diagonal of each S, (R, M(M − 1)/2), or None if S is diagonal."""
        return None if self.raw_q_lower is None else OFF_DIAGONAL_SCALE * self.raw_q_lower

    @property
    def q_sqrt(self) -> Tensor:
        """S itself, as (R, M) standard deviations or as (R, M, M) lower triangles."""
        diagonal, lower = self.log_q_diag.exp(), self.q_lower
        return diagonal if lower is None else linalg.join_factor(diagonal, lower)

    @property
    def scales_channels(self) -> bool:
        """Whether there are several lengthscales. The operators take only one."""
        return self.kernel.log_lengthscale.numel() > 1

    def scaled(self, *images: Tensor) -> tuple[Tensor, ...]:
        """Bring images or patches to the units in which one lengthscale serves all channels.

        Args:
            *images: Any number of tensors of shape (·, C, ·, ·).

        Returns:
            Each divided by its channels' lengthscales, or as it is if they share one. Last comes
            the 0-d logarithm of the lengthscale that the operators are then to be given.
        """
        log_lengthscale = self.kernel.log_lengthscale
        if not self.scales_channels:
            return *images, log_lengthscale.squeeze() if log_lengthscale.ndim else log_lengthscale
        factors = (-log_lengthscale).exp()
        return *(_times_channels(each, factors) for each in images), factors.new_zeros(())

    def prior(self) -> Prior:
        """Give what k(Z, Z) depends on, as `ops.whiteners` takes it."""
        z, log_lengthscale = self.scaled(self.z)
        scales = log_lengthscale, self.kernel.log_variance
        return Prior(z, *scales, self.jitter, rounded=self.rounded, kernel=self.kernel.name)

    def stored_posterior(self) -> Posterior:
        """Give `q_mu`, `log_q_diag` and `raw_q_lower`, as the operators take them."""
        return self.q_mu, self.log_q_diag, self.raw_q_lower

    def whitener(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """Compute the (M, M) matrix L⁻¹. Pass it to the layer to use it for several batches."""
        prior: list[Any] = [t.to(dtype) if isinstance(t, Tensor) else t for t in self.prior()]
        return self.operators.whiteners([Prior(*prior)])[0]

    def given_or_own(self, whitener: Tensor | None) -> Tensor:
        """Give L⁻¹ in the layer's dtype, computing it only if the caller has not."""
        return self.whitener(self.z.dtype) if whitener is None else whitener.to(self.z.dtype)

    def cast(self, x: Tensor) -> Tensor:
        """Bring an input of 16 bits, as autocast gives, to the layer's dtype."""
        return x.to(self.z.dtype) if x.dtype in (torch.float16, torch.bfloat16) else x

    def compared(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give the padded (N, C, H, W) images, Z and one lengthscale, for the operators."""
        rows, columns = self.padding
        x, z, log_lengthscale = self.scaled(self.cast(x), self.z)
        return functional.pad(x, (columns, columns, rows, rows)), z, log_lengthscale.exp()

    def kl(self) -> Tensor:
        """Compute Σ_r KL[q(v_r) ‖ N(0, I)] = ½ Σ_r (|q_mu_r|² + |S_r|² − M − 2 log det S_r)."""
        return self.operators.kl([self.stored_posterior()])

    def parameter_groups(self, rates: Rates) -> dict[nn.Parameter, ParameterGroup]:
        """Give the parameters that the trainer is to move in a way of their own, each with it."""
        return {}
