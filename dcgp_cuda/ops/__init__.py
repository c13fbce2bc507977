"""The fused operators. None of them builds a tensor of patches, forward or backward.

They compare patches by k(a, b) = variance · correlation(|a − b|² / lengthscale²), where `kernel`
names the correlation: see `dcgp_cuda.kernels`. The shapes use these letters:

| Letters | Sizes |
|---|---|
| N, C, H, W | Images, and the channels, rows and columns of each |
| M, h, w | Inducing patches, and the rows and columns of each |
| Ho, Wo | The rows and columns of patches in an image |
| R | Outputs, each a Gaussian process (GP) of its own |

`stride`, `padding` and `patch_size` are an int or (rows, columns), as in `conv2d`. All tensors
share one device and one dtype, float32 or float64, and all can be differentiated once. Under
autocast, float16 and bfloat16 tensors are cast to float32.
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
    by_axis,
    cast_up,
    check_batch,
    check_classes,
    check_noise,
    check_packed,
    check_posterior,
    check_prior,
    check_tensor,
    functor_index,
    pair,
    patches_like,
    patches_of,
    scalar,
)
from .functions import fused, fused_together
from .update import updater as updater


def _scalars(lengthscale: Scalar, variance: Scalar, x: Tensor) -> tuple[Tensor, Tensor]:
    return scalar("lengthscale", lengthscale, x), scalar("variance", variance, x)


def patch_rbf(
    x: Tensor,
    z: Tensor,
    lengthscale: Scalar,
    variance: Scalar,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    kernel: str = "rbf",
) -> Tensor:
    """Compare every patch of each image with every inducing patch.

    Args:
        x: The images, (N, C, H, W).
        z: The inducing patches, (M, C, h, w).
        lengthscale: A positive float or a 0-d tensor.
        variance: A positive float or a 0-d tensor.
        stride: The step from one patch to the next.
        padding: The zeros on each side of an image.
        kernel: The covariance function, such as "rbf", "matern32" or "matern52".

    Returns:
        k(z_m, patch p of image n), as (N, M, Ho, Wo).
    """
    x, z = cast_up(x, z)
    patches = patches_like(x, z, stride, padding)
    scalars = _scalars(lengthscale, variance, x)
    options = patches.padded_window | {"kernel": functor_index(kernel)}
    return fused(operators.RBF, x, z, *scalars, **options)[0]


def patch_rbf_sum(
    x: Tensor,
    z: Tensor,
    w: Tensor,
    lengthscale: Scalar,
    variance: Scalar,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    kernel: str = "rbf",
) -> Tensor:
    """Compute the covariance between each image's weighted sum and each inducing patch.

    Args:
        x: The images, (N, C, H, W).
        z: The inducing patches, (M, C, h, w).
        w: The weight of each patch, (Ho, Wo).
        lengthscale: A positive float or a 0-d tensor.
        variance: A positive float or a 0-d tensor.
        stride: The step from one patch to the next.
        padding: The zeros on each side of an image.
        kernel: The covariance function, such as "rbf", "matern32" or "matern52".

    Returns:
        Σ_p w_p k(z_m, patch p of image n), as (N, M).
    """
    x, z, w = cast_up(x, z, w)
    patches = patches_like(x, z, stride, padding)
    check_tensor("w", w, x, patches.grid)
    scalars = _scalars(lengthscale, variance, x)
    options = patches.padded_window | {"kernel": functor_index(kernel)}
    return fused(operators.SUM, x, z, w, *scalars, **options)[0]


def patch_rbf_diag(
    x: Tensor,
    w: Tensor,
    patch_size: Pair,
    lengthscale: Scalar,
    variance: Scalar,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    kernel: str = "rbf",
) -> Tensor:
    """Compute the prior variance of each image's weighted sum over its patches.

    Args:
        x: The images, (N, C, H, W).
        w: The weight of each patch, (Ho, Wo).
        patch_size: The size of a patch, (h, w).
        lengthscale: A positive float or a 0-d tensor.
        variance: A positive float or a 0-d tensor.
        stride: The step from one patch to the next.
        padding: The zeros on each side of an image.
        kernel: The covariance function, such as "rbf", "matern32" or "matern52".

    Returns:
        wᵀKw, where K is the kernel matrix of one image's patches, as (N,).
    """
    x, w = cast_up(x, w)
    patches = patches_of(x, patch_size, stride, padding)
    check_tensor("w", w, x, patches.grid)
    scalars = _scalars(lengthscale, variance, x)
    options = patches.window | {"kernel": functor_index(kernel)}
    return fused(operators.DIAG, patches.pad(x), w, *scalars, **options)[0]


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
    kernel: str = "rbf",
) -> Tensor:
    """Compute the prior covariance between the weighted sums of two batches of images.

    Args:
        x: The images, (N, C, H, W).
        x2: Other images, (N2, C, H, W).
        w: The weight of each patch, (Ho, Wo).
        patch_size: The size of a patch, (h, w).
        lengthscale: A positive float or a 0-d tensor.
        variance: A positive float or a 0-d tensor.
        stride: The step from one patch to the next.
        padding: The zeros on each side of an image.
        kernel: The covariance function, such as "rbf", "matern32" or "matern52".

    Returns:
        Σ_pq w_p w_q k(patch p of x_i, patch q of x2_j), as (N, N2).
    """
    x, x2, w = cast_up(x, x2, w)
    patches = patches_of(x, patch_size, stride, padding)
    check_tensor("x2", x2, x, ("N2", *x.shape[1:]))
    check_tensor("w", w, x, patches.grid)
    scalars = _scalars(lengthscale, variance, x)
    options = patches.window | {"kernel": functor_index(kernel)}
    return fused(operators.GRAM, patches.pad(x), patches.pad(x2), w, *scalars, **options)[0]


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
    kernel: str = "rbf",
) -> tuple[Tensor, Tensor]:
    """Compute the mean and variance of R whitened sparse GPs at every patch.

    With L Lᵀ = k(Z, Z) + jitter·I and a = L⁻¹ k(Z, patch):

        mean_r = aᵀ q_mu_r
        var_r = variance − |a|² + |S_rᵀ a|²

    Args:
        x: The images, (N, C, H, W).
        z: The inducing patches, (M, C, h, w).
        q_mu: The means of the whitened inducing values, (R, M).
        q_sqrt: The factors S of their covariances S Sᵀ. It is (R, M) standard deviations, or
            (R, M, M) of which only the lower triangle is read.
        lengthscale: A positive float or a 0-d tensor.
        variance: A positive float or a 0-d tensor.
        stride: The step from one patch to the next.
        padding: The zeros on each side of an image.
        jitter: What is added to the diagonal of k(Z, Z). None means 1e-4 · variance. If it is too
            small to make the matrix positive definite, the results are NaN.
        kernel: The covariance function, such as "rbf", "matern32" or "matern52".

    Returns:
        The mean and the variance, each (N, R, Ho, Wo).
    """
    x, z, q_mu, q_sqrt, lengthscale, variance = cast_up(x, z, q_mu, q_sqrt, lengthscale, variance)
    patches_like(x, z, stride, padding)
    check_posterior(x, z, q_mu, q_sqrt)
    q_diag, q_lower = linalg.split_factor(q_sqrt) if q_sqrt.ndim == 3 else (q_sqrt, None)
    factor = whitener(z, lengthscale, variance, jitter, kernel=kernel).to(x.dtype)
    operands = x, z, factor, q_mu, q_diag, q_lower, lengthscale, variance
    return whitened_conditional(*operands, stride=stride, padding=padding, kernel=kernel)


def whitener(
    z: Tensor,
    lengthscale: Scalar,
    variance: Scalar,
    jitter: Scalar | None = None,
    *,
    kernel: str = "rbf",
) -> Tensor:
    """Compute the inverse Cholesky factor of the inducing patches' kernel matrix.

    Args:
        z: The inducing patches, (M, C, h, w).
        lengthscale: A positive float or a 0-d tensor.
        variance: A positive float or a 0-d tensor.
        jitter: What is added to the diagonal of k(Z, Z). None means 1e-4 · variance. If it is too
            small to make the matrix positive definite, the results are NaN.
        kernel: The covariance function, such as "rbf", "matern32" or "matern52".

    Returns:
        L⁻¹, where L Lᵀ = k(Z, Z) + jitter·I. It is lower triangular, (M, M), in float64.
    """
    (z,) = cast_up(z)
    check_tensor("z", z, z, ("M", "C", "h", "w"))
    lengthscale, variance = _scalars(lengthscale, variance, z)
    added = None if jitter is None else absolute_jitter(jitter, variance)
    as_stored = [None] * 4  # the operands that `whiteners` gives instead
    operands = z.double(), added, *as_stored, lengthscale.double(), variance.double()
    return fused(operators.WHITENER, *operands, kernel=functor_index(kernel))[0]


def whiteners(priors: Sequence[Prior]) -> list[Tensor]:
    """Compute `whitener` for several layers in one call, from their parameters as stored.

    Args:
        priors: One for each layer.

    Returns:
        Each layer's L⁻¹, (M, M). It is worked out in float64, and comes in the dtype of z.
    """
    items = []
    for prior in priors:
        check_prior(prior, priors[0].z, "the first z")
        added = None if prior.jitter is None else absolute_jitter(prior.jitter, prior.z)
        positions = prior.locations, prior.log_position_lengthscale
        operands = prior.z, added, prior.log_lengthscale, prior.log_variance, *positions
        options = {"rounded": int(prior.rounded), "kernel": functor_index(prior.kernel)}
        items.append((operands, options))
    return fused_together(operators.WHITENER, items) if items else []


def kl(posteriors: Sequence[Posterior]) -> Tensor:
    """Compute the KL divergence of one or more layers' whitened posteriors from their priors.

    Args:
        posteriors: Each layer's q_mu, log_q_diag and raw_q_lower, as `hidden_layer` takes them.

    Returns:
        The sum of KL[N(q_mu_r, S_r S_rᵀ) ‖ N(0, I)] over all layers and outputs, 0-d.
    """
    for q_mu, log_q_diag, raw_q_lower in posteriors:
        check_tensor("q_mu", q_mu, posteriors[0][0], ("R", "M"), "the first q_mu")
        r, m = q_mu.shape
        check_tensor("log_q_diag", log_q_diag, q_mu, (r, m), "q_mu")
        if raw_q_lower is not None:
            check_tensor("raw_q_lower", raw_q_lower, q_mu, (r, m * (m - 1) // 2), "q_mu")
    items = [(each, {"out": int(i == 0)}) for i, each in enumerate(posteriors)]
    return fused_together(operators.KL, items)[0]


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
    kernel: str = "rbf",
) -> tuple[Tensor, Tensor]:
    """Compute `patch_conditional` from an L⁻¹ that the caller keeps, and S in packed form.

    Args:
        x: The images, (N, C, H, W).
        z: The inducing patches, (M, C, h, w).
        factor: L⁻¹ from `whitener` or `whiteners`, (M, M), in the dtype of x.
        q_mu: The means of the whitened inducing values, (R, M).
        q_diag: The diagonal of S, (R, M).
        q_lower: What lies below it, row by row, (R, M(M − 1)/2). None if S is diagonal.
        lengthscale: A positive float or a 0-d tensor.
        variance: A positive float or a 0-d tensor.
        stride: The step from one patch to the next.
        padding: The zeros on each side of an image.
        kernel: The covariance function, such as "rbf", "matern32" or "matern52".

    Returns:
        The mean and the variance, each (N, R, Ho, Wo).
    """
    x, z, factor, q_mu, q_diag, q_lower = cast_up(x, z, factor, q_mu, q_diag, q_lower)
    patches = patches_like(x, z, stride, padding)
    check_packed(x, z, factor, q_mu, q_diag, q_lower)
    lengthscale, variance = _scalars(lengthscale, variance, x)
    operands = x, z, lengthscale, variance, factor, q_mu, q_diag, q_lower
    options = patches.padded_window | {"kernel": functor_index(kernel)}
    mean, var = fused(operators.CONDITIONAL, *operands, **options)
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
    noise: Tensor | None,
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
    kernel: str = "rbf",
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Sample a hidden layer's output, which is the next layer's input.

    The steps are the conditional at every patch, the linear mean, average pooling into Hc × Wc
    cells, sampling, max pooling into Hb × Wb blocks, and batch normalisation. Cells and blocks at
    the far edges may be partial. `noise`, `mean_filter` and running statistics get no gradient.

    Args:
        x: The images, (N, C, H, W).
        z: The inducing patches, (M, C, h, w).
        factor: L⁻¹ from `whitener` or `whiteners`, (M, M), in the dtype of x.
        q_mu: The means of the whitened inducing values, (R, M).
        log_q_diag: The logarithm of the diagonal of S, (R, M).
        raw_q_lower: Ten times what lies below it, row by row, (R, M(M − 1)/2). None if S is
            diagonal.
        log_lengthscale: The logarithm of the lengthscale, 0-d.
        log_variance: The logarithm of the kernel's variance, 0-d.
        noise: Standard normal numbers, (groups, R, Hc, Wc), of which each row serves an equal run
            of consecutive samples. Or a key, (2,) in [0, 1), from which the kernels make them.
            None passes the means on in place of samples, which takes less work.
        mean_filter: The weights of a convolution that is added to the mean, (R, C, h, w).
        stride: The step from one patch to the next.
        padding: The zeros on each side of an image.
        pool: The patches in a cell, whose values are averaged.
        max_pool: The cells in a block, whose largest sample is taken.
        draws: The number of samples for each image.
        normalise: True normalises by the batch's own statistics, and a pair of (R,) tensors by
            that mean and variance. False leaves the samples as they are.
        rounded: Whether x and z are rounded to bfloat16 first, which some hardware multiplies
            faster.
        level: Whether to return the cells' variance.
        kernel: The covariance function, such as "rbf", "matern32" or "matern52".

    Returns:
        Three values, of which only the first has a gradient:

        - The samples, (draws · N, R, Hb, Wb).
        - The batch's mean and unbiased variance, (2, R), if `normalise` is True, or None.
        - The cells' variance, averaged over the outputs, (N, Hc, Wc), with `level`, or None.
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
    means = noise is None
    noise = x.new_zeros(1, r, *cells) if noise is None else noise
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
        **by_axis(stride=patches.stride, pad=patches.padding, pool=cell, max=block),
        draws=draws,
        by_batch=int(by_batch),
        rounded=int(rounded),
        statistics=int(by_batch),
        level=int(level),
        means=int(means),
        kernel=functor_index(kernel),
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
    """Augment and standardise raw images, for a model's input.

    The steps are mirroring, shifting, standardising, whitening and cutting a square out. Shifting
    and whitening repeat the image's edge.

    Args:
        pixels: The images, (N, C, H, W), in uint8 or real. Only they get a gradient.
        mean: What is taken off each channel, (C, 1, 1).
        std: What each channel is then divided by, (C, 1, 1).
        zca: A whitening filter (ZCA, zero-phase component analysis), (C, C, 5, 5).
        moves: The shifts, (2, N, 1) in int64. Pixel (i, j) of image n is read from
            (i + moves[0, n], j + moves[1, n]).
        flips: (N, 1). An image is mirrored left to right where this is under 0.5.
        cuts: The centre of the square that becomes zero, (2, N), as fractions of the height and
            the width.
        cutout: The side of that square, in pixels.

    Returns:
        The images, (N, C, H, W), in the dtype of `mean`.
    """
    check_batch(pixels, mean, std, zca, moves, flips, cuts)
    given = (None, pixels) if pixels.dtype == torch.uint8 else (pixels.to(mean.dtype), None)
    return fused(operators.BATCH, *given, mean, std, zca, moves, flips, cuts, cutout=cutout)[0]


def softmax_log_prob(
    mean: Tensor, var: Tensor, y: Tensor, noise: Tensor, smoothing: float = 0.0
) -> Tensor:
    """Estimate the expected log-likelihood of labels under a softmax, by Monte Carlo.

    Args:
        mean: The means of f, (draws, N, R), with R classes.
        var: Their variances, (draws, N, R).
        y: The labels, (N,) in int64. One that is no class's gives NaN.
        noise: Standard normal numbers, (pairs, draws, N, R). Each is used with both signs.
        smoothing: The fraction of a label that is spread evenly over the classes.

    Returns:
        The average of log softmax(f)_y over f = mean ± √(var + 1e-10) · noise, as (draws, N).
    """
    check_classes(mean, var, y, "noise", noise, ("pairs", *mean.shape))
    return fused(operators.SOFTMAX, mean, var, y, noise, smoothing=smoothing)[0]


def softmax_moments(mean: Tensor, var: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Estimate the expected class probabilities and their entropy, by Monte Carlo.

    Args:
        mean: The means of f, (draws, N, R), with R classes.
        var: Their variances, (draws, N, R).
        noise: Standard normal numbers, (draws, R, points), which all N rows share.

    Returns:
        The averages of softmax(f), (draws, N, R), and of its entropy, (draws, N), over
        f = mean + √(var + 1e-10) · noise.
    """
    check_classes(mean, var, None, "noise", noise, (*mean.shape[::2], "points"))
    probs, entropy = fused(operators.SOFTMAX_MOMENTS, mean, var, noise)
    return probs, entropy


