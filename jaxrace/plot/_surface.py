"""Paths over the loss as a surface in three dimensions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.colors import LightSource, LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator

from jaxrace._result.landscape import Landscape
from jaxrace.plot import _paths
from jaxrace.plot._ground import Relief, level_text
from jaxrace.plot._paths import Scene, Tracks
from jaxrace.plot._style import Canvas, Racer
from jaxrace.plot._window import inside

Heights = Callable[[Any], np.ndarray]

_FACETS = 60
_SHADES = LinearSegmentedColormap.from_list("surface", ["#ffffff", "#b4c2d6"])
# A surface whose top is this many times its median height is all wall and floor if drawn to scale.
_STEEP = 6.0
_TALL = 0.45  # The box's height over its width.
# Elevations and azimuths, the most usual first.
_VIEWS = [(up, turn) for up in (40, 50, 60) for turn in (-60, -120, -30, -150, 30, 60, 120, 150)]


def draw(scene: Scene, log: bool | None, panels: bool, ax: Any) -> Any:
    data, racers, tracks, landscape, window, words = scene
    if landscape is None or tracks.is_graph:
        raise ValueError(
            "Only a function of two real coordinates has a surface, and a file holds those of at "
            "most 36 problems. `paths` draws any two coordinates without one."
        )
    landscape = _cropped(landscape, window)
    finite = landscape.loss[np.isfinite(landscape.loss)].astype(np.float64)
    if not len(finite):
        raise ValueError("The loss is not finite anywhere in this window, so it has no surface.")
    least, most = finite.min(), finite.max()
    is_steep = most - least > _STEEP * (np.median(finite) - least)
    relief = Relief.of(landscape, floor=0.12) if (is_steep if log is None else log) else None

    def heights(loss: Any) -> np.ndarray:
        loss = np.where(np.isfinite(loss), np.clip(loss, least, most), np.nan)
        return loss if relief is None else np.ma.filled(relief.height(loss), np.nan)

    canvas = Canvas(ax, len(racers), panels, (6.6, 5.6), words, projection="3d")
    losses = data["loss"].values[[racer.position for racer in racers], tracks.seeds[0]]
    view = _clearest_view(tracks.points[:, 0], landscape, heights(landscape.loss))
    all_axes: Any = canvas.axes
    for axes in all_axes:
        keys = _draw_surface(axes, landscape, heights)
        if relief is not None:
            ticks = relief.levels(3)
            axes.set_zticks(heights(ticks), list(map(level_text, ticks)))
        axes.set_zlabel(
            words("loss" if relief is None else "loss (log scale)"), labelpad=8, **words.style
        )
        axes.view_init(*view)
        axes.set_box_aspect((1, 1, _TALL), zoom=0.82 if panels else 0.97)
        if inside(start := tracks.points[0, 0, 0], window):
            keys = [*axes.plot(*start, heights(losses[0, 0]), **_paths.START), *keys]
    for i, (racer, axes) in enumerate(zip(racers, canvas.of_racer, strict=True)):
        _draw_path(axes, racer, tracks, i, heights(losses[i]), window)

    remarks, title = scene.remarks(), scene.title()
    return canvas.finish(racers, remarks, title=title, xlabel="x", ylabel="y", keys=keys)


def _cropped(landscape: Landscape, window: np.ndarray) -> Landscape:
    """Three-dimensional axes draw what lies beyond their limits, so that must be cut off."""
    x, y = (
        (along >= low) & (along <= high)
        for along, (low, high) in zip(landscape[:2], window.T, strict=True)
    )
    if min(x.sum(), y.sum()) < 2:
        raise ValueError("The surface that was saved with this result does not cover `bounds`.")
    minima = landscape.minima[inside(landscape.minima, window)]
    return Landscape(landscape.x[x], landscape.y[y], landscape.loss[np.ix_(y, x)], minima)


def _draw_surface(ax: Any, landscape: Landscape, heights: Heights) -> list[Any]:
    # Sorting by depth would put the whole surface before or behind each path.
    ax.computed_zorder = False
    rows, columns = (
        np.unique(np.linspace(0, size - 1, _FACETS + 1).round().astype(int))
        for size in landscape.loss.shape
    )
    height = heights(landscape.loss)
    z = height[np.ix_(rows, columns)]
    x, y = np.meshgrid(landscape.x[columns], landscape.y[rows])
    low, high = np.nanmin(height), np.nanmax(height)
    high = high if high > low else low + 1
    share = np.nan_to_num((z - low) / (high - low))
    lit = LightSource(300, 55).hillshade(share, vert_exag=_FACETS / 2)
    colours = _SHADES(share)
    colours[..., :3] *= 0.72 + 0.28 * lit[..., None]
    mesh = ax.plot_surface(x, y, z, facecolors=colours, rstride=1, cstride=1, shade=False, zorder=1)
    mesh.set(edgecolor="#7c8896", linewidth=0.2)
    ax.set(xlim=landscape.window[:, 0], ylim=landscape.window[:, 1], zlim=(low, high))
    ax.grid(False)
    for axis in (ax.xaxis, ax.yaxis, ax.zaxis):
        axis.set_pane_color((0.97, 0.97, 0.98, 1))
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.line.set_color("#777777")
    if not len(landscape.minima):
        return []
    nearest = [
        np.abs(along[:, None] - place).argmin(axis=0)
        for along, place in zip(landscape[:2], landscape.minima.T, strict=True)
    ]
    return ax.plot(*landscape.minima.T, height[nearest[1], nearest[0]], **_paths.MINIMUM)


def _draw_path(
    ax: Any, racer: Racer, tracks: Tracks, index: int, heights: np.ndarray, window: np.ndarray
) -> None:
    points = tracks.points[index, 0]
    shown = inside(points, window) & np.isfinite(heights)
    if tracks.is_wild[index, 0]:
        shown &= np.cumsum(~shown & np.maximum.accumulate(shown)) == 0
    path = np.where(shown[:, None], np.column_stack([points, heights]), np.nan)
    ax.plot(*path.T, label=racer.name, zorder=_paths.layer(points[shown], window), **racer.line())
    if shown.any():
        mark = racer.cross() if tracks.diverged_at[index, 0] >= 0 else racer.dot()
        ax.plot(*path[shown][-1], linestyle="", zorder=6, **mark)


def _clearest_view(paths: np.ndarray, landscape: Landscape, height: np.ndarray) -> tuple[int, int]:
    """The view in which hills hide least of the paths. They are drawn on top, hidden or not."""
    window, last = landscape.window, np.array(height.shape[::-1]) - 1
    points = paths[:, :: -(-paths.shape[1] // 100)].reshape(-1, 2)
    points = (points[inside(points, window)] - window[0]) / np.ptp(window, axis=0)
    # Each place counts once, however long a run stayed there.
    points = np.unique(points.round(2), axis=0)
    ground = _TALL * (height - np.nanmin(height)) / (np.nanmax(height) - np.nanmin(height) or 1)
    distances = np.linspace(0, 1, 50)[:, None]

    def hidden(view: tuple[int, int]) -> float:
        elevation, azimuth = np.radians(view)
        rays = points + distances[..., None] * [np.cos(azimuth), np.sin(azimuth)]
        column, row = np.moveaxis((rays.clip(0, 1) * last).round().astype(int), -1, 0)
        below = ground[row, column]
        is_blocked = below > below[0] + distances * np.tan(elevation) + 0.01
        is_over_ground = ((rays >= 0) & (rays <= 1)).all(axis=-1)
        return round(10 * (is_blocked & is_over_ground).any(axis=0).sum() / (len(points) or 1))

    return min(_VIEWS, key=hidden)
