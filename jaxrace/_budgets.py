"""How many steps each run takes, and the values that an entry is `given`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from jaxrace._arguments import suggestion, whole_number
from jaxrace._sweep import Sweep
from jaxrace._values import label, listing
from jaxrace.problems import Problem

Steps: TypeAlias = int | Callable[..., int] | Mapping[str, int | Callable[..., int]] | None


@dataclass(frozen=True)
class Budgets:
    """The argument `steps`, checked.

    Attributes:
        by_entry: A number, a function of arguments, or None for the problem's own budget.
        known: The arguments of a problem that a study has already built.
        divisor: A study's short runs take this part of their budgets, and are given the whole.
    """

    by_entry: Mapping[str, Any]
    known: Mapping[str, Any] = field(default_factory=dict)
    divisor: int = 1

    @classmethod
    def of(cls, steps: Any, entries: Iterable[str]) -> "Budgets":
        if isinstance(steps, Budgets):
            return steps
        names = list(entries)
        if not isinstance(steps, Mapping):
            return cls(dict.fromkeys(names, _checked("steps", steps)))
        for name in steps.keys() - set(names):
            raise ValueError(f"steps names {name!r}, which is no entry. {suggestion(name, names)}")
        if missing := [name for name in names if name not in steps]:
            raise ValueError(f"steps needs a budget for every entry, and lacks {listing(missing)}.")
        return cls({name: _checked(f"steps[{name!r}]", steps[name]) for name in names})

    def reads(self, entry: str) -> list[str]:
        """The arguments on which an entry's budget depends."""
        if not callable(steps := self.by_entry[entry]):
            return []
        named = inspect.signature(steps).parameters.values()
        return [x.name for x in named if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]

    def whole(self, entry: str, arguments: Mapping[str, Any], of_problem: int | None) -> int:
        """The budget of one configuration, given its arguments and its problem's."""
        steps = self.by_entry[entry]
        if steps is None and of_problem is None:
            raise TypeError("steps= is needed, since the problem has no budget of its own.")
        if not callable(steps):
            return whole_number("The problem's steps", steps or of_problem)
        parameters = inspect.signature(steps).parameters
        for name in self.reads(entry):
            if name not in arguments and parameters[name].default is inspect.Parameter.empty:
                raise TypeError(
                    f"steps takes {name!r}, which is no argument of this entry or of the problem's "
                    f"sweep. {suggestion(name, arguments)}"
                )
        given = {name: arguments[name] for name in self.reads(entry) if name in arguments}
        call = ", ".join(f"{name}={label(value)}" for name, value in given.items())
        return whole_number(f"steps({call})", steps(**given))

    def shortened(self, whole: int) -> int:
        return max(1, whole // self.divisor)


def settings_of(problem: Problem, *arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What `steps` and `given` may name of a problem that was made with these arguments."""
    own = {"batch_size": problem._examples_a_step} if problem._examples_a_step else {}
    named = {name: value for each in arguments for name, value in each.items()}
    return named | own


def given_to(sweep: Sweep, of_problem: Mapping[str, Any], steps: int) -> dict[str, Any]:
    """The values of those of an entry's arguments that are `given`."""
    known = {**of_problem, "steps": steps}
    for argument, name in sweep.given.items():
        if name not in known:
            raise ValueError(
                f"{argument}=given({name!r}) names no argument of the problem's sweep. "
                f"{suggestion(name, known)} To pass on a setting that does not vary, write the "
                f"problem as sweep(factory, {name}=value)."
            )
    return {argument: known[name] for argument, name in sweep.given.items()}


def _checked(name: str, steps: Any) -> Any:
    return steps if steps is None or callable(steps) else whole_number(name, steps)
