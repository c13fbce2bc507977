"""The operators in plain PyTorch, written for speed.

Scales and norms are folded into the products, nothing is centred, and wᵀKw is summed without a
second copy of K. As in the fused code, the M×M algebra is in float64.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Pair = tuple[int, int]
Correlator = Callable[[Tensor], Tensor]  # from (N, C, H, W) to (N, Ho, Wo, M)
JITTER = 1e-4  # of the variance
FORMS = "unfold", "conv2d", "all conv2d"


class Precision(NamedTuple):
    """Which of a baseline's products are rounded.

    bfloat16 is as under `torch.autocast`, product by product. The whitening L⁻¹k never takes it, as
    that cancels: it errs by 1% at a condition number of 3, and by 10% or far more at 100.
    """

    bfloat16_distances: bool = False
    bfloat16_moments: bool = False
    tf32_convolutions: bool = False
    tf32_matrices: bool = False


PRECISIONS = {
    "float32": Precision(),
    "TF32": Precision(tf32_convolutions=True, tf32_matrices=True),
    "TF32 convolutions": Precision(tf32_convolutions=True),
    "bfloat16 and TF32": Precision(True, True, True, True),
    "bfloat16": Precision(bfloat16_distances=True, bfloat16_moments=True),
    "bfloat16 distances": Precision(bfloat16_distances=True),
    "bfloat16 moments": Precision(bfloat16_moments=True),
}


def _cast(rounded: bool, *tensors: Tensor) -> Sequence[Tensor]:
    return [tensor.bfloat16() for tensor in tensors] if rounded else tensors


def correlation(a: Tensor, b: Tensor, rounded: bool = False) -> Tensor:
    """exp(−|a_i − b_j|² / 2) as one product: each side gains two columns that bring the norms."""
    half_a, half_b = (-0.5 * rows.square().sum(-1, keepdim=True) for rows in (a, b))
    left = torch.cat([a, half_a, torch.ones_like(half_a)], -1)
    left, right = _cast(rounded, left, torch.cat([b, torch.ones_like(half_b), half_b], -1))
    return (left @ right.mT).to(a.dtype).exp()


def padded(x: Tensor, padding: Pair) -> Tensor:
    return functional.pad(x, (padding[1],) * 2 + (padding[0],) * 2) if any(padding) else x


def patches(x: Tensor, size: Sequence[int], stride: Pair, padding: Pair) -> Tensor:
    """(N, P, D)"""
    if x.is_cuda:  # there `functional.unfold` launches a kernel for each image
        windows = padded(x, padding).unfold(2, size[0], stride[0]).unfold(3, size[1], stride[1])
        return windows.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
    return functional.unfold(x, tuple(size), 1, padding, stride).mT


class _InverseCholesky(torch.autograd.Function):
    """Its backward pass is three products, where autograd's would be two and three solves."""

    @staticmethod
    def forward(ctx, matrix: Tensor) -> Tensor:
        eye = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
        lower = torch.linalg.cholesky_ex(matrix.add(eye, alpha=JITTER))[0]
        ctx.save_for_backward(inverse := torch.linalg.solve_triangular(lower, eye, upper=False))
        return inverse

    @staticmethod
    def backward(ctx, upstream: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        inner = upstream @ inverse.T
        return -0.5 * (inverse.T @ (inner.tril() + inner.tril(-1).T) @ inverse)


def whitener(rows: Tensor, variance: Tensor) -> Tensor:
    """σ² L⁻¹, which takes correlations to a. `rows` is Z over the lengthscale, in float64."""
    return _InverseCholesky.apply(correlation(rows, rows)) * variance.double().sqrt()


class Form:
    """How the large products are taken. Which of FORMS is the quickest depends on the device.

    "conv2d" takes k(Z, patches) by a channels-last convolution. "all conv2d" takes the products
    that follow by 1×1 convolutions too, which on some CPUs are faster than torch's `mm`.

    Args:
        name: One of FORMS, alone or with one of PRECISIONS, as in "conv2d in TF32".
    """

    def __init__(self, name: str) -> None:
        self.name, _, precision = name.partition(" in ")
        self.precision = PRECISIONS[precision or "float32"]

    @contextmanager
    def tf32(self) -> Iterator[None]:
        """Within this, cuDNN and cuBLAS use TF32 or not, as this form's precision says."""
        cudnn, cublas = torch.backends.cudnn, torch.backends.cuda.matmul
        before = cudnn.allow_tf32, cublas.allow_tf32
        cudnn.allow_tf32 = self.precision.tf32_convolutions
        cublas.allow_tf32 = self.precision.tf32_matrices
        try:
            yield
        finally:
            cudnn.allow_tf32, cublas.allow_tf32 = before

    def correlator(self, z, lengthscale, stride: Pair, padding: Pair) -> Correlator:
        """Do all that needs no image, and give the function from images to k(patch, z) / σ²."""
        rounded, size, precision = self.precision.bfloat16_distances, z.shape[2:], lengthscale**-2
        if self.name == "unfold":
            inducing = z.flatten(1) / lengthscale

            def by_unfolding(x: Tensor) -> Tensor:
                rows = patches(x / lengthscale, size, stride, padding)
                height = (x.shape[2] + 2 * padding[0] - size[0]) // stride[0] + 1
                return correlation(rows, inducing, rounded).unflatten(1, (height, -1))

            return by_unfolding

        half, filters = 0.5 * precision, (z * precision).to(memory_format=torch.channels_last)
        bias = z.square().sum((1, 2, 3)) * -half

        def by_convolution(x: Tensor) -> Tensor:
            norms = padded(x.square().sum(1, keepdim=True) * half, padding)
            for axis in 2, 3:  # as fast as avg_pool2d, which takes torch.compile 20 s a shape
                norms = norms.unfold(axis, size[axis - 2], stride[axis - 2]).sum(-1)
            operands = _cast(rounded, x.to(memory_format=torch.channels_last), filters, bias)
            dots = functional.conv2d(*operands, stride, padding).to(x.dtype)
            return dots.sub_(norms).exp_().permute(0, 2, 3, 1)

        return by_convolution

    def correlations(self, x, z, lengthscale, stride: Pair, padding: Pair) -> Tensor:
        """(N, Ho, Wo, M): k(patch, z) / σ²"""
        return self.correlator(z, lengthscale, stride, padding)(x)

    def linear(self, rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.name != "all conv2d" or rows.ndim != 4:
            return functional.linear(rows, matrix, bias)
        images = functional.conv2d(rows.permute(0, 3, 1, 2), matrix[..., None, None], bias)
        return images.permute(0, 2, 3, 1)

    def moments(self, a: Tensor, q_mu: Tensor, q_sqrt: Tensor, prior: Tensor) -> Sequence[Tensor]:
        """The mean, and prior + |S_rᵀ a|² − |a|², both (..., R)."""
        rounded = self.precision.bfloat16_moments
        rows, q_mu = _cast(rounded, a, q_mu)
        if q_sqrt.ndim == 2:
            var = self.linear(*_cast(rounded, a * a, q_sqrt.square() - 1, prior.expand(len(q_mu))))
        else:
            moved = self.linear(rows, *_cast(rounded, q_sqrt.mT.flatten(0, 1)))
            moved = moved.unflatten(-1, q_sqrt.shape[:2])
            var = torch.linalg.vecdot(moved, moved) + (prior - (a * a).sum(-1, keepdim=True))
        return self.linear(rows, q_mu).to(a.dtype), var.to(a.dtype)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a whole function for static shapes."""
    return torch.compile(function, dynamic=False, fullgraph=True)


class Operators(Form):
    """The five public functions of `dcgp_cuda.ops`."""

    def patch_rbf(self, x, z, lengthscale, variance, stride, padding) -> Tensor:
        return variance * self.correlations(x, z, lengthscale, stride, padding).permute(0, 3, 1, 2)

    def patch_rbf_sum(self, x, z, w, lengthscale, variance, stride, padding) -> Tensor:
        k = self.correlations(x, z, lengthscale, stride, padding)
        return (variance * w.flatten()) @ k.flatten(1, 2)

    def patch_rbf_diag(self, x, w, patch_size, lengthscale, variance, stride, padding) -> Tensor:
        a = patches(x / lengthscale, patch_size, stride, padding)
        return variance * (correlation(a, a) @ w.flatten() @ w.flatten())

    def patch_rbf_gram(self, x, x2, w, patch_size, lengthscale, variance, stride, padding):
        a, b = (patches(each / lengthscale, patch_size, stride, padding) for each in (x, x2))
        k = correlation(a.flatten(0, 1), b.flatten(0, 1)).view(len(x), -1, len(x2), w.numel())
        return variance * (w.flatten() @ (k @ w.flatten()))

    def patch_conditional(self, x, z, q_mu, q_sqrt, lengthscale, variance, stride, padding):
        factor = whitener(z.flatten(1).double() / lengthscale, variance).to(x.dtype)
        a = self.linear(self.correlations(x, z, lengthscale, stride, padding), factor)
        moments = self.moments(a, q_mu, q_sqrt.tril() if q_sqrt.ndim == 3 else q_sqrt, variance)
        return tuple(moment.permute(0, 3, 1, 2) for moment in moments)
