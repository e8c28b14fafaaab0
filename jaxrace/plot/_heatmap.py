"""A score against two hyperparameters."""

import functools
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize, to_rgba
from matplotlib.patches import Patch

from jaxrace._result import lookup
from jaxrace._values import listing
from jaxrace.plot import _scales
from jaxrace.plot._scales import Ruler
from jaxrace.plot._scores import Scores
from jaxrace.plot._style import Canvas, Panels, Racer, subject

# None is dark, since on the map they lie next to the dark end of the scale.
_WORSE, _SHORT, _DIVERGED = "#a6a6a6", "#dcdcdc", "#f2b8b5"


def draw(
    data: xr.Dataset,
    scores: Scores,
    x: str | None,
    y: str | None,
    is_named: bool,
    ax: Panels | None,
) -> Axes | np.ndarray:
    pairs = _pairs(scores, x, y, is_named)
    racers = [racer for racer in scores.racers if racer.name in pairs]
    palette = _Palette(scores, np.concatenate([scores.positions[name] for name in pairs]))

    canvas = Canvas(ax, len(racers), True, (6.6, 5.4), scores.words)
    remarks = []
    for racer, axes in zip(racers, canvas.axes, strict=True):
        positions = scores.positions[racer.name]
        across, up = (
            Ruler(scores.values(racer.name, name), scores.words) for name in pairs[racer.name]
        )
        choose = functools.partial(scores.best_in_cells, positions)
        _scales.paint(axes, across, up, choose, functools.partial(palette.colours, positions))
        if scores.cost[racer.position] < np.inf:
            best = np.flatnonzero(positions == racer.position)
            style: Any = racer.dot() | {"markeredgecolor": "white", "markeredgewidth": 1.3}
            axes.plot(across.at[best], up.at[best], linestyle="", clip_on=False, **style)
        others = [name for name in scores.varied(racer.name) if name not in pairs[racer.name]]
        remarks.append(f"each cell at its best {', '.join(others)}" if others else "")

    racers = [racer._replace(settings=_best(scores, racer)) for racer in racers]
    title = ", ".join(filter(None, [subject(data), scores.summary]))
    drawn = canvas.finish(racers, remarks, title=title, xlabel="", ylabel="", keys=palette.keys())
    for racer, axes in zip(racers, canvas.axes, strict=True):
        axes.set_xlabel(scores.words(pairs[racer.name][0]), **scores.words.style)
        axes.set_ylabel(scores.words(pairs[racer.name][1]), **scores.words.style)
    palette.add_bar(canvas.axes)
    return drawn if len(drawn) > 1 else drawn[0]


def _best(scores: Scores, racer: Racer) -> str:
    return f"best: {racer.settings}" if scores.cost[racer.position] < np.inf else ""


def _pairs(scores: Scores, x: str | None, y: str | None, is_named: bool) -> dict[str, list[str]]:
    """The two arguments of each entry that has them. One that the user named must."""
    varied = {racer.name: scores.varied(racer.name) for racer in scores.racers}
    known = list(dict.fromkeys(name for names in varied.values() for name in names))
    for name in (x, y):
        if name is not None and name not in known:
            raise lookup.unknown("swept hyperparameter", name, known)
    if x is not None and x == y:
        raise ValueError(f"`x` and `y` are both {x!r}. For one hyperparameter, use `sensitivity`.")
    pairs = {}
    for entry, names in varied.items():
        rest = iter(name for name in names if name not in (x, y))
        pair = [x or next(rest, ""), y or next(rest, "")]
        if set(pair) <= set(names):
            pairs[entry] = pair
    lacking = [entry for entry in varied if entry not in pairs]
    if not pairs or (is_named and lacking):
        sweeps = listing(varied[lacking[0]]) or "none"
        raise ValueError(
            f"A heat map needs an entry that sweeps both its hyperparameters, and {lacking[0]!r} "
            f"sweeps {sweeps}. For one hyperparameter, use `sensitivity`."
        )
    return pairs


class _Palette:
    """Colours from the best score to the start's, and others for what ended worse than that."""

    def __init__(self, scores: Scores, positions: np.ndarray) -> None:
        self._scores = scores
        costs = scores.cost[positions]
        finite = costs[np.isfinite(costs)]
        has_gained = (costs < scores.start).any()
        # Rounding must not decide whether a run that stood still got worse.
        self._limit = scores.start + 1e-3 * abs(scores.start) if has_gained else np.inf
        self._kinds = np.unique(self._kind(positions))
        self._colours = ScalarMappable(
            _norm(finite[finite <= self._limit], scores.sign),
            matplotlib.colormaps["viridis_r" if scores.sign > 0 else "viridis"],
        )
        norm: Any = self._colours.norm
        best, end = (norm.vmin, "min") if scores.sign > 0 else (-norm.vmax, "max")
        self._extend = end if (costs < best).any() else "neither"
        self._others = {
            1: ("worse than the start", _WORSE),
            2: (scores.shortfall, _SHORT),
            3: ("diverged", _DIVERGED),
            4: ("unfinished", "#00000000"),
        }

    def colours(self, positions: np.ndarray, points: np.ndarray) -> np.ndarray:
        positions, norm = positions[points], self._colours.norm
        values = np.clip(self._scores.sign * self._scores.cost[positions], norm.vmin, norm.vmax)
        colours, kinds = self._colours.to_rgba(values), self._kind(positions)
        for kind, (_, colour) in self._others.items():
            colours[kinds == kind] = to_rgba(colour)
        return colours

    def keys(self) -> list[Patch]:
        shown = [self._others[kind] for kind in self._kinds if kind]
        return [Patch(color=colour, label=label) for label, colour in shown]

    def add_bar(self, axes: Sequence[Any]) -> None:
        if 0 in self._kinds:
            bar = axes[0].figure.colorbar(
                self._colours,
                ax=axes,
                fraction=0.05,
                pad=0.02,
                aspect=20 * axes[0].figure.get_figheight() / 5 if len(axes) > 3 else 20,
                extend=self._extend,
            )
            words = self._scores.words
            bar.set_label(words(self._scores.label), **words.style)
            if isinstance(bar.norm, LogNorm):
                _scales.mark_log_axis(bar.ax.yaxis, *bar.ax.get_ylim())

    def _kind(self, positions: np.ndarray) -> np.ndarray:
        cost, diverged = self._scores.cost[positions], self._scores.diverged[positions]
        return np.select(
            [np.isnan(cost), diverged, np.isposinf(cost), cost > self._limit], [4, 3, 2, 1], 0
        )


def _norm(costs: np.ndarray, sign: int) -> Normalize:
    if not len(costs):
        return Normalize(0, 1)
    best, worst = float(costs.min()), float(costs.max())
    axis = _scales.fit(costs, worst, sign)
    if axis.scale != "linear":
        return LogNorm(axis.options.get("linthresh", best), worst * (1 + 1e-9))
    return Normalize(*sorted([sign * best, sign * worst]) if best < worst else axis[2:4])
