"""`race`: check and trace, plan, run, and label."""

import contextlib
import math
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import jax
import numpy as np

import jaxrace
from jaxrace import _options
from jaxrace._budgets import Steps
from jaxrace._compiler import compat, kernel
from jaxrace._compiler.cache import Settings
from jaxrace._compiler.digest import digest
from jaxrace._compiler.watch import Watch
from jaxrace._forms import size_in_bytes
from jaxrace._progress import Progress
from jaxrace._runtime import machine, outputs, saved
from jaxrace._runtime.execute import Execution
from jaxrace._runtime.hosts import Hosts, Meetings, all_processes
from jaxrace._runtime.machine import Machine
from jaxrace._runtime.memory import fit
from jaxrace._runtime.plan import Job, steering
from jaxrace._runtime.source import Source
from jaxrace._runtime.unfinished import Interrupted, RunFailed, largest_block
from jaxrace._setup import Setup, set_up
from jaxrace._sweep import Sweep
from jaxrace.problems import Problem

if TYPE_CHECKING:
    import xarray as xr

    from jaxrace._result.folder import Folder
    from jaxrace._result.result import Result

Keep: TypeAlias = Literal["path", "final", "state", "none"]
Aim: TypeAlias = float | tuple[str, float]

# Labelling a result and reading it need memory too.
_SHARE_FOR_RESULT = 0.6


