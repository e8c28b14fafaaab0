"""Entries that take turns in one program, so that their model is compiled once.

The program holds every entry's update as a branch, and a constant says whose turn it is. Its
state has room for that of any one of them.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxrace._compiler.flat import flattened, restored
from jaxrace._compiler.graph import Builder, Graph, Type
from jaxrace._compiler.groups import Group, Roles, as_many_checked
from jaxrace._compiler.trace import Traced

# For a group of a graph's values: the types that all entries share, and where one's own lie.
Room = tuple[tuple[Type, ...], tuple[int, ...]]

_FREE_FORMS = "constants", "hypers", "state", "checked"


@dataclass(frozen=True, eq=False, kw_only=True)
class Turn(Group):
    """A group whose graphs serve others too. Its `state` is still the form of its own."""

    same: tuple[bool, ...] = ()
    own_leaves: Sequence[int] = ()


def likeness(group: Group) -> Hashable:
    """Groups can take turns if this is equal."""
    forms = tuple(
        (name, tuple(graph.types[x] for x in values))
        for graph in (traced.graph for traced in _traces(group))
        for name, values in (*graph.inputs.items(), *graph.outputs.items())
        if name not in _FREE_FORMS
    )
    return forms, group.hazards, group.rules, group.watching and group.watching.names


def in_turns(groups: Sequence[Group]) -> Sequence[Group]:
    """The same groups, all with the same graphs."""
    if len(groups) == 1:
        return groups
    steps = [group.graphs.step for group in groups]
    hypers, hyper_places = _seats([_types(step, "hypers") for step in steps])
    leaves, leaf_places = _seats(
        [
            list(zip(_types(step, "state"), group.same, strict=True))
            for step, group in zip(steps, groups, strict=True)
        ]
    )
    state, same = zip(*leaves, strict=True)
    rooms = tuple(
        (("hypers", (hypers, own_hypers)), ("state", (state, own_leaves)))
        for own_hypers, own_leaves in zip(hyper_places, leaf_places, strict=True)
    )
    joined = [
        Traced(_joined(tuple(x.graph for x in own), rooms), [c for x in own for c in x.constants])
        for own in zip(*map(_traces, groups), strict=True)
    ]

    def turn(index: int, group: Group) -> Turn:
        init, step, score, *watch = (
            Traced(graph, [np.int32(index), *constants]) for graph, constants in joined
        )
        columns = [np.zeros((len(group.configs), *kind.shape), kind.dtype) for kind in hypers]
        for place, column in zip(hyper_places[index], group.hypers, strict=True):
            columns[place] = column
        changed: dict[str, Any] = {
            "traced": Roles(init, step, score),
            "hypers": columns,
            "watching": group.watching and group.watching._replace(traced=watch[0]),
        }
        kept = {field.name: getattr(group, field.name) for field in fields(Group)}
        return Turn(**kept | changed, same=same, own_leaves=leaf_places[index])

    return [turn(*pair) for pair in enumerate(groups)]


def _traces(group: Group) -> list[Traced]:
    return [*group.traced, *([group.watching.traced] if group.watching else [])]


def _types(graph: Graph, group: str) -> list[Type]:
    return [graph.types[name] for name in graph.inputs[group]]


def _seats(needs: Sequence[Sequence[Any]]) -> tuple[tuple[Any, ...], list[tuple[int, ...]]]:
    """The shortest list that holds each of these, and the places of their items in it."""
    places: dict[tuple[Any, int], int] = {}
    found = []
    for kinds in needs:
        seen, own = Counter[Any](), []
        for kind in kinds:
            seen[kind] += 1
            own.append(places.setdefault((kind, seen[kind]), len(places)))
        found.append(tuple(own))
    return tuple(kind for kind, _ in places), found


@dataclass(frozen=True, eq=False)
class _Branching(Graph):
    """Whichever of some graphs its first constant chooses."""

    branches: tuple[Graph, ...]

    def only(self, *outputs: str, effects: bool = False) -> Graph:
        """Each branch is cut down first, so what one output needs stays apart from the others."""
        cut = tuple(branch.only(*outputs, effects=effects) for branch in self.branches)
        return _switch(cut).only(*outputs, effects=effects)


@functools.lru_cache(maxsize=256)
def _joined(graphs: tuple[Graph, ...], rooms: tuple[tuple[tuple[str, Room], ...], ...]) -> Graph:
    constants, branches = [Type((), np.dtype(np.int32))], []
    firsts = []
    for graph in graphs:
        firsts.append(len(constants))
        constants += _types(graph, "constants")
    checked = max(len(graph.outputs.get("checked", ())) for graph in graphs)
    for graph, first, own in zip(graphs, firsts, rooms, strict=True):
        places = tuple(range(first, first + len(graph.inputs["constants"])))
        branches.append(
            _seated(graph, {"constants": (tuple(constants), places), **dict(own)}, checked)
        )
    whole = _switch(tuple(branches))
    return _Branching(
        whole.types, whole.literals, whole.ops, whole.inputs, whole.outputs, tuple(branches)
    )


def _seated(graph: Graph, rooms: Mapping[str, Room], checked: int) -> Graph:
    """`graph` with the inputs and outputs that all entries share."""
    builder, inputs, outputs = Builder(graph), dict(graph.inputs), dict(graph.outputs)
    builder.ops = list(graph.ops)

    def among(others: Sequence[int], group: str, own: Sequence[int]) -> tuple[int, ...]:
        by_place = dict(zip(rooms[group][1], own, strict=True))
        return tuple(by_place.get(place, other) for place, other in enumerate(others))

    for group in rooms.keys() & inputs.keys():
        inputs[group] = among(list(map(builder.value, rooms[group][0])), group, inputs[group])
    if "state" in outputs:
        spare = inputs.get("state") or builder.add_traced(
            lambda: [lax.full(kind.shape, 0, kind.dtype) for kind in rooms["state"][0]], []
        )
        outputs["state"] = among(spare, "state", outputs["state"])
    if "checked" in outputs:
        outputs["checked"] = tuple(as_many_checked(outputs["checked"], checked))
    return builder.finish(inputs, outputs)


@functools.lru_cache(maxsize=1024)
def _switch(branches: tuple[Graph, ...]) -> Graph:
    """Whichever branch the first constant chooses. What all just pass on stays outside."""
    builder = Builder()
    kinds = {"constants": [Type((), np.dtype(np.int32))]}
    kinds |= {group: _types(graph, group) for graph in branches for group in graph.inputs}
    inputs = {group: list(map(builder.value, own)) for group, own in kinds.items()}

    def sources(graph: Graph) -> list[int | None]:
        names = {
            x: y
            for group, own in graph.inputs.items()
            for x, y in zip(own, inputs[group], strict=True)
        }
        return [names.get(x) for own in graph.outputs.values() for x in own]

    passed = [x[0] if len(set(x)) == 1 else None for x in zip(*map(sources, branches), strict=True)]

    names, structure = jax.tree.flatten(inputs)

    def branch(graph: Graph, given: Any) -> Any:
        results = (x for own in graph(**restored(given)).values() for x in own)
        return flattened([x for x, source in zip(results, passed, strict=True) if source is None])

    def chosen(*leaves: Any) -> list[Any]:
        given = jax.tree.unflatten(structure, leaves)
        each = [functools.partial(branch, graph) for graph in branches]
        return restored(lax.switch(given["constants"][0], each, flattened(given)))

    made = iter(builder.add_traced(chosen, names))
    results = (next(made) if source is None else source for source in passed)
    outputs = {group: [next(results) for _ in own] for group, own in branches[0].outputs.items()}
    return builder.finish(inputs, outputs)
