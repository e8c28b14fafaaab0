"""Compiled programs, kept by what they compute. Bounded, and safe to share between threads."""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend.core import subjaxprs

from jaxrace._compiler import compat, rewrite
from jaxrace._compiler.compat import Style
from jaxrace._compiler.graph import from_jaxpr

T = TypeVar("T")

CAPACITY = 256

_compiled: OrderedDict[Any, Future[Any]] = OrderedDict()
_lock = threading.Lock()
# Lowering holds Python's lock anyway. Taken in turns, the first program reaches XLA sooner.
_lowering = threading.RLock()


class Settings(NamedTuple):
    """JAX's per-thread settings that still matter once users' code has been traced."""

    x64: bool
    threefry_partitionable: bool
    device: Any

    @classmethod
    def current(cls, device: Any) -> "Settings":
        config: Any = jax.config
        return cls(config.jax_enable_x64, config.jax_threefry_partitionable, device)

    def style(self, on_cpu: Style) -> str:
        return on_cpu if self.device.platform == "cpu" else self.device.platform

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with (
            compat.plain_settings(),
            jax.enable_x64(self.x64),
            jax.threefry_partitionable(self.threefry_partitionable),
            jax.default_device(self.device),
        ):
            yield


def once(key: Any, make: Callable[[], T]) -> T:
    """What `make` gave for this key. Threads that ask together wait for the first."""
    with _lock:
        is_new = key not in _compiled
        future = _compiled.setdefault(key, Future())
        _compiled.move_to_end(key)
        while len(_compiled) > CAPACITY:
            _compiled.popitem(last=False)
    if is_new:
        try:
            future.set_result(make())
        except BaseException as error:
            with _lock:
                _compiled.pop(key, None)
            future.set_exception(error)
    return future.result()


def compiled(
    function: Callable[..., Any],
    static: Any,
    arguments: tuple[Any, ...],
    settings: Settings,
    style: Style = "one core",
    donated: tuple[int, ...] = (),
) -> jax.stages.Compiled:
    """`function(static, ...)`, compiled for arguments of these shapes."""
    leaves, structure = jax.tree.flatten(arguments)
    kinds = tuple((leaf.shape, leaf.dtype) for leaf in leaves)

    def compile_it() -> jax.stages.Compiled:
        with settings.applied():
            place, chosen = compat.on_one_device(settings.device), style
            likes = [jax.ShapeDtypeStruct(*kind, sharding=place) for kind in kinds]
            jit = functools.partial(jax.jit, out_shardings=place, donate_argnums=donated)
            with _lowering:
                stand_ins = jax.tree.unflatten(structure, likes)
                traced = jit(functools.partial(function, static)).trace(*stand_ins)
                if settings.device.platform == "cpu":
                    traced, chosen = _without_deadlocks(traced, stand_ins, jit, style)
                lowered = traced.lower()
            return compat.compile_as(lowered, settings.style(chosen))

    return once((function, static, structure, kinds, settings), compile_it)


def _without_deadlocks(traced: Any, likes: Any, jit: Any, style: Style) -> tuple[Any, Style]:
    """Keep LAPACK and FFT from waiting on XLA's pool of threads while they occupy one of them."""
    if not _uses(traced.jaxpr.jaxpr, {"fft", *rewrite.LAPACK}):
        return traced, style
    graph, constants = from_jaxpr(traced.jaxpr)
    if style == "all cores" and graph.has({"fft"}):
        style = "one core"
    if (safe := rewrite.rewritten(graph, rewrite.small_lapack_batches)) is graph:
        return traced, style

    def call(*arguments: Any) -> Any:
        results = safe(constants=constants, operands=jax.tree.leaves(arguments))["results"]
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)

    return jit(call).trace(*likes), style


def _uses(jaxpr: Any, primitives: set[str]) -> bool:
    is_used = any(eqn.primitive.name in primitives for eqn in jaxpr.eqns)
    return is_used or any(_uses(inner, primitives) for inner in subjaxprs(jaxpr))
