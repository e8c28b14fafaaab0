"""A score against one hyperparameter."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D

from jaxrace._result import lookup, ranking, schema
from jaxrace._values import cell, listing
from jaxrace.plot import _scales
from jaxrace.plot._scales import Axis, Band, Ruler
from jaxrace.plot._scores import Scores
from jaxrace.plot._style import Canvas, Panels, Racer, progress, subject
from jaxrace.plot._words import Words

_SIZE = (6.6, 4.8)
_HEADROOM = 10.0
_MOST_POINTS, _MOST_DOTS, _MOST_CROSSES = 1000, 3000, 40
# Each point of the line through a random sample is the best of about this many configurations.
_SAMPLES_A_POINT = 5
_FAILURES: dict[bool, dict[str, Any]] = {
    has_diverged: {"marker": marker, "linestyle": "", "markersize": 5, "markeredgewidth": 1.4}
    for has_diverged, marker in [(True, "x"), (False, "_")]
}


class _Profile(NamedTuple):
    """An entry's best configuration at each value. `x` is None if it lacks the argument."""

    x: np.ndarray | None
    positions: np.ndarray
    costs: np.ndarray  # (3, point): the band's edges with the score between them
    cloud: tuple[np.ndarray, np.ndarray] | None  # a sample's own values and positions


def draw(
    data: xr.Dataset, scores: Scores, x: str | None, band: Band, panels: bool, ax: Panels | None
) -> Axes | np.ndarray:
    x = _argument(scores, x)
    canvas = Canvas(ax, len(scores.racers), panels, _SIZE, scores.words)
    lines = [_Line(scores, *pair) for pair in zip(scores.racers, canvas.of_racer, strict=True)]
    remarks, keys = _draw_lines(data, lines, x, band)
    title = "\n".join(filter(None, [subject(data), scores.summary + _scales.shading(data, band)]))
    return canvas.finish(
        scores.racers, remarks, title=title, xlabel=x, ylabel=scores.label, keys=keys
    )


def draw_by(
    whole: xr.Dataset,
    problem: lookup.ProblemChoice,
    entries: str | Iterable[str] | None,
    config: Mapping[str, Any] | None,
    metric: str | None,
    hue: str,
    x: str | None,
    band: Band,
    ax: Panels | None,
    words: Words,
) -> Axes | np.ndarray:
    """A line for each value of `hue`, in a panel for each entry."""
    parts = _split(whole, problem, entries, config or {}, hue)
    scored = {
        value: Scores(data, entries, held, metric, words) for value, (data, held) in parts.items()
    }
    (data, _), first = next(iter(parts.values())), next(iter(scored.values()))
    x, is_one = _argument(first, x), len(first.racers) == 1
    canvas, lines = Canvas(ax, len(first.racers), not is_one, _SIZE, words), []
    # The map's ends are too dark and too pale to show on every background.
    colours = matplotlib.colormaps["plasma"](np.linspace(0.1, 0.8, len(scored)))
    for (value, scores), colour in zip(scored.items(), map(to_hex, colours), strict=True):
        for racer, axes in zip(scores.racers, canvas.of_racer, strict=True):
            looks = racer._replace(settings="", colour=colour, dashes="-", marker="o")
            lines.append(_Line(scores, looks, axes, f"{hue}={cell(value, 3)}"))
    remarks, keys = _draw_lines(data, lines, x, band)
    name = (
        str(whole.attrs.get("problem", ""))
        if hue in lookup.problem_arguments(whole)
        else subject(data)
    )
    heading = ", ".join(filter(None, [name, first.racers[0].name * is_one]))
    title = "\n".join(filter(None, [heading, first.summary + _scales.shading(data, band)]))
    labels = {scores.label for scores in scored.values()}
    ylabel = labels.pop() if len(labels) == 1 else f"{first.metric} at the last step"
    racers = [line.racer._replace(name=line.name) for line in lines[:: len(first.racers)]]
    if not is_one:
        keys = [*(Line2D([], [], label=each.name, **each.line()) for each in racers), *keys]
        racers, remarks = (
            [racer._replace(settings="") for racer in first.racers],
            [""] * len(first.racers),
        )
    return canvas.finish(racers, remarks, title=title, xlabel=x, ylabel=ylabel, keys=keys)


