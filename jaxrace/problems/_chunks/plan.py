"""Which operations run on chunks of rows, and in which pass over the set."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jaxrace.problems._chunks import rules
from jaxrace.problems._chunks.graph import Graph, Op, Value, flatten
from jaxrace.problems._chunks.rules import Rows

# An array of this size costs nothing to keep, and is enough work for one turn of a loop.
CHUNK_BYTES = 2**15
# A variance needs its mean from an earlier pass, and each pass starts again from the data. Four
# serve any usual metric. Statistics in every layer would cost the square of the depth.
_MOST_PASSES = 4

Part = tuple[Value, Rows | None]  # a chunk of a value, or the whole of it


class Step(NamedTuple):
    """An operation on a chunk. If it reduces over rows, its output has none."""

    op: Op
    inputs: list[Part]
    outputs: list[Part]
    body: "Body | None" = None

    @property
    def reduces(self) -> bool:
        return _has_rows(self.inputs) and not _has_rows(self.outputs)


class Body(NamedTuple):
    """One turn of a scan, whose inputs are constants, then a carry, then what is scanned."""

    graph: Graph
    inputs: list[Part]
    steps: list[Step]
    outputs: list[Part]
    carry: slice


class Stage(NamedTuple):
    """Operations on whole arrays, and then a pass of steps that gives the wanted values whole."""

    ops: list[Op]
    steps: list[Step]
    wanted: list[Part]


def stages(graph: Graph, data: Sequence[Value]) -> list[Stage]:
    examples = data[0].shape[0]
    rows: dict[Value, Rows | None] = dict.fromkeys(data, Rows(0))
    placed: dict[Op, Step] = {}
    ready: dict[Value, int] = {}  # the first stage that can read a value, as a chunk if it has rows
    wanted: list[dict[Value, None]] = [{} for _ in range(_MOST_PASSES + 1)]
    ops: list[list[Op]] = [[] for _ in wanted]
    mixed = set(data)  # all that depends on the data
    used = {*graph.outputs, *(value for op in graph.ops for value in op.inputs)}

    def keep(value: Value) -> int:
        """The first stage that can read the whole of a value."""
        if value.maker in placed and rows[value]:
            wanted[ready[value]][value] = None
            return ready[value] + 1
        return ready.get(value, 0)

    for op in graph.ops:
        stage = max((ready.get(value, 0) for value in op.inputs), default=0)
        if stage < _MOST_PASSES and (step := _forward(op, rows, examples)):
            placed[op] = step
            rows.update(step.outputs)
            for value in op.inputs:
                if ready.get(value, 0) < stage and value.nbytes <= CHUNK_BYTES:
                    keep(value)  # so that this pass need not run the model again
            for value, at in step.outputs:
                ready[value] = stage if at else stage + 1
                if not at and value in used:
                    wanted[stage][value] = None
        else:
            stage = max(map(keep, op.inputs), default=0)
            ops[stage].append(op)
            ready.update(dict.fromkeys(op.outputs, stage))
        if not mixed.isdisjoint(op.inputs):
            mixed.update(op.outputs)
    for value in graph.outputs:
        keep(value)

    planned, whole = [], {*graph.constants, *graph.inputs}
    for stage_ops, values in zip(ops, wanted, strict=True):
        whole.update(value for op in stage_ops for value in op.outputs)
        parts = [(value, rows[value]) for value in values]
        planned.append(
            Stage(stage_ops, _steps(graph, placed, parts, whole, mixed, examples), parts)
        )
        whole.update(values)
    return planned


def largest(steps: Sequence[Step], with_inputs: bool = False) -> int:
    """The bytes of the largest array with rows that the steps would make for the whole set."""
    parts = [part for step in steps for part in step.outputs + step.inputs * with_inputs]
    inner = [largest(step.body.steps) for step in steps if step.body]
    return max([1, *inner, *(value.nbytes for value, rows in parts if rows)])


def _has_rows(parts: Sequence[Part]) -> bool:
    return any(rows for _, rows in parts)


def _step(op: Op, index: int, rows: Rows, examples: int) -> Step | None:
    if (places := rules.place(op, index, rows, examples)) is None:
        return None
    parts = list(zip([*op.inputs, *op.outputs], places, strict=True))
    return Step(op, parts[: len(op.inputs)], parts[len(op.inputs) :])


def _forward(op: Op, rows: Mapping[Value, Rows | None], examples: int) -> Step | None:
    """The step that takes its inputs' rows where they are, if there is one."""
    given = {index: at for index, value in enumerate(op.inputs) if (at := rows.get(value))}
    if not given:
        return None
    if op.name == "scan":
        return _scan(op, given, examples)
    step = _step(op, *next(iter(given.items())), examples)
    return step if step and all(step.inputs[i][1] == at for i, at in given.items()) else None


