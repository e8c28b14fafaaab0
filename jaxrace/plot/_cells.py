"""Colouring the plane at given points: cell by cell on a grid, and dot by dot off one."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes

from jaxrace.plot._ruler import Ruler

_DENSE, _MOST_DOTS = 2000, 50_000
_POINTS_A_BIN = 10


def paint(
    ax: Axes,
    across: Ruler,
    up: Ruler,
    choose: Callable[[np.ndarray], np.ndarray],
    colours: Callable[[np.ndarray], np.ndarray],
) -> None:
    """Show one point in each cell, and leave the cells that hold none blank.

    Args:
        choose: From every point's cell to the points that are shown, one for each cell.
        colours: From those points to their RGBA colours.
    """
    across.apply(ax, "x")
    up.apply(ax, "y")
    count, shape = len(across.at), (len(across.distinct), len(up.distinct))
    is_grid = shape[0] * shape[1] <= 4 * count
    if not is_grid and count <= _MOST_DOTS:
        points = choose(np.unique(across.at + 1j * up.at, return_inverse=True)[1])
        x, y, is_dense = across.at[points], up.at[points], len(points) >= _DENSE
        # Dense dots grow together into areas, with larger ones behind to close the chinks.
        share = ax.bbox.width * ax.bbox.height * (72 / ax.figure.dpi) ** 2 / len(points)
        for size in [16 * share, 3 * share] if is_dense else [min(60, share)]:
            ax.scatter(x, y, s=size, c=colours(points), linewidths=0, rasterized=is_dense)
        ax.margins(0 if is_dense else 0.03)
        ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
        return
    most = None if is_grid else round(np.sqrt(count / _POINTS_A_BIN))
    x, y = across.edges(most), up.edges(most)
    cells = up.cells(y) * (len(x) - 1) + across.cells(x)
    points = choose(cells)
    image = np.zeros((len(y) - 1, len(x) - 1, 4))
    image.reshape(-1, 4)[cells[points]] = colours(points)
    ax.pcolormesh(x, y, image, rasterized=True)
    ax.set(xlim=across.limits(x), ylim=up.limits(y))
