"""The covariance of f between images, and samples that are joint over them.

Given its input, the last layer's output r is a Gaussian process. With a = L⁻¹ Σ_p w_p k(Z, x_p) for
each of N images in the rows of A, and K_ij = Σ_pq w_p w_q k(patch p of x_i, patch q of x_j),

    mean_r = A q_mu_r       covariance_r = (A S_r)(A S_r)ᵀ + (K − A Aᵀ)

The second term, the residual, is what the inducing patches leave open. All outputs share it.

With hidden layers, f is a mixture of such processes, one for each sample that `predict_f` sends
through them. K costs far more than all else, so the residual's correlations are computed for the
first of those samples alone. Its variances are each sample's own.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError, notify
from ..limits import MAX_JOINT_ROWS, require_memory, require_range
from .projection import Projection

if TYPE_CHECKING:
    from .convolutional import DeepConvGP, OutputLayer

MAX_RESULT_BYTES = 1 << 30  # ten outputs' covariances of 5,000 images, in float32
_BATCH_VALUES = 1 << 18  # pixels × samples that go through the hidden layers at a time
_DRAWN_VALUES = 1 << 22  # in the samples that are made at a time
_STRIPS, _MIN_STRIP = 16, 8  # of a symmetric matrix: their number, and their least width
_FEW_PATCHES = 36  # up to here, matrix products compare two images faster than box filters do
_MANY_COMPARISONS = 1e11  # of patches: minutes on a CPU
_ROUNDINGS = 4  # of an image's prior variance, which its residual is taken to be at least


class _Parts(NamedTuple):
    """What the mixture is made of, for S samples through the hidden layers."""

    mean: Tensor  # (S, N, R)
    a: Tensor  # (S, N, M)
    residual_sd: Tensor  # (S, N)
    compared: Tensor  # (N, C, H, W): the first sample, as the last layer's kernel compares it


def _gathered(batches: Iterable[Tensor]) -> tuple[list[Tensor], int]:
    """Give the batches and the number of their images. Reading stops at the first too many."""
    gathered, count = [], 0
    for x in batches:
        if x.ndim != 4:
            raise ValueError(f"x must have shape (N, C, H, W); found {tuple(x.shape)}")
        gathered.append(x)
        if (count := count + len(x)) > MAX_JOINT_ROWS:
            break
    if not 1 <= count <= MAX_JOINT_ROWS:
        found = "more" if count else "none"
        raise InputError(f"a joint result takes from 1 to {MAX_JOINT_ROWS:,} images; found {found}")
    return gathered, count


def _require_room(model: DeepConvGP, count: int, draws: int, result: int, matrices: int) -> None:
    """Refuse a `result` of so many values, or work in so many N×N matrices, that cannot fit."""
    require_range("samples", draws, 1)
    z, advice = model.output.z, "Ask for fewer images or samples at a time."
    if (size := result * z.element_size()) > MAX_RESULT_BYTES:
        raise InputError(
            f"the result would take {size / 2**30:,.2f} GiB, and the limit is "
            f"{MAX_RESULT_BYTES >> 30} GiB. {advice}"
        )
    features = 2 * draws * count * len(z) * z.element_size()
    require_memory({advice: size + features + 8 * matrices * count**2}, z.device)


def _parts_of_batch(
    model: DeepConvGP, x: Tensor, draws: int, whiteners: Sequence[Tensor]
) -> _Parts:
    """Send (N, C, H, W) images through the model with the noise that `predict_f` uses."""
    layer, inputs = model.output, [x]
    noise = model.shared_noise(draws)
    mean, _ = model(x, draws, whiteners, noise, lambda sample, _: inputs.append(sample))
    a, residual = Projection.of(layer, inputs[-1], whiteners[-1])
    a, residual_sd = (each.to(mean).unflatten(0, mean.shape[:2]) for each in (a, residual.sqrt()))
    return _Parts(mean, a, residual_sd, layer.compared(inputs[-1][: len(x)])[0].clone())


def _parts(model: DeepConvGP, batches: Iterable[Tensor], draws: int) -> _Parts:
    if not type(model.output).forward.__module__.startswith("dcgp_cuda."):
        raise TypeError(
            f"{type(model.output).__name__} has a forward method of its own, from which the "
            "covariance between images does not follow"
        )
    whiteners = model.whiteners()
    parts = [
        _parts_of_batch(model, x, draws, whiteners)
        for batch in batches
        for x in batch.split(max(1, _BATCH_VALUES // (draws * batch.shape[2:].numel())))
    ]
    mean, a, residual_sd, compared = zip(*parts, strict=True)
    return _Parts(
        torch.cat(mean, 1), torch.cat(a, 1), torch.cat(residual_sd, 1), torch.cat(compared)
    )


def _strips(count: int) -> Iterator[tuple[slice, slice]]:
    """Cover the upper half of a square matrix with strips of columns. Yields rows and columns."""
    width = max(count // _STRIPS, _MIN_STRIP)
    for start in range(0, count, width):
        yield slice(start + width), slice(start, start + width)


def _fill_both_halves(matrix: Tensor, rows: slice, columns: slice, strip: Tensor) -> None:
    """Put one of `_strips` into a symmetric matrix. Its square on the diagonal is averaged."""
    strip[columns] = (strip[columns] + strip[columns].T) / 2
    matrix[rows, columns], matrix[columns, rows] = strip, strip.T


def _prior_covariance(layer: OutputLayer, x: Tensor, x2: Tensor, lengthscale: Tensor) -> Tensor:
    """Compute K, (N, N2), between two batches of images as the layer compares them."""
    w, (height, width), (down, across) = layer.w, layer.z.shape[2:], layer.stride
    scales = lengthscale, layer.variance
    options = {"stride": layer.stride, "kernel": layer.kernel.name}
    if w.numel() > _FEW_PATCHES:
        return layer.operators.patch_rbf_gram(x, x2, w, (height, width), *scales, **options)
    # At one place, the patches of x2 serve as inducing patches.
    total = x.new_zeros(len(x), len(x2), dtype=torch.float64)
    for row, weights in enumerate(w):
        for column, weight in enumerate(weights):
            z = x2.narrow(2, row * down, height).narrow(3, column * across, width)
            total += weight * layer.operators.patch_rbf_sum(x, z, w, *scales, **options)
    return total


def _residual_correlation(layer: OutputLayer, parts: _Parts) -> tuple[Tensor, Tensor]:
    """Compute the correlations of K − A Aᵀ, by symmetry from half of the pairs of images.

    Returns:
        The (N, N) correlations in float64, and for each image the (N,) size of one rounding of its
        prior variance, on their scale.
    """
    x, a, count = parts.compared, parts.a[0].double(), len(parts.compared)
    if (comparisons := (count * layer.w.numel()) ** 2 / 2) > _MANY_COMPARISONS and not x.is_cuda:
        notify(
            f"The covariance of {count:,} images compares {comparisons:.0e} pairs of patches, "
            "which takes long. Half the images, or half the last layer's patches, take a quarter."
        )
    (log_lengthscale,) = layer.scaled()
    lengthscale = log_lengthscale.exp()
    residual = a.new_empty(count, count)
    for rows, columns in _strips(count):
        prior = _prior_covariance(layer, x[rows], x[columns], lengthscale).double()
        _fill_both_halves(residual, rows, columns, prior.addmm_(a[rows], a[columns].T, alpha=-1))
    variance, number = residual.diagonal(), torch.finfo(x.dtype)
    rounding = (number.eps * (variance + a.square().sum(1))).clamp_min(number.tiny)
    variance.clamp_min_(_ROUNDINGS * rounding)
    sd = variance.sqrt()
    return residual.div_(sd).div_(sd[:, None]), rounding / sd.square()


def _root(correlation: Tensor, rounding: Tensor) -> Tensor:
    """Factorise correlations that equal images make singular, and rounding slightly indefinite.

    The jitter grows until there is a factor. Its rows are then scaled back to length one, so the
    variances stay as they are. The diagonal of `correlation` is overwritten.
    """
    root, failed = torch.empty_like(correlation).T, rounding.new_empty((), dtype=torch.int32)
    for power in range(1, 17):
        correlation.diagonal().copy_(1 + 10**power * rounding)
        torch.linalg.cholesky_ex(correlation, out=(root, failed))
        if not failed:
            return root.div_(correlation.diagonal().sqrt()[:, None])
    raise InputError("the covariance is not finite: the images or the model hold NaN or infinity")


def moments(model: DeepConvGP, x: Tensor, draws: int) -> tuple[Tensor, Tensor]:
    """Compute the mean of f, and its covariance between images.

    Args:
        model: The model.
        x: The images, (N, C, H, W).
        draws: How many seeded samples go through the hidden layers.

    Returns:
        The mean, (N, R), and each output's covariance, (R, N, N).
    """
    layer, (batches, count) = model.output, _gathered([x])
    _require_room(model, count, draws, len(layer.q_mu) * count**2, matrices=1)
    with torch.autocast(x.device.type, enabled=False):
        parts = _parts(model, batches, draws)
        mean, draws = parts.mean.mean(0), len(parts.mean)
        residual = _residual_correlation(layer, parts)[0].to(mean)
        residual *= parts.residual_sd.T @ (parts.residual_sd / draws)
        covariances = mean.new_empty(len(layer.q_mu), count, count)
        spreads = (parts.mean - mean).permute(2, 1, 0)  # (R, N, S)
        for covariance, q_sqrt, spread in zip(covariances, layer.q_sqrt, spreads, strict=True):
            factor = torch.cat([*(parts.a @ q_sqrt), spread], 1)
            for rows, columns in _strips(count):
                strip = residual[rows, columns].addmm(
                    factor[rows], factor[columns].T, alpha=1 / draws
                )
                _fill_both_halves(covariance, rows, columns, strip)
    return mean, covariances


def sample(
    model: DeepConvGP, batches: Iterable[Tensor], samples: int, seed: int, draws: int
) -> Tensor:
    """Sample f jointly over images. One N×N factorisation serves all outputs and samples.

    Args:
        model: The model.
        batches: The N images, in batches of shape (·, C, H, W).
        samples: How many samples to take.
        seed: Decides them.
        draws: How many seeded samples go through the hidden layers. Each result picks one.

    Returns:
        The values of f, (samples, N, R).
    """
    layer, (batches, count) = model.output, _gathered(batches)
    outputs, inducing = layer.q_mu.shape
    require_range("samples", samples, 1)
    _require_room(model, count, draws, samples * count * outputs, matrices=2)
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(layer.z)

    with torch.autocast(layer.z.device.type, enabled=False):
        parts, q_sqrt = _parts(model, batches, draws), layer.q_sqrt
        root = _root(*_residual_correlation(layer, parts)).to(layer.z)
        f = layer.z.new_empty(samples, count, outputs)
        picked = torch.randint(len(parts.mean), (samples,), generator=generator)
        at_once = max(1, _DRAWN_VALUES // ((count + inducing) * outputs))
        for draw, (mean, a, residual_sd) in enumerate(zip(*parts[:3], strict=True)):
            for rows in (picked == draw).nonzero()[:, 0].split(at_once):
                v = q_sqrt @ normal(outputs, inducing, len(rows))  # less its mean
                residual = normal(outputs, len(rows), count) @ root.T * residual_sd
                f[rows.to(f.device)] = mean + (v.mT @ a.T + residual).movedim(0, -1)
    return f