def robust_max_log_prob(
    mean: Tensor, var: Tensor, y: Tensor, quadrature: Tensor, epsilon: float
) -> Tensor:
    """Compute the expected log-likelihood of labels under the robust max, by quadrature.

    Args:
        mean: The means of f, (draws, N, R), with R classes.
        var: Their variances, (draws, N, R).
        y: The labels, (N,) in int64. One that is no class's gives NaN.
        quadrature: The nodes and the weights for a standard normal, (2, points).
        epsilon: The class with the largest f has probability 1 − epsilon. The rest share epsilon.

    Returns:
        E[log p(y | f)], as (draws, N).
    """
    check_classes(mean, var, y, "quadrature", quadrature, (2, "points"))
    return fused(operators.ROBUST_MAX, mean, var, y, quadrature, smoothing=epsilon)[0]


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
    log_position_lengthscale: Tensor | None = None,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    kernel: str = "rbf",
) -> tuple[Tensor, Tensor]:
    """Compute the last layer's moments: those of R GPs' weighted sums over an image's patches.

    Args:
        x: The images, (N, C, H, W).
        z: The inducing patches, (M, C, h, w).
        factor: L⁻¹ from `whitener` or `whiteners`, (M, M), in the dtype of x.
        q_mu: The means of the whitened inducing values, (R, M).
        log_q_diag: The logarithm of the diagonal of S, (R, M).
        raw_q_lower: Ten times what lies below it, row by row, (R, M(M − 1)/2).
        log_lengthscale: The logarithm of the lengthscale, 0-d.
        log_variance: The logarithm of the kernel's variance, 0-d.
        raw_w: The patches' weights times their number, (Ho, Wo).
        locations: The inducing patches' positions, (M, 2), where an image's patches span −1 to 1.
            With them, positions join the distance between patches.
        log_position_lengthscale: The logarithm of the positions' lengthscale, 0-d.
        stride: The step from one patch to the next.
        padding: The zeros on each side of an image.
        kernel: The covariance function, such as "rbf", "matern32" or "matern52".

    Returns:
        The mean and the variance, each (N, R).
    """
    (x,) = cast_up(x)
    patches = patches_like(x, z, stride, padding)
    if raw_q_lower is None or log_lengthscale is None:
        raise TypeError("raw_q_lower and log_lengthscale must be tensors; found None")
    check_packed(x, z, factor, q_mu, log_q_diag, raw_q_lower)
    positions = locations, log_position_lengthscale
    check_prior(Prior(z, log_lengthscale, log_variance, None, *positions), x)
    check_tensor("w", raw_w, x, patches.grid)
    stored = q_mu, log_q_diag, raw_q_lower, log_lengthscale, log_variance, raw_w
    operands = patches.pad(x), z, factor, *stored, *positions
    options = patches.window | {"kernel": functor_index(kernel)}
    mean, var = fused(operators.HEAD, *operands, **options)
    return mean, var