def race(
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
) -> "Result":
    """Run every configuration of every entry on every seed.

    Args:
        problem: A `Problem`; or a sweep over a problem's factory, or a dict of problems and such
            sweeps, which add a `problem` dimension.
        entries: A dict of names to optax transformations or sweeps; or one alone. On a problem
            made by `Problem.from_step`, an entry is whatever its functions take.
        steps: How many updates each run makes, those before `resume` included. Or a dict of
            those by entry; or a function of any swept arguments, by name. By default the
            problem's own `steps`. A run is ranked at its own last step.
        seeds: A count, or a list of seeds. On one seed, all entries meet the same start, noise
            and batches.
        record: How many evenly spaced steps to record after step 0, a list of steps, or "all".
            The first and last are always recorded. By default a small race on a function records
            all, and any other 100, or fewer where scoring would cost more than training.
        keep: The parameters at each recorded step ("path"), the "final" ones, or "none". "state"
            keeps the final ones and all that `resume` needs; `("path", "state")` keeps both. By
            default a small race without data keeps paths, and any other nothing.
        target: Also find the first step at which the score that ranks (the validation loss, if
            there is one, or else the loss) is at least as good as this. A pair such as
            `("grad_norm", 1e-6)` names another metric, and a dict gives one for each problem.
        stop: Whether a run ends at its target, and keeps its last values.
        watch: A function that gives a dict of numbers or small arrays to record. Its argument has
            the `step`, `params`, `grads`, `updates`, `opt_state` and `loss` of the step that led
            to a record point; or under `Problem.from_step`, the `step` and `state`.
        resume: A result that kept its state. Each run goes on from the one there with the same
            entry name, seed, and values of the arguments that both have.
        checkpoint: A folder in which work is stored as it goes. The same call resumes it, and
            `jaxrace.load` opens it at any time.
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
        return planned.run(progress)


def prepare(
    problem: object,
    entries: object,
    checkpoint: object,
    memory: object,
    devices: object,
    **options: Any,
) -> "Race":
    """Check, trace and plan the arguments of `race`."""
    limit = None if memory is None else _options.as_bytes(memory)
    local, is_shared = _options.as_devices(devices)
    in_memory = int(_SHARE_FOR_RESULT * machine.host_memory())
    room = in_memory if checkpoint is None else max(in_memory, _disk_room(checkpoint))
    setup = set_up(problem, entries, room=room, **options)
    spills = checkpoint is not None and setup.result_bytes > min(in_memory, limit or in_memory)
    return Race(setup, local, limit, all_processes() if is_shared else Hosts(), checkpoint, spills)


class Race:
    """A setup, planned for this machine."""

    def __init__(
        self,
        setup: Setup,
        devices: list[jax.Device],
        memory: int | None,
        hosts: Hosts,
        checkpoint: Any,
        spills: bool,
    ) -> None:
        self._spills = spills
        self.setup, self.hosts, field, trunk = setup, hosts, setup.field, setup.trunk
        settings = [Settings.current(device) for device in devices]
        self._settings, self.device = settings[0], devices[0]
        _refuse_unlike_hosts(setup, settings[0], hosts)
        self._folder = None if checkpoint is None else _open_folder(checkpoint, setup, settings[0])
        here = _this_machine(settings, memory, hosts)
        self._machine = _planned_for(self._folder, here, hosts)

        def execute(jobs: list[Job]) -> Execution:
            return Execution(jobs, field.seeds, settings, hosts.size)

        self.execution, at_once = fit(setup.requests(), self._machine, hosts, execute)
        self.execution.earlier = self._starts = trunk.earlier if trunk else None
        # Workers follow this machine, which need not be the one that the plan was made for.
        self._workers = max(1, min(at_once, here.sharers) if here.platform == "cpu" else at_once)

    def run(self, progress: Any) -> "Result":
        if not machine.can_run(self.device):
            raise ValueError("These devices can only be compiled for. Pass them to jaxrace.plan.")
        self.setup.field.refuse_infinite_starts(self._settings)
        setup, execution, folder, runs = (
            self.setup,
            self.execution,
            self._folder,
            self.setup.field.runs,
        )
        zeros: Any = np.zeros
        if folder is not None:
            folder.claim(self._machine._asdict())
            folder.describe(self._labels(None), setup.outputs)
            zeros = folder.spill if self._spills else zeros
        arrays = {x.name: zeros(runs + x.shape, x.dtype) for x in setup.outputs}
        setup.prefill(arrays)

        def finished_runs() -> "Result | None":
            kept = largest_block(execution.finished_places(), runs)
            return None if kept is None else self._result(self._labels(arrays), arrays, kept)

        try:
            with Progress(progress, "Racing") as report:
                self._run_own_jobs(arrays, report)
                if execution.failures:
                    *run, error = min(execution.failures, key=lambda failure: failure[:3])
                    count = len(execution.failures)
                    raise RunFailed(
                        setup.field.describe(*run), count, error, finished_runs
                    ) from error
                self._exchange(arrays)
                report(1.0)
        except KeyboardInterrupt:
            raise Interrupted(finished_runs) from None
        finally:
            execution.release()
        result = self._result(labels := self._labels(arrays), arrays, None)
        if folder is not None:
            folder.describe(labels, setup.outputs)
            if self._spills:
                folder.publish(result.data, list(arrays))
        return result

    def _run_own_jobs(self, arrays: outputs.Arrays, report: Progress) -> None:
        execution, mine = self.execution, self.hosts.share(len(self.execution.jobs))
        meetings = Meetings(self.hosts, steering.get().meeting_seconds)
        duties = [meetings.attend_if_due]

        def poll(share: float) -> None:
            for duty in duties:
                duty()
            report(share)

        if self._folder is None:
            execution.run(mine, arrays, self._workers, poll)
        else:
            from jaxrace._runtime.checkpoint import Checkpoint

            checkpoint = Checkpoint(self._folder, execution, arrays)
            duties.append(checkpoint.poll)
            try:
                execution.run(mine, arrays, self._workers, poll, checkpoint.offer)
            except BaseException:
                with contextlib.suppress(OSError):  # The first error is the one to report.
                    checkpoint.flush()
                raise
            checkpoint.flush()
        # A process that went on alone would leave the others waiting.
        if meetings.finish(len(execution.failures)) and not execution.failures:
            raise RuntimeError("A run failed in another process, whose error names it.")

    def _exchange(self, arrays: outputs.Arrays) -> None:
        """Give every process the runs of all."""
        if self.hosts.size == 1:
            return
        places, declared = (
            list(map(self.execution.place, self.execution.jobs)),
            self.setup.outputs,
        )

        def read(job: int) -> np.ndarray:
            own = [places[job].read(arrays[output.name]) for output in declared]
            return saved.to_bytes(own, places[job].shape).ravel()

        def write(job: int, stored: np.ndarray) -> None:
            own = saved.from_bytes(stored.reshape(*places[job].shape, -1), declared)
            for output, values in zip(declared, own, strict=True):
                places[job].write(arrays[output.name], values)

        sizes = [math.prod(place.shape) * size_in_bytes(declared) for place in places]
        self.hosts.exchange(sizes, read, write)

    def _labels(self, arrays: outputs.Arrays | None) -> "xr.Dataset":
        execution, setup = self.execution, self.setup
        is_deterministic = all(job.stands_for_all_seeds for job in execution.jobs)
        # Only running several seeds can show that a callback draws nothing.
        if arrays and not (is_deterministic or any(x.draws_anything for x in setup.field.groups)):
            scores = arrays[setup.outputs[0].name]
            is_deterministic = scores.shape[2] > 1 and bool((scores == scores[:, :, :1]).all())
        return setup.labels(
            deterministic=is_deterministic,
            path="+".join(sorted({each.path for each in execution.programs().values()})),
            fallbacks=execution.fallbacks() or None,
            device=self.device.device_kind,
        )

    def _result(
        self, labels: "xr.Dataset", arrays: outputs.Arrays, kept: Sequence[np.ndarray] | None
    ) -> "Result":
        """Of the whole race, or of just the `kept` positions of its problems, configs and seeds."""
        from jaxrace._result.outputs import with_variables
        from jaxrace._result.result import Result

        field, data = self.setup.field, with_variables(labels, self.setup.outputs, arrays)
        if kept is not None:
            chosen: dict[str, Any] = dict(zip(("problem", "config", "seed"), kept, strict=True))
            data = data.isel(chosen, missing_dims="ignore")
        self.execution.earlier = None
        source = Source(field.groups, self.execution, self._settings, self._starts, kept)
        return Result(data, entries=field.entries, source=source)


def _this_machine(settings: Sequence[Settings], memory: int | None, hosts: Hosts) -> Machine:
    """The least that any host has, so that all make the same plan."""
    own = machine.resources([each.device for each in settings], memory)
    platform, has_kernel = steering.get().platform, steering.get().has_kernel
    has_kernel = kernel.runs_on(settings[0]) if has_kernel is None else has_kernel
    if platform:  # Each device stands for an accelerator.
        own = len(settings), 1, own[2]
    *sizes, has_kernel = hosts.gather([*own, has_kernel]).min(axis=0).tolist()
    platform = platform or settings[0].device.platform
    return Machine(platform, bool(has_kernel), sizes[0] * hosts.size, *sizes[1:])


def _planned_for(folder: "Folder | None", here: Machine, hosts: Hosts) -> Machine:
    """On its own platform a checkpoint keeps the plan that it began with, and so the same bits."""
    stored = (folder and folder.stored_settings()) or {}
    is_kept, sizes = stored.get("platform") == here.platform, ("workers", "sharers", "memory")
    rows = hosts.gather([is_kept, *((stored if is_kept else here._asdict())[x] for x in sizes)])
    return here._replace(**dict(zip(sizes, rows[rows[:, 0].argmax(), 1:].tolist(), strict=True)))


def _disk_room(folder: Any) -> int:
    """A result on disk lies there twice: in the pieces that resume it, and as whole arrays."""
    path = Path(folder).expanduser().absolute()
    nearest = next(each for each in (path, *path.parents) if each.exists())
    held = sum(file.stat().st_size for file in path.glob("jaxrace-*.npz"))
    return (shutil.disk_usage(nearest).free + held) // 2


def _open_folder(path: Any, setup: Setup, settings: Settings) -> "Folder":
    from jaxrace._result.folder import Folder

    identity = setup.identity(settings)
    for part, value in identity.items():
        if value is None:
            raise ValueError(
                f"checkpoint= cannot be used here: {part} calls Python code through a callback or "
                "a custom rule, so a later call could not tell whether that code had changed."
            )
    return Folder(path, {part: str(value) for part, value in identity.items()})


def _refuse_unlike_hosts(setup: Setup, settings: Settings, hosts: Hosts) -> None:
    if hosts.size == 1:
        return
    device, versions = settings.device, (jaxrace.__version__, jax.__version__)
    facts = {
        "call race with the same arguments": setup.identity(settings),
        f"have the same kind of device, and this one has {device.device_kind}": device.device_kind,
        f"have the same versions of jaxrace and JAX, and this one has {versions}": versions,
    }
    words = [int(str(digest(fact))[:15], 16) for fact in facts.values()]
    # Other versions may trace the same arguments otherwise, so that cause is named first.
    for demand, differs in reversed(
        [*zip(facts, np.ptp(hosts.gather(words), axis=0), strict=True)]
    ):
        if differs:
            raise ValueError(
                f"Under jax.distributed every process must {demand}. For a race of this process "
                "alone, pass devices=jax.local_devices()."
            )
