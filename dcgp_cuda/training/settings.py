"""The settings of the trainer."""

from dataclasses import dataclass
from typing import Any, Self

from ..errors import InputError
from ..limits import MAX_SIDE
from ..models.sparse import Rates
from ..options import Options, option, resolved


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
        return Rates(self.optimiser == "muon", resolved(self.kl_weight), resolved(self.mean_rate))

    @property
    def rounds(self) -> bool:
        """Whether training rounds the patches between hidden layers to bfloat16."""
        return self.precision == "bfloat16"
