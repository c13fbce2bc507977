"""Whole training steps and prediction: ours as `dcgp train` runs them, beside the baselines."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dcgp_cuda import Classifier, backends
from dcgp_cuda.models.convolutional import PREDICTION_SAMPLES
from dcgp_cuda.threads import for_kernels
from dcgp_cuda.torch_internals import add_all, record
from dcgp_cuda.training.step import Step

from .baseline_model import BaselineModel, below_diagonal
from .baseline_step import BaselineStep
from .baselines import FORMS, Form
from .cases import CLASSES, Case, Suite, random_data
from .measure import MAX_POOL_TOLERANCE, ROUNDED, TOLERANCE, Contender, Record, captured, race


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

    def replay() -> None:
        with for_kernels():  # as the trainer has it
            recorded()

    return taking(replay, replay)._replace(weighed=lambda: record(step))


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
        if form == "fused":
            return stepping(our_step(case, classifier))
        if form == ROUNDED:
            return stepping(our_step(case.changed(precision="bfloat16"), classifier))
        baseline = BaselineStep(classifier, case.data(), case.settings, form, compiles)
        baseline.give(iter(drawn.tensors))
        return stepping(baseline)

    return entry


def timed(case: Case, device: torch.device, compiles: bool) -> Record:
    entry = entrants(case, device)
    compiled = functools.partial(entry, compiles=True) if compiles else None
    rounded = [ROUNDED] * (case.settings.normalise and backends.has_fast_bfloat16(device))
    contenders = {form: entry(form) for form in ("fused", *rounded, *FORMS)}
    tolerance = MAX_POOL_TOLERANCE if ":max" in case.settings.layers else TOLERANCE
    return case.record() | {"results": race(contenders, device, compiled, tolerance)}


def recipes(suite: Suite, device: torch.device) -> Iterator[Record]:
    for index, (case, batch) in enumerate(itertools.product(suite.recipes, suite.batches)):
        yield timed(case.changed(batch_size=batch), device, suite.compiling(index == 0))


def paper(suite: Suite, device: torch.device) -> Iterator[Record]:
    return (timed(case, device, suite.compiling(case is suite.paper[-1])) for case in suite.paper)


def three(suite: Suite, device: torch.device) -> Iterator[Record]:
    case = suite.three_layers.changed(batch_size=suite.batches[0])
    yield timed(case, device, suite.compiling(False))


def scaling(suite: Suite, device: torch.device) -> Iterator[Record]:
    return (timed(case, device, suite.compiling(False)) for case in suite.scaling)


def prediction(suite: Suite, device: torch.device) -> Iterator[Record]:
    def contender(probabilities: Callable[[], Tensor]) -> Contender:
        return Contender(probabilities, lambda: {"probabilities": probabilities() - 1 / CLASSES})

    for case in suite.recipes:
        ours, images = case.classifier().to(device), random_data(case.image, suite.predicted).images
        runs = {"fused": lambda c=ours, images=images: c.raw_batches([images])[0]}
        for form in FORMS:
            predict = BaselineModel(ours, Form(form)).probabilities
            runs[form] = functools.partial(predict, torch.from_numpy(images), PREDICTION_SAMPLES)
        results = race({name: contender(run) for name, run in runs.items()}, device)
        yield case.record() | {"batch": len(images), "results": results}


def threads(suite: Suite, device: torch.device) -> Iterator[Record]:
    """Our step on one thread and on two."""
    before = torch.get_num_threads()

    def on(count: int, work: Callable) -> Callable:
        return lambda: (torch.set_num_threads(count), work())[1]

    for case, batch in itertools.product(suite.recipes * (device.type == "cpu"), suite.batches):
        case = case.changed(batch_size=batch)
        step = stepping(our_step(case, case.classifier()))
        contenders = {str(n): Contender(on(n, step.run), on(n, step.outcome)) for n in (1, 2)}
        results = race(contenders, device)
        torch.set_num_threads(before)
        yield case.record() | {"results": results}
