"""Sets a run up, afresh or from its checkpoint, and finishes the model that comes of it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends, selfcheck
from ..errors import InputError
from . import cuda_graph, storage
from .batches import Data
from .distributed import Team, joined
from .loop import Loop
from .replay import Replayed
from .reporting import Reporter, display
from .run_folder import RunFolder
from .settings import RunSettings
from .signals import Interrupted, deferred_signals
from .step import Step
from .trainable import Learner
from .validation import Validation, Verdict


@dataclass(frozen=True)
class Job:
    kind: type[Learner]
    settings: RunSettings
    fingerprint: str  # of the data as it was given
    training: Data
    held_out: Data | None
    notes: list[str]  # what was understood of the data and the settings
    start: Callable[[], Learner]
    judge: Callable[[Any, Any], Verdict]  # a learner, on the held-out data
    finish: Callable[[Any], None] = lambda learner: None  # what is fitted after the last step


def _fastest_way(step: Step, reporter: Reporter) -> Callable[[], None]:
    if step.device.type != "cuda":  # the exchange between processes is no call of an operator
        return Replayed(step, reporter.note) if step.team.size == 1 else step
    # On a copy, as a forward pass may change a model's buffers.
    batch = step.batches.x, step.batches.y, len(step.batches.data), step.settings
    selfcheck.guard(step.device, lambda: copy.deepcopy(step.learner).objective(*batch))
    try:
        advance = cuda_graph.checked_replay(step)
    except cuda_graph.NoGraph as reason:
        reporter.note(f"Going on without a CUDA graph, which is slower, because {reason}")
        return step
    reporter.note("Each step replays as one CUDA graph")
    return advance


def _announce(job: Job, team: Team, reporter: Reporter) -> None:
    backend = backends.current(team.device)
    others = f", in each of {team.size} processes" if team.size > 1 else ""
    reporter.note(f"Back end: {backend} on {backends.describe(team.device)}{others}")
    for note in job.notes:
        reporter.note(note)
    if (weight := job.settings.kl_weight) < 1:
        reporter.note(f"The ELBO is tempered: its KL term has a weight of {weight:g}")


class Setup(NamedTuple):
    """Where a job runs, and where its files and its news go."""

    team: Team
    folder: RunFolder | None
    resume: bool
    reporter: Reporter


@contextmanager
def set_up(
    out: str | Path | None,
    device: str | torch.device | None,
    resume: bool,
    tensorboard: bool,
    reporter: Reporter | None,
    progress: bool,
) -> Iterator[Setup]:
    """From the arguments that `train` and `regress` share. Within it, gradients are on."""
    if out is None and (resume or tensorboard):
        raise InputError("resuming and TensorBoard need a run folder: give --out")
    folder = None if out is None else RunFolder(out, tensorboard)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        # Processes share only a run with a folder, so that an estimator's fit waits for no other.
        joined(device, alone=folder is None) as team,
        display() if progress else nullcontext(reporter) as shown,
    ):
        yield Setup(team, folder, resume, shown if shown and team.rank == 0 else Reporter())


def run(job: Job, setup: Setup) -> Any:
    """Train the job's learner, and return it. Without a folder, nothing is written."""
    team, folder, resume, reporter = setup
    settings, fingerprint, leads = job.settings, job.fingerprint, team.rank == 0
    if any(team.greatest(fingerprint != team.from_leader(lambda: fingerprint))):
        raise InputError("every process must be given all of the data, in one order")
    _announce(job, team, reporter)

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([team.device] * (team.device.type == "cuda")))

        def begin() -> tuple[Learner, float, dict[str, Tensor]]:
            if folder:
                stack.enter_context(folder.claimed(resume))
                if folder.checkpoint.exists():
                    return folder.resume(job.kind, settings, fingerprint)
            return job.start(), 0.0, {}

        learner, seconds, tensors = team.from_leader(begin)
        step = Step(learner.to(team.device), job.training, settings, team)
        stack.enter_context(closing(step.batches))
        validation = Validation(job.held_out, job.judge, settings) if job.held_out else None
        if tensors:
            for name, tensor in step.optimiser_state().items():
                tensor.copy_(tensors[name])
            if validation:
                validation.resume(learner, tensors)
            reporter.note(f"Resuming at step {int(step.count)}")

        written = folder if leads else None
        loop = Loop(step, written, fingerprint, validation, reporter, seconds)
        loop.save()
        if written:
            written.write_settings(settings.flat())
            stack.enter_context(written.logging_after(loop.done))
        advance = _fastest_way(step, reporter)
        with deferred_signals(folder is not None) as signals:
            stopped_by = loop.run(advance, signals)
        if validation and 0 < (kept := int(validation.kept_step)) < loop.done and not stopped_by:
            reporter.note(f"Keeping the model of step {kept:,}, which did better in validation")

        def finish() -> Learner:
            job.finish(loop.best)
            if written:
                storage.save(loop.best, written.model)
            return loop.best.cpu() if team.size > 1 else loop.best

        learner = team.from_leader(finish).to(team.device)
    if stopped_by:
        raise Interrupted(stopped_by, loop.done)
    return learner
