"""An image as the last layer's posterior sees it: through its inducing patches."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from .convolutional import OutputLayer


class Projection(NamedTuple):
    """All that the last layer's posterior needs of N images, in float64."""

    a: Tensor  # (N, M): L⁻¹ Σ_p w_p k(Z, x_p)
    residual: Tensor  # (N,): the prior variance that Z leaves unexplained

    @classmethod
    def of(cls, layer: OutputLayer, x: Tensor, whitener: Tensor) -> Projection:
        """Project the layer's (N, C, H, W) input, with its L⁻¹."""
        x, z, lengthscale = layer.compared(x)
        scales = lengthscale, layer.variance
        options = {"stride": layer.stride, "kernel": layer.kernel.name}
        k = layer.operators.patch_rbf_sum(x, z, layer.w, *scales, **options)
        prior = layer.operators.patch_rbf_diag(x, layer.w, z.shape[2:], *scales, **options)
        a = k.double() @ whitener.double().T
        return cls(a, (prior - a.square().sum(1)).clamp_min(0))
