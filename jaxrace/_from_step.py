"""A user's own `init`, `step` and `score` as an Algorithm."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrace import _random
from jaxrace._algorithm import Algorithm, Array, Better, Info, Inputs
from jaxrace._arguments import suggestion
from jaxrace._forms import (
    Tree,
    Unsettled,
    form,
    hide_objects,
    in_same_form,
    is_key,
    reveal_objects,
    widened,
)
from jaxrace.problems import Problem
from jaxrace.problems._calls import real_scalar
from jaxrace.problems._problem import OwnStep


def from_step(problem: Problem, entry: Any, state_like: Tree | None = None) -> Algorithm:
    """The run of one entry. `state_like` is the form that `settle` has found, if any."""
    assert problem.own_step is not None
    own = problem.own_step

    def as_given(seed: Array) -> Tree:
        return _as_arrays(own.init(entry, _random.stream(seed, _random.Stream.START)), state_like)

    def init(seed: Array) -> Tree:
        return widened(as_given(seed), state_like)

    def step(state: Tree, inputs: Inputs) -> tuple[Tree, Info]:
        try:
            given = own.step(entry, reveal_objects(state), _random.as_jax_key(inputs.key))
        except Exception:
            if state_like is None and (plainer := _with_plain_integers(own, entry)) is not None:
                raise Unsettled(plainer) from None
            raise
        moved = _as_arrays(given, state_like)
        _refuse_another_form(moved, state)
        _refuse_other_dtypes(moved, state, as_given)
        return in_same_form(moved, state), Info()

    def score(state: Tree, seed: Array, _: Array) -> dict[str, Array]:
        given = own.score(reveal_objects(state), _random.stream(seed, _random.Stream.SCORE))
        if not isinstance(given, Mapping):
            return {"loss": real_scalar("The score", given)}
        if not all(isinstance(name, str) for name in given):
            raise TypeError(f"The names of scores must be strings, not {list(given)}.")
        return {name: real_scalar(f"The score {name!r}", value) for name, value in given.items()}

    def params(state: Tree) -> Tree:
        return None if own.params is None else _as_arrays(own.params(reveal_objects(state)))

    def checked(state: Tree) -> Tree:
        return [x for x in jax.tree.leaves(params(state)) if jnp.issubdtype(x.dtype, jnp.inexact)]

    return Algorithm(init, step, score, params, checked)


def directions(problem: Problem, names: list[str]) -> tuple[tuple[str, Better], ...]:
    """Which way each of the scores is better, with the one that ranks first."""
    better: dict[str, Better] = dict(problem.better)
    for name in better:
        if name not in names:
            raise ValueError(
                f"There is no score {name!r} to rank by. {suggestion(name, names)} Name the score "
                'that ranks first in better=, as in better={"reward": "higher"}. A score that is '
                'one number is called "loss".'
            )
    others = {name: "lower" if name == "loss" else None for name in sorted(names)}
    return tuple({**better, **others, **better}.items())  # type: ignore[arg-type]


def _as_arrays(tree: Tree, state_like: Tree = None) -> Tree:
    """Its numbers as arrays, but for the integers that are plain in `state_like` too."""
    likes = jax.tree.leaves(reveal_objects(state_like))
    plain = {position for position, x in enumerate(likes) if isinstance(x, int)}
    return jax.tree.map(jnp.asarray, hide_objects(tree, plain))


def _with_plain_integers(own: OwnStep, entry: Any) -> Tree | None:
    """The state's form, if it has Python integers that a step leaves alone, and they stay plain.

    Equinox's states hold sizes so, and break if those become arrays.
    """

    def probe(seed: Array) -> Tree | None:
        first = own.init(entry, key := _random.as_jax_key(seed))
        moved = own.step(entry, reveal_objects(_as_arrays(first, first)), key)
        pairs = enumerate(zip(jax.tree.leaves(first), jax.tree.leaves(moved), strict=True))
        plain = {i for i, (a, b) in pairs if isinstance(a, int) and isinstance(b, int) and a == b}
        return _as_arrays(hide_objects(first, plain)) if plain else None

    with contextlib.suppress(Exception):  # The caller has the error that matters.
        return jax.eval_shape(probe, _random.KEY_LIKE)
    return None


def _refuse_another_form(new: Tree, old: Tree) -> None:
    if form(new)[0] != form(old)[0]:
        raise ValueError(
            f"step must return a state of the structure that init gave, {form(old)[0]}, but it "
            f"returned {form(new)[0]}."
        )
    for (path, before), after in zip(jax.tree.leaves_with_path(old), form(new)[1], strict=True):
        if before.shape != after:
            raise ValueError(
                f"step must keep the shapes that init gave, but state{jax.tree_util.keystr(path)} "
                f"went from {before.shape} to {after}."
            )


def _refuse_other_dtypes(new: Tree, old: Tree, init: Callable[[Array], Tree]) -> None:
    """Only Python's numbers, which JAX types weakly, may take another dtype."""
    pairs = list(zip(jax.tree.leaves_with_path(old), jax.tree.leaves(new), strict=True))
    if all(before.dtype == after.dtype for (_, before), after in pairs):
        return
    firsts = jax.tree.leaves(jax.eval_shape(init, _random.KEY_LIKE))
    for ((path, before), after), first in zip(pairs, firsts, strict=True):
        if before.dtype == after.dtype:
            continue
        are_numbers = not (is_key(before) or is_key(after))
        if not (are_numbers and (first.weak_type or _is_absorbed(after, before.dtype))):
            raise ValueError(
                f"step must keep the dtypes that init gave, but state{jax.tree_util.keystr(path)} "
                f"went from {before.dtype} to {after.dtype}. Convert one of them with astype."
            )


def _is_absorbed(value: Array, dtype: Any) -> bool:
    return jax.typeof(value).weak_type and jnp.result_type(value, dtype) == dtype
