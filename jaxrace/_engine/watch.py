"""How a run ends: the one rule for divergence, and the step at which it reaches its target.

A run diverges when its parameters are not finite, or its scored loss is NaN or +inf. A function is
scored at every step, so one such loss is enough. A data set is scored only at record points, and
they must not decide the matter, so there the loss counts only if it stays bad to the end.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

NEVER = np.int32(np.iinfo(np.int32).max)


class Watch(NamedTuple):
    """The first steps at which things happened, or NEVER. Any shape of runs will do."""

    diverged: Any
    reached: Any = None  # None without a target
    # On data, where the present unbroken series of bad losses began. They date a divergence.
    bad_batches: Any = None
    bad_scores: Any = None
    # With a line search, the gradients evaluated so far, and up to the target.
    gradients: Any = None
    gradients_to_target: Any = None

    @classmethod
    def begin(cls, diverged: Any, *, aims: bool, on_data: bool, counts: bool = False) -> "Watch":
        zero = diverged * 0
        never = zero + NEVER
        return cls(
            diverged,
            reached=never if aims else None,
            bad_batches=never if on_data else None,
            bad_scores=never if on_data else None,
            gradients=zero if counts else None,
            gradients_to_target=zero if counts and aims else None,
        )

    @property
    def alive(self) -> Any:
        return self.diverged == NEVER

    def see_parameters(self, are_finite: Any, step: Any) -> "Watch":
        dates = [x for x in (self.bad_batches, self.bad_scores) if x is not None]
        return self._diverge(are_finite, functools.reduce(jnp.minimum, dates, step))

    def see_training_loss(self, loss: jax.Array, step: Any) -> "Watch":
        if self.bad_batches is None:
            return self._diverge(_is_sound(loss), step)
        return self._replace(bad_batches=_series(self.bad_batches, loss, step))

    def see_scored_loss(self, loss: jax.Array, step: Any) -> "Watch":
        if self.bad_scores is None:
            return self._diverge(_is_sound(loss), step)
        return self._replace(bad_scores=_series(self.bad_scores, loss, step))

    def aim(self, loss: jax.Array, step: Any, target: Any) -> "Watch":
        arrives = (loss <= target) & (self.reached == NEVER)
        watch = self._replace(reached=jnp.where(arrives, step, self.reached))
        if self.gradients is None:
            return watch
        spent = jnp.where(arrives, self.gradients, self.gradients_to_target)
        return watch._replace(gradients_to_target=spent)

    def final_divergence(self) -> Any:
        """When each run diverged, or NEVER, once the last step is scored. NumPy will do."""
        if self.bad_scores is None:
            return self.diverged
        xp = self.diverged.__array_namespace__()
        began = xp.minimum(self.bad_scores, self.bad_batches)
        return xp.minimum(self.diverged, xp.where(self.bad_scores == NEVER, NEVER, began))

    def _diverge(self, is_sound: Any, step: Any) -> "Watch":
        first = jnp.minimum(self.diverged, step)
        return self._replace(diverged=jnp.where(is_sound, self.diverged, first))


def are_finite(params: Any, rank: int = 0) -> jax.Array:
    """For each run along the first `rank` axes, whether all its parameters are finite."""
    leaves = jax.tree.leaves(params)
    each = (jnp.isfinite(x).all(tuple(range(rank, x.ndim))) for x in leaves)
    return functools.reduce(jnp.logical_and, each)


def worst(better: str | None) -> float:
    return -np.inf if better == "higher" else np.inf


def mask(values: jax.Array, alive: jax.Array, fill: float) -> jax.Array:
    """`values` with `fill` from divergence on, and for NaN. An infinity may be a perfect score."""
    return jnp.where(alive & ~jnp.isnan(values), values, fill)


def directions(problem: Any) -> dict[str, str | None]:
    """Which way each recorded name is better, in the order of `Problem.scores`."""
    named = [("loss", "lower"), *((metric.name, metric.better) for metric in problem.metrics)]
    return {prefix + name: better for prefix in problem.scored for name, better in named}


def _is_sound(loss: jax.Array) -> jax.Array:
    return loss < np.inf  # NaN is not


def _series(began: Any, loss: jax.Array, step: Any) -> jax.Array:
    return jnp.where(_is_sound(loss), NEVER, jnp.minimum(began, step))
