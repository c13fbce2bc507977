"""Finds the fastest way to take a step: as a CUDA graph on a GPU, or as a replay on the CPU.

A replay repeats a step's calls without the Python and the autograd around them, which take a
quarter of a small step. Either way no Python runs, so nothing in a step may branch on a value.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import selfcheck
from ..errors import NotReplayable, notify
from . import cuda_graph
from .step import Step

Work = Callable[[], None]


def _internals() -> Any:
    try:
        from .. import torch_internals
    except (ImportError, AttributeError) as error:
        raise NotReplayable(f"torch {torch.__version__} lacks what they need: {error}") from error
    return torch_internals


def _require_plain(model: Any, internals: Any) -> None:
    """Refuse a model whose owner expects Python of their own to run in every step."""
    if torch.is_anomaly_enabled():
        raise NotReplayable("anomaly detection is on")
    if internals.has_hooks(model):
        raise NotReplayable("the model has hooks")
    for module in model, *model.named_layers().values():
        if not str(getattr(module.forward, "__module__", "")).startswith(("dcgp_cuda.", "torch.")):
            raise NotReplayable(f"{type(module).__name__} has a forward method of its own")


def is_plain(model: Any) -> bool:
    """Tell whether a model is known to have no hook, and no `forward` of its owner's."""
    try:
        _require_plain(model, _internals())
    except NotReplayable:
        return False
    return True


def _checked_replay(step: Step, internals: Any) -> Work:
    """Record a step on the CPU, and see that its replay gives the same bits. It changes nothing."""
    live = step.state() | {"x": step.batches.x, "y": step.batches.y}
    step.prepare(index := int(step.count))
    before, seed = copy.deepcopy(live), step.generator.initial_seed()
    global_state = torch.get_rng_state()

    def restore() -> None:
        for name, tensor in live.items():
            tensor.copy_(before[name])
        step.generator.manual_seed(seed)

    def differences() -> list[str]:
        restore()
        replay()
        return [name for name in live if not live[name].allclose(expected[name], 0, 0, True)]

    try:
        step()
        expected: dict[str, Tensor] = copy.deepcopy(live)
        step.prepare(index + 1)  # so that all that a recording could wrongly keep is different
        for name in "x", "y":
            live[name].copy_(live[name].roll(1, 0))
        replay = internals.record(step)
        if wrong := differences():
            # A user's likelihood may draw from torch's global generator. Other threads may too, so
            # it is put back only as a last resort.
            torch.set_rng_state(global_state)
            wrong = differences()
            torch.set_rng_state(global_state)
        if wrong:
            raise NotReplayable(f"a replay and a plain step differ in {wrong[0]}")
    finally:
        restore()
    return replay


def _check_kernels(step: Step) -> None:
    """Hold a GPU's kernels to the accuracy rule, on the very shapes that this step has."""
    before = copy.deepcopy(live := step.model.state_dict())  # a forward pass changes buffers

    def forward() -> None:
        with step.context():
            x, y = step.preprocess(step.batches.x, step.batches.y)
            step.model.elbo(x, y, len(step.batches.targets), step.settings.samples)

    selfcheck.guard(step.device, forward)
    for name, tensor in live.items():
        tensor.copy_(before[name])


def fastest_way(step: Step, note: Callable[[str], None] = lambda text: None) -> Work:
    """Give what to call in place of `step()`. If that is the step itself, a `Notice` says why."""
    on_gpu = step.device.type == "cuda"
    if on_gpu:
        step.prepare(int(step.count))
        _check_kernels(step)
    try:
        internals = _internals()
        step.add_all = internals.add_all
        if step.group.size > 1:
            note("Steps are not replayed, as the processes exchange their gradients within each")
            return step
        _require_plain(step.model, internals)
        if not on_gpu:
            return _checked_replay(step, internals)
        graph = cuda_graph.checked_replay(step)
    except NotReplayable as reason:
        without = "a CUDA graph" if on_gpu else "replays"
        notify(f"Going on without {without}, which is slower, because {reason}")
        return step
    note("Each step replays as one CUDA graph")
    return graph
