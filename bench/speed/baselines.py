"""The operators and the model without fused kernels, written for speed.

Scales and norms are folded into the products, nothing is clamped or centred, and wᵀKw is summed
without a second copy of K. As in the fused code, the M×M algebra is in float64.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dcgp_cuda import DeepConvGP, reference
from dcgp_cuda.models import layers

Pair = tuple[int, int]


def _correlation(a: Tensor, b: Tensor) -> Tensor:
    """exp(−|a_i − b_j|² / 2) as one product: each side gains two columns that bring the norms."""
    half_a, half_b = (-0.5 * rows.square().sum(-1, keepdim=True) for rows in (a, b))
    left = torch.cat([a, half_a, torch.ones_like(half_a)], -1)
    return (left @ torch.cat([b, torch.ones_like(half_b), half_b], -1).mT).exp()


def _patches(x: Tensor, size: Sequence[int], stride: Pair) -> Tensor:
    """(N, P, D)"""
    if x.is_cuda:  # there `functional.unfold` launches a kernel for each image
        windows = x.unfold(2, size[0], stride[0]).unfold(3, size[1], stride[1])
        return windows.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
    return functional.unfold(x, tuple(size), stride=stride).mT


def _unfolded(x: Tensor, z: Tensor, lengthscale: Tensor, stride: Pair) -> Tensor:
    return _correlation(_patches(x / lengthscale, z.shape[2:], stride), z.flatten(1) / lengthscale)


def _convolved(x: Tensor, z: Tensor, lengthscale: Tensor, stride: Pair) -> Tensor:
    x, z = x / lengthscale, z / lengthscale
    norms = 0.5 * x.square().sum(1, keepdim=True)
    for axis in 2, 3:  # as fast as avg_pool2d, which takes torch.compile 20 s a shape
        norms = norms.unfold(axis, z.shape[axis], stride[axis - 2]).sum(-1)
    x, filters = (each.to(memory_format=torch.channels_last) for each in (x, z))
    dots = functional.conv2d(x, filters, -0.5 * z.square().sum((1, 2, 3)), stride)
    return (dots - norms).exp().permute(0, 2, 3, 1).flatten(1, 2)


def whitener(z: Tensor, lengthscale: Tensor, variance: Tensor) -> Tensor:
    rows = z.flatten(1).double() / lengthscale
    eye = torch.eye(len(z), dtype=torch.float64, device=z.device)
    lower = torch.linalg.cholesky_ex(_correlation(rows, rows).add(eye, alpha=1e-4))[0]
    return torch.linalg.solve_triangular(lower, eye, upper=False) * variance.double().rsqrt()


def _rbf(form, x, z, lengthscale, variance, stride) -> Tensor:
    return variance * form(x, z, lengthscale, stride)


def _sum(form, x, z, w, lengthscale, variance, stride) -> Tensor:
    return (variance * w.flatten()) @ form(x, z, lengthscale, stride)


def _diag(x, w, size, lengthscale, variance, stride) -> Tensor:
    a = _patches(x / lengthscale, size, stride)
    return variance * (_correlation(a, a) @ w.flatten() @ w.flatten())


def _gram(x, x2, w, size, lengthscale, variance, stride) -> Tensor:
    a, b = (_patches(each / lengthscale, size, stride).flatten(0, 1) for each in (x, x2))
    summed = _correlation(a, b).view(len(x), -1, len(x2), w.numel()) @ w.flatten()
    return variance * (w.flatten() @ summed)


def _spread(a: Tensor, q_sqrt: Tensor) -> Tensor:
    """|S_rᵀ a|² − |a|², as (..., R)."""
    if q_sqrt.ndim == 2:
        return a.square() @ (q_sqrt.square() - 1).T
    moved = (a @ q_sqrt.transpose(0, 1).flatten(1)).unflatten(-1, q_sqrt.shape[:2])
    return moved.square().sum(-1) - a.square().sum(-1, keepdim=True)


def _conditional(form, x, z, factor, q_mu, q_sqrt, lengthscale, variance, stride):
    a = form(x, z, lengthscale, stride) @ (variance * factor).to(x.dtype).T
    return a @ q_mu.T, variance + _spread(a, q_sqrt)


def _factor_and_kl(q_mu: Tensor, log_q_diag: Tensor, raw: Tensor | None) -> tuple[Tensor, Tensor]:
    q_sqrt = log_q_diag.exp()
    if raw is not None:
        q_sqrt = torch.add(q_sqrt.diag_embed(), raw.tril(-1), alpha=layers.OFF_DIAGONAL_SCALE)
    return q_sqrt, 0.5 * ((q_mu.square() - 1 - 2 * log_q_diag).sum() + q_sqrt.square().sum())


class Operators:
    """The functions of `dcgp_cuda.ops`, without padding. `form` is "unfold" or "conv2d".

    The two forms differ in k(Z, patches) alone: patch against patch has no conv2d form.
    """

    def __init__(self, form: str, compiled: bool = False) -> None:
        self.form = {"unfold": _unfolded, "conv2d": _convolved}[form]
        self.run = (
            (lambda f: torch.compile(f, dynamic=False, fullgraph=True))
            if compiled
            else (lambda f: f)
        )

    @staticmethod
    def _as_images(rows: Tensor, x: Tensor, z: Tensor, stride: Pair) -> Tensor:
        return rows.mT.unflatten(2, ((x.shape[2] - z.shape[2]) // stride[0] + 1, -1))

    def patch_rbf(self, x, z, lengthscale, variance, stride, padding=0) -> Tensor:
        k = self.run(_rbf)(self.form, x, z, lengthscale, variance, stride)
        return self._as_images(k, x, z, stride)

    def patch_rbf_sum(self, x, z, w, lengthscale, variance, stride, padding=0) -> Tensor:
        return self.run(_sum)(self.form, x, z, w, lengthscale, variance, stride)

    def patch_rbf_diag(self, x, w, patch_size, lengthscale, variance, stride, padding=0) -> Tensor:
        return self.run(_diag)(x, w, patch_size, lengthscale, variance, stride)

    def patch_rbf_gram(self, x, x2, w, patch_size, lengthscale, variance, stride, padding=0):
        return self.run(_gram)(x, x2, w, patch_size, lengthscale, variance, stride)

    def conditional(self, x, z, factor, q_mu, q_sqrt, lengthscale, variance, stride):
        operands = x, z, factor, q_mu, q_sqrt, lengthscale, variance, stride
        moments = self.run(_conditional)(self.form, *operands)
        return tuple(self._as_images(moment, x, z, stride) for moment in moments)

    def patch_conditional(self, x, z, q_mu, q_sqrt, lengthscale, variance, stride, padding=0):
        factor, q_sqrt = (
            whitener(z, lengthscale, variance),
            q_sqrt.tril() if q_sqrt.ndim == 3 else q_sqrt,
        )
        return self.conditional(x, z, factor, q_mu, q_sqrt, lengthscale, variance, stride)


class Model(DeepConvGP):
    """A copy of a model that has no padding, pooling, mean or positions. Each S is stored dense."""

    def __init__(self, model: DeepConvGP, operators: Operators) -> None:
        model = copy.deepcopy(model)
        super().__init__(list(model.hidden), model.output, model.likelihood)
        self.operators = operators
        for layer in self.layers:
            if layer.raw_q_lower is not None:
                dense = layer.q_sqrt.detach().tril(-1) / layers.OFF_DIAGONAL_SCALE
                layer.raw_q_lower = nn.Parameter(dense)

    def whiteners(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """All that does not depend on the batch: each layer's L⁻¹, S and KL."""
        posterior = self.operators.run(_factor_and_kl)
        return [
            (
                whitener(layer.z, layer.lengthscale, layer.variance),
                *posterior(layer.q_mu, layer.log_q_diag, layer.raw_q_lower),
            )
            for layer in self.layers
        ]

    def forward(self, x, samples, whiteners, seed=None) -> tuple[Tensor, Tensor]:
        n, ops = len(x), self.operators
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        for layer, (factor, q_sqrt, _) in zip(self.hidden, whiteners, strict=False):
            kernel = layer.lengthscale, layer.variance, layer.stride
            moments = ops.conditional(x, layer.z, factor, layer.q_mu, q_sqrt, *kernel)
            mean, var = (moment.unflatten(0, (-1, n)) for moment in moments)
            if generator is None:
                noise = torch.randn(samples, *mean.shape[1:], device=x.device)
            else:
                noise = torch.randn(samples, 1, *mean.shape[2:], generator=generator)
            x = reference.pooled_draw(mean, var, noise.to(mean), layer.max_pool).flatten(0, 1)
            x = (layer.normalise(x, by_batch=False) if layer.normalise else x).contiguous()
        layer, (factor, q_sqrt, _) = self.output, whiteners[-1]
        kernel = layer.lengthscale, layer.variance, layer.stride
        k = ops.patch_rbf_sum(x, layer.z, layer.w, *kernel)
        prior = ops.patch_rbf_diag(x, layer.w, tuple(layer.z.shape[2:]), *kernel)
        a = (k.double() @ factor.T).to(x.dtype)
        var = (prior[:, None] + _spread(a, q_sqrt)).clamp_min(0)
        return (a @ layer.q_mu.T).unflatten(0, (-1, n)), var.unflatten(0, (-1, n))

    def elbo(self, x: Tensor, y: Tensor, num_data: int, samples: int, kl_weight: float) -> Tensor:
        shared = self.whiteners()
        expected = self.likelihood.expected_log_prob(*self(x, samples, shared), y)
        return num_data * expected.mean() - kl_weight * sum(kl for *_, kl in shared)