def _split(
    data: xr.Dataset,
    problem: lookup.ProblemChoice,
    entries: str | Iterable[str] | None,
    config: Mapping[str, Any],
    hue: str,
) -> dict[Any, tuple[xr.Dataset, Mapping[str, Any]]]:
    """For each value of `hue`: one problem's data, and the hyperparameters to hold."""
    if hue in lookup.problem_arguments(data):
        fixed: Any = {"problem_name": problem} if isinstance(problem, str) else problem or {}
        values = schema.argument_values(data, hue, lookup.problems_with(data, fixed))
        present = (value for value in dict.fromkeys(values.tolist()) if not _is_absent(value))
        return {x: (lookup.one_problem(data, {**fixed, hue: x}), config) for x in present}
    swept = [name for names in schema.swept_arguments(data).values() for name in names]
    if hue not in swept:
        raise lookup.unknown("swept argument", hue, [*lookup.problem_arguments(data), *swept])
    data = lookup.one_problem(data, problem)
    drawn = data["entry"].values[ranking.select(data, entries)]
    values = schema.argument_values(data, hue, np.flatnonzero(np.isin(data["entry"].values, drawn)))
    if all(map(_is_absent, values.tolist())):
        raise ValueError(f"{hue!r} is not swept by {listing(drawn)}.")
    present = (value for value in dict.fromkeys(values.tolist()) if not _is_absent(value))
    return {value: (data, {**config, hue: value}) for value in present}


class _Line(NamedTuple):
    scores: Scores
    racer: Racer
    axes: Axes
    name: str = ""  # in place of the entry's


def _draw_lines(
    data: xr.Dataset, lines: Sequence[_Line], x: str, band: Band
) -> tuple[list[str], Sequence[Line2D]]:
    """Gives a remark for each line, and keys for the legend."""
    given = {i: line.scores.values(line.racer.name, x) for i, line in enumerate(lines)}
    given = {i: values for i, values in given.items() if not _is_absent(values[0])}
    ruler = Ruler(np.concatenate(list(given.values())), lines[0].scores.words)
    ends = np.cumsum([len(values) for values in given.values()])
    places = dict(zip(given, np.split(ruler.at, ends[:-1]), strict=True))
    profiles = [_profile(*line[:2], x, places.get(i), band) for i, line in enumerate(lines)]
    axis = _fit_axis(lines[0].scores, np.hstack([profile.costs for profile in profiles]))

    remarks, keys = [], dict[Any, Line2D]()
    failures: dict[Axes, list[tuple[Scores, Racer, _Profile]]] = {line.axes: [] for line in lines}
    for axes in failures:
        axis.apply(axes)
        ruler.apply(axes, "x")
        axes.update_datalim([(ruler.distinct[i], axis.top) for i in (0, -1)])
        axes.autoscale(axis="x")
    for (scores, racer, axes, name), profile in zip(lines, profiles, strict=True):
        remarks.append(
            progress(scores.data, scores.positions[racer.name])
            or _remark(scores, racer, profile, x)
        )
        racer = racer._replace(name=name or racer.name)
        if profile.x is None:
            level = np.clip(scores.sign * profile.costs[1, 0], axis.bottom, axis.top)
            if profile.costs[1, 0] < np.inf:
                axes.axhline(level, label=racer.name, **racer.line() | {"linewidth": 1.2})
            continue
        if _scales.shading(data, band):
            axis.shade(
                axes,
                profile.x,
                scores.sign * profile.costs,
                racer.colour,
                len(lines) // len(failures),
            )
        _draw_profile(axes, scores, racer, profile, axis)
        if np.isposinf(profile.costs[1]).any():
            failures[axes].append((scores, racer, profile))
        keys |= {key.get_label(): key for key in _failure_keys(scores, profile.positions)}

    if rows := max(map(len, failures.values())):
        for axes, failed in failures.items():
            for each, height in zip(failed, axis.failure_rows(axes, rows), strict=False):
                _draw_failures(axes, *each, height)
    return remarks, [keys[name] for name in sorted(keys)]


def _argument(scores: Scores, x: str | None) -> str:
    varied = list(dict.fromkeys(n for racer in scores.racers for n in scores.varied(racer.name)))
    if not varied:
        raise ValueError(
            "No hyperparameter takes several values here. Race a sweep, such as "
            "sweep(jaxrace.adam, learning_rate=log_grid(1e-4, 1, 17))."
        )
    if x is None:
        return "learning_rate" if "learning_rate" in varied else varied[0]
    if x not in varied:
        raise lookup.unknown("swept hyperparameter", x, varied)
    return x


