"""Everything that decides a run on images, apart from its data."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from ..training.settings import RunSettings
from .architecture import Architecture


@dataclass(frozen=True)
class Settings(RunSettings):
    """For a classifier of images."""

    architecture: Architecture = field(default_factory=Architecture)
    image_size: int | None = None  # the side of the square that images are resized to
    whiten: bool = False
    flip: bool = False
    shift: int = 0  # pixels

    def flat(self) -> dict[str, Any]:
        values = asdict(self)
        return values.pop("architecture") | values

    def updated(self, **changes: Any) -> Self:
        names = [each.name for each in fields(Architecture) if each.name in changes]
        architecture = replace(self.architecture, **{name: changes.pop(name) for name in names})
        return super().updated(architecture=architecture, **changes)
