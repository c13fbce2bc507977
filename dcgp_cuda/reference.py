"""The operators in plain PyTorch: their specification, the tests' oracle and a speed baseline.

Each function has the signature and meaning of its namesake in `dcgp_cuda.ops`.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .ops.arguments import (
    Pair,
    Patches,
    Scalar,
    absolute_jitter,
    centre_of,
    check_posterior,
    check_tensor,
    patches_like,
    patches_of,
    scalar,
)


def _unfold(x: Tensor, patches: Patches) -> Tensor:
    """(N, P, D)"""
    return functional.unfold(patches.pad(x), patches.size, stride=patches.stride).mT


def _rbf(a: Tensor, b: Tensor, lengthscale: Scalar, variance: Scalar, same: bool = False) -> Tensor:
    """k(a_i, b_j) for rows that have a common centre taken off."""
    lengthscale, variance = scalar("lengthscale", lengthscale, a), scalar("variance", variance, a)
    squared = a.square().sum(-1)[..., None] + b.square().sum(-1)[..., None, :] - 2 * a @ b.mT
    if same:
        squared = squared * (1 - torch.eye(a.shape[-2], dtype=a.dtype, device=a.device))
    return variance * torch.exp(-0.5 * squared.clamp_min(0) / lengthscale**2)


def patch_rbf(
    x: Tensor,
    z: Tensor,
    lengthscale: Scalar,
    variance: Scalar,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
) -> Tensor:
    patches = patches_like(x, z, stride, padding)
    centre = centre_of(z).expand_as(z[:1]).flatten()
    k = _rbf(_unfold(x, patches) - centre, z.flatten(1) - centre, lengthscale, variance)
    return k.mT.unflatten(2, patches.grid)


def patch_rbf_sum(
    x: Tensor,
    z: Tensor,
    w: Tensor,
    lengthscale: Scalar,
    variance: Scalar,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
) -> Tensor:
    k = patch_rbf(x, z, lengthscale, variance, stride=stride, padding=padding)
    check_tensor("w", w, x, tuple(k.shape[2:]))
    return k.flatten(2) @ w.flatten()


def patch_rbf_diag(
    x: Tensor,
    w: Tensor,
    patch_size: Pair,
    lengthscale: Scalar,
    variance: Scalar,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
) -> Tensor:
    patches = patches_of(x, patch_size, stride, padding)
    check_tensor("w", w, x, patches.grid)
    a = _unfold(x, patches)
    a = a - a.detach().mean(1, keepdim=True)
    return _rbf(a, a, lengthscale, variance, same=True) @ w.flatten() @ w.flatten()


def patch_rbf_gram(
    x: Tensor,
    x2: Tensor,
    w: Tensor,
    patch_size: Pair,
    lengthscale: Scalar,
    variance: Scalar,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
) -> Tensor:
    patches = patches_of(x, patch_size, stride, padding)
    check_tensor("x2", x2, x, ("N2", *x.shape[1:]))
    check_tensor("w", w, x, patches.grid)
    a, b = _unfold(x, patches)[:, None], _unfold(x2, patches)  # (N, 1, P, D) and (N2, P, D)
    centre = a.detach().mean(2, keepdim=True)
    return _rbf(a - centre, b - centre, lengthscale, variance) @ w.flatten() @ w.flatten()


def whitener(
    z: Tensor, lengthscale: Scalar, variance: Scalar, jitter: Scalar | None = None
) -> Tensor:
    """L⁻¹ in float64, where L Lᵀ = k(Z, Z) + jitter·I."""
    lengthscale, variance = scalar("lengthscale", lengthscale, z), scalar("variance", variance, z)
    rows = (z.double() - centre_of(z)).flatten(1)
    eye = torch.eye(len(z), dtype=torch.float64, device=z.device)
    kuu = _rbf(rows, rows, lengthscale.double(), variance.double(), same=True)
    lower = torch.linalg.cholesky(kuu + absolute_jitter(jitter, variance) * eye)
    return torch.linalg.solve_triangular(lower, eye, upper=False)


def patch_conditional(
    x: Tensor,
    z: Tensor,
    q_mu: Tensor,
    q_sqrt: Tensor,
    lengthscale: Scalar,
    variance: Scalar,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    jitter: Scalar | None = None,
) -> tuple[Tensor, Tensor]:
    k = patch_rbf(x, z, lengthscale, variance, stride=stride, padding=padding).movedim(1, -1)
    check_posterior(x, z, q_mu, q_sqrt)
    a = k @ whitener(z, lengthscale, variance, jitter).to(x.dtype).T  # (N, Ho, Wo, M)
    if q_sqrt.ndim == 2:
        spread = a.square() @ q_sqrt.square().T
    else:
        spread = torch.einsum("...i,rij->...rj", a, q_sqrt.tril()).square().sum(-1)
    var = variance - a.square().sum(-1, keepdim=True) + spread
    return (a @ q_mu.T).movedim(-1, 1), var.clamp_min(0).movedim(-1, 1)
