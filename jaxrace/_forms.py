"""The form of a pytree: its structure, shapes and dtypes, which a loop must keep."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")
Tree: TypeAlias = Any  # a pytree of arrays, or of stand-ins with their shapes and dtypes

_KINDS = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating


def like(array: Any) -> jax.ShapeDtypeStruct:
    typed = jax.typeof(array)
    return jax.ShapeDtypeStruct(typed.shape, typed.dtype)


def form(tree: Tree) -> tuple[Any, list[tuple[int, ...]]]:
    """A tree's structure and shapes. Unlike trees themselves, these always compare by value."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, [jnp.shape(leaf) for leaf in leaves]


def shapes(tree: Tree) -> Tree:
    return jax.tree.map(jnp.shape, tree)


def size_in_bytes(arrays: Iterable[Any]) -> int:
    return sum(math.prod(x.shape) * getattr(x.dtype, "itemsize", 0) for x in arrays)


def cast_like(tree: Tree, likes: Tree) -> Tree:
    """The leaves of `tree` in the dtypes and structure of `likes`, which may hold functions."""

    def cast(leaf: Any, wanted: Any) -> Any:
        return leaf if like(leaf).dtype == wanted.dtype else jnp.asarray(leaf, wanted.dtype)

    rebuilt = jax.tree.unflatten(jax.tree.structure(likes), jax.tree.leaves(tree))
    return jax.tree.map(cast, rebuilt, likes)


def is_key(array: Any) -> bool:
    return jnp.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)


def to_leaves(tree: Tree) -> list[Any]:
    """Plain arrays: a PRNG key becomes its data."""
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(tree)]


def from_leaves(likes: Tree, leaves: Sequence[Any]) -> Tree:
    wanted, structure = jax.tree.flatten(likes)
    pairs = zip(wanted, leaves, strict=True)
    typed = (jax.random.wrap_key_data(x, dtype=w.dtype) if is_key(w) else x for w, x in pairs)
    return jax.tree.unflatten(structure, typed)


def plain_likes(tree: Tree) -> list[jax.ShapeDtypeStruct]:
    """What `to_leaves` gives, as stand-ins."""
    leaves = jax.tree.leaves(tree)
    return [jax.eval_shape(jax.random.key_data, x) if is_key(x) else x for x in leaves]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    value: Any


def hide_objects(tree: Tree, integers: Container[int] = ()) -> Tree:
    """`tree` with leaves that are not numbers, such as functions, made part of its structure.

    So are Python's integers, at the positions in `integers`.
    """

    def hide(position: int, leaf: Any) -> Any:
        if isinstance(leaf, int) and position in integers:
            return _Static(leaf)
        is_number = isinstance(leaf, int | float | complex | np.ndarray | np.generic | jax.Array)
        return leaf if is_number else _Static(leaf)

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [hide(*each) for each in enumerate(leaves)])


def reveal_objects(tree: Tree) -> Tree:
    def is_hidden(node: Any) -> bool:
        return isinstance(node, _Static)

    return jax.tree.map(lambda x: x.value if is_hidden(x) else x, tree, is_leaf=is_hidden)


class Unsettled(Exception):
    """The first step widened the state, as when a plain 0 becomes an array of floats."""

    def __init__(self, state_like: Tree) -> None:
        self.state_like = state_like


def settle(attempt: Callable[[Tree | None], T]) -> T:
    """Call `attempt(state_like)` until the state has a form that a step preserves."""
    state_like = None
    for _ in range(4):
        try:
            return attempt(state_like)
        except Unsettled as unsettled:
            state_like = unsettled.state_like
    raise ValueError("The state changes shape at every step, which JAX cannot loop.")


def widened(state: Tree, state_like: Tree | None) -> Tree:
    """`state` in the form that `settle` has found for it, if any."""
    if state_like is None:
        return state
    return jax.tree.map(
        lambda x, wanted: x if jnp.shape(x) == wanted.shape else jnp.broadcast_to(x, wanted.shape),
        cast_like(state, state_like),
        state_like,
    )


def in_same_form(new: Tree, old: Tree) -> Tree:
    """A state of the old one's structure in its dtypes, where that loses no more than precision."""
    old_like = jax.tree.map(like, old)
    wanted = jax.tree.map(_holding_both, jax.tree.map(like, new), old_like)
    if jax.tree.leaves(wanted) != jax.tree.leaves(old_like):
        raise Unsettled(wanted)
    return widened(new, old_like)


def _holding_both(new: Any, old: Any) -> Any:
    if new == old:
        return old
    new_kind, old_kind = (
        [jnp.issubdtype(x.dtype, kind) for kind in _KINDS].index(True) for x in (new, old)
    )
    dtype = new.dtype if new_kind > old_kind else old.dtype
    return jax.ShapeDtypeStruct(np.broadcast_shapes(new.shape, old.shape), dtype)
