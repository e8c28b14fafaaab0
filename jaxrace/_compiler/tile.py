"""Batching: the graphs of one run, applied to a tile of runs as an Algorithm for each part."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrace import _algorithm
from jaxrace._algorithm import Algorithm, Array, Info, Inputs, RunState, Status
from jaxrace._compiler import lanes
from jaxrace._compiler.graph import Graph
from jaxrace._compiler.hazards import hazards
from jaxrace._compiler.program import Constants, Draws, Part, Program, Records, Rows

Groups = dict[str, list[Any]]

STEP_OUTPUTS = "state", "loss", "evaluations"


class Varies(enum.Enum):
    """Along which of (rows, seeds) a value differs. It has an axis for just those."""

    BY_RUN = (0, 0)
    BY_ROW = (0, None)
    BY_SEED = (None, 0)
    NOT = (None, None)

    @property
    def rank(self) -> int:
        return self.value.count(0)


# How each group of a graph's inputs varies. Any other, and every output, varies by run.
_VARIES = {
    **dict.fromkeys(["constants", "step"], Varies.NOT),
    **dict.fromkeys(["arguments", "hypers"], Varies.BY_ROW),
    **dict.fromkeys(["seed", "key", "batch", "noise"], Varies.BY_SEED),
}


class Tile:
    """Takes one RunState for each part through `begin`, `advance` and `observe`.

    Between those calls, states are in the form that the program computes in: see `enter`.
    """

    def __init__(self, program: Program, constants: Constants, rows: Sequence[Rows]) -> None:
        self._program, self._parts, self._target = program, program.parts, constants.target
        self._rows = [self._form(own, 1) for own in rows]
        self._constants = self._form(constants.without_init() if program.in_lanes else constants, 0)

    def enter(self, runs: Sequence[RunState]) -> list[RunState]:
        """With each state as lanes, if that is the form. `lanes.to_arrays` undoes it."""
        return [
            run._replace(
                state=[
                    self._form(x, 0 if same else 2)
                    for x, same in zip(run.state, part.same, strict=True)
                ]
            )
            for run, part in zip(runs, self._parts, strict=True)
        ]

    def begin(self, seed: Array, statuses: Sequence[Status]) -> list[RunState]:
        algorithms = self._algorithms("init", [RunState([], 0, x) for x in statuses], seed=[seed])
        return [
            _algorithm.begin(algorithm, part.rules, [seed], status)
            for algorithm, part, status in zip(algorithms, self._parts, statuses, strict=True)
        ]

    def advance(self, runs: Sequence[RunState], drawn: Draws) -> list[RunState]:
        """One step, given its draws with the axes (seed, ...)."""
        given = self._form(drawn, 1)._asdict()
        return [
            _algorithm.advance(algorithm, part.rules, run, Inputs(run.step, **given), self._target)
            for algorithm, part, run in zip(
                self._algorithms("step", runs, **given), self._parts, runs, strict=True
            )
        ]

    def observe(
        self, runs: Sequence[RunState], seed: list[Array]
    ) -> tuple[list[Status], list[Records]]:
        statuses, records, seed = [], [], self._form(seed, 1)
        for algorithm, part, run in zip(
            self._algorithms("score", runs), self._parts, runs, strict=True
        ):
            run, scores = _algorithm.observe(algorithm, part.rules, run, seed, self._target)
            params = algorithm.params(run.state) if self._program.keeps_path else []
            statuses.append(run.status)
            records.append(Records(list(scores.values()), lanes.to_arrays(params)))
        return statuses, records

    def params(self, runs: Sequence[RunState]) -> list[list[Array]]:
        return [self._algorithm(i, x.status.alive, []).params(x.state) for i, x in enumerate(runs)]

    def gradients(self, runs: Sequence[RunState], drawn: Draws) -> list[list[Array]]:
        return self._shared("step", "gradient", runs, **drawn._asdict())

    def _algorithms(self, role: str, runs: Sequence[RunState], **drawn: Any) -> list[Algorithm]:
        """Each part's algorithm, for one call of the function that has this role."""
        results = self._shared(role, "results", runs, **drawn)
        return [self._algorithm(i, run.status.alive, results[i]) for i, run in enumerate(runs)]

    def _algorithm(self, index: int, alive: Array, shared: list[Any]) -> Algorithm:
        part, call = self._parts[index], functools.partial(self._call, index, shared=shared)

        def init(seed: list[Any]) -> list[Any]:
            return call("init", ["state"], alive, effects=True, seed=seed)["state"]

        def step(state: list[Any], inputs: Inputs) -> tuple[list[Any], Info]:
            given = {**inputs._asdict(), "step": self._form([inputs.step], 0), "state": state}
            early, healthy = {}, alive
            if _is_loss_known_first(part):  # A run that dies of it must not be updated.
                early = call("step", ["loss"], alive, **given)
                healthy = alive & _algorithm.is_sound(early["loss"][0])
            moved = call("step", STEP_OUTPUTS, healthy, effects=True, **given) | early
            loss, count = (
                next(iter(lanes.to_arrays(moved[x])), None) for x in ("loss", "evaluations")
            )
            return moved["state"], Info(loss, evaluations=count)

        def score(state: list[Any], seed: list[Any]) -> dict[str, Array]:
            scores = call("score", ["scores"], alive, effects=True, state=state, seed=seed)[
                "scores"
            ]
            return dict(zip(dict(part.rules.scores), lanes.to_arrays(scores), strict=True))

        def read(group: str, state: list[Any]) -> list[Any]:
            return call("score", [group], alive, state=state)[group]

        return Algorithm(
            init, step, score, *(functools.partial(read, x) for x in ("params", "checked"))
        )

    def _call(
        self,
        index: int,
        role: str,
        outputs: Sequence[str],
        alive: Array,
        effects: bool = False,
        **given: Any,
    ) -> Groups:
        """Some outputs of one part's graph."""
        part = self._parts[index]
        graph = getattr(part.graphs, role).only(*outputs, effects=effects)
        passes_on = not (graph.ops or graph.literals or graph.inputs.keys() - {"state"})
        if passes_on and in_common(graph, part.same).isdisjoint(sum(graph.outputs.values(), ())):
            return graph(**given)  # some leaves of the state, which need no batching
        given |= self._rows[index]._asdict()
        given["constants"] = getattr(self._constants.parts[index], role)
        function, inputs = self._batched(graph, part.same)
        return _on_the_living(graph, function, inputs, alive, given)

    def _shared(self, role: str, output: str, runs: Sequence[RunState], **drawn: Any) -> list[Any]:
        """For each part, what the problem's own graph gives. It is called once for them all."""
        if self._program.shared is None:
            return [[] for _ in runs]
        graph = getattr(self._program.shared, role).only(output, effects=True)
        operands = [
            self._call(i, role, ["operands"], run.status.alive, state=run.state)["operands"]
            for i, run in enumerate(runs)
        ]
        function, inputs = self._batched(graph, ())
        axes = {group: varies.value[0] for group, varies in inputs.items()}
        given = {
            "constants": getattr(self._constants.shared, role),
            "arguments": _stack([own.arguments for own in self._rows]),
            "operands": _stack(operands),
            **drawn,
        }
        is_lone = len(runs) == self._program.tile.runs == 1
        function = _over_axis(function, axes, 0, len(runs), is_lone)
        alive = _stack([run.status.alive for run in runs]) if hazards(graph) else None
        results = _on_the_living(graph, function, inputs, alive, given)[output]
        return [
            jax.tree.map(lambda x, i=i: lax.index_in_dim(x, i, keepdims=False), results)
            for i in range(len(runs))
        ]

    def _batched(
        self, graph: Graph, same: Sequence[bool]
    ) -> tuple[Callable[[Groups], Groups], Any]:
        """`graph` over the tile, and how each of its inputs varies."""
        by_name = {**_VARIES, "state": [Varies.NOT if so else Varies.BY_RUN for so in same]}
        inputs, outputs = (
            {group: by_name.get(group, Varies.BY_RUN) for group in groups}
            for groups in (graph.inputs, graph.outputs)
        )

        def function(groups: Groups) -> Groups:
            if not self._program.in_lanes:
                return graph(**groups)
            return lanes.call(graph, in_common(graph, same), **groups)

        tile, batched = self._program.tile, function
        for axis in (0, 1) if tile.rows_last else (1, 0):
            ins, outs = jax.tree.map(lambda varies, i=axis: varies.value[i], (inputs, outputs))
            batched = _over_axis(batched, ins, outs, tile[axis], is_lone=tile.runs == 1)
        return batched, inputs

    def _form(self, tree: Any, rank: int) -> Any:
        """Arrays with `rank` axes over runs, in the form that the program computes in."""
        return lanes.to_elements(tree, rank) if self._program.in_lanes else tree


