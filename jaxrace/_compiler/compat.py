"""JAX's settings, XLA's flags and the experimental calls, but for Pallas in `mosaic`.

Each has a test in test_compat.py, or in test_devices_and_hosts.py.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

# How a CPU program is compiled: unoptimised, if it will hardly run; for one core, if the others
# have jobs of their own; or with large operations shared among all cores. The last is for one core
# too, with every barrier kept.
Style = Literal["hasty", "one core", "all cores", "runs last"]

# Only lone products go to XLA's kernel library, for the reason in `_safe_sums`. XLA's own loops are
# also faster on small sums.
SAFE_SUMS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
_TUNED = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,  # compiles sooner than 3, and runs as fast
    **SAFE_SUMS,
}
_NO_THREADS = {"xla_cpu_multi_thread_eigen": False}
_SHARING, _JOINING = "cpu-parallel-task-assigner", "small-while-loop-hoisting"
# Older releases drop barriers before they fuse, and cannot make one function of a loop with any.
_AGAINST_BARRIERS = ("cse_barrier_expander", _JOINING) if jax.__version_info__ < (0, 12) else ()


def _on_one_core(*without: str) -> dict[str, Any]:
    return {**_TUNED, **_NO_THREADS, "xla_disable_hlo_passes": ",".join([_SHARING, *without])}


OPTIONS: dict[str, dict[str, Any]] = {  # by style, or by accelerator
    "hasty": {"xla_backend_optimization_level": 0, **SAFE_SUMS, **_NO_THREADS},
    "all cores": _TUNED,
    "one core": _on_one_core(),
    "runs last": _on_one_core(*_AGAINST_BARRIERS),
    # Otherwise XLA chooses kernels by timing them, and adds in the order that threads arrive.
    "gpu": {"xla_gpu_deterministic_ops": True},
}

# These settings only check or forbid things. None changes a number, so a race can set them aside.
_CHECKS: dict[str, Any] = {
    "check_tracer_leaks": False,
    "debug_infs": False,
    "debug_key_reuse": False,
    "debug_nans": False,
    "disable_jit": False,
    "legacy_prng_key": "allow",
    "numpy_dtype_promotion": "standard",
    "numpy_rank_promotion": "allow",
    "transfer_guard": "allow",
}
_DEBUGGERS = "debug_infs", "debug_nans", "disable_jit"

_rejected: set[str] = set()


@contextlib.contextmanager
def plain_settings() -> Iterator[None]:
    """Without JAX's optional checks, and without a mesh, since a run never spans devices."""
    with contextlib.ExitStack() as stack:
        for name, value in _CHECKS.items():
            stack.enter_context(getattr(jax, name)(value))
        if not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.set_mesh(None))
        yield


def warn_of_debuggers() -> None:
    if wanted := [name for name in _DEBUGGERS if getattr(jax.config, f"jax_{name}")]:
        warnings.warn(
            f"A race is always compiled, and records a NaN as a divergence, so it ignores "
            f"{' and '.join(wanted)}. To debug, call jaxrace.run(problem, optimizer, key, "
            "steps=...), which obeys them.",
            stacklevel=3,
        )


def compile_as(lowered: jax.stages.Lowered, style: str) -> jax.stages.Compiled:
    """XLA's options come and go. One that has gone costs only its own share of the speed."""
    options = {name: x for name, x in OPTIONS.get(style, {}).items() if name not in _rejected}
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError:
        rejected = {name for name, x in options.items() if not _is_accepted(name, x)}
        if not rejected:
            raise
    _rejected.update(rejected)
    return compile_as(lowered, style)


def _is_accepted(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda x: x).lower(0).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def rejected_options(style: str) -> list[str]:
    return sorted(_rejected.intersection(OPTIONS.get(style, ())))


def on_one_device(device: Any) -> jax.sharding.Sharding:
    """JAX 0.12 deprecates the class for the function."""
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device)


def as_one_function(function: Callable[..., Any], *inputs: Any) -> tuple[Any, Any]:
    """Call `function`, and have XLA compile it whole instead of dispatching each operation.

    XLA aborts the process if an argument of such a call goes unused. So the second result holds
    an element of each, and the program must return it.
    """

    def kernel(*inputs: Any) -> tuple[Any, Any]:
        used = [lax.slice(x, [0] * x.ndim, [1] * x.ndim) for x in jax.tree.leaves(inputs)]
        return function(*inputs), used

    return set_xla_metadata(jax.jit(kernel)(*inputs), xla_cpu_small_call="true", inlineable="false")


def trace_context(key: Hashable) -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX reuses only the traces that were made under the same key."""
    return _contexts()(key)


@functools.cache
def _contexts() -> Any:
    return jax.make_user_context(default_value=0)


def gather_from_all_processes(array: Any) -> Any:
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(array)
