"""How good a classifier's predictions are, and how honest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

CALIBRATION_BINS = 15


def reliability(probs: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For equal-width bins of confidence: the count, the summed confidence, the number right."""
    (confidence, guess), y = probs.detach().cpu().max(1), y.cpu()
    bins = (confidence * CALIBRATION_BINS).long().clamp_max(CALIBRATION_BINS - 1)
    count, summed, right = (
        torch.bincount(bins, weights.double(), CALIBRATION_BINS)
        for weights in (torch.ones_like(y), confidence, guess == y)
    )
    return count, summed, right


def losses(probs: Tensor, y: Tensor) -> Tensor:
    """(N,): the negative log probability of each true class."""
    return -probs.gather(1, y[:, None])[:, 0].double().clamp_min(1e-300).log()


def scores(probs: Tensor, y: Tensor) -> dict[str, float]:
    probs, y = probs.detach().cpu(), y.cpu()
    _, confidence, right = reliability(probs, y)
    return {
        "accuracy": float(right.sum()) / len(y),
        "nll": float(losses(probs, y).mean()),
        "ece": float((confidence - right).abs().sum()) / len(y),
        "count": len(y),
    }


def auroc(negative: Tensor, positive: Tensor) -> float:
    """The chance that a positive case has a higher score than a negative one. Ties count half."""
    ordered, positive = negative.detach().cpu().sort().values, positive.detach().cpu().contiguous()
    below = sum(torch.searchsorted(ordered, positive, right=right).sum() for right in (False, True))
    return int(below) / (2 * len(negative) * len(positive))


def confusion(probs: Tensor, y: Tensor) -> Tensor:
    """(classes, classes): how often the class of each row was called that of each column."""
    probs, y, count = probs.cpu(), y.cpu(), probs.shape[1]
    return torch.bincount(y * count + probs.argmax(1), minlength=count**2).view(count, count)


def by_class(probs: Tensor, y: Tensor, classes: Sequence[Any]) -> dict[str, Any]:
    """`auc` is the mean over the classes present, each against the rest. None is undefined."""
    probs, y = probs.cpu(), y.cpu()
    guess, size = probs.argmax(1), len(classes)
    counts, calls, hits = (
        torch.bincount(t, minlength=size).tolist() for t in (y, guess, y[guess == y])
    )
    aucs = [
        auroc(probs[y != i, i], probs[y == i, i]) for i in range(size) if 0 < counts[i] < len(y)
    ]
    return {
        "auc": sum(aucs) / len(aucs) if aucs else None,
        "per_class": {
            str(label): {
                "precision": right / called if called else None,
                "recall": right / count if count else None,
                "count": count,
            }
            for label, count, called, right in zip(classes, counts, calls, hits, strict=True)
        },
    }
