"""A regression model that takes and gives the user's own units."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..data import csv_file
from ..data.hashes import row_hashes
from ..data.tables import Table, as_rows
from ..errors import InputError
from ..limits import MAX_JOINT_ROWS, require_range
from ..models.dense import DeepGP
from ..models.exact import ExactGP
from ..models.gaussian import Mixture
from ..models.heteroscedastic import forecast_columns
from ..models.predictions import Forecast
from ..training.optimiser import ParameterGroup
from ..training.trainable import Columns, Learner, Progress
from . import initialise
from .seen import Seen
from .settings import RegressionSettings

DRAWS = 256  # through the hidden layers, for each prediction
_HELD_NOISE = 0.3  # the share of a run for which the noise keeps its low first value
_BATCH_VALUES = 1 << 18  # rows × draws × width, in one prediction batch


class Units(nn.Module):
    """Of some columns. Calling it standardises them."""

    mean: Tensor
    std: Tensor
    span: Tensor  # (3, columns): the least, the median and the greatest training value

    def __init__(self, rows: np.ndarray) -> None:
        super().__init__()
        span = np.quantile(rows, [0, 0.5, 1], axis=0)
        varies = span[2] - span[0] > 1e-14 * abs(span[1])  # by more than rounding
        self.register_buffer("mean", torch.tensor(rows.mean(0)))
        self.register_buffer("std", torch.tensor(np.where(varies, rows.std(0), 1.0)))
        self.register_buffer("span", torch.tensor(span))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows.to(self.mean) - self.mean) / self.std


class Regressor(Learner):
    """Its methods take x as an array, a tensor, or a DataFrame with the columns `inputs`.

    Results are on the CPU, and their last axis follows `targets`, whose last `sides` are a side
    node's.
    """

    kind = "regressor"
    longest_gradient = 10.0  # with little noise, a row that all draws miss has an enormous one
    model: DeepGP | ExactGP

    def __init__(self, table: Table, settings: RegressionSettings) -> None:
        """Without a model as yet."""
        super().__init__()
        self.inputs, self.targets, self.sides = table.inputs, table.targets, table.sides
        self.shape = settings.suited_to(table).shape
        self.x_units, self.y_units = Units(table.x), Units(table.y)
        self.seen = Seen.of(table[:0].hashes())

    @classmethod
    def from_data(cls, table: Table, settings: RegressionSettings, device: torch.device) -> Self:
        """The start of a deep GP on the CPU, or the exact GP as fitted on the device."""
        regressor = cls(table, settings)
        if not settings.layers:
            x, y = (rows.to(device) for rows in regressor._standardised(table))
            regressor.model = ExactGP.fit(x, y, settings.seed)
            return regressor.to(device)
        part = table.sample(initialise.ROWS, settings.seed)

        def started() -> DeepGP:
            x, y = regressor._standardised(part)
            return initialise.from_data(
                x, y, regressor.shape, table.sides, len(table), settings.seed
            )

        regressor.model = started()
        if (stretches := initialise.stretches(regressor.model, len(table.inputs))).max() > 1:
            regressor.x_units.std /= stretches
            regressor.model = started()
        return regressor

    def _standardised(self, table: Table) -> tuple[Tensor, Tensor]:
        return self.x_units(torch.tensor(table.x)), self.y_units(torch.tensor(table.y))

    def objective(self, x: Tensor, y: Tensor, num_data: int, settings: Any) -> Tensor:
        assert isinstance(self.model, DeepGP)
        x, y = self.x_units(x), self.y_units(y)
        return self.model.elbo_per_datum(x, y, num_data, settings.samples, settings.kl_weight)

    def pace(self, name: str, settings: RegressionSettings) -> ParameterGroup:
        # Free from the start, the noise would explain what the functions have yet to learn.
        return ParameterGroup(held=_HELD_NOISE) if name.endswith("log_noise") else ParameterGroup()

    def encode(self, data: Table) -> Tensor:
        return self.model.likelihood.targets(data.y)

    def description(self) -> dict[str, Any]:
        names = {"inputs": self.inputs, "targets": self.targets, "sides": self.sides}
        return names | {"shape": asdict(self.shape)} | self.seen.description()

    @classmethod
    def described(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        inputs, targets, sides = (description[key] for key in ("inputs", "targets", "sides"))
        x, y = np.zeros((1, len(inputs))), np.zeros((1, len(targets)))
        table = Table(x, y, tuple(inputs), tuple(targets), sides)
        regressor = cls(table, RegressionSettings(**description["shape"]))
        regressor.seen = Seen.described(description)
        if regressor.shape.layers:
            regressor.model = initialise.build(len(inputs), len(targets), regressor.shape, sides)
        else:
            regressor.model = ExactGP(tensors["model.x"], tensors["model.y"])
        return regressor

    def settings_from(self, stored: dict[str, Any]) -> RegressionSettings:
        return RegressionSettings().updated(**stored)

    @torch.no_grad()
    def _summarise(
        self,
        x: np.ndarray,
        draws: int,
        summary: Callable[[Mixture, slice], Tensor],
        progress: Progress | None = None,
    ) -> Tensor:
        """Joins the summaries, (N, …), of each batch's mixture, which is given with its rows."""
        require_range("samples", draws, 1, 100_000)
        rows = torch.from_numpy(x)
        exact = isinstance(self.model, ExactGP)  # which holds a row's covariances with its own
        each = 250 if exact else self.shape.width * (draws if self.shape.layers > 1 else 1)
        size = max(1, _BATCH_VALUES // (each * len(self.targets)))
        mixtures = self.model.mixtures(map(self.x_units, rows.split(size)), draws)
        units, found = self.y_units, torch.empty(0)
        for index, standardised in enumerate(mixtures):
            mixture = standardised.rescaled(units.mean, units.std)
            part = summary(mixture, batch := slice(index * size, (index + 1) * size)).cpu()
            if not index:  # small parts, kept between large temporaries, would fragment the heap
                found = part.new_empty(len(rows), *part.shape[1:])
            found[batch] = part
            if progress:
                progress(min(1, (index + 1) * size / max(1, len(rows))))
        return found

    def _rows(self, x: Any) -> np.ndarray:
        return as_rows(x, "x", self.inputs)

    def predict(self, x: Any, samples: int = DRAWS) -> Forecast:
        moments = self._summarise(self._rows(x), samples, lambda each, _: each.moments())
        return Forecast(*moments.unbind(1))

    def quantiles(self, x: Any, levels: Sequence[float], samples: int = DRAWS) -> Tensor:
        """(levels, N, targets)"""
        return self.predict_with_quantiles(x, levels, samples)[1]

    def predict_with_quantiles(
        self,
        x: Any,
        levels: Sequence[float],
        samples: int = DRAWS,
        progress: Progress | None = None,
    ) -> tuple[Forecast, Tensor]:
        """Both, from one pass through the model."""

        def both(mixture: Mixture, _: slice) -> Tensor:
            return torch.cat([mixture.moments(), mixture.quantiles(levels)], 1)

        found = self._summarise(self._rows(x), samples, both, progress).transpose(0, 1)
        return Forecast(*found[:2]), found[2:]

    @property
    def main_targets(self) -> tuple[str, ...]:
        return self.targets[: len(self.targets) - self.sides]

    def log_density(self, x: Any, y: Any, samples: int = DRAWS) -> Tensor:
        """(N,): of each row of y, which has the `main_targets`."""
        x, y = self._rows(x), as_rows(y, "y", self.main_targets)
        if len(y) != len(x):
            raise InputError(f"x has {len(x)} rows, but y has {len(y)}")
        self.seen.warn_of(row_hashes(x, y))
        return self.outcomes(x, y, samples)[:, 0]

    def outcomes(
        self, x: np.ndarray, y: np.ndarray, draws: int, progress: Progress | None = None
    ) -> Tensor:
        """For each row, seen or not: its log density, then each main target's squared error."""
        likelihood, targets = self.model.likelihood, torch.from_numpy(y)

        def of_batch(mixture: Mixture, rows: slice) -> Tensor:
            return likelihood.outcomes(mixture, targets[rows])

        return self._summarise(x, draws, of_batch, progress)

    def _joint_rows(self, x: Any) -> Tensor:
        rows = self.x_units(torch.from_numpy(self._rows(x)))
        require_range("the number of rows in a joint draw", len(rows), 1, MAX_JOINT_ROWS)
        return rows

    @torch.no_grad()
    def covariance(self, x: Any, samples: int = DRAWS) -> Tensor:
        """(N, N, targets), noise included. Its diagonal is the variance that `predict` gives."""
        variance = self.predict(x, samples).variance.T
        found = self.model.covariance(self._joint_rows(x), samples).cpu()  # from other draws
        scale = (variance / found.diagonal(dim1=1, dim2=2)).sqrt()
        return (scale[:, :, None] * scale[:, None] * found).movedim(0, -1)

    @torch.no_grad()
    def sample(self, x: Any, count: int = 1, seed: int = 0) -> Tensor:
        """(count, N, targets). Each is one draw of the functions over all rows, with noise."""
        rows = self._joint_rows(x)
        require_range("the number of draws", count, 1)
        draws = self.model.sample(rows, count, torch.Generator().manual_seed(seed))
        return (self.y_units.mean + self.y_units.std * draws).cpu()

    def test_part(self, source: str | Path) -> Table:
        return Table.read(source, self.main_targets, inputs=self.inputs)

    def scores(
        self,
        data: Table,
        samples: int | None = None,
        *,
        ood: Any = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """`rmse`, a list if there are several targets, and the mean `log_density` of a row."""
        if ood is not None:
            raise InputError("--ood is for models of images, and this one is of a table")
        x, y = data.columns("x", self.inputs), data.columns("y", self.main_targets)
        self.seen.warn_of(row_hashes(x, y))
        outcomes = self.outcomes(x, y, samples or DRAWS, progress)
        return self.model.likelihood.scores(outcomes, torch.from_numpy(y))

    def tabulate(
        self, sources: Sequence[str], samples: int | None = None, progress: Progress | None = None
    ) -> Columns:
        headers = (csv_file.Header.find(Path(path), self.inputs) for path in sources)
        x = np.concatenate([header.read(self.inputs) for header in headers])
        (mean, variance), (low, high) = self.predict_with_quantiles(
            x, (0.025, 0.975), samples or DRAWS, progress
        )
        columns = forecast_columns(self.targets, mean, variance.sqrt(), low, high)
        return [("index", range(len(x))), *columns]
