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
from ..likelihoods import Forecast, Mixture
from ..limits import MAX_JOINT_ROWS, require_range
from ..models.dense import DeepGP
from ..models.exact import ExactGP
from ..options import resolved
from ..runs.predictor import Columns, Predictor, Progress, interval_columns
from ..training.batches import Batches
from ..training.distributed import ProcessGroup
from ..training.step import Step
from . import initialise
from .seen import Seen
from .settings import RegressionSettings

SAMPLES = 256  # through the hidden layers, for a density, and where fewer do not do as well
_FEWER_SAMPLES = 32, 64, 128
# What fewer may change, in deviations: the mean, the deviation, and the 95% interval's two ends
_MAX_CHANGES = 0.02, 0.02, 0.06, 0.06
_BATCH_VALUES = 1 << 18  # rows × draws × width, in one prediction batch


class Units(nn.Module):
    """The means and deviations of a table's (N, columns) training rows."""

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
        """Standardise (N, columns) rows."""
        return (rows.to(self.mean) - self.mean) / self.std


class Regressor(Predictor):
    """A model of a table, which takes and gives the user's own units. `regress` makes one.

    Its methods take x as an array, a tensor, or a DataFrame that has the columns `inputs`. Their
    results are on the CPU, and are of y, noise included.

    Attributes:
        model: The `DeepGP` or `ExactGP`, on standardised rows.
        inputs: The names of the input columns.
        targets: The names of the targets, which the last axis of every result follows.
        sides: How many of the last targets are a side node's.
        samples: How many samples go through the hidden layers by default, for moments and
            quantiles. A density depends on the tails, and takes 256.
    """

    kind, settings_type, unit = "regressor", RegressionSettings, "rows"
    model: DeepGP | ExactGP

    def __init__(self, table: Table, settings: RegressionSettings) -> None:
        """Measure the table's units. `from_data` adds the model."""
        super().__init__()
        self.inputs, self.targets, self.sides = table.inputs, table.targets, table.sides
        self.shape = settings.suited_to(table).shape
        self.x_units, self.y_units = Units(table.x), Units(table.y)
        self.seen, self.samples = Seen.of(table[:0].hashes()), SAMPLES

    @classmethod
    def from_data(cls, table: Table, settings: RegressionSettings, device: torch.device) -> Self:
        """Start a deep GP on the CPU, or fit the exact GP on the device."""
        regressor = cls(table, settings)
        if not settings.layers:
            x, y = (rows.to(device) for rows in regressor._standardised(table))
            regressor.model = ExactGP.fit(x, y, settings.seed, kernel=settings.kernel)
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

    def training_step(
        self, data: Table, settings: RegressionSettings, group: ProcessGroup | None = None
    ) -> Step:
        """Make the step that trains the deep GP on a table."""
        x, y = torch.from_numpy(data.x), torch.from_numpy(data.y)
        group = group or ProcessGroup(self.x_units.mean.device)
        batches = Batches(x, y, resolved(settings.batch_size), settings.seed, group)
        return Step(self.model, batches, settings, lambda x, y: (self.x_units(x), self.y_units(y)))

    def adopt(self, description: dict[str, Any]) -> None:
        """Take over the columns' names, and the record of the training rows."""
        self.inputs, self.targets = tuple(description["inputs"]), tuple(description["targets"])
        self.seen, self.samples = Seen.described(description), description["samples"]

    def description(self) -> dict[str, Any]:
        """Give all that the model file holds beside the tensors."""
        names = {"inputs": self.inputs, "targets": self.targets, "sides": self.sides}
        return (
            names | {"shape": asdict(self.shape), "samples": self.samples} | self.seen.description()
        )

    @classmethod
    def described(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """Build the described model, so that these tensors can be loaded into it."""
        inputs, targets, sides = (description[key] for key in ("inputs", "targets", "sides"))
        x, y = np.zeros((1, len(inputs))), np.zeros((1, len(targets)))
        table = Table(x, y, tuple(inputs), tuple(targets), sides)
        regressor = cls(table, RegressionSettings(**description["shape"]))
        if regressor.shape.layers:
            regressor.model = initialise.build(len(inputs), len(targets), regressor.shape, sides)
        else:
            rows = tensors["model.x"], tensors["model.y"]
            regressor.model = ExactGP(*rows, kernel=regressor.shape.kernel)
        regressor.adopt(description)
        return regressor

    @torch.no_grad()
    def _summarise(
        self,
        x: np.ndarray,
        draws: int | None,
        summary: Callable[[Mixture, slice], Tensor],
        progress: Progress | None = None,
    ) -> Tensor:
        """Joins the summaries, (N, …), of each batch's mixture, which is given with its rows."""
        fewer = draws is None and self.samples < SAMPLES
        draws = self.samples if draws is None else draws
        require_range("samples", draws, 1, 100_000)
        rows = torch.from_numpy(x)
        exact = isinstance(self.model, ExactGP)  # which holds a row's covariances with its own
        each = 250 if exact else self.shape.width * (draws if self.shape.layers > 1 else 1)
        size = max(1, _BATCH_VALUES // (each * len(self.targets)))
        mixtures = self.model.mixtures(map(self.x_units, rows.split(size)), draws, fewer)
        units, joined = self.y_units, torch.empty(0)
        for index, standardised in enumerate(mixtures):
            mixture = standardised.rescaled(units.mean, units.std)
            part = summary(mixture, batch := slice(index * size, (index + 1) * size)).cpu()
            if not index:  # small parts, kept between large temporaries, would fragment the heap
                joined = part.new_empty(len(rows), *part.shape[1:])
            joined[batch] = part
            if progress:
                progress(min(1, (index + 1) * size / max(1, len(rows))))
        return joined

    def _rows(self, x: Any) -> np.ndarray:
        return as_rows(x, "x", self.inputs)

    def predict(self, x: Any, samples: int | None = None) -> Forecast:
        """Predict each target's mean and variance.

        Args:
            x: The inputs: an (N, inputs) array or tensor, or a DataFrame.
            samples: How many samples go through the hidden layers. By default it is the attribute
                `samples`, which training chose.

        Returns:
            A pair of `mean` and `variance`, both (N, targets).
        """
        moments = self._summarise(self._rows(x), samples, lambda each, _: each.moments())
        return Forecast(*moments.unbind(1))

    def quantiles(self, x: Any, levels: Sequence[float], samples: int | None = None) -> Tensor:
        """Predict the quantiles at these levels between 0 and 1, as (levels, N, targets)."""
        return self.predict_with_quantiles(x, levels, samples)[1]

    def predict_with_quantiles(
        self,
        x: Any,
        levels: Sequence[float],
        samples: int | None = None,
        progress: Progress | None = None,
    ) -> tuple[Forecast, Tensor]:
        """Give the results of `predict` and of `quantiles`, from one pass through the model."""

        def both(mixture: Mixture, _: slice) -> Tensor:
            return torch.cat([mixture.moments(), mixture.quantiles(levels)], 1)

        parts = self._summarise(self._rows(x), samples, both, progress).transpose(0, 1)
        return Forecast(*parts[:2]), parts[2:]

    @property
    def main_targets(self) -> tuple[str, ...]:
        """The names of the targets that are not a side node's."""
        return self.targets[: len(self.targets) - self.sides]

    def log_density(self, x: Any, y: Any, samples: int = SAMPLES) -> Tensor:
        """Compute the (N,) log predictive densities of y, whose columns are the `main_targets`."""
        x, y = self._rows(x), as_rows(y, "y", self.main_targets)
        if len(y) != len(x):
            raise InputError(f"x has {len(x)} rows, but y has {len(y)}")
        self.seen.warn_of(row_hashes(x, y))
        return self.outcomes(x, y, samples)[:, 0]

    def outcomes(
        self, x: np.ndarray, y: np.ndarray, draws: int, progress: Progress | None = None
    ) -> Tensor:
        """Give each row's log density and then its squared errors, as (N, 1 + main targets)."""

        def of_batch(mixture: Mixture, rows: slice) -> Tensor:
            seen = torch.from_numpy(y[rows]).to(mixture.mean)
            errors = mixture.mean.mean(0)[:, : y.shape[1]] - seen
            return torch.column_stack([mixture.log_density(seen), errors.square()])

        return self._summarise(x, draws, of_batch, progress)

    def choose_samples(self, x: np.ndarray) -> None:
        """Set `samples` to the fewest that give these rows the moments and intervals of 256."""

        def summary(samples: int) -> Tensor:
            self.samples = samples
            (mean, variance), ends = self.predict_with_quantiles(x, (0.025, 0.975))
            return torch.stack([mean, variance.sqrt(), *ends])

        expected = summary(SAMPLES)
        for samples in _FEWER_SAMPLES if self.shape.layers > 1 else ():
            changes = ((summary(samples) - expected) / expected[1]).abs().mean(1).amax(1)
            if samples >= 2 * self.shape.width and (changes <= torch.tensor(_MAX_CHANGES)).all():
                return
        self.samples = SAMPLES

    def _joint_rows(self, x: Any) -> Tensor:
        rows = self.x_units(torch.from_numpy(self._rows(x)))
        require_range("the number of rows in a joint draw", len(rows), 1, MAX_JOINT_ROWS)
        return rows

    @torch.no_grad()
    def covariance(self, x: Any, samples: int | None = None) -> Tensor:
        """Estimate the (N, N, targets) covariance between rows. Its diagonal is as in `predict`."""
        variance = self.predict(x, samples).variance.T
        # These are other draws, and not stratified, so it takes many.
        joint = self.model.covariance(self._joint_rows(x), samples or SAMPLES).cpu()
        scale = (variance / joint.diagonal(dim1=1, dim2=2)).sqrt()
        return (scale[:, :, None] * scale[:, None] * joint).movedim(0, -1)

    @torch.no_grad()
    def sample(self, x: Any, count: int = 1, seed: int = 0) -> Tensor:
        """Sample y jointly over all rows of x, so many times, as (count, N, targets)."""
        rows = self._joint_rows(x)
        require_range("the number of draws", count, 1)
        draws = self.model.sample(rows, count, torch.Generator().manual_seed(seed))
        return (self.y_units.mean + self.y_units.std * draws).cpu()

    def test_part(self, source: str | Path) -> Table:
        """Read a table to score the model on."""
        return Table.read(source, self.main_targets, inputs=self.inputs)

    def scores(
        self,
        data: Table,
        samples: int | None = None,
        *,
        ood: Any = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """Give the `rmse`, which is a list for several targets, and a row's mean `log_density`."""
        if ood is not None:
            raise InputError("--ood is for models of images, and this one is of a table")
        x, y = data.columns("x", self.inputs), data.columns("y", self.main_targets)
        self.seen.warn_of(row_hashes(x, y))
        means = self.outcomes(x, y, SAMPLES if samples is None else samples, progress).mean(0)
        return {"rmse": means[1:].sqrt().squeeze().tolist(), "log_density": float(means[0])}

    def tabulate(
        self,
        sources: Sequence[str],
        samples: int | None = None,
        progress: Progress | None = None,
        novelty: bool = True,
    ) -> Columns:
        """Predict the rows of these files, as the columns that `dcgp predict` writes.

        A model of a table has no novelty score, so `novelty` changes nothing.
        """
        headers = (csv_file.Header.find(Path(path), self.inputs) for path in sources)
        x = np.concatenate([header.read(self.inputs) for header in headers])
        (mean, variance), (low, high) = self.predict_with_quantiles(
            x, (0.025, 0.975), samples, progress
        )
        columns = interval_columns(self.targets, mean, variance.sqrt(), low, high)
        return [("index", range(len(x))), *columns]
