"""`plan`: what a race would do, without running it."""

import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import jax
import numpy as np

from jaxrace._budgets import Steps
from jaxrace._compiler import compat
from jaxrace._compiler.watch import Watch
from jaxrace._forms import size_in_bytes
from jaxrace._options import as_size
from jaxrace._race import Aim, Keep, Race, prepare
from jaxrace._runtime.executables import Executables
from jaxrace._sweep import Sweep
from jaxrace._values import counted
from jaxrace.problems import Problem

if TYPE_CHECKING:
    from jaxrace._result.result import Result

# XLA pads its buffers, and keeps some longer than it must: up to a fifth more in test_counts.py.
_MARGIN, _SLACK_BYTES = 1.5, 1 << 20


class Plan:
    """How a race would be run. Print it for each entry's path, and why it is no faster one.

    Attributes:
        loops: The training loops that the busiest device takes in turn. A CPU's cores share them.
        devices_used: How many devices get work, in all processes.
        programs: How many training loops are compiled. Each device compiles its own.
        memory: An estimate, from above, of the bytes that one loop and the data need on a device.
    """

    def __init__(self, race: Race) -> None:
        self._race, execution = race, race.execution
        self._jobs = race.hosts.share(len(execution.jobs))
        loops: Counter[tuple[int, int]] = Counter()
        for index, job in enumerate(execution.jobs):
            loops[index % race.hosts.size, execution.device_of(index)] += len(job.blocks)
        self.loops, self.devices_used = max(loops.values()), len(loops)
        self._executables = list(
            dict.fromkeys(each for index in self._jobs for each in execution.executables_of(index))
        )
        self.programs = len(self._distinct())
        arrays = {id(x): x for each in self._executables for x in jax.tree.leaves(each.given)}
        self.memory = int(_MARGIN * max(job.working_bytes for job in execution.jobs))
        self.memory += size_in_bytes(arrays.values()) + _SLACK_BYTES

    @property
    def paths(self) -> dict[str, str]:
        """For each entry "kernel", "lanes", "runs last" or "vmap"; or several, joined by "+"."""
        taken = self._taken().items()
        return {name: "+".join(sorted({path for path, _ in own})) for name, own in taken}

    def compile(self) -> list[jax.stages.Compiled]:
        """Compile all that the race needs, and give its training loops.

        The race then starts at once. A fast path that fails to compile shows in the printed plan.
        """
        self._race.execution.compile(self._jobs)
        return [each.loop for each in self._distinct()]

    def __repr__(self) -> str:
        setup, execution = self._race.setup, self._race.execution
        devices = f"{counted(self.devices_used, 'device')} ({self._race.device.device_kind})"
        lines = [
            f"Plan for {counted(math.prod(setup.field.runs), 'run')} of "
            f"{'up to ' * bool(setup.field.budgets[1:])}"
            f"{counted(setup.record[-1], 'step')}, on {devices}"
        ]
        width = max(map(len, setup.field.entries))
        for name, own in self._taken().items():
            for path, reason in own:
                lines.append(f"  {name:<{width}}  {path}{f', since {reason}' if reason else ''}")
        lines += [
            f"{counted(self.programs, 'program')} to compile, and {counted(self.loops, 'loop')} "
            "on the busiest device",
            f"Memory: up to {as_size(self.memory)} for a loop, and {as_size(setup.result_bytes)} "
            "for the result",
            *(f"Slower than planned: {text}" for text in execution.fallbacks()),
        ]
        return "\n".join(lines)

    def _distinct(self) -> list[Executables]:
        keys = ((x.bundle.program, x.timeline[1:], x.settings) for x in self._executables)
        return list(dict(zip(keys, self._executables, strict=True)).values())

    def _taken(self) -> dict[str, list[tuple[str, str]]]:
        """For each entry, its paths and their reasons."""
        entries = self._race.setup.field.entries
        ends = np.cumsum([sweep.size for sweep in entries.values()])
        found: list[set[tuple[str, str]]] = [set() for _ in entries]
        for bundle, program in self._race.execution.programs().items():
            for group, reason in zip(bundle.groups, bundle.reasons, strict=True):
                for entry in np.unique(ends.searchsorted(group.configs, "right")):
                    found[entry].add((program.path, reason))
        return dict(zip(entries, map(sorted, found), strict=True))


def plan(
    problem: Problem | Sweep | Mapping[str, Problem | Sweep],
    entries: Mapping[str, object] | Sweep | object,
    *,
    steps: Steps = None,
    seeds: int | Sequence[int] | np.ndarray = 1,
    record: int | Sequence[int] | np.ndarray | Literal["all"] | None = None,
    keep: Keep | Sequence[Keep] | None = None,
    target: Aim | Mapping[str, Aim] | None = None,
    stop: bool = False,
    watch: Watch | None = None,
    resume: "Result | None" = None,
    checkpoint: str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    devices: int | str | jax.Device | Sequence[jax.Device] | None = None,
    progress: bool | Callable[[float], object] | None = None,
) -> Plan:
    """A dry run of `race`, with the same arguments. It runs nothing and writes nothing.

    `devices` may be compile-only ones, from `jax.experimental.topologies`. Only a program that
    may come near the memory limit is compiled here, to measure it.

    Example:
        >>> import jaxrace
        >>> rates = jaxrace.sweep(jaxrace.sgd, learning_rate=[0.01, 0.05, 0.2])
        >>> jaxrace.plan(jaxrace.problems.bowl(), {"SGD": rates}, steps=50).paths
        {'SGD': 'lanes'}
    """
    with compat.plain_settings():
        planned = prepare(
            problem,
            entries,
            checkpoint,
            memory,
            devices,
            steps=steps,
            seeds=seeds,
            record=record,
            keep=keep,
            target=target,
            stop=stop,
            watch=watch,
            resume=resume,
        )
        return Plan(planned)
