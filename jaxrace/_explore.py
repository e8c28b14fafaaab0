"""`explore`: sliders that run a race again and redraw it."""

import dataclasses
import html
import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrace import _options
from jaxrace._arguments import as_real
from jaxrace._race import race
from jaxrace._result import lookup
from jaxrace._result.display import NOT_MATH
from jaxrace._result.result import Result
from jaxrace._sweep import Distribution, Sweep, axis, fixed, given, sweep
from jaxrace._tuning.options import Entries, as_entries
from jaxrace._values import cell, distinct_labels, to_python
from jaxrace.plot._animation import LivePicture
from jaxrace.problems import Problem
from jaxrace.problems._noise import Replay
from jaxrace.problems._points import as_array

if TYPE_CHECKING:
    from ipywidgets import VBox

_STOPS = 200
_WIDTH = "305px"
_RATE_REACH = 100
_NOISES = [0.0, *(float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 2, 5))]
# Sliders that explore adds. A factory's arguments have no spaces, so the names cannot clash.
_X, _Y, _START, _NOISE = "start x", "start y", "start point", "noise level"


def explore(
    problem: Problem | Sweep, entries: Entries, *, steps: int = 200, seed: int = 0
) -> "VBox":
    """A notebook widget whose sliders run the race again and redraw it. Needs ipywidgets.

    Every swept argument gets a slider over its grid or its distribution, and a constant
    `learning_rate` one that reaches a hundred times either way. A function also gets one for its
    noise and, in one or two dimensions, for its start. Moving them compiles nothing, unless the
    argument cannot be traced, as a flag cannot: that compiles once for each value. A move of the
    problem's own arguments draws the contours anew, which takes longer.

    Args:
        problem: A `Problem`, or a sweep of one.
        entries: As for `race`. A finished optimizer races along, with no sliders.
        steps: The length of the race.
        seed: The one seed that is run.

    Returns:
        An `ipywidgets.VBox`. Its `result` is the race on show, and `sliders[entry][argument]` are
        its controls, with the problem's under `sliders[None]`.
    """
    try:
        widgets = importlib.import_module("ipywidgets")
    except ImportError as error:
        raise ImportError("explore needs ipywidgets: pip install ipywidgets.") from error
    if isinstance(problem, Mapping):
        raise TypeError("explore shows one problem at a time. Pass a Problem, or a sweep of one.")
    return _Explorer(widgets, problem, entries, steps, seed).box


class _Explorer:
    """Runs the race at the sliders' values, and shows it."""

    def __init__(
        self, widgets: ModuleType, problem: Problem | Sweep, entries: Entries, steps: int, seed: int
    ) -> None:
        self._steps, self._seed = steps, seed
        # Sliders move long after the caller's `with jax.enable_x64(...)` has ended.
        self._is_x64 = jax.dtypes.result_type(float) == np.float64
        self._problem = _ProblemDials(widgets, problem)
        self._entries = {name: _Dials(widgets, each) for name, each in as_entries(entries).items()}
        self._image = widgets.Image(layout={"max_width": "100%", "align_self": "flex-start"})
        self._message = widgets.HTML()
        self._headings = [widgets.HTML() for _ in self._entries]
        self.box = widgets.VBox()
        self._show(self._race(), is_new_function=True)

        owners: dict[Any, _Dials] = {None: self._problem, **self._entries}
        self.box.sliders = {owner: dials.sliders for owner, dials in owners.items()}
        headings = [widgets.HTML(_as_html(self._problem.name)), *self._headings]
        cards = []
        for heading, dials in zip(headings, owners.values(), strict=True):
            for slider in dials.sliders.values():
                slider.observe(self._move, "value")
            controls = [heading, *dials.sliders.values()]
            cards.append(widgets.VBox(controls, layout={"margin": "0 8px 6px 0", "width": _WIDTH}))
        desk = widgets.HBox(cards, layout={"flex_flow": "row wrap"})
        self.box.children = [self._image, self._message, desk]

    def _move(self, change: Any) -> None:
        try:
            result = self._race()
        except ValueError as error:  # A callback's error would go to a log that nobody reads.
            self._message.value = _as_html("No race here:", str(error))
            return
        self._message.value = ""
        self._show(result, is_new_function=self._problem.changes_function(change.owner))

    def _race(self) -> Result:
        entries = {name: dials.sweep() for name, dials in self._entries.items()}
        with jax.enable_x64(self._is_x64):
            return race(
                self._problem.sweep(),
                entries,
                steps=self._steps,
                seeds=[self._seed],
                progress=False,
            )

    def _show(self, result: Result, is_new_function: bool) -> None:
        data = lookup.one_problem(result.data, None)
        if is_new_function:
            has_paths = self._problem.is_function and data.sizes.get("coordinate") == 1
            has_paths = has_paths or data.sizes.get("coordinate") == 2
            scene = result.plot._scene_of() if has_paths else None
            self._picture = LivePicture(data, scene)
            if scene is not None:
                self._problem.limit_start(scene.window)
        self.box.result, self._image.value = result, self._picture.png(data)
        outcomes = zip(self._picture.racers, self._picture.outcomes(data), strict=True)
        for heading, (racer, outcome) in zip(self._headings, outcomes, strict=True):
            swatch = f'<span style="color: {racer.colour}">&#9632;</span> '
            heading.value = swatch + _as_html(racer.name, outcome)