def _steps(
    graph: Graph,
    placed: Mapping[Op, Step],
    wanted: Sequence[Part],
    whole: Collection[Value],
    mixed: Collection[Value],
    examples: int,
) -> list[Step]:
    """The steps that make the wanted parts. Any part that none makes is cut from a whole value.

    A value that owes nothing to the data, such as a broadcast mask, may have a row for each
    example too. It is made for the chunk alone where that can be done.
    """
    needs: dict[Value, dict[Rows | None, None]] = {}  # dicts, for an order that never changes

    def need(parts: Sequence[Part]) -> None:
        for value, rows in parts:
            needs.setdefault(value, {})[rows] = None

    need(wanted)
    steps: list[Step] = []
    for op in reversed(graph.ops):
        own: list[Step] = []
        for index, value in enumerate(op.outputs, start=len(op.inputs)):
            for rows in needs.get(value, ()):
                step = _step(op, index, rows, examples) if rows and value not in mixed else None
                if step is None and value not in whole:
                    step = placed.get(op) or _unsplit(op)
                if step and step not in own:
                    own.append(step)
                    need(step.inputs)
        steps += own
    return steps[::-1]


def _unsplit(op: Op) -> Step:
    return Step(op, [(x, None) for x in op.inputs], [(y, None) for y in op.outputs])


def _scan(op: Op, given: dict[int, Rows], examples: int) -> Step | None:
    """A scan over time or layers works row by row if all of its body does."""
    graph = flatten(op.params["jaxpr"])
    if (len(graph.inputs), len(graph.outputs)) != (len(op.inputs), len(op.outputs)):
        return None
    # What is scanned has one more axis outside than inside. JAX's parameters for that vary.
    extra_in = [len(a.shape) - len(b.shape) for a, b in zip(op.inputs, graph.inputs, strict=True)]
    extra_out = [
        len(a.shape) - len(b.shape) for a, b in zip(op.outputs, graph.outputs, strict=True)
    ]
    carry = slice(extra_in.count(0) - extra_out.count(0), extra_in.count(0))
    carried = graph.inputs[carry]
    if any(rows.axis < extra_in[i] for i, rows in given.items()):
        return None
    known = {graph.inputs[i]: Rows(r.axis - extra_in[i], r.outer) for i, r in given.items()}

    # Other inputs turn out to have rows too: a carry that starts as zeros, or a broadcast mask.
    while True:
        rows: dict[Value, Rows | None] = dict(known)
        placed = {}
        for inner in graph.ops:
            if any(rows.get(value) for value in inner.inputs):
                if (step := _forward(inner, rows, examples)) is None or step.reduces:
                    return None
                placed[inner] = step
                rows.update(step.outputs)
        outputs = [(value, rows.get(value)) for value in graph.outputs]
        for i, start in enumerate(carried):
            outputs[i] = outputs[i][0], outputs[i][1] or known.get(start)
        steps = _steps(graph, placed, outputs, {*graph.constants, *graph.inputs}, rows, examples)
        ends = [(start, at) for start, (_, at) in zip(carried, outputs, strict=False)]
        read = [*ends, *outputs, *(part for step in steps for part in step.inputs)]
        found = {value: at for value, at in read if at and value in graph.inputs}
        if found.keys() <= known.keys():
            break
        known = found | known
    if any(at != known[value] for value, at in read if value in known):
        return None

    def outside(values: Sequence[Value], parts: list[Part], extra: list[int]) -> list[Part]:
        triples = zip(values, parts, extra, strict=True)
        return [(value, at and Rows(at.axis + more, at.outer)) for value, (_, at), more in triples]

    inputs = [(value, known.get(value)) for value in graph.inputs]
    body = Body(graph, inputs, steps, outputs, carry)
    return Step(
        op, outside(op.inputs, inputs, extra_in), outside(op.outputs, outputs, extra_out), body
    )
