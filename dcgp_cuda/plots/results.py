"""How training went, and how far the predictions can be trusted."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor

from ..data import Images
from ..images import metrics
from ..images.model import ImageModel
from ..images.tasks import Regression
from ..likelihoods.predictions import Flags
from .canvas import depict, panels, show

_MAX_NAMED = 20  # classes or labels, in one picture
_MAX_TARGETS, _MAX_INTERVALS, _MAX_EXPLAINED = 4, 500, 12
_CURVES = {
    "elbo": "ELBO for each datum, at the run's KL weight",
    "rows_per_second": "Rows a second",
    "images_per_second": "Images a second",
    "validation_accuracy": "Validation accuracy",
    "validation_nll": "Validation NLL",
    "validation_log_density": "Validation log density",
}


def training_curves(records: list[dict[str, float]]) -> Figure:
    """Plot each figure of a run's log against the step."""
    titles = dict(_CURVES)
    if weight := records[-1].get("kl_weight"):
        titles["elbo"] = f"{'ELBO' if weight == 1 else 'Tempered objective'} for each datum"
    names = [name for name in _CURVES if any(name in record for record in records)]
    figure, (row,) = panels(1, len(names), 3.4, 2.6)
    for axes, name in zip(row, names, strict=True):
        steps, values = zip(*((r["step"], r[name]) for r in records if name in r), strict=True)
        axes.plot(steps, values, ".-", markersize=3)
        axes.set(title=titles[name], xlabel="step")
    return figure


def reliability_diagram(probs: Tensor, y: Tensor) -> Figure:
    """Plot accuracy against confidence, for (N, classes) probabilities and (N,) true classes."""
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
    row[1].set(title="Predictions in each bin", xlabel="confidence")
    return figure


def least_sure(data: Images, prediction: Any, model: ImageModel) -> Figure:
    """Show the images that the model is least sure of, with its predictions."""
    figure, grid = panels(3, 8, 1.2, 1.35)
    for axes in grid.flat:
        axes.set_axis_off()
    task = model.task
    truths, predicted = task.true_labels(data), task.predicted_labels(prediction)
    if isinstance(task, Regression):
        spread, what = prediction.sd[:, 0], f"widest intervals for {model.targets[0]}"
        wrong = ~prediction.holds(torch.tensor(task.values(data)))[:, 0]
    else:
        spread, what = prediction.entropy, "highest predictive entropy"
        wrong = np.not_equal(truths, predicted)
    if not task.numeric:
        confidence = prediction.probs.amax(1)
        predicted = [f"{label}, {p:.0%}" for label, p in zip(predicted, confidence, strict=True)]
    for axes, index in zip(grid.flat, spread.argsort(descending=True).tolist(), strict=False):
        depict(axes, data[index : index + 1].images[0])
        truth, guess = (str(each[index])[:24] or "none" for each in (truths, predicted))
        axes.set_title(f"is {truth}\nsays {guess}", size=8, color="C3" if wrong[index] else "k")
    figure.suptitle(f"The inputs with the {what} (red if wrong)")
    return figure


def against_observed(
    names: Sequence[str], observed: Any, middle: Any, low: Any, high: Any
) -> Figure:
    """Plot predictions and the ends of their 95% intervals against the truth, all (N, targets)."""
    figure, (row,) = panels(1, min(observed.shape[1], _MAX_TARGETS), 3.8, 3.6)
    some = np.random.default_rng(0).permutation(len(observed))[:_MAX_INTERVALS]
    for t, axes in enumerate(row):
        y, lows, highs = (np.asarray(each[:, t]) for each in (observed, low, high))
        axes.vlines(y[some], lows[some], highs[some], alpha=0.25)
        axes.plot(y[some], middle[some, t], ".", markersize=3)
        axes.axline((lows[0], lows[0]), slope=1, color="0.4", linestyle="--")
        covered = ((lows <= y) & (y <= highs))[np.isfinite(y)].mean()
        axes.set(title=f"The 95% intervals hold {covered:.0%}", ylabel="predicted")
        axes.set_xlabel(f"observed {names[t]}")
    return figure


