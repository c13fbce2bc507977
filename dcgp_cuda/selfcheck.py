"""Holds a GPU's kernels to the accuracy rule before they are used, on the card that will run them.

In float32, each value and gradient may err by three times what the float32 reference does, both
against the float64 reference, plus a floor of a few roundings.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import backends, ops, reference
from .errors import BackendError
from .ops import functions, native, operators, variants
from .ops.arguments import Prior
from .ops.update import Clock, ParameterGroup, ParameterState

Tensors = dict[str, Tensor]
Call = Callable[[Any, Tensors], Sequence[Tensor]]  # of an operator in `ops` or in `reference`

FACTOR, FLOOR = 3, 4 * torch.finfo(torch.float32).eps
FLOAT64_TOLERANCE = 1e-9
# The error in a handful of numbers can be small by luck, so there the reference's is taken over
# several upstream gradients.
FEW, DRAWS = 16, 8
# A run's own shapes are searched for wrong results, not for rounding. They may be off by this share
# of a tensor's norm, and by so many times the error of the CPU's kernels.
_ROUGH_SHARE, _ROUGH_FACTOR = 3e-3, 10
_ROUNDED_SHARE = 2**-6  # for the gradients of x and z, whose products may take bfloat16 operands
# Where rounding decides a maximum, its gradient goes elsewhere. A fault shows on other inputs too.
_TRIES = 3

_passed: set[tuple[torch.device, str]] = set()


def differentiate(
    function: Callable[[Tensors], Sequence[Tensor]], inputs: Tensors, seed: int = 1, draws: int = 1
) -> Tensors:
    """Results and gradients by name, on the CPU in float64, with a first axis for the draws."""
    results = function(inputs)
    found = {f"result {i}": [result.detach()] for i, result in enumerate(results)}
    wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    results = [result for result in results if result.requires_grad]
    generator = torch.Generator().manual_seed(seed)
    for _ in range(draws if results else 0):
        upstream = [torch.randn(result.shape, generator=generator).to(result) for result in results]
        gradients = torch.autograd.grad(
            results, [*wanted.values()], upstream, retain_graph=draws > 1
        )
        for name, gradient in zip(wanted, gradients, strict=True):
            found.setdefault(f"gradient of {name}", []).append(gradient)
    return {name: torch.stack(values).cpu().double() for name, values in found.items()}


def _copies(inputs: Tensors, device: torch.device | str, dtype: torch.dtype) -> Tensors:
    return {name: t.detach().to(device, dtype).requires_grad_() for name, t in inputs.items()}


def standard(call: Call, inputs: Tensors, seed: int = 1) -> dict[str, tuple[Tensor, Tensor]]:
    """For each result and gradient, the truth and the largest error that the rule allows."""
    single = next(iter(inputs.values())).dtype == torch.float32

    def of_reference(dtype: torch.dtype) -> Tensors:
        function = functools.partial(call, reference)
        return differentiate(function, _copies(inputs, "cpu", dtype), seed, DRAWS if single else 1)

    exact = of_reference(torch.float64)
    plain = of_reference(torch.float32) if single else exact
    rule = {}
    for name, truths in exact.items():
        draws = DRAWS if truths[0].numel() < FEW else 1
        scale, error = truths[:draws].abs().max(), (plain[name] - truths)[:draws].abs().max()
        allowed = FACTOR * error + FLOOR * scale if single else FLOAT64_TOLERANCE * scale + 1e-13
        rule[name] = truths[0], allowed
    return rule


def whiteners_example(sizes: Sequence[int]) -> tuple[Call, Tensors]:
    """Layers with these M. In turn they are plain, placed, and rounded with a jitter given."""
    normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    tensors: Tensors = {}
    for i, m in enumerate(sizes):
        tensors |= {f"z {i}": normal(m, 9, 3, 3 - i % 3), f"log_variance {i}": 0.3 * normal(())}
        tensors |= {f"log_lengthscale {i}": 2 + 0.1 * normal(())}
        if i % 3 == 1:
            tensors |= {f"locations {i}": normal(m, 2), f"log_reach {i}": 0.3 * normal(())}

    def call(module: ModuleType, inputs: Tensors) -> Any:
        fields = [
            {name: inputs.get(f"{name} {i}") for name in Prior._fields} for i in range(len(sizes))
        ]
        given: list[dict[str, Any]] = [
            each | {"jitter": 0.01 if i % 3 == 2 else None, "rounded": i % 3 == 2}
            for i, each in enumerate(fields)
        ]
        return module.whiteners([Prior(**each) for each in given])

    return call, tensors


def kl_example(sizes: Sequence[int]) -> tuple[Call, Tensors]:
    """Layers with these M, of which every other one has a full S."""
    normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    tensors: Tensors = {}
    names = "q_mu", "log_q_diag", "raw_q_lower"
    for i, m in enumerate(sizes):
        tensors |= {f"q_mu {i}": normal(15, m), f"log_q_diag {i}": normal(15, m) - 1}
        if i % 2 and m > 1:
            tensors[f"raw_q_lower {i}"] = normal(15, m * (m - 1) // 2)

    def call(module: ModuleType, inputs: Tensors) -> Sequence[Tensor]:
        return [module.kl([[inputs.get(f"{n} {i}") for n in names] for i in range(len(sizes))])]

    return call, tensors


def output_example(n: int, m: int, r: int, side: int, placed: bool) -> tuple[Call, Tensors]:
    """A last layer on a grid of side × side patches, with a kernel on positions if it is placed."""
    normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    z, kernel = 1 + normal(m, 3, 3, 2), (torch.tensor(1.4), torch.tensor(0.3))
    places = {"locations": normal(m, 2), "log_reach": torch.tensor(0.4)} if placed else {}
    tensors = places | {
        "x": 1 + normal(n, 3, side, 2 * side),
        "z": z,
        "factor": reference.whiteners([Prior(z, *kernel, None, *places.values())])[0],  # type: ignore[arg-type]
        "q_mu": normal(r, m),
        "log_q_diag": 0.3 * normal(r, m) - 1,
        "raw_q_lower": normal(r, m * (m - 1) // 2),
        "log_lengthscale": kernel[0],
        "log_variance": kernel[1],
        "raw_w": 1 + 0.5 * normal(side, side),
    }

    def call(module: ModuleType, inputs: Tensors) -> Any:
        return module.output_layer(**inputs, stride=(1, 2), padding=(1, 0))

    return call, tensors


def _examples() -> Iterator[tuple[str, Call, Tensors]]:
    """More than one tile on every axis, and a remainder on each."""
    normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    x = {"x": normal(3, 5, 11, 17), "lengthscale": torch.tensor(9.0), "variance": torch.tensor(1.3)}
    z, w = {"z": normal(75, 5, 4, 5)}, {"w": (0.5 + normal(10, 7)) / 70}
    diagonal = {"q_mu": normal(3, 75), "q_sqrt": 0.5 + 0.1 * normal(3, 75)}
    full = {"q_sqrt": diagonal["q_sqrt"].diag_embed() + 0.03 * normal(3, 75, 75).tril(-1)}

    def call(name: str, module: ModuleType, inputs: Tensors) -> Sequence[Tensor]:
        size = {} if "z" in inputs else {"patch_size": (4, 5)}
        results = getattr(module, name)(**inputs, **size, stride=(1, 2), padding=(1, 0))
        return results if isinstance(results, tuple) else (results,)

    for name, inputs in (
        ("patch_rbf", x | z),
        ("patch_rbf_sum", x | z | w),
        ("patch_rbf_diag", x | w),
        ("patch_rbf_gram", x | w | {"x2": normal(4, 5, 11, 17)}),
        ("patch_conditional", x | z | diagonal),
        ("patch_conditional", x | z | diagonal | full),
    ):
        yield name, functools.partial(call, name), inputs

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


def _step_examples(normal: Callable[..., Tensor]) -> Iterator[tuple[str, Call, Tensors]]:
    """The batch, the likelihoods and the update."""
    shares = torch.tensor([[0.1, 0.6, 0.95], [0.8, 0.3, 0.05]])
    fixed = normal(3, 1, 1), normal(3, 1, 1).exp(), normal(3, 3, 5, 5), shares[0, :, None], shares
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
        gradients, moved = [tensor.detach() for tensor in inputs.values()], []
        for g in gradients:
            value, first, second = (torch.zeros_like(g) for _ in range(3))
            adam = (second, g.new_zeros((), dtype=torch.float32)) if g.ndim == 1 else (None, None)
            moved.append(
                ParameterState(ParameterGroup(warm_up=0.5, muon=g.ndim > 1), value, first, *adam)
            )
        left = torch.tensor([0.75, -0.25], dtype=torch.float64, device=g.device)
        clock = Clock(left.new_zeros(1, dtype=torch.long), left, left.new_zeros(()))
        step = module.updater(moved, clock, 0.1, 10)
        for turn in range(2):
            step([g.roll(turn) for g in gradients], g.new_ones(()))
        return [each.value for each in moved]

    yield "the update", update, {"a": normal(1500), "b": normal(35, 70), "c": normal(50, 7)}


@contextmanager
def _chunks_of(size: int) -> Iterator[None]:
    usual, native.CHUNK_BYTES = native.CHUNK_BYTES, size
    try:
        yield
    finally:
        native.CHUNK_BYTES = usual


def _share(error: Tensor, allowed: Tensor, what: str, device: torch.device) -> float:
    share = float(error / allowed) if error else 0.0
    if not share <= 1:
        raise BackendError(
            f"self-check failed on {device} with {backends.current(device)}: the {what} has "
            f"{share:.3g} times the allowed error. Please report this, with the output of "
            "`dcgp doctor`."
        )
    return share


@torch.inference_mode(False)  # which turns gradients on, too
def check(device: torch.device, backend: str) -> float:
    """Return the largest share of the allowed error that was used; raise if any is over 1."""
    shares = []
    with backends.use(backend):
        for operator, call, tensors in _examples():
            for dtype in torch.float32, torch.float64:
                inputs = _copies(tensors, device, dtype)
                rule = standard(call, inputs)
                # One chunk of small tiles, and as many chunks of large ones as there can be.
                for size, variant in (native.CHUNK_BYTES, {}), (1, {"tile": 64, "warp_tile": 32}):
                    with _chunks_of(size), variants.forced(variant):
                        found = differentiate(functools.partial(call, ops), inputs)
                    for name, (truth, allowed) in rule.items():
                        error = (found[name][0] - truth).abs().max()
                        what = f"{name} of {operator} in {dtype}"
                        shares.append(_share(error, allowed, what, device))
    return max(shares)


class _Recorder(TorchFunctionMode):
    """Keeps one call of a fused operator for each set of shapes."""

    def __init__(self) -> None:
        self.calls: dict[Any, tuple[str, functions.Inputs, list[int]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.dcgp_cuda._forward.default:
            op, inputs, options, _ = args
            key = op, *options, *(t if t is None else (t.shape, t.dtype) for t in inputs)
            self.calls[key] = op, inputs, options
        return func(*args, **(kwargs or {}))


def _compare(op: str, operands: functions.Inputs, options: list[int], seed: int) -> None:
    """Against the CPU's kernels, which share no code with the GPU's and are as lean in memory."""
    operator, generator = operators.OPERATORS[op], torch.Generator().manual_seed(seed)
    names = [*operator.operands] * (len(operands) // len(operator.operands))
    slots = [
        (f"{name} (operand {i})", name, tensor)
        for i, (name, tensor) in enumerate(zip(names, operands, strict=True))
    ]
    real = [slot for slot in slots if slot[2] is not None and slot[1] not in operator.dtypes]
    first: Any = real[0][2]

    def shaken(tensor: Any) -> Tensor:
        """A new model's zeros and ones would hide faults. A triangle's zeros have to stay."""
        tensor, noise = tensor.detach().cpu(), 0.05 * torch.randn(tensor.shape, generator=generator)
        return tensor * (1 + noise) if tensor.any() else tensor + noise

    varied = {key: shaken(tensor) for key, name, tensor in real if name not in operator.constants}

    def outcome(device: torch.device | str, dtype: torch.dtype) -> Tensors:
        def apply(inputs: Tensors) -> Sequence[Tensor]:
            every = [
                t if t is None else inputs.get(key, t).to(device, operator.dtypes.get(name, dtype))
                for key, name, t in slots
            ]
            return torch.ops.dcgp_cuda._forward.default(op, every, options, False)[:-1]

        return differentiate(apply, _copies(varied, device, dtype), draws=3)  # one sum may be lucky

    exact, plain = outcome("cpu", torch.float64), outcome("cpu", first.dtype)
    found = outcome(first.device, first.dtype)
    rounded = dict(zip(operator.options, options, strict=False)).get("rounded")
    for name, truth in exact.items():
        loose = rounded and name.startswith(("gradient of x ", "gradient of z "))
        share = _ROUNDED_SHARE if loose else _ROUGH_SHARE
        allowed = share * truth.norm() + _ROUGH_FACTOR * (plain[name] - truth).norm()
        if allowed.isfinite():  # otherwise the model is at fault, and training will say how
            what = f"{name} of {op} on {tuple(first.shape)}"
            _share((found[name] - truth).norm(), allowed, what, first.device)


def _check_call(op: str, operands: functions.Inputs, options: list[int]) -> None:
    for seed in range(1, _TRIES):
        with suppress(BackendError):
            return _compare(op, operands, options, seed)
    return _compare(op, operands, options, _TRIES)


@torch.inference_mode(False)
def guard(device: torch.device, forward: Callable[[], object] | None = None) -> None:
    """See that a GPU's back end is right, also on each operator call that `forward` makes.

    One that fails is given up for the rest of the process, with a warning, if another passes.
    """
    if device.type != "cuda":
        return
    backend = backends.current(device)
    try:
        if (device, backend) not in _passed:
            check(device, backend)
            _passed.add((device, backend))
        if forward:
            with torch.no_grad(), _Recorder() as recorder:
                forward()
            for call in recorder.calls.values():
                _check_call(*call)
    except BackendError as error:
        if not backends.give_up(device):
            raise
        guard(device, forward)
        text = f"Going on with {backends.current(device)}, which passes, because the {error}"
        warnings.warn(text, RuntimeWarning, stacklevel=1)
