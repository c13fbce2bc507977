"""What the pictures share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from numpy.typing import ArrayLike


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, np.ndarray]:
    """A grid of axes, each of that size in inches."""
    figure = Figure((columns * width + 0.6, rows * height + 0.4), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def stretched(image: ArrayLike) -> np.ndarray:
    """(C, H, W) to (H, W, 3) from 0 to 1. It shows three channels as colours, or one as grey."""
    planes = np.asarray(image, float)
    planes = planes[:3] if len(planes) >= 3 else planes[[0, 0, 0]]
    return ((planes - planes.min()) / (np.ptp(planes) or 1)).transpose(1, 2, 0)


def _is_signal(planes: np.ndarray) -> bool:
    return planes.shape[1] == 1 and planes.shape[2] > 1


def depict_in_cell(axes: Axes, image: ArrayLike, row: int, column: int) -> None:
    """As `depict`, within the unit square around (column, row) of axes whose y points down."""
    planes, reach = np.asarray(image, float), 0.45
    if _is_signal(planes):
        curves = planes[:3, 0]
        heights = row + reach * (1 - 2 * (curves - curves.min()) / (np.ptp(curves) or 1))
        for index, curve in enumerate(heights):
            axes.plot(column + np.linspace(-reach, reach, len(curve)), curve, f"C{index}", lw=0.7)
        return
    down, across = (reach * max(side / max(planes.shape[1:]), 0.25) for side in planes.shape[1:])
    extent = column - across, column + across, row + down, row - down
    axes.imshow(stretched(planes), interpolation="nearest", extent=extent)


def depict(axes: Axes, image: ArrayLike) -> None:
    """(C, H, W) as a picture or, if it is a signal, its first channels as curves."""
    planes = np.asarray(image, float)
    if not _is_signal(planes):
        show(axes, stretched(planes))
        return
    axes.plot(planes[:3, 0].T, linewidth=0.7)
    axes.set(xticks=[], yticks=[], frame_on=False, xmargin=0)


def show(axes: Axes, picture: np.ndarray, **colours: Any) -> AxesImage:
    """A single row is drawn tall enough to be seen."""
    axes.set(xticks=[], yticks=[], frame_on=False)
    aspect = max(1, picture.shape[1] / picture.shape[0] / 4)
    return axes.imshow(picture, interpolation="nearest", aspect=aspect, **colours)
