"""Strong optimizers, each with a search space and a schedule that fits the race's length.

"Our runs" are comparisons of an optimizer's variants on some of the problems of `suite`. Every
range comes from them too, unless a comment names another source: it holds that optimizer's winners
on all the problems, with room on both sides. What is not set here is the library's default.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxrace import optimizers, schedules
from jaxrace._sweep import Distribution, Piecewise, Sweep, given, log_uniform, sweep
from jaxrace.optimizers._checks import Number

Optimizer: TypeAlias = optax.GradientTransformation

# Every legal momentum, and decays from 0: an optimizer that is better without either is on no edge.
_MOMENTA = Piecewise.through(0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.993, 0.99999)
_DECAYS = Piecewise.through(0, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3)
# Steps on the raw gradient, or on a sum of its squares, take larger rates and so smaller decays.
_SMALL_DECAYS = Piecewise.through(0, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3)
_LARGE_DECAYS = Piecewise.through(0, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
# The usual 0.999 would remember a whole short run. In our runs it did worse, and tuning won little.
_B2 = 0.99


def rivals() -> dict[str, Sweep]:
    """Thirteen strong optimizers by name, ready for `tune` and `compare`.

    Each has three arguments to tune: its `learning_rate`, its momentum and its `weight_decay`. The
    rate follows `schedules.warmup_linear(learning_rate, steps / 10, steps)`, except that
    schedule-free AdamW only warms up. `rivals()[name].factory(**study.best(name))` builds a winner,
    and `sweep(mine, **rivals()["AdamW"].distributions)` gives your optimizer the same search.

    Example:
        >>> from jaxrace import presets
        >>> presets.rivals()["Muon"].swept
        ['learning_rate', 'momentum', 'weight_decay']
    """
    rates, large_rates = log_uniform(3e-4, 3), log_uniform(1e-3, 10)
    plain_rates = log_uniform(1e-2, 100)
    # optax's docstrings: Lion wants 3 to 10 times less rate than AdamW, and as much more decay.
    small_rates = log_uniform(1e-4, 1)
    # Prodigy's rate multiplies its own estimate, and they recommend 1.
    multipliers = log_uniform(3e-3, 30)
    return {
        "Momentum": _entry(momentum, plain_rates, _SMALL_DECAYS, momentum=_MOMENTA),
        "Nesterov": _entry(nesterov, plain_rates, _SMALL_DECAYS, momentum=_MOMENTA),
        "AdaGrad": _entry(adagrad, log_uniform(3e-3, 30), _SMALL_DECAYS, momentum=_MOMENTA),
        "RMSProp": _entry(rmsprop, rates, _DECAYS, momentum=_MOMENTA),
        "AdamW": _entry(adamw, rates, _DECAYS, b1=_MOMENTA),
        "NAdamW": _entry(nadamw, rates, _DECAYS, b1=_MOMENTA),
        "Adan": _entry(adan, rates, _DECAYS, b1=_MOMENTA),
        "AdEMAMix": _entry(ademamix, small_rates, _LARGE_DECAYS, b1=_MOMENTA),
        "LAMB": _entry(lamb, rates, _DECAYS, b1=_MOMENTA),
        "Lion": _entry(lion, small_rates, _LARGE_DECAYS, b2=_MOMENTA),
        "Muon": _entry(muon, large_rates, _DECAYS, momentum=_MOMENTA),
        "Schedule-free AdamW": _entry(schedule_free_adamw, large_rates, _DECAYS, b1=_MOMENTA),
        "Prodigy": _entry(prodigy, multipliers, _DECAYS, b1=_MOMENTA),
    }


def _entry(
    factory: Callable[..., Optimizer],
    rates: Distribution,
    decays: Distribution,
    **momenta: Distribution,
) -> Sweep:
    return sweep(factory, learning_rate=rates, **momenta, weight_decay=decays, steps=given("steps"))


def _schedule(peak: Number, steps: Number, start: Number = 0.0) -> optax.Schedule:
    """The shape that optax recommends for Prodigy. In our runs cosine and WSD were no gain."""
    return schedules.warmup_linear(peak, steps / 10, steps, start=start)


def momentum(
    learning_rate: Number, momentum: Number, weight_decay: Number, steps: Number
) -> Optimizer:
    return _on_clipped(optimizers.momentum, _schedule(learning_rate, steps), momentum, weight_decay)


def nesterov(
    learning_rate: Number, momentum: Number, weight_decay: Number, steps: Number
) -> Optimizer:
    return _on_clipped(optimizers.nesterov, _schedule(learning_rate, steps), momentum, weight_decay)


def _on_clipped(
    rule: Callable[..., Optimizer], rate: optax.Schedule, momentum: Number, weight_decay: Number
) -> Optimizer:
    """Nothing else bounds these steps. Clipping halved the loss on two problems in our runs.

    The velocity is an average, so that the best rate depends little on the momentum.
    """
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optimizers.add_weight_decay(weight_decay),
        rule(rate, momentum, ema=True),
    )


def adagrad(
    learning_rate: Number, momentum: Number, weight_decay: Number, steps: Number
) -> Optimizer:
    # The default start of 0.1 would outweigh small gradients for a whole short run.
    scale = optimizers.scale_by_adagrad(0.0, 1e-8, eps_in_sqrt=False)
    return _with_momentum(scale, _schedule(learning_rate, steps), momentum, weight_decay)


def rmsprop(
    learning_rate: Number, momentum: Number, weight_decay: Number, steps: Number
) -> Optimizer:
    scale = optimizers.scale_by_rms(eps_in_sqrt=False)
    return _with_momentum(scale, _schedule(learning_rate, steps), momentum, weight_decay)


def _with_momentum(
    scale: Optimizer, rate: optax.Schedule, momentum: Number, weight_decay: Number
) -> Optimizer:
    return optax.chain(
        scale,
        optimizers.scale_by_momentum(momentum, ema=True),
        optimizers.add_weight_decay(weight_decay),
        optimizers.scale_by_learning_rate(rate),
    )


def adamw(learning_rate: Number, b1: Number, weight_decay: Number, steps: Number) -> Optimizer:
    return optimizers.adamw(_schedule(learning_rate, steps), b1, _B2, weight_decay=weight_decay)


def nadamw(learning_rate: Number, b1: Number, weight_decay: Number, steps: Number) -> Optimizer:
    return optax.nadamw(_schedule(learning_rate, steps), b1, _B2, weight_decay=weight_decay)


def adan(learning_rate: Number, b1: Number, weight_decay: Number, steps: Number) -> Optimizer:
    return optax.adan(_schedule(learning_rate, steps), b1, weight_decay=weight_decay)


def ademamix(learning_rate: Number, b1: Number, weight_decay: Number, steps: Number) -> Optimizer:
    """Its slow average spans a tenth of the run, where the default would span 10,000 steps.

    That average's weight grows to 8. Our runs preferred 10 on two problems, and 5 on a third.
    """
    slow = {"b3": steps / (steps + 10), "alpha": schedules.linear(0, 8, steps)}
    rate = _schedule(learning_rate, steps)
    return optax.contrib.ademamix(rate, b1, _B2, **slow, weight_decay=weight_decay)


def lamb(learning_rate: Number, b1: Number, weight_decay: Number, steps: Number) -> Optimizer:
    return optax.lamb(_schedule(learning_rate, steps), b1, _B2, weight_decay=weight_decay)


def lion(learning_rate: Number, b2: Number, weight_decay: Number, steps: Number) -> Optimizer:
    """Its momentum is `b2`, and `b1` follows. In our runs that beat tuning `b1`, or both."""
    return optax.lion(_schedule(learning_rate, steps), b2**5, b2, weight_decay=weight_decay)


def muon(learning_rate: Number, momentum: Number, weight_decay: Number, steps: Number) -> Optimizer:
    """Matrices are orthogonalised, and all else gets NAdamW with the same three settings.

    In our runs neither a rate of its own for NAdamW helped, nor giving it embeddings and readouts.
    """
    return optax.contrib.muon(
        _schedule(learning_rate, steps),
        beta=momentum,
        weight_decay=weight_decay,
        adam_b1=momentum,
        adam_b2=_B2,
        adam_weight_decay=weight_decay,
        consistent_rms=0.2,  # optax recommends it, to make both kinds of update the same size
        muon_weight_dimension_numbers=lambda params: jax.tree.map(_as_matrix, params),
    )


def _as_matrix(leaf: Any) -> optax.contrib.MuonDimensionNumbers | None:
    """By default Muon would pass over a convolution's kernel, and take a column for a matrix."""
    if leaf.ndim < 2 or leaf.size == max(leaf.shape):
        return None
    # A kernel's outputs are its last axis in Flax and its first in Equinox, opposite its window.
    outputs = 0 if leaf.shape[0] > leaf.shape[-1] else leaf.ndim - 1
    inputs = tuple(axis for axis in range(leaf.ndim) if axis != outputs)
    return optax.contrib.MuonDimensionNumbers(inputs, outputs)


def schedule_free_adamw(
    learning_rate: Number, b1: Number, weight_decay: Number, steps: Number
) -> Optimizer:
    """A race scores its averaged point. Elsewhere, `jaxrace.eval_params` gives that."""
    # optax's own `warmup_steps` cannot be traced.
    rate = schedules.warmup(learning_rate, steps / 10)
    b1 = jnp.maximum(b1, 0.01)  # It divides by b1.
    return optax.contrib.schedule_free_adamw(rate, b1=b1, b2=_B2, weight_decay=weight_decay)


def prodigy(learning_rate: Number, b1: Number, weight_decay: Number, steps: Number) -> Optimizer:
    """Its warm-up starts above 0, where its first estimate would be 0 / 0.

    `safeguard_warmup` avoids that too, but did worse on the language model in our runs. So did
    the default starting estimate of 1e-6, from which a short run takes too long to climb.
    """
    rate = _schedule(learning_rate, steps, start=learning_rate / 30)
    return optax.contrib.prodigy(rate, (b1, _B2), estim_lr0=1e-3, weight_decay=weight_decay)
