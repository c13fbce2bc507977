"""A regression model along one input at a time, with the others at their medians."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from ..data import Table
from ..models.dense import DeepGP
from ..models.dense_layers import DenseLayer
from ..tables.regressor import Regressor
from . import results
from .canvas import panels

_POINTS, _BALLS, _DRAWS = 200, 50, 10
_MAX_PANELS, _MAX_DOTS = 4, 2000  # across a picture, and in a panel


def _sweep(regressor: Regressor, column: int, points: int = _POINTS, margin: float = 0.1) -> Tensor:
    low, median, high = regressor.x_units.span.cpu()
    x = median.repeat(points, 1)
    width = float(high[column] - low[column]) or 1.0
    x[:, column] = low[column] + width * torch.linspace(-margin, 1 + margin, points)
    return x


def _leading_inputs(regressor: Regressor) -> list[int]:
    """Those that move the first target most."""
    moves = [
        float(regressor.predict(_sweep(regressor, column, 9, 0), 16).mean[:, 0].std())
        for column in range(len(regressor.inputs))
    ]
    return np.argsort(moves)[::-1][:_MAX_PANELS].tolist()


def _frame(axes: Axes, regressor: Regressor, table: Table | None, column: int, target: int) -> None:
    if table is not None and target < table.y.shape[1]:
        table = table.sample(_MAX_DOTS, 0)
        colour = "k" if len(regressor.inputs) == 1 else "0.75"  # then they lie off this slice
        axes.scatter(table.x[:, column], table.y[:, target], 7, colour, linewidths=0, zorder=1.5)
    axes.set(xlabel=regressor.inputs[column], ylabel=regressor.targets[target])


def draw_fit(
    axes: Axes, regressor: Regressor, table: Table | None, column: int = 0, target: int = 0
) -> None:
    """Draw one target's mean and 95% interval along one input, over the table's rows."""
    x = _sweep(regressor, column)
    forecast, interval = regressor.predict_with_quantiles(x, (0.025, 0.975))
    low, high = interval[..., target]
    axes.fill_between(x[:, column], low, high, alpha=0.25, linewidth=0, label="95%")
    axes.plot(x[:, column], forecast.mean[:, target], label="mean")
    _frame(axes, regressor, table, column, target)


def draw_samples(
    axes: Axes, regressor: Regressor, table: Table | None, column: int = 0, target: int = 0
) -> None:
    """Draw joint samples of one target along one input, over the table's rows."""
    x = _sweep(regressor, column)
    draws = regressor.sample(x, _DRAWS)[..., target].T
    axes.plot(x[:, column], draws, ".", color="C0", markersize=2.5, alpha=0.4, zorder=1)
    _frame(axes, regressor, table, column, target)


def _slices(regressor: Regressor, title: str) -> tuple[Figure, list[tuple[Axes, int, int]]]:
    columns, targets = _leading_inputs(regressor), min(len(regressor.targets), _MAX_PANELS)
    figure, grid = panels(targets, len(columns), 5 if len(columns) == 1 else 3, 3)
    figure.suptitle(title + ", with the other inputs at their medians" * (len(columns) > 1))
    return figure, [(axes, columns[j], i) for (i, j), axes in np.ndenumerate(grid)]


def fit(regressor: Regressor, table: Table | None = None) -> Figure:
    """Plot the mean and the 95% interval along each of the inputs that matter most."""
    figure, slices = _slices(regressor, "The predictive mean and 95% interval")
    for axes, column, target in slices:
        draw_fit(axes, regressor, table, column, target)
    return figure


def samples(regressor: Regressor, table: Table | None = None) -> Figure:
    """Plot joint samples along each of the inputs that matter most."""
    figure, slices = _slices(regressor, f"{_DRAWS} samples, noise included")
    for axes, column, target in slices:
        draw_samples(axes, regressor, table, column, target)
    return figure


