"""Everything that decides a regression, apart from its table."""

from dataclasses import dataclass, replace
from typing import Any, Self

from ..data import Table
from ..errors import InputError
from ..limits import MOST_PARAMETERS
from ..training.settings import RunSettings

MOST_CARRIED = 256  # inputs that a hidden layer passes on by default
LEAST_STEPS = 2000  # by default


@dataclass(frozen=True)
class Shape:
    """A model's sizes, with nothing left to a default."""

    layers: int
    width: int
    inducing: int
    side_layer: int

    def parameters(self, inputs: int, targets: int) -> int:
        hidden = self.layers * self.width * (3 * self.inducing + self.width)
        return hidden + self.inducing * (inputs + targets * self.inducing // 2)

    def memory(self, rows: int, draws: int) -> dict[str, int]:
        """The least bytes that a training step needs, as `limits.require_memory` takes them."""
        paths = rows * draws if self.layers > 1 else rows
        each = self.layers * (self.inducing + 4 * self.width) + 3 * draws * max(0, self.layers - 2)
        matrices = self.layers * self.inducing * (self.inducing + self.width)
        return {
            "Lower inducing or width.": 64 * matrices,
            "Lower batch size or samples.": 8 * paths * each,
        }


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
            "width": min(inputs, MOST_CARRIED) + 1,
            "inducing": min(max(50 * inputs, rows // 3), rows, 200),
            "samples": min(max(2048 // min(rows, self.batch_size), 4), 16),
            "kl_weight": 0.75 if rows >= 100 else 1.0,  # tempering overfits a small table
            "steps": None if self.minutes else min(max(rows // 3, LEAST_STEPS), 10_000),
        }
        unset: dict[str, Any] = {k: v for k, v in defaults.items() if getattr(self, k) is None}
        suited = replace(self, **unset)
        if table.sides and self.side_layer >= self.layers:
            raise InputError(
                f"a side node on hidden layer {self.side_layer} needs at least "
                f"{self.side_layer + 1} layers; found {self.layers}"
            )
        if (count := suited.shape.parameters(inputs, len(table.targets))) > MOST_PARAMETERS:
            raise InputError(
                f"the model would have {count:,} parameters, and the limit is "
                f"{MOST_PARAMETERS:,}. Lower inducing or width."
            )
        return suited

    @property
    def shape(self) -> Shape:
        return Shape(self.layers, self.width, self.inducing, self.side_layer)
