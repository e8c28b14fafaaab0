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
from jaxrace._result.ranking import ConfigChoice, curve_metric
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
from jaxrace.plot._words import Typesettable


class Plots(Typesettable):
    """Pictures of a race. Each returns its axes, or an array of them if it has several panels.

    These arguments mean the same wherever they appear:
        entries: A name or a list of names; by default all.
        config: By default each entry's best configuration is drawn. Values such as `{"b1": 0.9}`
            draw the best that has them, and labels of the `config` dimension draw just those.
        by: The metric that chooses the best, as in `Result.best`.
        problem: Which problem, if the race had several.
        bounds: The window on the plane: `(low, high)`, or one such pair for each axis. On the
            graph of a function of one coordinate, a single pair is for that coordinate.
        panels: Whether each configuration gets axes of its own.
        ax: Axes to draw on, one for each panel; by default a new figure.

    A new figure grows to hold its legend: beside the plot if that is narrow, and otherwise below.
    On your own axes it goes inside. Where it would take too much room it leaves out the
    hyperparameters; if it would still cover much of your axes, it goes below them, provided
    that the figure has a layout engine to make room.

    The first six entries have colours from Okabe and Ito's palette for colour-blind readers. The
    next six are dashed, and all twelve have their own marker. After that the colours return with
    other dashes and markers. All show on light and dark styles alike.
    """

    def __init__(
        self,
        data: xr.Dataset,
        landscape: Callable[[int, np.ndarray | None], Landscape | None],
        cost: Callable[[int, int], Cost],
    ) -> None:
        super().__init__(data["entry"].values)
        self._cost = cost
        self._data = data
        self._landscape = landscape

    def curves(
        self,
        entries: str | Iterable[str] | None = None,
        *,
        x: str = "step",
        metric: str | None = None,
        gap: float | str | None = None,
        band: tuple[float, float] | None = (0.1, 0.9),
        config: ConfigChoice = None,
        by: str | None = None,
        problem: ProblemChoice = None,
        panels: bool = False,
        ax: Panels | None = None,
    ) -> Axes | np.ndarray:
        """A metric against steps: the median over seeds, and a band between two quantiles.

        The axis is logarithmic for positive values that span more than a factor of ten, with a
        linear stretch down to zero if they reach it or span more than twelve decades. It is linear
        for values that are negative somewhere, lie in a narrow range, or are better when higher.

        Args:
            x: "step", "examples", "gradient_evaluations", or from `Result.costs` "flops" or
                "seconds". A count that differs by seed is drawn at its median.
            metric: What to draw, a watched value included; by default the one that ranks.
            gap: Draws how far the metric is from a value: a number, "best" for the best that any
                run of the race recorded at any step, or "minimum" for the loss at the problem's
                known minimum. That needs one or two coordinates, and a result that was not loaded.
            band: The two quantiles, or None for no band. One seed has none.
        """
        data = lookup.one_problem(self._data, problem)
        racers = _style.racers(data, entries, config, by)
        position, metric = lookup.problem_position(self._data, problem), curve_metric(data, metric)
        cost = functools.partial(self._cost, position)
        spent = [_curves.spent(data, racer, x, cost) for racer in racers]
        least = functools.partial(self._least_loss, position)
        origin = None if gap is None else _curves.Gap.of(data, metric, gap, least)
        return _curves.draw(data, racers, x, spent, metric, origin, band, panels, ax, self._words)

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

        Contours lie at round values, about evenly in the logarithm of the height above the lowest
        point, so they suit losses of any sign and range. With one coordinate, the loss is the
        second axis. Where paths share a valley floor, the one that got less far lies on top.

        Args:
            seed: The one seed to draw. By default the first, with up to 11 others drawn faintly.
            coordinates: The two to draw. Only a two-dimensional function has contours. A single
                complex parameter is drawn in its plane.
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

        Paths are always drawn in front of the surface, so the view is the one in which hills hide
        least of them. `view_init` on the returned axes turns it.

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

        The animation plays as a notebook cell's value, and `.save("race.gif")` writes it. It
        is a matplotlib `FuncAnimation`, so `plt.show()`, `to_jshtml()` and other writers work too,
        but they redraw the whole figure for each frame and are much slower.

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

        An entry that lacks the hyperparameter is a level line. A random sample of several is a
        cloud of at most 3,000 dots, with a line through the best of each group of neighbours.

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
                self._data, problem, entries, config, metric, hue, x, band, ax, self._words
            )
        data = lookup.one_problem(self._data, problem)
        scores = Scores(data, entries, config, metric, self._words)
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

        Cell edges lie halfway between the values, on whichever scale spaces those most evenly:
        linear, logarithmic, logarithmic with a place for zero, or one that spreads decays such as
        0.9, 0.99 and 0.999. Flags and other labels get a cell each. A random sample is drawn as
        dots; past 50,000 of them, as bins that show their best.

        Args:
            x, y: The hyperparameters; by default `learning_rate` and the first other swept one.
            metric: The score, as in `Result.leaderboard`.
            config: Values at which to hold further hyperparameters; by default each cell's best.
        """
        data = lookup.one_problem(self._data, problem)
        scores = Scores(data, entries, config, metric, self._words)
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
        configuration is the best over all the starts. The starts need not form a grid. They may
        also come from a factory swept over `x` and `y`, or, with `keep="path"`, from seeds that
        each draw their own.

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
        return _basins.draw(field, racers, minima, within, ax, self._words)

    def _least_loss(self, problem: int) -> float | None:
        """The loss at the best known minimum, if it can be sampled exactly there."""
        landscape = self._landscape(problem, None)
        minima = () if landscape is None else landscape.minima
        samples = [self._landscape(problem, np.array([point, point])) for point in minima]
        exact = [x.loss[0, 0] for x in samples if x is not None and x.x[0] == x.x[-1]]
        return float(min(exact)) if exact and np.isfinite(exact).all() else None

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
        position, landscape = lookup.problem_position(self._data, problem), None
        if tracks.is_graph:
            span = None if window is None else window[:, :1]
            landscape = self._landscape(position, span)
            if bounds is None or np.size(bounds) < 4:
                window = tracks.window(landscape, span)
        elif data.sizes["coordinate"] == 2 and tuple(coordinates) == (0, 1):
            landscape = self._landscape(position, window)
        window = tracks.window(landscape) if window is None else window
        return _paths.Scene(data, racers, tracks, landscape, window, self._words)
