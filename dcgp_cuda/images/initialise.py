"""Builds a model from an architecture, and starts it from the data so that it trains."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..data.arrays import Shape
from ..errors import notify
from ..models.clustering import cluster_centres
from ..models.convolutional import DeepConvGP
from ..models.hidden import HiddenLayer
from ..models.layers import PatchGP
from ..models.output import OUTPUT_VARIANCE, OutputLayer
from .architecture import Architecture, LayerPlan, unread_pixels

IMAGES = 500  # more than this add nothing to the start
_PATCHES_PER_INDUCING, _MIN_PATCHES = 16, 4096


def build(architecture: Architecture, image_shape: Shape, names: Sequence[Any]) -> DeepConvGP:
    """A model of the right shape, whose values are yet to be loaded or initialised."""
    *plans, last = architecture.plan(image_shape, len(names))

    def patches(count: int, plan: LayerPlan) -> Tensor:
        return torch.zeros(count, plan.input_shape[0], *plan.size)

    has_mean = architecture.mean != "zero"
    hidden = [
        HiddenLayer(
            patches(plan.inducing, plan),
            plan.outputs,
            lengthscale=1.0,
            variance=0.1 if has_mean else 1.0,
            full=architecture.covariance == "full",
            stride=plan.stride,
            padding=plan.padding,
            mean_filter=patches(plan.outputs, plan) if has_mean else None,
            pool=plan.pool,
            max_pool=plan.max_pool,
            normalise=bool(architecture.normalise),
        )
        for plan in plans
    ]
    output = OutputLayer(
        patches(last.inducing, last),
        last.outputs,
        last.grid,
        lengthscale=1.0,
        stride=last.stride,
        padding=last.padding,
        locations=torch.zeros(last.inducing, 2) if architecture.positions else None,
    )
    return DeepConvGP(hidden, output, architecture.likelihood_for(names))


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def from_data(
    x: Tensor,
    classes: int | Sequence[Any],
    architecture: Architecture | None = None,
    seed: int = 0,
    trained: Sequence[PatchGP] = (),
    kl_weight: float = 1.0,
) -> DeepConvGP:
    """A model for standardised images x, (N, C, H, W), in their dtype and on their device.

    `classes` is the number of classes, labels or targets, or their names. Its first layers are
    copies of `trained`. For training at a lower `kl_weight`, hidden layers start with that share
    of the variance, and with whitened means that make up for it.
    """
    shape = x.shape[1], x.shape[2], x.shape[3]
    architecture = (architecture or Architecture()).suited_to(shape, len(x))
    x = x if x.dtype == torch.float64 else x.float()
    names = classes if isinstance(classes, Sequence) else range(classes)
    if unread := unread_pixels(architecture.plan(shape, len(names))):
        notify(
            f"These layers never read {unread:,} of each image's {shape[1] * shape[2]:,} pixels. "
            "Add :same to those with a stride, or choose strides that fit."
        )
    generator = torch.Generator().manual_seed(seed)
    model = build(architecture, shape, names)
    if x.dtype == torch.float64:
        model.double()
    device, x = x.device, x[torch.randperm(len(x), generator=generator)[:IMAGES]].cpu()
    for depth, layer in enumerate(model.layers):
        if depth < len(trained):
            layer.load_state_dict(trained[depth].state_dict())
        else:
            count = max(_PATCHES_PER_INDUCING * len(layer.z), _MIN_PATCHES)
            patches = sample_patches(x, layer, count, generator)
            _place_inducing(layer, patches, 1.0 if architecture.normalise else 0.7, generator)
            if isinstance(layer, HiddenLayer):
                layer.log_variance.add_(math.log(kl_weight))
                _start_hidden(layer, patches, architecture.mean, generator)
        if isinstance(layer, HiddenLayer):
            share = float(depth >= len(trained))
            x = layer.draw(x, torch.rand(2, generator=generator), share=share)[0]
    model.output.log_variance.fill_(math.log(output_variance(architecture, kl_weight)))
    if model.output.locations is not None:
        model.output.locations.uniform_(-1, 1, generator=generator)
    return model.to(device)


def output_variance(architecture: Architecture, kl_weight: float) -> float:
    """The last layer's σ² at the start. Far-tempered, it too starts with less noise."""
    return min(OUTPUT_VARIANCE, 1000 * kl_weight) if architecture.normalise else OUTPUT_VARIANCE


def sample_patches(x: Tensor, layer: PatchGP, count: int, generator: torch.Generator) -> Tensor:
    """(count, D), drawn at random from the layer's input."""
    x = functional.pad(x, (layer.padding[1],) * 2 + (layer.padding[0],) * 2)
    height, width = layer.z.shape[2:]
    windows = x.unfold(2, height, layer.stride[0]).unfold(3, width, layer.stride[1])  # a view
    n, row, column = (
        torch.randint(windows.shape[i], (count,), generator=generator) for i in (0, 2, 3)
    )
    return windows[n, :, row, column].flatten(1)


def _place_inducing(
    layer: PatchGP, patches: Tensor, reach: float, generator: torch.Generator
) -> None:
    """Z from k-means, and the lengthscale `reach` times the patches' median distance."""
    centres = cluster_centres(patches, len(layer.z), generator)
    distances = torch.pdist(patches[:1000])
    distances = distances[distances > 0]
    lengthscale = reach * float(distances.median()) if len(distances) else 1.0
    noise = torch.randn(centres.shape, generator=generator) * (
        0.03 * lengthscale / centres.shape[1] ** 0.5
    )
    layer.z.copy_((centres + noise).view_as(layer.z))
    layer.log_lengthscale.fill_(math.log(lengthscale))


def _principal_filters(patches: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """(count, D): leading principal axes, then random ones. Outputs have a mean variance of 1."""
    centred = patches - patches.mean(0)
    axes = torch.linalg.svd(centred, full_matrices=False).Vh[:count]
    extra = torch.randn(count - len(axes), patches.shape[1], generator=generator).to(axes)
    filters = torch.cat([axes, functional.normalize(extra)])
    return filters / (float((centred @ filters.T).square().mean().sqrt()) or 1.0)


def _start_hidden(
    layer: HiddenLayer, patches: Tensor, mean: str, generator: torch.Generator
) -> None:
    """Make the layer pass its input on from the first step, rather than noise alone."""
    outputs, (_, channels, height, width) = len(layer.q_mu), layer.z.shape
    filters = _principal_filters(patches, outputs, generator)
    if layer.mean_filter is None:
        values = (layer.z.flatten(1) - patches.mean(0)) @ filters.T  # (M, R): the mean of u
        layer.q_mu.copy_((layer.whitener() @ values.double()).T)
    elif mean == "linear":
        layer.mean_filter.copy_(filters.view_as(layer.mean_filter))
    else:
        shared = range(min(outputs, channels))
        layer.mean_filter[shared, shared, height // 2, width // 2] = 1
