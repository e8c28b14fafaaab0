"""Races and studies as text for terminals and as HTML for notebooks."""

import html
import json
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr

from jaxrace._result.schema import TO_TARGET, curve_names, is_from_first_release
from jaxrace._values import SETS, cell

# These classes keep MathJax from reading the text between two dollar signs as a formula.
NOT_MATH = "tex2jax_ignore mathjax_ignore"


class Summary(NamedTuple):
    """What a result shows of itself. Text is wrapped at `width`, if there is one."""

    headline: str
    board: pd.DataFrame | None
    remarks: Sequence[str]
    warnings: Sequence[str] = ()
    width: int | None = 100
    details: "Summary | None" = None  # a further table, shown before the warnings


class Summarised:
    """Gives both reprs to a class that has a `_summary`."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return _as_text(self._summary())

    def _repr_html_(self) -> str:
        return f'<div class="{NOT_MATH}">{_as_html(self._summary())}</div>'


def _as_text(summary: Summary) -> str:
    headline, board, remarks, warnings, width, details = summary

    def fill(text: str, **indents: Any) -> str:
        return textwrap.fill(text, width, **indents) if width else text

    table = "" if board is None else readable(board).to_string(line_width=width)
    lines = [fill(headline), *table.splitlines(), *map(fill, remarks)]
    if details:
        lines += ["", _as_text(details)]
    if warnings:
        bullets = (fill(text, initial_indent="- ", subsequent_indent="  ") for text in warnings)
        lines += ["Warnings:", *bullets]
    return "\n".join(line.rstrip() for line in lines)


def _as_html(summary: Summary) -> str:
    headline, board, remarks, warnings, _, details = summary
    items = "".join(f"<li>{html.escape(warning)}</li>" for warning in warnings)
    return (
        f"<p><strong>{html.escape(headline)}</strong></p>"
        + ("" if board is None else readable(board).to_html(escape=True, border=0))
        + "".join(f"<p>{html.escape(remark)}</p>" for remark in remarks)
        + (_as_html(details) if details else "")
        + (f"<p><strong>Warnings</strong></p><ul>{items}</ul>" if items else "")
    )


def remarks(data: xr.Dataset) -> list[str]:
    """Sentences to show with any scores from `data` that rest on a sample or on half precision."""
    said = []
    for sets in json.loads(data.attrs.get("examples", "[]")):
        samples = [
            f"{scored:,} of the {whole:,} {SETS[prefix]} examples"
            for prefix, (scored, whole) in sets.items()
            # Where a validation set ranks, the training loss is only for looking at.
            if whole and scored < whole and (prefix or "val_" not in sets)
        ]
        if samples:
            said.append(f"Scores rest on a sample: {' and '.join(samples)}.")
    # In 0.1.0 only problems on data had any curve but the loss.
    if is_from_first_release(data) and "examples" not in data.attrs and curve_names(data)[1:]:
        said.append("Scores may rest on a sample, whose size jaxrace 0.1.0 did not record.")
    for dtypes in json.loads(data.attrs.get("half_precision", "[]")):
        if "params" in dtypes:
            said.append(
                f"The parameters are in half precision ({dtypes['params']}); the optimizers "
                "updated a float32 master copy."
            )
        if "loss" in dtypes:
            said.append(
                f"The loss is in half precision ({dtypes['loss']}), so its values lie on a coarse "
                "grid and ties are likely."
            )
    return list(dict.fromkeys(said))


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


def readable(board: pd.DataFrame) -> pd.DataFrame:
    """Strings, with each interval in one column, and without the columns that say nothing."""
    is_study = "config" not in board
    formats: dict[str, Callable[[Any], str]] = {
        "diverged": lambda share: "<1%" if 0 < share < 0.01 else f"{share:.0%}",
        "trials" if is_study else "configurations": "{:,.0f}".format,
        **dict.fromkeys(TO_TARGET, lambda n: "never" if n == math.inf else _count(n)),
        "step_budget": _count,
        "gradient_evaluations": lambda n: "" if n == math.inf else _count(n),
    }
    shown = {name: list(map(formats.get(name, cell), column)) for name, column in board.items()}
    titles = {"low": "95% interval", "test_low": "test interval"} if is_study else {}
    for name in titles.keys() & shown.keys():
        high, centre = name.replace("low", "high"), board.columns[board.columns.get_loc(name) - 1]
        ends = list(zip(board[name], board[high], strict=True))
        shown[centre] = [cell(x, 1 + _digits(*e)) for x, e in zip(board[centre], ends, strict=True)]
        shown[name] = [interval(*pair) * any(map(math.isfinite, pair)) for pair in ends]
        if centre == "mean_rank":  # Ranks share one scale, so their digits line up.
            shown[centre] = list(map("{:.2f}".format, board[centre]))
            shown[name] = [f"{a:.2f} to {b:.2f}" * (a <= b) for a, b in ends]
        del shown[high]
    if is_study and "beaten_by" in board:
        shown["tier"] = tiers_of(board)
        del shown["last_tier"], shown["beaten_by"]
        if board.index.get_level_values("entry").nunique() == 1:
            del shown["tier"]
    if not is_study:
        del shown["config"]
        for row in board["config"].isna().to_numpy().nonzero()[0]:  # An entry that is not ranked.
            for name in shown.keys() - {"note"}:
                shown[name][row] = ""
    return pd.DataFrame({titles.get(n, n): c for n, c in shown.items() if any(c)}, board.index)


def tiers_of(board: pd.DataFrame) -> list[str]:
    """Each entry's, as "2", "2-4", or "-" for none."""
    spans = zip(board["tier"], board["last_tier"], strict=True)
    return ["-" if pd.isna(span[0]) else "-".join(map(str, sorted({*span}))) for span in spans]


def _count(value: float) -> str:
    return "unknown" if pd.isna(value) else f"{value:,.0f}"
