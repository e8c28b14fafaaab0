"""Paths beside their loss curves, redrawn quickly for animations and for sliders."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.figure import Figure
from PIL import Image

from jaxrace.plot import _curves, _paths
from jaxrace.plot._scales import Axis
from jaxrace.plot._scene import Scene, Tracks
from jaxrace.plot._style import Racer
from jaxrace.stats import _choice as choice
from jaxrace.stats._choice import curve_metric


class Plane:
    """The contours, and one seed's paths across them."""

    def __init__(self, ax: Axes, scene: Scene) -> None:
        self._window = scene.window
        minima = _paths.prepare(ax, scene.landscape, scene.window)
        ax.set(xlabel=scene.tracks.names[0], ylabel=scene.tracks.names[1])
        (self._start,) = ax.plot([], [], **_paths.START)
        self._trails = [_paths.Trail(ax, racer) for racer in scene.racers]
        self.keys = [self._start, *minima]
        self.moving = [*self.keys, *(artist for t in self._trails for artist in t.artists)]

    def show(self, tracks: Tracks, steps: np.ndarray) -> None:
        """The race as far as the last of `steps`."""
        self._start.set_data(tracks.points[0, 0, :1].T)
        for i, trail in enumerate(self._trails):
            has_diverged = 0 <= tracks.diverged_at[i, 0] <= steps[-1]
            path = tracks.points[i, 0, : len(steps)]
            trail.show(path, tracks.is_wild[i, 0], has_diverged, self._window)


class Chart:
    """One seed's curves of the metric that ranks."""

    def __init__(self, ax: Axes, racers: Sequence[Racer]) -> None:
        self._ax, self._racers = ax, racers
        self._curves = [_curves.Curve(ax, racer) for racer in racers]
        self._axis = Axis("", {}, 0, 0)
        self.moving = [artist for curve in self._curves for artist in curve.artists]

    def load(self, data: xr.Dataset, seed: int) -> bool:
        """Take a race's values, and say whether they needed other axes."""
        metric = curve_metric(data, None)
        self.values = data[metric].values[[racer.position for racer in self._racers], seed]
        axis = _curves.fit_axis(data, metric, choice.sign(data, metric) * self.values[:, None])
        if self._still_fits(axis):
            return False
        self._axis = axis
        _curves.prepare(self._ax, data["step"].values, axis)
        self._ax.set_xlabel("step")
        self._ax.set_ylabel(metric, parse_math=False)
        return True

    def show(self, steps: np.ndarray) -> None:
        for curve, values in zip(self._curves, self.values, strict=True):
            curve.show(steps, values[: len(steps)], self._axis)

    def _still_fits(self, new: Axis) -> bool:
        """Axes that changed at every move would make two moves hard to compare."""
        if new.scale != self._axis.scale or new.options != self._axis.options:
            return False
        ends = np.array([self._axis.bottom, new.bottom, new.top, self._axis.top])
        low, bottom, top, high = self._ax.yaxis.get_transform().transform(ends)
        slack = 0.04 * (top - bottom)  # less than the margin that `new` includes
        return bool(low <= bottom + slack and top - slack <= high < low + 2 * (top - bottom))


class Camera:
    """Takes pictures of a figure, drawing again only the artists that move."""

    def __init__(self, figure: Figure, moving: Sequence[Artist]) -> None:
        self._figure, self._moving = figure, moving
        self._renderer = RendererAgg(int(figure.bbox.width), int(figure.bbox.height), figure.dpi)
        self._backdrop: Any = None

    def set_backdrop(self, changing: Axes | None = None) -> None:
        """Draw all that stands still. Later calls with the same `changing` draw only those axes."""
        for artist in self._moving:
            artist.set_visible(False)
        if changing is None or self._backdrop is None:
            self._draw_all_but(changing)
        if changing is not None:
            self._renderer.restore_region(self._rest)
            changing.draw(self._renderer)
        self._backdrop = self._renderer.copy_from_bbox(self._figure.bbox)
        for artist in self._moving:
            artist.set_visible(True)

    def take(self) -> Image.Image:
        self._renderer.restore_region(self._backdrop)
        for artist in sorted(self._moving, key=Artist.get_zorder):
            artist.draw(self._renderer)
        return Image.fromarray(np.asarray(self._renderer.buffer_rgba())).convert("RGB")

    def _draw_all_but(self, axes: Axes | None) -> None:
        if axes is not None:
            axes.set_visible(False)
        self._renderer.clear()
        self._figure.draw(self._renderer)
        self._rest = self._renderer.copy_from_bbox(self._figure.bbox)
        if axes is not None:
            axes.set_visible(True)
