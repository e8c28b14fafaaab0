"""Gradients by finite differences."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxrace._arguments import finite_number, is_traced
from jaxrace.problems._calls import require_function_of_params
from jaxrace.problems._points import as_floats

_MOST_UNROLLED = 16


def central_difference(f: Callable[[Any], Any], h: float | None = None) -> Callable[[Any], Any]:
    """The gradient `(f(p + h) - f(p - h)) / 2h`, a coordinate at a time, to pass as `gradient=`.

    Args:
        f: A function of a pytree of real arrays. It is called twice for each coordinate.
        h: The step. By default it is the cube root of the float's precision (5e-3 in float32,
            6e-6 in float64), times the coordinate's size where that is over 1. A step too small
            to change a coordinate is widened until it does.

    Example:
        >>> from jaxrace import problems
        >>> float(problems.central_difference(lambda x: x**3, h=0.5)(2.0))
        12.25
    """
    require_function_of_params("f", f)
    if h is not None and not is_traced(h) and finite_number("h", h) <= 0:
        raise ValueError(f"h must be positive, not {h!r}.")

    @functools.wraps(f, assigned=(), updated=())  # so that it asks for the same key or step
    def gradient(params: Any, **extras: Any) -> Any:
        point, unravel = ravel_pytree(as_floats(params, "params"))
        if jnp.iscomplexobj(point):
            raise TypeError("central_difference needs real parameters.")
        eps, magnitude = float(jnp.finfo(point.dtype).eps), jnp.abs(point)
        wanted = eps ** (1 / 3) * jnp.maximum(1, magnitude) if h is None else h
        step = jnp.maximum(jnp.asarray(wanted, point.dtype), eps * magnitude)
        above, below = point + step, point - step

        def rise(coordinate: Any) -> jax.Array:
            moves = jnp.arange(point.size) == coordinate
            ends = (unravel(jnp.where(moves, end, point)) for end in (above, below))
            high, low = (f(end, **extras) for end in ends)
            return high - low

        if point.size <= _MOST_UNROLLED:  # without vmap, which a callback may not support
            rises = jnp.stack([rise(coordinate) for coordinate in range(point.size)])
        else:
            rises = jax.lax.map(rise, jnp.arange(point.size), batch_size=min(point.size, 64))
        # The distance that the floats really lie apart is not quite 2h.
        return unravel((rises / (above - below)).astype(point.dtype))

    return gradient
