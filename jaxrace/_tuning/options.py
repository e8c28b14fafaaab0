"""From the arguments of `tune` and `compare`, as people type them, to their checked form."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import optax

from jaxrace import _options
from jaxrace._algorithm import Target
from jaxrace._arguments import as_real, is_list, name_of, suggestion, whole_number
from jaxrace._compiler.compat import plain_settings
from jaxrace._objective import directions
from jaxrace._result.lookup import no_direction
from jaxrace._result.names import check_names
from jaxrace._result.schema import TO_TARGET
from jaxrace._sweep import Sweep
from jaxrace._values import label
from jaxrace.problems import Problem

Entries: TypeAlias = Mapping[str, object] | Sweep | optax.GradientTransformation

_COLUMNS = ("trials", "low", "high", "test_low", "test_high")
# Trials are Python objects, and a tuning's table has 80 bytes for each trial on each seed.
_MOST_TRIALS, _MOST_SEEDS, _MOST_TRIAL_SEEDS = 1_000_000, 1_000_000, 50_000_000
_MOST_PROBLEMS = 10_000


class Member(NamedTuple):
    problem: Problem
    arguments: dict[str, Any]
    sweep_name: str


def as_entries(entries: Entries) -> dict[str, Sweep]:
    """As for a race, except that distributions need not have been sampled."""
    if isinstance(entries, Sweep):
        return {name: entries for name in _options.as_entries(replace(entries, axes=()))}  # noqa: C420
    if not isinstance(entries, Mapping):
        return _options.as_entries(entries)
    sweeps = {name: entry for name, entry in entries.items() if isinstance(entry, Sweep)}
    bare = {name: replace(sweep, axes=()) for name, sweep in sweeps.items()}
    for name in entries:
        if not isinstance(name, str):
            raise ValueError(f"{name!r} cannot be the name of an entry. Use a string.")
    return _options.as_entries({**entries, **bare}) | sweeps


def as_problems(problem: Any) -> dict[str, Member]:
    """Each problem by name, with the members of a sweep named by their arguments."""
    problems = {}
    for name, sweep in _options.as_problems(problem).items():
        if not isinstance(name, str):
            raise ValueError(f"{name!r} cannot be the name of a problem. Use a string.")
        _check_size("problems", sweep.size, _MOST_PROBLEMS, "Sweep fewer.")
        members = [sweep.arguments(index) for index in range(sweep.size)]
        settings = [", ".join(f"{k}={label(m[k])}" for k in sweep.swept) for m in members]
        repeats = Counter(settings)
        for index, (member, setting) in enumerate(zip(members, settings, strict=True)):
            setting += f" #{index}" * (repeats[setting] > 1)
            title = f"{name} ({setting})" if name and setting else name or setting
            with _options.blaming(_options.problem_title(title)):
                made = sweep.factory(**member)
                if not isinstance(made, Problem):
                    raise TypeError(f"{name_of(sweep.factory)} must return a Problem.")
            problems[title or made.name] = Member(made, member, name)
    return problems


def scores_of(problem: Problem, target: Target | None) -> dict[str, str | None]:
    """A problem's metrics with their directions, the default first."""
    if problem.better:
        return dict(problem.better)
    is_aimed = target is not None and target.metric == "grad_norm"
    with plain_settings():
        metrics = dict(directions(replace(problem, records_grad_norm=is_aimed)))
    return {"val_loss" if "val_loss" in metrics else "loss": "lower", **metrics}


def check_argument_names(entries: Mapping[str, Sweep]) -> None:
    for entry, name in ((e, n) for e, sweep in entries.items() for a in sweep.axes for n in a):
        if name in _COLUMNS:
            raise ValueError(
                f"The argument {name!r} of entry {entry!r} has the same name as a column of the "
                "leaderboard. Rename it by wrapping the factory in a lambda."
            )


def as_seeds(name: str, given: Any) -> Sequence[int]:
    is_listed = is_list(given) or isinstance(given, tuple)
    count = len(given[: _MOST_SEEDS + 1]) if is_listed else whole_number(name, given)
    _check_size("seeds", count, _MOST_SEEDS, f"Lower {name}=: the default is 16.")
    return _options.as_seeds(given)


