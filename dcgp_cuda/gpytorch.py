"""A convolutional kernel and inducing patches for GPyTorch. They need the `gpytorch` extra.

GPyTorch takes rows, so images are flattened to (N, C·H·W).
"""

import itertools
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

from . import kernels, ops
from .ops.arguments import Pair, patches_of


def _scaled(lengthscale: Tensor, *images: Tensor) -> tuple[Tensor, ...]:
    """Give the images and then the one lengthscale that the operators take, from (1,) or (C,)."""
    if len(lengthscale) == 1:
        return *images, lengthscale[0]
    return *(each / lengthscale[:, None, None] for each in images), lengthscale.new_ones(())


class ConvolutionalKernel(Kernel):
    """A kernel between images that sums a kernel on patches over all pairs of them.

        k(x, x') = Σ_pq w_p w_q correlation(|patch p of x − patch q of x'|² / lengthscale²)

    It learns the lengthscale and the weights w. Like GPyTorch's own kernels, it takes its variance
    from a `ScaleKernel` around it.

    Args:
        image_shape: The (C, H, W) that each row is flattened from.
        patch_size: A patch's side, or its height and width.
        stride: The step from one patch to the next.
        padding: The zeros that are added on each side of an image.
        lengthscale_prior: A GPyTorch prior on the lengthscale.
        lengthscale_constraint: A GPyTorch constraint on it. By default it is positive.
        active_dims: The image's C·H·W columns, where the rows have others too.
        batch_shape: The shape of a batch of kernels, such as (R,) for R outputs. Each has its own
            lengthscale and weights.
        kernel: The kernel on patches, such as "rbf", "matern32" or "matern52".
        ard_num_dims: The number of channels C, for a lengthscale for each. By default they share
            one.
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
        batch_shape: Sequence[int] | None = None,
        kernel: str = "rbf",
        ard_num_dims: int | None = None,
    ) -> None:
        if ard_num_dims not in (None, image_shape[0]):
            raise ValueError(
                f"ard_num_dims must be the number of channels, {image_shape[0]}; "
                f"found {ard_num_dims}"
            )
        super().__init__(
            ard_num_dims=ard_num_dims,
            batch_shape=torch.Size(batch_shape or ()),
            active_dims=active_dims,
            lengthscale_prior=lengthscale_prior,
            lengthscale_constraint=lengthscale_constraint,
        )
        # GPyTorch has made the lengthscales. It would go on to demand one for each column of a row.
        self.ard_num_dims = None
        self.patch_kernel = kernels.named(kernel).name
        patches = patches_of(torch.empty(0, *image_shape), patch_size, stride, padding)
        self.image_shape, self.patch_size = tuple(image_shape), patches.size
        self.window: dict[str, Any] = {"stride": patches.stride, "padding": patches.padding}
        self.raw_w = nn.Parameter(torch.ones(*self.batch_shape, *patches.grid))

    @property
    def w(self) -> Tensor:
        """The patches' weights, (*batch_shape, rows, columns). They start as equal and sum to 1."""
        return self.raw_w / math.prod(self.raw_w.shape[-2:])

    def images(self, rows: Tensor) -> Tensor:
        """Unflatten rows.

        Args:
            rows: (N, C·H·W).

        Returns:
            (N, C, H, W).
        """
        if rows.shape[1] != (columns := math.prod(self.image_shape)):
            raise ValueError(
                f"the rows have {rows.shape[1]} columns, but images of shape {self.image_shape} "
                f"have {columns}; flatten each image, and pick its columns with active_dims"
            )
        return rows.unflatten(1, self.image_shape)

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, repeats: bool = False, **params: Any
    ) -> Tensor:
        """Compute the kernel. The batch axes of both inputs and of the kernel are broadcast.

        Args:
            x1: Flattened images, (..., N, C·H·W).
            x2: Flattened images, (..., N', C·H·W).
            diag: Whether to compare each row of `x1` only with the same row of `x2`.
            repeats: A promise that, where the inputs are expanded along a batch axis, only the sum
                of their gradients over it is read. Such a batch is then computed once.
            **params: GPyTorch's other keywords, which are ignored.

        Returns:
            (..., N, N') or, with `diag`, (..., N).
        """
        operands = x1, x2, self.w, self.lengthscale
        axes = max(each.ndim for each in operands)
        return self._batch([each[(None,) * (axes - each.ndim)] for each in operands], diag, repeats)

    def _batch(self, operands: Sequence[Tensor], diag: bool, repeats: bool) -> Tensor:
        """Loop over the batch axes, of which x1, x2, w and the lengthscale have equally many."""
        x1, x2, w, lengthscale = operands
        if x1.ndim == 2:
            return self._single(x1, x2, w, lengthscale[0], diag)
        (count,) = torch.broadcast_shapes(*(each.shape[:1] for each in operands))

        def is_repeated(x: Tensor) -> bool:
            needs_own_gradients = x.requires_grad and torch.is_grad_enabled() and not repeats
            return len(x) == 1 or (x.stride(0) == 0 and not needs_own_gradients)

        if len(w) == len(lengthscale) == 1 and is_repeated(x1) and is_repeated(x2):
            first = self._batch([each[0] for each in operands], diag, repeats)
            return first.expand(count, *first.shape)
        members = zip(*(each.expand(count, *each.shape[1:]) for each in operands), strict=True)
        return torch.stack([self._batch(member, diag, repeats) for member in members])

    def _single(self, x1: Tensor, x2: Tensor, w: Tensor, lengthscale: Tensor, diag: bool) -> Tensor:
        options: dict[str, Any] = self.window | {"kernel": self.patch_kernel}
        if not diag:
            a, b, shared = _scaled(lengthscale, self.images(x1), self.images(x2))
            return ops.patch_rbf_gram(a, b, w, self.patch_size, shared, 1.0, **options)
        if torch.equal(x1, x2):  # k is symmetric, so each side has half of the gradient
            a, shared = _scaled(lengthscale, self.images((x1 + x2) / 2))
            return ops.patch_rbf_diag(a, w, self.patch_size, shared, 1.0, **options)
        pairs = zip(x1.split(1), x2.split(1), strict=True)
        return torch.cat([self._single(a, b, w, lengthscale, diag=False)[0] for a, b in pairs])


