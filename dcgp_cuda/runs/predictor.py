"""What a run, the model file and the commands ask of a model, whatever its data."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..training.distributed import ProcessGroup
from ..training.settings import RunSettings
from ..training.step import Step
from . import storage

Columns = list[tuple[str, Any]]  # of a table of predictions, each under its name
Progress = Callable[[float], None]  # takes the fraction of the work that is done


class Predictor(nn.Module):
    """A model together with the way from raw data to its inputs, and from its outputs back.

    Its `state_dict` is complete: beside the tensors, it holds the names and the input's form, as
    the bytes of their JSON.

    Attributes:
        model: The Gaussian process itself, on standardised inputs.
    """

    kind: ClassVar[str]  # as the model file names it
    settings_type: ClassVar[type[RunSettings]]
    unit: ClassVar[str]  # what the log calls its data
    model: Any

    def save(self, path: str | Path) -> None:
        """Write the model as one file, which `load` and the commands open.

        Args:
            path: The file, by custom ending in `.safetensors`. An earlier model file there is
                replaced, and anything else is an `InputError`.
        """
        self._require_storable()
        storage.check_destination(Path(path), None, "a model file", storage.is_model_file)
        storage.write(self, Path(path))

    def write_finished(self, folder: Path) -> None:
        """Write the files by which a run folder holds this model once it is finished."""
        storage.write(self, folder / storage.MODEL_FILE)

    def _require_storable(self) -> None:
        """Refuse a model that has been changed in a way that its file would not bring back."""
        advice, state = "Save the state_dict instead.", self.state_dict()
        for name, tensor in state.items():
            if not tensor.isfinite().all():
                raise InputError(f"cannot save the model: {name} holds NaN or infinity")
        for name, part in self.named_modules():
            if not type(part).__module__.startswith(("dcgp_cuda.", "torch.")):
                raise InputError(
                    f"a model file cannot describe {name or 'the model'}, which is of your own "
                    f"class {type(part).__name__}. {advice}"
                )
        try:
            (rebuilt := self.described(self.description(), state)).load_state_dict(state)
        except (RuntimeError, InputError) as error:
            raise InputError(
                "the model no longer has the shape that it was trained with, so its file would not "
                f"open. {advice} {error}"
            ) from error
        expected = {name: (type(part), part.extra_repr()) for name, part in rebuilt.named_modules()}
        for name, part in self.named_modules():
            if expected.get(name) != (type(part), part.extra_repr()):
                raise InputError(
                    f"{name or 'the model'} is no longer what it was trained as, and a model file "
                    f"cannot describe the change. {advice}"
                )

    def get_extra_state(self) -> Tensor:
        """Give what `state_dict` holds beside parameters and buffers."""
        return torch.tensor(np.frombuffer(json.dumps(self.description()).encode(), np.uint8))

    def set_extra_state(self, state: Tensor) -> None:
        """Take over what `get_extra_state` gave."""
        self.adopt(json.loads(state.numpy(force=True).tobytes()))

    def description(self) -> dict[str, Any]:
        """Give all that the model file holds beside the tensors, as JSON can store it."""
        raise NotImplementedError

    def adopt(self, description: dict[str, Any]) -> None:
        """Take over the names and the input's form from a model of the same shape."""
        raise NotImplementedError

    @classmethod
    def described(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """Build the described model, so that these tensors can be loaded into it."""
        raise NotImplementedError

    def training_step(self, data: Any, settings: Any, group: ProcessGroup | None = None) -> Step:
        """Make the step that trains the model on raw data, with no setting left open."""
        raise NotImplementedError

    def test_part(self, source: str | Path) -> Any:
        """Read the data of a source that the model is to be scored on."""
        raise NotImplementedError

    def scores(
        self,
        data: Any,
        samples: int | None = None,
        *,
        ood: Any = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """Score its predictions. `ood` has inputs that it should find unfamiliar."""
        raise NotImplementedError

    def tabulate(
        self,
        sources: Sequence[str],
        samples: int | None = None,
        progress: Progress | None = None,
        novelty: bool = True,
    ) -> Columns:
        """Predict all inputs of these sources, as the columns that `dcgp predict` writes."""
        raise NotImplementedError


def interval_columns(names: Sequence[str], *parts: Tensor) -> Columns:
    """Make the columns of continuous targets.

    Args:
        names: The targets'.
        *parts: The mean, the standard deviation and both ends of the 95% interval, each as
            (N, targets).
    """
    prefixes = [f"{name}_" for name in names] if len(names) > 1 else [""]
    return [
        (prefix + name, values[:, target].numpy())
        for target, prefix in enumerate(prefixes)
        for name, values in zip(("mean", "sd", "lower_95", "upper_95"), parts, strict=True)
    ]
