"""Batching: the graphs of one run, applied to a tile of runs as one Algorithm."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrace import _algorithm
from jaxrace._algorithm import Algorithm, Array, Info, Inputs, RunState, Status
from jaxrace._compiler import lanes, runs_last
from jaxrace._compiler.graph import Graph
from jaxrace._compiler.groups import as_many_checked
from jaxrace._compiler.hazards import hazards
from jaxrace._compiler.program import Constants, Draws, Program, Records, Rows
from jaxrace._compiler.runs_last import Wide

Groups = dict[str, list[Any]]

STEP_OUTPUTS = "state", "loss", "evaluations"
WATCHED_OUTPUTS = *STEP_OUTPUTS, "gradient", "update"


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
    **dict.fromkeys(["seed", "key", "batch", "noise", "drawn"], Varies.BY_SEED),
}


class Tile:
    """Takes a tile's RunState through `begin`, `advance` and `observe`.

    Between those calls, states are in the form that the program computes in: see `enter`.
    """

    def __init__(self, program: Program, constants: Constants, rows: Sequence[Rows]) -> None:
        self._program, self._parts, self._target = program, program.parts, constants.target
        self._rows = [self._form(own, Varies.BY_ROW) for own in rows]
        self._scorer = self
        if program.in_lanes and program.scores_as_arrays and constants.shared:
            self._scorer = Tile(program._replace(layout="vmap"), constants, rows)
            constants = constants._replace(shared=constants.shared._replace(score=[]))
        self._constants = self._form(constants.without_init() if program.in_lanes else constants)

    def enter(self, run: RunState) -> RunState:
        """With the states in the program's layout. `to_arrays` undoes it."""
        by_run = functools.partial(self._form, varies=Varies.BY_RUN)
        return run._replace(state=self._program.map(by_run, self._form, run.state))

    def begin(self, seed: Array, status: Status) -> RunState:
        return _algorithm.begin(self._algorithm(status), self._program.rules, [seed], status)

    def advance(self, run: RunState, drawn: Draws) -> tuple[RunState, Array]:
        """One step, given its draws with the axes (seed, ...); and the loss that it began from."""
        run, info = self._advance(run, drawn, STEP_OUTPUTS)
        return run, info.loss

    def advance_watched(self, run: RunState, drawn: Draws) -> tuple[RunState, list[Array]]:
        """The same step, and what is watched of it."""
        run, info = self._advance(run, drawn, WATCHED_OUTPUTS)
        # The watch's own loops must not see the parameters that this step ruined.
        status = _algorithm.check_parameters(self._algorithm(run.status), run).status
        values = []
        for i, part in enumerate(self._parts):
            given = {**info.shown[i], "state": run.state[i], "step": self._form([run.step])}
            own = self._call(i, "watch", ["watched"], status, effects=True, **given)["watched"]
            by_name, axes = (
                dict(zip(part.watched, to_arrays(own), strict=True)),
                status.alive.shape[1:],
            )
            values.append(
                [
                    by_name[name]
                    if name in by_name and by_name[name].shape[2:] == like.shape
                    else jnp.full(axes + like.shape, np.nan, like.dtype)
                    for name, like in self._program.watched.items()
                ]
            )
        return run, stack(values)

    def _advance(
        self, run: RunState, drawn: Draws, outputs: Sequence[str]
    ) -> tuple[RunState, Info]:
        *inputs, made = self._form(drawn, Varies.BY_SEED)
        algorithm, rules = self._algorithm(run.status, outputs, made), self._program.rules
        return _algorithm.advance(algorithm, rules, run, Inputs(run.step, *inputs), self._target)

    def observe(
        self, run: RunState, seed: list[Array], score: Array = None
    ) -> tuple[Status, Records]:
        """A record point. `score` stands for the one that would be worked out."""
        if self._scorer is not self:
            return self._scorer.observe(to_arrays(run), seed)
        algorithm, rules = self._algorithm(run.status), self._program.rules
        if score is not None:
            algorithm = algorithm._replace(score=lambda *_: {rules.scores[0][0]: score})
        seed = self._form(seed, Varies.BY_SEED)
        run, scores = _algorithm.observe(algorithm, rules, run, seed, self._target)
        params = stack(algorithm.params(run.state)) if self._program.keeps_path else []
        counts = [run.status.evaluations] * rules.counts_evaluations
        return run.status, Records(list(scores.values()), to_arrays(params), counts, [])

    def params(self, run: RunState) -> list[list[Array]]:
        return self._algorithm(run.status).params(run.state)

    def gradient(self, run: RunState, drawn: Draws) -> list[Array]:
        return self._shared(
            "step", "gradient", run.status, run.state, step=[run.step], **drawn._asdict()
        )

    def _algorithm(self, status: Status, outputs: Sequence[str] = (), made: Any = ()) -> Algorithm:
        """All parts as one algorithm, for runs with this status. Its `params` are by part.

        Args:
            outputs, made: What a step is to give, and what was drawn ahead from its key.
        """
        indices = range(len(self._parts))
        # Loops and callbacks are spared the steps of runs that have stopped, as of dead ones.
        going = status
        if self._program.rules.stops:
            going = status._replace(diverged=jnp.minimum(status.diverged, status.reached))

        def shared(role: str, states: Any, **drawn: Any) -> list[Any]:
            results = self._shared(role, "results", going, states, **drawn)
            return [_slice(results, i) for i in indices]

        def read(output: str, states: list[Any], **given: Any) -> list[Any]:
            """For each part, one output of its score graph."""
            calls = (
                self._call(i, "score", [output], status, state=states[i], **given) for i in indices
            )
            return [own[output] for own in calls]

        def init(seed: list[Any]) -> list[Any]:
            results = shared("init", [[] for _ in indices], seed=seed)
            call = functools.partial(self._call, role="init", outputs=["state"], status=status)
            return [call(i, effects=True, shared=results[i], seed=seed)["state"] for i in indices]

        def step(states: list[Any], inputs: Inputs) -> tuple[list[Any], Info]:
            given = {**inputs._asdict(), "step": self._form([inputs.step]), "drawn": made}
            results = shared("step", states, **given)
            moved = [
                self._step(i, going, outputs, state=states[i], shared=results[i], **given)
                for i in indices
            ]
            loss = next(iter(to_arrays(stack([own["loss"] for own in moved]))), None)
            counts = None
            if self._program.rules.counts_evaluations:
                one = [jnp.ones_like(status.evaluations[0])]
                (counts,) = stack([to_arrays(own["evaluations"]) or one for own in moved])
            return [own["state"] for own in moved], Info(loss, shown=moved, evaluations=counts)

        def score(states: list[Any], seed: list[Any], taken: Array) -> dict[str, Array]:
            if self._program.shared is None:
                scores = stack(read("scores", states, effects=True, seed=seed))
            else:  # Each part would only pick out its own share.
                given = {"seed": seed}
                if self._program.shared.score.uses("taken"):
                    each = jnp.broadcast_to(taken, status.alive.shape)
                    given["taken"] = self._form([each], Varies.BY_RUN, leading=1)
                scores = self._shared("score", "scores", status, states, **given)
            return dict(zip(dict(self._program.rules.scores), to_arrays(scores), strict=True))

        def checked(states: list[Any]) -> list[Any]:
            own = read("checked", states)
            most = max(map(len, own))
            found = stack([as_many_checked(leaves, most) for leaves in own])
            return found if self._program.in_lanes else to_arrays(found)

        def hold(is_held: Array, old: list[Any], new: list[Any]) -> list[Any]:
            return [
                [
                    after if same else _where(is_held[i], before, after)
                    for before, after, same in zip(old[i], new[i], self._parts[i].same, strict=True)
                ]
                for i in indices
            ]

        return Algorithm(init, step, score, functools.partial(read, "params"), checked, hold)

    def _step(self, index: int, status: Status, outputs: Sequence[str], **given: Any) -> Groups:
        step, early = self._parts[index].graphs.step, {}
        # A run that dies of its loss must not go on into the update's loops and callbacks.
        if (
            self._program.rules.scored_every_step
            and hazards(step)
            and not hazards(step.only("loss"))
        ):
            early = self._call(index, "step", ["loss"], status, **given)
            is_sound = _algorithm.is_sound(to_arrays(early["loss"][0]))
            status = status._replace(diverged=jnp.where(is_sound, status.diverged, 0))
        return self._call(index, "step", outputs, status, effects=True, **given) | early

    def _call(
        self,
        index: int,
        role: str,
        outputs: Sequence[str],
        status: Status,
        effects: bool = False,
        **given: Any,
    ) -> Groups:
        """Some outputs of one part's graph."""
        part = self._parts[index]
        whole: Any = part.watch if role == "watch" else getattr(part.graphs, role)
        graph = whole.only(*outputs, effects=effects)
        passes_on = not (graph.ops or graph.literals or graph.inputs.keys() - {"state"})
        if passes_on and in_common(graph, part.same).isdisjoint(sum(graph.outputs.values(), ())):
            return graph(**given)  # some leaves of the state, which need no batching
        given |= self._rows[index]._asdict()
        own = self._constants
        given["constants"] = (
            own.watch[index] if role == "watch" else getattr(own.parts[index], role)
        )
        function, inputs = self._batched(graph, part.same)
        alive = status.alive[index] if hazards(graph) else None
        return _on_the_living(graph, function, inputs, alive, given)

    def _shared(
        self, role: str, output: str, status: Status, states: Any, **drawn: Any
    ) -> list[Any]:
        """What the problem's own graph gives, by part. It is called once for them all."""
        if self._program.shared is None:
            return []
        graph = getattr(self._program.shared, role).only(output, effects=True)
        operands = [
            self._call(i, role, ["operands"], status, state=state)["operands"]
            for i, state in enumerate(states)
        ]
        function, inputs = self._batched(graph, ())
        axes = {group: varies.value[0] for group, varies in inputs.items()}
        given = {
            "constants": getattr(self._constants.shared, role),
            "arguments": stack([own.arguments for own in self._rows]),
            "operands": stack(operands),
            **drawn,
        }
        is_lone = len(states) == 1 and (self._program.tile.runs == 1 or self._has_runs_last)
        function = _over_axis(function, axes, 0, len(states), is_lone)
        alive = status.alive if hazards(graph) else None
        return _on_the_living(graph, function, inputs, alive, given)[output]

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
            if self._has_runs_last:
                return runs_last.call(graph, tile.axes, {"state": same}, **groups)
            if not self._program.in_lanes:
                return graph(**groups)
            return lanes.call(graph, in_common(graph, same), **groups)

        tile, batched = self._program.tile, function
        if self._has_runs_last:
            return function, inputs
        for axis in (0, 1) if tile.rows_last else (1, 0):
            ins, outs = jax.tree.map(lambda varies, i=axis: varies.value[i], (inputs, outputs))
            batched = _over_axis(batched, ins, outs, tile[axis], is_lone=tile.runs == 1)
        return batched, inputs

    @property
    def _has_runs_last(self) -> bool:
        return self._program.layout == "runs last"

    def _form(self, tree: Any, varies: Varies = Varies.NOT, leading: int = 0) -> Any:
        """Arrays in the program's layout. Their axes over runs follow `leading` others."""
        if self._program.in_lanes:
            return lanes.to_elements(tree, leading + varies.rank)
        if not self._has_runs_last or varies is Varies.NOT:
            return tree
        if varies is Varies.BY_SEED:
            return jax.tree.map(runs_last.BySeed, tree)
        axes = self._program.tile.axes
        if varies is Varies.BY_ROW:
            tree = jax.tree.map(lambda x: jnp.repeat(x[:, None], axes[1], axis=1), tree)
        return jax.tree.map(lambda x: Wide.of(x, axes, leading), tree)


