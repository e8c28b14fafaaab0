"""Keeping XLA from fusing matrix products with each other and with a sum over their result.

On a CPU, JAX 0.12.2 gives such a sum wrongly in some calls, once it has a few thousand rows. A
race's programs forbid that by an option of the compiler. This serves code that users may `jit`.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr


def call(function: Callable[[], Any]) -> Any:
    """The result of `function`, with a barrier after each of its matrix products."""
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return function()
    closed, likes = jax.make_jaxpr(function, return_shape=True)()
    results = jax.core.eval_jaxpr(_with_barriers(closed.jaxpr), closed.consts)
    return jax.tree.unflatten(jax.tree.structure(likes), results)


def _with_barriers(value: Any) -> Any:
    """For any parameter of an operation. Calls stay calls, so they keep their derivative rules."""
    if type(value) is tuple:
        new = tuple(map(_with_barriers, value))
        return value if all(a is b for a, b in zip(new, value, strict=True)) else new
    if isinstance(value, Jaxpr):
        eqns = [new for eqn in value.eqns for new in _guarded(eqn)]
        is_same = list(map(id, eqns)) == list(map(id, value.eqns))
        return value if is_same else value.replace(eqns=eqns)
    if isinstance(value, ClosedJaxpr) and (inner := _with_barriers(value.jaxpr)) is not value.jaxpr:
        return value.replace(jaxpr=inner)
    return value


def _guarded(eqn: Any) -> list[Any]:
    if eqn.primitive is jax.lax.dot_general_p:
        # A new function each time, since JAX would otherwise give the same variables again.
        trace = jax.make_jaxpr(lambda x: jax.lax.optimization_barrier(x))
        (barrier,) = trace(eqn.outvars[0].aval).eqns
        return [eqn.replace(outvars=barrier.invars), barrier.replace(outvars=eqn.outvars)]
    old = tuple(eqn.params.values())
    new = _with_barriers(old)
    return [eqn if new is old else eqn.replace(params=dict(zip(eqn.params, new, strict=True)))]
