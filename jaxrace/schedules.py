"""Schedules whose every number can be traced, so that a sweep over them is one program.

optax's schedules branch in Python on their lengths and rates. These give the same values without
branching. Each returns a function of `t`, the number of updates so far, and serves wherever optax
takes a schedule. Lengths are counted in steps and may be floats.
"""

import math

import jax
import jax.numpy as jnp
import optax

from jaxrace.optimizers import _checks
from jaxrace.optimizers._checks import Number
from jaxrace.optimizers._precision import Scalar

__all__ = [
    "cosine",
    "exponential",
    "linear",
    "warmup",
    "warmup_cosine",
    "warmup_exponential",
    "warmup_linear",
    "wsd",
]


def linear(start: Number, end: Number, total_steps: Number, *, delay: Number = 0) -> optax.Schedule:
    """A straight line from `start` to `end`, which then stays at `end`.

        start + (end - start) clip((t - delay) / total_steps, 0, 1)

    Args:
        start: The first value.
        end: The last value.
        total_steps: The length of the line.
        delay: Steps spent at `start` before the line begins.

    Example:
        >>> from jaxrace import schedules
        >>> schedule = schedules.linear(1.0, 0.5, 10)
        >>> [float(schedule(t)) for t in (0, 5, 10, 20)]
        [1.0, 0.75, 0.5, 0.5]
    """
    first, last = _checks.non_negative("start", start), _checks.non_negative("end", end)
    length = _checks.positive("total_steps", total_steps)
    wait = _checks.non_negative("delay", delay)
    return lambda count: _blend(first, last, _progress(_time(count) - wait, length))


def cosine(
    peak: Number, total_steps: Number, *, end: Number = 0.0, exponent: Number = 1.0
) -> optax.Schedule:
    """Half a cosine wave from `peak` to `end` (Loshchilov and Hutter, 2017), then `end`.

        end + (peak - end) ((1 + cos(pi min(t / total_steps, 1))) / 2) ** exponent

    Args:
        peak: The first value.
        total_steps: The step at which it reaches `end`.
        end: The last value.
        exponent: Above 1 the value falls sooner, below 1 later.

    Example:
        >>> from jaxrace import schedules
        >>> schedule = schedules.cosine(1.0, 90)
        >>> [round(float(schedule(t)), 4) for t in (0, 30, 60, 90)]
        [1.0, 0.75, 0.25, 0.0]
    """
    first, last = _checks.non_negative("peak", peak), _checks.non_negative("end", end)
    length = _checks.positive("total_steps", total_steps)
    power = _checks.positive("exponent", exponent)

    def schedule(count: Number) -> jax.Array:
        height = 0.5 + 0.5 * jnp.cos(math.pi * _progress(_time(count), length))
        return _blend(last, first, _power(height, power))

    return schedule


def exponential(
    peak: Number,
    transition_steps: Number,
    decay_rate: Number,
    *,
    delay: Number = 0,
    staircase: bool = False,
    end: Number | None = None,
) -> optax.Schedule:
    """A value that is multiplied by `decay_rate` every `transition_steps` steps.

        peak decay_rate ** (max(t - delay, 0) / transition_steps)

    Args:
        peak: The first value.
        transition_steps: The length of one period.
        decay_rate: The factor for each period. Above 1 the value grows.
        delay: Steps spent at `peak` before the decay begins.
        staircase: Hold the value through each period.
        end: A floor for a value that decays, or a ceiling for one that grows.

    Example:
        >>> from jaxrace import schedules
        >>> schedule = schedules.exponential(1.0, 10, 0.5, staircase=True)
        >>> [float(schedule(t)) for t in (0, 9, 10, 20)]
        [1.0, 1.0, 0.5, 0.25]
    """
    first = _checks.non_negative("peak", peak)
    length = _checks.positive("transition_steps", transition_steps)
    rate = _checks.positive("decay_rate", decay_rate)
    wait = _checks.non_negative("delay", delay)
    staircase = _checks.flag("staircase", staircase)
    bound = None if end is None else _checks.non_negative("end", end)

    def schedule(count: Number) -> jax.Array:
        elapsed = jnp.maximum(_time(count) - wait, 0)
        # Flooring a quotient can miss a stair's edge, because XLA divides by a reciprocal.
        periods = elapsed // _nonzero(length) if staircase else elapsed / _nonzero(length)
        value = first * rate**periods
        if bound is None:
            return value
        return jnp.where(rate < 1, jnp.maximum(value, bound), jnp.minimum(value, bound))

    return schedule


def warmup(peak: Number, warmup_steps: Number, *, start: Number = 0.0) -> optax.Schedule:
    """A straight rise from `start` to `peak` (Goyal et al., 2017), which then stays at `peak`.

        start + (peak - start) min(t / warmup_steps, 1)

    Args:
        peak: The value after the warm-up.
        warmup_steps: The step at which it reaches `peak`. With 0 it starts there.
        start: The first value.

    Example:
        >>> from jaxrace import schedules
        >>> [float(schedules.warmup(1.0, 4)(t)) for t in (0, 1, 4, 8)]
        [0.0, 0.25, 1.0, 1.0]
        >>> float(schedules.warmup(1.0, 0)(0))
        1.0
    """
    first, last = _checks.non_negative("start", start), _checks.non_negative("peak", peak)
    length = _checks.non_negative("warmup_steps", warmup_steps)
    return lambda count: _blend(first, last, _progress(_time(count), length))


