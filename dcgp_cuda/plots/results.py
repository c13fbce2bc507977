"""How training went, and how far the predictions can be trusted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from ..data import Split, Streamed
from ..models import metrics
from ..models.convolutional import Prediction
from .canvas import panels, show, stretched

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
