"""Fits a regression model to a table."""

import functools
from contextlib import nullcontext
from pathlib import Path

import torch

from .. import limits
from ..data import Table
from ..errors import InputError, notify
from ..models.sizes import step_memory
from ..training import distributed, storage
from ..training.job import Job, run
from ..training.reporting import Reporter, display
from ..training.run_folder import RunFolder
from ..training.validation import Verdict
from .regressor import Regressor
from .seen import Seen
from .settings import RegressionSettings

_VALIDATION_DRAWS = 32


def _judge(regressor: Regressor, held_out: Table) -> Verdict:
    y = held_out.y[:, : len(regressor.main_targets)]
    densities = regressor.outcomes(held_out.x, y, _VALIDATION_DRAWS)[:, 0]
    return Verdict({"log_density": float(densities.mean())}, -densities)


def _started(
    table: Table, settings: RegressionSettings, device: torch.device, seen: Seen
) -> Regressor:
    regressor = Regressor.from_data(table, settings, device)
    regressor.seen = seen
    return regressor


def _fit_exact(
    table: Table,
    settings: RegressionSettings,
    device: torch.device,
    folder: RunFolder | None,
    reporter: Reporter | None,
) -> Regressor:
    if settings.validation:
        raise InputError("the exact GP has no steps to validate; score it with --test")
    if folder:
        folder.check_start(resume=False)
    for note in *table.summary(), *table.notes:
        (reporter or Reporter()).note(note)
    regressor = _started(table, settings, device, Seen.of(table.marks()))
    if folder is None:
        return regressor
    with folder.claimed(resume=False):
        storage.save(regressor, folder.model)
        folder.write_settings({"layers": 0, "seed": settings.seed})
    return regressor


@torch.inference_mode(False)
@torch.enable_grad()
def regress(
    table: Table,
    out: str | Path | None = None,
    settings: RegressionSettings | None = None,
    *,
    device: str | torch.device | None = None,
    resume: bool = False,
    tensorboard: bool = False,
    reporter: Reporter | None = None,
    progress: bool = False,
) -> Regressor:
    """Fit a deep GP or, with no layers, the exact GP. With `out`, that run folder is written."""
    settings = (settings or RegressionSettings()).suited_to(table)
    folder = None if out is None else RunFolder(out, tensorboard)
    if folder is None and (resume or tensorboard):
        raise InputError("resuming and TensorBoard need a run folder: give --out")
    if reporter is None and not progress:
        notify(*table.notes)
    # Processes share only a run that has a folder, so that an estimator's fit waits for no other.
    with (
        distributed.joined(device, alone=folder is None) as processes,
        display() if progress else nullcontext(reporter) as reporter,
    ):
        device = processes.device
        if not settings.layers:
            exact = functools.partial(_fit_exact, table, settings, device, folder, reporter)
            return processes.from_leader(exact)

        rows = min(settings.batch_size, len(table))
        sizes = settings.shape.sizes(len(table.inputs), len(table.targets), settings.samples)
        limits.require_memory(step_memory(sizes, rows, value_bytes=8), device)
        share = settings.validation
        rest, held_out = table.hold_out(share, 0) if share else (table, None)
        seen = Seen.of(table.marks())  # those held out too, which choose the model to keep
        start = functools.partial(_started, rest, settings, device, seen)

        def finish(regressor: Regressor) -> None:
            regressor.seen = seen  # a checkpoint of format 1 did not have it

        notes = [*table.summary(), *table.notes]
        job = Job(
            Regressor, settings, table.fingerprint(), rest, held_out, notes, start, _judge, finish
        )
        return run(job, processes, folder, resume, reporter)
