"""Paths across a loss: which runs, in which coordinates, and how they look."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from jaxrace._result import lookup
from jaxrace._result.landscape import Landscape
from jaxrace._result.ranking import curve_metric
from jaxrace.plot import _ground, _window
from jaxrace.plot._style import (
    Canvas,
    Panels,
    Racer,
    divergence,
    end_mark,
    progress,
    subject,
    varies,
)
from jaxrace.plot._window import inside
from jaxrace.plot._words import Words

# As many as a picture can tell apart.
_MOST_SAMPLES, _MOST_HOPS_MARKED = 20_000, 500
_LANDMARK: dict[str, Any] = {"linestyle": "", "markeredgecolor": "black"}
START: dict[str, Any] = {
    "marker": "o",
    "markersize": 8,
    "color": "white",
    "zorder": 5,
    "label": "start",
} | _LANDMARK
MINIMUM: dict[str, Any] = _LANDMARK | {
    "marker": "*",
    "markersize": 17,
    "color": "#F0E442",
    "zorder": 4,
    "label": "minimum",
}


class Tracks(NamedTuple):
    """The runs to draw. The arrays begin with (racer, seed), and the first seed is the main one."""

    points: np.ndarray  # ..., step, 2
    diverged_at: np.ndarray
    is_wild: np.ndarray
    seeds: np.ndarray  # positions
    names: tuple[str, str]  # of the two axes
    is_graph: bool  # whether they are the only coordinate and the loss

    def window(self, landscape: Landscape | None, span: np.ndarray | None = None) -> np.ndarray:
        """The usual one. For a graph, `span` may give the ends of its coordinate."""
        paths, is_wild = self.points.reshape(-1, *self.points.shape[2:]), self.is_wild.ravel()
        if span is None:
            count = 1 if self.is_graph else 2
            span = (
                _window.around(paths[..., :count], is_wild, np.empty((0, count)))
                if landscape is None
                else landscape.window[:, :count]
            )
        if not self.is_graph:
            return span
        graph = np.empty(0)
        if landscape is not None:
            graph = landscape.loss[0, _window.inside(landscape.x[:, None], span)]
        return _window.over_graph(span[:, 0], paths, is_wild, graph)


class Scene(NamedTuple):
    """All that a picture of paths shows."""

    data: xr.Dataset
    racers: Sequence[Racer]
    tracks: Tracks
    landscape: Landscape | None
    window: np.ndarray
    words: Words

    @property
    def shape(self) -> float | None:
        """The window's width over its height, if it can be drawn to scale."""
        width, height = self.window[1] - self.window[0]
        return width / height if 0.5 <= width / height <= 2 and not self.tracks.is_graph else None

    def title(self) -> str:
        if not varies(self.data):
            return subject(self.data)
        first, *rest = self.data["seed"].values[self.tracks.seeds]
        others = f", and {len(rest)} more drawn faintly" if rest else ""
        return f"{subject(self.data)}\nseed {first}{others}".lstrip()

    def remarks(self) -> list[str]:
        """What the picture cannot show of each racer."""
        tracks, all_seeds = self.tracks, self.data["diverged_at"].values
        return [
            divergence(tracks.diverged_at[i, :1])
            or progress(self.data, racer.position)
            or ("" if inside(tracks.points[i, 0, -1], self.window) else "ends outside the picture")
            or (divergence(all_seeds[racer.position]) if len(tracks.seeds) > 1 else "")
            for i, racer in enumerate(self.racers)
        ]


def tracks(
    data: xr.Dataset, racers: Sequence[Racer], seed: int | None, coordinates: tuple[int, int]
) -> Tracks:
    """The points to draw, from one problem's data."""
    if "params" not in data:
        raise ValueError('This race kept no paths. Run it again with `race(..., keep="path")`.')
    if seed is not None:
        seeds = np.array([lookup.position(data, "seed", seed)])
    else:
        seeds = np.arange(min(data.sizes["seed"], _window.MOST_SEEDS if varies(data) else 1))
    runs = data.isel(config=[racer.position for racer in racers], seed=seeds)
    if is_graph := has_graph(data):
        points, names = _on_graph(runs), ("x", curve_metric(data, None))
    else:
        points, names = _plane(_window.paths_so_far(runs), coordinates)
    diverged_at, is_wild = runs["diverged_at"].values, _window.wild_runs(runs)
    return Tracks(points, diverged_at, is_wild, seeds, names, is_graph)


def has_graph(data: xr.Dataset) -> bool:
    return data.sizes["coordinate"] == 1 and data["params"].dtype.kind != "c"


def _on_graph(runs: xr.Dataset) -> np.ndarray:
    loss = _window.held(runs[curve_metric(runs, None)].values)
    return np.stack([_window.paths_so_far(runs)[..., 0], loss], axis=-1).astype(np.float64)


def _plane(params: np.ndarray, coordinates: tuple[int, int]) -> tuple[np.ndarray, tuple[str, str]]:
    """Two real coordinates of the parameters, and their names."""
    count = params.shape[-1]
    if count == 1 and params.dtype.kind == "c":
        z = params[..., 0].astype(np.complex128)
        return np.stack([z.real, z.imag], axis=-1), ("real part", "imaginary part")
    pair = np.asarray(coordinates)
    if (
        pair.shape != (2,)
        or pair.dtype.kind not in "iu"
        or not ((pair >= 0) & (pair < count)).all()
    ):
        raise ValueError(
            f"`coordinates` must be two whole numbers from 0 to {count - 1}, not {coordinates!r}."
        )
    across, up = ("xy"[i] if count == 2 else f"coordinate {i}" for i in pair)
    if params.dtype.kind == "c":
        across, up = f"real part of {across}", f"real part of {up}"
    return params[..., pair].real.astype(np.float64), (across, up)


