"""The operators in plain PyTorch: their specification, the tests' oracle and a speed baseline.

A function with a namesake in `dcgp_cuda.ops` has the same arguments and results, which are
described there. Unlike those, these have second derivatives and forward mode.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import kernels
from .ops import linalg
from .ops.arguments import (
    Pair,
    Patches,
    Posterior,
    Prior,
    Scalar,
    absolute_jitter,
    centre_of,
    check_batch,
    check_classes,
    check_packed,
    check_posterior,
    check_tensor,
    pair,
    patches_like,
    patches_of,
    scalar,
)
from .ops.update import DECAY_SHARE, Clock, ParameterGroup, ParameterState, Update

_NORMALISATION_FLOOR = 1e-8  # added to the variance in batch normalisation


def _unfold(x: Tensor, patches: Patches) -> Tensor:
    """Cut the images into patches: (N, Ho · Wo, C · h · w)."""
    (height, width), (down, across) = patches.size, patches.stride
    windows = patches.pad(x).unfold(2, height, down).unfold(3, width, across)
    return windows.movedim(1, 3).flatten(3).flatten(1, 2)  # from (N, C, Ho, Wo, h, w)


def _covariance(
    kernel: str, a: Tensor, b: Tensor, lengthscale: Scalar, variance: Scalar, same: bool = False
) -> Tensor:
    """Compute k(a_i, b_j) for rows that have a common centre taken off. `same` says that a is b."""
    lengthscale, variance = scalar("lengthscale", lengthscale, a), scalar("variance", variance, a)
    squared = a.square().sum(-1)[..., None] + b.square().sum(-1)[..., None, :] - 2 * a @ b.mT
    if same:
        squared = squared * (1 - torch.eye(a.shape[-2], dtype=a.dtype, device=a.device))
    return variance * kernels.named(kernel).correlation(squared.clamp_min(0) / lengthscale**2)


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
    """Compute k between patches and inducing patches. See `ops.patch_rbf`."""
    patches = patches_like(x, z, stride, padding)
    centre = centre_of(z).expand_as(z[:1]).flatten()
    k = _covariance(
        kernel, _unfold(x, patches) - centre, z.flatten(1) - centre, lengthscale, variance
    )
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
    kernel: str = "rbf",
) -> Tensor:
    """Compute weighted sums of k over each image's patches. See `ops.patch_rbf_sum`."""
    k = patch_rbf(x, z, lengthscale, variance, stride=stride, padding=padding, kernel=kernel)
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
    kernel: str = "rbf",
) -> Tensor:
    """Compute wᵀKw over each image's patches. See `ops.patch_rbf_diag`."""
    patches = patches_of(x, patch_size, stride, padding)
    check_tensor("w", w, x, patches.grid)
    a = _unfold(x, patches)
    a = a - a.detach().mean(1, keepdim=True)
    return _covariance(kernel, a, a, lengthscale, variance, same=True) @ w.flatten() @ w.flatten()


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
    """Compute wᵀKw between two batches of images. See `ops.patch_rbf_gram`."""
    patches = patches_of(x, patch_size, stride, padding)
    check_tensor("x2", x2, x, ("N2", *x.shape[1:]))
    check_tensor("w", w, x, patches.grid)
    a, b = _unfold(x, patches)[:, None], _unfold(x2, patches)  # (N, 1, P, D) and (N2, P, D)
    centre = a.detach().mean(2, keepdim=True)
    return (
        _covariance(kernel, a - centre, b - centre, lengthscale, variance)
        @ w.flatten()
        @ w.flatten()
    )


