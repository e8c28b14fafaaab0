"""A heat's constants and compiled functions on one device, each made at its first use."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrace._engine import cache, compat, cost, draws, program, stages
from jaxrace._engine.cache import Settings
from jaxrace._engine.jobs import Heat
from jaxrace._engine.program import Constants, Draws, Program, Rows, Slice
from jaxrace._engine.timeline import Timeline

_LOG = logging.getLogger("jaxrace")


class Store:
    """Constants on devices, so that all of a race's programs share one copy of its data."""

    def __init__(self) -> None:
        self._placed: dict[tuple[int, Settings], jax.Array] = {}
        self._lock = threading.Lock()

    def on(self, settings: Settings, array: Any) -> jax.Array:
        with self._lock, settings.applied():
            if (key := (id(array), settings)) not in self._placed:
                self._placed[key] = jax.device_put(array, settings.device)
            return self._placed[key]

    def clear(self) -> None:
        self._placed.clear()


class Programs:
    STAGES = ("advance", "begin", "draw")  # those that every race needs, slowest first

    def __init__(
        self, heat: Heat, timeline: Timeline, target: Any, settings: Settings, store: "Store"
    ) -> None:
        self.heat, self.timeline, self._settings, self._store = heat, timeline, settings, store
        self._made: dict[Any, Any] = {}
        self.chosen: Program | None = None
        self._failure: str | None = None
        course, runners = heat.course, heat.runners
        self._given = Constants(
            start=course.start.constants,
            gradient=course.gradient.constants,
            scores=course.scores.constants,
            begins=[runner.begin.constants for runner in runners],
            steps=[runner.step.constants for runner in runners],
            points=[runner.point.constants for runner in runners],
            target=None if target is None else np.asarray(target, course.loss.dtype),
        )

    @functools.cached_property
    def constants(self) -> Constants:
        return jax.tree.map(lambda x: self._store.on(self._settings, x), self._given)

    @property
    def advance(self) -> Any:
        return self._compiled(stages.advance, self._advance_likes, self.program)

    @property
    def program(self) -> Program:
        """The planned program; or, if its fast path fails here, one that does without."""
        if self.chosen is None:
            key = self.heat.program, self.timeline[1:], self._settings
            self.chosen, self._failure = cache.once(key, self._proven_program)
        return self.chosen

    @property
    def fallbacks(self) -> list[str]:
        """The tuning that was planned and could not be used here."""
        on_cpu = self.chosen and self._settings.device.platform == "cpu"
        options = compat.rejected_options(self.heat.program.style) if on_cpu else []
        failures = [self._failure] if self._failure else []
        return [*failures, *(f"XLA rejected the option {name}" for name in options)]

    def release(self) -> None:
        """Let go of the constants on the device. They are placed again if they are needed."""
        self.__dict__.pop("constants", None)

    @property
    def begin(self) -> Any:
        runs = len(self.heat.runners), *self.heat.program.block.shape
        return self._compiled(stages.begin, lambda: (self._keys, jax.ShapeDtypeStruct(runs, bool)))

    @property
    def finish(self) -> Any:
        return self._compiled(stages.finish, lambda: (program.carry_like(self.heat.program),))

    @property
    def squared_gradient(self) -> Any:
        def likes() -> tuple[Any, ...]:
            carry, drawn, _ = self._advance_likes()
            return carry, drawn.batch

        return self._compiled(stages.squared_gradient, likes)

    @property
    def draw(self) -> Any:
        needs = self.heat.course.needs
        if needs == draws.Needs():
            return lambda keys, first: ([], [])
        spec, likes = (needs, self.timeline.length), (self._keys, np.int32(0))
        return cache.compiled(stages.draw, spec, likes, self._settings)

    @property
    def working_bytes(self) -> int:
        """The most that one call needs, beside the constants that all calls share."""
        carry = cost.size_in_bytes(jax.tree.leaves(program.carry_like(self.heat.program)))
        analyses = [compiled.memory_analysis() for compiled in (self.begin, self.advance)]
        return carry + max(a.temp_size_in_bytes + a.output_size_in_bytes for a in analyses)

    def replayed(self, first: int) -> list[list[np.ndarray]]:
        """Each part's recorded noise, if any, for the slice of time that starts at `first`."""
        like, runners = self.heat.course.noise, self.heat.runners
        if like is None or self.heat.course.replay is None:
            return [[] for _ in runners]
        rows = np.arange(first, first + self.timeline.length)
        recordings: Any = (runner.replayed for runner in runners)
        return [[np.take(x, rows, 0, mode="clip").astype(like.dtype)] for x in recordings]

    def rows(self, first_row: int) -> Rows:
        """A block's arguments. Rows past a runner's last repeat that one."""
        runners = self.heat.runners
        members, configs = zip(*self.heat.members(first_row, padded=True), strict=True)
        return Rows(
            [column[np.array(members)] for column in self.heat.course.arguments],
            [[x[chosen] for x in r.hypers] for r, chosen in zip(runners, configs, strict=True)],
        )

    @property
    def _keys(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.heat.program.block.seeds, 2), np.uint32)

    def advance_arguments(self) -> tuple[Any, ...]:
        """Arguments, or their stand-ins, with the shapes that `advance` takes."""
        return self._given, self.rows(0), *self._advance_likes()

    def _advance_likes(self) -> tuple[Any, ...]:
        heat, (_, length, segments, _) = self.heat, self.timeline
        drawn = program.draws_like(heat.course.needs, length, heat.program.block.seeds)
        time = Slice(np.int32(0), np.zeros(segments, np.int32), np.zeros(segments, bool))
        return program.carry_like(heat.program), Draws(*drawn, self.replayed(0)), time

    def _compiled(
        self, function: Any, likes: Callable[[], tuple[Any, ...]], static: Program | None = None
    ) -> Any:
        if (key := (function, id(static))) not in self._made:
            arguments = self._given, self.rows(0), *likes()
            static = static or self.heat.program
            self._made[key] = self._compile(function, static, arguments)
        return self._made[key]

    def _compile(self, function: Any, static: Program, arguments: tuple[Any, ...]) -> Any:
        return cache.compiled(function, static, arguments, self._settings, static.style)

    def _proven_program(self) -> tuple[Program, str | None]:
        """Both kernels rest on experimental parts of JAX, whose failure may only cost speed."""
        planned = self.heat.program
        plain = planned._replace(fused=(), one_kernel=False)
        if planned == plain:
            return planned, None
        try:
            fast = self._compile(stages.advance, planned, self.advance_arguments())
            if planned.fused:
                self._compare(fast, plain._replace(unroll=1, stride=None))
        except Exception as error:
            _LOG.info("Taking the slower path, since the kernel failed: %s", error)
            kind = "GPU kernel" if planned.fused else "loop as one function"
            return plain, f"The {kind} failed with {type(error).__name__}"
        return planned, None

    def _compare(self, fast: Any, plain: Program) -> None:
        """Raise unless the GPU kernel and XLA agree on the first block's first two steps."""
        slow = self._compile(stages.advance, plain, self.advance_arguments())
        block, segments = plain.block, np.arange(self.timeline.segments, dtype=np.int32)
        keys, real = (
            draws.seed_keys(range(block.seeds)),
            np.ones((len(plain.parts), *block.shape), bool),
        )
        time = Slice(np.int32(0), np.minimum(segments, min(2, self.timeline.length)), segments < 3)
        with self._settings.applied():
            carry = self.begin(self.constants, self.rows(0), keys, real)
            batch, noise = self.draw(keys, time.first)
            drawn = Draws(batch, noise, self.replayed(0))
            found, expected = (
                f(self.constants, self.rows(0), carry, drawn, time) for f in (fast, slow)
            )
        for a, b in zip(
            *(jax.tree.leaves((x[0][:3], x[1].scores)) for x in (found, expected)), strict=True
        ):
            if np.isclose(a, b, rtol=1e-2, atol=1e-5, equal_nan=True).mean() < 0.99:
                raise ArithmeticError("Its first steps differ from XLA's.")
