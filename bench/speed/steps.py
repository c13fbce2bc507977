"""Whole training steps: ours as `dcgp train` runs them, beside the baselines."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dcgp_cuda import Classifier, backends
from dcgp_cuda.threads import for_kernels
from dcgp_cuda.torch_internals import add_all, record
from dcgp_cuda.training.step import Step

from . import mixed_precision, peak
from .baseline_model import below_diagonal
from .baseline_step import BaselineStep
from .baselines import FORMS
from .cases import Case, Suite
from .measure import MAX_POOL_TOLERANCE, OURS, PEAK, TOLERANCE, Contender, Record, captured, race


class _Drawn(TorchDispatchMode):
    """Keeps the random tensors that torch is asked for."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.tensors.append(result.clone())
        return result


def _effects(state: dict[str, Tensor], start: dict[str, Tensor]) -> dict[str, Tensor]:
    """The ELBO, the gradients (from the first moments), and how the model moved.

    Adam's first move is the gradient's sign, so a move counts in proportion to its gradient.
    """
    effects, scalars = {"elbo": state["elbo_sum"].clone()}, {"gradient": [], "move": []}
    for name in sorted(name for name in state if name.startswith(("hidden.", "output."))):
        parts = {"move": state[name].detach() - start[name]}
        for prefix in "adam.first.", "muon.", "first.":
            if (first := state.get(prefix + name)) is not None:
                parts = {"gradient": first.clone(), "move": parts["move"] * first.abs()}
        for kind, t in parts.items():
            if name.endswith("raw_q_lower") and t.ndim == 3:
                t = t.flatten(1).index_select(1, below_diagonal(t, t.shape[1]))
            if t.numel() == 1:  # together, as some are zero
                scalars[kind].append(t.flatten())
            else:
                effects[f"{kind} of {name}"] = t
    return effects | {f"{kind} of the scalars": torch.cat(each) for kind, each in scalars.items()}


def stepping(step: Step | BaselineStep) -> Contender:
    start = {name: tensor.detach().clone() for name, tensor in step.state().items()}
    numbers = itertools.count()

    def taking(advance: Callable[[], None], checked: Callable[[], None]) -> Contender:
        def run() -> None:
            step.prepare(next(numbers))
            advance()

        def outcome() -> dict[str, Tensor]:
            for name, tensor in step.state().items():
                tensor.detach().copy_(start[name])
            step.prepare(0)
            checked()
            return _effects(step.state(), start)

        return Contender(run, outcome)

    def graphed() -> Contender:
        replay = captured(step, step.device)
        # The baseline's timed graph draws its own noise, so the check takes a graph with ours.
        return taking(replay, replay if work is step else captured(work, step.device))

    work = step.with_given_noise if isinstance(step, BaselineStep) else step
    if work is not step or step.device.type == "cuda":
        return taking(step, work)._replace(graphed=graphed)
    step.prepare(0)
    with for_kernels():
        recorded = record(step)

    # As in the trainer, the batch is loaded within it too. Or torch's threads would wake, and spin.
    replay = taking(recorded, recorded)
    return Contender(
        for_kernels()(replay.run), for_kernels()(replay.outcome), weighed=lambda: record(step)
    )


def our_step(case: Case, classifier: Classifier) -> Step:
    step = classifier.training_step(case.data(), case.settings)
    step.add_all = add_all  # as the trainer has it
    step.plan(0, 1, 1 / case.settings.steps)
    return step


def entrants(
    case: Case, device: torch.device, dtype: torch.dtype = torch.float32
) -> Callable[..., Contender]:
    """Makes the contender of a name. The baselines are checked with the noise that ours takes."""
    with _Drawn() as drawn:
        step = our_step(case, case.classifier().to(device, dtype))
        drawn.tensors.clear()
        step.prepare(0)
        step()

    def entry(form: str, compiles: bool = False) -> Contender:
        classifier = case.classifier().to(device, dtype)
        if form == OURS:
            return stepping(our_step(case, classifier))
        if form == mixed_precision.OURS_ROUNDED:
            return stepping(our_step(case.changed(precision="bfloat16"), classifier))
        baseline = BaselineStep(classifier, case.data(), case.settings, form, compiles)
        baseline.give(iter(drawn.tensors))
        return stepping(baseline)

    return entry


def timed(case: Case, suite: Suite, device: torch.device, main: bool = False) -> Record:
    """Race a case's step. A main case is compiled by default, and set against the CPU's peak."""
    entry, names = entrants(case, device), [OURS, *FORMS]
    gains = device.type == "cuda" or backends.has_fast_bfloat16(device)
    if gains if suite.mixed is None else suite.mixed:
        names += mixed_precision.that_learn(case, FORMS, suite.trial_steps, device)
    compiled = functools.partial(entry, compiles=True) if suite.compiling(main) else None
    tolerance = MAX_POOL_TOLERANCE if ":max" in case.settings.layers else TOLERANCE
    about, beside = case.record(), {}
    if main and device.type == "cpu" and (loop := peak.loop(backends.current(device))):
        about |= {"flop": 2 * case.products(), "peak_flop": loop.flop}
        beside = {PEAK: loop.run}
    contenders = {name: entry(name) for name in names}
    return about | {"results": race(contenders, device, compiled, tolerance, beside)}


def recipes(suite: Suite, device: torch.device) -> Iterator[Record]:
    """The main recipes, at each batch size."""
    for case, batch in itertools.product(suite.main_recipes, suite.batches):
        yield timed(case.changed(batch_size=batch), suite, device, main=True)


def paper(suite: Suite, device: torch.device) -> Iterator[Record]:
    """One of the paper's deep models."""
    yield timed(suite.paper[0], suite, device, main=True)


def others(suite: Suite, device: torch.device) -> Iterator[Record]:
    """The rest of the paper's models, and of the recipes."""
    rest = itertools.product(suite.recipes[len(suite.main_recipes) :], suite.batches)
    for case in *suite.paper[1:], *(case.changed(batch_size=batch) for case, batch in rest):
        yield timed(case, suite, device)


def three(suite: Suite, device: torch.device) -> Iterator[Record]:
    yield timed(suite.three_layers.changed(batch_size=suite.batches[0]), suite, device)


def scaling(suite: Suite, device: torch.device) -> Iterator[Record]:
    return (timed(case, suite, device) for case in suite.scaling)
