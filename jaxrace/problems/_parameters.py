"""What `init` gives for a model: its parameters, and its state."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrace.problems._frameworks import RECIPES, hide_functions, refuse_ties
from jaxrace.problems._points import as_array, leaf_name, list_shape, size


def as_parameters(params: Any) -> Any:
    """`params` with an array of floats at every leaf.

    Unlike a function's start, integers are refused: in a model they are counters or indices.
    """

    def convert(path: Any, leaf: Any) -> Any:
        name = leaf_name("params", path)
        array = _as_numbers(name, leaf, RECIPES)
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            raise TypeError(
                f"{name} has dtype {array.dtype}, and only floats have gradients. Make it a "
                "float, or keep it in the state of Problem.from_model."
            )
        return array

    arrays = jax.tree.map_with_path(convert, hide_functions(params, "params"), is_leaf=_is_vector)
    if size(arrays) == 0:
        raise ValueError("init gave no parameters.")
    return arrays


def as_state(state: Any) -> Any:
    def convert(path: Any, leaf: Any) -> Any:
        return _as_numbers(leaf_name("state", path), leaf, "Let the loss close over it instead.")

    refuse_ties(state, "state")
    return jax.tree.map_with_path(convert, state, is_leaf=_is_vector)


def as_pair(value: Any, name: str) -> tuple[Any, Any]:
    if not (isinstance(value, tuple) and len(value) == 2):
        raise TypeError(f"For Problem.from_model, {name} must give the pair (params, state).")
    return value


def _is_vector(value: Any) -> bool:
    """Whether `value` is a list of plain numbers. Tuples and lists of arrays stay containers."""
    if not isinstance(value, list) or list_shape(value) is None:
        return False
    return all(isinstance(leaf, int | float | complex) for leaf in jax.tree.leaves(value))


def _as_numbers(name: str, leaf: Any, fix: str) -> Any:
    array = as_array(leaf)
    if not isinstance(array, jax.Array) and array.dtype.kind in "OSUMm":
        raise TypeError(f"{name} is a {type(leaf).__name__}, not an array of numbers. {fix}")
    return array
