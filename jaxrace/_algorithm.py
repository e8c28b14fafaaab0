"""One run as a value, and the three functions that take it through time.

`begin`, `advance` and `observe` serve `run` and `race` alike. In a race the algorithm is batched,
and every array here has leading axes over runs.

A run diverges when its parameters are not finite, or its first score is NaN or infinitely bad. A
function is scored at every step, so one such score is enough. Anything else is scored only at
record points, which must not decide the matter, so there a score counts if it stays bad to the end.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrace._forms import Tree

Better: TypeAlias = Literal["lower", "higher"] | None
Array: TypeAlias = Any  # of JAX or NumPy

NEVER = np.int32(np.iinfo(np.int32).max)
UNKNOWN = np.int32(-1)  # as a count of gradients


class Inputs(NamedTuple):
    """What a step is given. Whatever it does not use is None, and is never drawn."""

    step: Array
    key: Array = None  # the data of a threefry key
    batch: Array = None  # rows of the training set
    noise: Array = None  # a standard normal number for each coordinate


class Info(NamedTuple):
    """What a step reports. Each is None where the algorithm has no such thing."""

    loss: Array = None  # before the step: a function's at the scored point, or the batch's
    gradient: Tree = None
    update: Tree = None
    evaluations: Array = None  # the gradients that it took, or UNKNOWN; None for one
    shown: Any = None  # in a batched algorithm, the first three as each part's graph gave them


class Algorithm(NamedTuple):
    """One run, as pure functions of a state. `seed` is the data of the run's own key."""

    init: Callable[[Array], Tree]  # seed -> state
    step: Callable[[Tree, Inputs], tuple[Tree, Info]]
    score: Callable[[Tree, Array, Array], dict[str, Array]]  # state, seed, step -> scalars
    params: Callable[[Tree], Tree]  # what a user gets back; None if nothing
    checked: Callable[[Tree], Tree]  # what must stay finite
    hold: Any = None  # (which runs, old states, new states) -> states; for runs that stop


class Target(NamedTuple):
    metric: str | None  # None for the score that ranks
    value: float


class Rules(NamedTuple):
    """How a run is judged."""

    scores: tuple[tuple[str, Better], ...]  # the first decides divergence
    scored_every_step: bool  # whether `Info.loss` is that first score
    aimed: str | None = None  # the score that has a target
    counts_evaluations: bool = False
    checks_every_step: bool = False  # else parameters are checked only when they are scored
    aims_every_step: bool = False  # else the target is looked for only at record points
    stops: bool = False  # whether a run ends where it reaches the target

    def going(self, status: "Status") -> Array:
        """Which runs have further steps to take."""
        return status.alive & (status.reached == NEVER) if self.stops else status.alive


class Status(NamedTuple):
    """Why and when a run ended: the steps at which things happened, or NEVER."""

    diverged: Array
    reached: Array = None
    # Where the present unbroken series of bad losses began. They date a divergence.
    bad_batches: Array = None
    bad_scores: Array = None
    # The gradients evaluated so far, and up to the target.
    evaluations: Array = None
    evaluations_to_target: Array = None

    @property
    def alive(self) -> Array:
        return self.diverged == NEVER

    @property
    def diverged_if_last(self) -> Array:
        """When each run diverged, or NEVER, if the last score was the final one."""
        if self.bad_scores is None:
            return self.diverged
        xp = self.diverged.__array_namespace__()
        began = xp.minimum(self.bad_scores, self.bad_batches)
        return xp.minimum(self.diverged, xp.where(self.bad_scores == NEVER, NEVER, began))


class RunState(NamedTuple):
    """All that a run needs in order to go on."""

    state: Tree
    step: Array
    status: Status


def first_status(rules: Rules, diverged: Array = NEVER) -> Status:
    """A status with just the fields that the rules need."""
    zero = diverged * 0
    never, aims = zero + NEVER, rules.aimed is not None
    series = None if rules.scored_every_step else never
    count = zero if rules.counts_evaluations else None
    return Status(diverged, never if aims else None, series, series, count, count if aims else None)


def begin(algorithm: Algorithm, rules: Rules, seed: Array, status: Status) -> RunState:
    run = RunState(algorithm.init(seed), np.int32(0), status)
    return check_parameters(algorithm, run) if rules.checks_every_step else run


