"""Starting points, and the minima and bounds that describe the space around them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._arguments import is_traced
from jaxrace.problems._frameworks import hide_functions


def size(tree: Any) -> int:
    return sum(np.size(leaf) for leaf in jax.tree.leaves(tree))


def leaf_name(root: str, path: Any) -> str:
    return root + jax.tree_util.keystr(path)


def is_drawn(start: Any) -> bool:
    """Whether `start` is a function of a key, and not the starting point itself."""
    # A model can be callable too, but it is a container of arrays, which a function is not.
    is_container = not jax.tree_util.all_leaves([start])
    return callable(start) and (not is_container or isinstance(start, jax.tree_util.Partial))


def as_array(leaf: Any) -> Any:
    """A JAX array as it is, and anything else as a copy that the user's edits cannot reach.

    Plain numbers stay float64 on the host, so they take the precision in force when a race runs.
    """
    if isinstance(leaf, jax.Array):
        return leaf
    return jnp.asarray(leaf) if is_traced(leaf) else np.array(leaf)


def as_floats(tree: Any, name: str = "start") -> Any:
    """`tree` with lists of numbers as arrays, and integers as floats."""

    def convert(path: Any, leaf: Any) -> Any:
        array = as_array(leaf)
        if not jnp.issubdtype(array.dtype, jnp.number):
            raise TypeError(f"{leaf_name(name, path)} must hold numbers, not {leaf!r}.")
        return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float)

    return jax.tree.map_with_path(convert, tree, is_leaf=lambda x: list_shape(x) is not None)


def as_start(start: Any) -> Any:
    point = as_floats(hide_functions(start, "start"))
    if size(point) == 0:
        raise ValueError(f"start must hold at least one number, not {start!r}.")
    return point


def vector_length(problem: str, start: Any) -> int:
    """The length of a start that must be one vector, or a function `key -> vector`."""
    if is_drawn(start):
        point = jax.eval_shape(lambda: as_start(start(jax.random.key(0, impl="threefry2x32"))))
    else:
        point = as_start(start)
    if getattr(point, "ndim", None) != 1:
        raise ValueError(
            f"The start of {problem} must be one vector, but its shape is "
            f"{jax.tree.map(lambda x: x.shape, point)}. For many starts, use "
            f"sweep(problems.{problem}, start=axis(points))."
        )
    if point.dtype.kind == "c":
        raise TypeError(f"The start of {problem} must be real, not complex.")
    return point.shape[0]


def as_minima(minimum: Any, start: Any) -> Any:
    """One row of flattened coordinates for each minimum."""
    if minimum is None or is_traced(minimum):
        return None
    several = isinstance(minimum, list | tuple) and all(isinstance(m, Mapping) for m in minimum)
    if several or isinstance(minimum, Mapping):
        trees = as_floats(minimum if several else [minimum], "minimum")
        rows = [np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]) for tree in trees]
    else:
        rows = minimum
    points = _as_table(rows)
    if points is None or (start is not None and points.shape[1] != size(start)):
        raise ValueError(
            "minimum is the point at which the loss is least, or a list of such points, each "
            f"with as many coordinates as start; got {minimum!r}."
        )
    return points


def as_bounds(bounds: Any, start: Any) -> Any:
    """One row `(low, high)` for each coordinate."""
    if bounds is None or is_traced(bounds):
        return None
    pairs = _as_table(bounds)
    if pairs is not None and pairs.shape[1] == 2 and (pairs[:, 0] < pairs[:, 1]).all():
        coordinates = len(pairs) if start is None else size(start)
        if len(pairs) in (1, coordinates):
            return np.broadcast_to(pairs, (coordinates, 2))
    raise ValueError(
        f"plot_bounds must be (low, high), or one such pair for each coordinate; got {bounds!r}."
    )


def list_shape(value: Any) -> tuple[int, ...] | None:
    """The shape of a list, tuple or range that holds only scalars, nested evenly; else None."""
    if type(value) not in (list, tuple, range) or not value:
        return None
    shapes = {() if _is_scalar(item) else list_shape(item) for item in value}
    shape = shapes.pop()
    return None if shapes or shape is None else (len(value), *shape)


def _as_table(rows: Any) -> np.ndarray | None:
    """A float64 copy of one row or several, or None if they are not finite real numbers."""
    try:
        table = np.array(rows, ndmin=2).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        return None
    return table if table.ndim == 2 and np.isfinite(table).all() else None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | complex) or getattr(value, "shape", None) == ()
