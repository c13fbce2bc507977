"""The fused operators. None of them builds a tensor of patches, forward or backward.

The kernel is k(a, b) = variance · exp(−|a − b|² / 2·lengthscale²), between patches.

    x: (N, C, H, W)    z: (M, C, h, w)    w: (Ho, Wo)
    lengthscale, variance: 0-d tensors or floats
    stride, padding (with zeros), patch_size: an int or (rows, columns), as in conv2d

All tensors share one device and one dtype, float32 or float64, and all are differentiable once.
Under autocast, float16 and bfloat16 tensors are cast to float32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import linalg, operators
from .arguments import (
    Pair,
    Posterior,
    Prior,
    Scalar,
    absolute_jitter,
    bits,
    cast_up,
    check_batch,
    check_classes,
    check_noise,
    check_packed,
    check_posterior,
    check_prior,
    check_tensor,
    pair,
    patches_like,
    patches_of,
    scalar,
    sides,
)
from .functions import fused, together
from .update import updater as updater


def _kernel(lengthscale: Scalar, variance: Scalar, x: Tensor) -> tuple[Tensor, Tensor]:
    return scalar("lengthscale", lengthscale, x), scalar("variance", variance, x)


def patch_rbf(
    x: Tensor,
    z: Tensor,
    lengthscale: Scalar,
    variance: Scalar,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
) -> Tensor:
    """k(z_m, patch p of x_n), as (N, M, Ho, Wo)."""
    x, z = cast_up(x, z)
    patches = patches_like(x, z, stride, padding)
    kernel = _kernel(lengthscale, variance, x)
    return fused(operators.RBF, x, z, *kernel, **patches.padded_window)[0]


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
    """Σ_p w_p k(z_m, patch p of x_n), as (N, M)."""
    x, z, w = cast_up(x, z, w)
    patches = patches_like(x, z, stride, padding)
    check_tensor("w", w, x, patches.grid)
    kernel = _kernel(lengthscale, variance, x)
    return fused(operators.SUM, x, z, w, *kernel, **patches.padded_window)[0]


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
    """wᵀKw, with K the kernel matrix of one image's patches, as (N,)."""
    x, w = cast_up(x, w)
    patches = patches_of(x, patch_size, stride, padding)
    check_tensor("w", w, x, patches.grid)
    kernel = _kernel(lengthscale, variance, x)
    return fused(operators.DIAG, patches.pad(x), w, *kernel, **patches.window)[0]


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
    """Σ_pq w_p w_q k(patch p of x_n, patch q of x2_n'), as (N, N2)."""
    x, x2, w = cast_up(x, x2, w)
    patches = patches_of(x, patch_size, stride, padding)
    check_tensor("x2", x2, x, ("N2", *x.shape[1:]))
    check_tensor("w", w, x, patches.grid)
    kernel = _kernel(lengthscale, variance, x)
    return fused(operators.GRAM, patches.pad(x), patches.pad(x2), w, *kernel, **patches.window)[0]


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
    """The mean and variance of R whitened sparse GPs at every patch, each (N, R, Ho, Wo).

    With L Lᵀ = k(Z, Z) + jitter·I and a = L⁻¹ k(Z, patch):

        mean_r = aᵀ q_mu_r        var_r = variance − |a|² + |S_rᵀ a|²

    q_mu is (R, M). q_sqrt holds S: (R, M) standard deviations, or (R, M, M) of which only the
    lower triangle is read. jitter is absolute; None stands for 1e-4 · variance. If it is too small
    to make the matrix positive definite, the results are NaN.
    """
    x, z, q_mu, q_sqrt, lengthscale, variance = cast_up(x, z, q_mu, q_sqrt, lengthscale, variance)
    patches_like(x, z, stride, padding)
    check_posterior(x, z, q_mu, q_sqrt)
    q_diag, q_lower = linalg.split_factor(q_sqrt) if q_sqrt.ndim == 3 else (q_sqrt, None)
    factor = whitener(z, lengthscale, variance, jitter).to(x.dtype)
    return whitened_conditional(
        x, z, factor, q_mu, q_diag, q_lower, lengthscale, variance, stride=stride, padding=padding
    )


def whitener(
    z: Tensor, lengthscale: Scalar, variance: Scalar, jitter: Scalar | None = None
) -> Tensor:
    """L⁻¹ as (M, M) in float64, where L Lᵀ = k(Z, Z) + jitter·I."""
    (z,) = cast_up(z)
    check_tensor("z", z, z, ("M", "C", "h", "w"))
    lengthscale, variance = _kernel(lengthscale, variance, z)
    added = None if jitter is None else absolute_jitter(jitter, variance)
    stored, kernel = [None] * 4, (lengthscale.double(), variance.double())
    return fused(operators.WHITENER, z.double(), added, *stored, *kernel)[0]


