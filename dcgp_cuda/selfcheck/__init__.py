"""Checks a GPU's kernels before they are used, on the card that will run them.

`check` holds a back end to the accuracy rule on fixed examples. `guard` does that once in a
process, and also compares the GPU with the CPU on the shapes of the model at hand. Both require
a call to repeat bit for bit, as one that does not has a race.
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
from ..kernels import KERNELS
from ..ops import functions, native, operators, variants
from .examples import all_examples
from .rule import Call, Rule, Tensors, leaf_copies, scalars_together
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


class _InaccurateError(BackendError):
    """A result has more than its allowed error."""


def _complaint(device: torch.device, fault: str) -> str:
    return (
        f"self-check failed on {device} with {backends.current(device)}: the {fault}. Please "
        "report this, with the output of `dcgp doctor`."
    )


def _error_ratio(error: Tensor, allowed: Tensor, what: str, device: torch.device) -> float:
    """Return error / allowed, and raise a BackendError unless that is at most 1."""
    ratio = float(error / allowed) if error else 0.0
    if not ratio <= 1:
        fault = f"{what} has {ratio:.3g} times the allowed error"
        raise _InaccurateError(_complaint(device, fault))
    return ratio


def _repeated(outcome: Callable[[], Tensors], what: str, device: torch.device) -> Tensors:
    """Return an outcome, and raise a BackendError unless a second one is exactly the same."""
    first, second = outcome(), outcome()
    for name, tensor in first.items():
        if not tensor.allclose(second[name], rtol=0, atol=0, equal_nan=True):
            fault = f"{name} of {what} differs between two calls with the same inputs"
            raise BackendError(_complaint(device, fault))
    return first


class _Example(NamedTuple):
    name: str
    call: Call
    inputs: Tensors
    dtype: torch.dtype
    rule: Rule


@functools.cache
def _examples(*kernels: str) -> list[_Example]:
    """The references are slow, so they are worked out once for each set of covariance functions."""
    examples = []
    for name, call, inputs in all_examples():
        single, double = (
            standard(call, leaf_copies(inputs, "cpu", dtype))
            for dtype in (torch.float32, torch.float64)
        )
        examples.append(_Example(name, call, inputs, torch.float32, scalars_together(single)))
        examples.append(_Example(name, call, inputs, torch.float64, double))
    return examples


@torch.inference_mode(False)  # which turns gradients on, too
def check(device: torch.device, backend: str, variant: operators.Sizes | None = None) -> float:
    """Hold a back end to the accuracy rule, on examples of every operator in both dtypes.

    Args:
        device: The device to run on.
        backend: One of the names that `backends.available` gives for it.
        variant: The one variant of the CUDA kernels to run. By default, a call in one chunk has
            small tiles, and one in many chunks has large ones.

    Returns:
        The largest ratio of an error to the error that the rule allows.

    Raises:
        BackendError: A ratio is over 1, or a float32 call does not repeat bit for bit.
    """
    small, large = ({}, {"tile": 64, "warp_tile": 32}) if variant is None else (variant, variant)
    ratios = []
    with backends.use(backend):
        for operator, call, inputs, dtype, rule in _examples(*KERNELS):
            what, leaves = f"{operator} in {dtype}", leaf_copies(inputs, device, dtype)
            outcome = functools.partial(differentiate, functools.partial(call, ops), leaves)
            with variants.forced(small):
                whole = _repeated(outcome, what, device) if dtype == torch.float32 else outcome()
            with variants.forced(large), _chunks_of(1):
                chunked = outcome()
            for name, (truth, allowed) in rule.items():
                error = (torch.cat([whole[name], chunked[name]]) - truth).abs().max()
                ratios.append(_error_ratio(error, allowed, f"{name} of {what}", device))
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

        # There are several draws, as one sum may be lucky.
        return differentiate(apply, leaf_copies(varied, device, dtype), draws=3)

    exact, plain = outcome("cpu", torch.float64), outcome("cpu", first.dtype)
    what = f"{op} on {tuple(first.shape)}"
    actual = _repeated(lambda: outcome(first.device, first.dtype), what, first.device)
    rounded = dict(zip(operator.options, options, strict=False)).get("rounded")
    for name, truth in exact.items():
        loose = rounded and name.startswith(("gradient of x ", "gradient of z "))
        tolerance = _ROUNDED_TOLERANCE if loose else _ROUGH_TOLERANCE
        allowed = tolerance * truth.norm() + _ROUGH_FACTOR * (plain[name] - truth).norm()
        if allowed.isfinite():  # otherwise the model is at fault, and training will say how
            _error_ratio((actual[name] - truth).norm(), allowed, f"{name} of {what}", first.device)


def _check_call(call: _RecordedCall) -> None:
    for seed in range(1, _TRIES):
        with suppress(_InaccurateError):  # but never a difference between equal calls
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
