"""Finding a plan whose compiled programs fit the machine's memory."""

from collections.abc import Callable, Sequence

from jaxrace._compiler.groups import Group
from jaxrace._options import as_size
from jaxrace._runtime import cost
from jaxrace._runtime.accelerator_plan import AcceleratorPlanner
from jaxrace._runtime.cpu_plan import CpuPlanner
from jaxrace._runtime.execute import Execution
from jaxrace._runtime.hosts import Hosts
from jaxrace._runtime.machine import Machine
from jaxrace._runtime.plan import Job, Request

# A program whose estimate is within this factor of the limit is compiled and measured first.
_DOUBT = 16
_FEEDERS = 4  # jobs at once on an accelerator: one computes while the others' results are copied


def fit(
    requests: Sequence[tuple[Sequence[Group], Request]],
    machine: Machine,
    hosts: Hosts,
    execute: Callable[[list[Job]], Execution],
) -> tuple[Execution, int]:
    """The execution of groups, by their problems and budgets; and how many jobs share a memory."""
    _refuse_one_run(max(2 * x.state_bytes for own, _ in requests for x in own), machine.memory)
    share = allowed = machine.memory // machine.sharers
    is_cpu = machine.platform == "cpu"
    planner = CpuPlanner if is_cpu else AcceleratorPlanner
    while True:
        jobs = [x for pair in requests for x in planner(*pair, machine, max(allowed, 1)).jobs()]
        execution, doubtful = execute(jobs), _one_for_each_program(jobs, share // _DOUBT)
        needs = []
        if doubtful:  # Compilers may differ between hosts, and the plan must not.
            needs = hosts.gather(execution.working_bytes(doubtful)).max(axis=0).tolist()
        over = [(need, jobs[i]) for i, need in zip(doubtful, needs, strict=True) if need > share]
        if not over:
            fitting = min(_FEEDERS, share // max(needs, default=1))
            return execution, machine.sharers if is_cpu else fitting
        worst, job = max(over, key=lambda pair: pair[0])
        if all(
            len(x.groups) * x.program.block.runs == 1 for _, each in over for x, _ in each.blocks
        ):
            _refuse_scoring(worst, machine.memory, job.blocks[0][0].groups[0])
            _refuse_one_run(worst, machine.memory)
            return execution, machine.memory // worst
        allowed = min(allowed // 2, allowed * share // worst)


def _one_for_each_program(jobs: Sequence[Job], above_bytes: int) -> list[int]:
    found = {
        frozenset(bundle for bundle, _ in job.blocks): index
        for index, job in reversed(list(enumerate(jobs)))
        if job.working_bytes > above_bytes
    }
    return sorted(found.values())


def _refuse_scoring(size: int, memory: int, group: Group) -> None:
    scoring, training = (
        max(cost.of(x).scratch for x in group.graphs_for(role)) for role in ("score", "step")
    )
    if size > memory and group.problems.examples and scoring > max(training, size // 2):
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
