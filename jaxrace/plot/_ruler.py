"""An axis for the values of a swept argument."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.scale import scale_factory
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from jaxrace._values import cell
from jaxrace.plot._scales import label_short_log_axis

_MOST_OWN_TICKS = 8
_CHARACTERS_ACROSS = 36


class Ruler:
    """Places values on the scale that spaces them most evenly.

    Attributes:
        at: Where each value lies on the axis: at itself, or if it is no number at 0, 1, ...
        distinct: The distinct places, in order.
    """

    def __init__(self, values: np.ndarray, *, is_linear: bool = False) -> None:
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
            axis.set_ticks(self.distinct, self._labels, parse_math=False)
        elif ticks := self._own_ticks(which):
            axis.set_ticks(self.distinct, ticks)
            axis.set_minor_locator(NullLocator())
        elif self._scale == "log":
            label_short_log_axis(axis, self.distinct[0], self.distinct[-1])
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
