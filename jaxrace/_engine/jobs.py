"""What the planner is asked for, and the heats and jobs that it answers with."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxrace._engine.course import Course
from jaxrace._engine.program import Program
from jaxrace._engine.runner import Runner
from jaxrace._engine.timeline import Timeline


class Machine(NamedTuple):
    platform: str
    workers: int
    memory: int  # bytes that one worker may use
    fuses: bool = False  # whether the GPU kernel can run here


class Request(NamedTuple):
    record: np.ndarray
    seeds: int
    has_target: bool
    keeps_path: bool

    @property
    def steps(self) -> int:
        return int(self.record[-1])


@dataclass(frozen=True, eq=False)
class Heat:
    """Runners that share a program."""

    course: Course
    runners: tuple[Runner, ...]
    program: Program

    @functools.cached_property
    def singles(self) -> list["Heat"]:
        """For each runner, a heat that takes one run at a time."""
        return [
            Heat(self.course, (runner,), self.program.for_one_run(part))
            for part, runner in enumerate(self.runners)
        ]

    def members(self, first_row: int, padded: bool) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each part of a block, its rows' problems within the course and configurations
        within the runner. If `padded`, rows past a runner's last repeat that one."""
        rows, found = np.arange(first_row, first_row + self.program.block.rows), []
        for runner in self.runners:
            last = len(self.course.problems) * len(runner.configs) - 1
            chosen = np.minimum(rows, last) if padded else rows[rows <= last]
            found.append(np.divmod(chosen, len(runner.configs)))
        return found


class Job(NamedTuple):
    """Blocks with the same seeds, which a worker takes through time together to share draws."""

    timeline: Timeline
    first_seed: int
    blocks: tuple[tuple[Heat, int], ...]  # each with its first row
    stands_for_all_seeds: bool  # nothing is random, so one seed is run for all
    is_light: bool
    seconds: float  # a rough estimate
    working_bytes: int  # likewise, for its largest block

    @property
    def runs_at_once(self) -> int:
        return max(len(h.runners) * math.prod(h.program.block.shape) for h, _ in self.blocks)

    def one_run_at_a_time(self, seeds: int) -> Iterator["Job"]:
        """A job for each of this one's runs, in a race with that many seeds."""
        for heat, first_row in self.blocks:
            last_seed = min(self.first_seed + heat.program.block.seeds, seeds)
            for single, (_, configs) in zip(
                heat.singles, heat.members(first_row, False), strict=True
            ):
                for row in range(first_row, first_row + len(configs)):
                    for seed in range(self.first_seed, last_seed):
                        yield self._replace(first_seed=seed, blocks=((single, row),))

    @property
    def outline(self) -> tuple[Any, ...]:
        """What sets this job apart from that of another plan for the same race."""
        blocks = [
            (row, heat.program.block, heat.program.tile, [int(r.configs[0]) for r in heat.runners])
            for heat, row in self.blocks
        ]
        return self.timeline[1:], self.first_seed, blocks