def draw(scene: Scene, panels: bool, ax: Panels | None) -> Axes | np.ndarray:
    racers, tracks, window = scene.racers, scene.tracks, scene.window
    size = (4.7 * (scene.shape or 1.2) + 0.7, 5.4)
    canvas = Canvas(ax, len(racers), panels, size, scene.words)
    starts = np.unique(tracks.points[:, :, 0].reshape(-1, 2), axis=0)
    starts = starts[~np.isnan(starts).any(axis=1)]
    start: Any = START if len(starts) == 1 else START | {"markersize": 5}
    for i, axes in enumerate(canvas.axes):
        minima = prepare(axes, scene, slice(i, i + 1) if panels else slice(None))
        keys = [*axes.plot(*starts.T, **start), *minima]

    for i, (racer, axes) in enumerate(zip(racers, canvas.of_racer, strict=True)):
        runs = list(zip(tracks.points[i], tracks.is_wild[i], strict=True))
        others = [visible(*run, window) for run in runs[1:]]
        axes.add_collection(
            LineCollection(others, colors=racer.colour, linewidths=0.7, alpha=0.2, zorder=2),
            autolim=False,
        )
        Trail(axes, racer, tracks).show(*runs[0], tracks.diverged_at[i, 0] >= 0, window)

    xlabel, ylabel = tracks.names
    return canvas.finish(
        racers, scene.remarks(), title=scene.title(), xlabel=xlabel, ylabel=ylabel, keys=keys
    )


def prepare(ax: Axes, scene: Scene, racers: slice = slice(None)) -> list[Any]:
    """Draw the loss and its minima for some racers, and give the artists for a legend."""
    landscape, window = scene.landscape, scene.window
    ax.set(xlim=window[:, 0], ylim=window[:, 1], aspect="equal" if scene.shape else "auto")
    if landscape is None:
        if scene.tracks.is_graph:
            _ground.samples(ax, _met(scene))
        return []
    minima = landscape.minima
    if scene.tracks.is_graph:
        _ground.graph(ax, landscape)
        heights = np.interp(minima[:, 0], landscape.x, landscape.loss[0], np.nan, np.nan)
        minima = np.c_[minima, heights]
    else:
        paths = zip(scene.tracks.points[racers, 0], scene.tracks.is_wild[racers, 0], strict=True)
        covered = [_covered(visible(*path, window), window) for path in paths]
        _ground.contours(ax, landscape, np.vstack([minima, *covered]))
    minima = minima[inside(minima, window)]
    return ax.plot(*minima.T, **MINIMUM) if len(minima) else []


def _met(scene: Scene) -> np.ndarray:
    """Points of a graph from the whole race, whose other runs may have seen more of it."""
    data = scene.data.isel(seed=scene.tracks.seeds[:1])
    stride = -(-data["params"].size // _MOST_SAMPLES)
    points = _on_graph(data.isel(config=slice(None, None, stride))).reshape(-1, 2)
    return points[inside(points, scene.window)][-_MOST_SAMPLES:]


def _covered(path: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Points all along a path's line, within its long steps too."""
    path = path[:: 1 + len(path) // 500]
    points = np.vstack([path[-1:], *np.linspace(path[:-1], path[1:], 16)])
    return points[inside(points, window)]


class Trail:
    """One racer's path and the mark at its end, which can be shown again with other points."""

    def __init__(self, ax: Axes, racer: Racer, tracks: Tracks) -> None:
        self._racer = racer
        (self._line,) = ax.plot([], [], label=racer.name, **racer.line())
        if tracks.is_graph:  # Only the steps lie on the graph, and the lines between are hops.
            every = 1 + tracks.points.shape[2] // _MOST_HOPS_MARKED
            self._line.set(linewidth=1.2, marker=racer.marker, markersize=4, markevery=every)
        self._mark = end_mark(ax, zorder=6)
        self.artists = [self._line, self._mark]

    def show(self, path: np.ndarray, is_wild: bool, has_diverged: bool, window: np.ndarray) -> None:
        path = visible(path, is_wild, window)
        self._line.set(data=path.T, zorder=layer(path, window))
        is_seen = inside(path, window).any()
        self._mark.set_data(_last_point_within(path, window)[:, None] if is_seen else ([], []))
        self._mark.set(**self._racer.cross() if has_diverged else self._racer.dot())


def layer(path: np.ndarray, window: np.ndarray) -> float:
    """Paths that got less far lie on top, or on a valley floor the leader would hide them all."""
    progress = np.hypot(*(np.ptp(path, axis=0) / np.ptp(window, axis=0))) if len(path) else 0
    return 3 + 1 / (2 + progress)


def visible(path: np.ndarray, is_wild: bool, window: np.ndarray) -> np.ndarray:
    """A path's finite points. A wild one ends as it leaves, or it would scribble over the rest."""
    path = path[np.isfinite(path).all(axis=1)]
    within = inside(path, window)
    exits = np.flatnonzero(within[:-1] & ~within[1:])
    if not is_wild or (within.any() and not len(exits)):
        return path
    if not len(exits):
        return path[:0]
    path = path[: exits[0] + 2]
    return np.vstack([path[:-1], _last_point_within(path, window)])


def _last_point_within(path: np.ndarray, window: np.ndarray) -> np.ndarray:
    """The end of a path, or else the point at which it last crossed the window's edge."""
    within = np.flatnonzero(inside(path, window))
    if not len(within) or within[-1] == len(path) - 1:
        return np.clip(path[-1], *window)
    here, there = path[within[-1] : within[-1] + 2]
    edge = np.clip(there, *window)
    beyond = edge != there
    share = ((edge - here)[beyond] / (there - here)[beyond]).min()
    return np.clip(here + share * (there - here), *window)
