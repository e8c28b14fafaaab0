"""`sweep`: the one table of configurations, with its axes and distributions."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxrace._arguments import (
    as_float64,
    as_real,
    finite_number,
    is_list,
    name_of,
    suggestion,
    whole_number,
)
from jaxrace._values import snapshot, to_python

# Floats are one float64 array with a row for each value, and ints one int64 array. Anything else is
# a tuple, as is a mix of the two, so that each keeps its type.
Values = np.ndarray | tuple[Any, ...]

# Five times the ten million runs of the largest benchmark.
MOST_VALUES = 50_000_000
# An iterator's size is learned only by drawing from it, and it may never end.
_MOST_DRAWN = 1_000_000

# One value of these is itself a list, so a bare list could be one value or many.
LIST_VALUED = {"start", "split", "minimum", "bounds", "plot_bounds"}


@dataclass(frozen=True, eq=False)
class Axis:
    values: Any


@dataclass(frozen=True, eq=False)
class Fixed:
    value: Any


@dataclass(frozen=True)
class Given:
    name: str


def given(name: str) -> Given:
    """An entry's argument whose value comes from the problem's sweep, or from the race.

    Args:
        name: An argument of the problem's sweep, "batch_size", or "steps" for the run's budget.
    """
    if not isinstance(name, str):
        raise TypeError(f"given takes the name of an argument, such as 'steps', not {name!r}.")
    return Given(name)


def axis(values: Iterable[Any]) -> Axis:
    """Sweep over the items of `values`, whatever they are: tuples, or the rows of an array."""
    if isinstance(values, str | set | frozenset) or not np.iterable(values):
        raise TypeError(f"axis takes a list or an array of values, not {values!r}.")
    if isinstance(values, Sized):
        _check_length("An axis", values)
        return Axis(values if hasattr(values, "ndim") or type(values) is range else list(values))
    drawn = list(itertools.islice(values, _MOST_DRAWN + 1))
    if len(drawn) > _MOST_DRAWN:
        raise ValueError(
            f"axis takes at most {_MOST_DRAWN:,} values from an iterator. Pass a list or an array."
        )
    return Axis(drawn)


def fixed(value: object) -> Fixed:
    """Pass `value` whole to every configuration, even if it is a list or an array."""
    return Fixed(value)


def grid(lo: float, hi: float, n: int) -> np.ndarray:
    """`n` evenly spaced values from `lo` to `hi`, both included."""
    ends = finite_number("lo", lo), finite_number("hi", hi)
    values = np.linspace(*ends, axis_size("n, the size of a grid,", n))
    return _tidy(values, np.abs(values).max(), *ends)


def log_grid(lo: float, hi: float, n: int) -> np.ndarray:
    """`n` values from `lo` to `hi`, both included, each a constant multiple of the last."""
    ends = finite_number("lo", lo), finite_number("hi", hi)
    if min(ends) <= 0:
        raise ValueError(f"log_grid needs positive ends, not {lo!r} and {hi!r}.")
    values = np.geomspace(*ends, axis_size("n, the size of a grid,", n))
    return _tidy(values, values, *ends)


def axis_size(name: str, n: Any) -> int:
    """`n` as the number of values on an axis, checked before any is made."""
    if (size := whole_number(name, n)) > MOST_VALUES:
        raise ValueError(
            f"{name} is {size:,}, and an axis holds at most {MOST_VALUES:,} values. Use fewer."
        )
    return size


def _check_length(name: str, values: Sized) -> None:
    # `len` overflows on a long enough range.
    if values[MOST_VALUES:] if isinstance(values, range) else len(values) > MOST_VALUES:
        raise ValueError(
            f"{name} has more than the {MOST_VALUES:,} values that an axis holds. Use fewer."
        )


def _tidy(values: np.ndarray, size: Any, lo: float, hi: float) -> np.ndarray:
    """Round to 14 digits of `size`, so that a label reads 0.3 and not 0.30000000000000004."""
    scale = 10.0 ** np.clip(13 - np.floor(np.log10(np.maximum(size, 1e-300))), 0, 300)
    # Only powers of ten up to 1e22 are exact.
    tidy = np.where(scale <= 1e22, np.round(values * scale) / scale, values)
    tidy[-1], tidy[0] = hi, lo
    return tidy


def as_values(name: str, given: Any, rows_are_points: bool) -> Values:
    """The values of an axis in their stored form, refusing an empty axis or a NaN."""
    _check_length(f"The grid of {name}", given)
    if len(given) == 0:
        raise ValueError(f"The grid of {name} is empty. Give it at least one value.")
    values = _as_numbers(given, rows_are_points)
    if values is None:
        items = given.tolist() if hasattr(given, "tolist") else given
        mixed = tuple(_as_python(item) for item in items)
        if not any(isinstance(item, float) and np.isnan(item) for item in mixed):
            return mixed
    elif not np.isnan(values).any():
        return values
    raise ValueError(f"The grid of {name} holds NaN. Every value must be a number.")


def _as_numbers(given: Any, rows_are_points: bool) -> np.ndarray | None:
    if not hasattr(given, "ndim"):
        kinds = set(map(type, given))
        if not kinds <= {int, float}:
            given = [_as_python(item) for item in given]
            kinds = {type(as_real(item)) for item in given}
        if type(None) in kinds:
            are_arrays = rows_are_points or all(hasattr(item, "ndim") for item in given)
            if not (are_arrays and len(set(map(np.shape, given))) == 1):
                return None
        elif int in kinds and len(kinds) > 1:
            return None
    array = np.asarray(given)
    if array.dtype.kind in "iu":
        return array.astype(np.int64) if array.max(initial=0) < 2**63 else None
    return as_float64(array) if array.dtype.kind in "fV" else None


def _as_python(item: Any) -> Any:
    if getattr(item, "shape", None) != ():
        return item
    return float(as_float64(item)) if isinstance(as_real(item), float) else item.item()


@dataclass(frozen=True, repr=False)
class Distribution:
    lo: float
    hi: float
    log: bool

    @property
    def knots(self) -> tuple[float, ...]:
        """The values at evenly spaced quantiles."""
        return self.lo, self.hi

    def quantile(self, share: np.ndarray) -> np.ndarray:
        if self.log:
            values = self.lo * (self.hi / self.lo) ** share
        else:
            values = self.lo + (self.hi - self.lo) * share
        return np.clip(values, self.lo, self.hi)

    def __repr__(self) -> str:
        return f"{'log_' * self.log}uniform({self.lo:g}, {self.hi:g})"


@dataclass(frozen=True, repr=False)
class Piecewise(Distribution):
    """Equally likely between each knot and the next. So it can span decades, and still reach 0."""

    inner: tuple[float, ...]

    @classmethod
    def through(cls, *knots: float) -> "Piecewise":
        return cls(float(knots[0]), float(knots[-1]), False, knots[1:-1])

    @property
    def knots(self) -> tuple[float, ...]:
        return self.lo, *self.inner, self.hi

    def quantile(self, share: np.ndarray) -> np.ndarray:
        return np.interp(share, np.linspace(0, 1, len(self.knots)), self.knots)

    def __repr__(self) -> str:
        return f"<spread over {', '.join(f'{knot:g}' for knot in self.knots)}>"


def uniform(lo: float, hi: float) -> Distribution:
    """Values spread evenly from `lo` to `hi`. A sweep draws them with `.sample(n)`."""
    return _between(lo, hi, log=False)


def log_uniform(lo: float, hi: float) -> Distribution:
    """Values spread evenly over the decades from `lo` to `hi`, as suits a learning rate."""
    return _between(lo, hi, log=True)


def _between(lo: float, hi: float, log: bool) -> Distribution:
    made = Distribution(finite_number("lo", lo), finite_number("hi", hi), log)
    if made.lo >= made.hi or (log and made.lo <= 0):
        raise ValueError(f"{made} needs {'0 < ' * log}lo < hi.")
    return made


def draw(distributions: Mapping[str, Distribution], n: int, seed: int) -> dict[str, np.ndarray]:
    """The first `n` points of a scrambled Sobol sequence, so a larger `n` extends a smaller."""
    from scipy.stats import qmc

    shares = qmc.Sobol(len(distributions), rng=seed).random_base2((n - 1).bit_length())[:n]
    return {
        name: distribution.quantile(column)
        for (name, distribution), column in zip(distributions.items(), shares.T, strict=True)
    }


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """Configurations of a factory: the product of its axes, the last varying fastest.

    Attributes:
        factory: Makes an optimizer or a problem from keyword arguments. In a sweep that was read
            from a result, it is a placeholder.
        axes: Each maps argument names to values that vary together. A distribution stands in
            place of its values until `sample` draws them.
        constants: The arguments that do not vary.
        given: The arguments that a race fills in, each with the name of its source.
    """

    factory: Callable[..., Any]
    axes: tuple[Mapping[str, Any], ...] = ()
    constants: Mapping[str, Any] = field(default_factory=dict)
    given: Mapping[str, str] = field(default_factory=dict)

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
        constants += [f"{name}=given({source!r})" for name, source in self.given.items()]
        return f"sweep({', '.join([name_of(self.factory), *varied, *constants])})"


def sweep(factory: Callable[..., Any], /, **arguments: Any) -> Sweep:
    """Many configurations of an optimizer, or of a problem.

    Args:
        factory: Any function that returns an optax transformation, or a `Problem`.
        **arguments: Its keyword arguments. Lists, ranges, 1-D arrays and `axis(values)` are
            axes, which multiply in the order written. `uniform` and `log_uniform` wait for
            `.sample(n)`. Anything else, and `fixed(value)`, is a constant. `given(name)` takes
            its value from the problem or the race.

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
    # `dict` has no signature, and makes the entries of Problem.from_step.
    signature = inspect.signature((lambda **_: None) if factory is dict else factory)
    _check_names(factory, signature, arguments)

    axes: list[Mapping[str, Values | Distribution]] = []
    undrawn: dict[str, Distribution] = {}
    constants, sources = {}, {}
    for name, given in arguments.items():
        _refuse_ambiguous(name, given, signature)
        if isinstance(given, Given):
            sources[name] = given.name
        elif isinstance(given, Distribution):
            if not undrawn:
                axes.append(undrawn)
            undrawn[name] = given
        elif isinstance(given, Axis) or is_list(given):
            values = given.values if isinstance(given, Axis) else given
            axes.append({name: as_values(name, values, rows_are_points=name == "start")})
        else:
            constants[name] = given.value if isinstance(given, Fixed) else given
    return Sweep(factory, tuple(axes), constants, sources)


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
