"""The configurations of an entry, and the names that a result can give their arguments.

A race uses this module before it compiles anything, so it imports neither xarray nor pandas.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxrace._results.values import is_storable_text, snapshot, to_python

Values = Sequence[Any] | np.ndarray

_RESERVED = {
    **dict.fromkeys(
        ["problem", "config", "seed", "step", "coordinate", "sample"], "a dimension of the result"
    ),
    **dict.fromkeys(
        [
            *("entry", "problem_name", "diverged_at", "overflowed", "steps_to_target"),
            *("gradient_evaluations", "evaluations_to_target"),
        ],
        "a variable of the result",
    ),
    **dict.fromkeys(["params", "final_params"], "the result's kept parameters"),
    **dict.fromkeys(["configurations", "diverged", "note"], "a column of the leaderboard"),
}
_DERIVED = re.compile(r"(.+)_(?:label|axis\d+)", re.DOTALL)


@dataclass(frozen=True)
class Space:
    """The configurations of one entry, or the members of one problem sweep.

    Attributes:
        axes: The configurations are the C-order product of these. Each maps argument names to
            values of equal length: one name for a grid, several for a quasi-random sample.
            Values are a float64 or int64 array with one row a value, or a tuple of any objects.
        constants: The factory's other arguments.
    """

    axes: tuple[Mapping[str, Values], ...] = ()
    constants: Mapping[str, object] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(next(iter(axis.values()))) for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def swept(self) -> list[str]:
        return [name for axis in self.axes for name in axis]

    @property
    def names(self) -> list[str]:
        return [*self.swept, *self.constants]

    def values(self, name: str) -> Values:
        """An argument's values: one for a constant, and none if the space does not have it."""
        for axis in self.axes:
            if name in axis:
                return axis[name]
        return (self.constants[name],) if name in self.constants else ()

    def arguments(self, index: int) -> dict[str, Any]:
        """The factory's keyword arguments for one configuration, with scalars as Python's."""
        swept = {
            name: values[int(position)]
            for axis, position in zip(self.axes, np.unravel_index(index, self.shape), strict=True)
            for name, values in axis.items()
        }
        given = {**swept, **self.constants}
        return {name: snapshot(to_python(value)) for name, value in given.items()}

    def snapshot(self) -> "Space":
        """The space as it is now, whatever becomes of the user's dicts, lists and arrays."""
        return Space(snapshot(self.axes), snapshot(self.constants))


def label_name(argument: str) -> str:
    """The text coordinate of an argument that takes both numbers and other values."""
    return f"{argument}_label"


def value_dims(argument: str, ndim: int) -> tuple[str, ...]:
    """The dimensions of one value of an argument that is swept over arrays."""
    return tuple(f"{argument}_axis{axis}" for axis in range(ndim))


def check_names(
    entries: Mapping[str, Space], problems: Mapping[str, Space] | None, metrics: Iterable[str]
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
            for problem, space in (problems or {}).items()
            for name in space.swept
        }
    )
    claim(
        {
            name: (f"the argument {name!r} of entry {entry!r}", _rename(name))
            for entry, space in entries.items()
            for name in space.names
        }
    )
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
