"""A loss and any optax transformation as an Algorithm."""

import functools
import re
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrace import _random
from jaxrace._algorithm import UNKNOWN, Algorithm, Array, Info, Inputs
from jaxrace._arguments import name_of
from jaxrace._compiler.graph import from_jaxpr
from jaxrace._forms import Tree, cast_like, form, in_same_form, is_key, like, widened
from jaxrace._objective import Objective, noise_size
from jaxrace.optimizers import eval_params
from jaxrace.problems._frameworks import explaining_masks
from jaxrace.problems._noise import Replay

# Calls `function(*operands)`. A race calls it once for all entries instead, on the same draws.
Share = Callable[..., Any]

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


class State(NamedTuple):
    params: Tree
    model: Tree
    optimizer: Tree
    slow: Tree  # optax.lookahead's slow weights, else None

    @property
    def as_optimizer_sees(self) -> Tree:
        return self.params if self.slow is None else optax.LookaheadParams(self.params, self.slow)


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


def from_optax(
    objective: Objective,
    optimizer: Any,
    entry: str | None,
    steps: int,
    optimizer_like: Tree | None = None,
    share: Share = lambda function, *operands: function(*operands),
) -> Algorithm:
    """The run of one optimizer.

    Args:
        entry, steps: Choose the recording, where noise is replayed.
        optimizer_like: The form that `settle` has found for the optimizer's state, if any.
    """
    check_optimizer(optimizer)
    problem, recording = objective.problem, None
    if isinstance(problem.noise, Replay):
        recording = problem.noise.for_entry(entry, steps, noise_size(objective.user_params))

    @explaining_masks()
    def init(seed: Array) -> State:
        params, model = share(lambda: objective.start(seed))
        with objective.tracing(optimizer):
            state = _first_state(optimizer, params, model, seed)
        return state._replace(optimizer=widened(state.optimizer, optimizer_like))

    def point(state: State) -> Tree:
        """Where the run is scored: the parameters, unless the optimizer keeps another point."""
        with objective.tracing(optimizer):
            scored = eval_params(state.optimizer, state.as_optimizer_sees)
        if scored is not state.params and form(scored) != form(state.params):
            raise ValueError("eval_params must return the parameters' structure and shapes.")
        return scored if scored is state.params else objective.projected(scored)

    @explaining_masks()
    def step(state: State, inputs: Inputs) -> tuple[State, Info]:
        gradient = functools.partial(objective.gradient, inputs=inputs)
        loss, grads, model = share(gradient, state.params, state.model)
        if recording is not None:
            inputs = inputs._replace(noise=jnp.asarray(recording)[inputs.step])
        moved, info = _update(objective, optimizer, state, inputs, loss, grads)
        if problem._is_exact and (scored := point(state)) is not state.params:
            info = info._replace(loss=objective.loss(scored, state.model, inputs)[0])
        return moved._replace(model=model), info

    def score(state: State, seed: Array, step: Array) -> dict[str, Array]:
        scores = functools.partial(objective.score, seed=seed, step=step)
        return share(scores, point(state), state.model)

    def params(state: State) -> Tree:
        own = cast_like(point(state), objective.user_params)
        return (own, state.model) if problem.has_state else own

    def checked(state: State) -> Tree:
        return state.params if (scored := point(state)) is state.params else (state.params, scored)

    return Algorithm(init, step, score, params, checked)


def _first_state(optimizer: Any, params: Tree, model: Tree, seed: Array) -> State:
    # A bare lookahead logs a complaint about plain parameters.
    is_lookahead = getattr(optimizer.init, "__qualname__", "").startswith("lookahead.")
    own = optimizer.init(optax.LookaheadParams(params, params) if is_lookahead else params)
    if _find(own, optax.contrib.DifferentiallyPrivateAggregateState):
        raise ValueError(
            "Differentially private optimizers such as dpsgd clip per-example gradients, and "
            "a race takes only the gradient of the batch's mean."
        )
    state = State(params, model, own, params if _find(own, optax.LookaheadState) else None)
    leaves, structure = jax.tree.flatten(own)
    for i in _keys_among(optimizer, state):
        leaves[i] = _reseed(seed, leaves[i])
    return state._replace(optimizer=jax.tree.unflatten(structure, leaves))


