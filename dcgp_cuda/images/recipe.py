"""The default model and training, suited to the images' size and number.

docs/training.md gives the rules in words, and docs/results.md what they reach.
"""

import math
from typing import Any

Shape = tuple[int, int, int]  # (C, H, W)

_WIDTHS = (32, 16), (64, 32), (64, 64), (128, 64)  # inducing patches and channels, by depth
_LAST_SIDE = 4  # of the map that the last layer takes


def _spelt(sides: list[int]) -> str:
    return str(sides[0]) if sides[0] == sides[1] else f"{sides[0]}x{sides[1]}"


def default_layers(shape: Shape, count: int, inducing: int | None, channels: int | None) -> str:
    """Halve each side until it is small. Padding and rounding up leave no pixel unread."""
    sides = list(shape[1:])
    layers: list[str] = []

    def add(pools: bool) -> None:
        m, c = _WIDTHS[min(len(layers), len(_WIDTHS) - 1)]
        blocks = [2 if pools and side > _LAST_SIDE else 1 for side in sides]
        text = f"{_spelt([3 if side > 1 else 1 for side in sides])}:1:same"
        text += f":max{_spelt(blocks)}" * (max(blocks) > 1)
        layers.append(text + f":m{m}" * (not inducing) + f":c{c}" * (not channels))
        sides[:] = (math.ceil(side / block) for side, block in zip(sides, blocks, strict=True))

    while max(sides) > 2 * _LAST_SIDE:
        add(pools=True)
    add(pools=False)
    add(pools=True)
    return ",".join([*layers, f"{_spelt([min(3, side) for side in sides])}:1"])


def training(shape: Shape, count: int, batch_size: int | None) -> dict[str, Any]:
    """The settings that the user may leave open."""
    return {
        "normalise": True,
        "optimiser": "muon",
        "batch_size": 64,
        "learning_rate": 0.03,
        "kl_weight": 1e-3,
        "shift": 0,
        "validation": min(0.1, 1000 / count),
        "steps": 600,
    }