def roc_curves(probs: Tensor, y: Tensor, names: Sequence[Any]) -> Figure:
    """Plot each label's ROC curve, from (N, labels) probabilities and truths."""
    from sklearn.metrics import auc, roc_curve  # slow to import

    figure, ((axes,),) = panels(1, 1, 5, 3.6)
    axes.set_prop_cycle(color=colormaps["tab20"](range(_MAX_NAMED)))
    (chance,) = axes.plot([0, 1], [0, 1], "--", color="0.6")
    curves = {"chance": chance}
    for name, p, truth in zip(names[:_MAX_NAMED], probs.T, y.T, strict=False):
        p, truth = p[truth.isfinite()], truth[truth.isfinite()]
        if 0 < truth.sum() < len(truth):
            rates = roc_curve(truth, p)[:2]
            (curves[f"{name}: {auc(*rates):.3f}"],) = axes.plot(*rates)
    axes.set(title="Each label's ROC curve", xlabel="false positive rate", ylabel="recall")
    figure.legend(curves.values(), curves, loc="outside right center", title="AUC", fontsize=8)
    return figure


def confusion_matrix(probs: Tensor, y: Tensor, classes: Sequence[Any]) -> Figure:
    """Show how often each of the (N,) true classes was predicted as each class."""
    from sklearn.metrics import confusion_matrix as count_pairs  # slow to import

    counts = count_pairs(y.cpu(), probs.argmax(1).cpu(), labels=range(len(classes)))
    fractions = counts / counts.sum(1, keepdims=True).clip(1)
    side = 2.6 + 0.25 * min(len(classes), _MAX_NAMED)
    figure, ((axes,),) = panels(1, 1, side + 0.4, side)
    figure.colorbar(
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1), label="fraction of the row"
    )
    axes.set(title="Confusion matrix", xlabel="predicted", ylabel="true")
    if len(classes) <= _MAX_NAMED:
        names = [str(label)[:20] for label in classes]
        axes.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 3))
        axes.set_yticks(range(len(names)), names)
        for row, column in np.argwhere(counts):
            colour = "w" if fractions[row, column] > 0.5 else "k"
            axes.text(column, row, counts[row, column], ha="center", va="center", c=colour, size=7)
    return figure


def most_novel(data: Images, prediction: Flags, model: ImageModel) -> Figure:
    """Show the least familiar images and the most familiar, over maps of what is new in them."""
    assert prediction.novelty is not None and prediction.unfamiliar is not None
    order = prediction.novelty.argsort(descending=True).tolist()
    chosen = list(dict.fromkeys(order[:7] + order[-2:]))
    images = data[np.array(chosen)]
    maps = model.novelty_map(images).numpy()
    figure, (above, below) = panels(2, len(chosen), 1.1, 1.25)
    for top, bottom, index, image, novelty_map in zip(
        above, below, chosen, images.images, maps, strict=True
    ):
        depict(top, image)
        colour = "C3" if prediction.unfamiliar[index] else "k"
        top.set_title(f"novelty {prediction.novelty[index]:.1f}", size=8, color=colour)
        shown = show(bottom, novelty_map, cmap="magma", vmin=0, vmax=maps.max())
    figure.colorbar(shown, ax=below, label="unexplained")
    figure.suptitle("The least and most familiar inputs (red if flagged), and what is new in them")
    return figure


def evidence(model: ImageModel, images: Any, label: Any = None) -> Figure:
    """Show a few images, each over the map that `explain` gives of it.

    Args:
        model: A trained model.
        images: Anything that `predict` takes. The first twelve are shown.
        label: What to explain, as `explain` takes it.
    """
    batches = model.input_spec.batches(images, _MAX_EXPLAINED)
    pixels = torch.cat([*itertools.islice(batches, _MAX_EXPLAINED)])[:_MAX_EXPLAINED].numpy()
    encoded = model.encoded(Images(pixels, on_scale=True))
    titles = model.task.predicted_labels(model.predict(encoded))
    figure, (above, below) = panels(2, len(pixels), 1.25, 1.3)
    maps = model.explain(encoded, label).numpy()
    for top, bottom, image, title, own in zip(above, below, pixels, titles, maps, strict=True):
        depict(top, image)
        top.set_title(f"says {str(title)[:18] or 'none'}", size=8)
        shown = show(bottom, own / (abs(own).max() or 1), cmap="RdBu_r", vmin=-1, vmax=1)
    figure.colorbar(shown, ax=below, ticks=[-1, 0, 1]).set_ticklabels(["against", "", "for"])
    figure.suptitle(f"The evidence for {'each prediction' if label is None else label}")
    return figure
