"""What every deep GP is: a list of layers, and a likelihood."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor, nn

from .. import ops
from .layers import PatchGP


class Likelihood(nn.Module):
    """p(y | f), with all that depends on the kind of target. `mean` and `var` are those of f."""

    def targets(self, values: np.ndarray) -> Tensor:
        """The user's labels or values, as the y of the other methods."""
        raise NotImplementedError

    def expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        """E[log p(y | f)] for f ~ N(mean, var), from (..., R) to (...)."""
        raise NotImplementedError

    def predictive(self, mean: Tensor, var: Tensor) -> Any:
        """The distribution of y, where f is a mixture over the first axis of (draws, N, R)."""
        raise NotImplementedError

    def scores(self, found: Any, y: Tensor, /) -> dict[str, Any]:
        """How good the predictions of all batches were."""
        raise NotImplementedError


L = TypeVar("L", bound=Likelihood)


class DeepModel(nn.Module, Generic[L]):
    """A subclass says how a draw passes through its layers."""

    training_samples = 1  # by default

    def __init__(self, hidden: Sequence[PatchGP], output: PatchGP, likelihood: L) -> None:
        super().__init__()
        self.hidden, self.output, self.likelihood = nn.ModuleList(hidden), output, likelihood

    def extra_repr(self) -> str:
        return f"parameters={sum(each.numel() for each in self.parameters()):_}"

    @property
    def layers(self) -> list[Any]:
        """From the input to the output."""
        return [*self.hidden, self.output]

    def named_layers(self) -> dict[str, PatchGP]:
        """Every layer that has a posterior, as messages call it."""
        return {f"layer {depth}": layer for depth, layer in enumerate(self.layers, 1)}

    def whiteners(self) -> list[Tensor]:
        """Each layer's L⁻¹, in the model's dtype. They depend on no input."""
        return ops.whiteners([layer.prior() for layer in self.layers])

    def kl(self) -> Tensor:
        return ops.kl([layer.stored_posterior() for layer in self.named_layers().values()])

    def expected_log_prob(self, x: Tensor, y: Tensor, samples: int) -> Tensor:
        """An estimate of E[log p(y_n | f_n)], averaged over the batch."""
        raise NotImplementedError

    def elbo(
        self, x: Tensor, y: Tensor, num_data: int, samples: int | None = None, kl_weight: float = 1
    ) -> Tensor:
        """(num_data / N) Σ_n E[log p(y_n | f_n)] − Σ_layers KL"""
        return num_data * self.elbo_per_datum(x, y, num_data, samples, kl_weight)

    def elbo_per_datum(
        self, x: Tensor, y: Tensor, num_data: int, samples: int | None = None, kl_weight: float = 1
    ) -> Tensor:
        expected = self.expected_log_prob(x, y, samples or self.training_samples)
        return expected.add(self.kl(), alpha=-kl_weight / num_data)
