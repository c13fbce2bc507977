"""Everything that decides a regression, apart from its table."""

from dataclasses import dataclass, replace
from typing import Any, Self

from ..data import Table
from ..errors import InputError
from ..models.sizes import LayerSize, require_few_parameters
from ..training.settings import RunSettings

MAX_CARRIED = 256  # inputs that a hidden layer passes on by default
MIN_STEPS = 2000  # by default


@dataclass(frozen=True)
class Shape:
    """A model's sizes, with nothing left to a default."""

    layers: int
    width: int
    inducing: int
    side_layer: int

    def sizes(self, inputs: int, targets: int, draws: int) -> list[LayerSize]:
        sizes = []
        for depth in range(self.layers):
            last, width = depth == self.layers - 1, self.width if depth else inputs
            outputs = targets if last else self.width
            joint = 0 if last or not depth else 3 * draws  # a row's paths are drawn together
            values = (draws if depth else 1) * (2 * width + self.inducing + 3 * outputs + joint)
            sizes.append(LayerSize(self.inducing, width, outputs, last, values))
        return sizes


@dataclass(frozen=True, kw_only=True)
class RegressionSettings(RunSettings):
    """None leaves a setting to `suited_to`."""

    layers: int = 2  # of GPs; 0 is the exact GP
    width: Any = None
    inducing: Any = None
    side_layer: int = 1  # the hidden layer that a side node takes its input from
    batch_size: int = 256
    samples: Any = None
    learning_rate: float = 0.03
    kl_weight: Any = None

    def suited_to(self, table: Table) -> Self:
        """With every default filled in. Refuses a model that cannot be built."""
        rows, inputs = len(table), len(table.inputs)
        defaults = {
            "width": min(inputs, MAX_CARRIED) + 1,
            "inducing": min(max(50 * inputs, rows // 3), rows, 200),
            "samples": min(max(2048 // min(rows, self.batch_size), 4), 16),
            "kl_weight": 0.75 if rows >= 100 else 1.0,  # tempering overfits a small table
            "steps": None if self.minutes else min(max(rows // 3, MIN_STEPS), 10_000),
        }
        unset: dict[str, Any] = {k: v for k, v in defaults.items() if getattr(self, k) is None}
        suited = replace(self, **unset)
        if table.sides and self.side_layer >= self.layers:
            raise InputError(
                f"a side node on hidden layer {self.side_layer} needs at least "
                f"{self.side_layer + 1} layers; found {self.layers}"
            )
        if self.layers:
            require_few_parameters(suited.shape.sizes(inputs, len(table.targets), suited.samples))
        return suited

    @property
    def shape(self) -> Shape:
        return Shape(self.layers, self.width, self.inducing, self.side_layer)
