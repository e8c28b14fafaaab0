"""Static groups: cutting a sweep into selections whose remaining arguments can be traced."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from jaxrace._arguments import as_real
from jaxrace._code import code_in, is_library_code
from jaxrace._sweep import Sweep, Values

MAX_GROUPS = 64
# Groups made because the factory treats tracers differently mostly share one program again.
_MAX_CHECKED_GROUPS = 4096
_MAX_CORNERS = 32
_MAX_BUILT = 128  # calling a factory takes about 0.1 ms
_SPECIAL = (0, 1, math.inf, -math.inf)  # the values that code singles out

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Selection:
    """Some configurations of a sweep: a product of positions on each of its axes.

    Attributes:
        static: The swept arguments that have one value here, and are passed as Python objects.
            The others are traced.
    """

    sweep: Sweep
    positions: tuple[np.ndarray, ...]
    static: Mapping[str, Any]

    @classmethod
    def of(cls, sweep: Sweep) -> "Selection":
        return cls(sweep, tuple(np.arange(length) for length in sweep.shape), {})

    @property
    def traced(self) -> list[str]:
        return [name for axis in self.sweep.axes for name in axis if name not in self.static]

    @property
    def size(self) -> int:
        return math.prod(map(len, self.positions))

    @property
    def signature(self) -> Hashable:
        """Equal for selections of one factory's sweeps that have the same trace."""
        static = tuple((name, _identity(value)) for name, value in self.static.items())
        return static, tuple(self.traced), tuple(self.placeholders())

    def build(self, traced_values: Iterable[Any]) -> Any:
        """What the factory makes, given a value for each traced argument."""
        return self._call(traced_values) if self.traced else self._built_once

    @functools.cached_property
    def _built_once(self) -> Any:
        """A factory may draw random numbers, and every trace must meet the same ones."""
        return self._call(())

    def _call(self, traced_values: Iterable[Any]) -> Any:
        traced = dict(zip(self.traced, traced_values, strict=True))
        # What does not depend on a traced argument is worked out now, and not at every step.
        with jax.ensure_compile_time_eval():
            return self.sweep.factory(**self.sweep.constants, **self.static, **traced)

    def indices(self) -> np.ndarray:
        """Each configuration's number in the whole sweep."""
        if not self.positions:
            return np.zeros(1, np.int64)
        return np.ravel_multi_index(np.ix_(*self.positions), self.sweep.shape).ravel()

    def columns(self) -> list[np.ndarray]:
        """For each traced argument, its value in every configuration, as JAX's float or int."""
        lengths = [len(chosen) for chosen in self.positions]
        columns = []
        for name, (axis, values) in self._traced_values().items():
            spread = np.repeat(_narrow(name, values), math.prod(lengths[axis + 1 :]), axis=0)
            columns.append(np.tile(spread, (math.prod(lengths[:axis]), *[1] * (spread.ndim - 1))))
        return columns

    def placeholders(self) -> list[jax.ShapeDtypeStruct]:
        """Stand-ins for the traced arguments. They are weakly typed, as Python's numbers are."""
        return [
            jax.ShapeDtypeStruct(values.shape[1:], _dtype(values), weak_type=True)
            for _, values in self._traced_values().values()
        ]

    def values(self) -> list[Any]:
        """The traced arguments of the first configuration, as they were given."""
        located = map(self._locate, self.traced)
        return [_item(values, self.positions[axis][0]) for axis, values in located]

    def corners(self) -> list["Selection"]:
        """Single configurations that take in the extremes: the lowest first, the highest last.

        Arguments that vary together may be tied by a rule, such as `warmup < total`, so the
        extremes of their sums, differences, products and ratios count too.
        """
        columns: list[list[np.ndarray]] = [[] for _ in self.positions]
        for axis, values in self._traced_values().values():
            rows = values.reshape(len(values), -1)
            columns[axis] += [rows[:, 0]] if rows.shape[1] == 1 else [rows.min(1), rows.max(1)]
        choices = [_extremes(own) for own in columns]
        chosen: Iterable[tuple[int, ...]] = itertools.product(*choices)
        if math.prod(map(len, choices)) > _MAX_CORNERS:
            turns = [*range(max(map(len, choices)) - 1), -1]
            chosen = (tuple(own[turn % len(own)] for own in choices) for turn in turns)
        return list(map(self._only, chosen))

    def each(self) -> list["Selection"]:
        return list(map(self._only, np.ndindex(*map(len, self.positions))))

    def split(
        self, name: str, is_static: Callable[[Any], bool] = lambda _: True
    ) -> list["Selection"]:
        """One selection for each static value of an argument, and one for its other values."""
        axis, values = self._locate(name)
        members: dict[Any, list[int]] = {}
        for position in self.positions[axis].tolist():
            value = _item(values, position)
            members.setdefault(_identity(value) if is_static(value) else None, []).append(position)
            _refuse_many_groups(len(members), [name], _MAX_CHECKED_GROUPS)
        return [
            Selection(
                self.sweep,
                (*self.positions[:axis], np.array(chosen), *self.positions[axis + 1 :]),
                self.static if label is None else {**self.static, name: _item(values, chosen[0])},
            )
            for label, chosen in members.items()
        ]

    def with_static(self, names: Container[str], most: int = MAX_GROUPS) -> list["Selection"]:
        """One selection for each combination of those arguments that are traced here."""
        return _split_all([self], [name for name in self.traced if name in names], most=most)

    def pinned(self, names: Iterable[str]) -> "Selection":
        """The first configuration alone, with `names` static."""
        first = self._only([0] * len(self.positions))
        for name in names:
            (first,) = first.split(name)
        return first

    def _only(self, places: Iterable[int]) -> "Selection":
        pairs = zip(self.positions, places, strict=True)
        return Selection(self.sweep, tuple(own[i : i + 1] for own, i in pairs), self.static)

    def _locate(self, name: str) -> tuple[int, Values]:
        return next((i, axis[name]) for i, axis in enumerate(self.sweep.axes) if name in axis)

    def _traced_values(self) -> dict[str, tuple[int, np.ndarray]]:
        found = {}
        for name in self.traced:
            axis, values = self._locate(name)
            chosen = self.positions[axis]
            is_array = isinstance(values, np.ndarray)
            found[name] = (
                axis,
                values[chosen] if is_array else np.array([values[i] for i in chosen]),
            )
        return found

    def inexact_integers(self) -> list[str]:
        """The arguments with an integer that their traced dtype cannot hold exactly."""
        found = []
        for name, (axis, values) in self._traced_values().items():
            given, dtype = self.sweep.axes[axis][name], _dtype(values)
            if dtype.kind == "i":
                wholes, limit = values, np.iinfo(dtype).max
            else:
                items = (
                    ()
                    if isinstance(given, np.ndarray)
                    else (given[i] for i in self.positions[axis])
                )
                wholes = np.array([x for x in items if isinstance(x, int)])
                limit = 2 ** (np.finfo(dtype).nmant + 1)
            if np.abs(wholes).max(initial=0) > limit:
                found.append(name)
        return found


