"""The M×M algebra. The CPU has kernels for it; on a GPU it is torch's, in float64, which no
autocast or TF32 setting can reach."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import operators
from .arguments import centre_of
from .functions import applier, fused


def _native(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


def _below_diagonal(m: int, device: torch.device) -> Tensor:
    rows, columns = torch.tril_indices(m, m, -1, device=device)
    return rows * m + columns


def split_factor(q_sqrt: Tensor) -> tuple[Tensor, Tensor]:
    """(R, M, M) to its diagonal (R, M), and what lies below, row by row: (R, M(M − 1)/2)."""
    below = _below_diagonal(q_sqrt.shape[-1], q_sqrt.device).expand(len(q_sqrt), -1)
    return q_sqrt.diagonal(dim1=1, dim2=2), q_sqrt.flatten(1).gather(1, below)


def join_factor(q_diag: Tensor, q_lower: Tensor) -> Tensor:
    """The inverse of `split_factor`."""
    r, m = q_diag.shape
    below = _below_diagonal(m, q_diag.device).expand(r, -1)
    return torch.diag_embed(q_diag).flatten(1).scatter(1, below, q_lower).view(r, m, m)


class _InverseCholesky(torch.autograd.Function):
    """Its backward pass is three products, where autograd's would be two and three solves."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, jitter: Tensor) -> Tensor:
        eye = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
        lower, failed = torch.linalg.cholesky_ex(torch.addcmul(matrix, jitter, eye))
        inverse = torch.linalg.solve_triangular(lower, eye, upper=False)
        return torch.where(failed == 0, inverse, torch.nan).contiguous()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        (inverse,) = ctx.saved_tensors
        inner = upstream @ inverse.T
        gradient = -0.5 * (inverse.T @ (inner.tril() + inner.tril(-1).T) @ inverse)
        return gradient, gradient.diagonal().sum()


_inverse_cholesky = applier(_InverseCholesky)


def whitener(z: Tensor, lengthscale: Tensor, variance: Tensor, jitter: Tensor) -> Tensor:
    """L⁻¹, where L Lᵀ = k(Z, Z) + jitter·I. It holds NaN if that is not positive definite."""
    z, lengthscale, variance = z.double(), lengthscale.double(), variance.double()
    if _native(z):
        return fused(operators.WHITENER, z, lengthscale, variance, jitter)[0]
    fixed = z.detach() - centre_of(z)
    # k(Z, Z) and its gradient are symmetric, so one side's share of dZ is taken twice.
    moving = fixed.add(z - z.detach(), alpha=2)
    kuu = fused(operators.RBF, fixed, moving, lengthscale, variance, stride_h=1, stride_w=1)[0]
    return _inverse_cholesky(kuu.flatten(1), jitter)


def spread(a: Tensor, q_diag: Tensor, q_lower: Tensor) -> Tensor:
    """|S_rᵀ a_n|² as (N, R) in float64, for float64 rows a of shape (N, M)."""
    if _native(a):
        return fused(operators.SPREAD, a.to(q_diag.dtype), q_diag, q_lower)[0].double()
    return (a @ join_factor(q_diag, q_lower).double()).square().sum(-1).T


class _SquaredNorm(torch.autograd.Function):
    """One pass over memory each way, where `square().sum()` takes two and three."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor) -> Tensor:
        return torch.linalg.vector_norm(rows, dim=1).square().sum()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * (2 * upstream)


squared_norm: Callable[[Tensor], Tensor] = applier(_SquaredNorm)