def warmup_linear(
    peak: Number,
    warmup_steps: Number,
    total_steps: Number,
    *,
    start: Number = 0.0,
    end: Number = 0.0,
) -> optax.Schedule:
    """`warmup`, then a straight line that reaches `end` at step `total_steps`.

    Example:
        >>> from jaxrace import schedules
        >>> schedule = schedules.warmup_linear(1.0, 2, 10)
        >>> [float(schedule(t)) for t in (0, 1, 2, 6, 10)]
        [0.0, 0.5, 1.0, 0.5, 0.0]
    """
    rise = warmup(peak, warmup_steps, start=start)
    return _join(rise, warmup_steps, linear(peak, end, _decay_steps(warmup_steps, total_steps)))


def warmup_cosine(
    peak: Number,
    warmup_steps: Number,
    total_steps: Number,
    *,
    start: Number = 0.0,
    end: Number = 0.0,
    exponent: Number = 1.0,
) -> optax.Schedule:
    """`warmup`, then a `cosine` that reaches `end` at step `total_steps`.

    Example:
        >>> from jaxrace import schedules
        >>> schedule = schedules.warmup_cosine(1.0, 10, 100)
        >>> [round(float(schedule(t)), 4) for t in (0, 5, 10, 40, 100)]
        [0.0, 0.5, 1.0, 0.75, 0.0]
    """
    rise = warmup(peak, warmup_steps, start=start)
    fall = cosine(peak, _decay_steps(warmup_steps, total_steps), end=end, exponent=exponent)
    return _join(rise, warmup_steps, fall)


def warmup_exponential(
    peak: Number,
    warmup_steps: Number,
    transition_steps: Number,
    decay_rate: Number,
    *,
    start: Number = 0.0,
    delay: Number = 0,
    staircase: bool = False,
    end: Number | None = None,
) -> optax.Schedule:
    """`warmup`, then an `exponential` whose clock starts where the warm-up ends.

    Example:
        >>> from jaxrace import schedules
        >>> schedule = schedules.warmup_exponential(1.0, 2, 8, 0.5)
        >>> [float(schedule(t)) for t in (0, 1, 2, 10, 18)]
        [0.0, 0.5, 1.0, 0.5, 0.25]
    """
    rise = warmup(peak, warmup_steps, start=start)
    fall = exponential(
        peak, transition_steps, decay_rate, delay=delay, staircase=staircase, end=end
    )
    return _join(rise, warmup_steps, fall)


def wsd(
    peak: Number,
    warmup_steps: Number,
    total_steps: Number,
    decay_steps: Number,
    *,
    start: Number = 0.0,
    end: Number = 0.0,
) -> optax.Schedule:
    """Warm-up, stable and decay: `warmup`, then `peak`, then a line over the last `decay_steps`.

    Until its decay it does not depend on `total_steps`, so cool-downs can branch off one run.

    Example:
        >>> from jaxrace import schedules
        >>> schedule = schedules.wsd(1.0, 2, 10, 4)
        >>> [float(schedule(t)) for t in (0, 1, 2, 6, 8, 10)]
        [0.0, 0.5, 1.0, 1.0, 0.5, 0.0]
    """
    length = _checks.positive("decay_steps", decay_steps)
    stable = _decay_steps(warmup_steps, total_steps) - length
    # Shares of a length that add up to 1 may exceed it by rounding.
    if isinstance(stable, float) and stable < -1e-9 * length:
        raise ValueError(
            f"warmup_steps={warmup_steps!s} and decay_steps={decay_steps!s} overlap: together "
            f"they must not exceed total_steps={total_steps!s}."
        )
    fall = linear(peak, end, length)
    return _join(warmup(peak, warmup_steps, start=start), warmup_steps, lambda t: fall(t - stable))


def _decay_steps(warmup_steps: Number, total_steps: Number) -> Scalar:
    """The steps that are left after the warm-up."""
    total = _checks.positive("total_steps", total_steps)
    left = total - _checks.non_negative("warmup_steps", warmup_steps)
    if isinstance(left, float) and left <= 0:
        raise ValueError(
            f"total_steps includes the warm-up, so it must exceed warmup_steps; "
            f"got total_steps={total_steps!s} and warmup_steps={warmup_steps!s}."
        )
    return left


def _join(rise: optax.Schedule, warmup_steps: Number, fall: optax.Schedule) -> optax.Schedule:
    boundary = _checks.non_negative("warmup_steps", warmup_steps)

    def schedule(count: Number) -> jax.Array:
        time = _time(count)
        return jnp.where(time < boundary, rise(time), fall(time - boundary))

    return schedule


def _time(count: Number) -> jax.Array:
    return jnp.asarray(count, float)


def _nonzero(length: Scalar) -> Scalar:
    """A divisor that keeps values and derivatives finite when `length` is not positive."""
    if isinstance(length, float):
        return length or 1.0
    return jnp.where(length > 0, length, 1)


def _progress(time: jax.Array, length: Scalar) -> jax.Array:
    """`time / length` within [0, 1]. A stage of no length is over as soon as it starts."""
    return jnp.where(time >= length, 1, jnp.maximum(time, 0) / _nonzero(length))


def _blend(first: Scalar, last: Scalar, share: jax.Array) -> jax.Array:
    """Exactly `first` at 0 and exactly `last` at 1, however far apart their sizes are."""
    return (1 - share) * first + share * last


def _power(base: jax.Array, exponent: Scalar) -> jax.Array:
    """`base ** exponent`, with a finite derivative where the base has reached 0."""
    if isinstance(exponent, float) and exponent == 1:
        return base
    return jnp.where(base > 0, jnp.where(base > 0, base, 1) ** exponent, 0)