def to_arrays(tree: Any) -> Any:
    """Values of any layout as arrays, with the axes of the runs first."""

    def is_laid_out(node: Any) -> bool:
        return isinstance(node, lanes.Lanes | Wide)

    return jax.tree.map(lambda x: x.as_array() if is_laid_out(x) else x, tree, is_leaf=is_laid_out)


def in_common(graph: Graph, same: Sequence[bool]) -> frozenset[int]:
    """The inputs that change with time, yet hold one value for all runs."""
    state = zip(graph.inputs.get("state", ()), same, strict=False)
    return frozenset([*(name for name, so in state if so), *graph.inputs.get("step", ())])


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

    def of_lender(x: Any) -> Any:
        if _is_wide(x):
            return x.of_one(alive.argmax())
        return x.reshape(alive.size, *x.shape[alive.ndim :])[alive.argmax()]

    def sound(varies: Varies, tree: Any) -> Any:
        if varies is not Varies.BY_RUN or alive.size == 1:
            return tree
        return _where(alive, tree, jax.tree.map(of_lender, tree, is_leaf=_is_wide))

    given, function = jax.tree.map(sound, inputs, given), jax.jit(function)  # traced only once
    likes = jax.eval_shape(function, given)
    return lax.cond(
        alive.any(), lambda: function(given), lambda: jax.tree.map(jnp.zeros_like, likes)
    )


def _is_wide(node: Any) -> bool:
    return isinstance(node, Wide)


def _where(of_runs: Array, tree: Any, otherwise: Any) -> Any:
    def each(x: Any, other: Any) -> Any:
        if _is_wide(x):
            return x.where(of_runs, other)
        return jnp.where(lax.broadcast_in_dim(of_runs, x.shape, range(of_runs.ndim)), x, other)

    return jax.tree.map(each, tree, otherwise, is_leaf=_is_wide)


def _slice(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda x: lax.index_in_dim(x, index, keepdims=False), tree)


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(
        lambda *xs: lax.concatenate([lax.expand_dims(x, [0]) for x in xs], 0), *trees
    )
