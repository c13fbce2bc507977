"""What the trainer and the model file ask of a model."""

from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from ..models.layers import PatchGP


class Pace(NamedTuple):
    """How Adam moves a parameter."""

    scale: float = 1.0  # of the learning rate
    held: float = 0.0  # the share of the run for which it keeps its first value


class Learner(nn.Module):
    """A model together with the way from the user's raw data to its inputs."""

    kind: str  # as the model file names it
    longest_gradient: float | None = None  # a longer one is shortened to this

    def objective(self, x: Tensor, y: Tensor, num_data: int, settings: Any) -> Tensor:
        """The ELBO of the whole data set, estimated from a raw batch."""
        raise NotImplementedError

    def pace(self, name: str, settings: Any) -> Pace:
        raise NotImplementedError

    def encode(self, data: Any) -> Tensor:
        """The data's labels or targets, as `objective` takes them."""
        raise NotImplementedError

    def named_layers(self) -> dict[str, PatchGP]:
        """For messages."""
        raise NotImplementedError

    def description(self) -> dict[str, Any]:
        """What the model file holds beside the tensors."""
        raise NotImplementedError

    @classmethod
    def described(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """A model that these tensors can be loaded into."""
        raise NotImplementedError

    @staticmethod
    def settings_from(stored: dict[str, Any]) -> Any:
        """The settings of a run, from what its checkpoint holds."""
        raise NotImplementedError
