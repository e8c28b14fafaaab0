"""A result as text for terminals and as HTML for notebooks."""

import html
import json
from collections.abc import Callable
from typing import Any

import pandas as pd
import xarray as xr

from jaxrace._results.schema import TO_TARGET, curve_names, is_from_first_release

# These classes keep MathJax from reading the text between two dollar signs as a formula.
NOT_MATH = "tex2jax_ignore mathjax_ignore"
_SETS = {"": "training", "val_": "validation", "test_": "test"}


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def cell(value: Any, digits: int = 4) -> str:
    """A value for a table or a legend: a number to a few digits, and NaN as nothing."""
    if not isinstance(value, float):
        return str(value)
    if pd.isna(value):
        return ""
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e7 else f"{value:.{digits}g}"


def as_text(data: xr.Dataset, board: pd.DataFrame, footer: str) -> str:
    table = _readable(board).to_string()
    lines = [_headline(data), *table.splitlines(), footer, *remarks(data)]
    return "\n".join(line.rstrip() for line in lines if line)


def as_html(data: xr.Dataset, board: pd.DataFrame, footer: str) -> str:
    table = _readable(board).to_html(escape=True, border=0)
    below = "".join(f"<p>{html.escape(text)}</p>" for text in [footer, *remarks(data)] if text)
    return (
        f'<div class="{NOT_MATH}">'
        f"<p><strong>{html.escape(_headline(data))}</strong></p>{table}{below}</div>"
    )


def remarks(data: xr.Dataset) -> list[str]:
    """Sentences to show with any scores from `data` that rest on a sample or on half precision."""
    said = []
    for sets in json.loads(data.attrs.get("examples", "[]")):
        samples = [
            f"{scored:,} of the {whole:,} {_SETS[prefix]} examples"
            for prefix, (scored, whole) in sets.items()
            # Where a validation set ranks, the training loss is only for looking at.
            if scored < whole and (prefix or "val_" not in sets)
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


def _headline(data: xr.Dataset) -> str:
    sizes = data.sizes
    if "problem" in sizes:
        where = f" on {counted(sizes['problem'], 'problem')}"
    else:
        where = f" on {name}" if (name := data.attrs.get("problem")) else ""
    parts = [
        counted(len(pd.unique(data["entry"].values)), "entry", "entries"),
        counted(sizes["config"], "configuration"),
        counted(sizes["seed"], "seed"),
        counted(int(data["step"][-1]), "step"),
    ]
    return f"Race{where}: {', '.join(parts)}"


def _readable(board: pd.DataFrame) -> pd.DataFrame:
    """The leaderboard as strings, without the columns that would tell the reader nothing."""
    formats: dict[str, Callable[[Any], str]] = {
        "diverged": lambda share: f"{share:.0%}" if share == 0 or share >= 0.01 else "<1%",
        "configurations": "{:,}".format,
        **dict.fromkeys(TO_TARGET, lambda n: "never" if n == float("inf") else _count(n)),
        "gradient_evaluations": lambda count: "" if count == float("inf") else _count(count),
    }
    columns = {
        name: column.map(formats.get(str(name), cell))
        for name, column in board.drop(columns="config").items()
    }
    return pd.DataFrame({name: column for name, column in columns.items() if column.any()})


def _count(value: float) -> str:
    return "unknown" if pd.isna(value) else f"{value:,.0f}"
