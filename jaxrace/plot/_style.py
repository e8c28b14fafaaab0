"""What all pictures share: each entry's look and name, axes, panels and legends."""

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
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from jaxrace._result import schema
from jaxrace._result.ranking import ConfigChoice, select
from jaxrace._result.schema import unfinished
from jaxrace._values import cell, counted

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
_LEGEND_LINES = 20
_LEGEND_SHARE = 0.25  # of the user's axes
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


def captions(racers: Sequence[Racer], remarks: Sequence[str]) -> list[str]:
    """Each racer's name over its settings and its remark, or beside them if that is too tall."""
    parts = [
        [text for text in (racer.name, racer.settings, remark) if text]
        for racer, remark in zip(racers, remarks, strict=True)
    ]
    if sum(map(len, parts)) <= _LEGEND_LINES:
        return ["\n".join([name, *map(_wrapped, rest)]) for name, *rest in parts]
    return [f"{name} ({'; '.join(rest)})" if rest else name for name, *rest in parts]


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _CAPTION_WIDTH, break_long_words=False, break_on_hyphens=False)


class _Layout(ConstrainedLayoutEngine):
    def execute(self, fig: Figure) -> Any:
        # One go leaves a legend beside axes of fixed aspect hanging over the figure's edge.
        if any(
            ax.get_legend() and (ax.get_aspect() != "auto" or ax.name == "3d") for ax in fig.axes
        ):
            super().execute(fig)
        return super().execute(fig)


def new_figure(size: tuple[float, float]) -> Figure:
    return plt.figure(figsize=size, layout=_Layout(w_pad=0.08, h_pad=0.08))


def write_legend(owner: Any, handles: Sequence[Any], labels: Sequence[str], **style: Any) -> Legend:
    """A legend for a figure or axes, with its labels as they are and never as formulas."""
    legend = owner.legend(handles, labels, **style)
    legend.set_zorder(10)
    for text in legend.get_texts():
        text.set_parse_math(False)
    for patch in legend.get_patches():  # A swatch may have the colour of the background.
        patch.set(edgecolor=plt.rcParams["text.color"], linewidth=0.5)
    return legend


class Canvas:
    """The axes of one picture: a single one for all racers, or a panel for each."""

    def __init__(
        self,
        ax: Any,
        count: int,
        panels: bool,
        size: tuple[float, float],
        projection: str | None = None,
    ) -> None:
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
        """Write all text, as it is and never as a formula, and return the axes for the user.

        `remarks` go under the racers' names, and `keys` are further artists for the legend.
        """
        for i, ax in enumerate(self.axes):
            if not self._is_ours or i >= len(self.axes) - self._columns:
                ax.set_xlabel(xlabel, parse_math=False)
            if not self._is_ours or i % self._columns == 0:
                ax.set_ylabel(ylabel, parse_math=False)
        if not self._panels:
            size = "large" if self._is_ours else "medium"
            self.axes[0].set_title(title, fontsize=size, parse_math=False)
            self._legend(racers, remarks, keys)
            return self.axes[0]
        for ax, racer, remark in zip(self.axes, racers, remarks, strict=True):
            ax.set_title(captions([racer], [remark])[0], fontsize="medium", parse_math=False)
        if self._is_ours:
            figure: Any = self.axes[0].figure
            figure.suptitle(title, parse_math=False)
            lines = max(ax.get_title().count("\n") for ax in self.axes)
            lines = title.count("\n") + lines * math.ceil(len(self.axes) / self._columns)
            figure.set_figheight(figure.get_figheight() + 0.2 * lines)
        self._shared_legend(keys)
        return np.array(self.axes, object)

    def _shared_legend(self, keys: Sequence[Any]) -> None:
        labels = [key.get_label() for key in keys]
        if keys and self._is_ours:
            figure: Any = self.axes[0].figure
            fitting = int(figure.get_figwidth() / (0.6 + 0.075 * max(map(len, labels)))) or 1
            rows = math.ceil(len(keys) / fitting)
            place = {"loc": "outside lower center", "ncols": math.ceil(len(keys) / rows)}
            write_legend(figure, keys, labels, frameon=False, columnspacing=1.2, **place)
            figure.set_figheight(figure.get_figheight() + 0.25 * rows)
        elif keys:
            write_legend(self.axes[-1], keys, labels, loc="upper right", fontsize="small")

    def _legend(self, racers: Sequence[Racer], remarks: Sequence[str], keys: Sequence[Any]) -> None:
        ax = self.axes[0]

        def write(labels: Sequence[str], **style: Any) -> Any:
            return write_legend(
                ax,
                [*(racer.key() for racer in racers), *keys],
                [*labels, *(key.get_label() for key in keys)],
                ncols=math.ceil(len(labels) / _LEGEND_LINES),
                **style,
            )

        if self._is_ours:
            gap = 0.15 if ax.name == "3d" else 0.02  # Its height may be labelled on the right.
            legend = write(
                captions(racers, remarks),
                fontsize="medium" if len(racers) <= 8 else "small",
                handlelength=2.8,
                frameon=False,
                loc="upper left",
                bbox_to_anchor=(1 + gap, 1),
                borderaxespad=0,
            )
            figure: Any = ax.figure
            width = legend.get_window_extent().width / figure.dpi
            figure.set_figwidth(figure.get_figwidth() + width + 0.3)
            return
        # The user's figure may have no room beside the axes, so the legend must be small.
        box = write(
            captions(racers, remarks), fontsize="small", markerscale=0.8
        ).get_window_extent()
        if box.width * box.height > _LEGEND_SHARE * ax.bbox.width * ax.bbox.height:
            bare = [racer._replace(settings="") for racer in racers]
            names = [racer.name for racer in racers]
            are_distinct = len(set(names)) == len(names)
            write(
                captions(bare if are_distinct else racers, remarks),
                fontsize="x-small",
                markerscale=0.7,
            )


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
