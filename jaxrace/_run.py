"""`run`: one entry on one problem, as a pure function."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace import _algorithm, _from_step, _random, _safe_sums
from jaxrace._algorithm import NEVER, Algorithm, Inputs, Rules, RunState
from jaxrace._arguments import whole_number
from jaxrace._compiler.graph import from_jaxpr
from jaxrace._compiler.hazards import hazards
from jaxrace._forms import Tree, is_key, reveal_objects, settle
from jaxrace._from_optax import from_optax
from jaxrace._objective import Objective, directions, matmul_precision
from jaxrace.problems import Problem
from jaxrace.problems._disk import OnDisk


class Run(NamedTuple):
    """What `run` returns.

    Attributes:
        loss: The loss at steps 0 to `steps`; `+inf` from divergence on. For a problem made by
            `Problem.from_step`, the score that ranks.
        params: The final parameters, at the point where the optimizer is scored. For a problem
            made by `Problem.from_model`, the pair `(params, state)`.
        diverged_at: The step at which the run diverged, or -1.
        metrics: The curve of every loss and metric by name, such as `"val_loss"`.
    """

    loss: jax.Array
    params: Tree
    diverged_at: jax.Array
    metrics: dict[str, jax.Array]


def run(problem: Problem, optimizer: object, key: jax.Array, *, steps: int) -> Run:
    """Run one optimizer on one problem. This is pure: you may `jit`, `vmap` and `grad` it.

    With `key=jax.random.key(seed)` it meets the same start, noise and batches as that seed of a
    race. Under `jit`, curves that you do not use are not computed.

    Example:
        >>> import jax, jaxrace
        >>> def final_loss(rate):
        ...     bowl = jaxrace.problems.bowl(start=(1.0, 0.0))
        ...     return jaxrace.run(bowl, jaxrace.sgd(rate), jax.random.key(0), steps=1).loss[-1]
        >>> float(jax.grad(final_loss)(0.25))
        -2.0
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"run takes one Problem, not {type(problem).__name__}.")
    steps, seed = whole_number("steps", steps), _key_data(key)
    if problem.own_step is None:
        objective = Objective.of(problem)
        needs = objective.needs
        build = functools.partial(from_optax, objective, optimizer, None, steps)
    else:
        needs = _random.Needs(key=True)
        build = functools.partial(_from_step.from_step, problem, optimizer)
    _random.check_length(needs, steps)
    inputs = jax.vmap(functools.partial(_random.draw, needs, seed))(
        np.arange(steps, dtype=np.int32)
    )

    def attempt(state_like: Tree | None) -> Run:
        algorithm = build(state_like)
        if problem.own_step is None:
            rules = Rules(directions(problem), problem._is_exact)
            return _scan(_reading(algorithm, problem), rules, seed, inputs)
        names = list(jax.eval_shape(lambda: algorithm.score(algorithm.init(seed), seed, 0)))
        return _scan(algorithm, Rules(_from_step.directions(problem, names), False), seed, inputs)

    with jax.default_matmul_precision(matmul_precision(problem)):
        return settle(attempt)


def _reading(algorithm: Algorithm, problem: Problem) -> Algorithm:
    """With each batch read as it is needed, if the data is on disk."""
    if not isinstance(disk := problem.data, OnDisk):
        return algorithm

    def step(state: Tree, inputs: Inputs) -> Any:
        like = disk.like(len(inputs.batch))
        batch = jax.pure_callback(
            lambda rows: disk.read(rows, like), like, inputs.batch, vmap_method="expand_dims"
        )
        return algorithm.step(state, inputs._replace(batch=batch))

    return algorithm._replace(step=step)


def _scan(algorithm: Algorithm, rules: Rules, seed: jax.Array, inputs: Inputs) -> Run:
    rules = rules._replace(checks_every_step=True)
    first = _algorithm.begin(algorithm, rules, seed, _algorithm.first_status(rules))

    @jax.jit  # so that it is traced once, to be looked at and then to be run
    def turn(run: RunState, now: Inputs) -> tuple[RunState, dict[str, jax.Array]]:
        run, scores = _algorithm.observe(algorithm, rules, run, seed)
        return _algorithm.advance(algorithm, rules, run, now)[0], scores

    def holding(run: RunState, now: Inputs) -> tuple[RunState, dict[str, jax.Array]]:
        """A dead run goes on from its start, so that loops and callbacks never see its values."""
        run, scores = turn(run, now)
        state = jax.tree.map(functools.partial(jnp.where, run.status.alive), run.state, first.state)
        return run._replace(state=state), scores

    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), inputs)
    is_risky = hazards(from_jaxpr(turn.trace(first, one).jaxpr)[0])

    def whole() -> tuple[Any, ...]:
        last, curves = jax.lax.scan(holding if is_risky else turn, first, inputs)
        return *_algorithm.observe(algorithm, rules, last, seed), curves

    last, final, curves = _safe_sums.call(whole)
    diverged = last.status.diverged_if_last
    alive = np.arange(len(inputs.step) + 1) < diverged
    metrics = {
        name: _algorithm.or_worst(jnp.append(curves[name], final[name]), alive, better)
        for name, better in rules.scores
    }
    params = algorithm.params(last.state)
    if is_risky:  # Its start is no answer.
        params = jax.tree.map(lambda x: _or_nan(x, last.status.alive), params)
    return Run(
        loss=metrics[rules.scores[0][0]],
        params=reveal_objects(params),
        diverged_at=jnp.where(diverged == NEVER, -1, diverged),
        metrics=metrics,
    )


def _or_nan(leaf: jax.Array, alive: jax.Array) -> jax.Array:
    return jnp.where(alive, leaf, np.nan) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf


def _key_data(key: Any) -> jax.Array:
    data = jax.random.key_data(key) if is_key(key) else key
    if getattr(data, "dtype", None) != np.uint32 or data.shape != (2,):
        raise TypeError(
            "key must be one threefry key, as jax.random.key(0, impl='threefry2x32') gives. "
            "For several, use jax.vmap."
        )
    return data
