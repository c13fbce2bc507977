"""The settings of the trainer."""

from dataclasses import dataclass
from typing import Any, Self

from ..errors import InputError
from ..limits import MAX_SIDE
from ..models.sparse import Rates
from ..options import Options, option, resolved

_FIRST_KL_FACTOR = 0.01  # on the KL weight, as a warm-up begins


@dataclass(frozen=True, kw_only=True)
class RunSettings(Options):
    """What the trainer needs to know, whatever the model."""

    steps: int | None = option(None, "The length of the run, in steps.", minimum=1)
    minutes: float | None = option(
        None, "The length of the run in time, in place of steps.", minimum=0.001, otherwise="none"
    )
    batch_size: int | None = option(
        None, "The images or rows in a step, for each process.", minimum=1
    )
    samples: int | None = option(
        None, "The samples through the hidden layers for each of them.", minimum=1, maximum=1000
    )
    learning_rate: float | None = option(
        None,
        "The learning rate at its peak. It falls to zero over the last 80% of the run.",
        minimum=1e-12,
    )
    kl_weight: float | None = option(
        None,
        "The weight of the KL term. 1 is the plain ELBO, and less tempers the posterior.",
        minimum=1e-4,
        maximum=1,
    )
    validation: float | None = option(
        None,
        "The fraction of the training data that is held out, to choose the model to keep.",
        minimum=0,
        maximum=0.9,
    )
    seed: int = option(
        0, "Decides the start, the batches and the samples.", minimum=0, maximum=2**32 - 1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None and self.minutes is not None:
            raise InputError("give steps or minutes, not both")

    def open_options(self) -> set[str]:
        """Give the names of the options that are still to be chosen. One length is enough."""
        has_length = self.steps or self.minutes
        return super().open_options() - ({"steps", "minutes"} if has_length else set())

    def updated(self, **changes: Any) -> Self:
        """Make a copy in which the named options have new values. A new length replaces the old."""
        if changes.keys() & {"steps", "minutes"}:
            changes = {"steps": None, "minutes": None} | changes
        return super().updated(**changes)

    @property
    def rates(self) -> Rates:
        """What the layers need in order to choose their learning rates."""
        return Rates()

    @property
    def rounds(self) -> bool:
        """Whether training rounds the patches between hidden layers to bfloat16."""
        return False

    def kl_weight_at(self, fraction_done: float) -> float:
        """Give the KL weight of a step's gradient, when so much of the run is done."""
        return resolved(self.kl_weight)


@dataclass(frozen=True, kw_only=True)
class FitSettings(RunSettings):
    """What the trainer needs to know for a model of images."""

    optimiser: str | None = option(
        None,
        "Muon takes orthogonalised momentum steps for the inducing patches and the hidden means, "
        "and leaves the rest to Adam, after a warm-up of 5% of the run.",
        choices=("muon", "adam"),
        otherwise="muon",
    )
    mean_rate: float | None = option(
        None, "A factor on the learning rates of the posterior means.", minimum=1e-12
    )
    covariance_rate: float | None = option(
        None,
        "A factor on the learning rates of the posterior standard deviations.",
        minimum=1e-12,
    )
    kl_warm_up: float | None = option(
        None,
        "The fraction of the run over which the KL weight rises, from a hundredth of its value.",
        minimum=0,
        maximum=0.9,
        otherwise="none, but for the plain ELBO",
    )
    precision: str | None = option(
        None,
        "The precision of the distances between hidden layers, while training.",
        choices=("float32", "bfloat16"),
        otherwise="bfloat16 where it is faster",
    )
    flip: bool = option(False, "Whether training images are mirrored at random.")
    shift: int | None = option(
        None, "Move training images at random by up to so many pixels.", minimum=0, maximum=1000
    )
    cutout: int = option(
        0,
        "Blank a random square with this side in each training image.",
        minimum=0,
        maximum=MAX_SIDE,
    )
    balance: bool | None = option(
        None, "Whether training repeats the images of rare classes.", otherwise="on for classes"
    )

    @property
    def rates(self) -> Rates:
        """What the layers need in order to choose their learning rates."""
        factors = self.kl_weight, self.mean_rate, self.covariance_rate
        return Rates(self.optimiser == "muon", *map(resolved, factors))

    @property
    def rounds(self) -> bool:
        """Whether training rounds the patches between hidden layers to bfloat16."""
        return self.precision == "bfloat16"

    def kl_weight_at(self, fraction_done: float) -> float:
        """Let the weight rise geometrically, so that the layers learn before the prior prunes."""
        left = max(0, 1 - fraction_done / self.kl_warm_up) if self.kl_warm_up else 0
        return resolved(self.kl_weight) * _FIRST_KL_FACTOR**left
