"""The pictures of `plot` as parts of a page.

Each is drawn small enough to read on a phone. Its title and legend become text, which can wrap.
Pictures are pixels, since then their size does not grow with the race.
"""

import base64
import contextlib
import io
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from matplotlib.patches import Patch
from PIL import Image, ImageSequence

from jaxrace._report.page import tag
from jaxrace.plot._legends import Unplaced

# In inches. Across a phone's 360 pixels, 10-point text is then 10 pixels high.
_WIDTH, _HEIGHT = 5.0, 3.9
_DPI, _MOVING_DPI = 160, 120
_FRAMES = 50


class Picture(NamedTuple):
    """One to try. `draw` takes `ax=`, and raises ValueError if the picture does not apply."""

    caption: str
    draw: Callable[..., object]
    height: float = _HEIGHT
    is_map: bool = False  # Its colours are values, so dark mode must leave them alone.


def still(picture: Picture) -> list[Element]:
    """A figure, or nothing if the picture does not apply."""
    with _plain_style():
        canvas = _canvas(_WIDTH, picture.height, _DPI)
        if not picture.is_map:  # With no colour bar this will do, and measures all text just once.
            canvas.figure.set_layout_engine("tight", pad=0.3)
        ax = canvas.figure.add_subplot()
        try:
            picture.draw(ax=ax)
        except ValueError:
            return []
        caption, legend = _take_title(ax, picture.caption), _take_legend(canvas.figure)
        canvas.draw()
    pixels = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    image = _image(pixels, picture.caption, quality=85, method=2)
    return [tag("figure", caption, image, legend, class_="map" if picture.is_map else "lines")]


def player(animate: Callable[..., Any]) -> list[Element]:
    """What `plot.animate` draws, if that applies, with a button and a scrubber. See player.js."""
    with _plain_style(), tempfile.TemporaryDirectory() as folder:
        figure = _canvas(2 * _WIDTH, _HEIGHT, _MOVING_DPI).figure
        halves: Any = figure.subfigures(1, 2)
        axes = [half.add_subplot() for half in halves]
        try:
            animation = animate(frames=_FRAMES, ax=axes)
        except ValueError:
            return []
        caption, legend = _take_title(axes[0], "The race in motion"), _take_legend(figure)
        # Laid out later, with all that moves hidden, it would leave no room for the step.
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        animation.save(file := Path(folder, "race.gif"))
        with Image.open(file) as gif:
            size = {"width": gif.width // 2, "height": gif.height}
            frames = [_image(x, "", lossless=True, quality=0, method=1) for x in _changes(gif)]
    panels = (tag("canvas", role="img", aria_label=name, **size) for name in ("Paths", "Curves"))
    scrubber = tag("input", type="range", min=0, max=len(frames) - 1, aria_label="Moment")
    parts = [
        caption,
        tag("div", tag("button", "Play", type="button"), scrubber, class_="controls"),
        tag("div", panels, class_="panels"),
        legend,
        tag("div", frames, class_="frames", hidden=""),
    ]
    # It stays hidden where scripts do not run, as in the preview of an email.
    return [tag("figure", parts, class_="player", hidden="")]


@contextlib.contextmanager
def _plain_style() -> Iterator[None]:
    """The page, and not the user's style, decides between light and dark."""
    with matplotlib.style.context("default"), warnings.catch_warnings():
        # The page's own text has these characters, and the page has said what is unfinished.
        warnings.filterwarnings("ignore", "Glyph .* missing|.* unfinished configurations? left out")
        yield


def _canvas(width: float, height: float, dpi: int) -> FigureCanvasAgg:
    # pyplot is not told of the figure, or a notebook would show it.
    return FigureCanvasAgg(Unplaced((width, height), dpi, layout="constrained"))


def _changes(gif: Image.Image) -> Iterator[Image.Image]:
    """Each frame, clear wherever it equals the one before."""
    before: Any = 0
    for frame in ImageSequence.Iterator(gif):
        pixels = np.asarray(frame.convert("RGBA")).view(np.uint32)
        yield Image.fromarray((pixels * (pixels != before)).view(np.uint8))
        before = pixels


def _image(pixels: Image.Image, description: str, **options: Any) -> Element:
    pixels.save(file := io.BytesIO(), "WEBP", **options)
    source = f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
    return tag("img", src=source, alt=description, width=pixels.width, height=pixels.height)


def _take_title(ax: Axes, name: str) -> Element:
    """Remove a picture's title, and give it as a caption."""
    title = ax.get_title().replace("\n", ", ")
    ax.set_title("")
    return tag("figcaption", name, " ", tag("small", title))


def _take_legend(figure: Figure) -> Element | None:
    """Remove a figure's legends, and give their keys as a list."""
    items = []
    for legend in filter(None, [*figure.legends, *(ax.get_legend() for ax in figure.axes)]):
        for key, text in zip(legend.legend_handles, legend.get_texts(), strict=True):
            name, *rest = text.get_text().split("\n")
            words = tag("span", name, " ", tag("small", " · ".join(rest)))
            items.append(tag("li", _swatch(key), words))
        legend.remove()
    return tag("ul", items, class_="legend") if items else None


def _swatch(key: Any) -> Element:
    """A legend's line and marker, or its patch of colour."""
    shapes = []
    if isinstance(key, Patch):
        fill = to_hex(key.get_facecolor())
        shapes.append(tag("path", d="M-9-5h18v10h-18z", fill=fill, stroke="gray"))
    if isinstance(key, Line2D) and key.get_linestyle() != "None":
        dashes = "none" if key.get_linestyle() == "-" else "4 2"
        style = {"stroke": to_hex(key.get_color()), "stroke_width": 2, "stroke_dasharray": dashes}
        shapes.append(tag("path", d="M-15 0H15", **style))
    if isinstance(key, Line2D):
        marker: Any = MarkerStyle(key.get_marker())
        outlines = marker.get_path().to_polygons(marker.get_transform().scale(100), 0, 0, False)
        points = (" ".join(f"{x / 11:.1f},{-y / 11:.1f}" for x, y in each) for each in outlines)
        fill, edge = to_hex(key.get_markerfacecolor()), to_hex(key.get_markeredgecolor())
        shapes += [
            tag("polygon", points=x, fill=fill, stroke=edge, stroke_width=0.7) for x in points
        ]
    return tag("svg", shapes, viewBox="-15 -9 30 18", aria_hidden="true")
