"""Paths across the contours of a loss: which runs, in which coordinates, and how they look."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import BoundaryNorm, LinearSegmentedColormap

from jaxrace._result import lookup
from jaxrace._result.landscape import Landscape
from jaxrace.plot import _window
from jaxrace.plot._style import Canvas, Panels, Racer, divergence, progress, subject, varies
from jaxrace.plot._window import inside

_LEVELS = 14
# Pale and grey, so that every entry's colour stands out against it.
_SHADES = LinearSegmentedColormap.from_list("landscape", ["#ffffff", "#c3cad3"])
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

    def window(self, landscape: Landscape | None) -> np.ndarray:
        if landscape is not None:
            return landscape.window
        paths = self.points.reshape(-1, *self.points.shape[2:])
        return _window.around(paths, self.is_wild.ravel(), np.empty((0, 2)))


class Scene(NamedTuple):
    """All that a picture of paths shows."""

    data: xr.Dataset
    racers: Sequence[Racer]
    tracks: Tracks
    landscape: Landscape | None
    window: np.ndarray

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
    points, names = _plane(_window.paths_so_far(runs), coordinates)
    return Tracks(points, runs["diverged_at"].values, _window.wild_runs(runs), seeds, names)


def _plane(params: np.ndarray, coordinates: tuple[int, int]) -> tuple[np.ndarray, tuple[str, str]]:
    """Two real coordinates of the parameters, and their names."""
    count = params.shape[-1]
    if count == 1 and params.dtype.kind == "c":
        z = params[..., 0].astype(np.complex128)
        return np.stack([z.real, z.imag], axis=-1), ("real part", "imaginary part")
    if count == 1:
        raise ValueError("A path needs two coordinates, and this problem has one. Try `curves`.")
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
    _, racers, tracks, landscape, window = scene
    canvas = Canvas(ax, len(racers), panels, size=(4.7 * (shape(window) or 1.2) + 0.7, 5.4))
    starts = np.unique(tracks.points[:, :, 0].reshape(-1, 2), axis=0)
    starts = starts[~np.isnan(starts).any(axis=1)]
    for axes in canvas.axes:
        keys = prepare(axes, landscape, window)
        size: Any = {} if len(starts) == 1 else {"markersize": 5}
        keys = [*axes.plot(*starts.T, **START | size), *keys]

    for i, (racer, axes) in enumerate(zip(racers, canvas.of_racer, strict=True)):
        runs = list(zip(tracks.points[i], tracks.is_wild[i], strict=True))
        others = [visible(*run, window) for run in runs[1:]]
        axes.add_collection(
            LineCollection(others, colors=racer.colour, linewidths=0.7, alpha=0.2, zorder=2),
            autolim=False,
        )
        Trail(axes, racer).show(*runs[0], tracks.diverged_at[i, 0] >= 0, window)

    xlabel, ylabel = tracks.names
    return canvas.finish(
        racers, scene.remarks(), title=scene.title(), xlabel=xlabel, ylabel=ylabel, keys=keys
    )


def shape(window: np.ndarray) -> float | None:
    """The window's width over its height, if it can be drawn to scale."""
    width, height = window[1] - window[0]
    return width / height if 0.5 <= width / height <= 2 else None


def prepare(ax: Axes, landscape: Landscape | None, window: np.ndarray) -> list[Any]:
    """Draw contours and minima, and return the artists that belong in a legend."""
    ax.set(xlim=window[:, 0], ylim=window[:, 1], aspect="equal" if shape(window) else "auto")
    if landscape is None:
        return []
    if (relief := Relief.of(landscape)) is not None:
        height = relief.height(landscape.loss)
        levels = np.linspace(height.min(), height.max(), _LEVELS + 1)
        grid = (landscape.x, landscape.y, height, levels)
        ax.contourf(*grid, cmap=_SHADES, norm=BoundaryNorm(levels, _SHADES.N), zorder=0)
        ax.contour(*grid, colors="#8b95a1", linewidths=0.4, linestyles="solid", zorder=1)
    minima = landscape.minima[inside(landscape.minima, window)]
    return ax.plot(*minima.T, **MINIMUM) if len(minima) else []


class Relief(NamedTuple):
    """Heights as log(loss - floor), which suits any sign and any range of the loss."""

    least: float
    # Keeps levels from crowding round the one grid point that happens to lie nearest a minimum.
    offset: float

    @classmethod
    def of(cls, landscape: Landscape, floor: float = 0.02) -> "Relief | None":
        """None if it is flat or nowhere finite. `floor` is the share that is kept near level."""
        loss = landscape.loss[np.isfinite(landscape.loss)].astype(np.float64)
        gaps = loss - loss.min(initial=np.inf)
        if not gaps.any():
            return None
        return cls(float(loss.min()), float(np.quantile(gaps[gaps > 0], floor)))

    def height(self, loss: Any) -> np.ma.MaskedArray:
        gap = np.ma.masked_invalid(np.asarray(loss, np.float64)) - self.least
        return np.ma.log(np.ma.maximum(gap, 0) + self.offset)


class Trail:
    """One racer's path and the mark at its end, which can be shown again with other points."""

    def __init__(self, ax: Axes, racer: Racer) -> None:
        self._racer = racer
        (self._line,) = ax.plot([], [], label=racer.name, **racer.line())
        (self._mark,) = ax.plot([], [], linestyle="", clip_on=False, zorder=6)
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
