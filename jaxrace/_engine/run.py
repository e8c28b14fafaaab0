"""`run`: one optimizer on one problem, as a pure function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._arguments import whole_number
from jaxrace._engine import draws, objective, watch
from jaxrace._engine.contestant import Contestant, settle
from jaxrace._engine.trace import is_key
from jaxrace.problems._noise import Replay
from jaxrace.problems._problem import Problem


class Run(NamedTuple):
    """What `run` returns.

    Attributes:
        loss: The loss at steps 0 to `steps`; `+inf` from divergence on.
        params: The final parameters, at the point where the optimizer is scored. For a problem
            made by `Problem.from_model`, the pair `(params, state)`.
        diverged_at: The step at which the run diverged, or -1.
        metrics: The curve of every loss and metric by name, such as `"val_loss"`.
    """

    loss: jax.Array
    params: Any
    diverged_at: jax.Array
    metrics: dict[str, jax.Array]


def run(problem: Problem, optimizer: Any, key: jax.Array, *, steps: int) -> Run:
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
    steps = whole_number("steps", steps)
    contestant, key_data = Contestant(optimizer), _key_data(key)
    user_params, first_model = objective.start(problem, key_data)
    first_params = objective.to_master(user_params)
    needs = objective.needs(problem, first_params)
    check_length(needs, steps)
    replayed = None
    if isinstance(problem.noise, Replay):
        replayed = problem.noise.for_entry(None, steps, objective.noise_size(first_params))[:steps]

    def score(carry: Any, index: Any) -> tuple[Any, dict[str, jax.Array], watch.Watch]:
        params, model, state, seen = carry
        point = contestant.point(params, state)
        scores = objective.Objective(problem, user_params, model, draws.Drawn()).scores(point)
        seen = seen.see_parameters(watch.are_finite((params, point)), index)
        return point, scores, seen.see_scored_loss(scores["loss"], index)

    def step(carry: Any, inputs: Any) -> tuple[Any, dict[str, jax.Array]]:
        (params, model, state, _), (index, drawn) = carry, inputs
        _, scores, seen = score(carry, index)
        now = objective.Objective(problem, user_params, model, drawn)
        loss, grads, model = now.gradient(params)
        params, state, report = contestant.step(now, params, state, loss, grads)
        return (params, model, state, seen.see_training_loss(report.loss, index)), scores

    indices = np.arange(steps + 1, dtype=np.int32)
    drawn = jax.vmap(lambda index: draws.draw(needs, key_data, index))(indices[:-1])
    if replayed is not None:
        drawn = drawn._replace(noise=replayed)

    first_watch = watch.Watch.begin(watch.NEVER, aims=False, on_data=problem.data is not None)

    def loop(inner_like: Any) -> Any:
        state = contestant.begin(first_params, key_data, inner_like)
        first = first_params, first_model, state, first_watch
        return jax.lax.scan(lambda *args: step(*args), first, (indices[:-1], drawn))

    carry, curves = settle(loop)
    point, last, seen = score(carry, indices[-1])
    model, diverged = carry[1], seen.final_divergence()
    metrics = {
        name: watch.mask(jnp.append(curves[name], last[name]), indices < diverged, watch.worst(way))
        for name, way in watch.directions(problem).items()
    }
    point = objective.cast_like(point, user_params)
    return Run(
        loss=metrics["loss"],
        params=(point, model) if problem.has_state else point,
        diverged_at=jnp.where(diverged == watch.NEVER, -1, diverged),
        metrics=metrics,
    )


def check_length(needs: draws.Needs, steps: int) -> None:
    """Steps are counted in an int32, and the examples that a run has met in a uint32."""
    most = min(int(watch.NEVER) - 1, 2**32 // max(needs.batch_size, 1) - 1)
    if steps > most:
        raise ValueError(f"steps={steps:,} is over the limit for this problem, {most:,}.")


def _key_data(key: Any) -> jax.Array:
    data = jax.random.key_data(key) if is_key(key) else key
    if getattr(data, "dtype", None) != np.uint32 or data.shape != (2,):
        raise TypeError(
            "key must be one threefry key, as jax.random.key(0, impl='threefry2x32') gives. "
            "For several, use jax.vmap."
        )
    return data
