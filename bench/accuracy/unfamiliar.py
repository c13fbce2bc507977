"""Images that a model should not be sure of, and how it takes them."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from dcgp_cuda import ImageModel, Prediction, data
from dcgp_cuda.data.arrays import resized
from dcgp_cuda.images import metrics

from .corruptions import corrupted

if TYPE_CHECKING:
    from .experiments import Experiment

COUNT = 200  # images of each kind
SURE = 0.9
SETS = "mnist", "fashion-mnist", "notmnist", "cifar-10", "breastmnist.npz", "retinamnist.npz"
CLEAN, UNSEEN = "none", "unseen classes"


def _made(shape: tuple[int, int, int], real: np.ndarray) -> dict[str, np.ndarray]:
    """Six kinds of garbage."""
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
        return {UNSEEN: test.images[test.labels >= experiment.classes][: 4 * COUNT]}
    made = {k: v.clip(0, 255).astype(np.uint8) for k, v in _made(test.shape, test.images).items()}
    return made | {
        name.removesuffix(".npz"): _like(data.test_part(root / name).images[:COUNT], test.shape)
        for name in SETS
        if name != experiment.data
    }


class Predictions(NamedTuple):
    """One model's predictions of some images, with its novelty score and without it."""

    scored: Prediction
    plain: Prediction


def both_predictions(model: ImageModel, images: Any) -> Predictions:
    """What `predict` gives with `novelty` on and off, from one pass through the layers."""
    tensors = model.raw_batches([images], model.samples, "NCHW", novelty=True)
    plain = tensors[: len(Prediction._fields)]
    return Predictions(*(model.present(each, model.samples) for each in (tensors, plain)))


def _fraction(mask: Tensor) -> float:
    return float(mask.double().mean())


def _against(real: Predictions, other: Predictions) -> dict[str, float]:
    return {
        "novelty": metrics.auroc(real.scored.novelty, other.scored.novelty),
        "entropy": metrics.auroc(real.plain.entropy, other.plain.entropy),
        "flagged": _fraction(other.scored.unfamiliar),
        "sure": _fraction(other.scored.probs.amax(1) > SURE),
        "sure_without": _fraction(other.plain.probs.amax(1) > SURE),
    }


def _scores(predictions: Predictions, y: Tensor) -> dict[str, Any]:
    """The accuracy, NLL and ECE with the score and without it, and the fraction that it flags."""
    scores = {name: metrics.scores(each.probs, y) for name, each in predictions._asdict().items()}
    return scores | {"flagged": _fraction(predictions.scored.unfamiliar)}


def measure(
    experiment: "Experiment",
    root: Path,
    predict: Callable[[np.ndarray], Predictions],
    images: np.ndarray,
    y: Tensor,
    real: Predictions,
) -> dict[str, Any]:
    """Show a model the experiment's unfamiliar images, and any corrupted ones.

    Args:
        experiment: What the model was trained for.
        root: The folder of data sets.
        predict: The model.
        images: Its test images.
        y: Their class indices.
        real: Its predictions of them.
    """
    others = sets(experiment, root)
    result = {
        "real": _scores(real, y),
        "unfamiliar": {kind: _against(real, predict(each)) for kind, each in others.items()},
    }
    if experiment.corruptions:
        versions = [(CLEAN, images[:COUNT]), *corrupted(images[:COUNT])]
        result["corruptions"] = {name: _scores(predict(x), y[:COUNT]) for name, x in versions}
    return result
