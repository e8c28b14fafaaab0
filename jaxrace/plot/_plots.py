"""`result.plot`: the signatures and documentation of the pictures."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from jaxrace._result import lookup
from jaxrace._result.landscape import Landscape
from jaxrace._result.lookup import ProblemChoice
from jaxrace._result.names import Cost
from jaxrace._result.ranking import ConfigChoice
from jaxrace.plot import (
    _animation,
    _basins,
    _curves,
    _heatmap,
    _paths,
    _sensitivity,
    _style,
    _surface,
    _window,
)
from jaxrace.plot._scores import Scores
from jaxrace.plot._style import Panels


class Plots:
    """Pictures of a race. Each returns its axes, or an array of them if it has several panels.

    These arguments mean the same wherever they appear:
        entries: A name or a list of names; by default all.
        config: By default each entry's best configuration is drawn. Values such as `{"b1": 0.9}`
            draw the best that has them, and labels of the `config` dimension draw just those.
        by: The metric that chooses the best, as in `Result.best`.
        problem: Which problem, if the race had several.
        bounds: The window on the plane: `(low, high)`, or one such pair for each axis.
        panels: Whether each configuration gets axes of its own.
        ax: Axes to draw on, one for each panel; by default a new figure.
    """

    def __init__(
        self,
        data: xr.Dataset,
        landscape: Callable[[int, np.ndarray | None], Landscape | None],
        cost: Callable[[int, int], Cost],
    ) -> None:
        self._cost = cost
        self._data = data
        self._landscape = landscape

    def curves(
        self,
        entries: str | Iterable[str] | None = None,
        *,
        x: str = "step",
        metric: str | None = None,
        band: tuple[float, float] | None = (0.1, 0.9),
        config: ConfigChoice = None,
        by: str | None = None,
        problem: ProblemChoice = None,
        panels: bool = False,
        ax: Panels | None = None,
    ) -> Axes | np.ndarray:
        """A metric against steps: the median over seeds, and a band between two quantiles.

        Args:
            x: "step", "examples", "gradient_evaluations", or from `Result.costs` "flops" or
                "seconds".
            metric: What to draw, a watched value included; by default the one that ranks.
            band: The two quantiles, or None for no band.
        """
        data = lookup.one_problem(self._data, problem)
        racers = _style.racers(data, entries, config, by)
        cost = functools.partial(self._cost, lookup.problem_position(self._data, problem))
        spent = [_curves.spent(data, racer, x, cost) for racer in racers]
        return _curves.draw(data, racers, x, spent, metric, band, panels, ax)

    def paths(
        self,
        entries: str | Iterable[str] | None = None,
        *,
        seed: int | None = None,
        coordinates: tuple[int, int] = (0, 1),
        bounds: ArrayLike | None = None,
        config: ConfigChoice = None,
        by: str | None = None,
        problem: ProblemChoice = None,
        panels: bool = False,
        ax: Panels | None = None,
    ) -> Axes | np.ndarray:
        """The way that each entry took across the loss's contours. Needs `keep="path"`.

        Args:
            seed: The one seed to draw. By default the first, with a few others faintly behind it.
            coordinates: The two to draw. Only a two-dimensional function has contours.
        """
        scene = self._scene_of(entries, config, by, problem, seed, bounds, coordinates)
        return _paths.draw(scene, panels, ax)

    def surface(
        self,
        entries: str | Iterable[str] | None = None,
        *,
        seed: int | None = None,
        log: bool | None = None,
        bounds: ArrayLike | None = None,
        config: ConfigChoice = None,
        by: str | None = None,
        problem: ProblemChoice = None,
        panels: bool = False,
        ax: Panels | None = None,
    ) -> Axes | np.ndarray:
        """The paths over the loss as a surface. Needs `keep="path"`, and `ax` to be 3-D.

        Args:
            seed: The seed to draw; by default the first.
            log: Whether heights are logarithmic; by default, where steep walls would hide the rest.
        """
        scene = self._scene_of(entries, config, by, problem, self._one(seed), bounds)
        return _surface.draw(scene, log, panels, ax)

    def animate(
        self,
        entries: str | Iterable[str] | None = None,
        *,
        frames: int = 100,
        fps: float = 20,
        seed: int | None = None,
        coordinates: tuple[int, int] = (0, 1),
        bounds: ArrayLike | None = None,
        config: ConfigChoice = None,
        by: str | None = None,
        problem: ProblemChoice = None,
        ax: Panels | None = None,
    ) -> _animation.RaceAnimation:
        """The paths in motion beside their loss curves. Needs `keep="path"`.

        The animation plays as a notebook cell's value, and `.save("race.gif")` writes it.

        Args:
            frames: How many, at most one for each recorded step.
            fps: Frames a second.
            seed: The seed to draw; by default the first.
            coordinates: The two to draw.
            ax: Two axes, for the paths and for the curves.
        """
        scene = self._scene_of(entries, config, by, problem, self._one(seed), bounds, coordinates)
        return _animation.draw(scene, frames, fps, ax)

    def sensitivity(
        self,
        entries: str | Iterable[str] | None = None,
        x: str | None = None,
        *,
        hue: str | None = None,
        metric: str | None = None,
        band: tuple[float, float] | None = (0.1, 0.9),
        config: Mapping[str, Any] | None = None,
        problem: ProblemChoice = None,
        panels: bool = False,
        ax: Panels | None = None,
    ) -> Axes | np.ndarray:
        """The score against one hyperparameter, with the others at their best for each value.

        Args:
            x: The hyperparameter; by default `learning_rate`, or else the first that is swept.
            hue: A swept argument of the problem, or of the entries. Each of its values gets a
                line, and each entry a panel.
            metric: The score, as in `Result.leaderboard`.
            band: Two quantiles over seeds, or None for no band.
            config: Values at which to hold other hyperparameters, such as `{"b1": 0.9}`.
        """
        if hue is not None:
            return _sensitivity.draw_by(
                self._data, problem, entries, config, metric, hue, x, band, ax
            )
        data = lookup.one_problem(self._data, problem)
        scores = Scores(data, entries, config, metric)
        return _sensitivity.draw(data, scores, x, band, panels, ax)

    def heatmap(
        self,
        entries: str | Iterable[str] | None = None,
        x: str | None = None,
        y: str | None = None,
        *,
        metric: str | None = None,
        config: Mapping[str, Any] | None = None,
        problem: ProblemChoice = None,
        ax: Panels | None = None,
    ) -> Axes | np.ndarray:
        """The score against two hyperparameters, in a panel for each entry that sweeps both.

        Args:
            x, y: The hyperparameters; by default `learning_rate` and the first other swept one.
            metric: The score, as in `Result.leaderboard`.
            config: Values at which to hold further hyperparameters; by default each cell's best.
        """
        data = lookup.one_problem(self._data, problem)
        scores = Scores(data, entries, config, metric)
        return _heatmap.draw(data, scores, x, y, entries is not None, ax)

    def basins(
        self,
        entries: str | Iterable[str] | None = None,
        *,
        minima: ArrayLike | None = None,
        within: float | None = None,
        seed: int | None = None,
        config: ConfigChoice = None,
        by: str | None = None,
        problem: str | int | None = None,
        ax: Panels | None = None,
    ) -> Axes | np.ndarray:
        """Which minimum each start leads to, in a panel for each entry.

        It needs `sweep(problem_factory, start=axis(points))` and `keep="final"`. An entry's best
        configuration is the best over all the starts.

        Args:
            minima: A list of `(x, y)`; by default the problem's own.
            within: How near a minimum a run must end; by default 2% of the width of the starts.
            seed: The seed to draw; by default the first.
            problem: The name of the sweep, if the race had a dict of problems.
        """
        field = _basins.field(self._data, problem, seed)
        racers = _style.racers(field.data, entries, config, by)
        if minima is None:
            landscape = self._landscape(field.first_problem, None)
            minima = [] if landscape is None else landscape.minima
        return _basins.draw(field, racers, minima, within, ax)

    def _one(self, seed: int | None) -> int:
        return self._data["seed"].values[0] if seed is None else seed

    def _scene_of(
        self,
        entries: str | Iterable[str] | None = None,
        config: ConfigChoice = None,
        by: str | None = None,
        problem: ProblemChoice = None,
        seed: int | None = None,
        bounds: ArrayLike | None = None,
        coordinates: tuple[int, int] = (0, 1),
    ) -> _paths.Scene:
        data, window = lookup.one_problem(self._data, problem), _window.from_bounds(bounds)
        racers = _style.racers(data, entries, config, by)
        tracks = _paths.tracks(data, racers, seed, coordinates)
        landscape = None
        if data.sizes["coordinate"] == 2 and tuple(coordinates) == (0, 1):
            landscape = self._landscape(lookup.problem_position(self._data, problem), window)
        window = tracks.window(landscape) if window is None else window
        return _paths.Scene(data, racers, tracks, landscape, window)
