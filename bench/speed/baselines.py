"""The operators in plain PyTorch, written for speed.

Scales and norms are folded into the products, nothing is centred, and wᵀKw is summed without a
second copy of K. As in the fused code, the M×M algebra is in float64.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Pair = tuple[int, int]
JITTER = 1e-4  # of the variance
FORMS = "unfold", "conv2d", "all conv2d"


def correlation(a: Tensor, b: Tensor) -> Tensor:
    """exp(−|a_i − b_j|² / 2) as one product: each side gains two columns that bring the norms."""
    half_a, half_b = (-0.5 * rows.square().sum(-1, keepdim=True) for rows in (a, b))
    left = torch.cat([a, half_a, torch.ones_like(half_a)], -1)
    return (left @ torch.cat([b, torch.ones_like(half_b), half_b], -1).mT).exp()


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


@dataclass(frozen=True)
class Form:
    """How the large products are taken. Which of FORMS is the quickest depends on the device.

    "conv2d" takes k(Z, patches) by a channels-last convolution. "all conv2d" takes the products
    that follow by 1×1 convolutions too, which on some CPUs are faster than torch's `mm`.
    """

    name: str

    def correlations(self, x, z, lengthscale, stride: Pair, padding: Pair) -> Tensor:
        """(N, Ho, Wo, M): k(patch, z) / σ²"""
        if self.name == "unfold":
            rows = patches(x / lengthscale, z.shape[2:], stride, padding)
            height = (x.shape[2] + 2 * padding[0] - z.shape[2]) // stride[0] + 1
            return correlation(rows, z.flatten(1) / lengthscale).unflatten(1, (height, -1))
        precision = lengthscale**-2
        norms = padded(x.square().sum(1, keepdim=True) * (0.5 * precision), padding)
        for axis in 2, 3:  # as fast as avg_pool2d, which takes torch.compile 20 s a shape
            norms = norms.unfold(axis, z.shape[axis], stride[axis - 2]).sum(-1)
        bias = z.square().sum((1, 2, 3)) * (-0.5 * precision)
        x, filters = (each.to(memory_format=torch.channels_last) for each in (x, z * precision))
        dots = functional.conv2d(x, filters, bias, stride, padding)
        return dots.sub_(norms).exp_().permute(0, 2, 3, 1)

    def linear(self, rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.name != "all conv2d" or rows.ndim != 4:
            return functional.linear(rows, matrix, bias)
        images = functional.conv2d(rows.permute(0, 3, 1, 2), matrix[..., None, None], bias)
        return images.permute(0, 2, 3, 1)

    def moments(self, a: Tensor, q_mu: Tensor, q_sqrt: Tensor, prior: Tensor) -> Sequence[Tensor]:
        """The mean, and prior + |S_rᵀ a|² − |a|², both (..., R)."""
        if q_sqrt.ndim == 2:
            var = self.linear(a * a, q_sqrt.square() - 1, prior.expand(len(q_mu)))
        else:
            moved = self.linear(a, q_sqrt.mT.flatten(0, 1)).unflatten(-1, q_sqrt.shape[:2])
            var = torch.linalg.vecdot(moved, moved) + (prior - (a * a).sum(-1, keepdim=True))
        return self.linear(a, q_mu), var


def compiled(function):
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
