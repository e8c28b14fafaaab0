"""Adaptive search: trials in batches of one size, each chosen from how the earlier ones ended."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrace._runtime import machine
from jaxrace._tuning.history import History, distance, spread
from jaxrace._tuning.ranges import HIGH, LOW
from jaxrace._tuning.trials import Search, Trial

_BATCH, _MOST_BATCHES = 8, 32
_FIRST_BATCHES = 2  # are a Sobol sample, since a model needs something to go on
_LEADING_PART = 6
_ANYWHERE = 100  # candidates from the whole space, beside those near the leaders


def search(history: History, new: Mapping[str, list[Trial]]) -> dict[str, list[Trial]]:
    """Run as many trials as are `new` on the first seed, and give them.

    An adaptive entry keeps only its first few, and chooses the others.
    """
    size = max(
        _BATCH, -(-max(each.first_count for each in history.searches.values()) // _MOST_BATCHES)
    )
    found = {}
    for entry, trials in new.items():
        own = history.searches[entry]
        kept = size * (_FIRST_BATCHES if len(own.trials) == len(trials) else 1)
        found[entry] = trials[:kept] if own.is_adaptive else list(trials)
        del own.trials[len(own.trials) - len(trials) + len(found[entry]) :]
    for first in range(0, max(map(len, new.values())), size):
        for entry, trials in found.items():
            if len(trials) == first < len(new[entry]):
                trials += _next_batch(history, entry, min(size, len(new[entry]) - first))
        history.run({entry: trials[first : first + size] for entry, trials in found.items()}, 1)
    return found


def luck(history: History, entry: str, winner: Trial) -> float:
    """How much better a luckier adaptive search might have done.

    Its finalists are too much alike to show that. With these three measures together, twins in
    `benchmarks/calibration.py` are told apart about as seldom as a verdict may err.
    """
    own = history.searches[entry]
    if not own.is_adaptive:
        return 0.0
    costs = np.array([history.runs(entry, trial)["cost"][0] for trial in own.trials])
    late_gain = distance(costs[: len(costs) // 2 + 1].min(), costs.min())
    among_leaders = distance(np.sort(costs)[len(costs) // _LEADING_PART], costs.min())
    # The search saw one seed, and cannot resolve what is small beside that seed's own luck.
    return max(late_gain, among_leaders, spread(history.runs(entry, winner)["cost"]))


def _next_batch(history: History, entry: str, count: int) -> list[Trial]:
    from jaxrace._tuning import surrogate

    own = history.searches[entry]
    space, rng = _Space(own), np.random.default_rng([own.seed, len(own.trials)])
    runs = np.array([history.runs(entry, trial)[0] for trial in own.trials])
    # Where no trial arrives or survives, the nearest miss and the latest divergence lead the way.
    costs = np.stack([runs["cost"], runs["tie"], -runs["diverged_at"]], axis=1)
    points, anywhere = (
        np.array(list(map(space.point, own.trials))),
        space.draw(rng, _ANYWHERE + count),
    )
    # The matrices are small, and sums that are shared among threads would depend on their number.
    with machine.one_blas_thread():
        chosen = surrogate.propose(
            points, costs, space.is_category, space.snap, anywhere, count, rng
        )
    return own.add(map(space.trial, itertools.chain(chosen, anywhere)), count)


class _Space:
    """An entry's trials as points. A grid keeps to its values until it is widened."""

    def __init__(self, search: Search) -> None:
        self._spans = [search.ranges.get(name) for name in search.names]
        # An argument's items, if they are listed. A list that holds an infinity is of categories.
        self._listed: list[list[Any] | None] = list(map(search.listed, search.names))
        for i, (span, items) in enumerate(zip(self._spans, self._listed, strict=True)):
            if span is not None and (span.is_widened(LOW) or span.is_widened(HIGH)):
                self._listed[i] = None
            elif span is not None and items is not None and not np.isfinite(items).all():
                self._spans[i] = None
        self.is_category = np.array([span is None for span in self._spans])

    def point(self, trial: Trial) -> list[float]:
        return [
            _position(items or [], item) if span is None else span.place(item)
            for item, span, items in zip(trial, self._spans, self._listed, strict=True)
        ]

    def trial(self, point: np.ndarray) -> Trial:
        def item(x: float, span: Any, items: Any) -> Any:
            if span is None:
                return items[int(x)]
            return span.value(x) if items is None else items[round(x * (len(items) - 1))]

        return tuple(map(item, point.tolist(), self._spans, self._listed))

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        columns = [
            rng.integers(len(items or []), size=count)
            if span is None
            else rng.uniform(span.places[LOW], span.places[HIGH], count)
            for span, items in zip(self._spans, self._listed, strict=True)
        ]
        return self.snap(np.stack(columns, axis=1).astype(float))

    def snap(self, points: np.ndarray) -> np.ndarray:
        points = points.copy()
        for column, span, items in zip(points.T, self._spans, self._listed, strict=True):
            if span is not None:
                column[:] = column.clip(*span.places[[LOW, HIGH]])
                if items is not None:
                    column[:] = span.places[np.rint(column * (len(items) - 1)).astype(int)]
        return points


def _position(items: list[Any], item: Any) -> int:
    """A value that widening put between those of a list with an infinity is a category apart."""
    return items.index(item) if item in items else -1
