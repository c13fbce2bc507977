"""Builds a model from an architecture, and starts it from the data so that it trains."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..errors import notify
from ..likelihoods import Likelihood
from .architecture import Architecture, LayerPlan, Shape, unread_pixels
from .convolutional import DeepConvGP, HiddenLayer, OutputLayer
from .sparse import SparseGP

IMAGES = 500  # more than this add nothing to the start
_PATCHES_PER_INDUCING, _MIN_PATCHES = 16, 4096


def build(architecture: Architecture, image_shape: Shape, classes: int) -> DeepConvGP:
    """Build a model for (C, H, W) images whose values are yet to be loaded or initialised."""
    *plans, last = architecture.plan(image_shape, classes)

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
            kernel=architecture.kernel,
            ard=architecture.ard,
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
        normalised=bool(architecture.normalise),
        kernel=architecture.kernel,
        ard=architecture.ard,
    )
    return DeepConvGP(hidden, output, architecture.make_likelihood(classes), architecture.symmetric)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def from_data(
    x: Tensor,
    classes: int | Sequence[Any],
    architecture: Architecture | None = None,
    seed: int = 0,
    trained: Sequence[HiddenLayer] = (),
    kl_weight: float = 1.0,
    likelihood: Likelihood | None = None,
) -> DeepConvGP:
    """Build a model, and start it from the data layer by layer, so that it is ready to train.

    Inducing patches come from k-means over each layer's own input. Random ones do not learn.

    Args:
        x: Standardised training images, (N, C, H, W). At most 500 of them are used.
        classes: The number of classes, labels or targets, or a list of their names. With a
            likelihood of your own, it is the number of outputs that this needs.
        architecture: The model's shape. By default it is suited to the images.
        seed: Decides which images and patches are used.
        trained: Hidden layers, of which the first layers are to be copies.
        kl_weight: The KL weight that the model will be trained at. Hidden layers start with that
            fraction of the variance, and with whitened means that make up for it.
        likelihood: One to use in place of the architecture's.

    Returns:
        The model, on the device of x, in float64 if x is and otherwise in float32.
    """
    shape = x.shape[1], x.shape[2], x.shape[3]
    architecture = (architecture or Architecture()).suited_to(shape, len(x))
    x = x if x.dtype == torch.float64 else x.float()
    classes = len(classes) if isinstance(classes, Sequence) else classes
    if unread := unread_pixels(architecture.plan(shape, classes)):
        notify(
            f"These layers never read {unread:,} of each image's {shape[1] * shape[2]:,} pixels. "
            "Add :same to those with a stride, or choose strides that fit."
        )
    generator = torch.Generator().manual_seed(seed)
    model = build(architecture, shape, classes)
    model.likelihood = likelihood or model.likelihood
    for depth, layer in enumerate(trained):
        model.hidden[depth] = copy.deepcopy(layer).cpu()
    if x.dtype == torch.float64:
        model.double()
    device, x = x.device, x[torch.randperm(len(x), generator=generator)[:IMAGES]].cpu()
    for depth, layer in enumerate(model.layers):
        if is_new := depth >= len(trained):
            count = max(_PATCHES_PER_INDUCING * len(layer.z), _MIN_PATCHES)
            patches = sample_patches(x, layer, count, generator)
            _place_inducing(layer, patches, 1.0 if architecture.normalise else 0.7, generator)
            if isinstance(layer, HiddenLayer):
                layer.kernel.log_variance.add_(math.log(kl_weight))
                _start_hidden(layer, patches, architecture.mean, generator)
        if isinstance(layer, HiddenLayer):
            x = layer.draw(x, torch.rand(2, generator=generator), momentum=float(is_new))[0]
    model.output.kernel.log_variance.fill_(math.log(model.output.start_variance(kl_weight)))
    if model.output.locations is not None:
        model.output.locations.uniform_(-1, 1, generator=generator)
    return model.to(device)


def cluster_centres(rows: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Find (count, D) k-means centres of the distinct rows or, if they are too few, repeat them."""
    from sklearn.cluster import KMeans  # slow to import, and prediction does not need it

    distinct = rows.unique(dim=0)
    if len(distinct) <= count:
        return distinct[torch.arange(count) % len(distinct)]
    seed = int(torch.randint(2**31, (), generator=generator))
    k_means = KMeans(count, n_init=1, max_iter=10, random_state=seed).fit(distinct.numpy())
    return torch.from_numpy(k_means.cluster_centers_)


def sample_patches(x: Tensor, layer: SparseGP, count: int, generator: torch.Generator) -> Tensor:
    """Pick patches at random from a layer's (N, C, H, W) input, as (count, C·h·w)."""
    x = functional.pad(x, (layer.padding[1],) * 2 + (layer.padding[0],) * 2)
    height, width = layer.z.shape[2:]
    windows = x.unfold(2, height, layer.stride[0]).unfold(3, width, layer.stride[1])  # a view
    n, row, column = (
        torch.randint(windows.shape[i], (count,), generator=generator) for i in (0, 2, 3)
    )
    return windows[n, :, row, column].flatten(1)


def _place_inducing(
    layer: SparseGP, patches: Tensor, factor: float, generator: torch.Generator
) -> None:
    """Z from k-means, and the lengthscale `factor` times the patches' median distance."""
    centres = cluster_centres(patches, len(layer.z), generator)
    distances = torch.pdist(patches[:1000])
    distances = distances[distances > 0]
    lengthscale = factor * float(distances.median()) if len(distances) else 1.0
    noise = torch.randn(centres.shape, generator=generator) * (
        0.03 * lengthscale / centres.shape[1] ** 0.5
    )
    layer.z.copy_((centres + noise).view_as(layer.z))
    layer.kernel.log_lengthscale.fill_(math.log(lengthscale))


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
