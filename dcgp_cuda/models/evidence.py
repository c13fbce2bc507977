"""Shares the mean of one of a model's outputs f out among the places of its input."""

import torch
from torch import Tensor
from torch.nn import functional

from .convolutional import DeepConvGP, OutputLayer

_PATH_POINTS = 24  # at which integrated gradients are taken
_SPREAD = 0.55  # cells: the least deviation at which equal cells leave no ripple


@torch.no_grad()
def by_patch(layer: OutputLayer, x: Tensor, outputs: Tensor) -> Tensor:
    """Give the terms of the last layer's sum, w_p · k(x_p, Z) L⁻ᵀ q_mu_r, as (N, Ho, Wo).

    Args:
        layer: The last layer.
        x: Its input, (N, C, H, W).
        outputs: (N,): the output r for each image.
    """
    compared, z, lengthscale = layer.compared(x)
    options = {"stride": layer.stride, "kernel": layer.kernel.name}
    k = layer.operators.patch_rbf(compared, z, lengthscale, layer.variance, **options)
    weights = layer.q_mu.double()[outputs] @ layer.whitener()
    return (torch.einsum("nmhw,nm->nhw", k.double(), weights) * layer.w).to(x.dtype)


def _over_pixels(terms: Tensor, layer: OutputLayer, size: torch.Size) -> Tensor:
    """Share each patch's term evenly among its pixels. Padding gets none."""
    window = layer.z.shape[2:], 1, layer.padding, layer.stride
    covered = functional.unfold(terms.new_ones(1, 1, *size), *window)
    shares = covered / covered.sum(1, keepdim=True)
    return functional.fold(terms.flatten(1)[:, None] * shares, size, *window)[:, 0]


def integrated_gradients(model: DeepConvGP, x: Tensor, outputs: Tensor) -> Tensor:
    """Attribute f(x) − f(0) to the pixels, as (N, H, W), with the hidden layers at their means.

    This is the method of Sundararajan, Taly and Yan (2017): x times the mean gradient of f on the
    straight path from 0, which is a flat image of the training images' mean colour.
    """
    with torch.no_grad():
        whiteners = model.whiteners()
    total = torch.zeros_like(x)
    for point in range(_PATH_POINTS):
        with torch.enable_grad():
            on_path = (x.detach() * ((point + 0.5) / _PATH_POINTS)).requires_grad_()
            mean, _ = model(on_path, 0, whiteners)
            total += torch.autograd.grad(mean[0].gather(1, outputs[:, None]).sum(), on_path)[0]
    return (x.detach() * total).sum(1) / _PATH_POINTS


def evidence(model: DeepConvGP, x: Tensor, outputs: Tensor) -> Tensor:
    """Give each pixel's part in an output's mean, (N, H, W). Without hidden layers it is exact.

    Args:
        model: The model.
        x: Its input, (N, C, H, W).
        outputs: (N,): the output to explain for each image.
    """
    if model.hidden:
        return integrated_gradients(model, x, outputs)
    return _over_pixels(by_patch(model.output, x, outputs), model.output, x.shape[2:])


def spread(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Bring (N, h, w) maps to another height and width. Each keeps its sum.

    A cell is spread like a bell around its centre, so the peak lies where strong cells meet.
    """

    def shares(cells: int, pixels: int) -> Tensor:
        places, centres = (torch.arange(pixels) + 0.5) * cells / pixels, torch.arange(cells) + 0.5
        return (-0.5 * ((centres[:, None] - places) / _SPREAD).square()).softmax(1).to(maps)

    return shares(maps.shape[1], size[0]).T @ maps @ shares(maps.shape[2], size[1])
