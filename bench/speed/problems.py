"""Calls of the operators on seeded random inputs, for the benchmark and for the tests."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Each operator's function, and its positional arguments before the lengthscale and variance.
OPERATORS = {
    "rbf": ("patch_rbf", ("x", "z")),
    "sum": ("patch_rbf_sum", ("x", "z", "w")),
    "diag": ("patch_rbf_diag", ("x", "w")),
    "gram": ("patch_rbf_gram", ("x", "x2", "w")),
    "conditional": ("patch_conditional", ("x", "z", "q_mu", "q_sqrt")),
    "conditional-full": ("patch_conditional", ("x", "z", "q_mu", "q_sqrt")),
}


@dataclass(frozen=True)
class Problem:
    """One call of an operator, on seeded random inputs."""

    operator: str
    images: tuple[int, int, int, int] = (3, 2, 9, 8)
    patch: tuple[int, int] = (3, 3)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    inducing: int = 7  # also the size of gram's second batch
    outputs: int = 3
    seed: int = 0

    @property
    def grid(self) -> tuple[int, ...]:
        axes = zip(self.images[2:], self.patch, self.stride, self.padding, strict=True)
        return tuple((size + 2 * pad - patch) // step + 1 for size, patch, step, pad in axes)

    @property
    def depth(self) -> int:
        return self.images[1] * math.prod(self.patch)

    def inputs(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        """The same numbers in either dtype and on any device."""
        generator = torch.Generator().manual_seed(self.seed)
        m, r = self.inducing, self.outputs

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator)

        def q_sqrt() -> Tensor:
            diagonal = 0.5 + 0.1 * normal(r, m)
            if self.operator == "conditional":
                return diagonal
            return diagonal.diag_embed() + (0.3 / m**0.5 * normal(r, m, m)).tril(-1)

        makers: dict[str, Callable[[], Tensor]] = {
            "x": lambda: normal(*self.images),
            "x2": lambda: normal(m, *self.images[1:]),
            "z": lambda: normal(m, self.images[1], *self.patch),
            "w": lambda: (0.5 + normal(*self.grid)) / math.prod(self.grid),
            "q_mu": lambda: normal(r, m),
            "q_sqrt": q_sqrt,
            "lengthscale": lambda: torch.tensor(0.9 * self.depth**0.5),
            "variance": lambda: torch.tensor(1.3),
        }
        names = *OPERATORS[self.operator][1], "lengthscale", "variance"
        return {name: makers[name]().to(device, dtype).requires_grad_() for name in names}

    def call(self, module: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """Run it on `ops`, `reference`, or anything else that has their functions."""
        options = {"stride": self.stride, "padding": self.padding}
        if "z" not in inputs:
            options["patch_size"] = self.patch
        results = getattr(module, OPERATORS[self.operator][0])(**inputs, **options)
        return results if isinstance(results, tuple) else (results,)
