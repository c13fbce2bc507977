"""The accuracy rule, which the self-check and the tests hold the fused operators to.

In float32, each value and gradient may err by three times what the float32 reference does, both
against the float64 reference, plus a floor of a few roundings.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference

Tensors = dict[str, Tensor]
Call = Callable[[Any, Tensors], Sequence[Tensor]]
"""A function that calls an operator of the given module, `ops` or `reference`, on the inputs."""

Rule = dict[str, tuple[Tensor, Tensor]]
"""For each name that `differentiate` gives, the true value and the largest error allowed."""

FACTOR, FLOOR = 3, 4 * torch.finfo(torch.float32).eps
FLOAT64_TOLERANCE = 1e-9
# The error in a handful of numbers can be small by luck, so there the reference's is taken over
# several upstream gradients.
FEW, DRAWS = 16, 8


def differentiate(
    function: Callable[[Tensors], Sequence[Tensor]], inputs: Tensors, seed: int = 1, draws: int = 1
) -> Tensors:
    """Compute a function's results, and its gradients for random upstream gradients.

    Args:
        function: A function from the inputs to some tensors.
        inputs: Tensors by name. Those that require a gradient get one.
        seed: The seed of the upstream gradients.
        draws: The number of upstream gradients.

    Returns:
        Tensors called "result 0", "gradient of x" and so on, on the CPU in float64. Each has a new
        first axis, whose length is `draws` for a gradient and 1 for a result.
    """
    results = function(inputs)
    outcome = {f"result {i}": [result.detach()] for i, result in enumerate(results)}
    wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    results = [result for result in results if result.requires_grad]
    generator = torch.Generator().manual_seed(seed)
    for _ in range(draws if results else 0):
        upstream = [torch.randn(result.shape, generator=generator).to(result) for result in results]
        gradients = torch.autograd.grad(
            results, [*wanted.values()], upstream, retain_graph=draws > 1
        )
        for name, gradient in zip(wanted, gradients, strict=True):
            outcome.setdefault(f"gradient of {name}", []).append(gradient)
    return {name: torch.stack(values).cpu().double() for name, values in outcome.items()}


def leaf_copies(inputs: Tensors, device: torch.device | str, dtype: torch.dtype) -> Tensors:
    """Return the inputs on a device and in a dtype, as new leaves that require a gradient."""
    return {name: t.detach().to(device, dtype).requires_grad_() for name, t in inputs.items()}


def standard(call: Call, inputs: Tensors, seed: int = 1) -> Rule:
    """Work out what the accuracy rule demands of a call.

    Args:
        call: The call of an operator.
        inputs: Its tensors by name, all in float32 or all in float64.
        seed: The seed of the upstream gradients.

    Returns:
        For each name that `differentiate` gives, the true value and the largest error allowed.
    """
    single = next(iter(inputs.values())).dtype == torch.float32

    def of_reference(dtype: torch.dtype) -> Tensors:
        function = functools.partial(call, reference)
        return differentiate(
            function, leaf_copies(inputs, "cpu", dtype), seed, DRAWS if single else 1
        )

    exact = of_reference(torch.float64)
    plain = of_reference(torch.float32) if single else exact
    rule = {}
    for name, truths in exact.items():
        draws = DRAWS if truths[0].numel() < FEW else 1
        scale, error = truths[:draws].abs().max(), (plain[name] - truths)[:draws].abs().max()
        allowed = FACTOR * error + FLOOR * scale if single else FLOAT64_TOLERANCE * scale + 1e-13
        rule[name] = truths[0], allowed
    return rule


def scalars_together(rule: Rule) -> Rule:
    """Judge a call's scalars as one vector, whose elements share the largest allowance.

    A scalar's gradient is one long sum that may nearly cancel, so its own allowance may be tiny.
    """
    scalars = {name: allowed for name, (truth, allowed) in rule.items() if truth.ndim == 0}
    return rule | {name: (rule[name][0], max(scalars.values(), key=float)) for name in scalars}
