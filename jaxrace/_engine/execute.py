"""Running a plan's jobs on worker threads, which compile in parallel and then run in parallel."""

import contextlib
import functools
import threading
import time as clock
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxrace._engine import draws, machine, outputs
from jaxrace._engine.cache import Settings
from jaxrace._engine.compiled import Programs, Store
from jaxrace._engine.hazards import Hazard
from jaxrace._engine.jobs import Heat, Job
from jaxrace._engine.session import Session, place_block

_POLL_SECONDS = 0.1
_LONGEST_CALL_SECONDS = 0.5  # beyond this, progress, checkpoints and Ctrl-C would lag
_GROWTH = 16  # from one slice of time to the next, at most
_MOST_FAILURES = 64  # so many mean a mistake in the code, and not a few wild settings

Arrays = Mapping[str, np.ndarray]


class Snapshot(NamedTuple):
    """A job between two slices of time."""

    step: int
    blocks: np.ndarray  # which of its blocks are still running
    carries: np.ndarray  # their carries, as bytes
    outputs: np.ndarray  # all that the job has stored, as bytes


class Failure(NamedTuple):
    """A run in which a callback raised."""

    problem: int
    config: int
    seed: int
    error: Exception


class _Pace:
    """How many steps to take in one call, where their cost was only a guess."""

    def __init__(self, most: int) -> None:
        self._most, self._steps = most, 1

    def __call__(self) -> int:
        return self._steps

    def learn(self, steps: int, seconds: float) -> None:
        affordable = steps * _LONGEST_CALL_SECONDS / max(seconds, 1e-9)
        self._steps = int(np.clip(min(affordable, self._steps * _GROWTH), 1, self._most))


class Journal(Protocol):
    """Where jobs keep their progress. Workers call it from their own threads."""

    def resume(self, job: int) -> Snapshot | None: ...
    def offer(self, job: int, snapshot: Callable[[], Snapshot]) -> None: ...


