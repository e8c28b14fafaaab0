"""A jaxpr flattened into a graph that compares equal exactly when the mathematics is the same.

Users' code is traced afresh at every call and never looked at again: programs are built from
graphs and cached by them, so a new lambda compiles nothing and an edited global takes effect.
"""

import functools
import hashlib
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive

Groups = Mapping[str, tuple[int, ...]]

# Primitives that only wrap a jaxpr. Gradients are taken before flattening, so their rules can go.
_WRAPPERS = {"jit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call"}
_CALLBACKS = {"pure_callback", "io_callback", "debug_callback"}

_flattened: weakref.WeakKeyDictionary[Any, tuple["Graph", list[Any]]] = weakref.WeakKeyDictionary()


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


class Op(NamedTuple):
    primitive: Primitive
    params: Mapping[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    has_effects: bool = False

    def __call__(self, *operands: Any) -> Any:
        return self.primitive.bind(*operands, **self.primitive.get_bind_params(self.params))

    def has(self, primitives: Collection[str]) -> bool:
        """Whether it is one of these, or holds one at any depth."""
        is_one = self.primitive.name in primitives
        return is_one or any(graph.has(primitives) for graph in inner_graphs(self))


@dataclass(frozen=True, eq=False)
class Graph:
    """A function between named groups of arrays. Values are numbered from 0."""

    types: Sequence[Type]
    literals: Mapping[int, np.ndarray]
    ops: Sequence[Op]
    inputs: Groups
    outputs: Groups

    def __call__(
        self, apply: Callable[..., Any] = Op.__call__, /, **groups: Sequence[Any]
    ) -> dict[str, list[Any]]:
        """Groups that the graph does not take are ignored."""
        values: dict[int, Any] = dict(self.literals)
        for group, names in self.inputs.items():
            values.update(zip(names, groups[group] if names else (), strict=True))
        for op in self.ops:
            result = apply(op, *(values[name] for name in op.inputs))
            results = result if op.primitive.multiple_results else [result]
            values.update(zip(op.outputs, results, strict=True))
        return {group: [values[name] for name in names] for group, names in self.outputs.items()}

    def likes(self, names: Iterable[int], *leading: int) -> list[jax.ShapeDtypeStruct]:
        kinds = (self.types[name] for name in names)
        return [jax.ShapeDtypeStruct((*leading, *kind.shape), kind.dtype) for kind in kinds]

    def only(self, *outputs: str, effects: bool = False) -> "Graph":
        """The part that gives these groups, taking just the groups that it uses."""
        return _only(self, outputs, effects)

    def downstream(self, sources: Iterable[int]) -> set[int]:
        """Every value that depends on one of `sources`, themselves included."""
        reached = set(sources)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return reached

    def has(self, primitives: Collection[str]) -> bool:
        return any(op.has(primitives) for op in self.ops)

    def uses(self, group: str) -> bool:
        return not self._used.isdisjoint(self.inputs.get(group, ()))

    @functools.cached_property
    def _used(self) -> set[int]:
        groups = *(op.inputs for op in self.ops), *self.outputs.values()
        return {name for group in groups for name in group}

    @functools.cached_property
    def structure(self) -> tuple[Any, ...]:
        """All that identifies the graph, but for the values of its literals."""
        ops = tuple((op.primitive, params_key(op), op.inputs, op.outputs) for op in self.ops)
        return (
            tuple(self.types),
            tuple(self.literals),
            ops,
            *(tuple(x.items()) for x in (self.inputs, self.outputs)),
        )

    @functools.cached_property
    def _key(self) -> tuple[int, Any]:
        key = self.structure, tuple(value.tobytes() for value in self.literals.values())
        return hash(key), key

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._key == other._key


class Builder:
    """Collects values and operations, and makes a Graph of those that the outputs need."""

    def __init__(self, values_of: Graph | None = None) -> None:
        self.types: list[Type] = list(values_of.types) if values_of else []
        self.literals: dict[int, np.ndarray] = dict(values_of.literals) if values_of else {}
        self.ops: list[Op] = []

    def value(self, like: Any) -> int:
        # The token of an ordered effect has neither shape nor dtype.
        self.types.append(Type(getattr(like, "shape", ()), getattr(like, "dtype", None)))
        return len(self.types) - 1

    def literal(self, value: Any, dtype: Any) -> int:
        array = np.array(value, dtype)
        name = self.value(array)
        self.literals[name] = array
        return name

    def add_jaxpr(
        self, closed: Any, inputs: Sequence[int], constant: Callable[[Any], int]
    ) -> list[int]:
        """Append a jaxpr, with `constant` naming each array that it closes over."""
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        names = dict(zip(jaxpr.constvars, map(constant, consts), strict=True))
        names.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> int:
            if isinstance(atom, Literal):
                return self.literal(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
            return names[atom]

        for eqn in jaxpr.eqns:
            operands = tuple(map(read, eqn.invars))
            results: Sequence[int]
            if eqn.primitive.name in _WRAPPERS:
                inner = eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"]
                results = self.add_jaxpr(inner, operands, constant)
            elif _changes_only_weak_type(eqn):
                results = operands
            else:
                results = tuple(self.value(var.aval) for var in eqn.outvars)
                self.ops.append(Op(eqn.primitive, eqn.params, operands, results, bool(eqn.effects)))
            names.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def add_traced(self, function: Callable[..., Any], inputs: Sequence[int]) -> list[int]:
        """Append a JAX function of these values. What it closes over becomes literals."""
        likes = (jax.ShapeDtypeStruct(*self.types[name]) for name in inputs)
        closed = jax.make_jaxpr(function)(*likes)
        return self.add_jaxpr(closed, inputs, lambda x: self.literal(x, x.dtype))

    def needed(self, outputs: Mapping[str, Sequence[int]]) -> tuple[set[int], list[Op]]:
        """The values and operations behind `outputs` and behind any effects."""
        needed = {name for group in outputs.values() for name in group}
        ops = []
        for op in reversed(self.ops):
            if op.has_effects or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs, op.outputs)
                ops.append(op)
        return needed, ops[::-1]

    def finish(
        self, inputs: Mapping[str, Sequence[int]], outputs: Mapping[str, Sequence[int]]
    ) -> Graph:
        needed, ops = self.needed(outputs)
        needed.update(*inputs.values())
        renamed = {old: new for new, old in enumerate(sorted(needed))}

        def rename(names: Iterable[int]) -> tuple[int, ...]:
            return tuple(renamed[name] for name in names)

        return Graph(
            types=[self.types[old] for old in renamed],
            literals={renamed[old]: x for old, x in self.literals.items() if old in renamed},
            ops=[op._replace(inputs=rename(op.inputs), outputs=rename(op.outputs)) for op in ops],
            inputs={group: rename(names) for group, names in inputs.items()},
            outputs={group: rename(names) for group, names in outputs.items()},
        )


@functools.lru_cache(maxsize=2048)
def _only(graph: Graph, groups: tuple[str, ...], effects: bool) -> Graph:
    builder = Builder(graph)
    builder.ops = [op if effects else op._replace(has_effects=False) for op in graph.ops]
    outputs = {group: graph.outputs[group] for group in groups}
    needed = builder.needed(outputs)[0]
    inputs = {group: x for group, x in graph.inputs.items() if not needed.isdisjoint(x)}
    return builder.finish(inputs, outputs)


def is_jaxpr(value: Any) -> bool:
    """Whether it is a jaxpr that can run by itself. lineax holds some whose constants lie apart."""
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return False
    constants, names = getattr(value, "consts", ()), getattr(value, "jaxpr", value).constvars
    return len(constants) == len(names) and not any(
        isinstance(x, jax.core.Tracer) for x in constants
    )


def jaxprs_in(value: Any) -> list[Any]:
    """The jaxprs in one of an operation's parameters: itself, or a tuple's items."""
    if not isinstance(value, tuple):
        return [value] if is_jaxpr(value) else []
    return [x for x in value if is_jaxpr(x)]


def inner_graphs(op: Op) -> list[Graph]:
    """The bodies of a loop, the branches of a cond, and the like."""
    return [from_jaxpr(x)[0] for value in op.params.values() for x in jaxprs_in(value)]


def scan_layout(op: Op, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[int, int]:
    """How many of a scan's operands are fixed, and how many carried, given the shapes at each end.

    Releases of JAX describe this differently, but the ranks tell all.
    """
    body = op.params["jaxpr"]
    whole = sum(len(x) == aval.ndim for x, aval in zip(inputs, body.in_avals, strict=True))
    carried = sum(len(x) == aval.ndim for x, aval in zip(outputs, body.out_avals, strict=True))
    return whole - carried, carried


def from_jaxpr(closed: Any) -> tuple[Graph, list[Any]]:
    """The graph from `constants` and `operands` to `results` of a jaxpr, and those constants."""
    if closed not in _flattened:
        _flattened[closed] = _flatten(closed)
    return _flattened[closed]


def _flatten(closed: Any) -> tuple[Graph, list[Any]]:
    builder = Builder()
    constants: dict[int, Any] = {}

    def constant(array: Any) -> int:
        constants[name := builder.value(array)] = array
        return name

    arguments = [builder.value(var.aval) for var in getattr(closed, "jaxpr", closed).invars]
    results = builder.add_jaxpr(closed, arguments, constant)
    inputs = {"constants": list(constants), "operands": arguments}
    return builder.finish(inputs, {"results": results}), list(constants.values())


def params_key(op: Op) -> tuple[Any, ...]:
    # A callback is run from the function that it holds, and a PRNG's functions are JAX's own,
    # so the identity of either is all of it.
    is_callback = op.primitive.name in _CALLBACKS
    return tuple(
        (
            name,
            value if name == "impl" or (is_callback and callable(value)) else _as_key(value, name),
        )
        for name, value in op.params.items()
        if name != "policy"  # a checkpoint's policy matters only to a gradient not yet taken
    )


def _as_key(value: Any, name: str = "") -> Any:
    """A hashable stand-in that equals another only if the two surely mean the same."""
    if value is None or isinstance(value, str | np.dtype | type):
        return value
    if isinstance(value, int | float | complex | np.generic):
        return repr(value)  # 1, 1.0 and True are equal, and so are 0.0 and -0.0
    if isinstance(value, tuple | list):
        return tuple(map(_as_key, value))
    if isinstance(value, dict):
        return _as_key(list(value.items()))
    if name == "_prim" and type(value).__module__.startswith("jax."):
        return type(value), _as_key(vars(value))  # one of JAX's own composite primitives
    if is_jaxpr(value):
        graph, constants = from_jaxpr(value)
        return graph, _as_key(constants)
    if hasattr(value, "__array__"):
        return _array_key(value)
    try:
        hash(value)
    except TypeError:
        return object()
    # A function could read anything when it is called, which is after the key is made.
    return object() if callable(value) else value


def _array_key(value: Any) -> Any:
    if not isinstance(value.dtype, np.dtype):  # a PRNG key
        return object()
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()


def _changes_only_weak_type(eqn: Any) -> bool:
    is_cast = eqn.primitive.name == "convert_element_type"
    return is_cast and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype
