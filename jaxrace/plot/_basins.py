"""Which minimum each start leads to."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from jaxrace._result import lookup
from jaxrace._result.schema import default_metrics, recorded, swept_arguments, unfinished
from jaxrace._values import listing
from jaxrace.plot import _scales
from jaxrace.plot._scales import Ruler
from jaxrace.plot._style import Canvas, Panels, Racer, varies
from jaxrace.plot._words import Words

# From Paul Tol's light scheme. They are paler than the entries' colours, as they name no entry.
_COLOURS = ("#77AADD", "#EE8866", "#EEDD88", "#44BB99", "#FFAABB", "#99DDFF", "#BBCC33", "#AAAA00")
# A run has arrived within this share of the width of the starts.
_NEAR = 0.02
_DIVERGED, _NOT_ARRIVED, _UNFINISHED = -1, -2, -3
_HOW = 'race(sweep(problems.himmelblau, start=axis(points)), ..., keep="final")'


class Field(NamedTuple):
    """Runs from many starts on one function."""

    data: xr.Dataset  # as one problem, with the starts in the place of seeds
    starts: np.ndarray  # (start, 2)
    first_problem: int
    title: str


def field(data: xr.Dataset, problem: str | int | None, seed: int | None) -> Field:
    """The starts of a sweep over them, or of seeds that drew their own."""
    if "final_params" not in data and "params" not in data:
        raise ValueError(f"This race did not keep where its runs ended. Run it as {_HOW}.")
    kept = data["final_params" if "final_params" in data else "params"]
    if kept.sizes["coordinate"] != 2 or kept.dtype.kind == "c":
        raise ValueError("Basins need a function of two real coordinates.")
    sweeps = lookup.problem_sweeps(data)
    if problem is None and len(sweeps) > 1:
        raise ValueError(f"Say which sweep over starts with `problem=`: {listing(sweeps)}.")
    name = next(iter(sweeps)) if problem is None else problem
    title = f"{name or data.attrs.get('problem', '')}"
    if name in sweeps and len(sweeps[name]) > 1:
        members = sweeps[str(name)]
        at_seed = 0 if seed is None else lookup.position(data, "seed", seed)
        if varies(data):
            title = f"{title}, seed {data['seed'].values[at_seed]}".removeprefix(", ")
        swept = swept_arguments(data, of="problems")[str(name)]
        data = data.assign_attrs(default_metrics=json.dumps([default_metrics(data)[members[0]]]))
        data = data.isel(problem=slice(members[0], members[-1] + 1), seed=at_seed, drop=True)
        starts = _swept_starts(data, swept)
        labels = [key for key, value in data.coords.variables.items() if "problem" in value.dims]
        data = data.drop_vars(labels).rename_dims(problem="seed").transpose("config", ...)
        return Field(data, starts, int(members[0]), title)

    first, data = lookup.problem_position(data, problem), lookup.one_problem(data, problem)
    data = data.isel(seed=recorded(data, 0)[0].any(axis=0)) if "unfinished" in data else data
    starts = (
        np.fmax.reduce(data["params"].values[:, :, 0]) if "params" in data else np.zeros((1, 2))
    )
    if (starts == starts[:1]).all():
        raise ValueError(
            f'Basins need many starts: {_HOW}, or keep="path" if each seed draws its own.'
        )
    return Field(data, starts.astype(np.float64), first, title)


def _swept_starts(data: xr.Dataset, swept: Sequence[str]) -> np.ndarray:
    varied = [name for name in swept if (data[name].values != data[name].values[0]).any()]
    columns = [data[name].values.reshape(data.sizes["problem"], -1) for name in varied]
    starts = np.hstack(columns) if columns else np.empty((0, 0))
    if starts.shape[1] == 2 and (varied == ["start"] or set(varied) == {"x", "y"}):
        return starts[:, ::-1] if varied[0] == "y" else starts
    raise ValueError(
        f"Basins need a sweep over `start` alone, or over `x` and `y`, as in {_HOW}. This one "
        f"varies {listing(varied) or 'nothing'}."
    )


def draw(
    field: Field,
    racers: Sequence[Racer],
    minima: Any,
    within: float | None,
    ax: Panels | None,
    words: Words,
) -> Axes | np.ndarray:
    minima, within = _checked(minima, within, field.starts)
    colours = _palette(len(minima))
    outcomes = [_outcomes(field.data, racer.position, minima, within) for racer in racers]
    across, up = (Ruler(column, is_linear=True) for column in field.starts.T)
    width, height = np.ptp(field.starts, axis=0)

    canvas = Canvas(ax, len(racers), True, (5.6, 5.9), words)
    for axes, outcome in zip(canvas.axes, outcomes, strict=True):
        _scales.paint(
            axes, across, up, _first_in_cells, functools.partial(_colour, colours, outcome)
        )
        axes.scatter(minima[:, 0], minima[:, 1], s=200, c="white", marker="*", edgecolors="black")
        axes.set_aspect("equal" if height / 2 <= width <= 2 * height else "auto")

    names = {i: f"ends at ({x:.3g}, {y:.3g})" for i, (x, y) in enumerate(minima)}
    names = names if len(names) <= len(_COLOURS) else {}
    failures = {_NOT_ARRIVED: "not arrived", _DIVERGED: "diverged", _UNFINISHED: "unfinished"}
    names |= {k: name for k, name in failures.items() if any((o == k).any() for o in outcomes)}
    keys = [Patch(color=colours[kind], label=name) for kind, name in names.items()]
    remarks = [
        ", ".join(f"{_share(o == k)} {name}" for k, name in failures.items() if (o == k).any())
        for o in outcomes
    ]
    steps = int(field.data["step"][-1])
    title = f"{field.title}\nwhere {len(field.starts):,} starts end after {steps:,} steps".lstrip()
    drawn = canvas.finish(racers, remarks, title=title, xlabel="x", ylabel="y", keys=keys)
    return drawn if len(drawn) > 1 else drawn[0]


def _checked(minima: Any, within: float | None, starts: np.ndarray) -> tuple[np.ndarray, float]:
    minima = np.array(minima, np.float64, ndmin=2)
    if not minima.size:
        raise ValueError(
            "This problem's minima are not known. Pass them as `minima=[(x, y), ...]`, or give "
            "`minimum=` to Problem.from_function."
        )
    if minima.shape[1:] != (2,) or not np.isfinite(minima).all():
        raise ValueError(f"`minima` must be a list of (x, y) points, not {minima.tolist()}.")
    if within is not None and not within > 0:
        raise ValueError(f"`within` is a distance, and must be above 0, not {within!r}.")
    return minima, within or _NEAR * np.ptp(starts, axis=0).max()


def _outcomes(data: xr.Dataset, config: int, minima: np.ndarray, within: float) -> np.ndarray:
    """For each start, the number of the minimum that it reached, or why it reached none."""
    run = data.isel(config=config, step=-1)
    x, y = run["final_params" if "final_params" in run else "params"].values.astype(np.float64).T
    outcome, nearest = np.full(len(x), _NOT_ARRIVED), np.full(len(x), within)
    for number, minimum in enumerate(minima):
        distance = np.hypot(x - minimum[0], y - minimum[1])
        outcome[distance <= nearest] = number
        nearest = np.fmin(nearest, distance)
    outcome[unfinished(run)[0]] = _UNFINISHED
    return np.where(run["diverged_at"].values >= 0, _DIVERGED, outcome)


def _palette(count: int) -> np.ndarray:
    """A colour for each minimum, and at the negative indices one for each failure."""
    basins: Any = _COLOURS[:count]
    if count > len(_COLOURS):
        hues = matplotlib.colormaps["hsv"](np.arange(count) * 0.618 % 1)
        basins = 0.45 + 0.55 * hues
    return np.vstack([to_rgba_array(basins), to_rgba_array(["#00000000", "#dcdcdc", "#333333"])])


def _colour(colours: np.ndarray, outcome: np.ndarray, points: np.ndarray) -> np.ndarray:
    return colours[outcome[points]]


def _first_in_cells(cells: np.ndarray) -> np.ndarray:
    return np.unique(cells, return_index=True)[1]


def _share(mask: np.ndarray) -> str:
    share = mask.mean()
    return "<1%" if share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"
