"""`race`: check, trace, plan, run and label."""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrace import _options
from jaxrace._engine import compat, cost, machine
from jaxrace._engine.cache import Settings
from jaxrace._engine.digest import digest
from jaxrace._engine.execute import Execution
from jaxrace._engine.hosts import Hosts, all_processes
from jaxrace._progress import Progress
from jaxrace._race.interrupt import Interrupted, RunFailed, largest_block
from jaxrace._race.schedule import Resources, resources, schedule
from jaxrace._race.setup import Setup, result_bytes, set_up

if TYPE_CHECKING:
    from jaxrace._result.checkpoint import Folder
    from jaxrace._result.result import Result

# Labelling a result and reading it need memory too.
_SHARE_FOR_RESULT = 0.6


def race(
    problem: Any,
    entries: Any,
    *,
    steps: int,
    seeds: Any = 1,
    record: Any = None,
    keep: str | None = None,
    target: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    devices: Any = None,
    progress: bool | Callable[[float], Any] | None = None,
) -> "Result":
    """Run every configuration of every entry on every seed.

    Args:
        problem: A `Problem`; or a sweep over a problem's factory, or a dict of problems and such
            sweeps, which add a `problem` dimension.
        entries: A dict of names to optax transformations or sweeps; or one alone.
        steps: How many updates each run makes.
        seeds: A count, or a list of seeds. On one seed, all entries meet the same start, noise
            and batches.
        record: How many evenly spaced steps to record after step 0, a list of steps, or "all".
            The first and last are always recorded. By default a small race on a function records
            all, and any other 100; on data, fewer where scoring would cost more than training.
        keep: Which parameters to keep: "path" (at each recorded step), "final" or "none". By
            default a small race on a function keeps paths, and any other nothing.
        target: Also find the first step at which the loss (the validation loss, if there is one)
            is at most this.
        checkpoint: A folder in which work is stored as it goes. The same call resumes it.
        memory: The most working memory to use on a device, as bytes or as text such as "2GB". By
            default, half of what the device has.
        devices: Some of `jax.devices()`, or a count. By default all, in every process.
        progress: Whether to show a bar. By default, after two seconds in a terminal or notebook.
            A function is called with the share that is done.

    Raises:
        Interrupted: On Ctrl-C. Its `result` holds the runs that had finished.
        jax.errors.JaxRuntimeError: If a callback raised in some runs. It has a `result` too.

    Example:
        >>> import jaxrace
        >>> rates = jaxrace.sweep(jaxrace.sgd, learning_rate=[0.01, 0.05, 0.2])
        >>> result = jaxrace.race(jaxrace.problems.bowl(), {"SGD": rates}, steps=50)
        >>> result.best("SGD")
        {'learning_rate': 0.05}
    """
    compat.warn_of_debuggers()
    with compat.plain_settings():
        asked = problem, entries, steps, seeds, record, keep, target
        return _race(asked, checkpoint, memory, devices, progress)