def whitener(
    z: Tensor,
    lengthscale: Scalar,
    variance: Scalar,
    jitter: Scalar | None = None,
    *,
    kernel: str = "rbf",
) -> Tensor:
    """Compute L⁻¹, where L Lᵀ = k(Z, Z) + jitter·I. See `ops.whitener`."""
    lengthscale, variance = scalar("lengthscale", lengthscale, z), scalar("variance", variance, z)
    rows = (z.double() - centre_of(z)).flatten(1)
    eye = torch.eye(len(z), dtype=torch.float64, device=z.device)
    kuu = _covariance(kernel, rows, rows, lengthscale.double(), variance.double(), same=True)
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
    kernel: str = "rbf",
) -> tuple[Tensor, Tensor]:
    """Compute the GPs' moments at every patch. See `ops.patch_conditional`."""
    patches_like(x, z, stride, padding)
    check_posterior(x, z, q_mu, q_sqrt)
    q_diag, q_lower = linalg.split_factor(q_sqrt) if q_sqrt.ndim == 3 else (q_sqrt, None)
    factor = whitener(z, lengthscale, variance, jitter, kernel=kernel).to(x.dtype)
    operands = x, z, factor, q_mu, q_diag, q_lower, lengthscale, variance
    return whitened_conditional(*operands, stride=stride, padding=padding, kernel=kernel)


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
    """Compute the GPs' moments at every patch from L⁻¹. See `ops.whitened_conditional`."""
    k = patch_rbf(x, z, lengthscale, variance, stride=stride, padding=padding, kernel=kernel)
    k = k.movedim(1, -1)
    check_packed(x, z, factor, q_mu, q_diag, q_lower)
    a = k @ factor.tril().T  # (N, Ho, Wo, M)
    if q_lower is None:
        spread = a.square() @ q_diag.square().T
    else:
        spread = (
            torch.einsum("...i,rij->...rj", a, linalg.join_factor(q_diag, q_lower)).square().sum(-1)
        )
    var = variance - a.square().sum(-1, keepdim=True) + spread
    return (a @ q_mu.T).movedim(-1, 1), var.clamp_min(0).movedim(-1, 1)


