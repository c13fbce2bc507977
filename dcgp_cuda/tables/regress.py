"""Fits a regression model to a table."""

from pathlib import Path

import torch

from .. import limits
from ..data import Table
from ..errors import InputError, notify
from ..models.sizes import step_memory
from ..options import resolved
from ..runs import storage
from ..runs.run import Job, Run, opened
from ..training.reporting import Reporter
from ..training.validation import Score
from .regressor import Regressor
from .seen import Seen
from .settings import RegressionSettings

_VALIDATION_SAMPLES = 32
_CHOOSING_ROWS = 500  # on which the number of samples is chosen


def _fit_exact(table: Table, settings: RegressionSettings, run: Run[Regressor]) -> Regressor:
    if settings.validation:
        raise InputError("the exact GP has no steps to validate; score it with --test")
    if folder := run.folder:
        folder.check_start(resume=False)
    for note in table.summary():
        run.reporter.note(note)
    regressor = Regressor.from_data(table, settings, run.group.device)
    regressor.seen = Seen.of(table.hashes())
    if folder:
        with folder.claimed(resume=False):
            storage.write(regressor, folder.model)
            folder.write_settings({"layers": 0, "kernel": settings.kernel, "seed": settings.seed})
    return regressor.eval()


def _fit_deep(table: Table, settings: RegressionSettings, run: Run[Regressor]) -> Regressor:
    rows = min(resolved(settings.batch_size), len(table))
    limits.require_memory(step_memory(settings.sizes(table), rows, 8), run.group.device)
    training, held_out = table, table[:0]
    if settings.validation:
        training, held_out = table.hold_out(settings.validation, 0)
    seen = Seen.of(table.hashes())  # those held out too, which choose the model to keep

    def start() -> Regressor:
        regressor = Regressor.from_data(training, settings, run.group.device)
        regressor.seen = seen
        return regressor

    def finish(regressor: Regressor) -> None:
        regressor.seen = seen
        regressor.choose_samples(table.sample(_CHOOSING_ROWS, 0).x)

    def evaluate(regressor: Regressor) -> Score:
        y = held_out.y[:, : len(regressor.main_targets)]
        densities = regressor.outcomes(held_out.x, y, _VALIDATION_SAMPLES)[:, 0]
        return Score({"log_density": float(densities.mean())}, -densities)

    run.claim_folder()
    run.announce(table.summary())
    fingerprint = table.fingerprint()
    return run.train(Job(settings, fingerprint, training, start, len(held_out), evaluate, finish))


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
    """Fit a deep GP to a table or, with `layers=0`, the exact GP.

    Args:
        table: The data, from `Table.of` or `Table.read`.
        out: A run folder to write. Without one, nothing is written.
        settings: The options. By default, all are suited to the table.
        device: Where to train. By default that is a GPU, if there is one.
        resume: Whether to continue the run in `out`.
        tensorboard: Whether to log to `out/tensorboard` too.
        reporter: Takes the run's news.
        progress: Whether to show that news, as the command does.

    Returns:
        The fitted model, in `eval()` mode.
    """
    settings = settings or RegressionSettings()
    with opened(Regressor, out, device, resume, tensorboard, reporter, progress) as run:
        if run.checkpoint:
            settings = settings.filled_from(run.checkpoint.settings.as_dict())
        suited = settings.suited_to(table)
        if run.group.rank == 0:
            notify(*table.notes)
        if not suited.layers:
            return run.group.from_rank_zero(lambda: _fit_exact(table, suited, run))
        return _fit_deep(table, suited, run)