def as_trials(given: Any, entries: Mapping[str, Sweep], seeds: int) -> int:
    trials = whole_number("trials", given)
    _check_size("trials for an entry", trials, _MOST_TRIALS, "Lower trials=: the default is 64.")
    total = sum(trials if s.distributions else min(trials, s.size) for s in entries.values())
    fix = f"This one has {total:,} trials and {seeds:,} seeds: lower trials= or seeds=."
    _check_size("pairs of a trial and a seed", total * seeds, _MOST_TRIAL_SEEDS, fix)
    return trials


def _check_size(what: str, count: int, most: int, fix: str) -> None:
    if count > most:
        raise ValueError(f"A study takes at most {most:,} {what}. {fix}")


def as_search(search: Any, cut_short: bool) -> str | None:
    if search not in (None, "sobol", "adaptive"):
        raise ValueError(f"search must be 'sobol', 'adaptive' or None, not {search!r}.")
    if search == "adaptive" and cut_short:
        raise ValueError(
            "Adaptive search learns from whole runs, so it cannot be combined with cut_short=True."
        )
    return "sobol" if cut_short else search


def as_limits(limits: Any, entries: Mapping[str, Sweep]) -> dict[str, tuple[float, float]]:
    if limits is None:
        return {}
    if not isinstance(limits, Mapping):
        raise TypeError("limits must be a dict such as {'beta': (0, 0.999)}.")
    swept = dict.fromkeys(name for s in entries.values() for axis in s.axes for name in axis)
    checked = {}
    for name, ends in limits.items():
        if name not in swept:
            hint = suggestion(name, swept) if swept else ""
            raise ValueError(f"limits names {name!r}, which no entry sweeps. {hint}".strip())
        pair = [as_real(end) for end in ends] if isinstance(ends, tuple | list) else []
        match pair:
            case [int() | float() as low, int() | float() as high] if low < high:
                checked[name] = (low, high)
            case _:
                raise ValueError(
                    f"The limits of {name} must be (low, high), such as (0, {math.inf}), "
                    f"not {ends!r}."
                )
    return checked


def as_targets(target: Any, stop: Any, problems: Mapping[str, Member]) -> dict[str, Target | None]:
    """Each problem's target. A dict may name each problem, or each sweep of them."""
    sweeps = {member.sweep_name for member in problems.values()}
    if isinstance(target, Mapping) and target.keys() == sweeps:
        target = {name: target[member.sweep_name] for name, member in problems.items()}
    return _options.as_targets(target, stop, problems)


def as_metric(
    metric: object, problem: Problem, target: Target | None, entries: Mapping[str, Sweep]
) -> str:
    """The name of the metric that ranks, checked before anything runs."""
    known = scores_of(problem, target)
    # Tuning skips some sets and metrics, whose faults must not wait for the winners' race.
    check_names(entries, None, known)
    default = next(iter(known))
    if target is not None and target.metric is not None:
        _options.check_aimed(target.metric, known, default)
    metric = default if metric is None else metric
    if isinstance(metric, str) and metric in TO_TARGET:
        if target is None:
            raise ValueError(f"Ranking by {metric} needs target=, the {default} to reach.")
        return metric
    if not isinstance(metric, str) or metric not in known:
        usable = [name for name in known if not name.startswith("test_")]
        where = " in the problem's better=" if problem.better else ""
        raise ValueError(f"There is no metric {metric!r}{where}. {suggestion(metric, usable)}")
    if metric.startswith("test_") and metric != default:
        raise ValueError(
            f"Tuning for {metric!r} would fit the test set and overstate the winner. Tune for "
            f"'val_{metric.removeprefix('test_')}': `compare` reports the test set beside it."
        )
    if known[metric] is None:
        raise no_direction(metric)
    if metric in _COLUMNS:
        raise ValueError(
            f"The metric {metric!r} has the name of a column of the leaderboard. Rename it."
        )
    return metric


def fresh_seeds(given: Any, used: Sequence[int], turn: int) -> Sequence[int]:
    """The seeds that score the winners on the problem in this `turn`."""
    with _options.blaming("report_seeds"):
        seeds = as_seeds("report_seeds", given)
    if as_real(given) is not None:
        first = max(used) + 1 + turn * whole_number("report_seeds", given)
        return range(first, first + len(seeds))
    if shared := set(seeds) & set(used):
        raise ValueError(
            f"Seed {min(shared)} is in both seeds and report_seeds. A seed that helped to choose "
            "a winner would flatter it."
        )
    return seeds
