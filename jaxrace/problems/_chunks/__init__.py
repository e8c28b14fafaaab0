"""The exact value of a function of a whole data set, computed a few rows at a time.

Averaging the function over chunks would be wrong for a masked mean, an RMSE or an AUC. So it is
traced once, on the whole set. Operations that treat each row alone run in a loop over chunks,
and all others run as they were traced.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import subjaxprs

from jaxrace.problems._chunks import graph, loop, plan
from jaxrace.problems._data import length

# Arrays of this size stay in a CPU's cache, so a loop would only cost time to compile.
_SMALL_BYTES = 2**19


def call_on_each(
    function: Callable[[Any, Any], Any], model: Any, sets: Mapping[str, Any], rows: int
) -> dict[str, Any]:
    """`function(model, data)` for each set, in about the memory that so many rows would need."""
    results = {}
    for name in sorted(sets, key=lambda name: -length(sets[name])):
        if length(sets[name]) <= rows:
            results[name] = function(model, sets[name])
        else:
            results[name], is_split = _call(function, model, sets[name], rows)
            if not is_split:  # so smaller sets need no second look
                rows = length(sets[name])
    return {name: results[name] for name in sets}


def _call(
    function: Callable[[Any, Any], Any], model: Any, data: Any, rows: int
) -> tuple[Any, bool]:
    closed, likes = jax.make_jaxpr(function, return_shape=True)(model, data)
    leaves = jax.tree.leaves(data)
    arguments = [*closed.consts, *jax.tree.leaves(model), *leaves]

    def whole(*arguments: Any) -> list[Any]:
        first = len(closed.consts)
        return list(jax.core.eval_jaxpr(closed.jaxpr, arguments[:first], *arguments[first:]))

    @jax.jit
    def chunked(*arguments: Any) -> list[Any]:
        return loop.run(flat, stages, arguments, length(data), rows)

    # Effects, such as printing, must happen once and in order.
    if is_split := not closed.effects and _has_large_array(closed.jaxpr):
        flat = graph.flatten(closed)
        stages = plan.stages(flat, flat.inputs[-len(leaves) :])
        is_split = any(plan.largest(stage.steps) > _SMALL_BYTES for stage in stages)
    call = _with_derivative_of(whole, chunked) if is_split else whole
    return jax.tree.unflatten(jax.tree.structure(likes), call(*arguments)), is_split


def _has_large_array(jaxpr: Any) -> bool:
    made = (var.aval for eqn in jaxpr.eqns for var in eqn.outvars)
    is_large = any(x.size * x.dtype.itemsize > _SMALL_BYTES for x in made)
    return is_large or any(map(_has_large_array, subjaxprs(jaxpr)))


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
