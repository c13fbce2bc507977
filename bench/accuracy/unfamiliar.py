"""Images that a model should not be sure of, and how it takes them."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from dcgp_cuda import Classifier, Prediction, data
from dcgp_cuda.data.arrays import resized
from dcgp_cuda.models import metrics

if TYPE_CHECKING:
    from .experiments import Experiment

COUNT = 500  # of each kind
SETS = "mnist", "fashion-mnist", "notmnist", "cifar-10", "breastmnist.npz", "retinamnist.npz"
PLAIN, UNSEEN = ("noise", "flat"), "unseen classes"


def _made(shape: tuple[int, int, int], real: np.ndarray) -> dict[str, np.ndarray]:
    """The score was designed on `PLAIN` and the other sets, and on none of the rest."""
    random, size = np.random.default_rng(0), (COUNT, *shape)
    rows, columns = np.indices(shape[1:]) / max(shape[1:])

    def each(low: float, high: float, channels: int = 1) -> np.ndarray:
        return random.uniform(low, high, (COUNT, channels, 1, 1))

    angle = each(0, 2 * np.pi)
    along = np.cos(angle) * rows + np.sin(angle) * columns
    pixels = real[:COUNT].reshape(-1, shape[0], shape[1] * shape[2])
    return {
        "noise": random.integers(0, 256, size),
        "flat": np.broadcast_to(each(0, 255, shape[0]), size),
        "specks": 255 * (random.random(size) < each(0.02, 0.5)),
        "waves": 128 + each(60, 127, shape[0]) * np.sin(each(10, 80) * along),
        "ramps": each(0, 255, shape[0]) + each(60, 200, shape[0]) * along,
        "shuffled pixels": pixels[..., random.permutation(pixels.shape[2])].reshape(-1, *shape),
    }


def _like(images: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    if images.shape[1] != shape[0]:
        images = images.mean(1, keepdims=True).round().astype(np.uint8).repeat(shape[0], 1)
    return resized(images, shape[1:])


def sets(experiment: "Experiment", root: Path) -> dict[str, np.ndarray]:
    """Bytes in the shape of the experiment's images, by kind."""
    test = data.test_part(root / experiment.data)
    if experiment.classes:
        return {UNSEEN: test.images[test.labels >= experiment.classes]}
    made = {k: v.clip(0, 255).astype(np.uint8) for k, v in _made(test.shape, test.images).items()}
    return made | {
        name.removesuffix(".npz"): _like(data.test_part(root / name).images[:COUNT], test.shape)
        for name in SETS
        if name != experiment.data
    }


def share_sure(probs: Tensor) -> float:
    return float((probs.amax(1) > 0.9).double().mean())


def measure(
    classifier: Classifier, test: data.Images, found: Prediction, others: dict[str, np.ndarray]
) -> dict[str, Any]:
    """With the novelty score, and by the entropy of the same model without it."""
    without = copy.deepcopy(classifier)
    without.model.novelty = None
    plain, kinds = without.predict_quietly([test]), {}
    for kind, images in others.items():
        new, unguarded = (c.predict_quietly([images], layout="NCHW") for c in (classifier, without))
        kinds[kind] = {
            "novelty": metrics.auroc(found.novelty, new.novelty),
            "entropy": metrics.auroc(plain.entropy, unguarded.entropy),
            "sure": share_sure(new.probs),
            "sure_without": share_sure(unguarded.probs),
        }
    return {
        "flagged": float(found.unfamiliar.double().mean()),
        "nll_without": metrics.scores(plain.probs, classifier.encode(test))["nll"],
        "unfamiliar": kinds,
    }
