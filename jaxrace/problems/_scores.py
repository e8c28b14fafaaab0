"""All that is recorded of a problem at some parameters."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax

from jaxrace.problems import _data
from jaxrace.problems._calls import call_with_extras, extras_of, real_scalar
from jaxrace.problems._chunks import call_on_each
from jaxrace.problems._metrics import Metric, Scored, from_aux

if TYPE_CHECKING:
    from jaxrace.problems._problem import Problem

_DRAWS_AT_ONCE = 8  # in about the memory of a few gradients; 16 were no faster


def directed(
    problem: "Problem", params: Any, state: Any, key: Any, step: Any
) -> OrderedDict[Any, Any]:
    """The scores in their order, by their names and directions."""
    if not problem._is_on_data:
        return _each_once(_function_scores(problem, params, key, step))
    sets = dict(problem.scored)
    if problem.sample is not None and problem.draws is not None:
        fixed = jax.random.key(0, impl="threefry2x32")
        sets[""] = problem.sample(key if problem._is_scored_with("key") else fixed, problem.draws)
    rows = problem.batch_size or _data.length(problem.data)
    scored = call_on_each(functools.partial(_batch_scores, problem), (params, state), sets, rows)
    return OrderedDict(
        ((prefix + name, way), value)
        for prefix, values in scored.items()
        for (name, way), value in values.items()
    )


def _batch_scores(problem: "Problem", model: tuple[Any, Any], batch: Any) -> OrderedDict[Any, Any]:
    try:
        loss, _, aux = problem._loss_and_rest(*model, batch, None)
    except Exception as error:
        if problem.has_state and "None" in str(error):
            error.add_note(
                "In scoring the key is None: switch dropout off then. If the noise belongs to "
                "the loss, draw it in a sampler as part of the batch."
            )
        raise
    metrics = (x for each in problem.metrics for x in each.named(each.function(*model, batch)))
    return _each_once([(("loss", "lower"), loss), *from_aux(aux), *metrics])


def _function_scores(problem: "Problem", params: Any, key: Any, step: Any) -> Scored:
    def mean(is_keyed: bool, function: Callable[[Any], Any]) -> Any:
        return _mean(function, key, problem.draws or 1) if is_keyed else function(None)

    def loss(params: Any) -> jax.Array:
        return mean(
            "key" in problem.extras, lambda key: problem.batch_loss(params, None, step, key)[0]
        )

    def measured(metric: Metric, key: Any) -> Any:
        return _each_once(metric.named(call_with_extras(metric.function, params, step, key)))

    found: Scored = [(("loss", "lower"), loss(params))]
    for metric in problem.metrics:
        is_keyed = "key" in extras_of(metric.function)
        found += mean(is_keyed, functools.partial(measured, metric)).items()
    if problem.records_grad_norm and all(name != "grad_norm" for (name, _), _ in found):
        is_given = problem.gradient is not None and "key" not in extras_of(problem.gradient)
        slope = call_with_extras(
            problem.gradient if is_given else jax.grad(loss), params, step, None
        )
        found.append((("grad_norm", "lower"), _stationarity(problem, params, slope)))
    return found


def _mean(function: Callable[[Any], Any], key: Any, count: int) -> Any:
    """Over so many keys, a few at a time."""
    width = max(size for size in range(1, _DRAWS_AT_ONCE + 1) if count % size == 0)

    def share(keys: Any) -> Any:
        # Written out, the sum is vectorised across a race's runs. XLA's own is not.
        return jax.tree.map(lambda x: sum(jnp.unstack(x)) / count, jax.vmap(function)(keys))

    shares = jax.lax.map(share, jax.random.split(key, count).reshape(-1, width))
    return jax.tree.map(jnp.sum, shares)


def _stationarity(problem: "Problem", params: Any, slope: Any) -> jax.Array:
    """The gradient's norm; under a constraint, that of the part which is free to act."""
    if problem.project is not None:
        slope = optax.tree.sub(params, problem.project(optax.tree.sub(params, slope)))
    return real_scalar("grad_norm", optax.tree.norm(slope))


def _each_once(scored: Scored) -> OrderedDict[Any, Any]:
    """As a pytree that keeps its order."""
    names = [name for (name, _), _ in scored]
    for name in (x for x in names if names.count(x) > 1):
        raise ValueError(f"Two metrics are named {name!r}. Rename one.")
    return OrderedDict(scored)
