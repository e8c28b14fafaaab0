"""A bundle's constants and compiled functions on one device, each made at its first use."""

import functools
import logging
import threading
from typing import Any

import jax
import numpy as np

from jaxrace import _random
from jaxrace._compiler import cache, compat, loop
from jaxrace._compiler.cache import Settings
from jaxrace._compiler.groups import Roles
from jaxrace._compiler.program import Constants, Draws, Program, Rows, Slice, draws_like
from jaxrace._forms import size_in_bytes
from jaxrace._runtime.plan import Bundle
from jaxrace._runtime.timeline import Timeline

_LOG = logging.getLogger("jaxrace")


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

    ALWAYS = "advance", "begin", "draw"  # those that every race needs, slowest first

    def __init__(
        self, bundle: Bundle, timeline: Timeline, target: Any, settings: Settings, placed: Placed
    ) -> None:
        self.bundle, self.timeline, self.settings, self._placed = bundle, timeline, settings, placed
        self.program, self.fallbacks = bundle.program, list[str]()
        self._made: dict[Any, Any] = {}

        def constants(roles: Any) -> Roles[Any]:
            return Roles(*(traced.constants for traced in roles))

        shared, score = bundle.groups[0].problems.shared, bundle.program.parts[0].graphs.score
        dtype = score.types[score.outputs["scores"][0]].dtype
        self._given = Constants(
            shared and constants(shared),
            [constants(group.traced) for group in bundle.groups],
            None if target is None else np.asarray(target, dtype),
        )

    @property
    def constants(self) -> Constants:
        if "constants" not in self._made:
            place = functools.partial(self._placed.on, self.settings)
            self._made["constants"] = jax.tree.map(place, self._given)
        return self._made["constants"]

    def release(self) -> None:
        """Let go of the constants on the device. They are placed again if they are needed."""
        self._made.pop("constants", None)

    @property
    def advance(self) -> Any:
        if "advance" not in self._made:
            planned = self.bundle.program
            self.program, failures = cache.once(
                (planned, self.timeline[1:], self.settings), self._prove
            )
            self._made["advance"] = self._compile(loop.advance, self.program, self.advance_likes())
            on_cpu = self.settings.device.platform == "cpu"
            options = compat.rejected_options(planned.style) if on_cpu else []
            self.fallbacks = [*failures, *(f"XLA rejected the option {name}" for name in options)]
        return self._made["advance"]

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
        return cache.compiled(loop.draw, spec, (self._seeds_like, np.int32(0)), self.settings)

    @property
    def working_bytes(self) -> int:
        """The most that one call needs, beside the constants that all calls share."""
        analyses = [compiled.memory_analysis() for compiled in (self.begin, self.advance)]
        most = max(each.temp_size_in_bytes + each.output_size_in_bytes for each in analyses)
        return most + size_in_bytes(jax.tree.leaves(self.program.run_like()))

    def rows(self, first_row: int) -> list[Rows]:
        """A block's swept values. Rows past a group's last repeat that one."""
        found = []
        for group in self.bundle.groups:
            rows = np.arange(first_row, first_row + self.program.block.rows)
            members, configs = np.divmod(np.minimum(rows, group.rows - 1), len(group.configs))
            arguments = [column[members] for column in group.problems.arguments]
            found.append(Rows(arguments, [column[configs] for column in group.hypers]))
        return found

    def advance_likes(self) -> tuple[Any, ...]:
        """Arguments, or their stand-ins, with the shapes that `advance` takes."""
        segments, seeds = self.timeline.segments, [self._seeds_like] * self.program.scores_with_seed
        time = Slice(np.int32(0), np.zeros(segments, np.int32), np.zeros(segments, bool))
        return self._given, self.rows(0), self.program.run_like(), seeds, self._draws_like, time

    @property
    def _seeds_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.program.block.seeds, 2), np.uint32)

    @property
    def _draws_like(self) -> Draws:
        return draws_like(self.program.needs, self.timeline.length, self.program.block.seeds)

    def _compiled(self, function: Any, *likes: Any) -> Any:
        if function not in self._made:
            arguments = self._given, self.rows(0), *likes
            self._made[function] = self._compile(function, self.bundle.program, arguments)
        return self._made[function]

    def _compile(self, function: Any, program: Program, arguments: tuple[Any, ...]) -> Any:
        return cache.compiled(function, program, arguments, self.settings, program.style)

    def _prove(self) -> tuple[Program, tuple[str, ...]]:
        """Both fast loops rest on experimental parts of JAX, whose failure may only cost speed."""
        planned = self.bundle.program
        plain = planned._replace(kernel=(), one_function=False)
        if planned == plain:
            return planned, ()
        try:
            fast = self._compile(loop.advance, planned, self.advance_likes())
            if planned.kernel:
                self._compare(fast, plain._replace(unroll=1, stride=None))
        except Exception as error:
            _LOG.info("Taking the slower path, since the kernel failed: %s", error)
            kind = "GPU kernel" if planned.kernel else "loop as one function"
            return plain, (f"The {kind} failed with {type(error).__name__}",)
        return planned, ()

    def _compare(self, fast: Any, plain: Program) -> None:
        """Raise unless the GPU kernel and XLA agree on the first block's first two steps."""
        slow = self._compile(loop.advance, plain, self.advance_likes())
        segments, seeds = (
            np.arange(self.timeline.segments, dtype=np.int32),
            _random.seed_keys(range(plain.block.seeds)),
        )
        time = Slice(np.int32(0), np.minimum(segments, min(2, self.timeline.length)), segments < 3)
        given = self.constants, self.rows(0)
        with self.settings.applied():
            runs = self.begin(*given, seeds, np.ones((len(plain.parts), *plain.block.axes), bool))
            drawn = self.draw(seeds, time.first)
            found, expected = (
                jax.tree.leaves(f(*given, runs, [], drawn, time)) for f in (fast, slow)
            )
        for a, b in zip(found, expected, strict=True):
            if np.isclose(a, b, rtol=1e-2, atol=1e-5, equal_nan=True).mean() < 0.99:
                raise ArithmeticError("Its first steps differ from XLA's.")
