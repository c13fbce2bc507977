"""`dcgp cross-validate`"""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ..errors import InputError
from ..images import cross_validation, presets
from ..images.model import ImageModel
from ..images.settings import Settings
from . import csv_output, options, results


def _numbers(values: Any) -> str:
    return ", ".join(f"{value:.4g}" for value in np.atleast_1d(values))


def _show_folds(scores: dict[str, Any]) -> None:
    print(f"{'Score':<12} {'Between folds':<14} Each fold")
    for key, spread in scores["sd"].items():
        each = "  ".join(_numbers(fold[key]) for fold in scores["folds"])
        print(f"{key:<12} ± {_numbers(spread):<12} {each}")


@options.with_settings(Settings)
def cross_validate(
    source: Annotated[str, typer.Argument(metavar="DATA", help=options.DATA_HELP)],
    folds: Annotated[int, typer.Option(help="How many folds", min=2)] = 5,
    out: Annotated[
        Path | None, typer.Option(help="A .csv file for the out-of-fold predictions")
    ] = None,
    preset: Annotated[str | None, typer.Option(help=", ".join(presets.PRESETS))] = None,
    as_json: options.Json = False,
    device: options.Device = None,
    **given: Any,
) -> None:
    """Score every image of DATA's training part, each by a model that was trained without it."""
    if out and out.resolve() == Path(source).resolve():
        raise InputError(f"--out would overwrite the input {out}")
    if out:
        csv_output.check_destination(out)
    named = presets.preset(preset) if preset else None
    settings = options.settings_from(given, ImageModel, None, named)
    found = cross_validation.cross_validate(source, folds, settings, device=device, progress=True)
    results.show(found.scores, as_json)
    if not as_json:
        _show_folds(found.scores)
    if out:
        csv_output.save(out, found.columns)