def in_common(graph: Graph, same: Sequence[bool]) -> frozenset[int]:
    """The inputs that change with time, yet hold one value for all runs."""
    state = zip(graph.inputs.get("state", ()), same, strict=False)
    return frozenset([*(name for name, so in state if so), *graph.inputs.get("step", ())])


def _is_loss_known_first(part: Part) -> bool:
    step = part.graphs.step
    return part.rules.scored_every_step and bool(hazards(step)) and not hazards(step.only("loss"))


def _over_axis(function: Any, ins: Any, outs: Any, size: int, is_lone: bool) -> Any:
    """`jax.vmap`, which a lone run does without: it would take both branches of a cond."""
    if not is_lone:
        return jax.vmap(function, (ins,), outs, axis_size=size)

    def where_mapped(change: Any, axes: Any, tree: Any) -> Any:
        def each(axis: int | None, subtree: Any) -> Any:
            return subtree if axis is None else jax.tree.map(lambda x: change(x, [0]), subtree)

        return jax.tree.map(each, axes, tree, is_leaf=lambda axis: axis is None)

    return lambda x: where_mapped(
        lax.expand_dims, outs, function(where_mapped(lax.squeeze, ins, x))
    )


def _on_the_living(graph: Graph, function: Any, inputs: Any, alive: Array, given: Any) -> Groups:
    """Call the batched graph, such that its loops and callbacks never see a dead run's values.

    Dead runs borrow those of a live one. If there is none, it is not called, and gives zeros.
    """
    given = {group: given[group] for group in graph.inputs}
    if not hazards(graph):
        return function(given)

    def borrow(x: jax.Array) -> jax.Array:
        lender = x.reshape(alive.size, *x.shape[alive.ndim :])[alive.argmax()]
        return jnp.where(lax.broadcast_in_dim(alive, x.shape, range(alive.ndim)), x, lender)

    def sound(varies: Varies, tree: Any) -> Any:
        return jax.tree.map(borrow, tree) if varies is Varies.BY_RUN and alive.size > 1 else tree

    given, function = jax.tree.map(sound, inputs, given), jax.jit(function)  # traced only once
    likes = jax.eval_shape(function, given)
    return lax.cond(
        alive.any(), lambda: function(given), lambda: jax.tree.map(jnp.zeros_like, likes)
    )


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(
        lambda *xs: lax.concatenate([lax.expand_dims(x, [0]) for x in xs], 0), *trees
    )