def advance(
    algorithm: Algorithm, rules: Rules, run: RunState, inputs: Inputs, target: Array = None
) -> tuple[RunState, Info]:
    """Take one step."""
    (state, info), status = algorithm.step(run.state, inputs), run.status
    if rules.scored_every_step:
        status = _diverge(status, is_sound(info.loss), run.step)
    if rules.aims_every_step:
        scores = {rules.scores[0][0]: info.loss}
        if rules.aimed not in scores:
            scores = algorithm.score(run.state, [], run.step)
        status = _aim(rules, status, scores, target, run.step)
    before = status
    if not rules.scored_every_step and info.loss is not None:
        status = status._replace(bad_batches=_series(status.bad_batches, info.loss, run.step))
    if rules.counts_evaluations:
        total = jnp.where(info.evaluations < 0, UNKNOWN, status.evaluations + info.evaluations)
        status = status._replace(evaluations=total)
    if rules.stops:
        had_stopped, has_stopped = run.status.reached != NEVER, status.reached != NEVER
        status = jax.tree.map(functools.partial(jnp.where, has_stopped), before, status)
        status = jax.tree.map(functools.partial(jnp.where, had_stopped), run.status, status)
        state = algorithm.hold(has_stopped, run.state, state)
    run = RunState(state, run.step + 1, status)
    return check_parameters(algorithm, run) if rules.checks_every_step else run, info


def observe(
    algorithm: Algorithm, rules: Rules, run: RunState, seed: Array, target: Array = None
) -> tuple[RunState, dict[str, Array]]:
    """Score the run."""
    status = (run if rules.checks_every_step else check_parameters(algorithm, run)).status
    taken = jnp.minimum(run.step, status.reached) if rules.stops else run.step
    scores, (first, better) = algorithm.score(run.state, seed, taken), rules.scores[0]
    cost = _as_cost(scores[first], better)
    if rules.scored_every_step:
        status = _diverge(status, is_sound(cost), run.step)
    else:
        status = status._replace(bad_scores=_series(status.bad_scores, cost, run.step))
    if rules.aimed is not None:
        status = _aim(rules, status, scores, target, run.step)
    return run._replace(status=status), scores


def is_sound(cost: Array) -> Array:
    return cost < np.inf  # NaN is not


def worst(better: str | None) -> float:
    return -np.inf if better == "higher" else np.inf


def or_worst(scores: Array, alive: Array, better: Better) -> Array:
    """The worst value from divergence on, and for NaN. An infinity may be a perfect score."""
    return jnp.where(alive & ~jnp.isnan(scores), scores, worst(better))


def check_parameters(algorithm: Algorithm, run: RunState) -> RunState:
    status, rank = run.status, np.ndim(run.status.diverged)
    leaves = jax.tree.leaves(algorithm.checked(run.state))
    if not leaves:
        return run
    each = (jnp.isfinite(x).all(tuple(range(rank, x.ndim))) for x in leaves)
    dates = (x for x in (status.bad_batches, status.bad_scores) if x is not None)
    date = functools.reduce(jnp.minimum, dates, run.step)
    return run._replace(status=_diverge(status, functools.reduce(jnp.logical_and, each), date))


def _diverge(status: Status, is_well: Array, step: Array) -> Status:
    first = jnp.minimum(status.diverged, step)
    return status._replace(diverged=jnp.where(is_well, status.diverged, first))


def _series(began: Array, cost: Array, step: Array) -> Array:
    return jnp.where(is_sound(cost), NEVER, jnp.minimum(began, step))


def _as_cost(value: Array, better: Better) -> Array:
    return -value if better == "higher" else value


def _aim(rules: Rules, status: Status, scores: Any, target: Array, step: Array) -> Status:
    better = dict(rules.scores).get(rules.aimed or "")
    is_there = _as_cost(scores[rules.aimed], better) <= _as_cost(target, better)
    arrives = is_there & (status.reached == NEVER)
    status = status._replace(reached=jnp.where(arrives, step, status.reached))
    if status.evaluations is None:
        return status
    spent = jnp.where(arrives, status.evaluations, status.evaluations_to_target)
    return status._replace(evaluations_to_target=spent)
