"""Seeded calls of every fused operator, for the self-check and the tests.

Their sizes give more than one tile on every axis, and a remainder on each.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..kernels import KERNELS
from ..ops.arguments import Prior
from ..ops.update import Clock, ParameterGroup, ParameterState
from .rule import Call, Tensors

Example = tuple[Call, Tensors]
"""A call, and its inputs on the CPU in float32."""

_Named = tuple[str, Call, Tensors]


def _seeded_normal() -> Callable[..., Tensor]:
    return functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))


def whiteners_example(sizes: Sequence[int], kernel: str = "rbf") -> Example:
    """Make a call of `whiteners`.

    Args:
        sizes: Each layer's M. The layers take turns to be plain, to have positions, and to be
            rounded with a jitter of their own.
        kernel: The covariance function.

    Returns:
        The call and its inputs.
    """
    normal = _seeded_normal()
    tensors: Tensors = {}
    for i, m in enumerate(sizes):
        tensors |= {f"z {i}": normal(m, 9, 3, 3 - i % 3), f"log_variance {i}": 0.3 * normal(())}
        tensors |= {f"log_lengthscale {i}": 2 + 0.1 * normal(())}
        if i % 3 == 1:
            tensors[f"locations {i}"] = normal(m, 2)
            tensors[f"log_position_lengthscale {i}"] = 0.3 * normal(())

    def call(module: ModuleType, inputs: Tensors) -> Any:
        priors = []
        for i in range(len(sizes)):
            fields: dict[str, Any] = {name: inputs.get(f"{name} {i}") for name in Prior._fields}
            fields |= {"jitter": 0.01 if i % 3 == 2 else None, "rounded": i % 3 == 2}
            priors.append(Prior(**fields)._replace(kernel=kernel))
        return module.whiteners(priors)

    return call, tensors


def kl_example(sizes: Sequence[int]) -> Example:
    """Make a call of `kl`.

    Args:
        sizes: Each layer's M. Every other layer has a full S.

    Returns:
        The call and its inputs.
    """
    normal = _seeded_normal()
    tensors: Tensors = {}
    names = "q_mu", "log_q_diag", "raw_q_lower"
    for i, m in enumerate(sizes):
        tensors |= {f"q_mu {i}": normal(15, m), f"log_q_diag {i}": normal(15, m) - 1}
        if i % 2 and m > 1:
            tensors[f"raw_q_lower {i}"] = normal(15, m * (m - 1) // 2)

    def call(module: ModuleType, inputs: Tensors) -> Sequence[Tensor]:
        return [module.kl([[inputs.get(f"{n} {i}") for n in names] for i in range(len(sizes))])]

    return call, tensors


def output_example(n: int, m: int, r: int, side: int, placed: bool, kernel: str = "rbf") -> Example:
    """Make a call of `output_layer`.

    Args:
        n: The number of images.
        m: The number of inducing patches.
        r: The number of outputs.
        side: The number of patches along each axis of an image.
        placed: Whether positions join the distance.
        kernel: The covariance function.

    Returns:
        The call and its inputs.
    """
    normal = _seeded_normal()
    z = 1 + normal(m, 3, 3, 2)
    positions: dict[str, Any] = {}
    if placed:
        positions = {"locations": normal(m, 2), "log_position_lengthscale": torch.tensor(0.4)}
    log_lengthscale, log_variance = torch.tensor(1.4), torch.tensor(0.3)
    prior = Prior(z, log_lengthscale, log_variance, **positions, kernel=kernel)
    tensors = positions | {
        "x": 1 + normal(n, 3, side, 2 * side),
        "z": z,
        "factor": reference.whiteners([prior])[0],
        "q_mu": normal(r, m),
        "log_q_diag": 0.3 * normal(r, m) - 1,
        "raw_q_lower": normal(r, m * (m - 1) // 2),
        "log_lengthscale": log_lengthscale,
        "log_variance": log_variance,
        "raw_w": 1 + 0.5 * normal(side, side),
    }

    def call(module: ModuleType, inputs: Tensors) -> Any:
        return module.output_layer(**inputs, stride=(1, 2), padding=(1, 0), kernel=kernel)

    return call, tensors


def _patch_call(name: str, kernel: str, module: ModuleType, inputs: Tensors) -> Sequence[Tensor]:
    size = {} if "z" in inputs else {"patch_size": (4, 5)}
    results = getattr(module, name)(**inputs, **size, stride=(1, 2), padding=(1, 0), kernel=kernel)
    return results if isinstance(results, tuple) else (results,)


def all_examples() -> Iterator[_Named]:
    """Yield a name, a call and its inputs, for every operator and every covariance function."""
    normal = _seeded_normal()
    x = {"x": normal(3, 5, 11, 17), "lengthscale": torch.tensor(9.0), "variance": torch.tensor(1.3)}
    z, w = {"z": normal(75, 5, 4, 5)}, {"w": (0.5 + normal(10, 7)) / 70}
    diagonal = {"q_mu": normal(3, 75), "q_sqrt": 0.5 + 0.1 * normal(3, 75)}
    full = {"q_sqrt": diagonal["q_sqrt"].diag_embed() + 0.03 * normal(3, 75, 75).tril(-1)}

    for name, inputs in (
        ("patch_rbf", x | z),
        ("patch_rbf_sum", x | z | w),
        ("patch_rbf_diag", x | w),
        ("patch_rbf_gram", x | w | {"x2": normal(4, 5, 11, 17)}),
        ("patch_conditional", x | z | diagonal),
        ("patch_conditional", x | z | diagonal | full),
    ):
        yield name, functools.partial(_patch_call, name, "rbf"), inputs

    factor = reference.whitener(z["z"], 9.0, 1.3).float()
    stored = {"x": x["x"], **z, "factor": factor, "q_mu": diagonal["q_mu"]}
    stored |= {f"log_{name}": x[name].log() for name in ("lengthscale", "variance")}
    stored["log_q_diag"] = diagonal["q_sqrt"].log()
    key, mean_filter = normal(2).sigmoid(), 0.1 * normal(3, 5, 4, 5)

    def layer(module: ModuleType, inputs: Tensors) -> Sequence[Tensor]:
        like = inputs["x"]
        options: dict[str, Any] = {"raw_q_lower": None, "max_pool": (2, 3), "normalise": True}
        if "raw_q_lower" in inputs:
            options = {"pool": 2, "draws": 2, "mean_filter": mean_filter.to(like)}
        return module.hidden_layer(**inputs, **options, noise=key.to(like), padding=(1, 0))[:1]

    def rounded(module: ModuleType, inputs: Tensors) -> Sequence[Tensor]:
        """The gradients of x and z are outside the rule."""
        fixed = {k: t.to(inputs["q_mu"]) for k, t in ({"x": x["x"], "noise": key} | z).items()}
        return module.hidden_layer(**inputs, **fixed, raw_q_lower=None, stride=2, rounded=True)[:1]

    yield "hidden_layer", layer, stored
    yield "hidden_layer", rounded, {k: t for k, t in stored.items() if k not in ("x", "z")}
    yield "hidden_layer", layer, stored | {"raw_q_lower": 0.3 * normal(3, 75 * 37)}
    yield "whiteners", *whiteners_example((21, 135, 37))
    yield "kl", *kl_example((21, 37))
    yield "output_layer", *output_example(19, 70, 3, 3, placed=True)
    yield from _step_examples(normal)
    for kernel in KERNELS:
        if kernel != "rbf":
            yield from _covariance_examples(kernel)


def _covariance_examples(kernel: str) -> Iterator[_Named]:
    """Yield small calls that between them reach every place where a functor is evaluated."""
    normal = _seeded_normal()
    x = {"x": normal(2, 2, 8, 11), "lengthscale": torch.tensor(6.0), "variance": torch.tensor(1.3)}
    posterior = {"q_mu": normal(3, 21), "q_sqrt": 0.5 + 0.1 * normal(3, 21)}
    for name, inputs in (
        ("patch_rbf_diag", x | {"w": (0.5 + normal(7, 4)) / 28}),
        ("patch_conditional", x | {"z": normal(21, 2, 4, 5)} | posterior),
    ):
        yield f"{name} with {kernel}", functools.partial(_patch_call, name, kernel), inputs
    yield f"output_layer with {kernel}", *output_example(5, 19, 2, 3, True, kernel)


def _step_examples(normal: Callable[..., Tensor]) -> Iterator[_Named]:
    """Yield calls of the batch's preparation, the likelihoods and the update."""
    fractions = torch.tensor([[0.1, 0.6, 0.95], [0.8, 0.3, 0.05]])
    fixed = (
        normal(3, 1, 1),
        normal(3, 1, 1).exp(),
        normal(3, 3, 5, 5),
        fractions[0, :, None],
        fractions,
    )
    moves = torch.tensor([[-2, 0, 3], [1, -1, 0]])[..., None]

    def batch(module: ModuleType, inputs: Tensors) -> Sequence[Tensor]:
        mean, std, zca, flips, cuts = (tensor.to(x := inputs["x"]) for tensor in fixed)
        kinds = x, (40 * x.detach().float()).clamp(0, 255).to(torch.uint8)
        rest = mean, std, zca, moves.to(x.device), flips, cuts, 4
        return [module.prepare_batch(pixels, *rest) for pixels in kinds]

    yield "prepare_batch", batch, {"x": normal(3, 3, 11, 17)}

    y, noise, rule = torch.arange(5) * 9, normal(2, 3, 5, 37), normal(2, 4).abs()
    points = normal(3, 37, 35)

    def likelihoods(module: ModuleType, inputs: Tensors) -> Sequence[Tensor]:
        given = (mean := inputs["mean"]), inputs["var"], y.to(mean.device)
        softmax = module.softmax_log_prob(*given, noise.to(mean), 0.1)
        predicted = module.softmax_moments(*given[:2], points.to(mean))
        return softmax, module.robust_max_log_prob(*given, rule.to(mean), 1e-3), *predicted

    moments = {"mean": normal(3, 5, 37) + 2 * torch.eye(37)[y], "var": normal(3, 5, 37).exp()}
    yield "the likelihoods", likelihoods, moments

    def update(module: ModuleType, inputs: Tensors) -> Sequence[Tensor]:
        gradients, states = [tensor.detach() for tensor in inputs.values()], []
        for g in gradients:
            value, first, second = (torch.zeros_like(g) for _ in range(3))
            adam = (second, g.new_zeros((), dtype=torch.float32)) if g.ndim == 1 else (None, None)
            states.append(
                ParameterState(ParameterGroup(warm_up=0.5, muon=g.ndim > 1), value, first, *adam)
            )
        left = torch.tensor([0.75, -0.25], dtype=torch.float64, device=g.device)
        clock = Clock(left.new_zeros(1, dtype=torch.long), left, left.new_zeros(()))
        step = module.updater(states, clock, 0.1, 10)
        for turn in range(2):
            step([g.roll(turn) for g in gradients], g.new_ones(()))
        return [state.value for state in states]

    yield "the update", update, {"a": normal(1500), "b": normal(35, 140), "c": normal(50, 7)}
