"""Running a plan's jobs on worker threads, which compile in parallel and then run in parallel."""

import contextlib
import functools
import threading
import time as clock
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrace import _random
from jaxrace._compiler.cache import Settings
from jaxrace._compiler.hazards import Hazard
from jaxrace._compiler.program import Program
from jaxrace._runtime import machine
from jaxrace._runtime.block import Block, places_of
from jaxrace._runtime.executables import Executables, Placed
from jaxrace._runtime.outputs import Arrays, Place
from jaxrace._runtime.plan import Bundle, Job
from jaxrace._runtime.saved import Earlier

_POLL_SECONDS = 0.1
_LONGEST_CALL_SECONDS = 0.5  # beyond this, progress, checkpoints and Ctrl-C would lag
_GROWTH = 16  # from one slice of time to the next, where a loop or callback may grow dearer
_MOST_FAILURES = 64  # so many mean a mistake in the code, and not a few wild settings

Task = Callable[[], Any]
# Told after each slice of time: the job's number, the step, its finished and running blocks, and
# what to call before it reads their records.
Listener = Callable[[int, int, Sequence[Block], Sequence[Block], Task], None]


class Failure(NamedTuple):
    """A run in which a callback raised."""

    problem: int
    config: int
    seed: int
    error: Exception


class _Pace:
    """How many steps to take in one call, where their cost was only a guess."""

    def __init__(self, most: int, is_steady: bool) -> None:
        self._most, self._steps = most, 1
        self._growth = most if is_steady else _GROWTH

    def __call__(self) -> int:
        return self._steps

    def learn(self, steps: int, seconds: float) -> None:
        affordable = steps * _LONGEST_CALL_SECONDS / max(seconds, 1e-9)
        self._steps = int(np.clip(min(affordable, self._steps * self._growth), 1, self._most))


