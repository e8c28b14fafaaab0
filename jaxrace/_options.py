"""From the arguments of `race`, as people type them, to their one checked form."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrace._algorithm import Target
from jaxrace._arguments import as_real, finite_number, is_list, name_of, suggestion, whole_number
from jaxrace._sweep import LIST_VALUED, Sweep
from jaxrace.problems import Problem

_KEEPS = ("path", "final", "state", "none")


def as_entries(entries: Any) -> dict[str, Sweep]:
    if type(entries) in (list, tuple) and entries:
        raise TypeError("entries must be a dict with a name for each, as in {'Adam': adam(0.1)}.")
    if entries is None or (isinstance(entries, Mapping | list | tuple) and not entries):
        raise ValueError("There are no entries to race. Pass a dict such as {'Adam': adam(0.1)}.")
    if not isinstance(entries, Mapping):
        name = name_of(entries.factory) if isinstance(entries, Sweep) else "optimizer"
        entries = {name if name.isidentifier() else "optimizer": entries}
    sweeps = {}
    for name, entry in entries.items():
        with blaming(f"Entry {name!r}"):
            sweeps[name] = _as_sweep(entry)
    return sweeps


def as_problems(problem: Any) -> dict[str, Sweep]:
    """Each problem or sweep by name. One that stands alone has the name ""."""
    if isinstance(problem, Mapping) and not problem:
        raise ValueError("There are no problems to race on.")
    sweeps = {}
    for name, given in problem.items() if isinstance(problem, Mapping) else [("", problem)]:
        with blaming(problem_title(name)):
            if callable(given):
                raise TypeError(
                    f"{name_of(given)} is a function, and a Problem is needed. Call a factory, as "
                    "in problems.rosenbrock(), or use Problem.from_function(f, start)."
                )
            if not isinstance(given, Problem | Sweep):
                raise TypeError(
                    "A Problem, a sweep of them or a dict of those is needed, "
                    f"not {type(given).__name__}."
                )
            sweeps[name] = _as_sweep(given)
            for argument in sweeps[name].given:
                raise ValueError(f"{argument}=given(...) is for entries. Give a problem its value.")
    return sweeps


def problem_title(name: str) -> str:
    return f"Problem {name!r}" if name else "The problem"


def _as_sweep(given: Any) -> Sweep:
    made = given if isinstance(given, Sweep) else Sweep(lambda: given)
    _ = made.shape  # refuses a distribution that was not sampled
    return made


def as_seeds(seeds: Any) -> Sequence[int]:
    """A count stays a range, since it may yet prove too large for memory."""
    if not (is_list(seeds) or isinstance(seeds, tuple)):
        return range(whole_number("seeds", seeds))
    listed = seeds.tolist() if hasattr(seeds, "tolist") else seeds
    labels = [whole_number("Each of seeds", seed, least=0) for seed in listed]
    if not labels:
        raise ValueError("seeds is an empty list. Give a count, or at least one seed.")
    if max(labels) >= 2**63:
        raise ValueError(f"Each of seeds must be below 2**63, not {max(labels)}.")
    if len(set(labels)) < len(labels):
        raise ValueError("seeds repeats a seed, which would count the same run twice.")
    return labels


def as_record(record: Any, steps: int) -> Sequence[int] | np.ndarray:
    """The steps to record, which always take in the first and the last."""
    if isinstance(record, str):
        if record != "all":
            raise ValueError(f"record must be a count, a list of steps or 'all', not {record!r}.")
        return range(steps + 1)
    if not (is_list(record) or isinstance(record, tuple)):
        count = whole_number("record", record)
        if count >= steps:
            return range(steps + 1)
        return (np.arange(count + 1) * steps + count // 2) // count
    listed = record.tolist() if hasattr(record, "tolist") else record
    wanted = {whole_number("Each step in record", step, least=0) for step in listed}
    if (last := max(wanted, default=0)) > steps:
        raise ValueError(f"record asks for step {last}, but the race has only {steps} steps.")
    return sorted(wanted | {0, steps})


def as_array(labels: Any) -> np.ndarray:
    if isinstance(labels, range):
        return np.arange(labels.start, labels.stop, dtype=np.int64)
    return np.asarray(labels, np.int64)


def as_targets(target: Any, stop: Any, problems: Iterable[str]) -> dict[str, Target | None]:
    """Each problem's target, from one for all or a dict with one for each."""
    names = list(problems)
    if stop and target is None:
        raise ValueError("stop=True needs a target= to stop at.")
    if not isinstance(target, Mapping):
        return dict.fromkeys(names, None if target is None else _as_target(target))
    if target.keys() != set(names):
        each = f", or a dict with the keys {names}" if all(names) else ""
        raise ValueError(f"target must be a number, a pair such as ('grad_norm', 1e-6){each}.")
    return {name: _as_target(target[name]) for name in names}


