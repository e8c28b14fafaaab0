"""What this machine offers: cores and memory."""

import contextlib
import functools
import importlib
import math
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import jax
import psutil
import threadpoolctl

# For a card that does not say how much it has. Few that JAX supports have less.
_SMALL_CARD = 4 << 30
_JAXS_SHARE = 0.75  # of a card's memory, which its default allocator takes
_BLAS_LIMIT = threading.Lock()
_PROCESS = Path("/proc/self")
# In cgroup v2 a process is killed above the first, and stalled above the second. The third is v1's.
_MEMORY_FILES = "memory.max", "memory.high", "memory.limit_in_bytes"


class Machine(NamedTuple):
    """What a plan is made for. A checkpoint keeps the numbers, to resume with the same plan."""

    platform: str
    has_kernel: bool  # whether the GPU kernel can run here
    workers: int  # cores or accelerators, in all processes
    sharers: int  # how many of them share one memory
    memory: int  # bytes of that memory


class _Limits(NamedTuple):
    cores: int
    memory: int


def resources(devices: Sequence[Any], memory: int | None) -> tuple[int, int, int]:
    """The workers, sharers and memory of this process."""
    is_cpu, available = devices[0].platform == "cpu", device_memory(devices[0])
    workers, sharers = (cores(), cores()) if is_cpu else (len(devices), 1)
    if memory is None:
        return workers, sharers, (available or _SMALL_CARD) // 2
    return workers, sharers, min(memory, available or memory)


def cores() -> int:
    process, most = psutil.Process(), _limits(_PROCESS).cores
    # macOS has no affinity.
    return min(most, len(process.cpu_affinity())) if hasattr(process, "cpu_affinity") else most


def host_memory() -> int:
    """Bytes of memory in all, not those free now, which would make plans differ between calls."""
    return _limits(_PROCESS).memory


def device_memory(device: Any) -> int | None:
    """The bytes that JAX may use there, if that can be known."""
    if device.platform == "cpu":
        return host_memory()
    statistics = (can_run(device) and device.memory_stats()) or {}
    whole = getattr(device, "device_memory_bytes_limit", 0)
    return statistics.get("bytes_limit") or int(whole * _JAXS_SHARE) or None


def can_run(device: Any) -> bool:
    """False for a device that only describes a card, to compile for."""
    try:
        device.memory_stats()
    except jax.errors.JaxRuntimeError as error:
        return "addressable" not in str(error)
    return True


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """For when each core has a job: BLAS's own threads halve the speed of a 64 × 64 `eigh` then.

    The limit is the process's, and threadpoolctl lets only the thread that set it lift it. So a
    race that overlaps another leaves it to that one.
    """
    with contextlib.ExitStack() as stack:
        if _BLAS_LIMIT.acquire(blocking=False):
            stack.callback(_BLAS_LIMIT.release)
            stack.enter_context(_blas_libraries().limit(limits=1, user_api="blas"))
        yield


@functools.cache
def _blas_libraries() -> Any:
    importlib.import_module("scipy.linalg")  # whose LAPACK jaxlib calls
    return threadpoolctl.ThreadpoolController()


@functools.cache
def _limits(process: Path) -> _Limits:
    """The hardware's size, or the tightest limit that a container or a scheduler has set."""
    cores, memory = [psutil.cpu_count() or 1], [psutil.virtual_memory().total]
    for group in _control_groups(process):
        memory += _numbers(group, *_MEMORY_FILES)
        # No limit is written as "max" in v2 and -1 in v1, which leaves only the period.
        share = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(share) == 2:
            cores.append(math.ceil(share[0] / share[1]))
    return _Limits(min(cores), min(memory))


def _control_groups(process: Path) -> Iterator[Path]:
    """The folders of the process's cgroups and of their ancestors, whose limits bind it too.

    The formats are those of the manual pages cgroups(7) and proc_pid_mountinfo(5).
    """
    paths: dict[str, PurePosixPath] = {}  # by v1 controller, and under "" for v2
    for line in _read(process / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(group))
    for line in _read(process / "mountinfo").splitlines():
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        if filesystem[0] not in ("cgroup", "cgroup2"):
            continue
        root, folder = mount[3], Path(mount[4])
        controllers_here = [""] if filesystem[0] == "cgroup2" else filesystem[-1].split(",")
        for path in {paths[name] for name in controllers_here if name in paths}:
            # A container may see only its own part of the hierarchy, from `root` down.
            within = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            yield from (folder / part for part in (within, *within.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    words = (word for name in names for word in _read(folder / name).split())
    return [int(word) for word in words if word.isdigit()]


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:  # another system, or the other version of cgroups
        return ""
