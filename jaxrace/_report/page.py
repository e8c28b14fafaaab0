"""The parts of a report, and the file that holds them.

A page is a tree of elements, so text is escaped where the tree is written out and nowhere else.
"""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias
from xml.etree.ElementTree import Element, tostring

import pandas as pd

from jaxrace._result import files

# Lists are spliced in, and None is left out.
Content: TypeAlias = "Element | str | Iterable[Content] | None"


def tag(name: str, /, *content: Content, **attributes: Any) -> Element:
    """An element. An attribute such as `aria_label` or `class_` is spelt as HTML has it."""
    spelt = {key.strip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    element = Element(name, spelt)
    _fill(element, content)
    return element


def _fill(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif isinstance(content, str) and len(element):
        element[-1].tail = (element[-1].tail or "") + content
    elif isinstance(content, str):
        element.text = (element.text or "") + content
    else:
        for part in content or ():
            _fill(element, part)


def table(cells: pd.DataFrame, title: str, kind: str = "numbers") -> Element:
    """A table of text or elements. It scrolls sideways, if need be, under its first column."""
    labels = cells.index.to_frame(index=False).astype(str)
    head = tag(
        "tr", (tag("th", _breakable(str(name)), scope="col") for name in [*labels, *cells.columns])
    )
    rows = (
        tag(
            "tr", (tag("th", tag("span", x), scope="row") for x in own), (tag("td", x) for x in row)
        )
        for own, row in zip(labels.to_numpy(), cells.to_numpy(), strict=True)
    )
    whole = tag("table", tag("thead", head), tag("tbody", rows), class_=kind)
    return tag("div", whole, class_="scroll", role="region", aria_label=title, tabindex=0)


def _breakable(name: str) -> Content:
    """A heading that may wrap after its underscores."""
    return [[part, tag("wbr")] for part in re.split("(?<=_)", name)]


def definitions(terms: Mapping[str, Iterable[str]]) -> Element:
    pairs = (
        tag("div", tag("dt", term), tag("dd", (tag("div", line) for line in lines)))
        for term, lines in terms.items()
    )
    return tag("dl", pairs)


def notes(sentences: Iterable[str]) -> list[Element]:
    return [tag("p", sentence, class_="note") for sentence in sentences]


def bullets(items: Iterable[Content]) -> Element:
    return tag("ul", (tag("li", item) for item in items))


def folded(title: Content, *content: Content) -> Element:
    return tag("details", tag("summary", title), content)


def check(path: files.PathLike) -> None:
    """Refuse a path before anything is drawn. A slip must not replace saved runs with a page."""
    files.destination(path, "report.html")
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"A report is HTML, so its name must end in .html, unlike {str(path)!r}.")


def write(path: files.PathLike, headline: str, content: Content) -> None:
    """Write the page. If that fails, an older file stays whole."""
    style, script = (
        resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.css", "player.js")
    )
    # The browser itself then refuses any request, and any script but the player.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
        f"script-src 'sha256-{digest}'"
    )
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", headline),
        tag("style", style),
    ]
    # A headline ends with counts after its last colon. A problem's name may hold others.
    title, _, counts = headline.rpartition(": ")
    main = tag("main", tag("header", tag("h1", title), tag("p", counts)), content)
    html = tag("html", tag("head", head), tag("body", main, tag("script", script)), lang="en")
    files.write_atomically(path, b"<!doctype html>\n" + tostring(html, "utf-8", "html"))
