"""From a traced race to an Execution that fits this machine's devices, memory and hosts."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxrace._engine import cost, fusing, machine, runner
from jaxrace._engine.cache import Settings
from jaxrace._engine.execute import Execution
from jaxrace._engine.hosts import Hosts
from jaxrace._engine.jobs import Job, Machine, Request
from jaxrace._engine.plan import plan
from jaxrace._options import as_size
from jaxrace._race.setup import Setup

# A program whose estimate is within this factor of the limit is compiled and measured first.
_DOUBT = 16
_FEEDERS = 2  # threads for each accelerator: one copies results while the other computes


class Resources(NamedTuple):
    """What a plan is made for. A checkpoint keeps this, so that any machine can resume it."""

    platform: str
    workers: int  # in all processes
    sharers: int  # how many of them share one memory
    memory: int  # bytes of that memory


def resources(settings: Sequence[Settings], memory: int | None, hosts: Hosts) -> Resources:
    device = settings[0].device
    sharers = machine.cores() if device.platform == "cpu" else _FEEDERS
    workers = sharers if device.platform == "cpu" else sharers * len(settings)
    available = machine.device_memory(device)
    memory = available // 2 if memory is None else min(memory, available)
    workers, sharers, memory = hosts.gather([workers, sharers, memory]).min(axis=0).tolist()
    return Resources(device.platform, workers * hosts.size, sharers, memory)


def schedule(
    setup: Setup, given: Resources, settings: Sequence[Settings], hosts: Hosts
) -> tuple[Execution, int]:
    """The execution, and how many of its jobs may run at once on one memory."""
    request = Request(
        setup.record, len(setup.seeds), setup.target is not None, setup.keep == "path"
    )
    merged = {course: runner.merge(setup.runners(course)) for course in setup.courses}
    least = max(2 * r.state_bytes(course) for course, runners in merged.items() for r in runners)
    _refuse_one_run(least, given.memory)

    share = allowed = given.memory // given.sharers
    while True:
        target = Machine(
            given.platform, given.workers, max(allowed, 1), fusing.runs_on(settings[0])
        )
        jobs = [job for course, rs in merged.items() for job in plan(course, rs, request, target)]
        execution = Execution(jobs, setup.seeds, setup.target, settings, hosts.size)
        doubtful = _one_for_each_program(jobs, share // _DOUBT)
        needs = execution.working_bytes(doubtful, given.sharers) if doubtful else []
        over = [(need, jobs[i]) for i, need in zip(doubtful, needs, strict=True) if need > share]
        if not over:
            return execution, given.sharers
        worst = max(need for need, _ in over)
        if all(job.runs_at_once == 1 for _, job in over):
            _refuse_scoring(worst, given.memory, max(over, key=lambda pair: pair[0])[1])
            _refuse_one_run(worst, given.memory)
            return execution, given.memory // worst
        allowed = min(allowed // 2, allowed * share // worst)


def _one_for_each_program(jobs: Sequence[Job], above_bytes: int) -> list[int]:
    found = {
        frozenset(heat for heat, _ in job.blocks): index
        for index, job in reversed(list(enumerate(jobs)))
        if job.working_bytes > above_bytes
    }
    return sorted(found.values())


def _refuse_scoring(size: int, memory: int, job: Job) -> None:
    course = job.blocks[0][0].course
    scoring, training = (cost.of(x.graph).scratch for x in (course.scores, course.gradient))
    if size > memory and not course.is_function and scoring > max(training, size // 2):
        raise MemoryError(
            f"Scoring one run needs {as_size(size)}, and the limit is {as_size(memory)}. The loss "
            "or a metric ties the examples of a set together, as batch statistics or pairs do, so "
            "it cannot be computed a few rows at a time. Score a sample, with eval_size= on the "
            "problem, or raise memory=."
        )


def _refuse_one_run(size: int, memory: int) -> None:
    if size > memory:
        raise MemoryError(
            f"One run needs at least {as_size(size)} for its parameters, optimizer state and "
            f"gradient, and the limit is {as_size(memory)}. Raise memory= if the device has more "
            "(by default a race takes half), or use a smaller model or batch."
        )
