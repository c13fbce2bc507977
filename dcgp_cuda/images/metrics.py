"""How good predicted probabilities are, and how honest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

CALIBRATION_BINS = 15


def reliability(probs: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sort (N, classes) predictions of (N,) classes into equal bins of confidence.

    Returns:
        Each bin's count, its summed confidence, and its number of right predictions.
    """
    (confidence, predicted), y = probs.detach().cpu().max(1), y.cpu()
    bins = (confidence * CALIBRATION_BINS).long().clamp_max(CALIBRATION_BINS - 1)
    count, summed, right = (
        torch.bincount(bins, weights.double(), CALIBRATION_BINS)
        for weights in (torch.ones_like(y), confidence, predicted == y)
    )
    return count, summed, right


def losses(probs: Tensor, y: Tensor) -> Tensor:
    """Compute the (N,) negative log probabilities of the true classes."""
    return -probs.gather(1, y[:, None])[:, 0].double().clamp_min(1e-300).log()


def scores(probs: Tensor, y: Tensor) -> dict[str, float]:
    """Give the accuracy, the mean negative log likelihood and the expected calibration error."""
    probs, y = probs.detach().cpu(), y.cpu()
    _, confidence, right = reliability(probs, y)
    return {
        "accuracy": float(right.sum()) / len(y),
        "nll": float(losses(probs, y).mean()),
        "ece": float((confidence - right).abs().sum()) / len(y),
        "count": len(y),
    }


def auroc(negative: Tensor, positive: Tensor) -> float:
    """Give the chance that a positive case scores higher than a negative one. Ties count half."""
    from sklearn.metrics import roc_auc_score  # slow to import

    truth = np.repeat([False, True], [len(negative), len(positive)])
    return float(roc_auc_score(truth, torch.cat([negative, positive]).numpy(force=True)))


def by_label(
    probs: Tensor, predicted: Tensor, present: Tensor, absent: Tensor, names: Sequence[Any]
) -> dict[str, Any]:
    """Give each class's or label's precision and recall, and their mean AUC against the rest.

    Args:
        probs: The probabilities, (N, names).
        predicted: Whether each was predicted to be present, (N, names).
        present: Whether it is known to be.
        absent: Whether it is known not to be.
        names: Of the classes or labels.
    """
    per_class, aucs = {}, []
    for name, p, said, yes, no in zip(
        names, probs.T, predicted.T, present.T, absent.T, strict=True
    ):
        hits, false_alarms, count = (int(each.sum()) for each in (said & yes, said & no, yes))
        per_class[str(name)] = {
            "precision": hits / (hits + false_alarms) if hits + false_alarms else None,
            "recall": hits / count if count else None,
            "count": count,
        }
        if count and no.any():
            aucs.append(auroc(p[no], p[yes]))
    return {"auc": sum(aucs) / len(aucs) if aucs else None, "per_class": per_class}