class _Dials:
    """The sliders of one sweep."""

    def __init__(self, widgets: ModuleType, given: Problem | Sweep) -> None:
        self._widgets = widgets
        self._sweep = given if isinstance(given, Sweep) else Sweep(lambda: given)
        self._choices: dict[str, list[Any]] = {}
        self.sliders: dict[str, Any] = {}
        for name, values in (item for each in self._sweep.axes for item in each.items()):
            if isinstance(values, Distribution):
                self._add_range(name, values, float(values.quantile(np.array(0.5))))
            else:
                self._add_choices(name, list(map(to_python, values)))
        rate = as_real(self._sweep.constants.get("learning_rate"))
        if rate is not None and 0 < rate < np.inf:
            reach = Distribution(rate / _RATE_REACH, rate * _RATE_REACH, log=True)
            self._add_range("learning_rate", reach, rate)

    def values(self) -> dict[str, Any]:
        return {
            name: self._choices[name][slider.index] if name in self._choices else slider.value
            for name, slider in self.sliders.items()
        }

    def sweep(self) -> Sweep:
        return self._one_value_sweep(self._sweep.factory, self.values())

    def _one_value_sweep(self, factory: Any, values: Mapping[str, Any]) -> Sweep:
        """Swept values are traced, so they can change without a new program. Constants cannot."""
        constants: dict[str, Any] = {
            name: fixed(value) for name, value in self._sweep.constants.items()
        }
        constants |= {name: given(source) for name, source in self._sweep.given.items()}
        return sweep(factory, **constants | {name: axis([value]) for name, value in values.items()})

    def _add(self, name: str, kind: Any, **options: Any) -> None:
        look = {"style": {"description_width": "92px"}, "layout": {"width": "98%"}}
        self.sliders[name] = kind(description=name, **look, **options)

    def _add_range(self, name: str, reach: Distribution, first: float) -> None:
        low, high = np.log10([reach.lo, reach.hi]) if reach.log else (reach.lo, reach.hi)
        kind = self._widgets.FloatLogSlider if reach.log else self._widgets.FloatSlider
        step = (high - low) / _STOPS
        self._add(name, kind, value=first, min=low, max=high, step=step, readout_format=".3g")

    def _add_choices(self, name: str, values: list[Any], first: float | None = None) -> None:
        if any(as_real(value) is None for value in values):
            self._choices[name] = values
            self._add(name, self._widgets.Dropdown, options=distinct_labels(values))
            return
        values = sorted(set(values))
        first = values[(len(values) - 1) // 2] if first is None else first
        # The fewest digits that tell all the values apart.
        texts = ([cell(value, digits) for value in values] for digits in range(3, 18))
        labels = next(labels for labels in texts if len(set(labels)) == len(values))
        options = list(zip(labels, values, strict=True))
        self._add(name, self._widgets.SelectionSlider, options=options, value=first)


class _ProblemDials(_Dials):
    """Also the start and the noise, which are put into whatever the factory makes."""

    def __init__(self, widgets: ModuleType, given: Problem | Sweep) -> None:
        _options.as_problems(
            dataclasses.replace(given, axes=()) if isinstance(given, Sweep) else given
        )
        super().__init__(widgets, given)
        made = self._sweep.factory(**{**self._sweep.constants, **self.values()})
        _options.as_problems(made)
        self.name = made.name
        self.is_function = not (made._is_on_data or made.own_step)
        if not self.is_function:  # Only a function has a start and noise.
            return
        start = [x for leaf in jax.tree.leaves(made.start) for x in np.ravel(leaf)[:3].tolist()]
        if len(start) <= 2 and set(map(type, start)) == {float} and "start" not in self.sliders:
            for name, value in zip((_X, _Y), start, strict=False):
                self._add(name, widgets.FloatSlider, value=value, min=value, max=value)
        if not isinstance(made.noise, Replay) and "noise" not in self.sliders:
            level = max((float(np.max(x)) for x in jax.tree.leaves(made.noise)), default=0.0)
            self._add_choices(_NOISE, [level, *_NOISES], first=level)
            # Noise that differs by coordinate keeps its proportions.
            self._noise = jax.tree.map(lambda x: x / level, made.noise) if level else 1.0

    def limit_start(self, window: np.ndarray) -> None:
        for name, (low, high) in zip((_X, _Y), window.T, strict=True):
            if (slider := self.sliders.get(name)) is not None:
                digits = -int(np.floor(np.log10((high - low) / _STOPS)))
                slider.min = min(np.round(low, digits), slider.value)
                slider.max = max(np.round(high, digits), slider.value)
                slider.step, slider.readout_format = 10.0**-digits, f".{max(digits, 0)}f"

    def changes_function(self, slider: Any) -> bool:
        is_own = slider in self.sliders.values()
        return is_own and slider.description not in (_X, _Y, _NOISE, "start", "noise")

    def sweep(self) -> Sweep:
        values = self.values()
        if _X in values:
            values[_START] = np.array([values.pop(name) for name in (_X, _Y) if name in values])
        return self._one_value_sweep(self._build, values)

    def _build(self, **arguments: Any) -> Problem:
        point, level = arguments.pop(_START, None), arguments.pop(_NOISE, None)
        made = self._sweep.factory(**arguments)
        if point is not None:
            made = dataclasses.replace(made, start=_shaped_like(made.start, point))
        if level is not None:
            noise = jax.tree.map(lambda x: as_array(x * level), self._noise)
            made = dataclasses.replace(made, noise=noise)
        return made


def _shaped_like(start: Any, point: Any) -> Any:
    leaves, tree = jax.tree.flatten(start)
    parts = [point] if len(leaves) == 1 else [point[:1], point[1:]]
    shaped = [
        part.reshape(leaf.shape).astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
        for part, leaf in zip(parts, leaves, strict=True)
    ]
    return jax.tree.unflatten(tree, shaped)


def _as_html(name: str, rest: str = "") -> str:
    return f'<span class="{NOT_MATH}"><b>{html.escape(name)}</b> {html.escape(rest)}</span>'
