"""The configurations that are tried for one entry."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrace._compiler.selection import MAX_GROUPS
from jaxrace._sweep import Distribution, Sweep, draw
from jaxrace._tuning.ranges import HIGH, LOW, WIDENING, Range, range_of
from jaxrace._values import is_number, to_python

# An item for each swept argument: its number, or for any other axis a position on it.
Trial = tuple[Any, ...]

_UNIT = Distribution(0.0, 1.0, log=False)
_OVERLAP = 0.05  # of a widening's trials with the range that it extends
_MOST_DRAWS_PER_TRIAL = 64
_ADAPTIVE_FROM = 3  # distributions. A Sobol sample covers fewer well enough.


class Search:
    """One entry's trials, and the ranges from which they come.

    Attributes:
        names: The swept arguments, in the order of a trial's items.
        choices: The values of those that are not numbers.
        ranges: The ranges of those that are, as widened so far.
        grid_size: How many configurations the sweep has; None if it has a distribution.
        is_adaptive: Whether later trials are chosen by how earlier ones ended.
    """

    def __init__(
        self,
        sweep: Sweep,
        count: int,
        limits: Mapping[str, tuple[float, float]],
        seed: int,
        method: str | None,
    ) -> None:
        self.sweep, self.seed = sweep, seed
        self._values = {name: values for axis in sweep.axes for name, values in axis.items()}
        self.names = list(self._values)
        self.choices = {
            n: tuple(given) for n, given in self._values.items() if not _is_range(given)
        }
        # Ranges work in floats. These turn 1.0 back into the 1 of a list such as [0.1, 1].
        self._as_given = {
            name: {value: value for value in values}
            for name, values in self._values.items()
            if name not in self.choices and isinstance(values, tuple)
        }
        self.ranges: dict[str, Range] = {}
        for name, values in self._values.items():
            if name not in self.choices and (
                found := range_of(sweep.factory, name, values, limits.get(name))
            ):
                self.ranges[name] = found
        self.grid_size = None if sweep.distributions else sweep.size
        self.trials: list[Trial] = []
        self.first_count = len(self._begin(count))
        self.is_thinned = self.grid_size is not None and self.grid_size > count
        is_wanted = method == "adaptive" or (
            method is None and len(sweep.distributions) >= _ADAPTIVE_FROM
        )
        # A grid that fits is run whole, and values that were sampled together stay together.
        are_apart = all(
            len(axis) == 1 or axis.keys() == sweep.distributions.keys() for axis in sweep.axes
        )
        self.is_adaptive = is_wanted and are_apart and (self.grid_size is None or self.is_thinned)

    def listed(self, name: str) -> list[Any] | None:
        """The items that an argument's axis has, ascending; None for a distribution."""
        if isinstance(values := self._values[name], Distribution):
            return None
        return sorted({self._item(name, position) for position in range(len(values))})

    def number(self, trial: Trial, name: str) -> float:
        return trial[self.names.index(name)]

    def moved(self, trial: Trial, name: str, value: float) -> Trial:
        return tuple(
            value if n == name else item for n, item in zip(self.names, trial, strict=True)
        )

    def batches(self, trials: Sequence[Trial]) -> list[list[Trial]]:
        """One batch of trials, or one for each set of choices if a race might refuse so many."""
        names = self.choices if len(trials) > MAX_GROUPS else ()
        groups: dict[Trial, list[Trial]] = {}
        for trial in trials:
            groups.setdefault(tuple(self.number(trial, name) for name in names), []).append(trial)
        return list(groups.values())

    def sweep_of(self, trials: Sequence[Trial]) -> Sweep:
        """The trials along one axis."""
        axis = {}
        for name in self.names:
            column = tuple(self._argument(trial, name) for trial in trials)
            is_array = name not in self.choices and len(set(map(type, column))) == 1
            axis[name] = np.array(column) if is_array else column
        return replace(self.sweep, axes=(axis,) if axis else ())

    def extend(self, count: int, ends: Mapping[str, int]) -> list[Trial]:
        """Add up to `count` trials: beyond the given `ends`, or with none, among the others."""
        spans = {name: (span.places[LOW], span.places[HIGH]) for name, span in self.ranges.items()}
        for name, side in ends.items():
            self.ranges[name] = self.ranges[name].widened(side)
            end = self.ranges[name].places[side]
            spans[name] = (end, end + (WIDENING + _OVERLAP) * (1 if side == LOW else -1))

        def item(name: str, share: float) -> Any:
            if name in spans:
                return self.ranges[name].value(float(np.interp(share, (0, 1), spans[name])))
            return self._item(name, int(share * len(self._values[name])))

        def trial(shares: np.ndarray) -> Trial:
            return tuple(map(item, self.names, shares))

        return self._draw(count, len(self.names), trial, len(self.trials)) if self.names else []

    def _begin(self, count: int) -> list[Trial]:
        drawn = self.sweep.distributions
        grids = [axis for axis in self.sweep.axes if axis.keys() != drawn.keys()]
        lengths = [len(next(iter(axis.values()))) for axis in grids]

        def trial(positions: Sequence[int], shares: Any = ()) -> Trial:
            items = {n: float(drawn[n].quantile(s)) for n, s in zip(drawn, shares, strict=True)}
            for axis, position in zip(grids, positions, strict=True):
                items |= {name: self._item(name, position) for name in axis}
            return tuple(items[name] for name in self.names)

        if not drawn and math.prod(lengths) <= count:
            return self.add(map(trial, itertools.product(*map(range, lengths))), count)
        # Thinning follows the values, since every other point of a Sobol sample is far from even.
        orders = [self._order(next(iter(axis))) for axis in grids]
        if not drawn and math.prod(lengths) == max(lengths):
            spread = np.linspace(0, 1, count) if count > 1 else [0.5]
            rows = ([order[round(s * (len(order) - 1))] for order in orders] for s in spread)
            return self.add(map(trial, rows), count)

        def sampled(shares: np.ndarray) -> Trial:
            on_grids = zip(orders, shares[len(drawn) :], strict=True)
            return trial(
                [order[int(s * len(order))] for order, s in on_grids], shares[: len(drawn)]
            )

        return self._draw(count, len(drawn) + len(grids), sampled, 0)

    def _draw(
        self, count: int, dimensions: int, trial: Callable[[np.ndarray], Trial], skip: int
    ) -> list[Trial]:
        """New trials from a Sobol sequence, passing over repeats."""
        units = {str(i): _UNIT for i in range(dimensions)}
        columns = draw(units, skip + _MOST_DRAWS_PER_TRIAL * min(count, 1024) + count, self.seed)
        return self.add(map(trial, np.stack(list(columns.values()), axis=1)[skip:]), count)

    def add(self, candidates: Iterator[Trial], count: int) -> list[Trial]:
        """Take the first `count` of them that are new."""
        known, start = set(self.trials), len(self.trials)
        for trial in candidates:
            if trial not in known:
                known.add(trial)
                self.trials.append(trial)
                if len(self.trials) == start + count:
                    break
        return self.trials[start:]

    def _argument(self, trial: Trial, name: str) -> Any:
        item = trial[self.names.index(name)]
        if name in self.choices:
            return self.choices[name][item]
        return self._as_given.get(name, {}).get(item, item)

    def _item(self, name: str, position: int) -> Any:
        return int(position) if name in self.choices else to_python(self._values[name][position])

    def _order(self, name: str) -> np.ndarray:
        values = self._values[name]
        return np.arange(len(values)) if name in self.choices else np.argsort(values, kind="stable")


def _is_range(values: Any) -> bool:
    if isinstance(values, tuple) and all(map(is_number, values)):
        # A list that holds both 1 and 1.0 means something by their types.
        return len(set(values)) == len({(type(value), value) for value in values})
    return isinstance(values, Distribution) or getattr(values, "ndim", None) == 1
