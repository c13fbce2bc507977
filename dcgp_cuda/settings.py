"""Everything that decides a training run, apart from its data."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from .architecture import Architecture, require_range
from .errors import InputError

DEFAULT_STEPS = 10_000


@dataclass(frozen=True)
class Settings:
    architecture: Architecture = field(default_factory=Architecture)
    batch_size: int = 64
    samples: int = 1  # draws through the hidden layers, for each image
    learning_rate: float = 0.04
    kl_weight: float = 0.1  # 1 is the ELBO itself; less tempers the posterior
    steps: int | None = None  # the run's length is one of these two, or DEFAULT_STEPS
    minutes: float | None = None
    whiten: bool = False
    flip: bool = False
    shift: int = 0  # pixels
    validation: float = 0.0  # the share of the training images to hold out
    seed: int = 0

    def __post_init__(self) -> None:
        require_range("batch size", self.batch_size, 1)
        require_range("samples", self.samples, 1, 1000)
        require_range("learning rate", self.learning_rate, 1e-12)
        require_range("KL weight", self.kl_weight, 1e-4, 1)
        require_range("shift", self.shift, 0, 1000)
        require_range("validation", self.validation, 0, 0.9)
        require_range("seed", self.seed, 0, 2**32 - 1)
        if self.steps is not None and self.minutes is not None:
            raise InputError("give steps or minutes, not both")
        if self.steps is not None:
            require_range("steps", self.steps, 1)
        if self.minutes is not None:
            require_range("minutes", self.minutes, 0.001)

    def flat(self) -> dict[str, Any]:
        """All settings by name, the architecture's included."""
        values = asdict(self)
        return values.pop("architecture") | values

    def updated(self, **changes: Any) -> "Settings":
        """A copy with changes, named as in `flat`. A new length replaces the old one."""
        names = [each.name for each in fields(Architecture) if each.name in changes]
        architecture = replace(self.architecture, **{name: changes.pop(name) for name in names})
        if changes.keys() & {"steps", "minutes"}:
            changes = {"steps": None, "minutes": None} | changes
        return replace(self, architecture=architecture, **changes)
