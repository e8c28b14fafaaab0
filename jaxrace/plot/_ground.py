"""The loss under the paths: labelled contours, or the graph of a function of one coordinate."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, LinearSegmentedColormap
from matplotlib.contour import ContourSet
from matplotlib.transforms import Affine2D
from scipy.spatial import KDTree

from jaxrace._result.landscape import Landscape

_LEVELS = 13
# Pale and grey, so that every entry's colour stands out against it.
_SHADES = LinearSegmentedColormap.from_list("landscape", ["#ffffff", "#c3cad3"])
_LINE, _LABEL = "#8b95a1", "#4a525c"
# In points: half the width of a label's character, and the room beyond the label's ends.
_HALF_CHARACTER, _CLEARANCE = 2.2, 7


class Relief(NamedTuple):
    """Heights as log(loss - floor), which suits any sign and any range of the loss."""

    least: float
    most: float
    # Keeps levels from crowding round the one grid point that happens to lie nearest a minimum.
    offset: float

    @classmethod
    def of(cls, landscape: Landscape, floor: float = 0.02) -> "Relief | None":
        """None if it is flat or nowhere finite. `floor` is the share that is kept near level."""
        loss = landscape.loss[np.isfinite(landscape.loss)].astype(np.float64)
        gaps = loss - loss.min(initial=np.inf)
        if not gaps.any():
            return None
        return cls(float(loss.min()), float(loss.max()), float(np.quantile(gaps[gaps > 0], floor)))

    def height(self, loss: Any) -> np.ma.MaskedArray:
        gap = np.ma.masked_invalid(np.asarray(loss, np.float64)) - self.least
        return np.ma.log(np.ma.maximum(gap, 0) + self.offset)

    def levels(self, count: int) -> np.ndarray:
        """Round values of the loss whose heights lie about evenly between the least and most."""
        even = np.geomspace(self.offset, self.most - self.least + self.offset, 4 * count + 5)
        losses = self.least + (even - self.offset)
        # Each may move a quarter of the way to its neighbour.
        ranges = zip(losses[3:-2:4], losses[5::4], strict=True)
        return np.unique([_roundest(low, high) for low, high in ranges if low < high])


def _roundest(low: float, high: float) -> float:
    """The number from `low` to `high` that takes the fewest digits."""
    powers = itertools.count(math.ceil(math.log10(max(abs(low), abs(high)))), -1)
    firsts = (
        float(f"{digit * math.ceil(low / (digit * 10.0**power))}e{power}")
        for power in powers
        for digit in (10, 5, 2)
    )
    return next(number for number in firsts if number <= high)


def level_text(level: float) -> str:
    """All the digits of a round number, and no more."""
    plain = np.format_float_positional(level, trim="-")
    short = np.format_float_scientific(level, trim="-", exp_digits=1).replace("+", "")
    return (plain if len(plain) <= max(len(short), 6) else short).replace("-", "−")


def contours(ax: Axes, landscape: Landscape, taken: np.ndarray) -> None:
    """Every second contour is labelled with its loss, clear of the points that are `taken`."""
    if (relief := Relief.of(landscape)) is None or not len(levels := relief.levels(_LEVELS)):
        return
    grid, heights = (landscape.x, landscape.y, relief.height(landscape.loss)), relief.height(levels)
    edges = np.unique(relief.height([relief.least, *levels, relief.most]))
    ax.contourf(*grid, edges, cmap=_SHADES, norm=BoundaryNorm(edges, _SHADES.N), zorder=0)
    lines = ax.contour(*grid, heights, colors=_LINE, linewidths=0.4, linestyles="solid", zorder=1)
    texts = dict(zip(heights, map(level_text, levels), strict=True))
    ax.apply_aspect()
    needs = [_HALF_CHARACTER * len(text) + _CLEARANCE for text in texts.values()]
    if places := _clear_places(ax, lines, needs, taken):
        style: Any = {"fontsize": "x-small", "colors": _LABEL, "inline_spacing": 2, "zorder": 1.5}
        ax.clabel(lines, fmt=texts, manual=places, use_clabeltext=True, **style)


def _clear_places(ax: Axes, lines: ContourSet, needs: list[float], taken: np.ndarray) -> list[Any]:
    """One place on every second contour, if it has one with the room that it `needs`.

    matplotlib would label each of a rugged function's hundreds of loops, and under the paths too.
    """
    to_points = ax.transData + Affine2D().scale(72 / ax.figure.dpi)
    low, high = ax.bbox.get_points() * 72 / ax.figure.dpi
    taken, places = np.vstack([to_points.transform(taken), low]), []
    for path, need in zip(lines.get_paths()[::2], needs[::2], strict=True):
        loops = to_points.transform_path(path).to_polygons(closed_only=False)
        # A short loop would vanish under its label.
        if not (loops := [loop for loop in loops if np.ptp(loop, axis=0).max() > 2 * need]):
            continue
        points = np.vstack(loops)
        inset = np.minimum(points - low, high - points).min(axis=1)
        room = np.minimum(KDTree(taken).query(points)[0], inset)
        if room.max() >= need:
            best = points[room.argmax()]
            taken = np.vstack(
                [taken, best + need / 2 * np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])]
            )
            places.append(to_points.inverted().transform(best))
    return places


def graph(ax: Axes, landscape: Landscape) -> None:
    loss = np.ma.masked_invalid(landscape.loss[0])
    ax.plot(landscape.x, loss, color=_LINE, linewidth=3, alpha=0.7, zorder=1, label="_graph")


def samples(ax: Axes, points: np.ndarray) -> None:
    """In place of a graph, the (place, loss) points that runs met. No line guesses between them."""
    ax.plot(*points.T, ".", color=_LINE, markersize=3, zorder=1, label="_graph", rasterized=True)
