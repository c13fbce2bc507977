"""Everything that decides a training run, apart from its data."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from ..errors import InputError
from ..limits import MAX_INDUCING, MAX_SIDE, require_range

DEFAULT_STEPS = 10_000
_RANGES: dict[str, tuple[float, ...]] = {  # the least, and the most if there is one
    "batch_size": (1,),
    "samples": (1, 1000),
    "learning_rate": (1e-12,),
    "mean_rate": (1e-12,),
    "kl_weight": (1e-4, 1),
    "steps": (1,),
    "minutes": (0.001,),
    "validation": (0, 0.9),
    "seed": (0, 2**32 - 1),
    "image_size": (1, MAX_SIDE),
    "shift": (0, 1000),
    "cutout": (0, MAX_SIDE),
    "layers": (0, 100),
    "width": (1, 10_000),
    "inducing": (1, MAX_INDUCING),
    "side_layer": (1,),
}


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What the trainer needs to know, whatever the model."""

    batch_size: int = 64  # in each process
    samples: int = 1  # draws through the hidden layers, for each image or row
    learning_rate: float = 0.04
    kl_weight: float = 0.1  # 1 is the ELBO itself; less tempers the posterior
    steps: int | None = None  # the run's length is one of these two, or else a default
    minutes: float | None = None
    validation: float = 0.0  # the share of the training data to hold out
    seed: int = 0

    def __post_init__(self) -> None:
        for name, bounds in _RANGES.items():
            if (value := getattr(self, name, None)) is not None:
                require_range(name.replace("_", " "), value, *bounds)
        if self.steps is not None and self.minutes is not None:
            raise InputError("give steps or minutes, not both")

    @property
    def total_steps(self) -> int:
        """The length of a run that is not timed."""
        return self.steps or DEFAULT_STEPS

    def flat(self) -> dict[str, Any]:
        """All settings by name."""
        return asdict(self)

    def updated(self, **changes: Any) -> Self:
        """A copy with changes, named as in `flat`. A new length replaces the old one."""
        if changes.keys() & {"steps", "minutes"}:
            changes = {"steps": None, "minutes": None} | changes
        return replace(self, **changes)
