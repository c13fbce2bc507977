"""Named recipes. docs/training.md says how each was chosen."""

from .architecture import require_choice
from .settings import Settings

_PAPER = Settings().updated(
    inducing=384,
    positions=False,
    covariance="full",
    likelihood="robust-max",
    samples=10,
    steps=250_000,
)

PRESETS = {
    "paper-mnist-1": _PAPER.updated(layers="5:1"),
    "paper-mnist-2": _PAPER.updated(layers="5:2,5:1"),
    "paper-mnist-3": _PAPER.updated(layers="4:2,5:1,5:1"),
    "paper-cifar-1": _PAPER.updated(layers="5:1"),
    "paper-cifar-2": _PAPER.updated(layers="5:3,5:1"),
    "paper-cifar-3": _PAPER.updated(layers="4:2,5:1,5:1"),
}


def preset(name: str) -> Settings:
    require_choice("preset", name, tuple(PRESETS))
    return PRESETS[name]
