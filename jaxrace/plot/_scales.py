"""Axes for scores, which may be zero, negative or infinite, and for swept arguments."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.scale import scale_factory
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, NullFormatter, NullLocator

from jaxrace._result.ranking import quantile
from jaxrace._values import cell
from jaxrace.plot._style import varies
from jaxrace.plot._words import AS_WRITTEN, Words

Band = tuple[float, float] | None

# Below this share of the top of the axis, differences are rounding error and are drawn as zero.
_SMALLEST_SHARE = 1e-12
# On a linear axis, the room above the start as a multiple of the range below it.
_LINEAR_HEADROOM = 2.0

_ROW, _ALL_ROWS = 0.032, 0.3  # of the picture's height

_MOST_OWN_TICKS = 8
_CHARACTERS_ACROSS = 36

_DENSE, _MOST_DOTS = 2000, 50_000
_POINTS_A_BIN = 10


class Axis(NamedTuple):
    """An axis of a picture of scores."""

    scale: str
    options: dict[str, float]
    bottom: float
    top: float
    sign: int = 1  # -1 if higher is better

    def apply(self, ax: Axes, which: Literal["x", "y"] = "y", room: float = 0.0) -> None:
        """Set one axis, with a further share of `room` at each end."""
        getattr(ax, f"set_{which}scale")(self.scale, **self.options)
        axis, ends = getattr(ax, f"{which}axis"), np.array([self.bottom, self.top])
        if room:
            even = axis.get_transform().transform(ends)
            ends = axis.get_transform().inverted().transform(even + room * (even - even[::-1]))
        getattr(ax, f"set_{which}lim")(*ends)
        if self.scale == "log":
            mark_log_axis(axis, self.bottom, self.top)
        elif self.scale == "linear":
            ax.ticklabel_format(axis=which, useOffset=False)
        light_frame(ax)

    def drawable(self, values: np.ndarray) -> np.ndarray:
        """`values` with none so large as to overflow as a pixel.

        The worst infinity is a gap, and the best lies along the better edge.
        """
        reach = 1e6 * (self.top - self.bottom)
        near = np.clip(values.astype(np.float64), self.bottom - reach, self.top + reach)
        edge = self.bottom if self.sign > 0 else self.top
        return np.select([np.isfinite(values), self.is_sound(values)], [near, edge], np.nan)

    def is_sound(self, values: np.ndarray) -> np.ndarray:
        return self.sign * values < np.inf

    def shade(self, ax: Axes, x: np.ndarray, curves: np.ndarray, colour: str, among: int) -> None:
        """A band between the first and the last of three curves, where the middle is sound.

        The more bands it is `among`, the paler it is, or together they would bury the lines.
        """
        low, high = np.clip(curves[::2], self.bottom, self.top)
        where: Any = self.is_sound(curves[1])
        ax.fill_between(
            x, low, high, where=where, color=colour, alpha=min(0.18, 1.1 / among), linewidth=0
        )

    def failure_rows(self, ax: Axes, count: int) -> np.ndarray:
        """Move the worse edge out to hold rows of marks. Gives their shares of the height."""
        row, transform = min(_ROW, _ALL_ROWS / count), ax.yaxis.get_transform()
        better, worse = transform.transform(np.array(ax.get_ylim()))[:: self.sign]
        low, high = ax.get_ylim()
        # The rows are no part of the scale, so they get a tint and no ticks.
        for is_minor in (False, True):
            ticks = ax.get_yticks(minor=is_minor)
            ax.set_yticks(ticks[(ticks >= low) & (ticks <= high)], minor=is_minor)
        worse = better + (worse - better) / (1 - row * count)
        ax.set_ylim(*transform.inverted().transform(np.array([better, worse]))[:: self.sign])
        strip = (high, ax.get_ylim()[1]) if self.sign > 0 else (ax.get_ylim()[0], low)
        ax.axhspan(*strip, color="#808080", alpha=0.12, linewidth=0)
        return 0.5 + self.sign * (0.5 - row * (np.arange(count) + 0.6))


def light_frame(ax: Axes) -> None:
    ax.grid(True, alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)


def spread(values: np.ndarray, band: Band, sign: int, axis: int) -> np.ndarray:
    """As costs, along a new first axis: the band's better edge, the median and its worse edge."""
    if band is not None and (np.shape(band) != (2,) or not 0 <= band[0] < band[1] <= 1):
        raise ValueError(f"`band` must be None or two quantiles such as (0.1, 0.9), not {band!r}.")
    low, high = band or (0.5, 0.5)
    if sign > 0:
        return quantile(values, [low, 0.5, high], axis=axis)
    # Quantiles of the cost, so that a seed that diverged pulls towards the worse side.
    return quantile(-values, [1 - high, 0.5, 1 - low], axis=axis)


def shading(data: xr.Dataset, band: Band) -> str:
    """The end of a title that explains the band, or "" if there is none to draw."""
    if band is None or not varies(data):
        return ""
    return f", {100 * band[0]:g}-{100 * band[1]:g}% shaded"


def ceiling(start: float, best: float, sign: int, headroom: float) -> float:
    """The highest cost that may stretch an axis. `headroom` is a factor, for positive losses."""
    if sign > 0 and best >= 0 and start > 0:
        return start * headroom
    return start + _LINEAR_HEADROOM * (start - best or abs(start) or 1)


