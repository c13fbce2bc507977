"""The operators in plain PyTorch: their specification, the tests' oracle and a speed baseline.

Each function has the signature and meaning of its namesake in `dcgp_cuda.ops`.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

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
from .ops.update import DECAY_SHARE, Clock, ParameterState, Update


def _unfold(x: Tensor, patches: Patches) -> Tensor:
    """(N, P, D)"""
    (height, width), (down, across) = patches.size, patches.stride
    windows = patches.pad(x).unfold(2, height, down).unfold(3, width, across)
    return windows.movedim(1, 3).flatten(3).flatten(1, 2)  # from (N, C, Ho, Wo, h, w)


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
    patches_like(x, z, stride, padding)
    check_posterior(x, z, q_mu, q_sqrt)
    q_diag, q_lower = linalg.split_factor(q_sqrt) if q_sqrt.ndim == 3 else (q_sqrt, None)
    factor = whitener(z, lengthscale, variance, jitter).to(x.dtype)
    return whitened_conditional(
        x, z, factor, q_mu, q_diag, q_lower, lengthscale, variance, stride=stride, padding=padding
    )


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
    k = patch_rbf(x, z, lengthscale, variance, stride=stride, padding=padding).movedim(1, -1)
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
    """(images, count): the standard normal numbers that follow from a key, as in csrc/noise.h."""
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
    """Rounded, with the gradient passed straight through."""
    fixed = tensor.detach()
    return fixed.float().bfloat16().to(tensor.dtype) + (tensor - fixed)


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
    if rounded:
        x, z = to_bfloat16(x), to_bfloat16(z)
    posterior = factor, q_mu, log_q_diag.exp(), None if raw_q_lower is None else 0.1 * raw_q_lower
    kernel = log_lengthscale.exp(), log_variance.exp()
    mean, var = whitened_conditional(x, z, *posterior, *kernel, stride=stride, padding=padding)
    if mean_filter is not None:
        patches = _unfold(x, patches_like(x, z, stride, padding))
        mean = mean + (patches @ mean_filter.flatten(1).T).mT.unflatten(2, mean.shape[2:])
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
    noise: Tensor,
    *,
    max_pool: Pair = 1,
    draws: int = 1,
    normalise: tuple[Tensor, Tensor] | bool = False,
    level: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The second half of `hidden_layer`: sample from (N, R, H, W) moments, pool and normalise."""
    n, r, height, width = mean.shape
    if noise.ndim == 1:
        noise = normal(noise, draws * n, height * width * r).unflatten(1, (height, width, r))
        noise = noise.movedim(3, 1)
    noise = noise[:, None].expand(-1, draws * n // noise.shape[0], -1, -1, -1)
    y = torch.addcmul(mean, (var + 1e-10).sqrt(), noise.reshape(draws, *mean.shape)).flatten(0, 1)
    if (block := pair("max_pool", max_pool, 1)) != (1, 1):
        y = functional.max_pool2d(y, block, ceil_mode=True)
    statistics = y.new_zeros(2, r) if normalise is True else None
    if normalise:
        running = statistics if statistics is not None else normalise
        y = functional.batch_norm(y, running[0], running[1], None, None, normalise is True, 1, 1e-8)  # type: ignore[index]
    return y, statistics, var.detach().mean(1) if level else None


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
    check_classes(mean, var, y, "noise", noise, ("pairs", *mean.shape))
    f = torch.addcmul(mean, (var + 1e-10).sqrt(), torch.cat([noise, -noise]))
    log_probs, known = f.log_softmax(-1).mean(0), y.clamp(0, mean.shape[-1] - 1)
    own = log_probs.take_along_dim(known[None, :, None], -1)[..., 0]
    return (own.lerp(log_probs.mean(-1), smoothing) if smoothing else own).where(
        known == y, math.nan
    )


def softmax_moments(mean: Tensor, var: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    check_classes(mean, var, None, "noise", noise, (*mean.shape[::2], "points"))
    logs = (mean[..., None] + (var[..., None] + 1e-10).sqrt() * noise[:, None]).log_softmax(2)
    return logs.exp().mean(3), -(logs.exp() * logs).sum(2).mean(2)


def chance_largest(mean: Tensor, var: Tensor, y: Tensor, quadrature: Tensor) -> Tensor:
    """P(f_y > f_r for all other r), by quadrature over f_y."""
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
    check_classes(mean, var, y, "quadrature", quadrature, (2, "points"))
    chance, classes = chance_largest(mean, var, y, quadrature), mean.shape[-1]
    found = chance * math.log(1 - epsilon) + (1 - chance) * math.log(epsilon / (classes - 1))
    return found.where((y >= 0) & (y < classes), math.nan)


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with its singular values all moved to about one, by Newton–Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = matrix / (matrix.norm() + 1e-15)
    for _ in range(4):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def _move(moved: ParameterState, gradient: Tensor, rate: float) -> None:
    pace, value, first, second, age = moved
    if second is None or age is None:
        first.lerp_(gradient, 0.2)
        direction = orthogonalised(gradient.lerp(first, 0.8).flatten(1))
        value -= rate * max(direction.shape) ** 0.5 * direction.reshape(value.shape)
        return
    steps = int(age.add_(1))
    first.lerp_(gradient, 0.1)
    second.lerp_(gradient.square(), 1 - pace.beta2)
    value -= rate / (1 - 0.9**steps) * first / ((second / (1 - pace.beta2**steps)).sqrt() + 1e-8)


def updater(
    moved: Sequence[ParameterState], clock: Clock, rate: float, longest: float = 0
) -> Update:
    @torch.no_grad()
    def update(gradients: Sequence[Tensor], elbo: Tensor) -> None:
        left = float(clock.left[0] + clock.steps * clock.left[1])
        clock.steps.add_(1), clock.elbo_sum.add_(elbo)
        clip = (longest / torch.nn.utils.get_total_norm(gradients)).clamp_max(1) if longest else 1
        for each, gradient in zip(moved, gradients, strict=True) if elbo.isfinite() else ():
            pace = each.pace
            share = min(max(left / DECAY_SHARE, 0), 1) * (not pace.held or left <= 1 - pace.held)
            share *= min(max((1 - left) / pace.warm_up, 0.1), 1) if pace.warm_up else 1
            _move(each, gradient * clip, share * rate * pace.scale)

    return update


def whiteners(priors: Sequence[Prior]) -> list[Tensor]:
    found = []
    for z, log_lengthscale, log_variance, jitter, locations, log_reach, rounded in priors:
        rows = (to_bfloat16(z) if rounded else z).flatten(1).double()
        if log_lengthscale is not None:
            rows = rows / log_lengthscale.double().exp()
        if locations is not None and log_reach is not None:
            rows = torch.cat([rows, locations / log_reach.double().exp()[None]], 1)
        variance = log_variance.double().exp()
        found.append(whitener(rows[:, :, None, None], 1.0, variance, jitter).to(z.dtype))
    return found


def kl(posteriors: Sequence[Posterior]) -> Tensor:
    terms = []
    for q_mu, log_q_diag, raw_q_lower in posteriors:
        terms.append((q_mu.square() + (2 * log_q_diag).expm1() - 2 * log_q_diag).sum())
        if raw_q_lower is not None:
            terms.append((0.1 * raw_q_lower).square().sum())
    return torch.stack(terms).sum() / 2


def with_positions(
    x: Tensor, z: Tensor, locations: Tensor, ratio: Tensor, stride: Pair
) -> tuple[Tensor, Tensor]:
    """Padded images and z, with two more channels that hold each pixel's row and column.

    A product of RBF kernels is one RBF kernel on the joined inputs. These channels add
    |Δposition|² / reach² to its exponent, where `ratio` is lengthscale / reach.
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
    log_reach: Tensor | None = None,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
) -> tuple[Tensor, Tensor]:
    patches = patches_like(x, z, stride, padding)
    x, w = patches.pad(x), raw_w / raw_w.numel()
    kernel = log_lengthscale.exp(), log_variance.exp()
    if locations is not None and log_reach is not None:
        x, z = with_positions(x, z, locations, (log_lengthscale - log_reach).exp(), stride)
    a = patch_rbf_sum(x, z, w, *kernel, stride=stride) @ factor.tril().T
    prior = patch_rbf_diag(x, w, patches.size, *kernel, stride=stride)
    spread = (a @ linalg.join_factor(log_q_diag.exp(), 0.1 * raw_q_lower)).square().sum(-1).T
    return a @ q_mu.T, (prior - a.square().sum(1)).clamp_min(0)[:, None] + spread
