"""Paths beside their curves, redrawn quickly: as an animation, and for sliders."""

import base64
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.animation import FuncAnimation, PillowWriter
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.figure import Figure
from PIL import Image

from jaxrace._arguments import whole_number
from jaxrace._result import ranking
from jaxrace._result.files import write_atomically
from jaxrace._result.ranking import curve_metric
from jaxrace._values import counted
from jaxrace.plot import _curves, _legends, _paths, _style
from jaxrace.plot._paths import Scene, Tracks
from jaxrace.plot._scales import Axis
from jaxrace.plot._style import Racer, legend_of, new_figure
from jaxrace.plot._words import AS_WRITTEN, Words

_PAUSE_MS = 1500  # on the last frame, before the GIF starts again
_MOST_FPS = 50  # Browsers slow down a GIF that asks for more.

_DPI = 100


class Plane:
    """The contours, and one seed's paths across them."""

    def __init__(self, ax: Axes, scene: Scene) -> None:
        self._window = scene.window
        minima = _paths.prepare(ax, scene)
        words, (across, up) = scene.words, scene.tracks.names
        ax.set_xlabel(words(across), **words.style)
        ax.set_ylabel(words(up), **words.style)
        (self._start,) = ax.plot([], [], **_paths.START)
        self._trails = [_paths.Trail(ax, racer, scene.tracks) for racer in scene.racers]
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

    def __init__(self, ax: Axes, racers: Sequence[Racer], words: Words = AS_WRITTEN) -> None:
        self._ax, self._racers, self._words = ax, racers, words
        self._curves = [_curves.Curve(ax, racer) for racer in racers]
        self._axis = Axis("", {}, 0, 0)
        self.moving = [artist for curve in self._curves for artist in curve.artists]

    def load(self, data: xr.Dataset, seed: int) -> bool:
        """Take a race's values, and say whether they needed other axes."""
        metric = curve_metric(data, None)
        self.values = data[metric].values[[racer.position for racer in self._racers], seed]
        sign = ranking.sign(data, metric)
        axis = _curves.fit_axis(data, metric, sign * self.values[:, None], sign)
        if self._still_fits(axis):
            return False
        self._axis = axis
        _curves.prepare(self._ax, data["step"].values, axis)
        self._ax.set_xlabel(self._words("step"), **self._words.style)
        self._ax.set_ylabel(self._words(metric), **self._words.style)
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
        self._renderer = RendererAgg(*figure.canvas.get_width_height(physical=True), figure.dpi)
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


def draw(scene: Scene, frames: int, fps: float, ax: Any) -> "RaceAnimation":
    data, racers, tracks, _, _, words = scene
    steps = data["step"].values
    moments = np.linspace(steps[-1], steps[0], whole_number("frames", frames))
    stops = np.unique(np.searchsorted(steps, moments.round()))
    _check_fps(fps)
    if ax is None:
        figure = new_figure((4.2 * (scene.shape or 1.2) + 6.0, 4.8))
        left, right = figure.subplots(1, 2, width_ratios=[scene.shape or 1.2, 1.05])
    elif np.shape(ax) == (2,) and all(isinstance(axes, Axes) for axes in ax):
        left, right = ax
    else:
        raise ValueError("`ax` must hold 2 matplotlib Axes here: for the paths and for the curves.")

    plane, chart = Plane(left, scene), Chart(right, racers, words)
    chart.load(data, tracks.seeds[0])
    left.set_title(words(scene.title().replace("\n", ", ")), **words.style)
    clock = right.set_title(" ", y=1, **words.style)
    legend = legend_of(racers, scene.remarks(), plane.keys, words)
    if ax is None:
        _legends.under_panels(figure, legend)
    else:
        _legends.within(right, legend)
    moving = [*plane.moving, *chart.moving, clock]

    def show(stop: int) -> list[Artist]:
        plane.show(tracks, steps[: stop + 1])
        chart.show(steps[: stop + 1])
        clock.set_text(words(f"step {steps[stop]:,}"))
        return moving

    return RaceAnimation(left.get_figure(root=True), show, stops.tolist(), fps)


