"""Tables of short rows, held flat wherever a loop or a branch passes them on.

XLA's CPU loops follow the shape of their result, and go through a short row a number at a time.
Flat, the update of a 400 × 12 table is seven times as fast.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxrace._algorithm import Array
from jaxrace._compiler.runs_last_rules import VECTOR

_LEAST_SIZE = 256  # A smaller table is not worth the copy that a new shape may cost.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Flat:
    array: Array
    shape: tuple[int, ...] = field(metadata={"static": True})


def flattened(tree: Any, leading: int = 0) -> Any:
    """With such tables flat, after their `leading` axes. `restored` undoes it."""

    def each(x: Array) -> Any:
        own = x.shape[leading:]
        if len(own) < 2 or math.prod(own) < _LEAST_SIZE or own[-1] >= 2 * VECTOR or not own[-1] % 8:
            return x
        return _Flat(x.reshape(*x.shape[:leading], -1), x.shape)

    return jax.tree.map(each, tree)


def restored(tree: Any) -> Any:
    def is_flat(node: Any) -> bool:
        return isinstance(node, _Flat)

    return jax.tree.map(
        lambda x: x.array.reshape(x.shape) if is_flat(x) else x, tree, is_leaf=is_flat
    )
