"""Named recipes. docs/training.md says how each was chosen."""

from ..limits import require_choice
from .settings import Settings

_PAPER = Settings(
    batch_size=32,
    kl_weight=1.0,
    inducing=384,
    channels=10,
    positions=False,
    normalise=False,
    optimiser="adam",
    smoothing=0.0,
    balance=False,
    shift=0,
    validation=0.0,
    covariance="full",
    likelihood="robust-max",
    samples=10,
    steps=250_000,
    learning_rate=0.01,
    covariance_rate=1.0,
    kl_warm_up=0.0,
)

_CIFAR = Settings(steps=20_000, whiten=True, flip=True)

_ELBO = Settings(
    kl_weight=1.0, validation=0.0, smoothing=0.0, balance=False, calibrate=False, shift=0
)

PRESETS = {
    "mnist": Settings(steps=15_000),
    "cifar": _CIFAR,
    "cifar-large": _CIFAR.updated(
        layers="3:1:max2:m48:c48,3:1:max2:m128:c96,3:1:same:m192:c128,"
        "3:1:same:max2:m192:c128,3:1:m256",
        learning_rate=0.03,
        kl_weight=2e-4,
        smoothing=0.1,
        shift=3,
        cutout=8,
    ),
    "mnist-elbo": _ELBO.updated(steps=30_000),
    "cifar-elbo": _ELBO.updated(
        layers="3:1:max2:m32:c16,3:1:m96:c16,3:1:same:max2:m96:c16,3:1:same:max2:m128:c32,2:1:m256",
        steps=55_000,
        batch_size=64,
        whiten=True,
        symmetric=True,
        learning_rate=0.015,
        mean_rate=3.0,
        covariance_rate=6.0,
        kl_warm_up=0.7,
    ),
    "paper-mnist-1": _PAPER.updated(layers="5:1"),
    "paper-mnist-2": _PAPER.updated(layers="5:2,5:1"),
    "paper-mnist-3": _PAPER.updated(layers="4:2,5:1,5:1"),
    "paper-cifar-1": _PAPER.updated(layers="5:1"),
    "paper-cifar-2": _PAPER.updated(layers="5:3,5:1"),
    "paper-cifar-3": _PAPER.updated(layers="4:2,5:1,5:1"),
}


def preset(name: str) -> Settings:
    """Look a preset up by its name. An unknown name is an `InputError`."""
    require_choice("preset", name, tuple(PRESETS))
    return PRESETS[name]
