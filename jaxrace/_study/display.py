"""A study as text for terminals and as HTML for notebooks."""

import html
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from jaxrace._results.display import cell

_WIDTH = 100


class Summary(NamedTuple):
    headline: str
    board: pd.DataFrame
    remarks: Sequence[str]
    warnings: Sequence[str]


class Summarised:
    """Gives both reprs to a class that has a `_summary`."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        headline, board, remarks, warnings = self._summary()
        table = _readable(board).to_string(line_width=_WIDTH)
        lines = [textwrap.fill(headline, _WIDTH), *table.splitlines()]
        lines += [textwrap.fill(remark, _WIDTH) for remark in remarks]
        if warnings:
            bullet = textwrap.TextWrapper(_WIDTH, initial_indent="- ", subsequent_indent="  ")
            lines += ["Warnings:", *map(bullet.fill, warnings)]
        return "\n".join(line.rstrip() for line in lines)

    def _repr_html_(self) -> str:
        headline, board, remarks, warnings = self._summary()
        items = "".join(f"<li>{html.escape(warning)}</li>" for warning in warnings)
        # The classes keep MathJax from reading the text between two dollar signs as a formula.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><strong>{html.escape(headline)}</strong></p>"
            + _readable(board).to_html(escape=True, border=0)
            + "".join(f"<p>{html.escape(remark)}</p>" for remark in remarks)
            + (f"<p><strong>Warnings</strong></p><ul>{items}</ul>" if items else "")
            + "</div>"
        )


def interval(low: float, high: float) -> str:
    return " to ".join(told_apart(low, high))


def told_apart(*values: float) -> list[str]:
    """Numbers with enough digits to show how they differ."""
    finite = [value for value in values if math.isfinite(value)] or [0.0]
    return [cell(value, _digits(min(finite), max(finite))) for value in values]


def _digits(low: float, high: float) -> int:
    """Three significant digits, or as many as tell two ends apart."""
    if not 0 < high - low < math.inf:
        return 3
    return min(9, max(3, 2 + int(math.log10(max(-low, high) / (high - low)))))


def _readable(board: pd.DataFrame) -> pd.DataFrame:
    """Strings, with each interval in one column, and without the columns that say nothing."""
    formats = {"diverged": "{:.0%}".format, "trials": "{:,}".format}
    columns: dict[str, list[str]] = {}
    for position, (name, column) in enumerate(board.items()):
        if name in ("low", "test_low"):
            ends = list(zip(column, board[name.replace("low", "high")], strict=True))
            centre = board.columns[position - 1]
            columns[centre] = [
                cell(value, 1 + _digits(*pair))
                for value, pair in zip(board[centre], ends, strict=True)
            ]
            title = "95% interval" if name == "low" else "test interval"
            columns[title] = [interval(*pair) * any(map(math.isfinite, pair)) for pair in ends]
        elif name not in ("high", "test_high"):
            columns[name] = list(map(formats.get(name, cell), column))
    return pd.DataFrame({name: cells for name, cells in columns.items() if any(cells)}, board.index)