def normal(key: Tensor, images: int, count: int) -> Tensor:
    """Make the standard normal numbers that follow from a key, as csrc/noise.h does.

    Args:
        key: Two numbers in [0, 1), (2,).
        images: The number of rows.
        count: The numbers in each row.

    Returns:
        The numbers, (images, count), in the dtype of the key.
    """
    words, mask = list((key * 2**24).long()), 2**32 - 1
    words.append(words[0] ^ words[1] ^ 0x1BD11BDA)
    a = torch.arange((count + 1) // 2, device=key.device) + words[0]
    b = torch.arange(images, device=key.device)[:, None] + words[1]
    for step, turn in enumerate((13, 15, 26, 6, 17, 29, 16, 24, 13, 15, 26, 6, 17), 1):
        a = (a + b) & mask
        b = (b << turn & mask | b >> 32 - turn) ^ a
        if step % 4 == 0:
            a = (a + words[step // 4 % 3]) & mask
            b = (b + words[(step // 4 + 1) % 3] + step // 4) & mask
    radius = (-2 * (((a >> 8) + 1).to(key.dtype) / 2**24).log()).sqrt() * (1 - (b & 2))
    angle = ((b >> 8 ^ 2**23) - 2**23).to(key.dtype) * (math.pi / 2**25)
    both = torch.stack([angle.cos(), angle.sin()], -1) * radius[..., None]
    return both.where(b[..., None] & 1 == 0, both.flip(-1)).flatten(1)[:, :count]


def to_bfloat16(tensor: Tensor) -> Tensor:
    """Round to the nearest bfloat16, and pass the gradient straight through.

    Args:
        tensor: Real numbers, in any shape.

    Returns:
        The rounded values, in the same shape and dtype.
    """
    fixed = tensor.detach()
    return fixed.float().bfloat16().to(tensor.dtype) + (tensor - fixed)


def convolve(x: Tensor, filters: Tensor, stride: Pair = 1, padding: Pair = 0) -> Tensor:
    """Compute `conv2d` at full precision. cuDNN's float32 is TF32 by default.

    Args:
        x: The images, (N, C, H, W).
        filters: The weights, (R, C, h, w).
        stride: The step from one patch to the next.
        padding: The zeros on each side of an image.

    Returns:
        Each filter's dot product with each patch, (N, R, Ho, Wo).
    """
    dtype = torch.float64 if x.is_cuda else x.dtype
    with torch.autocast(x.device.type, enabled=False):
        return functional.conv2d(x.to(dtype), filters.to(dtype), None, stride, padding).to(x.dtype)


def _weighted_correlations(
    x: Tensor, z: Tensor, weights: Tensor, lengthscale: Tensor, patches: Patches, kernel: str
) -> Tensor:
    """Compute Σ_m weights_rm · k(z_m, patch) / σ² as (N, R, Ho, Wo), by convolutions."""
    centre = centre_of(z)
    x, z = (patches.pad(x) - centre) / lengthscale, (z - centre) / lengthscale
    norms = convolve(x.square().sum(1, keepdim=True), torch.ones_like(z[:1, :1]), patches.stride)
    squared = convolve(x, -2 * z, patches.stride) + z.square().sum((1, 2, 3))[:, None, None] + norms
    correlations = kernels.named(kernel).correlation(squared.clamp_min(0))
    return convolve(correlations, weights[:, :, None, None])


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
    """Compute samples of a hidden layer's output. See `ops.hidden_layer`."""
    if rounded:
        x, z = to_bfloat16(x), to_bfloat16(z)
    posterior = factor, q_mu, log_q_diag.exp(), None if raw_q_lower is None else 0.1 * raw_q_lower
    scalars = log_lengthscale.exp(), log_variance.exp()
    patches = patches_like(x, z, stride, padding)
    if noise is None and not level:  # L⁻¹ folds into q_mu, and no variance is needed
        weights = scalars[1] * q_mu @ factor.tril()
        mean = _weighted_correlations(x, z, weights, scalars[0], patches, kernel)
        var = torch.zeros_like(mean)
    else:
        mean, var = whitened_conditional(
            x, z, *posterior, *scalars, stride=stride, padding=padding, kernel=kernel
        )
    if mean_filter is not None:
        linear = _unfold(x, patches) @ mean_filter.flatten(1).T
        mean = mean + linear.mT.unflatten(2, mean.shape[2:])
    if (cell := pair("pool", pool, 1)) != (1, 1):
        mean, var, count = (
            functional.avg_pool2d(moment, cell, ceil_mode=True, divisor_override=1)
            for moment in (mean, var, torch.ones_like(mean[:1, :1]))
        )
        mean, var = mean / count, var / count.square()
    return sample_moments(
        mean, var, noise, max_pool=max_pool, draws=draws, normalise=normalise, level=level
    )


def sample_moments(
    mean: Tensor,
    var: Tensor,
    noise: Tensor | None,
    *,
    max_pool: Pair = 1,
    draws: int = 1,
    normalise: tuple[Tensor, Tensor] | bool = False,
    level: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Sample from Gaussian moments, pool and normalise: the second half of `hidden_layer`.

    Args:
        mean: The cells' means, (N, R, Hc, Wc).
        var: Their variances, in the same shape.
        noise: Standard normal numbers, (groups, R, Hc, Wc), a key, (2,), or None for the means.
        max_pool: The cells in a block, whose largest sample is taken.
        draws: The number of samples for each image.
        normalise: True for the batch's own statistics, an (R,) mean and variance, or False.
        level: Whether to return the cells' variance.

    Returns:
        The three values that `ops.hidden_layer` returns.
    """
    n, r, height, width = mean.shape
    if noise is None:
        y = mean if draws == 1 else mean.repeat(draws, 1, 1, 1)
    else:
        if noise.ndim == 1:
            noise = normal(noise, draws * n, height * width * r).unflatten(1, (height, width, r))
            noise = noise.movedim(3, 1)
        noise = noise[:, None].expand(-1, draws * n // max(noise.shape[0], 1), -1, -1, -1)
        y = torch.addcmul(mean, (var + 1e-10).sqrt(), noise.reshape(draws, *mean.shape))
        y = y.flatten(0, 1)
    if (block := pair("max_pool", max_pool, 1)) != (1, 1):
        y = functional.max_pool2d(y, block, ceil_mode=True)
    statistics = None
    if normalise is True:
        y, statistics = _normalise_by_batch(y)
    elif normalise:
        y = _normalise(y, *normalise)
    return y, statistics, var.detach().mean(1) if level else None


def _normalise(y: Tensor, mean: Tensor, var: Tensor) -> Tensor:
    """Normalise the channels of (N, R, H, W) values by an (R,) mean and variance."""
    if y.shape[0] > 1:
        return functional.batch_norm(y, mean, var, eps=_NORMALISATION_FLOOR)
    return (y - mean[:, None, None]) / (var[:, None, None] + _NORMALISATION_FLOOR).sqrt()


def _normalise_by_batch(y: Tensor) -> tuple[Tensor, Tensor]:
    """Normalise by the batch's own statistics, and return its mean and unbiased variance too."""
    statistics = y.new_zeros(2, y.shape[1])
    if y.shape[0] > 1:
        options: dict[str, Any] = {"training": True, "momentum": 1, "eps": _NORMALISATION_FLOOR}
        return functional.batch_norm(y, statistics[0], statistics[1], **options), statistics
    if y.shape[0] == 0:
        return y, statistics
    # On one image, batch_norm's backward pass can mistake the memory layout of its gradient.
    var, mean = torch.var_mean(y, (0, 2, 3), correction=0)
    count = y.shape[2] * y.shape[3]
    return _normalise(y, mean, var), torch.stack([mean, var * count / (count - 1)]).detach()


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
    """Compute augmented and standardised images. See `ops.prepare_batch`."""
    check_batch(pixels, mean, std, zca, moves, flips, cuts)
    x, (height, width) = (pixels.to(mean.dtype) - mean) / std, pixels.shape[2:]
    rows, columns = (torch.arange(side, device=x.device) for side in (height, width))
    if flips is not None:
        x = x.flip(3).where(flips[..., None, None] < 0.5, x)
    if moves is not None:
        x = x.take_along_dim((rows + moves[0]).clamp(0, height - 1)[:, None, :, None], 2)
        x = x.take_along_dim((columns + moves[1]).clamp(0, width - 1)[:, None, None], 3)
    if zca is not None:
        x = functional.conv2d(functional.pad(x, (2,) * 4, "replicate"), zca)
    if cuts is not None:
        down = rows - (cuts[0, :, None] * height).long() + cutout // 2
        across = columns - (cuts[1, :, None] * width).long() + cutout // 2
        down, across = ((place >= 0) & (place < cutout) for place in (down, across))
        x = x.masked_fill(down[:, None, :, None] & across[:, None, None], 0)
    return x


def softmax_log_prob(
    mean: Tensor, var: Tensor, y: Tensor, noise: Tensor, smoothing: float = 0.0
) -> Tensor:
    """Compute the softmax's expected log-likelihood. See `ops.softmax_log_prob`."""
    check_classes(mean, var, y, "noise", noise, ("pairs", *mean.shape))
    f = torch.addcmul(mean, (var + 1e-10).sqrt(), torch.cat([noise, -noise]))
    log_probs, known = f.log_softmax(-1).mean(0), y.clamp(0, mean.shape[-1] - 1)
    own = log_probs.take_along_dim(known[None, :, None], -1)[..., 0]
    return (own.lerp(log_probs.mean(-1), smoothing) if smoothing else own).where(
        known == y, math.nan
    )


def softmax_moments(mean: Tensor, var: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the expected probabilities and entropy. See `ops.softmax_moments`."""
    check_classes(mean, var, None, "noise", noise, (*mean.shape[::2], "points"))
    logs = (mean[..., None] + (var[..., None] + 1e-10).sqrt() * noise[:, None]).log_softmax(2)
    return logs.exp().mean(3), -(logs.exp() * logs).sum(2).mean(2)


def chance_largest(mean: Tensor, var: Tensor, y: Tensor, quadrature: Tensor) -> Tensor:
    """Compute the probability that a class has the largest f, by quadrature over its own f.

    Args:
        mean: The means of f, (..., R).
        var: Their variances, (..., R).
        y: The classes, in int64 and in a shape that broadcasts with (...).
        quadrature: The nodes and the weights for a standard normal, (2, points).

    Returns:
        P(f_y > f_r for all other r), in the shape (...).
    """
    (nodes, weights), squash = quadrature, 1e-6  # it keeps each CDF off 0 and 1, as in GPflow
    mean, sd = mean[..., None], var.clamp_min(1e-10).sqrt()[..., None]
    chosen = (y[..., None] == torch.arange(mean.shape[-2], device=y.device))[..., None]
    f = ((mean + sd * nodes) * chosen).sum(-2, keepdim=True)
    below = (1 - 2 * squash) * torch.special.ndtr((f - mean) / sd) + squash
    # The backward pass of `prod` would synchronise a GPU.
    return (below.log() * ~chosen).sum(-2).exp() @ weights


def robust_max_log_prob(
    mean: Tensor, var: Tensor, y: Tensor, quadrature: Tensor, epsilon: float
) -> Tensor:
    """Compute the robust max's expected log-likelihood. See `ops.robust_max_log_prob`."""
    check_classes(mean, var, y, "quadrature", quadrature, (2, "points"))
    chance, classes = chance_largest(mean, var, y, quadrature), mean.shape[-1]
    log_prob = chance * math.log(1 - epsilon) + (1 - chance) * math.log(epsilon / (classes - 1))
    return log_prob.where((y >= 0) & (y < classes), math.nan)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Move all singular values of a matrix to about one, by Newton–Schulz steps, as Muon does.

    Args:
        matrix: Any real matrix.

    Returns:
        A matrix with the same shape and the same singular vectors.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = matrix / (matrix.norm() + 1e-15)
    for _ in range(4):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def _move(state: ParameterState, gradient: Tensor, rate: float) -> None:
    """Take one step of Muon or, if there is a second moment, of Adam."""
    group, value, first, second, age = state
    if second is None or age is None:
        first.lerp_(gradient, 0.2)
        direction = orthogonalised(gradient.lerp(first, 0.8).flatten(1))
        value -= rate * max(direction.shape) ** 0.5 * direction.reshape(value.shape)
        return
    steps = int(age.add_(1))
    first.lerp_(gradient, 0.1)
    second.lerp_(gradient.square(), 1 - group.beta2)
    value -= rate / (1 - 0.9**steps) * first / ((second / (1 - group.beta2**steps)).sqrt() + 1e-8)


def _schedule(group: ParameterGroup, left: float) -> float:
    """Return the fraction of the peak learning rate, when this fraction of the run is left."""
    if group.held and left > 1 - group.held:
        return 0
    decay = min(max(left / DECAY_SHARE, 0), 1)
    warm_up = min(max((1 - left) / group.warm_up, 0.1), 1) if group.warm_up else 1
    return decay * warm_up


def updater(
    states: Sequence[ParameterState], clock: Clock, rate: float, max_grad_norm: float = 0
) -> Update:
    """Make the function that takes an optimiser's step. See `ops.updater`."""

    @torch.no_grad()
    def update(gradients: Sequence[Tensor], elbo: Tensor) -> None:
        left = float(clock.left[0] + clock.steps * clock.left[1])
        clock.steps.add_(1)
        clock.elbo_sum.add_(elbo)
        if not elbo.isfinite():
            return
        clip: Tensor | float = 1
        if max_grad_norm:
            clip = (max_grad_norm / torch.nn.utils.get_total_norm(gradients)).clamp_max(1)
        for state, gradient in zip(states, gradients, strict=True):
            _move(state, gradient * clip, _schedule(state.group, left) * rate * state.group.scale)

    return update


def whiteners(priors: Sequence[Prior]) -> list[Tensor]:
    """Compute several layers' L⁻¹. See `ops.whiteners`."""
    factors = []
    for prior in priors:
        rows = (to_bfloat16(prior.z) if prior.rounded else prior.z).flatten(1).double()
        if prior.log_lengthscale is not None:
            rows = rows / prior.log_lengthscale.double().exp()
        if prior.locations is not None and prior.log_position_lengthscale is not None:
            position_lengthscale = prior.log_position_lengthscale.double().exp()
            rows = torch.cat([rows, prior.locations / position_lengthscale[None]], 1)
        variance = prior.log_variance.double().exp()
        factor = whitener(rows[:, :, None, None], 1.0, variance, prior.jitter, kernel=prior.kernel)
        factors.append(factor.to(prior.z.dtype))
    return factors


def kl(posteriors: Sequence[Posterior]) -> Tensor:
    """Compute the sum of the layers' KL divergences. See `ops.kl`."""
    terms = []
    for q_mu, log_q_diag, raw_q_lower in posteriors:
        terms.append((q_mu.square() + (2 * log_q_diag).expm1() - 2 * log_q_diag).sum())
        if raw_q_lower is not None:
            terms.append((0.1 * raw_q_lower).square().sum())
    return torch.stack(terms).sum() / 2


def with_positions(
    x: Tensor, z: Tensor, locations: Tensor, ratio: Tensor, stride: Pair
) -> tuple[Tensor, Tensor]:
    """Add two channels that hold each pixel's row and column, so that positions join the distance.

    They add |Δposition|² / position lengthscale² to r². For the RBF, that is the same as
    multiplying k by an RBF on positions.

    Args:
        x: The images, (N, C, H, W), already padded.
        z: The inducing patches, (M, C, h, w).
        locations: The inducing patches' positions, (M, 2), where an image's patches span −1 to 1.
        ratio: The lengthscale divided by the position lengthscale, 0-d.
        stride: The step from one patch to the next.

    Returns:
        The images, (N, C + 2, H, W), and the inducing patches, (M, C + 2, h, w).
    """
    patches = patches_like(x, z, stride, 0)
    height, width = patches.size
    axes = zip(x.shape[2:], patches.grid, patches.stride, strict=True)
    lines = [
        torch.arange(side, dtype=x.dtype, device=x.device) * (2 / (max(count - 1, 1) * step))
        for side, count, step in axes
    ]
    offsets = torch.stack(torch.meshgrid(*lines, indexing="ij"))
    scale = ratio / (height * width) ** 0.5
    of_x = ((offsets - 1) * scale).expand(x.shape[0], -1, -1, -1)
    of_z = (locations[:, :, None, None] + offsets[:, :height, :width]) * scale
    return torch.cat([x, of_x], 1), torch.cat([z, of_z], 1)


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
    """Compute the last layer's moments. See `ops.output_layer`."""
    patches = patches_like(x, z, stride, padding)
    x, w = patches.pad(x), raw_w / raw_w.numel()
    scalars = log_lengthscale.exp(), log_variance.exp()
    if locations is not None and log_position_lengthscale is not None:
        ratio = (log_lengthscale - log_position_lengthscale).exp()
        x, z = with_positions(x, z, locations, ratio, stride)
    a = patch_rbf_sum(x, z, w, *scalars, stride=stride, kernel=kernel) @ factor.tril().T
    prior = patch_rbf_diag(x, w, patches.size, *scalars, stride=stride, kernel=kernel)
    spread = (a @ linalg.join_factor(log_q_diag.exp(), 0.1 * raw_q_lower)).square().sum(-1).T
    return a @ q_mu.T, (prior - a.square().sum(1)).clamp_min(0)[:, None] + spread
