"""The loop that an expert would write by hand, against which every ratio is taken.

One `jit(vmap(vmap(scan)))` an optimizer, with optax. Data is an argument, random numbers are
drawn ahead once a seed, and all programs are dispatched before any is awaited. It returns what a
race does: the recorded losses and the step of divergence, on the host.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

NEVER = np.iinfo(np.int32).max


def compile_loop(factory, gradient, score, records, unroll=1):
    """A program from (rates, starts, draws, data) to (scores, diverged), by seed and rate.

    `gradient(params, draw, data)` gives a step's loss and gradient; `score(params, data)` gives
    the vector that is recorded.
    """

    def one_run(rate, params, draws, data):
        optimizer = factory(rate)

        def step(carry, draw):
            params, state, index, diverged = carry
            loss, grads = gradient(params, draw, data)
            diverged = jnp.where(jnp.isfinite(loss), diverged, jnp.minimum(diverged, index))
            updates, state = optimizer.update(grads, state, params)
            return (optax.apply_updates(params, updates), state, index + 1, diverged), None

        def segment(carry, draws):
            carry, _ = jax.lax.scan(step, carry, draws, unroll=unroll)
            return carry, score(carry[0], data)

        first = params, optimizer.init(params), np.int32(0), np.int32(NEVER)
        segments = draws.reshape(records, -1, *draws.shape[1:])
        (*_, diverged), scores = jax.lax.scan(segment, first, segments)
        return jnp.concatenate([score(params, data)[None], scores]), diverged

    over_rates = jax.vmap(one_run, (0, None, None, None))
    return jax.jit(jax.vmap(over_rates, (None, 0, 0, None)))


def compile_exact_loop(factory, function, start, steps):
    """The same for a function without noise, whose loss at every step comes with its gradient."""

    def one_run(rate, seed):
        optimizer, params = factory(rate), start(jax.random.fold_in(jax.random.key(seed), 0))

        def step(carry, _):
            loss, grads = jax.value_and_grad(function)(carry[0])
            updates, state = optimizer.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), loss

        losses = jax.lax.scan(step, (params, optimizer.init(params)), length=steps + 1)[1]
        return losses[:, None], jnp.where(jnp.isfinite(losses), NEVER, jnp.arange(steps + 1)).min()

    return jax.jit(jax.vmap(jax.vmap(one_run, (0, None)), (None, 0)))


def dispatch(programs, rates, starts, draws, data=None):
    pending = [program(rates, starts, draws, data) for program in programs]
    return jax.device_get(pending)


def seed_keys(seeds):
    return jax.vmap(jax.random.key)(jnp.arange(seeds))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def draw_noise(seeds, steps, size):
    return jax.vmap(lambda key: jax.random.normal(key, (steps, size)))(seed_keys(seeds))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def draw_batches(seeds, steps, batch_size, examples):
    def shuffled(key):
        epochs = jax.random.split(key, -(-steps * batch_size // examples))
        order = jax.vmap(lambda epoch: jax.random.permutation(epoch, examples))(epochs)
        return order.ravel()[: steps * batch_size].reshape(steps, batch_size)

    return jax.vmap(shuffled)(seed_keys(seeds))
