"""How training went, and how far the predictions can be trusted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from ..data import Split, Streamed
from ..images.learner import ImageModel
from ..models import metrics
from ..models.predictions import Prediction
from .canvas import panels, show, stretched

_MOST_NAMED = 20  # classes, in a confusion matrix
_CURVES = {
    "elbo": "ELBO for each datum, at the run's KL weight",
    "rows_per_second": "Rows a second",
    "images_per_second": "Images a second",
    "validation_accuracy": "Validation accuracy",
    "validation_nll": "Validation NLL",
    "validation_log_density": "Validation log density",
}


def training_curves(records: list[dict[str, float]]) -> Figure:
    names = [name for name in _CURVES if any(name in record for record in records)]
    figure, (row,) = panels(1, len(names), 3.4, 2.6)
    for axes, name in zip(row, names, strict=True):
        steps, values = zip(*((r["step"], r[name]) for r in records if name in r), strict=True)
        axes.plot(steps, values, ".-", markersize=3)
        axes.set(title=_CURVES[name], xlabel="step")
    return figure


def reliability_diagram(probs: Tensor, y: Tensor) -> Figure:
    count, confidence, right = metrics.reliability(probs, y)
    used = count > 0
    confidence, accuracy = (confidence / count)[used], (right / count)[used]
    figure, (row,) = panels(1, 2, 3.2, 3)
    row[0].plot([0, 1], [0, 1], "--", color="0.6", label="calibrated")
    row[0].plot(confidence, accuracy, "o-", label="this model")
    row[0].set(
        title=f"Calibration error {metrics.scores(probs, y)['ece']:.4f}",
        xlabel="confidence",
        ylabel="accuracy",
    )
    row[0].legend()
    row[1].stairs(count, np.linspace(0, 1, len(count) + 1), fill=True)
    row[1].set(title="Images in each bin", xlabel="confidence")
    return figure


def least_sure(data: Split | Streamed, prediction: Prediction, classes: Sequence[Any]) -> Figure:
    figure, grid = panels(3, 8, 1.1, 1.35)
    for axes in grid.flat:
        axes.set_axis_off()
    order = prediction.entropy.argsort(descending=True).tolist()
    for axes, index in zip(grid.flat, order, strict=False):
        probs, truth = prediction.probs[index], data.require_labels()[index]
        show(axes, stretched(data[index : index + 1].images[0]))
        guess = classes[int(probs.argmax())]
        axes.set_title(
            f"is {truth}\nsays {guess}, {probs.max():.0%}",
            size=8,
            color="k" if str(guess) == str(truth) else "C3",
        )
    figure.suptitle("The images with the highest predictive entropy")
    return figure


def confusion_matrix(probs: Tensor, y: Tensor, classes: Sequence[Any]) -> Figure:
    counts = metrics.confusion(probs, y).numpy()
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    side = 2.6 + 0.25 * min(len(classes), _MOST_NAMED)
    figure, ((axes,),) = panels(1, 1, side + 0.4, side)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the row")
    axes.set(title="Confusion matrix", xlabel="predicted", ylabel="true")
    if len(classes) <= _MOST_NAMED:
        names = [str(label)[:20] for label in classes]
        axes.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 3))
        axes.set_yticks(range(len(names)), names)
        for row, column in np.argwhere(counts):
            colour = "w" if shares[row, column] > 0.5 else "k"
            axes.text(column, row, counts[row, column], ha="center", va="center", c=colour, size=7)
    return figure


def most_novel(data: Split | Streamed, prediction: Prediction, classifier: ImageModel) -> Figure:
    """The least familiar images and the most familiar, over maps of what is new in them."""
    assert prediction.novelty is not None and prediction.unfamiliar is not None
    order = prediction.novelty.argsort(descending=True).tolist()
    chosen = list(dict.fromkeys(order[:7] + order[-2:]))
    images = data[np.array(chosen)]
    maps = classifier.novelty_map(images).numpy()
    figure, (above, below) = panels(2, len(chosen), 1.1, 1.25)
    for top, bottom, index, image, found in zip(
        above, below, chosen, images.images, maps, strict=True
    ):
        show(top, stretched(image))
        colour = "C3" if prediction.unfamiliar[index] else "k"
        top.set_title(f"novelty {prediction.novelty[index]:.1f}", size=8, color=colour)
        shown = show(bottom, found, cmap="magma", vmin=0, vmax=maps.max())
    figure.colorbar(shown, ax=below, label="unexplained")
    figure.suptitle("The least and most familiar images (red if flagged), and what is new in them")
    return figure
