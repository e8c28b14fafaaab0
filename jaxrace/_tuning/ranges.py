"""The range of a numeric argument, which values are legal beyond it, and how it widens."""

import functools
import math
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxrace._sweep import Distribution, Piecewise

LOW, HIGH = 0, -1  # the two ends of a range, as indices

# A widening takes this much room beside the given range's 1, and gets that share of its trials.
WIDENING = 0.5
_KNOTS_PER_WIDENING = 8
# A short grid of an unknown argument may be a list of the only values that the factory takes.
_MOST_OPTIONS = 7
_RATE = re.compile(r"(\w+_)?(learning_rate|lr|step_?size)|rate|eta|peak(_value)?")


class Legal(NamedTuple):
    """The values that an argument may take, ends included, and the scale on which it acts."""

    low: float
    high: float
    scale: str  # "linear", "log", or "decay" for the logarithm of 1 - x


_POSITIVE, _DECAY = Legal(0.0, math.inf, "log"), Legal(0.0, 0.99999, "decay")
_OF_KNOWN_OPTIMIZERS = {
    **dict.fromkeys(["momentum", "decay", "b1", "b2"], _DECAY),
    **dict.fromkeys(["eps", "initial_accumulator_value"], _POSITIVE),
}


@dataclass(frozen=True, eq=False)
class Range:
    """Values by place: the range as given runs from place 0 to 1, and widenings lie beyond.

    Attributes:
        knots: Ascending values, between which the others are interpolated.
        places: The place of each knot.
        log: Whether interpolation is geometric.
        whole: Whether the values are ints.
        only_knots: Whether the values between the knots are out of bounds.
    """

    knots: np.ndarray
    places: np.ndarray
    log: bool
    whole: bool
    only_knots: bool
    legal: Legal | None

    def place(self, value: float) -> float:
        return float(np.interp(self._scaled(value), self._scaled(self.knots), self.places))

    def value(self, place: float) -> float:
        scaled = np.interp(place, self.places, self._scaled(self.knots))
        return self.nearest(math.exp(scaled) if self.log else scaled)

    def nearest(self, value: float) -> float:
        """The value in the range, and of the argument's type, that stands for `value`."""
        if self.only_knots:
            value = float(self.knots[np.abs(self.places - self.place(value)).argmin()])
        elif not self.whole:
            value = float(np.clip(float(f"{value:.6g}"), self.knots[LOW], self.knots[HIGH]))
        return round(value) if self.whole else value

    def inward(self, side: int, place: float) -> float:
        """The value at `place`, or if that is the end on this side, the next one in."""
        value, step = self.value(place), 1 if side == LOW else -1
        if value != self.end(side):
            return value
        return (
            value + step
            if self.whole and not self.only_knots
            else self.nearest(self.knots[side + step])
        )

    def end(self, side: int) -> float:
        return int(self.knots[side]) if self.whole else float(self.knots[side])

    def is_at_limit(self, side: int) -> bool:
        if self.legal is None:
            return False
        return self.end(LOW) <= self.legal.low if side == LOW else self.end(HIGH) >= self.legal.high

    def is_widened(self, side: int) -> bool:
        return not 0 <= self.places[side] <= 1

    def can_widen(self, side: int) -> bool:
        return self.legal is not None and not self.is_at_limit(side)

    def widened(self, side: int) -> "Range":
        assert self.legal is not None
        outward = -1 if side == LOW else 1
        given, end = self.knots[(self.places >= 0) & (self.places <= 1)], self.knots[side]
        shares = np.linspace(0, 1, _KNOTS_PER_WIDENING + 1)[1:]
        if self.legal.scale == "log" and end > 0:
            factor = np.clip(given[-1] / given[given > 0][0], 10, 100)
            beyond = end * factor ** (outward * shares)
        elif self.legal.scale == "decay":
            beyond = 1 - (1 - end) * 10 ** (-outward * shares)
        else:
            beyond = end + outward * np.ptp(self.knots) * shares
        beyond = np.round(beyond) if self.whole else np.array([float(f"{x:.6g}") for x in beyond])
        beyond = np.setdiff1d(np.clip(beyond, self.legal.low, self.legal.high), [end])
        steps = WIDENING * np.arange(1, len(beyond) + 1) / max(len(beyond), 1)
        knots = np.sort(np.concatenate([self.knots, beyond]))
        places = np.sort(np.concatenate([self.places, self.places[side] + outward * steps]))
        return replace(self, knots=knots, places=places, log=self.log and knots[LOW] > 0)

    def _scaled(self, values: Any) -> Any:
        return np.log(values) if self.log else values


def range_of(
    factory: Any, name: str, values: Any, limits: tuple[float, float] | None
) -> Range | None:
    """The range of a distribution or a grid of numbers; None for any other axis."""
    if isinstance(values, tuple):
        values = np.array([value for value in values if math.isfinite(value)])
    if isinstance(values, Distribution):
        knots, log, is_geometric = np.array(values.knots), values.log, values.log
    else:
        knots = np.unique(values[np.isfinite(values)]).astype(np.float64)
        if len(knots) < 2:
            return None
        log = bool(knots[0] > 0)
        is_geometric = log and bool(np.median(knots) < 0.9 * knots.mean())
    legal = _known(factory, name, values) if knots[0] >= 0 else None
    whole = legal is None and isinstance(values, np.ndarray) and values.dtype.kind == "i"
    if limits is not None:
        if knots[0] < limits[0] or knots[-1] > limits[1]:
            raise ValueError(
                f"{name} runs from {knots[0]:g} to {knots[-1]:g}, outside its limits {limits}."
            )
        keeps_scale = legal is not None and (legal is _POSITIVE or limits[1] < 1)
        scale = legal.scale if legal and keeps_scale else "log" if is_geometric else "linear"
        legal = Legal(*limits, scale)
    is_grid = not isinstance(values, Distribution)
    only_knots = is_grid and legal is None and (whole or len(knots) <= _MOST_OPTIONS)
    return Range(knots, np.linspace(0, 1, len(knots)), log, whole, only_knots, legal)


def is_rate(name: str) -> bool:
    return _RATE.fullmatch(name) is not None


def _known(factory: Any, name: str, values: Any) -> Legal | None:
    if is_rate(name) or name == "weight_decay":
        return _POSITIVE
    while isinstance(factory, functools.partial):
        factory = factory.func
    package = (getattr(factory, "__module__", None) or "").partition(".")[0]
    # A range that is borrowed from a rival means what it does there.
    is_known = package in ("jaxrace", "optax") or isinstance(values, Piecewise)
    return _OF_KNOWN_OPTIMIZERS.get(name) if is_known else None
