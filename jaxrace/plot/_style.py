"""What all pictures share: each entry's look and name, axes and panels."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from jaxrace._result import schema
from jaxrace._result.ranking import ConfigChoice, select
from jaxrace._result.schema import unfinished
from jaxrace._values import cell, counted
from jaxrace.plot import _legends
from jaxrace.plot._words import Words

Panels = Axes | Sequence[Axes] | np.ndarray

# Six of Okabe and Ito's colours, then six more. None is very dark or very pale: under a dark style
# one line may cross both the black axes and a pale landscape. Colour alone cannot separate twelve
# lines for every reader, so each also has its own marker, and the second six are dashed.
_COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"),
    *("#808080", "#C2185B", "#999933", "#7B52E0", "#9C6425", "#D633D6"),
)
_MARKERS = "osD^vP<>pHd8"
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2)))
_MOST_ARGUMENTS_SHOWN = 3
_CAPTION_WIDTH = 44


class Racer(NamedTuple):
    """One configuration as it is drawn."""

    position: int
    name: str
    settings: str
    colour: str
    dashes: Any
    marker: str

    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": self.dashes, "linewidth": 2}

    def dot(self) -> dict[str, Any]:
        return {
            "color": self.colour,
            "marker": self.marker,
            "markersize": 8,
            "markeredgecolor": "#222222",
            "markeredgewidth": 0.7,
        }

    def key(self) -> Line2D:
        """Stands for this racer in a legend."""
        return Line2D([], [], **self.line() | self.dot())

    def cross(self) -> dict[str, Any]:
        """Marks where a run that diverged was last seen."""
        return {**self.dot(), "marker": "X", "markersize": 11}


def racers(
    data: xr.Dataset,
    entries: str | Iterable[str] | None,
    config: ConfigChoice,
    by: str | None,
) -> list[Racer]:
    """The configurations to draw. An entry's look follows its place in the whole race."""
    swept = schema.swept_arguments(data)
    drawn: list[Racer] = []
    for position in select(data, entries, config, by):
        name = str(data["entry"].values[position])
        place, repeat = list(swept).index(name), sum(racer.name == name for racer in drawn)
        drawn.append(
            Racer(
                position,
                name,
                _settings(data, swept[name], [position]),
                _COLOURS[place % len(_COLOURS)],
                _DASHES[(place // 6 + repeat) % len(_DASHES)],
                # When the colours come round again, each meets another marker.
                _MARKERS[(place + place // len(_COLOURS) + repeat) % len(_MARKERS)],
            )
        )
    return drawn


def end_mark(ax: Axes, zorder: float) -> Line2D:
    """For the end of a line, which may lie on the edge of the axes, or nowhere."""
    # While it is empty, the layout would take it to be in the figure's corner.
    return ax.plot([], [], linestyle="", clip_on=False, in_layout=False, zorder=zorder)[0]


def varies(data: xr.Dataset) -> bool:
    """Whether there are seeds, and they make a difference."""
    return data.sizes["seed"] > 1 and not data.attrs.get("deterministic")


def divergence(diverged_at: np.ndarray) -> str:
    """Words for the seeds of one configuration that diverged, if any did."""
    steps = diverged_at[diverged_at >= 0]
    if not len(steps):
        return ""
    when = f"{'at' if steps.min() == steps.max() else 'from'} step {steps.min():,}"
    if len(steps) == len(diverged_at):
        return f"diverged {when}"
    return f"{len(steps):,} of {len(diverged_at):,} seeds diverged {when}"


def progress(data: xr.Dataset, positions: int | np.ndarray) -> str:
    """Words for the runs of some configurations that are unfinished, if any are."""
    marks = unfinished(data)[0, positions]
    return f"{marks.sum():,} of {counted(marks.size, 'run')} unfinished" if marks.any() else ""


def caption(racer: Racer, remark: str, words: Words) -> str:
    """A racer's name over its settings and its remark."""
    return "\n".join(_wrapped(words(text)) for text in (racer.name, racer.settings, remark) if text)


def _wrapped(text: str) -> str:
    if len(text) <= _CAPTION_WIDTH or "$" in text:  # A formula cannot span lines.
        return text
    return textwrap.fill(text, _CAPTION_WIDTH, break_long_words=False, break_on_hyphens=False)


def legend_of(
    racers: Sequence[Racer], remarks: Sequence[str], keys: Sequence[Any], words: Words
) -> _legends.Contents:
    """The racers and further `keys`. Where names tell them apart, it may leave out settings."""
    forms = [racers]
    if len({racer.name for racer in racers}) == len(racers) and any(r.settings for r in racers):
        forms.append([racer._replace(settings="") for racer in racers])
    others = [words(key.get_label()) for key in keys]
    wordings = [
        [*(caption(*pair, words) for pair in zip(form, remarks, strict=True)), *others]
        for form in forms
    ]
    return _legends.Contents([*(racer.key() for racer in racers), *keys], wordings, words.style)


class _Layout(ConstrainedLayoutEngine):
    def execute(self, fig: Figure) -> Any:
        # Room left round axes of fixed aspect would pass for a margin, and push text off the page.
        aspects = {ax: ax.get_aspect() for ax in fig.axes if ax.name != "3d"}
        for ax in aspects:
            ax.set_aspect("auto")
        try:
            if any(ax.name == "3d" and ax.get_legend() for ax in fig.axes):
                super().execute(fig)  # Those are always square, and need a second go instead.
            return super().execute(fig)
        finally:
            for ax, aspect in aspects.items():
                ax.set_aspect(aspect)


def new_figure(size: tuple[float, float]) -> Figure:
    return plt.figure(figsize=size, layout=_Layout(w_pad=0.08, h_pad=0.08))


class Canvas:
    """The axes of one picture: a single one for all racers, or a panel for each."""

    def __init__(
        self,
        ax: Any,
        count: int,
        panels: bool,
        size: tuple[float, float],
        words: Words,
        projection: str | None = None,
    ) -> None:
        self._words = words
        self._panels, self._is_ours = panels, ax is None
        self._columns = 1
        needed = count if panels else 1
        if ax is not None:
            self.axes: list[Axes] = list(np.ravel(ax))[: needed if panels else None]
            if len(self.axes) != needed or not all(isinstance(a, Axes) for a in self.axes):
                raise ValueError(
                    f"`ax` must hold {needed} matplotlib Axes here: one for the whole picture, "
                    "or with panels=True one for each configuration."
                )
            if projection is not None and any(axes.name != projection for axes in self.axes):
                raise ValueError(
                    f'`ax` must be made with `add_subplot(projection="{projection}")`.'
                )
        else:
            self._columns = needed if needed <= 3 else math.ceil(math.sqrt(needed))
            rows = math.ceil(needed / self._columns)
            if needed > 1:
                size = (size[0] * 3.5 / size[1] * self._columns + 0.3, 3.6 * rows + 0.3)
            figure = new_figure(size)
            self.axes = [
                figure.add_subplot(rows, self._columns, i + 1, projection=projection)
                for i in range(needed)
            ]
        self.of_racer = self.axes if panels else self.axes * count

    def finish(
        self,
        racers: Sequence[Racer],
        remarks: Sequence[str],
        *,
        title: str,
        xlabel: str,
        ylabel: str,
        keys: Sequence[Any] = (),
    ) -> Any:
        """Write all text, and return the axes for the user.

        `remarks` go under the racers' names, and `keys` are further artists for the legend.
        """
        words, style = self._words, self._words.style
        for i, ax in enumerate(self.axes):
            if not self._is_ours or i >= len(self.axes) - self._columns:
                ax.set_xlabel(words(xlabel), **style)
            if not self._is_ours or i % self._columns == 0:
                ax.set_ylabel(words(ylabel), **style)
        if not self._panels:
            size = "large" if self._is_ours else "medium"
            self.axes[0].set_title(words(title), fontsize=size, **style)
            place = _legends.outside if self._is_ours else _legends.within
            place(self.axes[0], legend_of(racers, remarks, keys, words))
            return self.axes[0]
        for ax, racer, remark in zip(self.axes, racers, remarks, strict=True):
            ax.set_title(caption(racer, remark, words), fontsize="medium", **style)
        figure: Any = self.axes[0].figure
        if self._is_ours:
            figure.suptitle(words(title), **style)
            lines = max(ax.get_title().count("\n") for ax in self.axes)
            lines = title.count("\n") + lines * math.ceil(len(self.axes) / self._columns)
            figure.set_figheight(figure.get_figheight() + 0.2 * lines)
        if keys and self._is_ours:
            _legends.under_panels(figure, legend_of([], [], keys, words))
        elif keys:
            _legends.within(self.axes[-1], legend_of([], [], keys, words))
        return np.array(self.axes, object)


def subject(data: xr.Dataset) -> str:
    """The problem that one problem's data belongs to, for a title."""
    name = str(data.attrs.get("problem", "")).removeprefix("<lambda>")
    if "problem" not in data.coords:
        return name
    swept = schema.swept_arguments(data, of="problems")
    key = "" if "" in swept else data.coords.get("problem_name", data["problem"]).item()
    settings = _settings(data, swept[key], None)
    return f"{key or name} ({settings})".lstrip() if settings else key or name


def _settings(data: xr.Dataset, arguments: Sequence[str], positions: list[int] | None) -> str:
    shown = [
        f"{argument}={cell(schema.argument_values(data, argument, positions).item(), 3)}"
        for argument in arguments[:_MOST_ARGUMENTS_SHOWN]
    ]
    return ", ".join(shown if len(shown) == len(arguments) else [*shown, "..."])
