"""The cells of a study's table for a paper, with no more digits than its intervals support."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np
import pandas as pd

from jaxrace._report.markup import Number
from jaxrace._result.display import readable
from jaxrace._result.schema import TO_TARGET

_MOST_DIGITS = 7  # those of a float32


def of_tuning(board: pd.DataFrame) -> pd.DataFrame:
    """The scores, and the arguments that were chosen."""
    cells, scores = _cells(board), _estimates(board.iloc[:, :1].assign(low=np.nan, high=np.nan))
    cells[board.columns[0]] = [score for score, _ in scores]
    return cells


def of_standing(board: pd.DataFrame) -> pd.DataFrame:
    """A comparison's leaderboard without its arguments, or a suite's standing."""
    cells = _cells(board)
    for prefix, title in (("", "95% interval"), ("test_", "test interval")):
        if f"{prefix}low" in board:
            at = board.columns.get_loc(f"{prefix}low")
            scores, intervals = zip(*_estimates(board.iloc[:, at - 1 : at + 2]), strict=True)
            cells[board.columns[at - 1]] = list(scores)
            if title in cells:
                cells[title] = list(intervals)
    if "trials" in board:
        chosen = board.loc[:, "trials":"diverged"].columns[1:-1].difference(["step_budget"])
        cells = cells.drop(columns=chosen, errors="ignore")
    return cells


def by_problem(boards: Mapping[str, pd.DataFrame], entries: pd.Index) -> pd.DataFrame:
    """A column of medians for each problem's leaderboard. See `key_to`."""
    is_mixed, columns = len({board.columns[0] for board in boards.values()}) > 1, {}
    for name, board in boards.items():
        scores, defeats = _estimates(board), board["beaten_by"].astype(float)
        marked = [
            x._replace(is_bold=lost == 0, is_marked=math.isnan(lost))
            if isinstance(x, Number)
            else x
            for (x, _), lost in zip(scores, defeats, strict=True)
        ]
        columns[name + f" ({board.columns[0]})" * is_mixed] = pd.Series(marked, board.index)
    return pd.DataFrame(columns).loc[entries]


def key_to(medians: pd.DataFrame) -> str:
    """How to read what `by_problem` gives."""
    has_dagger = any(isinstance(x, Number) and x.is_marked for x in medians.to_numpy().flat)
    return (
        "Under each problem is the median over its fresh seeds, rounded to its interval. Nothing "
        "beats an entry in bold there."
    ) + " A warning rules out any verdict on an entry with a dagger." * has_dagger


def _cells(board: pd.DataFrame) -> pd.DataFrame:
    """The printed table, without a share of diverged runs that is 0 throughout."""
    cells = readable(board).astype(object)
    for name in cells.columns.intersection(board.columns):
        cells[name] = [
            Number(text) if isinstance(value, Real) and math.isfinite(value) else text
            for text, value in zip(cells[name], board[name], strict=True)
        ]
    return cells.drop(columns=["diverged"] * ("diverged" in board and not board["diverged"].any()))


def _estimates(board: pd.DataFrame) -> list[tuple[str | Number, Number]]:
    """Each row's score, from the first column, and its interval, from the next two."""
    rows = board.iloc[:, :3].to_numpy(float)
    found: list[tuple[str | Number, Number]] = []
    for value, low, high in rows:
        score, *interval = rounded(value, low, high, rows[:, 0])
        is_never = value == math.inf and board.columns[0] in TO_TARGET
        found.append(("never" if is_never else Number(score), Number(f"[{', '.join(interval)}]")))
    return found


def rounded(value: float, low: float, high: float, others: np.ndarray) -> list[str]:
    """A value and its interval's ends, to the second digit of that interval's width.

    With no width, the value has three digits, or as many as tell it from the `others`.

    >>> rounded(0.912345, 0.90111, 0.92999, np.array([]))
    ['0.912', '0.901', '0.930']
    """
    finite = [x for x in (value, low, high) if math.isfinite(x)] or [0.0]
    size = _magnitude(finite[0] or max(map(abs, finite)) or 1.0)
    if width := max(finite) - min(finite):
        last = _magnitude(width) - 1
    else:
        gaps = [abs(x - finite[0]) for x in others if math.isfinite(x) and x != finite[0]]
        last = max(min([size - 2, *map(_magnitude, gaps)]), size + 1 - _MOST_DIGITS)

    def text(number: float) -> str:
        if not math.isfinite(number):
            return str(number)
        # An interval that spans decades on one side of zero would round its near end to nothing.
        is_one_sided = number and (low > 0 or high < 0)
        place = min(last, _magnitude(number) - 1) if is_one_sided else last
        if not (number := round(float(number), -place) + 0.0):
            return f"{0:.{-place if -7 < place < 0 else 0}f}"
        if -5 < size < 6 and -7 < _magnitude(number) < 7:
            return f"{number:.{max(-place, 0)}f}"
        return f"{number:.{_magnitude(number) - place}e}"

    return [text(value), text(low), text(high)]


def _magnitude(number: float) -> int:
    """The power of ten of a number's first digit."""
    return int(f"{number:.12e}".partition("e")[2])
