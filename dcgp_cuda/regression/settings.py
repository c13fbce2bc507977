"""Everything that decides a regression, apart from its table."""

from dataclasses import dataclass

from ..data import Table
from ..errors import InputError
from ..limits import MOST_INDUCING, MOST_PARAMETERS, require_range
from ..settings import RunSettings

MOST_CARRIED = 256  # inputs that a hidden layer passes on by default
_INDUCING = 200
_PATHS = 2048  # rows × draws in a step


@dataclass(frozen=True)
class Shape:
    """A model's sizes, with nothing left to a default."""

    layers: int
    width: int
    inducing: int
    side_layer: int

    def memory(self, rows: int, draws: int) -> dict[str, int]:
        """The least bytes that a training step needs, as `limits.require_memory` takes them."""
        paths = rows * draws if self.layers > 1 else rows
        each = self.layers * (self.inducing + 4 * self.width) + 3 * draws * max(0, self.layers - 2)
        return {
            "Lower inducing or width.": 64
            * self.layers
            * self.inducing
            * (self.inducing + self.width),
            "Lower batch size or samples.": 8 * paths * each,
        }


@dataclass(frozen=True, kw_only=True)
class RegressionSettings(RunSettings):
    """None suits a setting to the table."""

    layers: int = 2  # of GPs; 0 is the exact GP
    width: int | None = None
    inducing: int | None = None
    side_layer: int = 1  # the hidden layer that a side node takes its input from
    batch_size: int = 256
    learning_rate: float = 0.03
    kl_weight: float = 0.75

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("layers", self.layers, 0, 100)
        require_range("side layer", self.side_layer, 1)
        if self.width is not None:
            require_range("width", self.width, 1, 10_000)
        if self.inducing is not None:
            require_range("inducing", self.inducing, 1, MOST_INDUCING)

    def shape(self, table: Table) -> Shape:
        inputs, targets = len(table.inputs), len(table.targets)
        if table.sides and self.side_layer >= self.layers:
            raise InputError(
                f"a side node on hidden layer {self.side_layer} needs at least "
                f"{self.side_layer + 1} layers; found {self.layers}"
            )
        width = self.width or min(inputs, MOST_CARRIED) + 1
        inducing = self.inducing or min(len(table), 50 * inputs, _INDUCING)
        count = inducing * (inputs + targets * inducing // 2) + self.layers * width * (
            3 * inducing + width
        )
        if count > MOST_PARAMETERS:
            raise InputError(
                f"the model would have {count:,} parameters, and the limit is "
                f"{MOST_PARAMETERS:,}. Lower inducing or width."
            )
        return Shape(self.layers, width, inducing, self.side_layer)

    def draws(self, batch_size: int) -> int:
        """A small batch leaves time for more."""
        return self.samples or min(max(_PATHS // batch_size, 4), 16)

    @staticmethod
    def default_steps(rows: int) -> int:
        return min(max(rows // 3, 2000), 10_000)