class InducingPatchStrategy(_VariationalStrategy):
    """GPyTorch's whitened variational strategy, with inducing patches in place of inducing images.

    The model's `forward` must use a `ConvolutionalKernel`, bare or in a `ScaleKernel`. For R
    outputs, give the variational distribution a batch shape of (R,). They share the patches, and
    the kernel too unless it has that batch shape.

    Args:
        model: The `ApproximateGP` that the strategy belongs to.
        inducing_patches: Their first values, (M, C, h, w).
        variational_distribution: A GPyTorch variational distribution over M inducing values.
        learn_inducing_locations: Whether training moves the patches.
        jitter_val: What is added to the diagonal of the patches' covariance. By default that is
            1e-4 of the kernel's variance.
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
        """The prior over the whitened inducing values, a standard normal."""
        zeros = self.inducing_points.new_zeros(self._variational_distribution.shape())
        return MultivariateNormal(zeros, DiagLinearOperator(torch.ones_like(zeros)))

    @property
    def variational_distribution(self) -> Any:
        """The posterior over the whitened inducing values."""
        # GPyTorch caches this in eval mode, with a graph that the first backward pass frees.
        return self._variational_distribution()

    def _projection(
        self, rows: Tensor, inducing_points: Tensor, kernel: ConvolutionalKernel, variance: Tensor
    ) -> Tensor:
        """(*kernel's batch, N, M): the whitened covariance of each image with each patch."""
        images = kernel.images(rows)
        z = inducing_points.unflatten(1, (kernel.image_shape[0], *kernel.patch_size))
        variances = variance.expand(torch.broadcast_shapes(kernel.batch_shape, variance.shape))
        lengthscales = kernel.lengthscale[..., 0, :].expand(*variances.shape, -1)
        weights = kernel.w.expand(*variances.shape, -1, -1)
        name, projections = kernel.patch_kernel, []
        for index in itertools.product(*map(range, variances.shape)):
            x, patches, shared = _scaled(lengthscales[index], images, z)
            scales = shared, variances[index]
            k = ops.patch_rbf_sum(x, patches, weights[index], *scales, **kernel.window, kernel=name)
            whitener = ops.whitener(patches, *scales, self._jitter_val, kernel=name)
            projections.append((k.double() @ whitener.T).to(k.dtype))
        return torch.stack(projections).reshape(*variances.shape, len(rows), len(z))

    def forward(
        self,
        x: Tensor,
        inducing_points: Tensor,
        inducing_values: Tensor,
        variational_inducing_covar: Any = None,
        diag: bool = True,
        **kwargs: Any,
    ) -> MultivariateNormal:
        """Compute the posterior over f. GPyTorch calls this when the model is called.

        Args:
            x: Flattened images, (N, C·H·W).
            inducing_points: The flattened patches, (M, C·h·w).
            inducing_values: The mean of the whitened inducing values, (..., M).
            variational_inducing_covar: Their covariance, (..., M, M), or None for a point mass.
            diag: Ignored, since the covariance is lazy.
            **kwargs: They go to the model's `forward`.

        Returns:
            A normal with a mean of (..., N). Its variances never form the N×N covariance.
        """
        if x.ndim != 2:
            raise ValueError(f"x must be flattened images, (N, C·H·W); found {tuple(x.shape)}")
        with gpytorch.settings.lazily_evaluate_kernels(True):
            prior = self.model.forward(x, **kwargs)
            whole = getattr(prior.lazy_covariance_matrix, "kernel", None)
            kernel: Any = whole.base_kernel if isinstance(whole, ScaleKernel) else whole
            if whole is None or not isinstance(kernel, ConvolutionalKernel):
                raise TypeError(
                    "the model's covariance must be a ConvolutionalKernel, bare or in a "
                    f"ScaleKernel; found {whole}"
                )
        batch = torch.broadcast_shapes(inducing_values.shape[:-1], whole.batch_shape)
        rows = prior.lazy_covariance_matrix.x1  # the active columns
        rows = rows[(0,) * (rows.ndim - 2)]  # a batch of kernels, or of means, has expanded them
        each = rows.expand(*batch, -1, -1)
        # Lazy, so that variances alone never cost the N×N matrix.
        prior_covariance = LazyEvaluatedKernelTensor(each, each, whole, repeats=True)

        variance = kernel.raw_w.new_ones(()) if whole is kernel else whole.outputscale
        a = self._projection(rows, inducing_points, kernel, variance)
        with torch.autocast(x.device.type, enabled=False):  # the variance is a small difference
            mean = prior.mean + (inducing_values[..., None, :] @ a.mT)[..., 0, :]
            change = -a.mT  # the covariance is the prior's, plus a (S − I) aᵀ
            if variational_inducing_covar is not None:
                change = variational_inducing_covar @ a.mT + change
        update = MatmulLinearOperator(a.expand(*batch, -1, -1), change.expand(*batch, -1, -1))
        return MultivariateNormal(mean, SumLinearOperator(prior_covariance, update))