@dataclass
class Faithful(Generic[T]):
    """A trace, and the plain values that it is known to agree with."""

    traced: T
    ways: set[Hashable] = field(default_factory=set)  # that the factory went
    ends: list[float] = field(default_factory=list)  # of the first argument

    def covers(self, way: Hashable, one: Selection, is_end: bool) -> bool:
        is_within = bool(self.ends) and min(self.ends) <= _first_value(one) <= max(self.ends)
        return way in self.ways and (is_within or not is_end)


def trace_selections(
    whole: Selection,
    trace: Callable[[Selection], T],
    agree: Callable[[T, T, list[Any]], bool],
    builds_all: bool,
    known: dict[Hashable, Faithful[T]] | None = None,
) -> list[tuple[Selection, T]]:
    """Cut `whole` into as few selections as can be traced faithfully, and give each its trace.

    Args:
        agree: Whether a trace, given the values of its arguments, equals one from plain values.
        builds_all: Whether the factory is cheap enough to call for each of some configurations.
        known: By signature, traces of the same code. They are used again, and added to.
    """
    objects = [name for name in whole.traced if not isinstance(whole._locate(name)[1], np.ndarray)]
    pending = _split_all([whole], objects, lambda value: as_real(value) is None)
    done: list[tuple[Selection, T]] = []
    most = MAX_GROUPS
    while pending:
        selection = pending.pop(0)
        if untraceable := selection.inexact_integers():
            parts = _split_all([selection], untraceable)
        else:
            shown = _show_plain_values(selection, builds_all)
            found = known.get(selection.signature) if known else None
            for name, (_, values) in selection._traced_values().items():
                _narrow(name, values)  # Its refusal is no reason to stop tracing the argument.
            try:
                found = found or Faithful(trace(selection))
            except Exception:
                if not selection.traced:
                    raise
                # An error with nothing traced is the user's own, and is theirs to see.
                trace(selection.pinned(selection.traced))
                parts = _split_all([selection], _culprits(selection, trace))
            else:
                new = [each for each in shown if not found.covers(*each)]
                doubtful = list({one.indices().item(): one for _, one, _ in new}.values())
                parts = _faithful_parts(selection, found.traced, doubtful, trace, agree)
                if not parts:
                    done.append((selection, found.traced))
                    if known is not None:
                        found.ways.update(way for way, *_ in new)
                        found.ends += [_first_value(one) for _, one, is_end in new if is_end]
                        known[selection.signature] = found
                    continue
                most = _MAX_CHECKED_GROUPS
        pending = parts + pending
        _refuse_many_groups(len(done) + len(pending), parts[0].static, most)
    return done


def _first_value(one: Selection) -> float:
    return float(np.min(one.values()[0]))


