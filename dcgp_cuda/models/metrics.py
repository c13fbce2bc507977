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


def by_label(
    probs: Tensor, called: Tensor, present: Tensor, names: Sequence[Any]
) -> dict[str, Any]:
    """From three (N, names) tensors. `auc` is the mean of each against the rest, where defined."""
    counts, calls, hits = (each.sum(0).tolist() for each in (present, called, called & present))
    aucs = [
        auroc(p[~truth], p[truth])
        for p, truth, count in zip(probs.T, present.T, counts, strict=True)
        if 0 < count < len(probs)
    ]
    return {
        "auc": sum(aucs) / len(aucs) if aucs else None,
        "per_class": {
            str(name): {
                "precision": right / said if said else None,
                "recall": right / count if count else None,
                "count": count,
            }
            for name, count, said, right in zip(names, counts, calls, hits, strict=True)
        },
    }


def by_class(probs: Tensor, y: Tensor, classes: Sequence[Any]) -> dict[str, Any]:
    probs, indices = probs.cpu(), torch.arange(len(classes))
    return by_label(probs, probs.argmax(1, True) == indices, y.cpu()[:, None] == indices, classes)
