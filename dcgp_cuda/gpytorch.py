"""A convolutional kernel and inducing patches for GPyTorch. They need the `gpytorch` extra.

GPyTorch takes rows, so images are flattened to (N, C·H·W).
"""

import math
from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.variational import _VariationalStrategy
from linear_operator.operators import DiagLinearOperator, MatmulLinearOperator, SumLinearOperator
from torch import Tensor, nn

from . import ops
from .ops.arguments import Pair, patches_of


class ConvolutionalKernel(Kernel):
    """k(x, x') = Σ_pq w_p w_q exp(−|patch p of x − patch q of x'|² / 2·lengthscale²)

    Like GPyTorch's own kernels, it takes its variance from a ScaleKernel around it. `active_dims`
    picks the image's C·H·W columns out of longer rows.
    """

    has_lengthscale = True
    is_stationary = False

    def __init__(
        self,
        image_shape: tuple[int, int, int],
        patch_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        lengthscale_prior: Any = None,
        lengthscale_constraint: Any = None,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            active_dims=active_dims,
            lengthscale_prior=lengthscale_prior,
            lengthscale_constraint=lengthscale_constraint,
        )
        patches = patches_of(torch.empty(0, *image_shape), patch_size, stride, padding)
        self.image_shape, self.patch_size = tuple(image_shape), patches.size
        self.window: dict[str, Any] = {"stride": patches.stride, "padding": patches.padding}
        self.raw_w = nn.Parameter(torch.ones(patches.grid))

    @property
    def w(self) -> Tensor:
        return self.raw_w / self.raw_w.numel()

    def images(self, rows: Tensor) -> Tensor:
        if rows.shape[1] != (columns := math.prod(self.image_shape)):
            raise ValueError(
                f"the rows have {rows.shape[1]} columns, but images of shape {self.image_shape} "
                f"have {columns}; flatten each image, and pick its columns with active_dims"
            )
        return rows.unflatten(1, self.image_shape)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, repeats: bool = False, **params: Any
    ) -> Tensor:
        """`repeats` promises that, of an expanded batch, only the sum of the gradients is read."""
        if x1.ndim > 2 or x2.ndim > 2:
            batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
            a, b = (x.expand(*batch, -1, -1) for x in (x1, x2))
            apart = not repeats and torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
            if a.stride(0) == b.stride(0) == 0 and not apart:  # several outputs, on the same images
                first = self.forward(a[0], b[0], diag, repeats)
                return first.expand(len(a), *first.shape)
            return torch.stack(
                [self.forward(*pair, diag, repeats) for pair in zip(a, b, strict=True)]
            )
        rest = self.w, self.patch_size, self.lengthscale.squeeze(), 1.0
        if not diag:
            return ops.patch_rbf_gram(self.images(x1), self.images(x2), *rest, **self.window)
        if torch.equal(x1, x2):  # k is symmetric, so each side has half of the gradient
            return ops.patch_rbf_diag(self.images((x1 + x2) / 2), *rest, **self.window)
        return torch.cat([self.forward(a[None], b[None])[0] for a, b in zip(x1, x2, strict=True)])


class InducingPatchStrategy(_VariationalStrategy):
    """The whitened strategy, with (M, C, h, w) inducing patches in place of inducing images.

    The model's `forward` must use a ConvolutionalKernel, bare or in a ScaleKernel. For R outputs
    that share the patches and the kernel, give the variational distribution a batch shape of (R,).
    `jitter_val` is absolute; None stands for 1e-4 of the kernel's variance.
    """

    def __init__(
        self,
        model: gpytorch.models.ApproximateGP,
        inducing_patches: Tensor,
        variational_distribution: Any,
        learn_inducing_locations: bool = True,
        jitter_val: float | None = None,
    ) -> None:
        points = inducing_patches.flatten(1)
        super().__init__(
            model, points, variational_distribution, learn_inducing_locations, jitter_val
        )

    @property
    def prior_distribution(self) -> MultivariateNormal:
        zeros = self.inducing_points.new_zeros(self._variational_distribution.shape())
        return MultivariateNormal(zeros, DiagLinearOperator(torch.ones_like(zeros)))

    @property
    def variational_distribution(self) -> Any:
        # GPyTorch caches this in eval mode, with a graph that the first backward pass frees.
        return self._variational_distribution()

    def forward(
        self,
        x: Tensor,
        inducing_points: Tensor,
        inducing_values: Tensor,
        variational_inducing_covar: Any = None,
        diag: bool = True,
        **kwargs: Any,
    ) -> MultivariateNormal:
        if x.ndim != 2:
            raise ValueError(f"x must be flattened images, (N, C·H·W); found {tuple(x.shape)}")
        with gpytorch.settings.lazily_evaluate_kernels(True):
            prior = self.model.forward(x, **kwargs)
            whole = getattr(prior.lazy_covariance_matrix, "kernel", None)
            kernel: Any = whole.base_kernel if isinstance(whole, ScaleKernel) else whole
            if whole is None or not isinstance(kernel, ConvolutionalKernel) or whole.batch_shape:
                raise TypeError(
                    "the model's covariance must be a ConvolutionalKernel, bare or in a "
                    f"ScaleKernel, with no batch shape; found {whole}"
                )
        rows = prior.lazy_covariance_matrix.x1  # the active columns
        each = rows.expand(*inducing_values.shape[:-1], -1, -1)
        # Lazy, so that variances alone never cost the N×N matrix.
        prior_covariance = LazyEvaluatedKernelTensor(each, each, whole, repeats=True)

        z = inducing_points.unflatten(1, (kernel.image_shape[0], *kernel.patch_size))
        scales = kernel.lengthscale.squeeze(), 1.0 if whole is kernel else whole.outputscale
        k = ops.patch_rbf_sum(kernel.images(rows), z, kernel.w, *scales, **kernel.window)
        a = (k.double() @ ops.whitener(z, *scales, self._jitter_val).T).to(k.dtype)  # (N, M)
        with torch.autocast(x.device.type, enabled=False):  # the variance is a small difference
            mean = prior.mean + inducing_values @ a.T
            moved = (
                -a.T
                if variational_inducing_covar is None
                else variational_inducing_covar @ a.T - a.T
            )
        moved = moved.expand(*inducing_values.shape, -1)
        covariance = SumLinearOperator(
            prior_covariance, MatmulLinearOperator(a.expand_as(moved.mT), moved)
        )
        return MultivariateNormal(mean, covariance)
