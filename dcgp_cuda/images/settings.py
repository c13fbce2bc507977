"""Everything that decides a run on images, apart from its data."""

from dataclasses import KW_ONLY, asdict, dataclass, field, fields, replace
from typing import Any, Self

from ..data import Images
from ..data.parts import several
from ..limits import require_choice
from ..training.settings import RunSettings
from . import recipe
from .architecture import Architecture

_CHOICES = {"optimiser": ("muon", "adam"), "precision": ("float32", "bfloat16")}


@dataclass(frozen=True)
class Settings(RunSettings):
    """For a model of images. None leaves a setting to `suited_to`."""

    architecture: Architecture = field(default_factory=Architecture)
    image_size: int | None = None  # the side of the square that images are resized to
    whiten: bool = False
    flip: bool = False
    shift: Any = None  # pixels
    _: KW_ONLY
    cutout: int = 0  # the side of the square of each image that is blanked, in pixels
    optimiser: Any = None
    precision: Any = None  # of the distances while training; `train` suits it to the device
    balance: Any = None  # whether the images of rare classes are repeated
    batch_size: Any = None
    learning_rate: Any = None
    mean_rate: Any = None  # a factor on the learning rates of the posterior means
    kl_weight: Any = None
    validation: Any = None
    target: Any = None  # these four say how to read the data; see `data.parts.Reading`
    files: str | None = None
    group: str | None = None
    layout: str | None = None
    label_separator: str | None = None
    minus_one: str | None = None
    spelling: str | None = None
    keep_outliers: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, choices in _CHOICES.items():
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), choices)
        object.__setattr__(self, "target", several(self.target) or None)

    def filled_from(self, values: dict[str, Any]) -> Self:
        """With these values, named as in `flat`, for the settings that were left open."""
        length = {"steps", "minutes"} if self.steps or self.minutes else set()
        unset = {name for name, value in self.flat().items() if value in (None, "")} - length
        return self.updated(**{name: values[name] for name in unset & values.keys()})

    def suited_to(self, data: Images) -> Self:
        """With every default filled in."""
        chosen = self.filled_from({"likelihood": recipe.likelihood(data)})
        suited = chosen.filled_from(recipe.training(chosen.labelled(data), chosen.flat()))
        return replace(suited, architecture=suited.architecture.suited_to(data.shape, len(data)))

    def usual_precision(self, has_fast_bfloat16: bool) -> str:
        """Only normalised inputs are rounded."""
        return "bfloat16" if self.architecture.normalise and has_fast_bfloat16 else "float32"

    def labelled(self, data: Images) -> Images:
        """With the labels as the likelihood takes them."""
        if self.architecture.task.numeric:
            return data.with_numbers()
        data.classes()
        return data

    def flat(self) -> dict[str, Any]:
        values = asdict(self)
        return values.pop("architecture") | values

    def updated(self, **changes: Any) -> Self:
        names = [each.name for each in fields(Architecture) if each.name in changes]
        architecture = replace(self.architecture, **{name: changes.pop(name) for name in names})
        return super().updated(architecture=architecture, **changes)