def whiteners(priors: Sequence[Prior]) -> list[Tensor]:
    """Several layers' L⁻¹ at once. They are worked out in float64, and come in z's dtype."""
    calls = []
    for prior in priors:
        check_prior(prior, priors[0].z, "the first z")
        z, log_lengthscale, log_variance, jitter, locations, log_reach, rounded = prior
        added = None if jitter is None else absolute_jitter(jitter, z)
        operands = z, added, log_lengthscale, log_variance, locations, log_reach
        calls.append((operands, {"rounded": int(rounded)}))
    return together(operators.WHITENER, calls) if calls else []


def kl(posteriors: Sequence[Posterior]) -> Tensor:
    """Σ KL[N(q_mu_r, S_r S_rᵀ) ‖ N(0, I)] over one or more layers' outputs, as a 0-d tensor."""
    for q_mu, log_q_diag, raw_q_lower in posteriors:
        check_tensor("q_mu", q_mu, posteriors[0][0], ("R", "M"), "the first q_mu")
        r, m = q_mu.shape
        check_tensor("log_q_diag", log_q_diag, q_mu, (r, m), "q_mu")
        if raw_q_lower is not None:
            check_tensor("raw_q_lower", raw_q_lower, q_mu, (r, m * (m - 1) // 2), "q_mu")
    calls = [(each, {"out": int(i == 0)}) for i, each in enumerate(posteriors)]
    return together(operators.KL, calls)[0]


def whitened_conditional(
    x: Tensor,
    z: Tensor,
    factor: Tensor,
    q_mu: Tensor,
    q_diag: Tensor,
    q_lower: Tensor | None,
    lengthscale: Scalar,
    variance: Scalar,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
) -> tuple[Tensor, Tensor]:
    """`patch_conditional` for a caller that keeps L⁻¹, and S in packed form.

    factor is `whitener`'s lower-triangular result in x's dtype. q_diag (R, M) is the diagonal of S,
    and q_lower (R, M(M − 1)/2) is what lies below it, row by row, or None if S is diagonal.
    """
    x, z, factor, q_mu, q_diag, q_lower = cast_up(x, z, factor, q_mu, q_diag, q_lower)
    patches = patches_like(x, z, stride, padding)
    check_packed(x, z, factor, q_mu, q_diag, q_lower)
    lengthscale, variance = _kernel(lengthscale, variance, x)
    operands = x, z, lengthscale, variance, factor, q_mu, q_diag, q_lower
    mean, var = fused(operators.CONDITIONAL, *operands, **patches.padded_window)
    return mean, var


def hidden_layer(
    x: Tensor,
    z: Tensor,
    factor: Tensor,
    q_mu: Tensor,
    log_q_diag: Tensor,
    raw_q_lower: Tensor | None,
    log_lengthscale: Tensor,
    log_variance: Tensor,
    noise: Tensor,
    *,
    mean_filter: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    pool: Pair = 1,
    max_pool: Pair = 1,
    draws: int = 1,
    normalise: tuple[Tensor, Tensor] | bool = False,
    rounded: bool = False,
    level: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A hidden layer, from its input to the next layer's, which is (draws · N, R, Hb, Wb).

    The parameters are as `HiddenLayer` stores them. noise is (groups, R, Hc, Wc) for the pooled
    cells, or a key of two numbers in [0, 1). normalise is True, for the batch's own statistics, or
    the running mean and variance. The second result is the batch's mean and variance as (2, R), if
    normalise is True. The third is the cells' mean variance as (N, Hc, Wc), with `level`. Neither
    has a gradient, nor have noise, mean_filter and the running statistics.
    """
    (x,) = cast_up(x)
    patches = patches_like(x, z, stride, padding)
    check_packed(x, z, factor, q_mu, log_q_diag, raw_q_lower)
    check_tensor("log_lengthscale", log_lengthscale, x, ())
    check_tensor("log_variance", log_variance, x, ())
    r, cell, block = q_mu.shape[0], pair("pool", pool, 1), pair("max_pool", max_pool, 1)
    if draws < 1:
        raise ValueError(f"draws must be at least 1; found {draws}")
    cells = [-(-count // side) for count, side in zip(patches.grid, cell, strict=True)]
    check_noise(noise, x, draws * x.shape[0], (r, *cells))
    if mean_filter is not None:
        check_tensor("mean_filter", mean_filter, x, (r, *z.shape[1:]))
    running = () if isinstance(normalise, bool) else normalise
    for statistic in running:
        check_tensor("a running statistic", statistic, x, (r,))
    by_batch = normalise is True
    results = fused(
        operators.LAYER,
        *(x, z, factor, q_mu, log_q_diag, raw_q_lower, log_lengthscale, log_variance, mean_filter),
        *((None, noise) if noise.ndim == 1 else (noise, None)),
        *running,
        **sides(stride=patches.stride, pad=patches.padding, pool=cell, max=block),
        draws=draws,
        by_batch=int(by_batch),
        rounded=int(rounded),
        statistics=int(by_batch),
        level=int(level),
    )
    return results[0], results[1] if by_batch else None, results[-1] if level else None


def prepare_batch(
    pixels: Tensor,
    mean: Tensor,
    std: Tensor,
    zca: Tensor | None = None,
    moves: Tensor | None = None,
    flips: Tensor | None = None,
    cuts: Tensor | None = None,
    cutout: int = 0,
) -> Tensor:
    """Raw (N, C, H, W) pixels as a model's input, in mean's dtype. Only they have a gradient.

    Result (i, j) of image n is pixel (i + moves[0, n], j + moves[1, n]), or the nearest there is,
    of the image or, where flips[n] < 0.5, of its mirror image. It is standardised by mean and std,
    both (C, 1, 1), and filtered by zca, (C, C, 5, 5), with the edge repeated. Last, a square of
    side `cutout` becomes zero. Its centre is at cuts[:, n], as shares of the height and the width.
    """
    check_batch(pixels, mean, std, zca, moves, flips, cuts)
    given = (None, pixels) if pixels.dtype == torch.uint8 else (pixels.to(mean.dtype), None)
    return fused(operators.BATCH, *given, mean, std, zca, moves, flips, cuts, cutout=cutout)[0]


def softmax_log_prob(
    mean: Tensor, var: Tensor, y: Tensor, noise: Tensor, smoothing: float = 0.0
) -> Tensor:
    """The average of log softmax(f)_y over f = mean ± √(var + 1e-10) · noise, as (draws, N).

    mean and var are (draws, N, R), y is (N,), and noise is (pairs, draws, N, R). That share of a
    label which is `smoothing` is spread evenly. A label that is no class's gives NaN.
    """
    check_classes(mean, var, y, "noise", noise, ("pairs", *mean.shape))
    return fused(operators.SOFTMAX, mean, var, y, noise, **bits(share=smoothing))[0]


def softmax_moments(mean: Tensor, var: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The averages of softmax(f), as (draws, N, R), and of its entropy, as (draws, N).

    f is mean + √(var + 1e-10) · noise, and all rows of a draw share its noise, (draws, R, points).
    """
    check_classes(mean, var, None, "noise", noise, (*mean.shape[::2], "points"))
    probs, entropy = fused(operators.SOFTMAX_MOMENTS, mean, var, noise)
    return probs, entropy


def robust_max_log_prob(
    mean: Tensor, var: Tensor, y: Tensor, quadrature: Tensor, epsilon: float
) -> Tensor:
    """As `softmax_log_prob`, where the class with the largest f has probability 1 − epsilon.

    quadrature is (2, points): the nodes and weights for a standard normal.
    """
    check_classes(mean, var, y, "quadrature", quadrature, (2, "points"))
    return fused(operators.ROBUST_MAX, mean, var, y, quadrature, **bits(share=epsilon))[0]


def output_layer(
    x: Tensor,
    z: Tensor,
    factor: Tensor,
    q_mu: Tensor,
    log_q_diag: Tensor,
    raw_q_lower: Tensor,
    log_lengthscale: Tensor,
    log_variance: Tensor,
    raw_w: Tensor,
    locations: Tensor | None = None,
    log_reach: Tensor | None = None,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
) -> tuple[Tensor, Tensor]:
    """The mean and variance of R weighted sums over an image's patches, both (N, R).

    The parameters are as `OutputLayer` stores them, and factor is their L⁻¹ from `whiteners`.
    """
    (x,) = cast_up(x)
    patches = patches_like(x, z, stride, padding)
    if raw_q_lower is None or log_lengthscale is None:
        raise TypeError("raw_q_lower and log_lengthscale must be tensors; found None")
    check_packed(x, z, factor, q_mu, log_q_diag, raw_q_lower)
    check_prior(Prior(z, log_lengthscale, log_variance, None, locations, log_reach), x)
    check_tensor("w", raw_w, x, patches.grid)
    stored = q_mu, log_q_diag, raw_q_lower, log_lengthscale, log_variance, raw_w
    operands = patches.pad(x), z, factor, *stored, locations, log_reach
    mean, var = fused(operators.HEAD, *operands, **patches.window)
    return mean, var
