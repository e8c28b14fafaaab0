"""Where a legend goes, so that it leaves the plot its room.

A legend comes in several wordings, the fullest first, and the first that fits is written.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine, TightLayoutEngine
from matplotlib.legend import Legend
from matplotlib.transforms import offset_copy

# The most that a legend may take, as shares of the plot's width and height.
_BESIDE, _BELOW = 0.42, 0.6
# Likewise of its area. Names alone that take much room are many, and so are the lines they hide.
_INSIDE = (0.25, 0.15)
# In inches: a page's text, which a figure may grow to fill, and the room for an axis's labels.
_PAGE, _AXIS_LABELS = 7.4, 0.9
_BARE: dict[str, Any] = {
    "frameon": False,
    "handlelength": 2.8,
    "borderpad": 0.1,
    "borderaxespad": 0,
}
_COLUMN_GAP = 1.2  # in font sizes
_FEW = 8  # keys, which leave room for larger type or more words


class Unplaced(Figure):
    """A figure whose owner takes its legends away, to show them elsewhere."""


class Contents(NamedTuple):
    handles: Sequence[Any]
    wordings: Sequence[Sequence[str]]
    text_style: dict[str, Any]

    def write(self, owner: Any, labels: Sequence[str], **style: Any) -> Legend:
        legend = owner.legend(self.handles, labels, **style)
        legend.set_zorder(10)
        for text in legend.get_texts():
            text.set(**self.text_style)
        for patch in legend.get_patches():  # A swatch may have the colour of the background.
            patch.set(edgecolor=plt.rcParams["text.color"], linewidth=0.5)
        return legend

    def in_columns(self, owner: Any, labels: Sequence[str], width: float, **style: Any) -> Legend:
        """With as few rows as `width` pixels allow."""
        legend = self.write(owner, labels, **style)
        widths = np.array([text.get_window_extent().width for text in legend.get_texts()])
        gap = _COLUMN_GAP * legend.prop.get_size_in_points() * legend.figure.dpi / 72
        rest = legend.get_window_extent().width - widths.max() + gap
        legend.remove()
        for rows in range(1, len(labels) + 1):
            columns = np.array_split(widths, math.ceil(len(labels) / rows))
            if sum(column.max() + rest for column in columns) - gap <= width:
                break
        return self.write(owner, labels, ncols=len(columns), columnspacing=_COLUMN_GAP, **style)

    @property
    def fontsize(self) -> str:
        return "medium" if len(self.handles) <= _FEW else "small"


def outside(ax: Axes, contents: Contents) -> None:
    """Beside the axes of our own figure, or else below them. The figure grows to hold it."""
    figure: Any = ax.figure
    width, height = figure.bbox.size
    gap = 0.15 if ax.name == "3d" else 0.02  # Its height may be labelled on the right.
    beside = {"loc": "upper left", "bbox_to_anchor": (1 + gap, 1), "fontsize": contents.fontsize}
    margin = _AXIS_LABELS * figure.dpi
    room = max(width, _PAGE * figure.dpi) - margin
    for labels in contents.wordings:
        box = contents.write(ax, labels, **beside, **_BARE).get_window_extent()
        if box.width <= _BESIDE * max(width, height * 1.25) and box.height <= 0.85 * height:
            figure.set_figwidth((width + box.width) / figure.dpi + 0.3)
            return
        box = _below(ax, contents, labels, room, "small").get_window_extent()
        if box.height <= _BELOW * height:
            break
    growth = max(1, (box.width + margin) / width)
    figure.set_size_inches(
        growth * width / figure.dpi, (growth * height + box.height) / figure.dpi + 0.1
    )


def within(ax: Axes, contents: Contents) -> None:
    """Inside the user's axes, whose figure may have no room to spare.

    One that would hide too much goes below them, if the figure's layout will make room there.
    """
    (width, height), fullest, barest = ax.bbox.size, contents.wordings[0], contents.wordings[-1]
    figure: Any = ax.get_figure(root=True)
    if isinstance(figure, Unplaced):
        contents.write(ax, fullest if len(contents.handles) <= _FEW else barest)
        return
    smallest = {"fontsize": "x-small", "markerscale": 0.7}
    small = {"fontsize": "small", "markerscale": 0.8}
    for labels, style, share in zip((fullest, barest), (small, smallest), _INSIDE, strict=True):
        legend = contents.write(ax, labels, **style)
        box = legend.get_window_extent()
        if box.width * box.height <= share * width * height:
            return
    layout = figure.get_layout_engine()
    if isinstance(layout, ConstrainedLayoutEngine | TightLayoutEngine):
        legend.remove()
        layout.execute(figure)  # Only now do the axes have their width.
        room = ax.get_position(original=True).transformed(ax.figure.transSubfigure).width
        box = _below(ax, contents, barest, room, "x-small").get_window_extent()
        if box.height < _BELOW * height:
            ax.set_anchor("S")  # Else room under axes of fixed aspect misleads the layout.
        else:
            contents.write(ax, barest, **smallest)


def under_panels(figure: Any, contents: Contents) -> None:
    """Across the foot of our own figure, which grows to hold it."""
    width, height = figure.bbox.size
    style = _BARE | {
        "loc": "outside lower center",
        "borderaxespad": 0.6,
        "fontsize": contents.fontsize,
    }
    for labels in contents.wordings:
        legend = contents.in_columns(figure, labels, 0.97 * width, **style)
        added = legend.get_window_extent().height
        if added <= _BELOW * height or labels is contents.wordings[-1]:
            break
        legend.remove()
    # Video writers want whole pixels.
    figure.set_size_inches(np.round([width / figure.dpi, (height + added) / figure.dpi + 0.2], 1))


def _below(ax: Any, contents: Contents, labels: Sequence[str], width: float, size: str) -> Legend:
    # Three-dimensional axes hold their own labels.
    labelled = None if ax.name == "3d" else ax.xaxis.get_tightbbox()
    depth = (ax.bbox.y0 - labelled.y0) / ax.figure.dpi if labelled else 0.25
    foot = offset_copy(ax.transAxes, ax.figure, y=-depth - 0.05)
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": foot}
    return contents.in_columns(ax, labels, width, fontsize=size, markerscale=0.8, **place, **_BARE)
