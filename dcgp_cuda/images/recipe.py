"""The default model and training, suited to the images' size and number.

docs/training.md gives the rules in words, and docs/results.md what they reach.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..data import Images
from ..data.arrays import Shape

# Inducing patches and channels of the hidden layers, and the last layer's inducing patches.
_NARROW = ((16, 16), (48, 32), (64, 48), (96, 64)), 128
_WIDE = ((32, 32), (96, 64), (128, 64), (128, 96)), 256
_SCARCE, _MANY = 3000, 10_000  # images
_FEW_CLASSES = 20
_ENOUGH = 200  # images of a class, however large the others are
_SMALL_SIDE, _LAST_SIDE = 8, 4
_MIN_STEPS, _MAX_IMAGES = 300, 1_000_000  # in a run
_IMAGES_A_MINUTE = 150_000  # roughly, on a small CPU


def _spelt(sides: list[int]) -> str:
    return str(sides[0]) if sides[0] == sides[1] else f"{sides[0]}x{sides[1]}"


def _geometry(sides: list[int]) -> Iterator[str]:
    """Each layer's patches and pooling.

    Padding, and pooling that rounds up, leave no pixel unread.
    """
    strides = [1 if side <= 40 else 2 if side <= 80 else 4 for side in sides]
    along = 3 if min(sides) > 1 else 5  # a signal's patches have one axis to see with
    late_layers = 0
    while late_layers < 2:
        late_layers += max(sides) <= _SMALL_SIDE
        sizes = [
            2 * s if s > 1 else along if n > 1 else 1 for n, s in zip(sides, strides, strict=True)
        ]
        padded = max(strides) > 1 or any(1 < side <= _SMALL_SIDE for side in sides) or late_layers
        axes = zip(sides, sizes, strides, strict=True)
        sides = [(n + 2 * (size // 2) * bool(padded) - size) // s + 1 for n, size, s in axes]
        blocks = [2 if side > _LAST_SIDE and late_layers != 1 else 1 for side in sides]
        pooling = f":max{_spelt(blocks)}" * (max(blocks) > 1)
        yield f"{_spelt(sizes)}:{_spelt(strides)}{':same' * bool(padded)}{pooling}"
        sides = [math.ceil(side / block) for side, block in zip(sides, blocks, strict=True)]
        strides = [1, 1]
    yield f"{_spelt([min(3, side) for side in sides])}:1"


def default_layers(shape: Shape, count: int, inducing: int | None, channels: int | None) -> str:
    """A size that the user gave holds for every layer."""
    widths, last = _WIDE if count >= _MANY and shape[0] > 1 else _NARROW
    *hidden, output = _geometry(list(shape[1:]))
    # The last two layers are the widest, and those before them grow towards that.
    early = [widths[min(depth, 2)] for depth in range(len(hidden) - 2)]
    layers = [
        text + f":m{m}" * (not inducing) + f":c{c}" * (not channels)
        for text, (m, c) in zip(
            hidden, [*early, *widths[2:]] if early else widths[1:3], strict=True
        )
    ]
    return ",".join([*layers, output + f":m{last}" * (not inducing)])


def likelihood(data: Images) -> str:
    if not data.numeric:
        return "softmax"
    return "bernoulli" if np.isin(data.require_labels(), (0, 1)).all() else "gaussian"


def training(data: Images, given: dict[str, Any]) -> dict[str, Any]:
    """Values for the settings that may be left open, beside those that were `given`."""
    count, classes = len(data), 10 if data.numeric else len(np.unique(data.classes()))
    few = count < _MANY
    batch_size = given["batch_size"] or (64 if few else 128)
    images = min(500 * (count * min(classes, 10)) ** 0.5, _MAX_IMAGES)
    steps = given["steps"] or max(math.ceil(images / max(batch_size, 64)), _MIN_STEPS)
    seen = given["minutes"] * _IMAGES_A_MINUTE if given["minutes"] else steps * batch_size
    epochs = seen / count  # the more there are, the more there is to over-fit
    smooths = few and given["likelihood"] == "softmax" and given["kl_weight"] != 1
    # From scarce images, a few classes are learnt best by fast inducing patches and slow means.
    scarce = (
        smooths and count < _SCARCE and classes <= _FEW_CLASSES and given["optimiser"] != "adam"
    )
    kl_weight = 1e-3 if few else min(max(round(epochs / 25_000, 4), 1e-4), 1e-3)
    can_spare = count >= 10 * (1 if data.numeric else classes) and not data.validation
    return {
        "normalise": True,
        "optimiser": "muon",
        "balance": not data.numeric,
        "batch_size": batch_size,
        "steps": steps,
        "learning_rate": 0.1 if scarce else 0.025,
        "mean_rate": 0.125 if scarce else 1.0,
        "kl_weight": 3e-3 if scarce else kl_weight,
        "smoothing": 0.1 if smooths else 0.0,
        "shift": min(max(data.shape[1:]) // (14 if few else 16), (epochs > 4) + (epochs > 15)),
        "validation": min(0.1, 1000 / count) if can_spare else 0.0,
    }


def balanced_rows(labels: np.ndarray) -> np.ndarray:
    """Every row, and those of a rare class again and again, or training would hardly meet them."""
    _, inverse, counts = np.unique(labels, return_inverse=True, return_counts=True)
    least = min(int(counts.mean() / 5), _ENOUGH)
    return np.arange(len(labels)).repeat(np.maximum(least // counts, 1)[inverse])
