"""What a model and a step of its training will take, known before any memory is taken."""

from collections.abc import Sequence
from typing import NamedTuple

from ..errors import InputError
from ..limits import MAX_PARAMETERS


class LayerSize(NamedTuple):
    """The sizes of a layer that decide how much memory it takes."""

    inducing: int
    depth: int  # values in a patch or row
    outputs: int
    full: bool  # whether S is
    values: int  # that a step holds for each image or row, over all of its draws

    @property
    def parameters(self) -> int:
        """Roughly how many parameters the layer has."""
        return self.inducing * (self.depth + self.outputs * (2 + self.full * self.inducing // 2))


def require_few_parameters(layers: Sequence[LayerSize]) -> None:
    """Refuse a model that is past the limit on parameters."""
    if (count := sum(layer.parameters for layer in layers)) > MAX_PARAMETERS:
        raise InputError(
            f"a model with {layers[-1].outputs:,} outputs would have {count:,} parameters, and the "
            f"limit is {MAX_PARAMETERS:,}. Lower inducing, or the hidden layers' outputs."
        )


def step_memory(layers: Sequence[LayerSize], batch_size: int, value_bytes: int) -> dict[str, int]:
    """Count the least bytes that a training step needs, as `limits.require_memory` takes them."""
    # A parameter has a gradient and the optimiser's moments; the M×M algebra is in float64.
    fixed = sum(4 * value_bytes * each.parameters + 32 * each.inducing**2 for each in layers)
    values = batch_size * sum(layer.values for layer in layers)
    return {
        "Lower inducing, or the hidden layers' outputs.": fixed,
        "Lower batch size, samples or image size.": value_bytes * values,
    }
