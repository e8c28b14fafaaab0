"""`watch=`: what its function is shown, and its trace."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._algorithm import Array
from jaxrace._compiler.trace import Traced, trace
from jaxrace._forms import Tree, cast_like, is_key, reveal_objects

Watch = Callable[[Any], Mapping[str, Any]]
INFO = "loss", "gradient", "update"  # what a step's graph gives, and the watch's takes


class TrainingStep(NamedTuple):
    """`params` and `opt_state` are those after it; `loss` and `grads` those that it began from."""

    step: Array
    params: Tree
    grads: Tree
    updates: Tree
    opt_state: Tree
    loss: Array


class OwnStep(NamedTuple):
    step: Array
    state: Tree


class Watching(NamedTuple):
    """A graph from `state`, `step` and a step's INFO to `watched`, with those values' names."""

    traced: Traced
    names: tuple[str, ...]
    absent: frozenset[str]  # those that were None, and are NaN

    @property
    def likes(self) -> dict[str, jax.ShapeDtypeStruct]:
        graph = self.traced.graph
        return dict(zip(self.names, graph.likes(graph.outputs["watched"]), strict=True))


def trace_watch(watch: Watch, user_params: Tree, stepped: Mapping[str, Tree]) -> Watching:
    """`stepped` has the forms of a step's results. An own step has no `user_params`."""
    is_absent: dict[str, bool] = {}

    def watched(state: Tree, step: Array, loss: Array, gradient: Tree, update: Tree) -> Any:
        seen: Any = OwnStep(step, reveal_objects(state))
        if user_params is not None:
            params = cast_like(state.params, user_params)
            seen = TrainingStep(step, params, gradient, update, state.optimizer, loss)
        try:
            values = watch(seen)
        except AttributeError as error:
            if id(error.obj) == id(seen):
                error.add_note(f"watch is shown {', '.join(seen._fields)}.")
            raise
        if not isinstance(values, Mapping):
            raise TypeError(
                f"watch must return a dict of names to numbers, not {type(values).__name__}."
            )
        is_absent.update((name, value is None) for name, value in values.items())
        return {"watched": [_as_floats(name, value) for name, value in values.items()]}

    likes = {group: stepped[group] for group in ("state", *INFO)}
    traced, _ = trace(watched, step=jax.ShapeDtypeStruct((), np.int32), **likes)
    return Watching(traced, tuple(is_absent), frozenset(filter(is_absent.get, is_absent)))


def _as_floats(name: str, value: Any) -> Array:
    if value is None:
        return jnp.asarray(np.nan, float)
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        array = None
    if array is None or is_key(array) or jnp.iscomplexobj(array):
        kind = type(value).__name__ if array is None else array.dtype
        raise TypeError(
            f"The watched value {name!r} must be a real number or an array of them, not {kind}. "
            "Reduce a pytree first, as optax.tree.norm does."
        )
    return array.astype(float)
