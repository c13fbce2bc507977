"""Predictions as CSV."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import torch

from ..models.convolutional import Prediction
from ..tables.regressor import Forecast


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return (
        f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    )


def _write(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)


def write_predictions(
    file: TextIO, prediction: Prediction, classes: Sequence[Any], names: Sequence[str] | None
) -> None:
    keys = range(len(prediction.probs)) if names is None else names
    header = [
        "index" if names is None else "name",
        "label",
        *(f"p_{c}" for c in classes),
        "entropy",
    ]
    rows = (
        [key, classes[probs.argmax()], *(f"{n:.7g}" for n in [*probs.tolist(), float(entropy)])]
        for key, probs, entropy in zip(keys, prediction.probs, prediction.entropy, strict=True)
    )
    _write(file, header, rows)


def write_forecast(
    file: TextIO, forecast: Forecast, interval: torch.Tensor, targets: Sequence[str]
) -> None:
    """`interval` holds the lower and the upper end of 95%, as (2, N, targets)."""
    prefixes = [f"{name}_" for name in targets] if len(targets) > 1 else [""]
    header = [p + name for p in prefixes for name in ("mean", "sd", "lower_95", "upper_95")]
    numbers = torch.stack([forecast.mean, forecast.variance.sqrt(), *interval], 2).flatten(1)
    _write(file, ["index", *header], ([i, *row.tolist()] for i, row in enumerate(numbers.numpy())))
