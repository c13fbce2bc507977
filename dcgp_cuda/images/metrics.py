"""How good a classifier's predictions are, and how honest."""

import torch
from torch import Tensor

from ..data import Split, Streamed
from ..models.convolutional import PREDICTION_SAMPLES
from .classifier import Classifier

CALIBRATION_BINS = 15


def reliability(probs: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For equal-width bins of confidence: the count, the summed confidence, the number right."""
    confidence, guess = probs.max(1)
    bins = (confidence * CALIBRATION_BINS).long().clamp_max(CALIBRATION_BINS - 1)
    count, summed, right = (
        torch.bincount(bins, weights.double(), CALIBRATION_BINS)
        for weights in (torch.ones_like(y), confidence, guess == y)
    )
    return count, summed, right


def scores(probs: Tensor, y: Tensor) -> dict[str, float]:
    _, confidence, right = reliability(probs, y)
    return {
        "accuracy": float(right.sum()) / len(y),
        "nll": -float(probs[torch.arange(len(y)), y].clamp_min(1e-300).log().mean()),
        "ece": float((confidence - right).abs().sum()) / len(y),
        "count": len(y),
    }


def auroc(familiar: Tensor, unfamiliar: Tensor) -> float:
    """The chance that an unfamiliar image has a higher score than a familiar one."""
    from sklearn.metrics import roc_auc_score  # slow to import

    truth = [0] * len(familiar) + [1] * len(unfamiliar)
    return float(roc_auc_score(truth, torch.cat([familiar, unfamiliar])))


def evaluate(
    classifier: Classifier,
    data: Split | Streamed,
    ood: Split | Streamed | None = None,
    samples: int = PREDICTION_SAMPLES,
) -> dict[str, float]:
    """`scores`, and with `ood` the AUROC of telling its images apart by predictive entropy."""
    y, prediction = classifier.encode(data), classifier.predict(data, samples)
    found = scores(prediction.probs, y)
    if ood is not None:
        found["auroc"] = auroc(prediction.entropy, classifier.predict(ood, samples).entropy)
    return found