def against_observed(regressor: Regressor, table: Table) -> Figure:
    """Plot the predictions and their intervals against a table's targets."""
    table = table.sample(_MAX_DOTS // 4, 0)
    low, median, high = regressor.quantiles(table.x, (0.025, 0.5, 0.975)).numpy()
    return results.against_observed(regressor.targets, table.y, median, low, high)


@torch.no_grad()
def _path(regressor: Regressor, points: int) -> list[tuple[Tensor, Tensor, str]]:
    """The leading input, then each layer's mean and deviation at the mean of the one before.

    Of a hidden layer, it takes the unit that moves most, in the next layer's lengthscales.
    """
    assert isinstance(regressor.model, DeepGP)
    column, chain = _leading_inputs(regressor)[0], regressor.model.layers
    x = _sweep(regressor, column, points, 0)
    h, path = regressor.x_units(x), [(x[:, column], torch.zeros(points), regressor.inputs[column])]

    def moments(layer: DenseLayer, h: Tensor) -> tuple[Tensor, Tensor]:
        mean, var = layer(h)
        return mean.cpu(), (var + layer.noise).sqrt().cpu()

    for depth, layer in enumerate(chain[:-1], 1):
        (mean, sd), h = moments(layer, h), layer(h)[0]
        unit = int((h.std(0) / chain[depth].lengthscale).argmax())
        path.append((mean[:, unit], sd[:, unit], f"layer {depth}, unit {unit + 1}"))
    (mean, sd), units = moments(chain[-1], h), regressor.y_units
    centre, scale = float(units.mean[0]), float(units.std[0])
    return [*path, (centre + scale * mean[:, 0], scale * sd[:, 0], regressor.targets[0])]


def mappings(regressor: Regressor) -> Figure:
    """Plot each layer's function, along the path of the leading input."""
    path = _path(regressor, _POINTS)
    figure, (row,) = panels(1, len(path) - 1, 3, 2.8)
    for axes, (x, _, source), (mean, sd, name) in zip(row, path, path[1:], strict=False):
        axes.fill_between(x, mean - 2 * sd, mean + 2 * sd, alpha=0.25, linewidth=0)
        axes.plot(x, mean)
        axes.set(xlabel=source, ylabel=name)
    figure.suptitle("Each layer's mapping, with two standard deviations of its own")
    return figure


def draw_pinball(axes: Axes, regressor: Regressor) -> None:
    """Draw fifty values of the leading input as they fall through the layers."""
    path, above = _path(regressor, _BALLS), None
    for depth, (mean, sd, _) in enumerate(path):
        low, width = (mean - sd).min(), float((mean + sd).max() - (mean - sd).min()) or 1.0
        place, spread = ((mean - low) / width).numpy(), (sd / width).numpy()
        if above is not None:
            for start, end, half in zip(above, place, spread, strict=True):
                corners = [start, end - half, end + half], [depth - 1, depth, depth]
                axes.fill(*corners, color="C0", alpha=0.06, linewidth=0)
            axes.plot([above, place], [depth - 1, depth], color="k", linewidth=0.5)
        above = place
    axes.set(xticks=[], ylim=(len(path) - 1, 0))
    axes.set_yticks(range(len(path)), [name for _, _, name in path])


def pinball(regressor: Regressor) -> Figure:
    """Make a figure of what `draw_pinball` draws."""
    figure, ((axes,),) = panels(1, 1, 5, 3.6)
    draw_pinball(axes, regressor)
    axes.set_title("Mean paths, and each layer's own deviation")
    return figure


def comparison(exact: Regressor, deep: Regressor, table: Table) -> Figure:
    """Plot the exact GP beside the deep one, along the first input."""
    figure, ((first, second), (third, fourth)) = panels(2, 2, 4.2, 2.7)
    draw_fit(first, exact, table)
    draw_fit(second, deep, table)
    draw_samples(third, deep, table)
    draw_pinball(fourth, deep)
    second.sharey(first)
    first.autoscale()
    titles = "Exact GP: mean and 95%", "Deep GP: mean and 95%", "Deep GP: samples", "Its pinball"
    for axes, title in zip(figure.axes, titles, strict=True):
        axes.set_title(title)
    return figure
