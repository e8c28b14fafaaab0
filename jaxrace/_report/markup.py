"""A table of text as LaTeX or as Markdown."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import Literal, NamedTuple

import pandas as pd

from jaxrace._arguments import suggestion

Format = Literal["markdown", "latex"]

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # After a row's end or a rule, these would be read as its argument.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",  # The default roman font has no straight quote.
    "−": "$-$",
    # pdfLaTeX has Greek letters only in formulas. Unicode spells one of them "lamda".
    **{
        letter: f"$\\{name.capitalize() if letter.isupper() else name}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
        for name in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
    },
}
# An underscore within a word means nothing in Markdown. GitHub also reads $, ~ and :name:.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|:(?=\w+:)|(?<![^\W_])_|_(?![^\W_])")


class Number(NamedTuple):
    """A cell that holds a number or an interval, and so none of the user's text."""

    text: str
    is_bold: bool = False
    is_marked: bool = False  # with a dagger


def table(cells: pd.DataFrame, remarks: Sequence[str], format: Format) -> str:
    """`cells` hold text or `Number`s. The remarks say what they are."""
    writers = {"markdown": _as_markdown, "latex": _as_latex}
    if format not in list(writers):
        raise ValueError(f"There is no format {format!r}. {suggestion(format, writers)}")
    rows = [[cells.index.name, *cells.columns], *map(list, cells.itertuples(name=None))]
    is_number = [any(isinstance(x, Number) for x in column) for column in zip(*rows, strict=True)]
    return writers[format](rows, is_number, _one_line(" ".join(remarks)))


def _as_latex(rows: list[list[str | Number]], is_number: list[bool], remark: str) -> str:
    padded = _padded([list(map(_latex, row)) for row in rows], is_number)
    head, *body = (" & ".join(row) + r" \\" for row in padded)
    lines = [
        *(f"% {line}" for line in textwrap.wrap(remark, 98)),
        r"% It needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{{''.join('lr'[x] for x in is_number)}}}",
        *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _as_markdown(rows: list[list[str | Number]], is_number: list[bool], remark: str) -> str:
    head, *body = _padded([list(map(_markdown, row)) for row in rows], is_number)
    rule = ["-" * (len(x) - 1) + "-:"[right] for x, right in zip(head, is_number, strict=True)]
    lines = (f"| {' | '.join(row)} |" for row in [head, rule, *body])
    return "\n".join([*lines, "", _markdown(remark)]) + "\n"


def _padded(rows: list[list[str]], is_number: list[bool]) -> list[list[str]]:
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    specs = ["<>"[right] + str(width) for right, width in zip(is_number, widths, strict=True)]
    return [list(map(format, row, specs)) for row in rows]


def _latex(cell: str | Number) -> str:
    if isinstance(cell, str):
        # A group between two hyphens or two quotes keeps TeX from joining them.
        return re.sub(r"([-',])(?=\1)", r"\1{}", _one_line(cell).translate(str.maketrans(_LATEX)))
    text = re.sub(r"e\+?(-?)0*(\d+)", r"\\times10^{\1\2}", cell.text)
    text = re.sub(r",(?=\d)", "{,}", text).replace("inf", r"\infty").replace("%", r"\%")
    text = rf"\mathbf{{{text}}}" if cell.is_bold else text
    return "$" + text + r"{}^\dagger" * cell.is_marked + "$"


def _markdown(cell: str | Number) -> str:
    if isinstance(cell, str):
        return _MARKDOWN.sub(r"\\\g<0>", _one_line(cell))
    text = cell.text.replace("inf", "∞")
    return (f"**{text}**" if cell.is_bold else text) + "†" * cell.is_marked


def _one_line(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", text).split())