class Execution:
    """The jobs of one race, and how far each has come.

    Args:
        settings: One for each device. Jobs take the devices in turn.
        stride: This process runs one job in every so many.

    Attributes:
        finished: For each job, whether its outputs are complete.
        failures: The runs that raised. The others of their jobs are in `finished_places`.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        seeds: np.ndarray,
        target: float | None,
        settings: Sequence[Settings],
        stride: int = 1,
    ) -> None:
        self.jobs, self._seeds, self._target = jobs, seeds, target
        self._settings, self._stride = settings, stride
        self._programs: dict[tuple[Heat, Settings], Programs] = {}
        self._store = Store()
        self._stopping = threading.Event()
        self._progress = np.zeros(len(jobs))
        self._paces: dict[Heat, _Pace] = {}
        self._rescued: list[outputs.Place] = []
        self.finished = np.zeros(len(jobs), bool)
        self.failures: list[Failure] = []

    def run(
        self,
        indices: Sequence[int],
        arrays: Arrays,
        workers: int,
        poll: Callable[[Any], None],
        journal: Journal | None = None,
    ) -> None:
        """Run those of some jobs that are unfinished, calling `poll` with the share done."""
        waiting = [index for index in indices if not self.finished[index]]
        weights = np.zeros(len(self.jobs))
        weights[indices] = [self.jobs[index].seconds for index in indices]
        programs = dict.fromkeys(each for index in waiting for each in self.programs(index))
        # Compiling comes first, slowest first, so that no worker waits for another's compiler.
        tasks = [functools.partial(getattr, p, name) for name in Programs.STAGES for p in programs]
        tasks += [functools.partial(self._run_job, index, arrays, journal) for index in waiting]
        self._in_parallel(
            tasks,
            workers,
            lambda: poll(
                weights @ np.maximum(self._progress, self.finished) / (weights.sum() or 1)
            ),
        )

    def working_bytes(self, indices: Sequence[int], workers: int) -> list[int]:
        """What the compiled programs of some jobs really need, each at most."""
        programs = dict.fromkeys(each for index in indices for each in self.programs(index))
        tasks = [functools.partial(getattr, p, name) for name in Programs.STAGES for p in programs]
        self._in_parallel(tasks, workers, lambda: None)
        return [max(each.working_bytes for each in self.programs(index)) for index in indices]

    def programs(self, index: int) -> list[Programs]:
        """For each block of a job."""
        return self._programs_of(self.jobs[index], self._settings_of(index))

    def release(self) -> None:
        """Free the devices' memory."""
        self._store.clear()
        for programs in self._programs.values():
            programs.release()

    def fallbacks(self) -> list[str]:
        return sorted({text for each in self._programs.values() for text in each.fallbacks})

    def paths(self) -> set[str]:
        """Which of "kernel", "lanes" and "vmap" ran; for jobs run elsewhere, which was planned."""
        taken = {heat: heat.program for job in self.jobs for heat, _ in job.blocks}
        taken.update((each.heat, each.chosen) for each in self._programs.values() if each.chosen)
        return {program.path for program in taken.values()}

    def place(self, index: int) -> outputs.Place:
        """Where all of a job's runs lie in the outputs."""
        return self._place_of(self.jobs[index])

    def finished_places(self) -> list[outputs.Place]:
        return [*map(self.place, np.flatnonzero(self.finished).tolist()), *self._rescued]

    def final_params(self, problem: int, config: int, seed: int) -> list[np.ndarray]:
        """Run one run's block again, so that the parameters are the very ones that were scored."""
        index, block, run = self._find(problem, config, seed)
        job, settings = self.jobs[index], self._settings_of(index)
        session, keys = self._sessions(job, settings)[block], self._keys(job)
        with settings.applied(), _blas_threads(job, settings):
            session.begin(only=run)
            for time, _ in job.timeline.slices(length=self._pace(job)):
                session.advance(session.programs.draw(keys, time.first), time)
                if session.is_over:
                    break
            leaves = [leaf[run].copy() for leaf in session.final_params()]
        self.release()
        return leaves

    def _find(self, problem: int, config: int, seed: int) -> tuple[int, int, tuple[int, int, int]]:
        for index, job in enumerate(self.jobs):
            column = 0 if job.stands_for_all_seeds else seed - job.first_seed
            for block, (heat, first_row) in enumerate(job.blocks):
                if not 0 <= column < heat.program.block.seeds:
                    break
                for part, place in enumerate(place_block(job, heat, first_row, len(self._seeds))):
                    for row in np.flatnonzero(
                        (place.problems == problem) & (place.configs == config)
                    ):
                        return index, block, (part, int(row), column)
        raise IndexError(f"No run has problem {problem}, config {config} and seed {seed}.")

    def _in_parallel(
        self, tasks: Iterable[Callable[[], Any]], workers: int, poll: Callable[[], None]
    ) -> None:
        pool = ThreadPoolExecutor(workers, "jaxrace")
        try:
            pending: Any = [pool.submit(task) for task in tasks]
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
            pool.shutdown(wait=False, cancel_futures=True)

    def _run_job(self, index: int, arrays: Arrays, journal: Journal | None) -> None:
        job = self.jobs[index]
        try:
            self.finished[index] = self._run_through(index, job, arrays, journal)
        except jax.errors.JaxRuntimeError:
            if not any(Hazard.CALLBACK in heat.program.hazards for heat, _ in job.blocks):
                raise
            self._run_apart(index, arrays)

    def _run_apart(self, index: int, arrays: Arrays) -> None:
        """Find which of a job's runs raise, and finish the others."""
        is_whole = True
        for single in self.jobs[index].one_run_at_a_time(len(self._seeds)):
            place = self._place_of(single)
            try:
                if not self._run_through(index, single, arrays, None):
                    return
                self._rescued.append(place)
            except jax.errors.JaxRuntimeError as error:
                is_whole, problem, config = False, int(place.problems[0]), int(place.configs[0])
                self.failures.append(Failure(problem, config, single.first_seed, error))
                if len(self.failures) >= _MOST_FAILURES:
                    self._stopping.set()
        self.finished[index] = is_whole

    def _run_through(self, index: int, job: Job, arrays: Arrays, journal: Journal | None) -> bool:
        """Take the job at `index`, or one run of it, to its end. False if the race was stopped."""
        settings, keys, pace = self._settings_of(index), self._keys(job), self._pace(job)
        steps, is_whole = int(job.timeline.record[-1]), job is self.jobs[index]
        with settings.applied(), _blas_threads(job, settings):
            running = dict(enumerate(self._sessions(job, settings)))
            resumed = journal and journal.resume(index)
            if resumed:
                running = {block: running[block] for block in resumed.blocks.tolist()}
                self._restore(index, resumed, running.values(), arrays)
            for time, at in job.timeline.slices(resumed.step if resumed else 0, pace):
                drawn = next(iter(running.values())).programs.draw(keys, time.first)
                now, slowest = int(time.stops[-1]), 0.0
                for block, session in list(running.items()):
                    if self._stopping.is_set():
                        return False
                    if at.start == 0:
                        session.begin()
                    began = clock.perf_counter()
                    session.store(arrays, session.advance(drawn, time), at)
                    slowest = max(slowest, clock.perf_counter() - began)
                    if now == steps or session.is_over:
                        running.pop(block).close(arrays, slice(at.stop, None))
                    self._progress[index] += is_whole * (now - time.first) / steps / len(job.blocks)
                if pace:
                    pace.learn(now - time.first, slowest)
                if not running:
                    break
                if journal:
                    journal.offer(
                        index, functools.partial(self._snapshot, index, now, running, arrays)
                    )
        return True

    def _pace(self, job: Job) -> _Pace | None:
        """None where the plan's slices stand: lanes are costed well, and strides are fixed."""
        heat = job.blocks[0][0]
        if heat.program.in_lanes or job.timeline.stride is not None:
            return None
        return self._paces.setdefault(heat, _Pace(job.timeline.length))

    def _snapshot(
        self, index: int, step: int, running: Mapping[int, Session], arrays: Arrays
    ) -> Snapshot:
        carries = [outputs.to_bytes(session.leaves()) for session in running.values()]
        stored = self.place(index).read(arrays)
        return Snapshot(step, np.array(list(running)), np.concatenate(carries), stored)

    def _restore(
        self, index: int, snapshot: Snapshot, sessions: Iterable[Session], arrays: Arrays
    ) -> None:
        self.place(index).restore(arrays, snapshot.outputs)
        self._progress[index] = snapshot.step / self.jobs[index].timeline.record[-1]
        remaining = snapshot.carries
        for session in sessions:
            remaining = session.restore(remaining)

    def _programs_of(self, job: Job, settings: Settings) -> list[Programs]:
        for heat in {heat for heat, _ in job.blocks if (heat, settings) not in self._programs}:
            self._programs[heat, settings] = Programs(
                heat, job.timeline, self._target, settings, self._store
            )
        return [self._programs[heat, settings] for heat, _ in job.blocks]

    def _place_of(self, job: Job) -> outputs.Place:
        places = [p for block in job.blocks for p in place_block(job, *block, len(self._seeds))]
        problems, configs = (np.concatenate([place[i] for place in places]) for i in (0, 1))
        return places[0]._replace(problems=problems, configs=configs)

    def _sessions(self, job: Job, settings: Settings) -> list[Session]:
        pairs = zip(self._programs_of(job, settings), job.blocks, strict=True)
        seeds, keys = len(self._seeds), self._keys(job)
        return [Session(programs, job, row, seeds, keys) for programs, (_, row) in pairs]

    def _settings_of(self, index: int) -> Settings:
        # A light race would spend longer compiling for a second device than running.
        turn = 0 if self.jobs[index].is_light else index // self._stride
        return self._settings[turn % len(self._settings)]

    def _keys(self, job: Job) -> np.ndarray:
        wanted = job.first_seed + np.arange(job.blocks[0][0].program.block.seeds)
        return draws.seed_keys(np.take(self._seeds, wanted, mode="clip"))


def _blas_threads(job: Job, settings: Settings) -> contextlib.AbstractContextManager[None]:
    programs = (heat.program for heat, _ in job.blocks)
    is_crowded = any(each.style == "one core" and each.calls_lapack for each in programs)
    is_cpu = settings.device.platform == "cpu"
    return machine.one_blas_thread if is_cpu and is_crowded else contextlib.nullcontext()
