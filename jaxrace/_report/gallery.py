"""Which pictures a report shows. Where there is room for few, the first are the most telling."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import Element

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from jaxrace._report import page, pictures
from jaxrace._report.pictures import Picture
from jaxrace._result import lookup, ranking, schema
from jaxrace.plot._plots import Plots

if TYPE_CHECKING:
    from jaxrace._result.result import Result
    from jaxrace._tuning.studies import Comparison, Suite, Tuning

_MOST_ENTRIES = 24  # Two rounds of colours. More lines would hide each other.
_MOST_METRICS = _MOST_BASINS = 6
_MOST_ARGUMENTS = _MOST_HEAT_MAPS = 3
_MOST_STEPS_IN_MOTION = 2500
_PLAYER = 7  # An animation takes as long to draw as this many pictures.


def of_race(result: "Result", problem: Any, most: int) -> list[Element]:
    runs = _Runs(result, problem)
    starts = runs.basins() if problem is None else ()
    return runs.shown([runs.curves(), *runs.others(), *runs.sweeps(), *starts], most)


def of_starts(result: "Result") -> list[Element]:
    """The pictures that sum up a sweep of problems over their starts, if this is one."""
    runs = _Runs(result, result.data.indexes["problem"][0])
    return _stills(runs.basins(), _MOST_BASINS)


def of_tuning(tuning: "Tuning") -> list[Element]:
    return _stills(_of_trials(tuning.data, tuning.plot), 1 + _MOST_ARGUMENTS)


def of_comparison(study: "Comparison", most: int) -> list[Element]:
    runs, entries = _Runs(study.result, None), study.leaderboard().index

    def board(ax: Axes) -> None:
        """Without the settings and notes, for which the table has room and a phone has not."""
        study.plot.leaderboard(ax=ax)
        ax.set_yticks(range(len(entries)), [_short(name) for name in entries], parse_math=False)
        for beside in list(ax.child_axes):
            beside.remove()

    wanted = [runs.curves(), *runs.others(), *_of_trials(study.tuning.data, study.plot)]
    if len(entries) <= _MOST_ENTRIES:
        wanted.insert(1, Picture("Leaderboard", board, 0.8 + 0.25 * max(len(entries), 6)))
    return runs.shown(wanted, most)


def of_suite(suite: "Suite") -> list[Element]:
    is_small = next(iter(suite.values())).result.data.sizes["config"] <= _MOST_ENTRIES
    return _stills([Picture("Against the best entry", suite.plot.profiles)] * is_small, 1)


class _Runs:
    """The pictures of one problem of a race."""

    def __init__(self, result: "Result", problem: Any) -> None:
        self.data = data = lookup.one_problem(result.data, problem)
        self.result, self.problem, self.plot = result, problem, _plots(result, result.data)
        self.swept = schema.swept_arguments(data)
        self.entries = list(lookup.entry_positions(data))
        self.is_cut = len(self.entries) > _MOST_ENTRIES
        if self.is_cut:
            best = ranking.select(data)
            scores = ranking.interquartile_mean(ranking.final_costs(data, None)[0, best])
            self.entries = [self.entries[i] for i in sorted(scores.argsort()[:_MOST_ENTRIES])]
        self.which: dict[str, Any] = {"entries": self.entries, "problem": problem}
        self.has_paths = "params" in data and data.sizes["coordinate"] <= 2

    def shown(self, wanted: Iterable[Picture], most: int) -> list[Element]:
        """An animation if there is room for one, and as many of these pictures as then fit."""
        moving = []
        if self.has_paths and most >= _PLAYER + 2:
            moving = pictures.player(self._animate)
        said = [f"The pictures show only the {_MOST_ENTRIES} best entries."] * self.is_cut
        return [*page.notes(said), *moving, *_stills(wanted, most - _PLAYER * len(moving))]

    def _animate(self, **options: Any) -> Any:
        data, count = self.result.data, self.data.sizes["step"]
        if count > _MOST_STEPS_IN_MOTION:  # Every frame draws its lines anew.
            data = data.isel(step=np.linspace(0, count - 1, _MOST_STEPS_IN_MOTION).astype(int))
        return _plots(self.result, data).animate(**self.which, **options)

    def curves(self, metric: str | None = None) -> Picture:
        draw = partial(self.plot.curves, metric=metric, **self.which)
        return Picture(f"Curves of {metric or schema.default_metric(self.data)}", draw)

    def others(self) -> Iterator[Picture]:
        """The paths, and the curves of further metrics and watched values."""
        if self.has_paths:
            yield Picture("Paths", partial(self.plot.paths, **self.which))
        names = (x for x in schema.curve_names(self.data) if self.data[x].ndim == 3)
        names = (x for x in names if x != schema.default_metric(self.data))
        yield from map(self.curves, itertools.islice(names, _MOST_METRICS))

    def sweeps(self) -> Iterator[Picture]:
        for name in _commonest(self.swept[entry] for entry in self.entries):
            draw: Any = partial(self.plot.sensitivity, x=name, **self.which)
            yield Picture(f"Sensitivity to {name}", draw)
        for entry in [x for x in self.entries if len(self.swept[x]) > 1][:_MOST_HEAT_MAPS]:
            draw = partial(self.plot.heatmap, entry, problem=self.problem)
            yield Picture("Heat map", draw, is_map=True)

    def basins(self) -> Iterator[Picture]:
        for entry in self.entries[:_MOST_BASINS]:
            yield Picture("Basins", partial(self.plot.basins, entry), is_map=True)


def _plots(result: "Result", data: xr.Dataset) -> Plots:
    """As `result.plot`, but a function that cannot be sampled costs only its contours."""
    return Plots(data, result._landscape_if_possible, result._cost)


def _of_trials(data: xr.Dataset, plot: Any) -> Iterator[Picture]:
    swept = schema.swept_arguments(data)
    if any(swept.values()) and len(swept) <= _MOST_ENTRIES:
        yield Picture("Tuning curves", plot.tuning_curves)
        for name in _commonest(swept.values()):
            yield Picture(f"Trials by {name}", partial(plot.trials, name))


def _commonest(swept: Iterable[Sequence[str]]) -> list[str]:
    """The arguments that the most entries sweep."""
    counts = collections.Counter(itertools.chain(*swept))
    return [name for name, _ in counts.most_common(_MOST_ARGUMENTS)]


def _stills(wanted: Iterable[Picture], most: int) -> list[Element]:
    """The first so many of these that apply, in one element if there are any."""
    figures = list(
        itertools.islice(itertools.chain.from_iterable(map(pictures.still, wanted)), most)
    )
    return [page.tag("div", figures, class_="pictures")] if figures else []


def _short(name: str, most: int = 24) -> str:
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"