class RaceAnimation(FuncAnimation):
    """A matplotlib animation that plays in a notebook, and writes GIFs quickly.

    matplotlib's writers draw the whole figure for every frame. GIFs made here draw only what moves.

    Attributes:
        figure: Until it plays, it shows the end of the race.
    """

    def __init__(
        self, figure: Any, show: Callable[[int], list[Artist]], stops: list[int], fps: float
    ) -> None:
        self.figure, self._show, self._stops, self._fps = figure, show, stops, fps
        self._moving = show(stops[-1])
        super().__init__(
            figure,
            show,
            stops,
            init_func=lambda: show(stops[-1]),
            interval=1000 / fps,
            repeat_delay=_PAUSE_MS,
        )
        # Else matplotlib warns of an animation that it never drew, which a GIF made here is.
        self._draw_was_started = True

    def save(
        self,
        filename: Any,
        writer: Any = None,
        fps: Any = None,
        dpi: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Write a GIF, which needs no other program, or anything that matplotlib's `save` can."""
        is_pillow = writer in (None, "pillow") or type(writer) is PillowWriter
        if is_pillow and Path(filename).suffix.lower() == ".gif" and not (args or kwargs):
            write_atomically(filename, self._as_gif(getattr(writer, "fps", fps), dpi))
        else:
            super().save(filename, writer, fps, dpi, *args, **kwargs)

    def __repr__(self) -> str:
        return f"RaceAnimation({counted(len(self._stops), 'frame')})"

    def _repr_html_(self) -> str:
        encoded = base64.b64encode(self._as_gif(None, None)).decode()
        plt.close(self.figure)  # Else a notebook shows a still picture under the moving one.
        return f'<img src="data:image/gif;base64,{encoded}" alt="The race in motion">'

    def _as_gif(self, fps: float | None, dpi: Any) -> bytes:
        fps, own_dpi = _check_fps(self._fps if fps is None else fps), self.figure.dpi
        try:
            self.figure.dpi = own_dpi if dpi in (None, "figure") else dpi
            camera = Camera(self.figure, self._moving)
            self._show(self._stops[-1])
            camera.set_backdrop()
            # One palette for all, or colours would flicker. The last frame has them all.
            reduce = _colour_reduction(camera.take())
            frames = []
            for stop in self._stops:
                self._show(stop)
                frames.append(reduce(camera.take()))
        finally:
            self.figure.dpi = own_dpi
        durations = [1000 / fps] * (len(frames) - 1) + [_PAUSE_MS]
        file = io.BytesIO()
        frames[0].save(
            file, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0
        )
        return file.getvalue()


def _colour_reduction(example: Image.Image) -> Callable[[Image.Image], Image.Image]:
    """To 255 colours: the commonest exactly, so that flat areas get no tint, and a spread."""
    counts: Any = example.getcolors(example.width * example.height)
    common = [part for _, colour in sorted(counts, reverse=True)[:64] for part in colour]
    spread = (example.quantize(191, Image.Quantize.MAXCOVERAGE).getpalette() or [])[: 3 * 191]
    # Pillow looks colours up by their top six bits, and would turn white into a pale grey.
    keys = Image.new("P", (1, 1))
    keys.putpalette([*(part & 0b11111100 for part in common), *spread])

    def reduce(picture: Image.Image) -> Image.Image:
        reduced = picture.quantize(palette=keys, dither=Image.Dither.NONE)
        reduced.putpalette([*common, *spread])
        return reduced

    return reduce


def _check_fps(fps: Any) -> float:
    if not (isinstance(fps, int | float) and 0 < fps <= _MOST_FPS):
        raise ValueError(f"`fps` must be above 0 and at most {_MOST_FPS}, not {fps!r}.")
    return fps


class LivePicture:
    """Curves, beside the paths if there is a `scene`. Its contours and window never change."""

    def __init__(self, data: xr.Dataset, scene: Scene | None) -> None:
        self.racers = _style.racers(data, None, None, None)
        shape = 0 if scene is None else scene.shape or 1.2
        # pyplot is not told of this figure, or a notebook would show it a second time.
        figure = Figure((3.6 * shape + 5.8, 4.1), _DPI, layout="constrained")
        self._plane = None
        if scene is None:
            self._right = figure.add_subplot()
        else:
            left, self._right = figure.subplots(1, 2, width_ratios=[shape, 1.3])
            self._plane = Plane(left, scene)
        self._chart = Chart(self._right, self.racers)
        self._chart.load(data, 0)
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        # Leave room for the widest tick labels that a later race may bring, and a cross on top.
        box: Any = self._right.get_position()
        spare = 0.3 / figure.get_figwidth()
        self._right.set_position((box.x0 + spare, box.y0, box.width - spare, 0.97 * box.height))
        moving = [*(self._plane.moving if self._plane else ()), *self._chart.moving]
        self._camera = Camera(figure, moving)
        self._camera.set_backdrop(self._right)

    def png(self, data: xr.Dataset) -> bytes:
        """The picture of one problem's data, with one configuration for each entry."""
        steps = data["step"].values
        if self._chart.load(data, 0):
            self._camera.set_backdrop(self._right)
        self._chart.show(steps)
        if self._plane is not None:
            self._plane.show(_paths.tracks(data, self.racers, None, (0, 1)), steps)
        file = io.BytesIO()
        self._camera.take().save(file, "PNG", compress_level=1)
        return file.getvalue()

    def outcomes(self, data: xr.Dataset) -> list[str]:
        """How each entry ended in the last picture, in words."""
        return [
            _style.divergence(steps) or f"{self._right.get_ylabel()} {values[-1]:.3g}"
            for steps, values in zip(data["diverged_at"].values, self._chart.values, strict=True)
        ]
