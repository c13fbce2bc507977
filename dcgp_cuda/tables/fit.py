"""Fits a regression model to a table."""

from pathlib import Path

import torch

from .. import limits
from ..data import Table
from ..errors import InputError, notify
from ..models.sizes import step_memory
from ..training import storage
from ..training.job import Job, Setup, run, set_up
from ..training.reporting import Reporter
from ..training.validation import Verdict
from .regressor import Regressor
from .seen import Seen
from .settings import RegressionSettings

_VALIDATION_DRAWS = 32


def _judge(regressor: Regressor, held_out: Table) -> Verdict:
    y = held_out.y[:, : len(regressor.main_targets)]
    densities = regressor.outcomes(held_out.x, y, _VALIDATION_DRAWS)[:, 0]
    return Verdict({"log_density": float(densities.mean())}, -densities)


def _fit_exact(table: Table, settings: RegressionSettings, setup: Setup) -> Regressor:
    if settings.validation:
        raise InputError("the exact GP has no steps to validate; score it with --test")
    if folder := setup.folder:
        folder.check_start(resume=False)
    for note in *table.summary(), *table.notes:
        setup.reporter.note(note)
    regressor = Regressor.from_data(table, settings, setup.team.device)
    regressor.seen = Seen.of(table.hashes())
    if folder:
        with folder.claimed(resume=False):
            storage.save(regressor, folder.model)
            folder.write_settings({"layers": 0, "seed": settings.seed})
    return regressor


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
    if reporter is None and not progress:
        notify(*table.notes)
    with set_up(out, device, resume, tensorboard, reporter, progress) as setup:
        if not settings.layers:
            return setup.team.from_leader(lambda: _fit_exact(table, settings, setup))

        rows = min(settings.batch_size, len(table))
        sizes = settings.shape.sizes(len(table.inputs), len(table.targets), settings.samples)
        limits.require_memory(step_memory(sizes, rows, value_bytes=8), setup.team.device)
        share = settings.validation
        rest, held_out = table.hold_out(share, 0) if share else (table, None)
        seen = Seen.of(table.hashes())  # those held out too, which choose the model to keep

        def finish(regressor: Regressor) -> None:
            regressor.seen = seen  # a checkpoint of format 1 did not have it

        def start() -> Regressor:
            finish(regressor := Regressor.from_data(rest, settings, setup.team.device))
            return regressor

        notes = [*table.summary(), *table.notes]
        job = Job(
            Regressor, settings, table.fingerprint(), rest, held_out, notes, start, _judge, finish
        )
        return run(job, setup)
