"""Builds a deep GP, and starts it as the exact GP that fits a sample of the rows."""

import math

import torch
from torch import Tensor

from ..models.dense import DeepGP
from ..models.dense_layers import DenseLayer
from ..models.exact import ExactGP
from ..models.initialise import cluster_centres
from ..models.sparse import OFF_DIAGONAL_SCALE
from ..ops import linalg
from .settings import MAX_CARRIED, Shape

ROWS = 5000  # more than this add nothing to the start
_EXACT_ROWS, _EXACT_ITERATIONS = 500, 50
_HIDDEN_VARIANCE, _HIDDEN_LENGTHSCALE = 0.3, 1.0  # the latter times √D
_SPARE_LENGTHSCALE = 5.0
_FINE_LENGTHSCALE, _STRETCHED_LENGTHSCALE = 0.2, 1.0
_NOISE_SHARE = 0.3  # of the exact GP's: the output's noise starts low


def build(inputs: int, targets: int, shape: Shape, sides: int = 0) -> DeepGP:
    """Build a model whose values are yet to be set. The last `sides` targets are a side node's."""

    def zeros(*size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.float64)

    sizes = [inputs, *[shape.width] * (shape.layers - 1)]
    first_noise = 1e-2 if shape.layers > 2 else 1e-3  # more layers can squash more of it
    hidden = [
        DenseLayer(
            zeros(shape.inducing, size),
            shape.width,
            variance=_HIDDEN_VARIANCE,
            noise=1e-5 if depth else first_noise,
            full=False,
            mean_map=zeros(size, shape.width),
            kernel=shape.kernel,
        )
        for depth, size in enumerate(sizes[:-1])
    ]
    output = DenseLayer(zeros(shape.inducing, sizes[-1]), targets - sides, kernel=shape.kernel)
    side = None
    if sides:
        side = DenseLayer(zeros(shape.inducing, shape.width), sides, kernel=shape.kernel)
    return DeepGP(hidden, output, side, shape.side_layer)


def _exact(x: Tensor, y: Tensor, kernel: str) -> ExactGP:
    return ExactGP.fit(
        x[:_EXACT_ROWS], y[:_EXACT_ROWS], iterations=_EXACT_ITERATIONS, kernel=kernel
    )


def _projection(x: Tensor, y: Tensor, count: int, kernel: str) -> Tensor:
    """(D, count): all inputs or else the principal components of those that matter."""
    if count == x.shape[1]:
        return torch.eye(count, dtype=x.dtype)
    scale = _exact(x, y, kernel).lengthscale
    axes = torch.linalg.svd(x / scale, full_matrices=False).Vh[:count].T / scale[:, None]
    axes = axes / (x @ axes).std(0, correction=0).clamp_min(1e-6 * axes.norm(dim=0))
    return torch.cat([axes, axes.new_zeros(len(axes), count - axes.shape[1])], 1)


def _place_inducing(layer: DenseLayer, h: Tensor, generator: torch.Generator) -> None:
    scale = layer.lengthscale
    z = cluster_centres(h / scale, len(layer.z), generator) * scale
    layer.z.copy_((z + 0.01 * torch.randn(z.shape, generator=generator)).view_as(layer.z))


def _start_output(
    layer: DenseLayer, h: Tensor, y: Tensor, carried: int, num_data: int, generator: torch.Generator
) -> None:
    """The exact GP's kernel on the first `carried` columns, and the q that is optimal for it."""
    exact = _exact(h[:, :carried], y, layer.kernel.name)
    layer.kernel.log_lengthscale.fill_(math.log(_SPARE_LENGTHSCALE))
    layer.kernel.log_lengthscale[:carried] = exact.lengthscale.clamp(0.02, 10 * carried**0.5).log()
    layer.kernel.log_variance.copy_(exact.variance.clamp(0.1, 10).log())
    _place_inducing(layer, h, generator)

    a, noise = layer.features(h), exact.noise.clamp_min(1e-4)
    weight = num_data / len(h) / noise
    covariance = torch.linalg.inv(torch.eye(len(layer.z)) + weight * a.T @ a)
    diagonal, lower = linalg.split_factor(torch.linalg.cholesky(covariance)[None])
    assert layer.raw_q_lower is not None
    layer.q_mu.copy_(weight * y.T @ a @ covariance)
    layer.log_q_diag.copy_(diagonal.log())
    layer.raw_q_lower.copy_(lower / OFF_DIAGONAL_SCALE)
    layer.log_noise.copy_((_NOISE_SHARE * noise).log())


@torch.no_grad()
def from_data(x: Tensor, y: Tensor, shape: Shape, sides: int, num_data: int, seed: int) -> DeepGP:
    """Build and start a model from a shuffled sample of standardised rows, on the CPU.

    Hidden layers start by passing the inputs on. If the last has a unit to spare, that one starts
    as pure noise: where the output depends on it is where the error bars will be wide.
    """
    generator = torch.Generator().manual_seed(seed)
    model = build(x.shape[1], y.shape[1], shape, sides)
    carried = min(x.shape[1], shape.width) if model.hidden else x.shape[1]
    if carried > MAX_CARRIED and model.hidden:
        carried = min(carried, shape.width - 1)
    values = [x]
    for depth, layer in enumerate(model.layers[:-1], 1):
        assert layer.mean_map is not None
        h = values[-1]
        if depth == 1:
            layer.mean_map[:, :carried] = _projection(x, y, carried, shape.kernel)
        else:
            layer.mean_map[:, :carried] = torch.eye(h.shape[1], carried)
        layer.kernel.log_lengthscale.fill_(math.log(_HIDDEN_LENGTHSCALE * h.shape[1] ** 0.5))
        _place_inducing(layer, h, generator)
        values.append(h @ layer.mean_map)
        if depth == len(model.hidden) and carried < shape.width:
            layer.log_noise[-1] = 0
            values[-1][:, -1] = torch.randn(len(x), generator=generator)
    targets = y.split([len(layer.q_mu) for layer, _ in model.observed], 1)
    for (layer, depth), seen in zip(model.observed, targets, strict=True):
        _start_output(layer, values[depth], seen, carried, num_data, generator)
    return model


@torch.no_grad()
def stretches(model: DeepGP, inputs: int) -> Tensor:
    """Give what to multiply each input by, where a start has found very fine detail in it.

    Adam's steps and the hidden noise have fixed sizes, which would blur that detail.
    """
    lengthscale = model.output.lengthscale[:inputs]
    if len(lengthscale) < inputs:  # they are principal components
        return lengthscale.new_ones(inputs)
    return torch.where(lengthscale < _FINE_LENGTHSCALE, _STRETCHED_LENGTHSCALE / lengthscale, 1)