def _update(
    objective: Objective, optimizer: Any, state: State, inputs: Inputs, loss: Array, grads: Tree
) -> tuple[State, Info]:
    """Update from the clean loss and gradient. The batch, key and noise stay fixed meanwhile."""
    evaluations: Array = None

    def value_fn(point: Tree) -> Array:
        nonlocal evaluations
        evaluations = UNKNOWN
        return objective.noisy_loss(point, state.model, inputs, centre=state.params)

    def grad_fn(point: Tree, _inner_step: Any = None) -> Tree:
        nonlocal evaluations
        evaluations = UNKNOWN
        return objective.with_noise(objective.gradient(point, state.model, inputs)[1], inputs.noise)

    grads, searches = (
        objective.with_noise(grads, inputs.noise),
        _find(state.optimizer, _LINE_SEARCHES),
    )
    with objective.tracing(optimizer, objective.problem if searches else None):
        updates, own = _call(optimizer, grads, state, _offer(loss, grads, value_fn, grad_fn))
    moved = _apply(state.as_optimizer_sees, updates)
    if form(own)[0] != form(state.optimizer)[0]:
        raise ValueError(
            f"update must return a state of the structure that init gave, "
            f"{form(state.optimizer)[0]}, but it returned {form(own)[0]}."
        )
    own = in_same_form(own, state.optimizer)
    if searches:
        evaluations = _gradients_spent(
            _is_fixed(objective, inputs), searches[-1], _find(own, _LINE_SEARCHES)
        )
    project = objective.projected
    params, slow = (project(moved), None) if state.slow is None else map(project, moved)
    return State(params, state.model, own, slow), Info(loss, grads, updates, evaluations)


def _keys_among(optimizer: Any, state: State) -> list[int]:
    """Which leaves of the optimizer's state are PRNG keys: typed ones, and words used as one."""
    leaves = jax.tree.leaves(state.optimizer)
    keys = [i for i, leaf in enumerate(leaves) if is_key(leaf)]
    words = [i for i, x in enumerate(leaves) if like(x).dtype == np.uint32 and jnp.ndim(x)]
    if not words:
        return keys

    def value_fn(point: Tree) -> Array:
        return optax.tree.norm(point, squared=True)

    def update(own: Tree) -> tuple[Tree, Tree]:
        offer = _offer(value_fn(state.params), state.params, value_fn, lambda point, _=None: point)
        return _call(optimizer, state.params, state._replace(optimizer=own), offer)

    graph = from_jaxpr(jax.make_jaxpr(update)(state.optimizer))[0]
    wrapped = {name for op in graph.ops if op.has({"random_wrap"}) for name in op.inputs}
    return keys + [i for i in words if graph.downstream([graph.inputs["operands"][i]]) & wrapped]


def _reseed(seed: Array, leaf: Any) -> Any:
    """A PRNG key in the state, mixed with the seed so that each seed has its own draws."""

    def mix(words: jax.Array) -> jax.Array:
        return _random.mixed(seed, [np.uint32(_random.Stream.OPTIMIZER), *words])

    words = jax.random.key_data(leaf) if is_key(leaf) else leaf
    mixed = jnp.vectorize(mix, signature="(n)->(k)")(words)
    return mixed if not is_key(leaf) and leaf.shape == mixed.shape else _random.as_jax_key(mixed)


def _call(optimizer: Any, grads: Tree, state: State, offer: dict[str, Any]) -> tuple[Tree, Tree]:
    """Call `update` with the extra arguments, less those that it says are unexpected."""
    given = dict(offer)
    while True:
        try:
            return optimizer.update(grads, state.optimizer, state.as_optimizer_sees, **given)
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


def _offer(value: Any, grad: Any, value_fn: Any, grad_fn: Any) -> dict[str, Any]:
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


def _is_fixed(objective: Objective, inputs: Inputs) -> bool:
    """Whether a step begins on the function, and at the point, where the last search ended."""
    draws = any(x is not None for x in (inputs.key, inputs.batch, inputs.noise))
    return not (draws or objective.problem._asks_for("step") or objective.problem.project)


def _gradients_spent(is_fixed: bool, before: Any, searches: list[Any]) -> Array:
    """The gradients that optax's own loop evaluates for a step with line searches.

    Values are not gradients. And where the function is the same at every step, that loop reuses the
    gradient that the last search stored.
    """
    spent = jnp.int32(~jnp.isfinite(before.value) if is_fixed and before.grad is not None else 1)
    for search in searches:
        if isinstance(search, optax.ScaleByZoomLinesearchState):
            spent += search.info.num_linesearch_steps.astype(np.int32)
        elif search.grad is not None:  # Backtracking takes one, at the point that it accepts.
            spent += 1
    return spent


def _find(tree: Any, kinds: Any) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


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
