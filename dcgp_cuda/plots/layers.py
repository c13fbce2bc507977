"""What the layers have learnt: the paper's figures, and the last layer's weights."""

import copy
import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional

from ..data import Images
from ..errors import InputError
from ..images.features import Features
from ..images.model import ImageModel
from ..images.tasks import Regression
from ..models.convolutional import DeepConvGP
from ..models.initialise import sample_patches
from .canvas import depict_in_cell, panels, show, stretched

_POINTS, _MIN_POINTS = 1500, 5  # in an embedding
_MAX_CLASSES, _MAX_CHANNELS, _MAX_PATCHES = 20, 16, 100  # in one picture
_METHODS = "The first two principal components", "Embedded by UMAP"


@dataclass(frozen=True)
class Trace:
    """Some images on their way through a model, in one sample."""

    data: Images
    inputs: list[Tensor]  # of each layer
    outputs: Tensor
    groups: dict[Any, np.ndarray]  # the rows that are alike in their labels

    @classmethod
    @torch.no_grad()
    def of(cls, model: ImageModel, data: Images) -> "Trace":
        """Send at most 1,500 of the images through a copy of the model, on the CPU."""
        if len(data) < _MIN_POINTS:
            raise InputError(f"embedding needs {_MIN_POINTS} images; {data.name} has {len(data)}")
        data = data[np.random.default_rng(0).permutation(len(data))[:_POINTS]]
        model = copy.deepcopy(model).cpu()
        x = torch.cat([*model.inputs(data, len(data))])
        inputs, noise = [x], model.model.shared_noise(1)
        mean, _ = model.model(x, 1, None, noise, lambda sample, _: inputs.append(sample[: len(x)]))
        return cls(data, inputs, mean[0], _groups(model, data))


def _groups(model: ImageModel, data: Images) -> dict[Any, np.ndarray]:
    """By class, by set of labels, or by fifth of the first continuous target."""
    labels = np.array(model.task.true_labels(data))
    if isinstance(model.task, Regression):
        values = model.task.values(data)[:, 0]
        fifths = np.array_split(values.argsort()[: np.isfinite(values).sum()], _MIN_POINTS)
        return {f"{labels[rows[0]]} to {labels[rows[-1]]}": rows for rows in fifths if rows.size}
    return {
        "none" if label == "" else label: np.flatnonzero(labels == label)
        for label in np.unique(labels).tolist()
    }


def _embedding(points: Tensor, by_umap: bool) -> np.ndarray:
    rows = points.detach().flatten(1).double()
    if not by_umap:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            left, lengths, _ = torch.pca_lowrank(rows, min(10, *rows.shape), niter=4)
        return functional.pad(left * lengths, (0, 1))[:, :2].numpy()  # there may be only one
    with warnings.catch_warnings(action="ignore"):  # about parts of UMAP that are not used
        from umap import UMAP  # slow to import

        umap = UMAP(min(15, len(rows) - 1), metric="precomputed", init="random", random_state=0)
        return umap.fit_transform(torch.cdist(rows, rows).fill_diagonal_(0).numpy())


def representations(trace: Trace, by_umap: bool = False) -> Figure:
    """Embed the images in a plane after each layer, coloured by their labels."""
    first = "Features" if isinstance(trace.data, Features) else "Images"
    titles = [first, *(f"Layer {depth}" for depth in range(1, len(trace.inputs) + 1))]
    figure, (row,) = panels(1, len(titles), 3, 3)
    for axes, title, points in zip(row, titles, [*trace.inputs, trace.outputs], strict=True):
        places = _embedding(points, by_umap)
        dots = [axes.scatter(*places[rows].T, s=5, linewidths=0) for rows in trace.groups.values()]
        axes.set(title=title, xticks=[], yticks=[])
    if len(dots) <= 10:  # there are ten colours
        figure.legend(dots, [*map(str, trace.groups)], loc="outside right center", markerscale=3)
    figure.suptitle(_METHODS[by_umap])
    return figure


def patch_spaces(trace: Trace, model: DeepConvGP, by_umap: bool = False) -> Figure:
    """Embed each layer's patches and its inducing patches in one plane."""
    figure, (row,) = panels(1, len(model.layers), 3.4, 3.4)
    generator = torch.Generator().manual_seed(0)
    for depth, (axes, layer, x) in enumerate(zip(row, model.layers, trace.inputs, strict=True), 1):
        patches = sample_patches(x, layer, _POINTS, generator)
        places = _embedding(torch.cat([patches, layer.z.cpu().flatten(1)]), by_umap)
        axes.scatter(*places[:_POINTS].T, s=5, linewidths=0, color="0.65", label="patches")
        axes.scatter(*places[_POINTS:].T, s=9, linewidths=0, color="C3", label="inducing patches")
        axes.set(title=f"Layer {depth}", xticks=[], yticks=[])
    figure.legend(
        *row[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, markerscale=2
    )
    figure.suptitle(_METHODS[by_umap])
    return figure


def _mosaic(pictures: list[np.ndarray], columns: int) -> np.ndarray:
    framed = [np.pad(picture, ((0, 1), (0, 1), (0, 0)), constant_values=1) for picture in pictures]
    framed += [np.ones_like(framed[0])] * (-len(framed) % columns)
    return np.vstack([np.hstack(framed[i : i + columns]) for i in range(0, len(framed), columns)])


def inducing_patches(model: DeepConvGP) -> Figure:
    """Show each layer's first hundred inducing patches."""
    figure, (row,) = panels(1, len(model.layers), 3.4, 3.4)
    for depth, (axes, layer) in enumerate(zip(row, model.layers, strict=True), 1):
        z = layer.z.detach().cpu()[:_MAX_PATCHES]
        show(axes, _mosaic([stretched(patch) for patch in z], math.ceil(len(z) ** 0.5)))
        note = ", three channels" if z.shape[1] > 3 else ""
        axes.set_title(f"Layer {depth}: {len(z)} of {len(layer.z)}{note}")
    return figure


def draws(trace: Trace, depth: int) -> Figure:
    """Show an image of each group, beside a sample of each channel of that hidden layer."""
    firsts = [(label, rows[0]) for label, rows in trace.groups.items()][:_MAX_CLASSES]
    channels = trace.inputs[depth][:, :_MAX_CHANNELS]
    # One set of axes with a cell for each picture: a grid of them takes seconds to lay out.
    columns = 1 + channels.shape[1]
    figure, ((axes,),) = panels(1, 1, 0.6 * columns, 0.6 * len(firsts))
    for row, (_, index) in enumerate(firsts):
        for column, image in enumerate([trace.data.images[index], *channels[index, :, None]]):
            depict_in_cell(axes, image, row, column)
    axes.set_yticks(range(len(firsts)), [str(label) for label, _ in firsts])
    axes.tick_params(length=0)
    limits = {"xlim": (-0.5, columns - 0.5), "ylim": (len(firsts) - 0.5, -0.5)}
    axes.set(xticks=[], frame_on=False, aspect=1, **limits)
    figure.suptitle(f"Layer {depth}: a sample of each channel")
    return figure


def patch_weights(model: DeepConvGP) -> Figure:
    """Show the weight that the last layer gives to each patch."""
    w = model.output.w.numpy(force=True)
    figure, ((axes,),) = panels(1, 1, 3.6, 3)
    image = axes.imshow(w, cmap="RdBu_r", vmin=-abs(w).max(), vmax=abs(w).max())
    axes.set(title="The last layer's patch weights", xlabel="column", ylabel="row")
    axes.locator_params(integer=True, min_n_ticks=1)
    figure.colorbar(image)
    return figure
