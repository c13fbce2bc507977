"""Everything that decides a regression, apart from its table."""

from dataclasses import dataclass
from typing import Self

from ..data import Table
from ..errors import InputError
from ..kernels import KERNELS
from ..limits import MAX_INDUCING
from ..models.sizes import LayerSize, require_few_parameters
from ..options import documented, option, resolved
from ..training.settings import RunSettings

MAX_CARRIED = 256  # inputs that a hidden layer passes on by default
MIN_STEPS = 2000  # by default


@dataclass(frozen=True)
class Shape:
    """A model's sizes and covariance function, with nothing left to a default."""

    layers: int
    width: int
    inducing: int
    side_layer: int
    kernel: str = "rbf"

    def sizes(self, inputs: int, targets: int, draws: int) -> list[LayerSize]:
        """Count what each layer holds in a training step with so many samples."""
        sizes = []
        for depth in range(self.layers):
            last, width = depth == self.layers - 1, self.width if depth else inputs
            outputs = targets if last else self.width
            joint = 0 if last or not depth else 3 * draws  # a row's paths are drawn together
            values = (draws if depth else 1) * (2 * width + self.inducing + 3 * outputs + joint)
            sizes.append(LayerSize(self.inducing, width, outputs, last, values))
        return sizes


@documented
@dataclass(frozen=True, kw_only=True)
class RegressionSettings(RunSettings):
    """The options of `regress`. What is left open is suited to the table."""

    layers: int = option(
        2, "The GP layers. 1 is a sparse GP, and 0 is the exact GP.", minimum=0, maximum=100
    )
    width: int | None = option(None, "The outputs of a hidden layer.", minimum=1, maximum=10_000)
    inducing: int | None = option(
        None, "The inducing points in a layer.", minimum=1, maximum=MAX_INDUCING
    )
    side_layer: int = option(1, "The hidden layer that a side node hangs on, from 1.", minimum=1)
    kernel: str = option("rbf", "The covariance function of every layer.", choices=tuple(KERNELS))

    def suited_to(self, table: Table) -> Self:
        """Make a copy with nothing left open. A model that cannot be built is an `InputError`."""
        rows, inputs, batch_size = len(table), len(table.inputs), self.batch_size or 256
        suited = self.filled_from(
            {
                "width": min(inputs, MAX_CARRIED) + 1,
                "inducing": min(max(50 * inputs, rows // 3), rows, 200),
                "steps": min(max(rows // 3, MIN_STEPS), 10_000),
                "batch_size": batch_size,
                "samples": min(max(2048 // min(rows, batch_size), 4), 16),
                "learning_rate": 0.03,
                "kl_weight": 0.75 if rows >= 100 else 1.0,  # tempering overfits a small table
                "validation": 0.0,
            }
        )
        if table.sides and self.side_layer >= self.layers:
            raise InputError(
                f"a side node on hidden layer {self.side_layer} needs at least "
                f"{self.side_layer + 1} layers; found {self.layers}"
            )
        if self.layers:
            require_few_parameters(suited.sizes(table))
        return suited

    @property
    def shape(self) -> Shape:
        """The model's shape, once the sizes have been filled in."""
        width, inducing = resolved(self.width), resolved(self.inducing)
        return Shape(self.layers, width, inducing, self.side_layer, self.kernel)

    def sizes(self, table: Table) -> list[LayerSize]:
        """Count what each layer holds in a training step on this table."""
        return self.shape.sizes(len(table.inputs), len(table.targets), resolved(self.samples))
