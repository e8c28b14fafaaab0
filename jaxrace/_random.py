"""A run's random draws, which depend on its key, the stream and the step, and on nothing else.

Every draw is threefry of the run's key at a counter of its own, a pair of words:

- `(0, stream)` for the start, the optimizer and scoring, as `jax.random.fold_in(key, stream)` is;
- `(step + 1, i)` for a step's noise number `i`;
- `(_EPOCHS, epoch)` for an epoch's shuffle, and `(_STEP_KEY, step)` for the step's key.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry_2x32

from jaxrace._algorithm import NEVER, Inputs

Key = tuple[Any, Any]  # the two uint32 words of a threefry key

_word = np.uint32
_EPOCHS, _STEP_KEY = _word(2**31 + 1), _word(2**31 + 2)  # beyond any step
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = _word(0x1BD11BDA)
# An example stays put in a round with probability 1/2, so 2**-32 of them never move.
_SHUFFLE_ROUNDS = 32


KEY_LIKE = jax.ShapeDtypeStruct((2,), np.uint32)  # the data of one key


class Stream(enum.IntEnum):
    START = 0
    OPTIMIZER = 1
    SCORE = 2


class Needs(NamedTuple):
    """What one step of a problem draws."""

    noise: int = 0  # how many normal numbers
    examples: int = 0
    batch_size: int = 0
    key: bool = False
    # These two are for a race, which has them ready a slice of time ahead.
    read: tuple[Any, ...] = ()  # the form of a batch from disk, which stands in for its rows
    from_key: Any = None  # a Graph of what the loss draws from its key


def check_length(needs: Needs, steps: int) -> None:
    """Steps are counted in an int32, and the examples that a run has met in a uint32."""
    most = min(int(NEVER) - 1, 2**32 // max(needs.batch_size, 1) - 1)
    if steps > most:
        raise ValueError(f"steps={steps:,} is over the limit for this problem, {most:,}.")


def seed_keys(seeds: Any) -> np.ndarray:
    """The data of `jax.random.key(seed)` for each seed, with all 64 bits kept."""
    wide = np.asarray(seeds, np.uint64)
    return np.stack([wide >> np.uint64(32), wide], axis=-1).astype(np.uint32)


def stream(seed: Any, which: Stream) -> jax.Array:
    """A key that is drawn once for a run."""
    return as_jax_key(mixed(seed, [_word(which)]))


def mixed(seed: Any, words: Any) -> jax.Array:
    """The data of a key, with each word folded in as `jax.random.fold_in` would."""
    key = seed[0], seed[1]
    for word in words:
        key = _threefry(key, _word(0), word)
    return jnp.stack(key)


def as_jax_key(key_data: Any) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(key_data), impl="threefry2x32")


def draw(needs: Needs, key_data: Any, index: Any, *, alone: bool = False) -> Inputs:
    """One step's draws. Set `alone` if the program holds nothing else, for the same bits sooner."""
    step = lax.convert_element_type(index, np.uint32)
    key, cipher = (key_data[0], key_data[1]), _threefry_unrolled if alone else _threefry
    noise = rows = step_key = None
    if needs.noise:
        noise = _normal(*cipher(key, step + _word(1), lax.iota(np.uint32, needs.noise)))
    if needs.batch_size:
        count = _word(needs.examples)
        places = step * _word(needs.batch_size) + lax.iota(np.uint32, needs.batch_size)
        rows = _shuffle(cipher(key, _EPOCHS, lax.div(places, count)), lax.rem(places, count), count)
    if needs.key:
        step_key = jnp.stack(_threefry(key, _STEP_KEY, step))
    return Inputs(index, step_key, rows, noise)


def _threefry(key: Key, high: Any, low: Any) -> Key:
    return tuple(threefry_2x32(key, jnp.stack(jnp.broadcast_arrays(high, low))))


def _threefry_unrolled(key: Key, high: Any, low: Any) -> Key:
    """`_threefry` written out (Salmon, Moraes, Dror and Shaw, 2011).

    On a CPU, JAX's own is a loop that takes four times as long to compile and to run. But this
    form can take exponential time to compile once XLA fuses it with other deep code, or itself.
    """
    schedule = *key, key[0] ^ key[1] ^ _PARITY
    x, y = jnp.broadcast_arrays(high + key[0], low + key[1])
    for block in range(5):
        for bits in _ROTATIONS[block % 2]:
            x = lax.add(x, y)
            left, right = (
                lax.shift_left(y, _word(bits)),
                lax.shift_right_logical(y, _word(32 - bits)),
            )
            y = lax.bitwise_xor(lax.bitwise_or(left, right), x)
        x = lax.add(x, schedule[(block + 1) % 3])
        y = lax.add(y, lax.add(schedule[(block + 2) % 3], _word(block + 1)))
    return x, y


def _normal(x: jax.Array, y: jax.Array) -> jax.Array:
    """As `jax.random.normal` does. Always float32, so both precisions meet the same noise."""
    one_to_two = lax.bitcast_convert_type(((x ^ y) >> _word(9)) | _word(0x3F800000), np.float32)
    least = np.nextafter(np.float32(-1), np.float32(0))
    uniform = lax.max(least, (one_to_two - np.float32(1)) * np.float32(2) + least)
    return np.float32(np.sqrt(2)) * lax.erf_inv(uniform)


def _shuffle(key: Key, places: jax.Array, count: np.uint32) -> jax.Array:
    """The examples at some places of an epoch, in time that ignores the size of the data.

    A swap-or-not shuffle (Hoang, Morris and Rogaway, 2012) can fill any one place without
    filling the rest.
    """
    pivots, coins = key

    def swap_or_not(row: jax.Array, salt: Any) -> tuple[jax.Array, None]:
        pivot = lax.rem(_scramble(pivots + salt), count)
        partner = lax.select(pivot >= row, pivot - row, pivot + count - row)
        heads = _scramble(_scramble(coins + salt) ^ lax.max(row, partner)) >> _word(31)
        return lax.select(heads == 1, partner, row), None

    salts = np.arange(_SHUFFLE_ROUNDS, dtype=np.uint32) * _word(0x9E3779B9)
    return lax.scan(swap_or_not, places, salts)[0].astype(np.int32)


def _scramble(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: each bit in flips each bit out half the time."""
    x = (x ^ (x >> _word(16))) * _word(0x85EBCA6B)
    x = (x ^ (x >> _word(13))) * _word(0xC2B2AE35)
    return x ^ (x >> _word(16))