def fit(costs: np.ndarray, worst: float, sign: int) -> Axis:
    """An axis from the least of some finite costs up to `worst`."""
    best, least_positive = float(costs.min()), float(costs[costs > 0].min(initial=np.inf))
    if sign > 0 and best >= 0 and worst > 10 * least_positive:
        floor = worst * _SMALLEST_SHARE
        if best > floor:
            margin = (worst / best) ** 0.05
            return Axis("log", {}, best / margin, worst * margin)
        threshold = 10 ** np.floor(np.log10(max(floor, least_positive)))
        margin = max((worst / threshold) ** 0.05, 1.1)
        return Axis("symlog", {"linthresh": threshold}, -0.4 * threshold, worst * margin)
    margin = 0.05 * (max(worst - best, 1e-6 * abs(best)) or 1)
    bottom, top = sorted([sign * (best - margin), sign * (worst + margin)])
    return Axis("linear", {}, bottom, top, sign)


def mark_log_axis(axis: Any, low: float, high: float) -> None:
    if high > 1e4 * low:  # Minor ticks would be a smear, and take most of the time to draw.
        axis.set_minor_locator(NullLocator())
    elif high < 300 * low:  # Powers of ten alone would leave it almost bare.
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())


class Ruler:
    """Places values on the scale that spaces them most evenly.

    Attributes:
        at: Where each value lies on the axis: at itself, or if it is no number at 0, 1, ...
        distinct: The distinct places, in order.
    """

    def __init__(
        self, values: np.ndarray, words: Words = AS_WRITTEN, *, is_linear: bool = False
    ) -> None:
        self._words = words
        self._labels: list[str] | None = None
        if values.dtype == object or not np.isfinite(values).all():
            texts = [cell(value, 6) for value in values.tolist()]
            places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
            self._labels, values = list(places), np.array([places[t] for t in texts], float)
        self.at, self.distinct = values, np.unique(values)
        # An argument with no negative value may have no meaning there, unlike a place in the plane.
        is_amount = self._labels is None and not is_linear and self.distinct[0] >= 0
        self._floor = 0 if is_amount else -np.inf
        scales = [("linear", {})] if is_linear else self._candidates()
        self._scale, self._options = min(scales, key=self._unevenness)
        self._transform = _transform(self._scale, self._options)

    def even(self, places: np.ndarray) -> np.ndarray:
        """Places as they are spaced on the page."""
        return self._transform.transform(places)

    def edges(self, most: int | None = None) -> np.ndarray:
        """The edges of a cell round each distinct value, or of `most` equal cells."""
        centres = self.even(self.distinct)
        if most is not None and len(centres) > most:
            edges = np.linspace(centres[0], centres[-1], most + 1)
        elif len(centres) == 1:
            edges = centres + np.array([-0.5, 0.5])
        else:
            padded = np.r_[2 * centres[0] - centres[1], centres, 2 * centres[-1] - centres[-2]]
            edges = (padded[:-1] + padded[1:]) / 2
        return self._transform.inverted().transform(edges)

    def limits(self, edges: np.ndarray) -> np.ndarray:
        """The ends of the axis that shows those cells."""
        return np.maximum(edges[[0, -1]], self._floor)

    def cells(self, edges: np.ndarray) -> np.ndarray:
        """The cell in which each value lies."""
        return np.searchsorted(edges[1:-1], self.at, side="right")

    def apply(self, ax: Axes, which: str) -> None:
        getattr(ax, f"set_{which}scale")(self._scale, **self._options)
        axis = getattr(ax, f"{which}axis")
        if self._labels is not None:
            axis.set_ticks(self.distinct, list(map(self._words, self._labels)), **self._words.style)
        elif ticks := self._own_ticks(which):
            axis.set_ticks(self.distinct, ticks)
            axis.set_minor_locator(NullLocator())
        elif self._scale == "log":
            mark_log_axis(axis, self.distinct[0], self.distinct[-1])
        elif self._scale == "logit":
            tails = 0.1 ** np.arange(1, 8)
            axis.set_major_locator(FixedLocator([*tails, 0.3, 0.5, 0.7, *(1 - tails)]))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.8g}"))
            axis.set_minor_locator(NullLocator())

    def _own_ticks(self, which: str) -> list[str]:
        """The values themselves, if there is room to write them all."""
        if len(self.distinct) > _MOST_OWN_TICKS or self._unevenness() > 0.3:
            return []
        ticks = [_tick(value) for value in self.distinct]
        is_crowded = which == "x" and len(ticks) * max(map(len, ticks)) > _CHARACTERS_ACROSS
        return [] if is_crowded or len(set(ticks)) < len(ticks) else ticks

    def _candidates(self) -> list[tuple[str, dict[str, float]]]:
        low, high = self.distinct[0], self.distinct[-1]
        scales: list[tuple[str, dict[str, float]]] = [("linear", {})]
        if self._labels is not None:
            return scales
        if low > 0 and high >= 3 * low:
            scales.insert(0, ("log", {}))
        if low > 0 and 0.9 <= high < 1:  # Decay rates, such as 0.9, 0.99 and 0.999.
            scales.append(("logit", {}))
        if low == 0 and len(self.distinct) > 2:
            scales.append(("symlog", {"linthresh": self.distinct[1]}))
        return scales

    def _unevenness(self, scale: tuple[str, dict[str, float]] | None = None) -> float:
        """How far the values lie from equal spacing, with a handicap for the unusual scales."""
        name, options = scale or (self._scale, self._options)
        places = _transform(name, options).transform(self.distinct)
        shares = (places - places[0]) / (places[-1] - places[0] or 1)
        handicap = 0.0 if name in ("linear", "log") else 0.1
        return float(np.abs(shares - np.linspace(0, 1, len(shares))).max()) + handicap


def _transform(scale: str, options: dict[str, float]) -> Any:
    no_axis: Any = None
    return scale_factory(scale, no_axis, **options).get_transform()


def _tick(value: float) -> str:
    # Three digits would make 0.9995 and 0.9999 look alike.
    return f"{value:.8g}" if 0.99 < value < 1 else cell(float(value), 3)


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
