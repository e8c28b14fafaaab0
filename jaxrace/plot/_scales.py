"""An axis for scores, which may be zero, negative or infinite, and the band round them."""

from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from jaxrace.plot._style import varies
from jaxrace.stats._robust import quantile

Band = tuple[float, float] | None

# Below this share of the top of the axis, differences are rounding error and are drawn as zero.
_SMALLEST_SHARE = 1e-12
# On a linear axis, the room above the start as a multiple of the range below it.
_LINEAR_HEADROOM = 2.0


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
            label_short_log_axis(axis, self.bottom, self.top)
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

    def shade(self, ax: Axes, x: np.ndarray, curves: np.ndarray, colour: str) -> None:
        """A band between the first and the last of three curves, where the middle is sound."""
        low, high = np.clip(curves[::2], self.bottom, self.top)
        where: Any = self.is_sound(curves[1])
        ax.fill_between(x, low, high, where=where, color=colour, alpha=0.18, linewidth=0)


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


def label_short_log_axis(axis: Any, low: float, high: float) -> None:
    """Powers of ten alone would leave an axis of a decade or two almost bare."""
    if high < 300 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