def _show_plain_values(
    selection: Selection, builds_all: bool
) -> list[tuple[Hashable, Selection, bool]]:
    """Let the factory check values that it can see, and say whose traces to compare.

    Those are the lowest and highest configurations, which are ends, and one for each other way
    that the factory went. Each comes after its way, and before whether it is an end.
    """
    if not selection.traced:
        return []
    sweep, corners = selection.sweep, selection.corners()
    # The tests hold the libraries' own factories to treating a traced float as a plain one.
    is_trusted = is_library_code((sweep.factory, dict(sweep.constants), dict(selection.static)))
    shows_all = builds_all and not is_trusted and selection.size <= _MAX_BUILT

    def way(one: Selection) -> Hashable:
        built = one.build(values := one.values())
        kinds = [(type(x), x if np.ndim(x) == 0 and x in _SPECIAL else None) for x in values]
        return None if is_trusted else (*kinds, *code_in(built))

    ends = [(way(one), one, True) for one in (corners[0], corners[-1])]
    others: dict[Hashable, Selection] = {}
    for one in selection.each() if shows_all else corners[1:-1]:
        others.setdefault(way(one), one)
    if is_trusted and all(like.dtype.kind == "f" for like in selection.placeholders()):
        return []
    return ends + [
        (x, one, False) for x, one in others.items() if x not in (ends[0][0], ends[1][0])
    ]


def _faithful_parts(
    selection: Selection,
    traced: T,
    doubtful: list[Selection],
    trace: Callable[[Selection], T],
    agree: Callable[[T, T, list[Any]], bool],
) -> list[Selection]:
    """Smaller selections to try, if the trace differs from a plain one; else none."""
    plains = {one: trace(one.pinned(one.traced)) for one in doubtful}
    wrong = [one for one, plain in plains.items() if not agree(traced, plain, one.values())]
    if not wrong:
        return []

    def require_agreement(partly: Selection) -> None:
        if not agree(trace(partly), plains[wrong[0]], partly.values()):
            raise ArithmeticError

    names = _culprits(wrong[0], require_agreement)
    if len(wrong) == len(doubtful) or len(names) > 1:
        return _split_all([selection], names, most=_MAX_CHECKED_GROUPS)
    # Some values agree, so perhaps only a few, such as 0, are special.
    special = [_identity(one.pinned(names).static[names[0]]) for one in wrong]
    return selection.split(names[0], lambda value: _identity(value) in special)


def _culprits(selection: Selection, attempt: Callable[[Selection], Any]) -> list[str]:
    """The arguments that must be static for `attempt` not to raise on the first configuration."""
    static = selection.traced
    for name in selection.traced:
        others = [other for other in static if other != name]
        if not others:
            break
        try:
            attempt(selection.pinned(others))
        except Exception:
            continue
        static = others
    return static


def _split_all(
    selections: list[Selection],
    names: list[str],
    is_static: Callable[[Any], bool] = lambda _: True,
    most: int = MAX_GROUPS,
) -> list[Selection]:
    for name in names:
        selections = [part for each in selections for part in each.split(name, is_static)]
        _refuse_many_groups(len(selections), selections[0].static, most)
    return selections


def _refuse_many_groups(count: int, names: Iterable[str], most: int) -> None:
    if count > most:
        raise ValueError(
            f"{' and '.join(names)} cannot be traced, so each value is a static group of its "
            f"own, and there are over {most:,}. Sweep fewer values, or use a factory that "
            "does not branch on them in Python: jaxrace.schedules has such schedules."
        )


def _extremes(columns: list[np.ndarray]) -> list[int]:
    """The rows at which a column, or a simple function of two, is least or greatest."""
    if not columns:
        return [0]
    with np.errstate(all="ignore"):
        pairs = itertools.combinations(columns, 2)
        mixed = (x for a, b in pairs for x in (a + b, a - b, a * b, a / b))
        ends = [(int(x.argmin()), int(x.argmax())) for x in itertools.chain(columns, mixed)]
    first, last = ends[0]
    others = {row for pair in ends for row in pair} - {first, last}
    return list(dict.fromkeys([first, *sorted(others), last]))


def _identity(value: Any) -> tuple[type, Any]:
    """Equal for the repeats of a number, a flag, a string or one object along an axis."""
    return type(value), value if isinstance(value, str | int | float) else id(value)


def _item(values: Values, position: int) -> Any:
    value = values[position]
    return value.item() if isinstance(value, np.generic) else value


def _dtype(values: np.ndarray) -> np.dtype:
    return jax.dtypes.result_type(int if values.dtype.kind == "i" else float)


def _narrow(name: str, values: np.ndarray) -> np.ndarray:
    """`values` in JAX's dtype, unless that turns a float into 0, 1 or infinity."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = values.astype(_dtype(values))
    if values.ndim == 1 and values.dtype.kind == "f":
        # A grid may hold 1 - 1e-16 where 1 was meant.
        lost = (narrow == 1) & (1 - values > 1e-14)
        lost |= np.isinf(narrow) & np.isfinite(values)
        lost |= (np.abs(narrow) < np.finfo(narrow.dtype).tiny) & (values != 0)
        if lost.any():
            raise ValueError(
                f"{name}={_item(values, int(lost.argmax()))!r} cannot be held in {narrow.dtype}. "
                "Race in float64, inside `with jax.enable_x64(True):`."
            )
    return narrow