def _as_target(target: Any) -> Target:
    match target:
        case Target():
            return target
        case [str() as metric, value]:
            return Target(metric, finite_number("The value of target", value))
        case str() | list() | tuple():
            raise TypeError(f"target must be a number or a pair (metric, value), not {target!r}.")
    return Target(None, finite_number("target", target))


def check_aimed(metric: str, scores: Mapping[str, str | None], ranking: str) -> None:
    """Refuse a target on a metric that cannot have one."""
    if metric not in scores:
        built_in = " It is built in only for functions." if metric == "grad_norm" else ""
        raise ValueError(
            f"There is no metric {metric!r} to aim at.{built_in} {suggestion(metric, scores)}"
        )
    if metric.startswith("test_") and metric != ranking:
        raise ValueError(f"A target on {metric!r} would fit the test set. Aim at a 'val_' metric.")
    if scores[metric] is None:
        raise ValueError(
            f"Nothing says whether a higher or a lower {metric!r} is better, so it cannot have a "
            'target. Give it as (function, "lower") or "higher" in metrics=, or name it in better=.'
        )


def as_keep(keep: Any) -> frozenset[str] | None:
    if keep is None:
        return None
    names = keep if isinstance(keep, tuple | list | set) else [keep]
    if not (names and all(isinstance(name, str) and name in _KEEPS for name in names)) or (
        "none" in names and len(names) > 1
    ):
        raise ValueError(
            f"keep must be 'path', 'final', 'state', ('path', 'state') or 'none', not {keep!r}."
        )
    return frozenset(names) - {"none"}


def as_bytes(memory: Any) -> int:
    """Bytes, from a number or from text such as "2GB", "1.5 GiB" or "512M"."""
    if not isinstance(memory, str):
        return whole_number("memory, in bytes,", memory)
    parts = re.fullmatch(r"\s*(\d*\.?\d+(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", memory.lower())
    if parts is None or float(parts[1]) == 0:
        raise ValueError(
            f"memory must be a number of bytes, or text such as '2GB', not {memory!r}."
        )
    power = " kmgt".index(parts[2] or " ")
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** power)


def as_size(size: int) -> str:
    power = min(max(len(str(size)) - 1, 3) // 3, 4)
    return f"{size / 1000**power:,.1f} {' kMGT'[power]}B"


def as_devices(devices: Any) -> tuple[list[Any], bool]:
    """This process's devices for a race, and whether other processes share the race."""
    local = jax.local_devices()
    if devices is None:
        if jax.config.jax_default_device is not None:  # type: ignore[attr-defined]
            return [jax.device_put(np.float32(0)).device], False
        return local, jax.process_count() > 1
    if as_real(devices) is not None:
        if (count := whole_number("devices", devices)) > len(local):
            raise ValueError(f"devices={count}, but this process has only {len(local)}.")
        return local[:count], False
    if isinstance(devices, str):
        devices = jax.local_devices(backend=devices)
    listed = list(dict.fromkeys(np.ravel(devices).tolist()))
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise TypeError(f"devices must be a count, or some of jax.devices(), not {devices!r}.")
    if len({device.device_kind for device in listed}) > 1:
        raise ValueError("devices must all be of one kind, or their runs would not be comparable.")
    owners = {device.process_index for device in listed}
    if owners != {jax.process_index()} and len(owners) < jax.process_count():
        raise ValueError("devices must all belong to this process, or take in every process.")
    return [x for x in listed if x.process_index == jax.process_index()], len(owners) > 1


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """On the default device, or on the CPU in place of a TPU, which only emulates float64."""
    with contextlib.ExitStack() as stack:
        if as_devices(None)[0][0].platform == "tpu":
            stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        stack.enter_context(jax.enable_x64(True))
        yield


@contextlib.contextmanager
def blaming(title: str, sweep: Sweep | None = None) -> Iterator[None]:
    """Put the name of an entry or a problem before the message of an error raised within."""
    try:
        yield
    except Exception as error:
        if error.args and isinstance(error.args[0], str) and str(error) == error.args[0]:
            error.args = (f"{title}: {error}",)
        else:
            error.add_note(f"{title} raised this.")
        if isinstance(error, jax.errors.JAXTypeError):
            error.add_note(
                "A race traces your functions, as jax.jit does. Use jax.numpy in place of NumPy "
                "and math, and jnp.where in place of `if` on a parameter."
            )
        for name, value in sweep.constants.items() if sweep else ():
            if isinstance(value, tuple | set | Iterator) and name not in LIST_VALUED:
                kind = type(value).__name__
                error.add_note(f"{name} is a {kind}, which is passed whole. Sweep over a list.")
        raise
