"""Holds a back end to the project's accuracy rule, on the device that will run it.

In float32, each value and gradient may err by three times what the float32 reference does, both
against the float64 reference, plus a floor of a few roundings.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import backends, ops, reference
from .errors import BackendError

# Each operator's function, and its positional arguments before the lengthscale and variance.
OPERATORS = {
    "rbf": ("patch_rbf", ("x", "z")),
    "sum": ("patch_rbf_sum", ("x", "z", "w")),
    "diag": ("patch_rbf_diag", ("x", "w")),
    "gram": ("patch_rbf_gram", ("x", "x2", "w")),
    "conditional": ("patch_conditional", ("x", "z", "q_mu", "q_sqrt")),
    "conditional-full": ("patch_conditional", ("x", "z", "q_mu", "q_sqrt")),
}
FACTOR, FLOOR = 3, 4 * torch.finfo(torch.float32).eps
FLOAT64_TOLERANCE = 1e-9
# The error in a handful of numbers can be small by luck, so there the reference's is taken over
# several upstream gradients.
FEW, DRAWS = 16, 8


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


def evaluate(
    problem: Problem, module: ModuleType, inputs: dict[str, Tensor], draws: int = 1
) -> dict[str, Tensor]:
    """Results and gradients by name, on the CPU in float64, with a first axis for the draws."""
    results = problem.call(module, inputs)
    found = {f"result {i}": [result.detach()] for i, result in enumerate(results)}
    wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    generator = torch.Generator().manual_seed(problem.seed + 1)
    for _ in range(draws):
        upstream = [torch.randn(result.shape, generator=generator).to(result) for result in results]
        gradients = torch.autograd.grad(
            results, [*wanted.values()], upstream, retain_graph=draws > 1
        )
        for name, gradient in zip(wanted, gradients, strict=True):
            found.setdefault(f"gradient of {name}", []).append(gradient)
    return {name: torch.stack(values).cpu().double() for name, values in found.items()}


def _errors(problem: Problem, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """For each result and gradient, its error and what the rule allows."""

    def of_reference(dtype: torch.dtype) -> dict[str, Tensor]:
        copies = {name: t.detach().to("cpu", dtype).requires_grad_() for name, t in inputs.items()}
        return evaluate(problem, reference, copies, DRAWS if single else 1)

    single = inputs["x"].dtype == torch.float32
    exact = of_reference(torch.float64)
    plain = of_reference(torch.float32) if single else exact
    errors = {}
    for name, found in evaluate(problem, ops, inputs).items():
        draws = DRAWS if found.numel() < FEW else 1
        truth, scale = exact[name][:draws], exact[name][:draws].abs().max()
        if single:
            allowed = FACTOR * (plain[name][:draws] - truth).abs().max() + FLOOR * scale
        else:
            allowed = FLOAT64_TOLERANCE * scale + 1e-13
        errors[name] = torch.stack([(found[0] - truth[0]).abs().max(), allowed])
    return errors


def excess_errors(problem: Problem, *inputs: dict[str, Tensor]) -> dict[str, float]:
    """Each result's and gradient's error as a share of the allowed one, both summed over inputs."""
    each = [_errors(problem, one) for one in inputs]
    totals = {name: torch.stack([errors[name] for errors in each]).sum(0) for name in each[0]}
    return {
        name: 0.0 if error == 0 else float(error / allowed)
        for name, (error, allowed) in totals.items()
    }


def _problems() -> Iterator[Problem]:
    """More than one tile on every axis, and a remainder on each."""
    for operator in OPERATORS:
        problem = Problem(operator, (3, 5, 11, 17), (4, 5), (1, 2), (1, 0), inducing=75)
        yield replace(problem, inducing=4) if operator == "gram" else problem


def check(
    device: torch.device,
    backend: str,
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.float64),
) -> float:
    """Return the largest share of the allowed error that was used; raise if any is over 1."""
    worst = 0.0
    with backends.use(backend), torch.enable_grad():
        for problem in _problems():
            for dtype in dtypes:
                for name, share in excess_errors(problem, problem.inputs(dtype, device)).items():
                    if not share <= 1:
                        raise BackendError(
                            f"self-check failed on {device} with {backend}: the {name} of "
                            f"{problem.operator} in {dtype} has {share:.3g} times the allowed "
                            "error. Please report this, with the output of `dcgp doctor`."
                        )
                    worst = max(worst, share)
    return worst