class _Helper:
    """Does one thing at a time, such as copying or reading, while a worker computes."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "jaxrace-helper")
        self._pending: Future[Any] | None = None

    def start(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.wait()
        self._pending = self._pool.submit(function, *arguments)

    def wait(self) -> Any:
        """What the last function gave, if it has not been asked for yet."""
        pending, self._pending = self._pending, None
        return pending and pending.result()

    def close(self) -> None:
        self._pool.shutdown()


class Execution:
    """The jobs of one race, and how far each has come.

    Args:
        settings: One for each device. Jobs take the devices in turn.
        stride: This process runs one job in every so many.

    Attributes:
        earlier: The runs that do not start from step 0, if any.
        finished: For each job, whether its outputs are complete.
        failures: The runs that raised. The others of their jobs are in `finished_places`.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        seeds: np.ndarray,
        settings: Sequence[Settings],
        stride: int = 1,
    ) -> None:
        self.jobs, self.seeds = jobs, seeds
        self._settings, self._stride = settings, stride
        self.executables: dict[tuple[Bundle, Settings], Executables] = {}
        self._placed = Placed()
        self._stopping = threading.Event()
        self._progress = np.zeros(len(jobs))
        self._paces: dict[Bundle, _Pace] = {}
        self._rescued: list[Place] = []
        self.earlier: Earlier | None = None
        self.finished = np.zeros(len(jobs), bool)
        self.failures: list[Failure] = []

    def run(
        self,
        indices: Sequence[int],
        arrays: Arrays,
        workers: int,
        poll: Callable[[float], None],
        listener: Listener | None = None,
    ) -> None:
        """Run those of some jobs that are unfinished, calling `poll` with the share done.

        Args:
            workers: The threads for all CPU devices together, or for each accelerator.
        """
        waiting = [index for index in indices if not self.finished[index]]
        weights = np.zeros(len(self.jobs))
        weights[indices] = [self.jobs[index].seconds for index in indices]
        weights /= weights.sum() or 1
        queues: dict[Any, list[Task]] = {None: self._compiling(waiting)}
        for index in waiting:
            # On a CPU compiling comes first, so that no worker waits for another's compiler.
            is_cpu = not self.jobs[index].blocks[0][0].program.on_accelerator
            queue = queues.setdefault(None if is_cpu else self.device_of(index), [])
            queue.append(functools.partial(self._run_job, index, arrays, listener))
        threads = dict.fromkeys(queues, workers) | (
            {None: machine.cores()} if len(queues) > 1 else {}
        )

        def report() -> None:
            poll(float(weights @ np.maximum(self._progress, self.finished)))

        with self._blas_limit():
            self._in_parallel([(threads[key], x) for key, x in queues.items()], report)

    def compile(self, indices: Iterable[int]) -> None:
        self._in_parallel([(machine.cores(), self._compiling(indices))], lambda: None)

    def working_bytes(self, indices: Sequence[int]) -> list[int]:
        """What the compiled programs of some jobs really need, each at most."""
        self.compile(indices)
        return [max(x.working_bytes for x in self.executables_of(index)) for index in indices]

    def device_of(self, index: int) -> int:
        """Which of its process's devices takes a job."""
        # A light race would spend longer compiling for a second device than running.
        return 0 if self.jobs[index].is_light else index // self._stride % len(self._settings)

    def executables_of(self, index: int, job: Job | None = None) -> list[Executables]:
        """For each block of the job at `index`, or of a `job` that is part of it."""
        job, settings = job or self.jobs[index], self._settings[self.device_of(index)]
        for bundle in {x for x, _ in job.blocks if (x, settings) not in self.executables}:
            made = Executables(bundle, job.timeline, settings, self._placed)
            self.executables[bundle, settings] = made
        return [self.executables[bundle, settings] for bundle, _ in job.blocks]

    def release(self) -> None:
        """Free the devices' memory."""
        self._placed.clear()
        for each in self.executables.values():
            each.release()

    def programs(self) -> dict[Bundle, Program]:
        """Each bundle's program as it ran; for jobs not run here, as it was planned."""
        taken = {bundle: bundle.program for job in self.jobs for bundle, _ in job.blocks}
        return taken | {each.bundle: each.program for each in self.executables.values()}

    def fallbacks(self) -> list[str]:
        return sorted({text for each in self.executables.values() for text in each.fallbacks})

    def place(self, job: Job) -> Place:
        """Where all of a job's runs lie in the outputs."""
        seeds = len(self.seeds)
        return Place.joined([x for block in job.blocks for x in places_of(job, *block, seeds)])

    def finished_places(self) -> list[Place]:
        done = (job for job, is_done in zip(self.jobs, self.finished, strict=True) if is_done)
        return [*map(self.place, done), *self._rescued]

    def final_params(
        self, problem: int, config: int, seed: int, earlier: Earlier | None
    ) -> list[np.ndarray]:
        """Run one run's block again, so that the parameters are the very ones that were scored."""

        def is_it(place: Place) -> np.ndarray:
            seeds = np.arange(place.seeds_run) + place.seeds.start
            is_seed = (seeds == seed) | (place.seeds.stop - place.seeds.start > place.seeds_run)
            return ((place.problems == problem) & (place.configs == config))[:, None] & is_seed

        index = next(i for i, job in enumerate(self.jobs) if is_it(self.place(job)).any())
        job, first = (
            self.jobs[index],
            0 if earlier is None else int(earlier.steps[problem, config, seed]),
        )
        (block,) = self._blocks(index, job, is_it)
        with block.executables.settings.applied(), self._blas_limit():
            block.begin(first, earlier)
            for time, at in job.timeline.slices(first, self._pace(job)):
                block.advance(block.executables.draw(self._keys(job), time.first), time, at)
                if block.is_over:
                    break
            ((place, leaves),) = (
                x for x in zip(block.places, block.params(), strict=True) if np.any(x[0].wanted)
            )
        self.release()
        return [place.trim(leaf)[place.wanted][0] for leaf in leaves]

    def _compiling(self, indices: Iterable[int]) -> list[Task]:
        needed = dict.fromkeys(each for index in indices for each in self.executables_of(index))
        return [functools.partial(getattr, x, name) for name in Executables.ALWAYS for x in needed]

    def _in_parallel(self, queues: Sequence[tuple[int, Sequence[Task]]], poll: Task) -> None:
        """Work off some queues of tasks, each with its own number of threads."""
        pools = [(ThreadPoolExecutor(threads, "jaxrace"), tasks) for threads, tasks in queues]
        try:
            pending: Any = [pool.submit(task) for pool, tasks in pools for task in tasks]
            while pending:
                poll()
                finished, pending = wait(pending, _POLL_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
        except BaseException:
            self._stopping.set()
            raise
        finally:
            # A call that is under way ends by itself in a moment; Ctrl-C need not wait for it.
            for pool, _ in pools:
                pool.shutdown(wait=False, cancel_futures=True)

    def _run_job(self, index: int, arrays: Arrays, listener: Listener | None) -> None:
        job = self.jobs[index]
        try:
            self.finished[index] = self._finish(index, job, arrays, listener)
        except jax.errors.JaxRuntimeError:
            if not any(Hazard.CALLBACK in x.hazards for each, _ in job.blocks for x in each.groups):
                raise
            self._run_apart(index, arrays)

    def _run_apart(self, index: int, arrays: Arrays) -> None:
        """Find which of a job's runs raise, and finish the others."""
        is_whole = True
        for single in self.jobs[index].one_run_at_a_time(len(self.seeds)):
            place = self.place(single)
            try:
                if not self._finish(index, single, arrays, None):
                    return
                self._rescued.append(place)
            except jax.errors.JaxRuntimeError as error:
                is_whole, problem, config = False, int(place.problems[0]), int(place.configs[0])
                self.failures.append(Failure(problem, config, single.first_seed, error))
                if len(self.failures) >= _MOST_FAILURES:
                    self._stopping.set()
        self.finished[index] = is_whole

    def _finish(self, index: int, job: Job, arrays: Arrays, listener: Listener | None) -> bool:
        """Take the job at `index`, or a part of it, to its end. False if the race was stopped."""
        if (earlier := self.earlier) is None:
            return self._run_blocks(index, job, self._blocks(index, job), 0, arrays, listener)
        # Under another plan than the one that stored them, its runs may be at different steps.
        for first in np.unique(self.place(job).read(earlier.steps)).tolist():
            if first < job.timeline.record[-1]:
                blocks = self._blocks(index, job, lambda x, at=first: x.read(earlier.steps) == at)
                if not self._run_blocks(index, job, blocks, first, arrays, listener):
                    return False
        return True

    def _run_blocks(
        self,
        index: int,
        job: Job,
        running: list[Block],
        first: int,
        arrays: Arrays,
        listener: Listener | None,
    ) -> bool:
        executables, keys, pace = running[0].executables, self._keys(job), self._pace(job)
        steps, done = int(job.timeline.record[-1]), list[Block]()
        with (
            executables.settings.applied(),
            contextlib.closing(_Helper()) as copier,
            contextlib.closing(_Helper()) as reader,
        ):
            for time, at in job.timeline.slices(first, pace):
                drawn, now, slowest = (
                    reader.wait() or executables.draw(keys, time.first),
                    int(time.stops[-1]),
                    0.0,
                )
                if executables.program.needs.read and now < steps:
                    reader.start(executables.draw, keys, np.int32(now))
                for block in list(running):
                    if self._stopping.is_set():
                        return False
                    if not block.has_begun:
                        block.begin(first, self.earlier)
                    began = clock.perf_counter()
                    store = block.advance(drawn, time, at)
                    is_last = now == steps or block.is_over
                    slowest = max(slowest, clock.perf_counter() - began)
                    if is_last or not executables.program.on_accelerator:
                        store(arrays)
                    else:
                        copier.start(store, arrays)
                    if is_last:
                        copier.wait()
                        block.close(arrays, drawn, now, at.stop)
                        running.remove(block)
                        done.append(block)
                if pace and now < steps:
                    pace.learn(now - time.first, slowest)
                if not running:
                    break
                self._progress[index] = max(self._progress[index], now / steps)
                if listener:
                    listener(index, now, done, running, copier.wait)
        return True

    def _blocks(
        self, index: int, job: Job, wanted: Callable[..., np.ndarray] | None = None
    ) -> list[Block]:
        """Those of a job's blocks that hold any `wanted(place)` run."""
        blocks, keys = [], self._keys(job)
        for executables, (bundle, row) in zip(
            self.executables_of(index, job), job.blocks, strict=True
        ):
            places = places_of(job, bundle, row, len(self.seeds))
            if wanted is not None:
                places = [place._replace(wanted=wanted(place)) for place in places]
            if wanted is None or any(np.any(place.wanted) for place in places):
                blocks.append(Block(executables, row, places, keys))
        return blocks

    def _pace(self, job: Job) -> _Pace | None:
        """None where the plan's slices stand: lanes are costed well, and strides are fixed."""
        bundle = job.blocks[0][0]
        if bundle.program.in_lanes or job.timeline.stride:
            return None
        is_steady = not any(group.hazards for group in bundle.groups)
        return self._paces.setdefault(bundle, _Pace(job.timeline.length, is_steady))

    def _keys(self, job: Job) -> np.ndarray:
        wanted = job.first_seed + np.arange(job.blocks[0][0].program.block.seeds)
        return _random.seed_keys(np.take(self.seeds, wanted, mode="clip"))

    def _blas_limit(self) -> contextlib.AbstractContextManager[None]:
        programs = (bundle.program for bundle in {x for job in self.jobs for x, _ in job.blocks})
        is_crowded = any(each.style == "one core" and each.calls_lapack for each in programs)
        is_cpu = self._settings[0].device.platform == "cpu"
        return machine.one_blas_thread() if is_cpu and is_crowded else contextlib.nullcontext()
