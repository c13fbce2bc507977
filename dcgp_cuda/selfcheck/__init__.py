"""Checks a GPU's kernels before they are used, on the card that will run them.

`check` holds a back end to the accuracy rule on fixed examples. `guard` does that once in a
process, and also compares the GPU with the CPU on the shapes of the model at hand.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import backends, ops
from ..errors import BackendError
from ..ops import functions, native, operators, variants
from .examples import all_examples
from .rule import Tensors, leaf_copies
from .rule import differentiate as differentiate
from .rule import standard as standard

# A run's own shapes are searched for wrong results, not for rounding. They may be off by this
# fraction of a tensor's norm, and by so many times the error of the CPU's kernels.
_ROUGH_TOLERANCE, _ROUGH_FACTOR = 3e-3, 10
_ROUNDED_TOLERANCE = 2**-6  # for the gradients of x and z, whose products may be in bfloat16
# Where rounding decides a maximum, its gradient goes elsewhere. A fault shows on other inputs too.
_TRIES = 3

_passed: set[tuple[torch.device, str]] = set()


@contextmanager
def _chunks_of(size: int) -> Iterator[None]:
    usual, native.CHUNK_BYTES = native.CHUNK_BYTES, size
    try:
        yield
    finally:
        native.CHUNK_BYTES = usual


def _error_ratio(error: Tensor, allowed: Tensor, what: str, device: torch.device) -> float:
    """Return error / allowed, and raise a BackendError unless that is at most 1."""
    ratio = float(error / allowed) if error else 0.0
    if not ratio <= 1:
        raise BackendError(
            f"self-check failed on {device} with {backends.current(device)}: the {what} has "
            f"{ratio:.3g} times the allowed error. Please report this, with the output of "
            "`dcgp doctor`."
        )
    return ratio


@torch.inference_mode(False)  # which turns gradients on, too
def check(device: torch.device, backend: str) -> float:
    """Hold a back end to the accuracy rule, on examples of every operator in both dtypes.

    Args:
        device: The device to run on.
        backend: One of the names that `backends.available` gives for it.

    Returns:
        The largest ratio of an error to the error that the rule allows.

    Raises:
        BackendError: A ratio is over 1.
    """
    ratios = []
    with backends.use(backend):
        for operator, call, tensors in all_examples():
            for dtype in torch.float32, torch.float64:
                inputs = leaf_copies(tensors, device, dtype)
                rule = standard(call, inputs)
                # One chunk of small tiles, and as many chunks of large ones as there can be.
                for size, variant in (native.CHUNK_BYTES, {}), (1, {"tile": 64, "warp_tile": 32}):
                    with _chunks_of(size), variants.forced(variant):
                        actual = differentiate(functools.partial(call, ops), inputs)
                    for name, (truth, allowed) in rule.items():
                        error = (actual[name][0] - truth).abs().max()
                        what = f"{name} of {operator} in {dtype}"
                        ratios.append(_error_ratio(error, allowed, what, device))
    return max(ratios)


class _RecordedCall(NamedTuple):
    op: str
    options: list[int]
    reals: list[float]
    operands: functions.Inputs


class _Recorder(TorchFunctionMode):
    """Keeps one call of a fused operator for each set of options and shapes."""

    def __init__(self) -> None:
        self.calls: dict[Any, _RecordedCall] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functions.FORWARD:
            op, options, reals, operands, _ = args
            key = op, *options, *reals, *(t if t is None else (t.shape, t.dtype) for t in operands)
            self.calls[key] = _RecordedCall(op, options, reals, operands)
        return func(*args, **(kwargs or {}))


def _compare(call: _RecordedCall, seed: int) -> None:
    """Compare with the CPU's kernels, which are as lean in memory and share little of the code."""
    op, options, reals, operands = call
    operator, generator = operators.OPERATORS[op], torch.Generator().manual_seed(seed)
    names = [*operator.operands] * (len(operands) // len(operator.operands))
    slots = [
        (f"{name} (operand {i})", name, tensor)
        for i, (name, tensor) in enumerate(zip(names, operands, strict=True))
    ]
    real = [slot for slot in slots if slot[2] is not None and slot[1] not in operator.dtypes]
    first: Any = real[0][2]

    def perturbed(tensor: Any) -> Tensor:
        """Add noise, as a new model's zeros and ones hide faults. A triangle keeps its zeros."""
        tensor, noise = tensor.detach().cpu(), 0.05 * torch.randn(tensor.shape, generator=generator)
        return tensor * (1 + noise) if tensor.any() else tensor + noise

    varied = {
        key: perturbed(tensor) for key, name, tensor in real if name not in operator.constants
    }

    def outcome(device: torch.device | str, dtype: torch.dtype) -> Tensors:
        def apply(inputs: Tensors) -> Sequence[Tensor]:
            every = [
                t if t is None else inputs.get(key, t).to(device, operator.dtypes.get(name, dtype))
                for key, name, t in slots
            ]
            return functions.FORWARD(op, options, reals, every, False)[:-1]

        return differentiate(
            apply, leaf_copies(varied, device, dtype), draws=3
        )  # one sum may be lucky

    exact, plain = outcome("cpu", torch.float64), outcome("cpu", first.dtype)
    actual = outcome(first.device, first.dtype)
    rounded = dict(zip(operator.options, options, strict=False)).get("rounded")
    for name, truth in exact.items():
        loose = rounded and name.startswith(("gradient of x ", "gradient of z "))
        tolerance = _ROUNDED_TOLERANCE if loose else _ROUGH_TOLERANCE
        allowed = tolerance * truth.norm() + _ROUGH_FACTOR * (plain[name] - truth).norm()
        if allowed.isfinite():  # otherwise the model is at fault, and training will say how
            what = f"{name} of {op} on {tuple(first.shape)}"
            _error_ratio((actual[name] - truth).norm(), allowed, what, first.device)


def _check_call(call: _RecordedCall) -> None:
    for seed in range(1, _TRIES):
        with suppress(BackendError):
            return _compare(call, seed)
    return _compare(call, _TRIES)


@torch.inference_mode(False)
def guard(device: torch.device, forward: Callable[[], object] | None = None) -> None:
    """Make sure that a GPU's back end is right before it is used. On the CPU it does nothing.

    One that fails is given up for the rest of the process, with a warning, if another passes.

    Args:
        device: The device that is about to be used.
        forward: A function that runs a model. Each fused operator that it calls is then compared
            with the CPU's at the same shapes.

    Raises:
        BackendError: No back end is left that passes.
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
                _check_call(call)
    except BackendError as error:
        if not backends.give_up(device):
            raise
        guard(device, forward)
        text = f"Going on with {backends.current(device)}, which passes, because the {error}"
        warnings.warn(text, RuntimeWarning, stacklevel=1)