def _is_absent(value: Any) -> bool:
    return bool(value == "" or value != value)


def _profile(scores: Scores, racer: Racer, x: str, at: np.ndarray | None, band: Band) -> _Profile:
    positions, cloud = scores.positions[racer.name], None
    if at is None:
        positions = np.array([racer.position])
    else:
        cells = np.unique(at, return_inverse=True)[1]
        count, points = int(cells.max()) + 1, _MOST_POINTS
        if count == len(at) > 2 * _SAMPLES_A_POINT and len(scores.varied(racer.name)) > 1:
            # In a sample no value comes twice, and a line through them all would be a scribble.
            cloud = at[:_MOST_DOTS], positions[:_MOST_DOTS]
            points = min(count // _SAMPLES_A_POINT, round(2 * np.sqrt(count)), 100)
        best = scores.best_in_cells(positions, cells * min(points, count) // count)
        at, positions = at[best], positions[best]
    costs = _scales.spread(scores.sign * scores.runs[positions], band, scores.sign, axis=1)
    costs[1] = scores.cost[positions]
    return _Profile(at, positions, costs, cloud)


def _fit_axis(scores: Scores, costs: np.ndarray) -> Axis:
    finite = costs[:, costs[1] < np.inf]
    finite = finite[np.isfinite(finite)]
    if not len(finite):
        return Axis("linear", {}, 0, 1, scores.sign)
    best = float(finite.min())
    ceiling = _scales.ceiling(max(scores.start, best), best, scores.sign, _HEADROOM)
    return _scales.fit(finite, float(finite[finite <= ceiling].max()), scores.sign)


def _draw_profile(ax: Axes, scores: Scores, racer: Racer, profile: _Profile, axis: Axis) -> None:
    assert profile.x is not None
    if profile.cloud is not None:
        at, positions = profile.cloud
        heights = axis.drawable(scores.sign * scores.cost[positions])
        ax.plot(at, heights, ".", color=racer.colour, markersize=6, alpha=0.4, markeredgewidth=0)
    heights = axis.drawable(scores.sign * profile.costs[1])
    marker = "o" if len(heights) <= _MOST_CROSSES else ""
    ax.plot(profile.x, heights, label=racer.name, marker=marker, markersize=3.5, **racer.line())
    winner = np.flatnonzero(profile.positions == racer.position)
    best = winner[0] if len(winner) else profile.costs[1].argmin()
    dot: Any = racer.dot() | {"clip_on": not np.isneginf(profile.costs[1, best])}
    ax.plot(profile.x[best], heights[best], linestyle="", zorder=4, **dot)


def _draw_failures(
    ax: Axes, scores: Scores, racer: Racer, profile: _Profile, height: float
) -> None:
    """Marks along the worse edge of the picture, in a row for each entry."""
    assert profile.x is not None
    failed = np.isposinf(profile.costs[1])
    shown = np.flatnonzero(failed)[:: -(-len(failed) // _MOST_CROSSES)]
    for has_diverged, marker in _FAILURES.items():
        x = profile.x[shown[scores.diverged[profile.positions[shown]] == has_diverged]]
        ax.plot(
            x,
            np.full(len(x), height),
            transform=ax.get_xaxis_transform(),
            color=racer.colour,
            **marker,
        )


def _failure_keys(scores: Scores, positions: np.ndarray) -> Sequence[Line2D]:
    kinds = np.unique(scores.diverged[positions[np.isposinf(scores.cost[positions])]])
    labels = {True: "diverged", False: scores.shortfall}
    return [Line2D([], [], color="#808080", label=labels[k], **_FAILURES[k]) for k in kinds[::-1]]


def _remark(scores: Scores, racer: Racer, profile: _Profile, x: str) -> str:
    if np.isposinf(scores.cost[racer.position]):
        return "diverged" if scores.diverged[racer.position] else scores.shortfall
    if profile.x is None:
        return f"{x} not swept"
    costs = profile.costs[1]
    is_at_edge = len(costs) > 2 and min(costs[0], costs[-1]) < costs[1:-1].min()
    is_ordered = scores.values(racer.name, x).dtype != object and profile.cloud is None
    return "best at the edge of the range" if is_at_edge and is_ordered else ""
