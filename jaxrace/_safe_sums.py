"""Keeping XLA from fusing a matrix product with a sum over its result.

On a CPU, JAX 0.12.2 gives such a sum wrongly in some calls, once it has a few thousand rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxrace._arguments import is_traced

# Only lone products go to XLA's kernel library. Its own loops are also faster on small sums.
OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Compile and call `function`. Inside another jit, only that one can set XLA's options."""
    is_ours = not (is_traced(jax.lax.iota(int, 1)) or jax.config.jax_disable_jit)  # type: ignore[attr-defined]
    if not (is_ours and all(is_accepted(*option) for option in OPTIONS.items())):
        return function(*arguments)
    # Data that it closes over becomes an argument, and is not compiled in.
    closed, likes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    given = [closed.consts, *jax.tree.leaves(arguments)]
    # Older releases refuse options under grad and vmap too.
    is_refused = jax.__version_info__ < (0, 12) and any(map(is_traced, jax.tree.leaves(given)))
    whole = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
    results = jax.jit(whole, compiler_options=None if is_refused else OPTIONS)(*given)
    return jax.tree.unflatten(jax.tree.structure(likes), results)


@functools.cache
def is_accepted(name: str, value: Any) -> bool:
    """Whether this release of XLA has the option."""
    try:
        jax.jit(lambda x: x).lower(0).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
