"""The variables of a result, and the names that are left for entries, arguments and metrics.

A race uses this module before it compiles anything, so it imports neither xarray nor pandas.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxrace._sweep import Sweep
from jaxrace._values import is_storable_text


class Output(NamedTuple):
    """One variable of a result, as it is for one run."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    dims: tuple[str, ...] = ()
    better: str | None = None  # "lower", "higher" or "unknown" for a score; else None


class Cost(NamedTuple):
    """Of one step of one run. A timing is no part of a result's Dataset."""

    flops: float
    seconds: float


DIVERGED = Output("diverged_at", (), np.dtype(np.int32))
OVERFLOWED = Output("overflowed", (), np.dtype(bool))
REACHED = Output("steps_to_target", (), np.dtype(float), better="lower")
EVALUATIONS = Output("gradient_evaluations", (), np.dtype(float))
EVALUATIONS_TO_TARGET = Output("evaluations_to_target", (), np.dtype(float), better="lower")
BUDGET = Output("step_budget", (), np.dtype(np.int32))
UNFINISHED = Output("unfinished", (), np.dtype(bool))
STATE_FORM = Output("state_form", (), np.dtype(np.int16))
# A race gives these their shapes, and the parameters their dtype.
EVALUATIONS_SO_FAR = Output("evaluations_so_far", (), np.dtype(np.float32), ("step",))
PATH = Output("params", (), np.dtype(np.float32), ("step", "coordinate"))
FINAL = Output("final_params", (), np.dtype(np.float32), ("coordinate",))
STATE = Output("state", (), np.dtype(np.uint8), ("state_byte",))

_COUNTS = EVALUATIONS, EVALUATIONS_TO_TARGET, EVALUATIONS_SO_FAR
_FACTS = DIVERGED, OVERFLOWED, REACHED, BUDGET, UNFINISHED, *_COUNTS
_RESERVED = {
    **dict.fromkeys(
        ["problem", "config", "seed", "step", "coordinate", "sample", "state_byte"],
        "a dimension of the result",
    ),
    **dict.fromkeys(
        ["entry", "problem_name", *(output.name for output in _FACTS)], "a variable of the result"
    ),
    **dict.fromkeys([PATH.name, FINAL.name], "the result's kept parameters"),
    **dict.fromkeys([STATE.name, STATE_FORM.name], "the result's kept state"),
    **dict.fromkeys(["configurations", "diverged", "note"], "a column of the leaderboard"),
}
_DERIVED = re.compile(r"(.+)_(?:label|axis\d+)", re.DOTALL)


def label_name(argument: str) -> str:
    """The text coordinate of an argument that takes both numbers and other values."""
    return f"{argument}_label"


def value_dims(argument: str, ndim: int) -> tuple[str, ...]:
    """The dimensions of one value of an argument that is swept over arrays."""
    return tuple(f"{argument}_axis{axis}" for axis in range(ndim))


def check_names(
    entries: Mapping[str, Sweep],
    problems: Mapping[str, Sweep] | None,
    metrics: Iterable[str],
    watched: Iterable[str] = (),
) -> None:
    """Raise ValueError if a result could not hold these names side by side."""
    for entry in entries:
        _check_text(entry, "an entry")
    if problems is not None and list(problems) != [""]:
        for problem in problems:
            _check_text(problem, "a problem")

    owners = dict(_RESERVED)
    fixes: dict[str, str] = {}

    def claim(claims: Mapping[str, tuple[str, str]]) -> None:
        for name, (owner, fix) in claims.items():
            _check_text(name, owner)
            if name in owners:
                raise ValueError(f"{_sentence(owner)} has the same name as {owners[name]}. {fix}")
            owners[name], fixes[name] = owner, fix

    claim({name: (f"the metric {name!r}", "Rename the metric.") for name in metrics})
    claim(
        {
            name: (f"the argument {name!r} of {_problem(problem)}", _rename(name))
            for problem, sweep in (problems or {}).items()
            for name in sweep.swept
        }
    )
    claim(
        {
            name: (f"the argument {name!r} of entry {entry!r}", _rename(name))
            for entry, sweep in entries.items()
            for name in sweep.names
        }
    )
    claim({name: (f"the watched value {name!r}", "Rename it in watch.") for name in watched})
    for name, fix in fixes.items():
        if (derived := _DERIVED.fullmatch(name)) and derived[1] in fixes:
            raise ValueError(
                f"{_sentence(owners[name])} has a name that the result keeps for describing "
                f"{owners[derived[1]]}. {fix}"
            )


def _check_text(name: object, owner: str) -> None:
    if not (isinstance(name, str) and name and is_storable_text(name)):
        raise ValueError(
            f"{name!r} cannot be the name of {owner}. "
            "Use a non-empty string of valid Unicode with no null character."
        )


def _problem(name: str) -> str:
    return f"problem {name!r}" if name else "the problem"


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def _rename(name: str) -> str:
    return (
        "Rename it by wrapping the factory, as in "
        f"`lambda my_{name}, **rest: factory({name}=my_{name}, **rest)`."
    )
