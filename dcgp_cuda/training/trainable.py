"""What the trainer, the model file and the commands ask of a model, whatever its data."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from .optimiser import ParameterGroup

Columns = list[tuple[str, Any]]  # of a table of predictions, each under its name
Progress = Callable[[float], None]  # takes the share of the work that is done


class Learner(nn.Module):
    """A model together with the way from the user's raw data to its inputs, and back."""

    kind: str  # as the model file names it
    model: Any
    longest_gradient: float | None = None  # a longer one is shortened to this

    # For the trainer

    def objective(self, x: Tensor, y: Tensor, num_data: int, settings: Any) -> Tensor:
        """The ELBO of the whole data set for each datum, estimated from a raw batch."""
        raise NotImplementedError

    def pace(self, name: str, settings: Any) -> ParameterGroup:
        raise NotImplementedError

    def encode(self, data: Any) -> Tensor:
        """The data's labels or targets, as `objective` takes them."""
        raise NotImplementedError

    # For the model file

    def description(self) -> dict[str, Any]:
        """What the model file holds beside the tensors."""
        raise NotImplementedError

    @classmethod
    def described(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """A model that these tensors can be loaded into."""
        raise NotImplementedError

    def settings_from(self, stored: dict[str, Any]) -> Any:
        """The settings of a run, from what its checkpoint holds."""
        raise NotImplementedError

    # For the commands. `samples` is the number of draws; None is the model's default.

    def test_part(self, source: str | Path) -> Any:
        """The data of a source that the model is to be scored on."""
        raise NotImplementedError

    def scores(
        self,
        data: Any,
        samples: int | None = None,
        *,
        ood: Any = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """How good its predictions are. `ood` has inputs that it should find unfamiliar."""
        raise NotImplementedError

    def tabulate(
        self, sources: Sequence[str], samples: int | None = None, progress: Progress | None = None
    ) -> Columns:
        """Its predictions for all of the sources' inputs."""
        raise NotImplementedError
