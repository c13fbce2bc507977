"""What stacking does to a square, before any data."""

import torch
from matplotlib.figure import Figure

from ..models import priors
from .canvas import panels

_SIDE = 25
_SEED = 2  # under most, the linear maps soon flatten the square to a line


def folding(layers: int = 4, seed: int = _SEED) -> Figure:
    """Linear maps keep a grid a grid. GPs fold it, and no later layer can unfold it."""
    line = torch.linspace(-1, 1, _SIDE)
    square = torch.cartesian_prod(line, line)
    colours = torch.cat([(square + 1) / 2, torch.full((len(square), 1), 0.55)], 1).numpy()
    stacks = {
        "Linear maps": priors.stacked_linear_maps(square, layers, seed),
        "GPs": priors.stacked_gps(square, layers, 1.0, seed),
    }
    figure, grid = panels(2, layers + 1, 1.9, 1.9)
    for row, (title, stack) in zip(grid, stacks.items(), strict=True):
        for axes, points in zip(row, stack, strict=True):
            x, y = points.T.reshape(2, _SIDE, _SIDE)
            axes.plot(x, y, x.T, y.T, color="0.6", linewidth=0.3, zorder=0)
            axes.scatter(x, y, 5, colours, linewidths=0)
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(title)
    for depth, axes in enumerate(grid[0]):
        axes.set_title(f"Layer {depth}" if depth else "A square")
    return figure
