"""One block of runs on a device: feeding its compiled programs, and storing what they return."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrace._engine import outputs, program
from jaxrace._engine.compiled import Programs
from jaxrace._engine.jobs import Heat, Job
from jaxrace._engine.outputs import Place
from jaxrace._engine.program import Carry, Draws, Slice
from jaxrace._engine.watch import NEVER

# A gradient's square overflows from 1e19 up, which takes a large loss. Smaller ones that never
# change are common, at tiny rates, and not worth compiling a check for.
_STEEP_LOSS = 1e9


def place_block(job: Job, heat: Heat, first_row: int, seeds: int) -> list[Place]:
    """Where each part of a block lies in the outputs of a race with that many seeds."""
    run = min(heat.program.block.seeds, seeds - job.first_seed)
    span = slice(job.first_seed, job.first_seed + run)
    if job.stands_for_all_seeds:
        run, span = 1, slice(0, seeds)
    members = zip(heat.runners, heat.members(first_row, padded=False), strict=True)
    return [Place(heat.course.problems[p], r.configs[c], span, run) for r, (p, c) in members]


class Session:
    """One block on its way through time."""

    def __init__(
        self, programs: Programs, job: Job, first_row: int, seeds: int, keys: np.ndarray
    ) -> None:
        self.programs, self._heat, self._keys = programs, programs.heat, keys
        self._rows = programs.rows(first_row)
        self.places = place_block(job, self._heat, first_row, seeds)
        self.carry: Carry

    @property
    def is_over(self) -> bool:
        """Whether every run has diverged."""
        return not (np.asarray(self.carry.watch.diverged) == NEVER).any()

    def begin(self, only: tuple[int, int, int] | None = None) -> None:
        """Start the runs. With `only`, tiles that do not hold that one are skipped."""
        self.carry = self._first_carry(only)

    def _first_carry(self, only: tuple[int, int, int] | None = None) -> Carry:
        real = np.zeros((len(self.places), *self._heat.program.block.shape), bool)
        if only is not None:
            real[only] = True
        for part, place in zip(real, self.places if only is None else (), strict=False):
            part[: len(place.configs), : place.seeds_run] = True
        return self.programs.begin(self.programs.constants, self._rows, self._keys, real)

    def leaves(self) -> list[np.ndarray]:
        return [np.asarray(leaf) for leaf in jax.tree.leaves(self.carry)]

    def restore(self, stored: np.ndarray) -> np.ndarray:
        """Take the carry from the front of the bytes of `leaves`, and return the rest of them."""
        likes, structure = jax.tree.flatten(program.carry_like(self._heat.program))
        *leaves, rest = outputs.from_bytes(stored, likes)
        self.carry = jax.tree.unflatten(structure, leaves)
        return rest

    def advance(self, drawn: tuple[Any, Any], time: Slice) -> program.Records:
        programs = self.programs
        inputs = Draws(*drawn, programs.replayed(time.first))
        self.carry, records, _ = programs.advance(
            programs.constants, self._rows, self.carry, inputs, time
        )
        return records

    def final_params(self) -> list[np.ndarray]:
        """The leaves of each run's scored parameters, and of its model's state."""
        point = self.carry.params
        if not all(part.scores_its_params for part in self._heat.program.parts):
            point = self.programs.finish(self.programs.constants, self._rows, self.carry)
        return [np.asarray(leaf) for leaf in point + self.carry.model]

    def store(self, arrays: Mapping[str, np.ndarray], records: program.Records, at: slice) -> None:
        count = at.stop - at.start
        for name, scores in zip(self._heat.course.directions, records.scores, strict=True):
            self._write(arrays[name], np.asarray(scores)[..., :count], at)
        if records.path:
            alive = (
                self.programs.timeline.record[at] < np.asarray(self.carry.watch.diverged)[..., None]
            )
            leaves = [np.asarray(leaf)[:, :, :, :count] for leaf in records.path]
            for leaf, span in outputs.coordinates(leaves, 4):
                self._write(
                    arrays[outputs.PATH], np.where(alive[..., None], leaf, np.nan), at, span
                )

    def close(self, arrays: Mapping[str, np.ndarray], unrecorded: slice) -> None:
        """Store what is known only at the end, and fill the records that were skipped."""
        fills = dict(zip(self._heat.course.directions, self._heat.program.fills, strict=True))
        for name, array in arrays.items():
            if array.ndim > 3 and name != outputs.FINAL:
                # What is neither this problem's score nor its path belongs to another problem.
                span = unrecorded if name in fills or name == outputs.PATH else slice(None)
                for place in self.places:
                    place.write(array, fills.get(name, np.nan), span)

        watch = jax.tree.map(np.asarray, self.carry.watch)
        diverged = watch.final_divergence()
        if self._heat.program.on_data:
            self._fill_from_divergence(arrays, diverged, {**fills, outputs.PATH: np.nan})
        self._write(arrays[outputs.DIVERGED], outputs.diverged_at(diverged))
        if (overflowed := self._overflowed(arrays["loss"], diverged == NEVER)).any():
            self._write(arrays[outputs.OVERFLOWED], overflowed)
        if outputs.REACHED in arrays:
            reached = outputs.steps_to_target(watch.reached, diverged)
            self._write(arrays[outputs.REACHED], reached)
        if outputs.EVALUATIONS in arrays:
            # A diverged run goes on for as long as its neighbours do, so its count means nothing.
            steps = np.where(diverged == NEVER, self.programs.timeline.record[-1], np.inf)
            self._write(arrays[outputs.EVALUATIONS], self._gradients(steps, watch.gradients))
        if outputs.EVALUATIONS_TO_TARGET in arrays:
            spent = self._gradients(reached, watch.gradients_to_target)
            self._write(arrays[outputs.EVALUATIONS_TO_TARGET], spent)
        if outputs.FINAL in arrays:
            alive = (diverged == NEVER)[..., None]
            for leaf, span in outputs.coordinates(self.final_params(), 3):
                self._write(arrays[outputs.FINAL], np.where(alive, leaf, np.nan), span)

    def _fill_from_divergence(
        self, arrays: Mapping[str, np.ndarray], diverged: np.ndarray, fills: Mapping[str, float]
    ) -> None:
        """On data a divergence is found late and dated back, past records already stored."""
        record = self.programs.timeline.record
        for place, steps in zip(self.places, diverged, strict=True):
            steps = steps[: len(place.configs), : place.seeds_run]
            seeds = np.arange(place.seeds.start, place.seeds.stop).reshape(place.seeds_run, -1)
            for step in np.unique(steps[steps != NEVER]):
                rows, columns = np.nonzero(steps == step)
                runs = place.problems[rows, None], place.configs[rows, None], seeds[columns]
                for name in fills.keys() & arrays.keys():
                    arrays[name][(*runs, slice(record.searchsorted(step), None))] = fills[name]

    def _overflowed(self, losses: np.ndarray, alive: np.ndarray) -> np.ndarray:
        """The live runs that an overflow may have frozen, since dividing by infinity gives 0."""
        found, first = np.zeros_like(alive), functools.cache(self._first_carry)
        for part, state in enumerate(self.carry.states):
            for i, same in enumerate(self._heat.program.parts[part].shared):
                if not same and (infinite := np.isinf(np.asarray(state[i]))).any():
                    # A best value so far, say, starts out infinite.
                    infinite &= np.isfinite(np.asarray(first().states[part][i]))
                    found[part] |= infinite.reshape(*alive.shape[1:], -1).any(axis=-1)
        # Clipping by a norm that overflows leaves no trace in the state.
        stuck = np.zeros_like(alive)
        for own, place in zip(stuck, self.places, strict=True):
            start, end = (place.take(losses, at) for at in (0, -1))
            own[: len(start), : place.seeds_run] = (start == end) & (np.abs(end) > _STEEP_LOSS)
        if (stuck & alive).any():
            programs = self.programs
            batch, _ = programs.draw(self._keys, np.int32(0))
            squares = programs.squared_gradient(programs.constants, self._rows, self.carry, batch)
            found |= stuck & np.isinf(np.asarray(squares))
        return found & alive

    def _gradients(self, steps: np.ndarray, counted: np.ndarray | None) -> np.ndarray:
        """The gradients that so many steps took, given what line searches have `counted`."""
        counts = steps.copy() if counted is None else np.where(np.isinf(steps), np.inf, counted)
        for own, runner, part in zip(
            counts, self._heat.runners, self._heat.program.parts, strict=True
        ):
            if runner.evaluates and not part.counts_gradients:
                own[...] = np.nan
        return counts

    def _write(self, array: np.ndarray, block: np.ndarray, *rest: slice) -> None:
        for place, values in zip(self.places, block, strict=True):
            place.write(array, values, *rest)
