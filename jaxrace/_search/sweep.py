"""`sweep`: a factory, and the configurations with which to call it."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxrace._arguments import is_list, name_of, suggestion, whole_number
from jaxrace._search.axes import Axis, Fixed, Values, as_values, axis_size
from jaxrace._search.distributions import Distribution, draw
from jaxrace._values import snapshot, to_python

# One value of these is itself a list, so a bare list could be one value or many.
LIST_VALUED = {"start", "split", "minimum", "bounds", "plot_bounds"}


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """Configurations of a factory: the product of its axes, the last varying fastest.

    Attributes:
        factory: Makes an optimizer or a problem from keyword arguments. In a sweep that was read
            from a result, it is a placeholder.
        axes: Each maps argument names to values that vary together. A distribution stands in
            place of its values until `sample` draws them.
        constants: The arguments that do not vary.
    """

    factory: Callable[..., Any]
    axes: tuple[Mapping[str, Any], ...] = ()
    constants: Mapping[str, Any] = field(default_factory=dict)

    @property
    def distributions(self) -> dict[str, Distribution]:
        """The arguments that are still to be drawn."""
        return {
            name: values
            for axis in self.axes
            for name, values in axis.items()
            if isinstance(values, Distribution)
        }

    @property
    def shape(self) -> tuple[int, ...]:
        if undrawn := self.distributions:
            name, distribution = next(iter(undrawn.items()))
            raise ValueError(
                f"{name}={distribution} is a distribution, so say how many configurations to "
                "draw: sweep(...).sample(64)."
            )
        return tuple(len(next(iter(axis.values()))) for axis in self.axes)

    @property
    def size(self) -> int:
        """The number of configurations."""
        return math.prod(self.shape)

    @property
    def swept(self) -> list[str]:
        """The names of the arguments that vary."""
        return [name for axis in self.axes for name in axis]

    @property
    def names(self) -> list[str]:
        """Those, and then the names of the constants."""
        return [*self.swept, *self.constants]

    def values(self, name: str) -> Values:
        """An argument's values: one for a constant, and none if the sweep does not have it."""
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

    def sample(self, n: int, seed: int = 0) -> "Sweep":
        """Draw `n` quasi-random points from the distributions together.

        The points form one axis, which multiplies with any grids.
        """
        undrawn = self.distributions
        if not undrawn:
            raise ValueError(
                "This sweep has nothing to sample. Give an argument as uniform(lo, hi) or "
                "log_uniform(lo, hi), or race the grid as it is."
            )
        size = axis_size("n, the size of a sample,", n)
        points = draw(undrawn, size, whole_number("seed", seed, least=0))
        axes = (points if axis.keys() == undrawn.keys() else axis for axis in self.axes)
        return replace(self, axes=tuple(axes))

    def __repr__(self) -> str:
        varied = [
            f"{name}={values if isinstance(values, Distribution) else f'<{len(values)} values>'}"
            for axis in self.axes
            for name, values in axis.items()
        ]
        constants = [f"{name}={value!r}" for name, value in self.constants.items()]
        return f"sweep({', '.join([name_of(self.factory), *varied, *constants])})"


def sweep(factory: Callable[..., Any], /, **arguments: Any) -> Sweep:
    """Many configurations of an optimizer, or of a problem.

    Args:
        factory: Any function that returns an optax transformation, or a `Problem`.
        **arguments: Its keyword arguments. Lists, ranges, 1-D arrays and `axis(values)` are
            axes, which multiply in the order written. `uniform` and `log_uniform` wait for
            `.sample(n)`. Anything else, and `fixed(value)`, is a constant.

    Example:
        >>> import jaxrace
        >>> jaxrace.sweep(jaxrace.adam, learning_rate=[0.01, 0.1, 1.0], b1=[0.8, 0.9]).size
        6
    """
    if not callable(factory):
        raise TypeError(
            "sweep takes the function that makes an optimizer or a problem, as in "
            f"sweep(optax.adam, learning_rate=[...]), not a finished {type(factory).__name__}."
        )
    signature = inspect.signature(factory)
    _check_names(factory, signature, arguments)

    axes: list[Mapping[str, Values | Distribution]] = []
    undrawn: dict[str, Distribution] = {}
    constants = {}
    for name, given in arguments.items():
        _refuse_ambiguous(name, given, signature)
        if isinstance(given, Distribution):
            if not undrawn:
                axes.append(undrawn)
            undrawn[name] = given
        elif isinstance(given, Axis) or is_list(given):
            values = given.values if isinstance(given, Axis) else given
            axes.append({name: as_values(name, values, rows_are_points=name == "start")})
        else:
            constants[name] = given.value if isinstance(given, Fixed) else given
    return Sweep(factory, tuple(axes), constants)


def _check_names(factory: Any, signature: inspect.Signature, arguments: Mapping[str, Any]) -> None:
    parameters = signature.parameters.values()
    known = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for name in arguments:
            if name not in known:
                hint = suggestion(name, known) if known else "It takes none by name."
                raise TypeError(f"{name_of(factory)} has no argument {name!r}. {hint}")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise TypeError(f"sweep({name_of(factory)}, ...): {error}.") from None


def _refuse_ambiguous(name: str, given: Any, signature: inspect.Signature) -> None:
    default = signature.parameters[name].default if name in signature.parameters else None
    takes_a_list = name in LIST_VALUED or type(default) in (tuple, list) or is_list(default)
    if takes_a_list and (is_list(given) or getattr(given, "ndim", 0) > 1):
        raise ValueError(
            f"A list or array given as {name} could be one value or several. Write "
            f"{name}=axis(values) to sweep over its items, or {name}=fixed(value) to pass it whole."
        )
