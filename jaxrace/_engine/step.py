"""The step, written once: a gradient vmapped over parts, rows and seeds, then each update."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrace._engine.batching import Stage, Varies, to_arrays, to_elements
from jaxrace._engine.hazards import hazards
from jaxrace._engine.program import (
    ROW,
    RUN,
    SAME,
    SEED,
    Carry,
    Constants,
    Draws,
    Program,
    Records,
    Rows,
    of_part,
)
from jaxrace._engine.watch import NEVER, Watch, are_finite


class Stepper:
    """Steps and scores one tile of runs."""

    def __init__(self, program: Program, constants: Constants, rows: Rows) -> None:
        self._program, self._tile, self._target = program, program.tile, constants.target
        self._constants = self.form(constants._replace(start=[], begins=[]), 0)
        self._rows = Rows(self.form(rows.arguments, 2), self.form(rows.hypers, 1))

    def form(self, tree: Any, rank: int) -> Any:
        """Arrays with `rank` axes over runs, in the form that the program computes in."""
        return to_elements(tree, rank) if self._program.in_lanes else tree

    def step(self, step: Any, carry: Carry, drawn: Draws) -> Carry:
        """One update, given this step's draws with the axes (seed, number)."""
        program, constants, rows, watch = self._program, self._constants, self._rows, carry.watch
        batch, noise, replayed = (
            self.form(drawn.batch, 1),
            self.form(drawn.noise, 1),
            self.form(drawn.replayed, 0),
        )
        aims = program.aimed is not None and not program.on_data
        if program.hazards or aims:  # NaN parameters may have a loss of 0, and must not arrive.
            watch = watch.see_parameters(are_finite(carry.params, 3), step)
        loss, grads, model = self.gradient(carry._replace(watch=watch), batch)

        moved, losses = [], []
        for i, part in enumerate(program.parts):
            state = part.state_varies
            params, *problem = of_part((carry.params, rows.arguments, carry.model, loss, grads), i)
            own, (own_loss,) = of_part(watch, i) if hazards(part.step.graph) else None, problem[2]
            if own is not None and part.scores_its_params:
                own = own.see_training_loss(own_loss, step)
            varies = SAME, ROW, RUN, state, ROW, RUN, RUN, RUN, SEED, SAME if replayed[i] else SEED
            update = self._tile.lift(part.step, varies, (RUN, state, RUN))
            moved.append(
                _on_the_living(update, varies, own)(
                    *(constants.steps[i], rows.hypers[i], params, carry.states[i]),
                    *(*problem, batch, replayed[i] or noise),
                )
            )
            losses.append(own_loss if part.scores_its_params else moved[-1][2][0])
        params, states, reports = zip(*moved, strict=True)
        watched = to_arrays(_stack(losses))
        watch = watch.see_training_loss(watched, step)
        if aims:
            watch = watch.aim(watched, step, self._target)
        if watch.gradients is not None:
            one = jnp.ones_like(watch.gradients[0])
            spent = jnp.stack([to_arrays(x[1]) if len(x) > 1 else one for x in reports])
            watch = watch._replace(gradients=watch.gradients + spent)
        return Carry(_stack(params), model, watch, list(states))

    def gradient(self, carry: Carry, batch: Any) -> tuple[Any, Any, Any]:
        """The loss, its gradient and the model's next state."""
        gradient = self._over_parts(self._program.gradient, carry.watch, SEED)
        constants, arguments = self._constants.gradient, self._rows.arguments
        return gradient(constants, arguments, carry.params, carry.model, batch)

    def observe(self, carry: Carry, step: Any) -> tuple[Watch, Records]:
        """Score the runs. `step` is NEVER at a point that is not recorded."""
        program, constants, rows = self._program, self._constants, self._rows
        watch = carry.watch.see_parameters(are_finite(carry.params, 3), step)
        point = self.scored_points(carry._replace(watch=watch))
        if not all(part.scores_its_params for part in program.parts):
            watch = watch.see_parameters(are_finite(point, 3), step)
        scoring = self._over_parts(program.scores, watch)
        (scores,) = to_arrays(scoring(constants.scores, rows.arguments, point, carry.model))
        watch = watch.see_scored_loss(scores[0], step)
        if program.aimed is not None:
            watch = watch.aim(scores[program.aimed], step, self._target)
        if program.on_data:  # A function's watch is left alone by NEVER itself.
            watch = jax.tree.map(functools.partial(jnp.where, step == NEVER), carry.watch, watch)
        return watch, Records(scores, to_arrays(point + carry.model) if program.keeps_path else [])

    def scored_points(self, carry: Carry) -> list[Any]:
        points = []
        for i, part in enumerate(self._program.parts):
            varies = SAME, ROW, RUN, part.state_varies
            own = of_part(carry.watch, i) if hazards(part.point.graph) else None
            point = _on_the_living(self._tile.lift(part.point, varies, RUN), varies, own)
            given = self._constants.points[i], self._rows.hypers[i]
            points.append(point(*given, of_part(carry.params, i), carry.states[i])[0])
        return _stack(points)

    def _over_parts(self, stage: Stage, watch: Watch, *drawn: Varies) -> Callable[..., Any]:
        """A stage of `(constants, arguments, params, model, *drawn)`, for all parts at once."""
        varies = SAME, ROW, RUN, RUN, *drawn
        lifted = self._tile.lift_over_parts(stage, varies, len(self._program.parts))
        return _on_the_living(lifted, varies, watch if hazards(stage.graph) else None)


def _on_the_living(function: Any, varies: Any, watch: Watch | None) -> Callable[..., Any]:
    """`function`, such that its loops and callbacks never see the values of a dead run.

    Dead runs borrow those of a live one. If there is none, it is not called and gives zeros.
    """
    if watch is None:
        return function
    alive, function = watch.alive, jax.jit(function)  # jit, so that it is traced only once

    def borrow(x: jax.Array) -> jax.Array:
        lender = x.reshape(alive.size, *x.shape[alive.ndim :])[alive.argmax()]
        return jnp.where(lax.broadcast_in_dim(alive, x.shape, range(alive.ndim)), x, lender)

    def sound(kind: Varies, tree: Any) -> Any:
        return jax.tree.map(borrow, tree) if kind is RUN and alive.size > 1 else tree

    def guarded(*inputs: Any) -> Any:
        inputs = jax.tree.map(sound, varies, inputs)
        likes = jax.eval_shape(function, *inputs)
        return lax.cond(
            alive.any(), lambda: function(*inputs), lambda: jax.tree.map(jnp.zeros_like, likes)
        )

    return guarded


def _stack(trees: Any) -> Any:
    return jax.tree.map(
        lambda *xs: lax.concatenate([lax.expand_dims(x, [0]) for x in xs], 0), *trees
    )
