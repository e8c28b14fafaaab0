"""A race, checked and traced: all that can be refused or known before anything compiles."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import optax

import jaxrace
from jaxrace import _options, _record
from jaxrace._algorithm import Target
from jaxrace._budgets import Budgets
from jaxrace._compiler.cache import Settings
from jaxrace._compiler.digest import digest
from jaxrace._compiler.grouping import Brief, trace_entry, trace_problems
from jaxrace._compiler.groups import Group, ProblemGroup, merge
from jaxrace._compiler.hazards import Hazard
from jaxrace._compiler.trace import Afresh
from jaxrace._fingerprint import fingerprint
from jaxrace._forms import size_in_bytes
from jaxrace._options import blaming, problem_title
from jaxrace._result.names import (
    BUDGET,
    FINAL,
    PATH,
    STATE_FORM,
    Output,
    check_names,
)
from jaxrace._runtime import outputs
from jaxrace._runtime.plan import Request
from jaxrace._runtime.source import starting_loss
from jaxrace._sweep import Sweep
from jaxrace._values import encode, label
from jaxrace.problems import Problem
from jaxrace.problems._calls import require_function

if TYPE_CHECKING:
    import xarray as xr

    from jaxrace._resume import Trunk

_SMALL_COORDINATES = 16
_SMALL_RACE_BYTES = 64 << 20


class Studied(NamedTuple):
    """A problem as a study gives it to each of its races.

    No code changes meanwhile and each entry keeps its factory, so the races share their traces.
    """

    problem: Problem
    known: dict[Hashable, Any]


@dataclass(frozen=True, eq=False)
class Field:
    """Who races on what.

    Attributes:
        titles: Each group of problems, with what an error calls it.
        traced: Each entry's groups, on all of those.
    """

    problems: dict[str, Sweep] | None  # None when there is no problem dimension
    entries: dict[str, Sweep]
    seeds: np.ndarray
    titles: dict[ProblemGroup, str]
    traced: dict[str, list[Group]]
    targets: dict[str, Target | None]  # by the name of a problem
    stops: bool

    @property
    def groups(self) -> list[Group]:
        return list(itertools.chain(*self.traced.values()))

    @property
    def runs(self) -> tuple[int, int, int]:
        return _size(self.problems) if self.problems else 1, _size(self.entries), len(self.seeds)

    @property
    def budgets(self) -> list[int]:
        """The distinct ones, ascending."""
        return sorted({group.steps for group in self.groups})

    @property
    def target_labels(self) -> dict[str, Any]:
        """The attributes that say what was aimed at: for all problems, or for each by name."""

        def of_each(part: int) -> Any:
            own = {name: target and target[part] for name, target in self.targets.items()}
            return own if len(set(own.values())) > 1 else next(iter(own.values()))

        return {"target": of_each(1), "target_metric": of_each(0), "stop": self.stops or None}

    def by_problem(self, value_of: Callable[[ProblemGroup], Any]) -> list[Any] | None:
        """A value for each problem, or just one if all have the same; None if none has any."""
        values = {each: value_of(each) for each in self.titles}
        if len(set(map(repr, values.values()))) == 1:
            return [value] if (value := next(iter(values.values()))) else None
        found = {int(at): value for each, value in values.items() for at in each.positions}
        return [found[at] for at in sorted(found)]

    @functools.cached_property
    def problem_labels(self) -> dict[str, str | None]:
        """The attributes by which a result's problem is known."""
        digests = [problems.digest for problems in self.titles]
        sweeps = [problems.selection.sweep for problems in self.titles]
        return {
            "problem": next(iter(self.titles)).name
            if list(self.problems or [""]) == [""]
            else None,
            "problem_digest": digest(digests) if all(digests) else None,
            "problem_fingerprint": None if all(digests) else fingerprint(sweeps),
        }

    @functools.cached_property
    def entry_digests(self) -> dict[str, list[str | None]]:
        """For each entry, the mathematics of each group, without its swept values."""
        return {name: [x.digest for x in own] for name, own in self.traced.items()}

    @functools.cached_property
    def state_forms(self) -> dict[str, list[str]]:
        """For each entry, the distinct forms that its runs' states have."""
        return {
            name: list(dict.fromkeys(map(outputs.state_form, own)))
            for name, own in self.traced.items()
        }

    def describe(self, problem: int, config: int, seed: int) -> str:
        """One run, by the names and values that the user gave."""
        entry, settings = _member(self.entries, config)
        text = f"Entry {entry!r}{settings} on seed {self.seeds[seed]}"
        if self.problems is None:
            return text
        name, settings = _member(self.problems, problem)
        return f"{text} and {f'problem {name!r}' if name else 'the problem'}{settings}"

    def refuse_infinite_starts(self, settings: Settings) -> None:
        """One start among many may be bad, which is a finding; a lone one is a mistake."""
        for problems, title in self.titles.items():
            if (loss := starting_loss(problems, settings)) is not None and not loss < math.inf:
                raise ValueError(
                    f"{title}: the loss at the start is not finite ({loss}), so every run would "
                    "diverge at once. Choose another start."
                )


