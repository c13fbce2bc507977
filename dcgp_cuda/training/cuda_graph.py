"""Replays a whole training step as one CUDA graph, once that is seen to give the same result."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import NotReplayable
from .step import Step

_CHECKED_STEPS = 2  # the second shows that the batch and the noise move on
_TOLERANCE = 1e-3  # of a tensor's norm; a stale batch or noise would err by about one


def record(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Capture `work`, after running it a few times so that libraries set themselves up."""
    main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    generator = torch.cuda.default_generators[main.device.index]
    untouched = generator.clone_state()
    graph = torch.cuda.CUDAGraph()
    side.wait_stream(main)
    # The outer context also restores the stream when a capture fails, which `graph` does not.
    with torch.cuda.device(device), torch.cuda.stream(side):
        for _ in range(3):
            work()
        try:
            with torch.cuda.graph(graph, stream=side):
                work()
        except RuntimeError as error:
            generator.graphsafe_set_state(untouched)  # a failed capture leaves it unusable
            # Ending a spoilt capture fails too, with an error that hides the first.
            cause = str(error.__context__ or error).partition("\n")[0]
            raise NotReplayable(f"it could not be captured: {cause}") from error
    main.wait_stream(side)
    return graph.replay


def _agree(found: Tensor, expected: Tensor) -> bool:
    """A NaN that the eager step has too is not the graph's fault. The run will name its cause."""
    finite = expected.isfinite()
    error, size = (found - expected)[finite].norm(), expected[finite].norm()
    return torch.equal(found.isfinite(), finite) and bool(error <= _TOLERANCE * size)


def checked_replay(step: Step) -> Callable[[], None]:
    """Capture a step, and return what to call in its place. Its state is left as it was."""
    first, live = int(step.count), step.state()
    before = {name: tensor.clone() for name, tensor in live.items()}

    def restore() -> None:
        for name, tensor in live.items():
            tensor.copy_(before[name])

    def outcome(run: Callable[[], None]) -> dict[str, Tensor]:
        restore()
        for index in range(first, first + _CHECKED_STEPS):
            step.prepare(index)
            run()
        return {name: tensor.to(torch.float64, copy=True) for name, tensor in live.items()}

    try:
        expected = outcome(step)
        replay = record(step, step.device)
        for name, found in outcome(replay).items():
            if not _agree(found, expected[name]):
                raise NotReplayable(f"its replay and an eager step disagree on {name}")
    finally:
        restore()
    return replay
