"""One run's view of an optimizer: any optax transformation behind `begin`, `step` and `point`."""

import functools
import re
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrace._arguments import name_of
from jaxrace._engine import draws
from jaxrace._engine.graph import from_jaxpr
from jaxrace._engine.objective import Objective, cast_like
from jaxrace._engine.trace import form, is_key, like
from jaxrace.optimizers import eval_params
from jaxrace.problems._frameworks import explaining_masks

T = TypeVar("T")

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


def check_optimizer(optimizer: Any) -> None:
    if callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None)):
        return
    if callable(optimizer):
        name = name_of(optimizer) if name_of(optimizer).isidentifier() else "factory"
        raise TypeError(
            f"{name_of(optimizer)} is a factory, and a transformation is needed. Call it, as in "
            f"{name}(1e-3), or sweep it, as in sweep({name}, learning_rate=[1e-3, 1e-2])."
        )
    raise TypeError(f"An optax transformation is needed, not {type(optimizer).__name__}.")


class State(NamedTuple):
    inner: Any
    slow: Any  # optax.lookahead's slow weights, else None

    @property
    def searches_lines(self) -> bool:
        return bool(_find(self.inner, _LINE_SEARCHES))


class Report(NamedTuple):
    """What a step tells the watch."""

    loss: jax.Array  # at the scored point; on data, at the parameters and on this step's batch
    gradients: jax.Array | None  # how many it evaluated; None without a line search


class Unsettled(Exception):
    """The first update changed the shapes or kinds of number in the optimizer's state."""

    def __init__(self, inner_like: Any) -> None:
        self.inner_like = inner_like


def settle(attempt: Callable[[Any], T]) -> T:
    """Call `attempt(inner_like)` until the state has a form that an update preserves."""
    inner_like = None
    for _ in range(4):
        try:
            return attempt(inner_like)
        except Unsettled as unsettled:
            inner_like = unsettled.inner_like
    raise ValueError("The optimizer's state changes shape at every step, which JAX cannot loop.")


class Contestant:
    """An optimizer, in the terms of one run.

    Attributes:
        evaluates: Whether `step` has seen the optimizer evaluate the loss or gradient itself.
    """

    def __init__(self, optimizer: Any) -> None:
        check_optimizer(optimizer)
        self._optimizer = optimizer
        self.evaluates = False

    @explaining_masks()
    def begin(self, params: Any, key_data: Any, inner_like: Any = None) -> State:
        # A bare lookahead logs a complaint about plain parameters.
        is_lookahead = getattr(self._optimizer.init, "__qualname__", "").startswith("lookahead.")
        pair = optax.LookaheadParams(params, params)
        inner = self._optimizer.init(pair if is_lookahead else params)
        is_lookahead = bool(_find(inner, optax.LookaheadState))
        if _find(inner, optax.contrib.DifferentiallyPrivateAggregateState):
            raise ValueError(
                "Differentially private optimizers such as dpsgd clip per-example gradients, and "
                "a race takes only the gradient of the batch's mean."
            )
        leaves, structure = jax.tree.flatten(inner)
        for i in self._keys_among(inner, params, pair if is_lookahead else params):
            leaves[i] = _reseed(key_data, leaves[i])
        inner = jax.tree.unflatten(structure, leaves)
        if inner_like is not None:
            inner = jax.tree.map(_broadcast_like, cast_like(inner, inner_like), inner_like)
        return State(inner, slow=params if is_lookahead else None)

    def point(self, params: Any, state: State) -> Any:
        """Where the run is scored: `params` itself, unless the optimizer keeps another point."""
        return eval_params(state.inner, _as_seen(params, state))

    @explaining_masks()
    def step(
        self, objective: Objective, params: Any, state: State, loss: jax.Array, grads: Any
    ) -> tuple[Any, State, Report]:
        """Update from the clean loss and gradient at `params`."""
        point = self.point(params, state) if objective.problem.data is None else params
        watched = loss if point is params else objective.loss(point)[0]

        grads = objective.with_noise(grads)
        seen = _as_seen(params, state)
        updates, inner = self._update(
            grads, state.inner, seen, self._offer(objective, params, loss, grads)
        )
        moved = _apply(seen, updates)
        inner = _in_same_form(inner, state.inner)
        report = Report(watched, _gradients_spent(objective, state.inner, inner))
        if state.slow is None:
            return moved, State(inner, None), report
        return moved.fast, State(inner, moved.slow), report

    def _keys_among(self, inner: Any, params: Any, seen: Any) -> list[int]:
        """Which leaves of the state are PRNG keys: typed ones, and words that are used as one."""
        leaves = jax.tree.leaves(inner)
        keys = [i for i, leaf in enumerate(leaves) if is_key(leaf)]
        words = [i for i, x in enumerate(leaves) if like(x).dtype == np.uint32 and jnp.ndim(x)]
        if not words:
            return keys

        def value_fn(point: Any) -> jax.Array:
            return optax.tree.norm(point, squared=True)

        def update(inner: Any) -> tuple[Any, Any]:
            offer = _as_offer(value_fn(params), params, value_fn, lambda point, _=None: point)
            return self._update(params, inner, seen, offer)

        graph = from_jaxpr(jax.make_jaxpr(update)(inner))[0]
        wrapped = {name for op in graph.ops if op.has({"random_wrap"}) for name in op.inputs}
        return keys + [i for i in words if graph.downstream([graph.inputs[1][i]]) & wrapped]

    def _offer(self, objective: Objective, params: Any, loss: Any, grads: Any) -> dict[str, Any]:
        def value_fn(point: Any) -> jax.Array:
            self.evaluates = True
            return objective.noisy_loss(point, params)

        def grad_fn(point: Any, _inner_step: Any = None) -> Any:
            self.evaluates = True
            return objective.with_noise(objective.gradient(point)[1])

        return _as_offer(loss, grads, value_fn, grad_fn)

    def _update(
        self, grads: Any, inner: Any, params: Any, offer: dict[str, Any]
    ) -> tuple[Any, Any]:
        """Call `update` with the extra arguments, less those that it says are unexpected."""
        given = dict(offer)
        while True:
            try:
                return self._optimizer.update(grads, inner, params, **given)
            except TypeError as error:
                if unexpected := _unexpected_keywords(error) & given.keys():
                    given = {name: x for name, x in given.items() if name not in unexpected}
                    continue
                if "argument" in str(error):
                    error.add_note(
                        f"A race offers `update` these keywords: {', '.join(offer)}. "
                        "For others, wrap the optimizer with jaxrace.adapt(extra_args=...)."
                    )
                raise


