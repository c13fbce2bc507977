"""What a novelty score is read from: statistics of an image and of a model's layers.

Far from Z a hidden layer falls back to its prior, and hands on an ordinary, constant image that the
next layer is sure of. So neither the entropy nor the last variance shows what is unfamiliar. These
three signs do, each where the others fail:

- early: the input's outline and the texture of the first layer's channels,
- late: the texture of all later layers, and
- margin: how little the last layer favours its best class, where there are classes.

On a pretrained network's features, the early sign is read from their mean over the image.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..likelihoods import Bernoulli, Categorical, Likelihood
from .sparse import SparseGP

if TYPE_CHECKING:
    from .convolutional import DeepConvGP, HiddenLayer, Noise

_MAX_CHANNELS = 64  # of a layer; the cost of more would be cubic


class Features(NamedTuple):
    """What the three signs are read from, for N images, in float64."""

    early: Tensor  # (N, D)
    late: Tensor  # (N, D')
    margin: Tensor  # (N,): the mean of f over the classes, less its largest
    probs: Tensor  # (N, classes or labels), roughly. For continuous targets, a column of ones.

    @classmethod
    def of(
        cls, early: Sequence[Tensor], late: Sequence[Tensor], f: Tensor, likelihood: Likelihood
    ) -> Features:
        """Join the columns of a network's early and late layers, and read its (N, R) outputs f."""
        f = f.double()
        margin, probs = f.new_zeros(len(f)), f.new_ones(len(f), 1)
        if isinstance(likelihood, Categorical):
            margin, probs = f.mean(1) - f.amax(1), f.softmax(1)
        elif isinstance(likelihood, Bernoulli):
            probs = (f + likelihood.offset).sigmoid()
        return cls(torch.column_stack([*early]), torch.column_stack([*late]), margin, probs)

    @classmethod
    def again(
        cls, early: Tensor, late: Tensor, mean: Tensor, var: Tensor, likelihood: Likelihood
    ) -> Features:
        """Give observed features as they are for a last layer with other (N, R) moments."""
        return cls.of([early], [late[:, :-1], _level(var)], mean, likelihood)


def _level(var: Tensor) -> Tensor:
    """Give the last of the late features, from the (N, R) variances of f."""
    return (var.double().mean(1) + 1e-12).log()


def texture(x: Tensor, mean_var: Tensor | None = None, jointly: bool = False) -> Tensor:
    """Give each channel's mean and log spread, and the level of the layer's variance, as (N, D).

    `jointly`, a channel's spread is what those before it leave unexplained, which shows a lack of
    colour or of variety.
    """
    rows = x[:, :_MAX_CHANNELS].flatten(2)
    mean = rows.mean(2)
    centred = (rows - mean[..., None]) * rows.shape[2] ** -0.5
    if jointly:
        ridge = 1e-3 * torch.eye(rows.shape[1], device=x.device)
        wide = centred.double()
        lower, _ = torch.linalg.cholesky_ex(ridge.to(wide).baddbmm(wide, wide.mT))
        spread = lower.diagonal(0, 1, 2)
    else:
        spread = torch.linalg.vector_norm(centred, dim=2) + 1e-3
    parts = [mean, spread.log()]
    if mean_var is not None:
        level = mean_var.flatten(1) + 1e-12
        parts += [level.mean(1).log(), level.amax(1).log(), level.log().mean(1)]
    return torch.column_stack([part.double() for part in parts])


def outline(x: Tensor) -> Tensor:
    """Give an input's texture, and the roughness and a 4×4 thumbnail of its channels' mean."""
    grey = x.mean(1)
    steps = [grey.diff(n, axis) for axis in (1, 2) for n in (1, 2) if grey.shape[axis] > n]
    roughness = [(step.abs().mean((1, 2)) + 1e-2).log() for step in steps]
    thumbnail = functional.adaptive_avg_pool2d(grey[:, None], 4).flatten(1)
    return torch.column_stack([texture(x, jointly=True), *roughness, thumbnail])


def direction(x: Tensor) -> Tensor:
    """Give the direction and the log length of a pretrained network's mean features."""
    mean = x.mean((2, 3)).double()
    return torch.column_stack([functional.normalize(mean), (mean.norm(dim=1) + 1e-3).log()])


def observe(
    model: DeepConvGP,
    x: Tensor,
    count: int,
    samples: int,
    whiteners: Sequence[Tensor],
    noise: Noise,
    pretrained: bool = False,
    on_sample: Callable[[Tensor], None] = lambda sample: None,
) -> tuple[Tensor, Tensor, Features]:
    """Give the moments of f, and the features of the first sample of the first `count` images.

    `pretrained` says that x is a pretrained network's features. `on_sample` is called with what
    each hidden layer passes on.
    """
    textures = [(direction if pretrained else outline)(x[:count])]

    def observer(sample: Tensor, mean_var: Tensor | None) -> None:
        on_sample(sample)
        level = None if mean_var is None else mean_var[:count]
        textures.append(texture(sample[:count], level, jointly=len(textures) == 1))

    mean, var = model(x, samples, whiteners, noise, observer)
    late = [*textures[2:], _level(var[0, :count])]
    return mean, var, Features.of(textures[:2], late, mean[0, :count], model.likelihood)


def observe_once(
    model: DeepConvGP,
    x: Tensor,
    whiteners: Sequence[Tensor],
    samples: int,
    pretrained: bool = False,
    on_sample: Callable[[Tensor], None] = lambda sample: None,
) -> tuple[Tensor, Tensor, Features]:
    """Run only the first sample of a prediction that has so many or, if that is 0, the means."""
    noise = model.shared_noise(samples)

    def first(layer: HiddenLayer, x: Tensor) -> Tensor | None:
        return None if (every := noise(layer, x)) is None else every[: model.views]

    return observe(model, x, len(x), min(samples, 1), whiteners, first, pretrained, on_sample)


@torch.no_grad()
def unexplained(layer: SparseGP, x: Tensor) -> Tensor:
    """Map the fraction of a layer's prior variance that Z leaves unexplained, 1 − |a|²/σ².

    For images (N, C, H, W) it gives (N, H, W), averaged over the patches that cover each pixel.
    """
    (padded, z, lengthscale), zeros = layer.compared(x), torch.zeros_like(layer.q_mu[:1])
    operands = layer.whitener(z.dtype), zeros, zeros, None, lengthscale, layer.variance
    options = {"stride": layer.stride, "kernel": layer.kernel.name}
    _, var = layer.operators.whitened_conditional(padded, z, *operands, **options)
    fractions = var.flatten(2) / layer.variance
    with_ones = torch.cat([fractions.new_ones(1, 1, fractions.shape[2]), fractions])
    by_pixel = with_ones.expand(-1, math.prod(z.shape[2:]), -1)
    sums = functional.fold(by_pixel, x.shape[2:], z.shape[2:], 1, layer.padding, layer.stride)[:, 0]
    return sums[1:] / sums[0].clamp_min(1)
