"""The exact value of a function of a whole data set, computed a few rows at a time.

Averaging the function over chunks would be wrong for a masked mean, an RMSE or an AUC. So it is
traced once, on the whole set. Operations that treat each row alone run in a loop over chunks,
and all others run as they were traced.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxrace.problems._chunks import graph, loop, plan

# Arrays of this size stay in a CPU's cache, so a loop would only cost time to compile.
_SMALL_BYTES = 2**18


def call_in_chunks(function: Callable[[Any, Any], Any], model: Any, data: Any, rows: int) -> Any:
    """`function(model, data)`, in about the memory that it needs for so many rows of `data`."""
    leaves = jax.tree.leaves(data)
    if len(leaves[0]) <= rows:
        return function(model, data)
    closed, likes = jax.make_jaxpr(function, return_shape=True)(model, data)
    arguments = [*closed.consts, *jax.tree.leaves(model), *leaves]

    def whole(*arguments: Any) -> list[Any]:
        first = len(closed.consts)
        return list(jax.core.eval_jaxpr(closed.jaxpr, arguments[:first], *arguments[first:]))

    flat = graph.flatten(closed)
    # Effects, such as printing, must happen once and in order.
    stages = [] if closed.effects else plan.stages(flat, flat.inputs[-len(leaves) :])

    @jax.jit
    def chunked(*arguments: Any) -> list[Any]:
        whole(*arguments)  # Never run. It shows a race which of the user's functions JAX cached.
        return loop.run(flat, stages, arguments, len(leaves[0]), rows)

    is_small = all(plan.largest(stage.steps) <= _SMALL_BYTES for stage in stages)
    call = whole if is_small else _with_derivative_of(whole, chunked)
    return jax.tree.unflatten(jax.tree.structure(likes), call(*arguments))


def _with_derivative_of(whole: Callable[..., Any], chunked: Callable[..., Any]) -> Any:
    """Flattening drops custom derivative rules, so derivatives come from the whole function."""
    call = jax.custom_jvp(chunked)

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def derivative(arguments: Any, tangents: Any) -> tuple[Any, Any]:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        @jax.checkpoint  # A run then keeps no activations from one step to the next.
        def moved(values: dict[int, Any]) -> Any:
            return whole(*(values.get(i, fixed) for i, fixed in enumerate(arguments)))

        return call(*arguments), jax.jvp(moved, [{i: arguments[i] for i in moving}], [moving])[1]

    return call