def _race(asked: Any, checkpoint: Any, memory: Any, devices: Any, progress: Any) -> "Result":
    memory = None if memory is None else _options.as_bytes(memory)
    local, is_shared = _options.as_devices(devices)
    settings = [Settings.current(device) for device in local]
    hosts = all_processes() if is_shared else Hosts()
    in_memory = int(_SHARE_FOR_RESULT * machine.host_memory())
    room = in_memory if checkpoint is None else max(in_memory, _disk_room(checkpoint))
    setup = set_up(room, *asked)
    _refuse_unlike_hosts(setup, settings[0], hosts)
    folder = None if checkpoint is None else _open_folder(checkpoint, setup, settings[0])

    here = resources(settings, memory, hosts)
    planned_for = _planned_for(folder, here, hosts)
    setup.refuse_infinite_starts(settings[0])
    execution, at_once = schedule(setup, planned_for, settings, hosts)
    # Workers follow this machine, which need not be the one that the plan was made for.
    workers = max(1, here.workers // hosts.size * min(at_once, here.sharers) // here.sharers)

    spills = result_bytes(setup.stored, setup.runs) > min(in_memory, memory or in_memory)
    zeros: Any = np.zeros
    if folder is not None:
        folder.claim(list(planned_for))
        zeros = folder.spill if spills else zeros
    arrays = {name: zeros(setup.runs + x.shape, x.dtype) for name, x in setup.stored.items()}

    def label(kept: Any = None) -> "Result":
        from jaxrace._race import labels

        return labels.label(setup, arrays, execution, settings[0], kept, whole=spills)

    def finished_runs() -> "Result | None":
        kept = largest_block(execution.finished_places(), setup.runs)
        return None if kept is None else label(kept)

    try:
        with Progress(progress, "Racing") as report:
            _run(execution, arrays, workers, hosts, folder, report)
            if execution.failures:
                *run, error = min(execution.failures, key=lambda failure: failure[:3])
                count = len(execution.failures)
                raise RunFailed(setup.describe(*run), count, error, finished_runs) from error
            report(1.0)
    except KeyboardInterrupt:
        raise Interrupted(finished_runs) from None
    finally:
        execution.release()
    result = label()
    if folder is not None and spills:
        folder.publish(result.data, list(arrays))
    return result


def _run(
    execution: Execution,
    arrays: dict[str, np.ndarray],
    workers: int,
    hosts: Hosts,
    folder: "Folder | None",
    report: Progress,
) -> None:
    mine = hosts.share(len(execution.jobs))
    if folder is None:
        execution.run(mine, arrays, workers, report)
    else:
        from jaxrace._race.journal import Journal

        def poll(share: float) -> None:
            journal.poll()
            report(share)

        journal = Journal(folder, execution, arrays)
        journal.restore(mine)
        try:
            execution.run(mine, arrays, workers, poll, journal)
        except BaseException:
            with contextlib.suppress(OSError):  # The first error is the one to report.
                journal.flush()
            raise
        journal.flush()
    # A process that went on alone would leave the others waiting.
    if hosts.gather([len(execution.failures)]).any() and not execution.failures:
        raise RuntimeError("A run failed in another process, whose error names it.")
    if hosts.size > 1 and not execution.failures:
        place = execution.place
        hosts.exchange(
            [cost.size_in_bytes(place(job).likes(arrays)) for job in range(len(execution.jobs))],
            read=lambda job: place(job).read(arrays),
            write=lambda job, stored: place(job).restore(arrays, stored),
        )


def _disk_room(folder: Any) -> int:
    """A result on disk lies there twice: in the pieces that resume it, and as whole arrays."""
    path = Path(folder).expanduser().absolute()
    nearest = next(each for each in (path, *path.parents) if each.exists())
    held = sum(file.stat().st_size for file in path.glob("jaxrace-*.npz"))
    return (shutil.disk_usage(nearest).free + held) // 2


def _open_folder(path: Any, setup: Setup, settings: Settings) -> "Folder":
    from jaxrace._race.labels import versions
    from jaxrace._result.checkpoint import Folder

    identity = setup.identity(settings)
    for part, value in identity.items():
        if value is None:
            raise ValueError(
                f"checkpoint= cannot be used here: {part} calls Python code through a callback or "
                "a custom rule, so a later call could not tell whether that code had changed."
            )
    software = f"{versions()} on {settings.device.device_kind}"
    return Folder(
        path, {**{k: str(v) for k, v in identity.items()}, "the software or device": software}
    )


def _planned_for(folder: "Folder | None", here: Resources, hosts: Hosts) -> Resources:
    """A checkpoint resumes with the plan that it began with, whatever the machine is now."""
    stored = folder and folder.stored_settings()
    rows = hosts.gather([bool(stored), *(stored or here)[1:]])
    return Resources(here.platform, *rows[rows[:, 0].argmax(), 1:].tolist())


def _refuse_unlike_hosts(setup: Setup, settings: Settings, hosts: Hosts) -> None:
    if hosts.size > 1:
        word = int(str(digest(setup.identity(settings)))[:15], 16)
        if (hosts.gather([word]) != word).any():
            raise ValueError(
                "Under jax.distributed every process must call race with the same arguments. For "
                "a race of this process alone, pass devices=jax.local_devices()."
            )