def _as_offer(value: Any, grad: Any, value_fn: Any, grad_fn: Any) -> dict[str, Any]:
    # As Partials, functions can pass through an `update` that is jitted.
    value_fn, grad_fn = map(jax.tree_util.Partial, (value_fn, grad_fn))
    return dict(value=value, grad=grad, value_fn=value_fn, obj_fn=value_fn, grad_fn=grad_fn)  # noqa: C408


def _unexpected_keywords(error: TypeError) -> set[str]:
    """The keywords that Python, or one of optax's line searches, refused."""
    found = re.search(
        r"unexpected keyword argument ('\w+')|Unexpected keyword arguments(.*)", str(error)
    )
    names = set(re.findall(r"'(\w+)'", found[1] or found[2])) if found else set()
    # A function that named the keyword did expect it, so the mistake is in its own call.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        names -= set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return names


def _gradients_spent(objective: Objective, before: Any, after: Any) -> jax.Array | None:
    """The gradients that optax's own loop evaluates for a step with a line search.

    Values are not gradients. And where the function is the same at every step, that loop reuses the
    gradient that the last search stored.
    """
    searches = _find(after, _LINE_SEARCHES)
    if not searches:
        return None
    last = _find(before, _LINE_SEARCHES)[-1]
    is_fixed = all(drawn is None for drawn in objective.drawn)
    spent = jnp.int32(~jnp.isfinite(last.value) if is_fixed and last.grad is not None else 1)
    for search in searches:
        if isinstance(search, optax.ScaleByZoomLinesearchState):
            spent += search.info.num_linesearch_steps.astype(np.int32)
        elif search.grad is not None:  # Backtracking takes one, at the point that it accepts.
            spent += 1
    return spent


def _find(tree: Any, kinds: Any) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def _as_seen(params: Any, state: State) -> Any:
    return params if state.slow is None else optax.LookaheadParams(params, state.slow)


def _reseed(key_data: Any, leaf: Any) -> Any:
    """A PRNG key in the state, mixed with the seed so that each seed has its own draws."""

    def mix(words: jax.Array) -> jax.Array:
        key = draws.stream_key(key_data, draws.Stream.OPTIMIZER)
        return jnp.stack(functools.reduce(draws.fold_in, words, key))

    words = jax.random.key_data(leaf) if is_key(leaf) else leaf
    mixed = jnp.vectorize(mix, signature="(n)->(k)")(words)
    return mixed if not is_key(leaf) and leaf.shape == mixed.shape else draws.as_jax_key(mixed)


def _apply(params: Any, updates: Any) -> Any:
    def add(path: Any, param: Any, update: Any) -> Any:
        if param is None or update is None:
            return param
        if jnp.shape(update) not in ((), param.shape):
            raise ValueError(
                f"The update for params{jax.tree_util.keystr(path)} has shape "
                f"{jnp.shape(update)}, but the parameter has shape {param.shape}."
            )
        return cast_like(param + update, param)

    return jax.tree.map_with_path(add, params, updates, is_leaf=lambda node: node is None)


def _in_same_form(new: Any, old: Any) -> Any:
    """The new state in the old one's dtypes, where that loses no more than precision."""
    if form(new)[0] != form(old)[0]:
        raise ValueError(
            f"update must return a state of the structure that init gave, {jax.tree.structure(old)}"
            f", but it returned {jax.tree.structure(new)}."
        )
    old_like = jax.tree.map(like, old)
    wanted = jax.tree.map(_holding_both, jax.tree.map(like, new), old_like)
    if jax.tree.leaves(wanted) != jax.tree.leaves(old_like):
        raise Unsettled(wanted)
    return jax.tree.map(_broadcast_like, cast_like(new, old_like), old_like)


def _holding_both(new: Any, old: Any) -> Any:
    if new == old:
        return old
    kinds = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating
    new_kind, old_kind = (
        [jnp.issubdtype(x.dtype, k) for k in kinds].index(True) for x in (new, old)
    )
    dtype = new.dtype if new_kind > old_kind else old.dtype
    return jax.ShapeDtypeStruct(np.broadcast_shapes(new.shape, old.shape), dtype)


def _broadcast_like(leaf: Any, wanted: Any) -> Any:
    return leaf if jnp.shape(leaf) == wanted.shape else jnp.broadcast_to(leaf, wanted.shape)