@dataclass(frozen=True, eq=False)
class Setup:
    """A field, with where its runs begin and what is stored of them."""

    field: Field
    record: np.ndarray
    keep: frozenset[str]
    trunk: "Trunk | None"
    study: list[list[Group]] | None  # see `Request`

    @functools.cached_property
    def outputs(self) -> list[Output]:
        return outputs.declare(self.field.groups, len(self.record), self.keep)

    @property
    def result_bytes(self) -> int:
        return math.prod(self.field.runs) * size_in_bytes(self.outputs)

    def requests(self) -> list[tuple[list[Group], Request]]:
        """The groups to compile, and what is asked of them, by their problems and budgets."""
        alike: dict[tuple[ProblemGroup, int], list[Group]] = {}
        for group in self.field.groups:
            alike.setdefault((group.problems, group.steps), []).append(group)
        found, trunk = [], self.trunk
        for (_, steps), own in alike.items():
            merged = map(trunk.continued, merge(own)) if trunk else merge(own)
            groups = [group.drawing_ahead() for group in merged]
            request = Request(
                record=self.record[self.record <= steps],
                first_step=min(int(trunk.steps_of(x).min()) for x in groups) if trunk else 0,
                seeds=len(self.field.seeds),
                keeps_path="path" in self.keep,
                starts_at_random=trunk is not None and trunk.is_random,
                study=self.study,
            )
            found.append((groups, request))
        return found

    def prefill(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Store what is known before anything runs."""
        if self.trunk is not None:
            self.trunk.copy_curves(arrays, self.record, self.outputs)
        for group in self.field.groups if BUDGET.name in arrays else ():
            arrays[BUDGET.name][np.ix_(group.problems.positions, group.configs)] = group.steps
        for name, own in self.field.traced.items() if "state" in self.keep else ():
            for group in own:
                form = self.field.state_forms[name].index(outputs.state_form(group))
                arrays[STATE_FORM.name][np.ix_(group.problems.positions, group.configs)] = form

    def identity(self, settings: Settings) -> dict[str, str | None]:
        """Hashes of all that decides the result, by name; None for what cannot be hashed."""
        field = self.field
        # A user's own step is hashed with each entry.
        problems = [
            x.digest if x.shared else digest(x.positions, x.arguments) for x in field.titles
        ]
        values = [(group.configs, group.hypers) for group in field.groups]
        are_known = all(itertools.chain(*field.entry_digests.values()))
        scores = [group.rules.scores for group in field.groups]
        budgets = [[group.steps for group in field.groups]] if field.budgets[1:] else []
        target, *aim = field.target_labels.values()
        watches = [(x.watching.traced, x.watching.names) for x in field.groups if x.watching]
        return {
            "the problem": digest(problems, list(dict.fromkeys(scores))) if all(problems) else None,
            "the entries": digest(field.entry_digests, values) if are_known else None,
            "seeds": digest(field.seeds),
            "steps or record": digest(self.record, *budgets),
            "keep or target": digest(sorted(self.keep), target, *filter(None, aim)),
            "resume": digest(self.trunk and self.trunk.contents),
            "JAX's settings": digest(settings.x64, settings.threefry_partitionable),
            **({"watch": digest(watches)} if watches else {}),
        }

    def labels(self, **attrs: object) -> "xr.Dataset":
        """The result's coordinates and attributes, which take in these."""
        from jaxrace._result import comparable, schema
        from jaxrace._result.outputs import build_labels

        field, names = self.field, [output.name for output in self.outputs]
        digests = field.entry_digests
        fingerprints = {
            name: comparable.entry_fingerprints(sweep.factory, sweep)
            for name, sweep in field.entries.items()
            if sweep.names or not all(digests[name])  # Else the digests say all.
        }
        if self.trunk is not None:
            digests, fingerprints = self.trunk.marking_branches(digests, fingerprints)
        sources = sorted(
            {x for own in field.entries.values() for x in own.given.values()} - {"steps"}
        )
        has_params = PATH.name in names or FINAL.name in names
        attrs = {
            **field.problem_labels,
            "steps": int(self.record[-1]),
            "keep": schema.keep_of(names),
            **field.target_labels,
            "watched": list(outputs.watched_likes(field.groups)) or None,
            "given": field.by_problem(
                lambda x: {name: encode(x.settings[name]) for name in sources}
            ),
            "examples_a_step": field.by_problem(lambda each: each.examples_a_step),
            "dtype": str(self.outputs[0].dtype),
            "entry_digests": digests,
            "entry_fingerprints": fingerprints,
            "examples": _distinct(dict(each.examples) for each in field.titles),
            "half_precision": _distinct(each.half_precision for each in field.titles),
            "matmul_precision": "+".join(sorted({x.precision or "default" for x in field.titles})),
            "default_metrics": _own_rankings(field),
            "leaves": outputs.leaves(field.groups[0].params) if has_params else None,
            "state_forms": field.state_forms if "state" in self.keep else None,
            "jax": jax.__version__,
            "optax": optax.__version__,
            "jaxrace": jaxrace.__version__,
            **attrs,
        }
        return build_labels(field.entries, field.problems, field.seeds, self.record, attrs)


def set_up(
    problem: object,
    entries: object,
    *,
    steps: object,
    seeds: object,
    record: object,
    keep: object,
    target: object,
    stop: object,
    watch: Any,
    resume: object,
    room: int,
) -> Setup:
    """Check the arguments of `race` and trace them. The result may take `room` bytes."""
    problem, known = problem if isinstance(problem, Studied) else (problem, None)
    problems, sweeps = _options.as_problems(problem), _options.as_entries(entries)
    budgets, labels = Budgets.of(steps, sweeps), _options.as_seeds(seeds)
    kept, targets = _options.as_keep(keep), _options.as_targets(target, stop, problems)
    if watch is not None:
        require_function("watch", watch, "s")
    runs = _size(problems), _size(sweeps), len(labels)
    # Before tracing, which holds arrays as long as a sweep.
    _refuse_too_large(math.prod(runs) * 12, runs, 2, room)

    brief = Brief(sweeps, budgets, watch, bool(stop), Afresh(), known)
    field = _trace(
        problems, isinstance(problem, Problem), _options.as_array(labels), targets, brief
    )
    groups, trunk = field.groups, None
    is_small = _is_small(field, field.budgets[-1])
    if record is None:
        is_whole = is_small and watch is None and all(each.is_exact for each in field.titles)
        record = "all" if is_whole else _record.default(groups, field.budgets)
    pieces = _record.pieces(record, field.budgets)
    count = sum(map(len, pieces))
    _refuse_too_large(math.prod(runs) * count * 4, runs, count, room)
    steps_recorded = np.concatenate(list(map(_options.as_array, pieces)))
    if resume is not None:
        from jaxrace._resume import Trunk

        trunk = Trunk(resume, field, needs_path="path" in (kept or ()))
        later = np.union1d(steps_recorded[steps_recorded > trunk.step], field.budgets)
        steps_recorded = np.union1d(trunk.record, later)
        is_small &= trunk.has_path

    def keeping(*names: str) -> Setup:
        study = None if known is None else known.setdefault("planned", [])
        return Setup(field, steps_recorded, frozenset(names), trunk, study)

    if kept is not None:
        setup = keeping(*_checked_keep(kept, groups))
    elif _params_refusal(groups):
        setup = keeping()
    elif is_small:
        setup = keeping("path")
    else:
        # A callback may answer differently when a run is run again for its parameters.
        calls_back = any(Hazard.CALLBACK in group.hazards for group in groups)
        is_affordable = calls_back and keeping("final").result_bytes <= room // 2
        setup = keeping("final") if is_affordable else keeping()
    names = outputs.watched_likes(groups)
    watched = [x for x in setup.outputs if x.name in names]
    _refuse_too_large(setup.result_bytes, runs, len(steps_recorded), room, watched)
    return setup


def _trace(
    problems: dict[str, Sweep],
    is_lone: bool,
    seeds: np.ndarray,
    targets: dict[str, Target | None],
    brief: Brief,
) -> Field:
    titles, entries, named = {}, dict(brief.entries), None if is_lone else problems
    check_names(entries, named, ())
    for name, first in _firsts(problems).items():
        with blaming(problem_title(name), problems[name]):
            for each in trace_problems(problems[name], first, targets[name], brief):
                titles[each] = problem_title(name)
    traced: dict[str, list[Group]] = {name: [] for name in entries}
    for each, (name, first) in itertools.product(titles, _firsts(entries).items()):
        with blaming(f"Entry {name!r}", entries[name]):
            traced[name] += trace_entry(each, name, first, brief)
    field = Field(named, entries, seeds, titles, traced, targets, brief.stops)
    scores = (name for group in field.groups for name, _ in group.rules.scores)
    check_names(entries, named, dict.fromkeys(scores), outputs.watched_likes(field.groups))
    for group in (group for group in field.groups if group.aimed):
        with blaming(titles[group.problems]):
            _options.check_aimed(str(group.aimed), dict(group.rules.scores), group.ranking_score)
    for each in titles:
        own = dict.fromkeys(x.rules.scores for x in field.groups if x.problems is each)
        if len(own) > 1:
            listed = " and ".join(str([name for name, _ in pairs]) for pairs in list(own)[:2])
            raise ValueError(f"score must give the same names for every entry, but gave {listed}.")
    return field


def _params_refusal(groups: Sequence[Group]) -> str | None:
    """Why the parameters cannot be one array of the result, if they cannot."""
    first = outputs.leaves(groups[0].params)
    if not all(jax.tree.leaves(group.params) for group in groups):
        return (
            "needs to know which part of the state is the parameters. Give params= to "
            "Problem.from_step."
        )
    if any(outputs.leaves(group.params) != first for group in groups[1:]):
        return (
            "needs problems whose parameters have the same shapes. Leave it out: "
            "result.final_params(problem=...) still works."
        )
    return None


def _checked_keep(keep: frozenset[str], groups: Sequence[Group]) -> frozenset[str]:
    """A kept state comes with the final parameters, where there are such."""
    refusal = _params_refusal(groups) if keep else None
    if refusal and keep != {"state"}:
        raise ValueError(f"keep={min(keep)!r} {refusal}")
    return keep | {"final"} if keep == {"state"} and not refusal else keep


def _is_small(field: Field, steps: int) -> bool:
    """Whether the race is like a walk over a landscape, whose whole paths are worth keeping."""
    coordinates = max(sum(x.size for x in jax.tree.leaves(each.params)) for each in field.groups)
    score = field.groups[0].graphs.score
    each_step = (coordinates + 1) * score.types[score.outputs["scores"][0]].dtype.itemsize
    is_landscape = coordinates <= _SMALL_COORDINATES and not any(x.examples for x in field.titles)
    return is_landscape and math.prod(field.runs) * (steps + 1) * each_step <= _SMALL_RACE_BYTES


def _refuse_too_large(
    size: int, runs: Sequence[int], records: int, room: int, watched: Sequence[Output] = ()
) -> None:
    if size <= room:
        return
    large = [x for x in watched if 2 * math.prod(runs) * size_in_bytes([x]) > size]
    fix = "".join(
        f"Most is the watched value {x.name!r}, of shape {x.shape[1:]}: reduce it. " for x in large
    )
    raise MemoryError(
        f"The result would take {_options.as_size(size)} ({math.prod(runs):,} runs, each "
        f"recorded at {records:,} steps), and there is room for {_options.as_size(room)}. {fix}"
        "Lower record= (record=1 keeps the first and last loss) and pass keep='none', or give "
        "a checkpoint= folder with room to hold it on disk."
    )


def _own_rankings(field: Field) -> list[str] | None:
    """For each problem, the score that ranks; None where the usual rule gives them all."""
    if all(each.shared for each in field.titles):
        return None
    names = np.empty(field.runs[0], object)
    for group in field.groups:
        names[group.problems.positions] = group.ranking_score
    return names[:1].tolist() if (names == names[0]).all() else names.tolist()


def _distinct(facts: Iterable[dict[str, Any]]) -> list[dict[str, Any]] | None:
    return list({repr(fact): fact for fact in facts if fact}.values()) or None


def _size(sweeps: Mapping[str, Sweep]) -> int:
    return sum(sweep.size for sweep in sweeps.values())


def _firsts(sweeps: Mapping[str, Sweep]) -> dict[str, int]:
    sizes = (sweep.size for sweep in sweeps.values())
    return dict(zip(sweeps, itertools.accumulate(sizes, initial=0), strict=False))


def _member(sweeps: Mapping[str, Sweep], position: int) -> tuple[str, str]:
    """The name of the sweep that holds this position, and its swept values there."""
    name, first = [pair for pair in _firsts(sweeps).items() if pair[1] <= position][-1]
    values = sweeps[name].arguments(position - first)
    settings = ", ".join(f"{key}={label(values[key])}" for key in sweeps[name].swept)
    return name, f" ({settings})" if settings else ""
