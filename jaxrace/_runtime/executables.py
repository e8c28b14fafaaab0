"""A bundle's constants and compiled functions on one device, each made at its first use."""

import functools
import logging
import threading
from typing import Any

import jax
import numpy as np

from jaxrace._compiler import cache, compat, kernel_check, loop
from jaxrace._compiler.cache import Settings
from jaxrace._compiler.groups import Roles
from jaxrace._compiler.program import Constants, Draws, Program, Rows, Slice, draws_like
from jaxrace._forms import size_in_bytes
from jaxrace._runtime.plan import Bundle
from jaxrace._runtime.timeline import Timeline

_LOG = logging.getLogger("jaxrace")
_EXPERIMENTS = {
    "kernel": "GPU kernel",
    "lanes": "loop as one function",
    "runs last": "loop with the runs last",
}


class Placed:
    """Constants on devices, so that all of a race's programs share one copy of its data."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[int, Settings], jax.Array] = {}
        self._lock = threading.Lock()

    def on(self, settings: Settings, array: Any) -> jax.Array:
        with self._lock:
            if (key := (id(array), settings)) not in self._arrays:
                with settings.applied():
                    self._arrays[key] = jax.device_put(array, settings.device)
            return self._arrays[key]

    def clear(self) -> None:
        self._arrays.clear()


class Executables:
    """The functions of `loop`, compiled.

    Attributes:
        program: The planned one; or, once its fast path has failed here, one that does without.
        fallbacks: The tuning that was planned and could not be used.
    """

    ALWAYS = "loop", "check", "begin", "draw"  # those that every race needs, slowest first

    def __init__(
        self, bundle: Bundle, timeline: Timeline, settings: Settings, placed: Placed
    ) -> None:
        self.bundle, self.timeline, self.settings, self._placed = bundle, timeline, settings, placed
        self.program, self.fallbacks = bundle.program, list[str]()
        self._made: dict[Any, Any] = {}
        self._checking = threading.Lock()

        def constants(roles: Any) -> Roles[Any]:
            return Roles(*(traced.constants for traced in roles))

        shared, score = bundle.groups[0].problems.shared, bundle.program.parts[0].graphs.score
        dtype, target = (
            score.types[score.outputs["scores"][0]].dtype,
            bundle.groups[0].problems.target,
        )
        self.given = Constants(
            shared and constants(shared),
            [constants(group.traced) for group in bundle.groups],
            None if target is None else np.asarray(target.value, dtype),
            [group.watching.traced.constants if group.watching else [] for group in bundle.groups],
        )

    @property
    def constants(self) -> Constants:
        if "constants" not in self._made:
            place = functools.partial(self._placed.on, self.settings)
            self._made["constants"] = jax.tree.map(place, self.given)
        return self._made["constants"]

    def release(self) -> None:
        """Let go of the constants on the device. They are placed again if they are needed."""
        self._made.pop("constants", None)

    @property
    def loop(self) -> Any:
        """`loop.advance`, which is not yet to be trusted if it is the kernel."""
        if "loop" not in self._made:
            planned = self.bundle.program
            key = planned, self.timeline[1:], self.settings
            self.program, failures = cache.once(key, self._first_that_compiles)
            rejected = compat.rejected_options(self.settings.style(planned.style))
            self.fallbacks = [*failures, *(f"XLA rejected the option {name}" for name in rejected)]
            self._made["loop"] = self._compile_loop(self.program)
        return self._made["loop"]

    @property
    def advance(self) -> Any:
        """`loop.advance`. On an accelerator it consumes the runs that it is given."""
        with self._checking:
            if "advance" not in self._made:
                compiled = self.loop
                if self.program.kernel and (failure := self._kernel_failure()):
                    _LOG.info("Taking the slower path. %s", failure)
                    self.program = _without_experiments(self.program)
                    self.fallbacks.append(failure)
                    compiled = self._made["loop"] = self._compile_loop(self.program)
                self._made["advance"] = compiled
        return self._made["advance"]

    @property
    def check(self) -> Any:
        if not (program := self.bundle.program).kernel:
            return None
        run, records = program.run_like(), program.records_like(self.timeline.segments)
        return self._compiled(kernel_check.differences, run, run, records, self._draws_like)

    @property
    def begin(self) -> Any:
        real = jax.ShapeDtypeStruct((len(self.program.parts), *self.program.block.axes), bool)
        return self._compiled(loop.begin, self._seeds_like, real)

    @property
    def params(self) -> Any:
        return self._compiled(loop.params, self.program.run_like())

    @property
    def squared_gradients(self) -> Any:
        return self._compiled(loop.squared_gradients, self.program.run_like(), self._draws_like)

    @property
    def draw(self) -> Any:
        if not jax.tree.leaves(nothing := self._draws_like):
            return lambda seeds, first: nothing
        spec = self.program.needs, self.timeline.length
        compiled = cache.compiled(loop.draw, spec, (self._seeds_like, np.int32(0)), self.settings)
        if (disk := self.bundle.groups[0].problems.disk) is None:
            return compiled

        def read(seeds: np.ndarray, first: np.int32) -> Draws:
            with self.settings.applied():
                drawn = compiled(seeds, first)
                batches = disk.read(drawn.batch[0], list(self.program.needs.read))
                return drawn._replace(batch=jax.device_put(batches, self.settings.device))

        return read

    @property
    def working_bytes(self) -> int:
        """The most that one call needs, beside the constants that all calls share."""
        begin, advance = (compiled.memory_analysis() for compiled in (self.begin, self.loop))
        most = max(each.temp_size_in_bytes + each.output_size_in_bytes for each in (begin, advance))
        state, drawn = (
            size_in_bytes(jax.tree.leaves(x)) for x in (self.program.run_like(), self._draws_like)
        )
        if not self.program.on_accelerator:
            return most + state
        # The runs are stepped in place, and one call's records are copied during the next.
        return most + drawn + advance.output_size_in_bytes - advance.alias_size_in_bytes

    def rows(self, first_row: int) -> list[Rows]:
        """A block's swept values. Rows past a group's last repeat that one."""
        found = []
        for group in self.bundle.groups:
            rows = np.arange(first_row, first_row + self.program.block.rows)
            members, configs = np.divmod(np.minimum(rows, group.rows - 1), len(group.configs))
            arguments = [column[members] for column in group.problems.arguments]
            found.append(Rows(arguments, [column[configs] for column in group.hypers]))
        return found

    def _advance_likes(self) -> tuple[Any, ...]:
        """Arguments, or their stand-ins, with the shapes that `advance` takes."""
        segments, seeds = self.timeline.segments, [self._seeds_like] * self.program.scores_with_seed
        time = Slice(np.int32(0), np.zeros(segments, np.int32), np.zeros(segments, bool))
        return self.given, self.rows(0), self.program.run_like(), seeds, self._draws_like, time

    @property
    def _seeds_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.program.block.seeds, 2), np.uint32)

    @property
    def _draws_like(self) -> Draws:
        return draws_like(self.program.needs, self.timeline.length, self.program.block.seeds)

    def _compiled(self, function: Any, *likes: Any) -> Any:
        if function not in self._made:
            program, arguments = self.bundle.program, (self.given, self.rows(0), *likes)
            made = cache.compiled(function, program, arguments, self.settings, program.style)
            self._made[function] = made
        return self._made[function]

    def _compile_loop(self, program: Program) -> Any:
        likes, donated = self._advance_likes(), (2,) * program.on_accelerator
        return cache.compiled(loop.advance, program, likes, self.settings, program.style, donated)

    def _first_that_compiles(self) -> tuple[Program, tuple[str, ...]]:
        planned = self.bundle.program
        if (plain := _without_experiments(planned)) == planned:
            return planned, ()
        try:
            self._compile_loop(planned)
        except Exception as error:
            kind = _EXPERIMENTS[planned.path]
            _LOG.info("Taking the slower path, since the %s failed: %s", kind, error)
            return plain, (f"The {kind} failed with {type(error).__name__}",)
        return planned, ()

    def _kernel_failure(self) -> str | None:
        """It is checked in every race, since a fault may not show at another race's values."""
        try:
            with self.settings.applied():
                given = self.constants, jax.device_put(self.rows(0), self.settings.device)
                wrong = kernel_check.wrong_values(self, self.timeline.segments, given)
        except jax.errors.JaxRuntimeError as error:
            _LOG.info("The GPU kernel failed: %s", error)
            return f"The GPU kernel failed with {type(error).__name__}"
        return f"The GPU kernel differs from XLA in its {' and '.join(wrong)}" if wrong else None


def _without_experiments(program: Program) -> Program:
    """The fast loops rest on experimental parts of JAX, whose failure may only cost speed."""
    if program.layout == "runs last":
        return program._replace(layout="vmap", style="one core")
    return program._replace(kernel=(), length=0, one_function=False)
