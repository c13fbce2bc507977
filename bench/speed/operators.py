"""Each operator's forward and backward pass: its speed, and the memory that it needs."""

from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from dcgp_cuda import ops, reference

from .baselines import FORMS, Operators, compiled
from .cases import Suite
from .measure import Contender, Record, captured, peak_bytes, race, require_agreement
from .problems import OPERATORS, Problem


def contender(problem: Problem, module: Any, inputs: dict[str, Tensor]) -> Contender:
    wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    upstream: list[Tensor] = []

    def run() -> dict[str, Tensor]:
        results = problem.call(module, inputs)
        if not upstream:  # the same numbers for all, each laid out as its own results are
            generator = torch.Generator().manual_seed(0)
            upstream.extend(
                torch.empty_like(r).copy_(torch.rand(r.shape, generator=generator)) for r in results
            )
        gradients = torch.autograd.grad(results, [*wanted.values()], upstream)
        actual = {f"result {i}": result.detach() for i, result in enumerate(results)}
        return actual | dict(zip(wanted, gradients, strict=True))

    def graphed() -> Contender:
        replay = captured(run, inputs["x"].device)
        return Contender(replay, replay)

    # The reference waits for the status of its Cholesky factorisation, which no graph can do.
    return Contender(run, run, None if module is reference else graphed)


def speed(suite: Suite, device: torch.device) -> Iterator[Record]:
    for case, (depth, problem) in ((c, call) for c in suite.operators for call in c.operators()):
        inputs = problem.inputs(torch.float32, device)
        for name in {"x", "x2"} & inputs.keys():
            inputs[name].requires_grad_(depth > 1)  # the first layer's input is data
        modules = {"fused": ops, "reference": reference}
        modules |= {form: Operators(form) for form in (FORMS if "z" in inputs else FORMS[:1])}

        def compiling(form: str, p: Problem = problem, i: dict[str, Tensor] = inputs) -> Contender:
            name = OPERATORS[p.operator][0]
            return contender(
                p, SimpleNamespace(**{name: compiled(getattr(Operators(form), name))}), i
            )

        contenders = {name: contender(problem, module, inputs) for name, module in modules.items()}
        yield {
            "name": f"{problem.operator}, {case.name} layer {depth}",
            "batch": problem.images[0],
            "results": race(contenders, device, compiling if suite.compiling(True) else None),
        }


def workspace(suite: Suite, device: torch.device) -> Iterator[Record]:
    """Memory beyond inputs, outputs and gradients."""
    for operator in "sum", "diag", "conditional", "conditional-full":
        problem = replace(suite.workspace, operator=operator)
        inputs, backward = problem.inputs(torch.float32, device), not operator.startswith("cond")

        def run(p: Problem = problem, i: dict[str, Tensor] = inputs, grad: bool = backward) -> Any:
            with torch.set_grad_enabled(grad):
                results = p.call(ops, i)
            return results, torch.autograd.grad(results[0].sum(), [*i.values()]) if grad else ()

        (results, gradients), peak = peak_bytes(run, device)
        last = inputs | {"x": inputs["x"][-2:]}
        expected = replace(problem, images=tuple(last["x"].shape)).call(reference, last)
        actual = {"result": results[-1][-2:].detach()}
        require_agreement(operator, actual, {"result": expected[-1].detach()})
        if backward:
            (dx,) = torch.autograd.grad(expected[0].sum(), last["x"])
            require_agreement(operator, {"dx": gradients[0][-2:]}, {"dx": dx})
        kept = sum(tensor.nbytes for tensor in (*results, *gradients))
        yield {"name": operator, "backward": backward, "mb": round((peak - kept) / 1e6, 1)}
