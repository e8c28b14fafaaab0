"""One block of runs on a device: feeding its compiled programs, and storing what they return."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrace._algorithm import NEVER, UNKNOWN, RunState, Status, worst
from jaxrace._compiler.loop import STEEP_LOSS
from jaxrace._compiler.program import Draws, Records, Slice, of_part
from jaxrace._result.names import (
    DIVERGED,
    EVALUATIONS,
    EVALUATIONS_SO_FAR,
    EVALUATIONS_TO_TARGET,
    FINAL,
    OVERFLOWED,
    PATH,
    REACHED,
    STATE,
)
from jaxrace._runtime import outputs, saved
from jaxrace._runtime.executables import Executables
from jaxrace._runtime.outputs import Arrays, Place
from jaxrace._runtime.plan import Bundle, Job


def places_of(job: Job, bundle: Bundle, first_row: int, seeds: int) -> list[Place]:
    """Where each part of a block lies in the outputs of a race with that many seeds."""
    run = min(bundle.program.block.seeds, seeds - job.first_seed)
    span = slice(job.first_seed, job.first_seed + run)
    if job.stands_for_all_seeds:
        run, span = 1, slice(0, seeds)
    places = []
    for group in bundle.groups:
        rows = np.arange(first_row, min(first_row + bundle.program.block.rows, group.rows))
        members, configs = np.divmod(rows, len(group.configs))
        places.append(Place(group.problems.positions[members], group.configs[configs], span, run))
    return places


class Block:
    """One block on its way through time. It runs the `wanted` runs of each part's place."""

    def __init__(
        self, executables: Executables, first_row: int, places: list[Place], seeds: np.ndarray
    ) -> None:
        self.executables, self.places, self._seeds = executables, places, seeds
        self._program, self._rows = executables.bundle.program, executables.rows(first_row)
        self._record = executables.timeline.record
        self._run: Any = None  # a RunState, from `begin` to `close`
        self._may_overflow: Any = None

    @property
    def has_begun(self) -> bool:
        return self._run is not None

    @property
    def is_over(self) -> bool:
        """Whether every run has diverged or stopped."""
        return not self._program.rules.going(jax.device_get(self._run.status)).any()

    def begin(self, step: int, earlier: saved.Earlier | None) -> None:
        """Start the runs, or take them up at a later step."""
        if step == 0 or earlier is None:
            self._run = self._first_run()
            return
        pairs = zip(self.places, self.executables.bundle.groups, strict=True)
        stored = [earlier.states(place, outputs.STATUS_BYTES + x.state_bytes) for place, x in pairs]
        self._run = saved.unpack(self.executables.bundle, stored, step, self._real())

    def advance(self, drawn: Draws, time: Slice, at: slice) -> Callable[[Arrays], None]:
        """Take the runs through a slice. Gives what stores its records, even during the next."""
        seeds = [self._seeds] * self._program.scores_with_seed
        self._run, records, self._may_overflow, _ = self._call(
            "advance", self._run, seeds, drawn, time
        )
        diverged = np.asarray(self._run.status.diverged) if records.params else None
        return functools.partial(self._store, records, time.recorded, at, diverged)

    def states(self) -> Iterator[np.ndarray]:
        """For each part, the runs as bytes."""
        status, states = jax.tree.map(np.asarray, self._run.status), self._leaves(self._run)
        for i, (group, place) in enumerate(
            zip(self.executables.bundle.groups, self.places, strict=True)
        ):
            yield place.trim(saved.pack(group, states[i], of_part(status, i)))

    def params(self) -> list[list[np.ndarray]]:
        """For each part, the leaves of its runs' scored parameters."""
        graphs = [part.graphs.score.only("params") for part in self._program.parts]
        if any(graph.ops or graph.inputs.keys() - {"state"} for graph in graphs):
            return jax.device_get(self._call("params", self._run))
        # They are just some leaves of the state, which needs nothing compiled.
        found = []
        for graph, state in zip(graphs, self._leaves(self._run), strict=True):
            likes = graph.likes(graph.outputs["params"], *self._program.block.axes)
            pairs = zip(graph(state=state)["params"], likes, strict=True)
            found.append([np.broadcast_to(x, like.shape) for x, like in pairs])
        return found

    def close(self, arrays: Arrays, drawn: Draws, step: int, recorded: int) -> None:
        """Store what is known only at the end, fill the skipped records, and let the runs go.

        Args:
            step, recorded: How far it came, and how many records it stored.
        """
        rules = self._program.rules
        if rules.stops and rules.aims_every_step and recorded < len(self._record):
            last = slice(recorded, recorded := recorded + 1)  # for those that stopped since
            self.advance(drawn, self.executables.timeline.standing(step), last)(arrays)
        status = jax.tree.map(np.asarray, self._run.status)
        ends = status.diverged_if_last
        taken = np.minimum(
            status.reached if rules.stops else NEVER, np.full_like(ends, self._record[-1])
        )
        for i in range(len(self.places)):
            self._fill(arrays, i, slice(recorded, None), ends[i])
            self._hold(arrays, i, taken[i], ends[i] == NEVER)
        overflows = self._overflows(arrays, ends == NEVER)
        for i, (place, group) in enumerate(
            zip(self.places, self.executables.bundle.groups, strict=True)
        ):
            own = of_part(status, i)
            if not group.rules.counts_evaluations:  # It may not have been counted from the start.
                own = own._replace(evaluations=None, evaluations_to_target=None)
            for output, values in self._endings(own, taken[i], ends[i], overflows[i], arrays):
                place.write(arrays[output.name], values)
        if FINAL.name in arrays:
            for place, leaves, diverged in zip(self.places, self.params(), ends, strict=True):
                _write_params(place, arrays[FINAL.name], leaves, diverged == NEVER)
        if STATE.name in arrays:
            for place, states in zip(self.places, self.states(), strict=True):
                place.write(arrays[STATE.name], states, slice(states.shape[-1]))
        self._run = None

    def _store(
        self, records: Records, recorded: np.ndarray, at: slice, diverged: Any, arrays: Arrays
    ) -> None:
        count = at.stop - at.start
        kept = slice(count) if recorded[:count].all() else np.flatnonzero(recorded)
        scores, path, counts, watched = jax.tree.map(
            lambda x: x[:, :, :, kept], jax.device_get(records)
        )
        for i, place in enumerate(self.places):
            for (name, _), values in zip(self._program.rules.scores, scores, strict=True):
                place.write(arrays[name], values[i], at)
            for name, values in zip(self._program.watched, watched, strict=True):
                # None stands for an array of any shape.
                spare = tuple(range(values.ndim - 1, arrays[name].ndim - 1))
                place.write(arrays[name], np.expand_dims(values[i], spare), at)
            if counts:
                known = np.where(counts[0][i] == UNKNOWN, np.nan, counts[0][i])
                place.write(arrays[EVALUATIONS_SO_FAR.name], known, at)
            if path:
                alive = self._record[at] < diverged[i, ..., None]
                _write_params(place, arrays[PATH.name], of_part(path, i), alive, at)

    def _call(self, name: str, *arguments: Any) -> Any:
        return getattr(self.executables, name)(self.executables.constants, self._rows, *arguments)

    def _leaves(self, run: RunState) -> list[list[np.ndarray]]:
        """Each part's state, on the host."""
        return jax.tree.map(np.asarray, run.state)

    def _real(self) -> np.ndarray:
        real = np.zeros((len(self.places), *self._program.block.axes), bool)
        for own, place in zip(real, self.places, strict=True):
            place.trim(own)[...] = True if place.wanted is None else place.wanted
        return real

    def _first_run(self) -> RunState:
        return self._call("begin", self._seeds, self._real())

    def _fill(self, arrays: Arrays, index: int, unrecorded: slice, diverged: np.ndarray) -> None:
        rules, place = self._program.rules, self.places[index]
        fills = {name: worst(better) for name, better in rules.scores}
        fills |= dict.fromkeys([PATH.name, EVALUATIONS_SO_FAR.name, *self._program.watched], np.nan)
        for name, array in arrays.items():
            if name in fills:
                place.write(array, fills[name], unrecorded)
            elif array.ndim > 3 and name not in (FINAL.name, STATE.name):
                place.write(array, np.nan)  # a score of some other problem
        if rules.scored_every_step:
            return
        # Otherwise a divergence is found late and dated back, past records already stored.
        steps = np.where(place.trim(self._real()[index]), place.trim(diverged), NEVER)
        positions = np.where(steps == NEVER, len(self._record), self._record.searchsorted(steps))
        for at in np.unique(positions[positions < len(self._record)]):
            for name in fills.keys() & arrays.keys():
                place._replace(wanted=positions == at).write(
                    arrays[name], fills[name], slice(at, None)
                )

    def _hold(self, arrays: Arrays, index: int, taken: np.ndarray, alive: np.ndarray) -> None:
        """Runs that end before the race does keep their last values."""
        place, watched = self.places[index], self._program.watched
        taken, alive = place.trim(taken), place.trim(alive & self._real()[index])
        every = np.arange(arrays[self._program.rules.scores[0][0]].shape[3])
        if (
            EVALUATIONS_SO_FAR.name in arrays
            and not self.executables.bundle.groups[index].rules.counts_evaluations
        ):
            steps = self._record.take(every, mode="clip")
            place.write(arrays[EVALUATIONS_SO_FAR.name], np.minimum(steps, taken[..., None]))
        if not (alive & (self._record.searchsorted(taken) < every[-1])).any():
            return
        for name in [
            *dict(self._program.rules.scores),
            *watched,
            PATH.name,
            EVALUATIONS_SO_FAR.name,
        ]:
            if name in arrays:
                # A run that stops between record points is scored at the next, but not watched.
                last = (
                    self._record.searchsorted(taken, "right") - 1
                    if name in watched
                    else self._record.searchsorted(taken)
                )
                values = place.read(arrays[name])
                source = np.minimum(every, last[..., None])
                source = np.expand_dims(source, tuple(range(3, values.ndim)))
                place._replace(wanted=alive).write(
                    arrays[name], np.take_along_axis(values, source, 2)
                )

    def _endings(
        self,
        status: Status,
        taken: np.ndarray,
        diverged: np.ndarray,
        overflowed: np.ndarray,
        arrays: Arrays,
    ) -> Iterator[tuple[Any, np.ndarray]]:
        def evaluations(steps: np.ndarray, counted: np.ndarray | None) -> np.ndarray:
            if counted is None:
                return steps
            return np.where(
                status.evaluations == UNKNOWN, np.nan, np.where(np.isinf(steps), np.inf, counted)
            )

        yield DIVERGED, np.where(diverged == NEVER, -1, diverged)
        if overflowed.any():
            yield OVERFLOWED, overflowed
        if REACHED.name in arrays:
            yield REACHED, (reached := np.where(status.reached < diverged, status.reached, np.inf))
        if EVALUATIONS.name in arrays:
            # A diverged run goes on for as long as its neighbours do, so its count means nothing.
            steps = np.where(diverged == NEVER, taken, np.inf)
            yield EVALUATIONS, evaluations(steps, status.evaluations)
        if EVALUATIONS_TO_TARGET.name in arrays:
            yield EVALUATIONS_TO_TARGET, evaluations(reached, status.evaluations_to_target)

    def _overflows(self, arrays: Arrays, alive: np.ndarray) -> np.ndarray:
        """The live runs that an overflow may have frozen, since dividing by infinity gives 0."""
        found, stuck = np.zeros((2, *np.shape(alive)), bool)
        # A user's own state may hold infinities.
        if self._program.shared is None or not (self._may_overflow is None or self._may_overflow):
            return found
        states, first = (
            self._leaves(self._run),
            functools.cache(lambda: self._leaves(self._first_run())),
        )
        for i, (part, place) in enumerate(zip(self._program.parts, self.places, strict=True)):
            for leaf in (leaf for leaf, same in enumerate(part.same) if not same):
                infinite = np.isinf(states[i][leaf])
                if infinite.any() and infinite[alive[i]].any():
                    # A best value so far, say, starts out infinite.
                    infinite &= np.isfinite(first()[i][leaf])
                    found[i] |= infinite.reshape(*alive[i].shape, -1).any(axis=-1)
            start, end = (place.read(arrays["loss"], at) for at in (0, -1))
            place.trim(stuck[i])[...] = (start == end) & (np.abs(end) > STEEP_LOSS)
        if (stuck & alive).any():  # Clipping by a norm that overflows leaves no trace in the state.
            drawn = self.executables.draw(self._seeds, np.int32(0))
            found |= stuck & np.isinf(self._call("squared_gradients", self._run, drawn))
        return found & alive


def _write_params(
    place: Place, array: np.ndarray, leaves: Sequence[np.ndarray], alive: np.ndarray, *at: slice
) -> None:
    """Write leaves as coordinates, with NaN for the dead."""
    offset = 0
    for leaf in leaves:
        width = math.prod(leaf.shape[alive.ndim :])
        values = np.where(alive[..., None], leaf.reshape(*alive.shape, width), np.nan)
        place.write(array, values, *at, slice(offset, offset + width))
        offset += width
