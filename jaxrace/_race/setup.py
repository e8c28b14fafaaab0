"""A race, checked and traced: all that can be refused or known before anything compiles."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxrace import _options
from jaxrace._arguments import finite_number, whole_number
from jaxrace._engine import cost, outputs, plan, survey
from jaxrace._engine.cache import Settings
from jaxrace._engine.course import Course, trace_courses
from jaxrace._engine.digest import digest
from jaxrace._engine.run import check_length
from jaxrace._engine.runner import Runner, trace_runners
from jaxrace._engine.trace import Afresh
from jaxrace._options import blaming, problem_title
from jaxrace._result.names import check_names
from jaxrace._sweep import Sweep
from jaxrace._values import label
from jaxrace.problems import Problem

_RECORD_COUNTS = 5, 10, 20, 25, 50, 100  # these give round steps
# Scoring an example takes a forward pass, which is about a third of training on one.
_SCORED_PER_TRAINED = 2
_TARGET_RATIO = 1.1
_SMALL_COORDINATES = 16
_SMALL_RACE_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class Setup:
    name: str | None
    problems: dict[str, Sweep] | None  # None when there is no problem dimension
    entries: dict[str, Sweep]
    factories: dict[str, Any]  # of the entries
    courses: dict[Course, dict[str, list[Runner]]]  # each with its runners, by entry
    titles: dict[Course, str]
    runs: tuple[int, int, int]  # problems, configurations, seeds
    seeds: np.ndarray
    record: np.ndarray
    keep: str
    target: float | None

    @property
    def directions(self) -> dict[str, str | None]:
        return _directions(self.courses)

    @property
    def stored(self) -> dict[str, jax.ShapeDtypeStruct]:
        evaluates = any(r.evaluates for course in self.courses for r in self.runners(course))
        has_target = self.target is not None
        return outputs.layout(
            list(self.courses), len(self.record), self.keep, has_target, evaluates
        )

    def runners(self, course: Course) -> list[Runner]:
        return list(itertools.chain(*self.courses[course].values()))

    def describe(self, problem: int, config: int, seed: int) -> str:
        """One run, by the names and values that the user gave."""
        entry, settings = _member(self.entries, config)
        text = f"Entry {entry!r}{settings} on seed {self.seeds[seed]}"
        if self.problems is None:
            return text
        name, settings = _member(self.problems, problem)
        return f"{text} and {f'problem {name!r}' if name else 'the problem'}{settings}"

    def problem_digest(self) -> str | None:
        digests = [course.digest for course in self.courses]
        return digest(digests) if all(digests) else None

    def entry_digests(self) -> dict[str, list[str | None]]:
        """For each entry, the mathematics of each static group, without its swept values."""
        return {
            name: [
                digest(r.begin, r.step, r.point) for by in self.courses.values() for r in by[name]
            ]
            for name in self.entries
        }

    def identity(self, settings: Settings) -> dict[str, str | None]:
        """Hashes of all that decides the result, by name; None for what cannot be hashed."""
        entries = self.entry_digests()
        values = [(r.configs, r.hypers) for course in self.courses for r in self.runners(course)]
        is_known = all(itertools.chain(*entries.values()))
        return {
            "the problem": self.problem_digest(),
            "the entries": digest(entries, values) if is_known else None,
            "seeds": digest(self.seeds),
            "steps or record": digest(self.record),
            "keep or target": digest(self.keep, self.target),
            "JAX's settings": digest(settings.x64, settings.threefry_partitionable),
        }

    def refuse_infinite_starts(self, settings: Settings) -> None:
        """One start among many may be bad, which is a finding; a lone one is a mistake."""
        for course, title in self.titles.items():
            is_lone = course.selection.sweep.size == 1 and not course.draws_its_start
            if is_lone and not (loss := survey.starting_loss(course, settings)) < math.inf:
                raise ValueError(
                    f"{title}: the loss at the start is not finite ({loss}), so every run would "
                    "diverge at once. Choose another start."
                )


def set_up(
    room: int,
    problem: Any,
    entries: Any,
    steps: Any,
    seeds: Any,
    record: Any,
    keep: Any,
    target: Any,
) -> Setup:
    """Check the arguments of `race` and trace them. The result may take `room` bytes."""
    problems, entries = _options.as_problems(problem), _options.as_entries(entries)
    steps, seeds = whole_number("steps", steps), _options.as_seeds(seeds)
    record = None if record is None else _options.as_record(record, steps)
    _options.check_keep(keep)
    target = None if target is None else finite_number("target", target)
    runs = _size(problems), _size(entries), len(seeds)
    # Before tracing, which holds arrays as long as a sweep.
    _refuse_too_large(math.prod(runs) * 12, runs, 2, room)

    titles, afresh = {}, Afresh()
    for name, first in _firsts(problems).items():
        with blaming(problem_title(name), problems[name]):
            for course in trace_courses(problems[name], first, afresh):
                check_length(course.needs, steps)
                titles[course] = problem_title(name)
    problem_spaces = None if isinstance(problem, Problem) else _spaces(problems)
    check_names(_spaces(entries), problem_spaces, _directions(titles))
    is_keep_given = keep is not None
    record, keep = _what_to_store(list(titles), runs, steps, record, keep, target is not None)
    stored = outputs.layout(list(titles), len(record), keep, target is not None, False)
    _refuse_too_large(result_bytes(stored, runs), runs, len(record), room)

    courses: dict[Course, dict[str, list[Runner]]] = {course: {} for course in titles}
    for (course, runners), (name, first) in itertools.product(
        courses.items(), _firsts(entries).items()
    ):
        with blaming(f"Entry {name!r}", entries[name]):
            runners[name] = trace_runners(course, name, entries[name], first, steps, afresh)
    calls_back = any(plan.calls_python(c, itertools.chain(*courses[c].values())) for c in courses)
    if calls_back and keep == "none" and not is_keep_given and _are_alike(list(titles)):
        # A callback may answer differently when a run is run again for its parameters.
        stored = outputs.layout(list(titles), len(record), "final", target is not None, False)
        keep = "final" if result_bytes(stored, runs) <= room // 2 else keep
    return Setup(
        name=next(iter(titles)).name if list(problems) == [""] else None,
        problems=problem_spaces,
        entries=_spaces(entries),
        factories={name: sweep.factory for name, sweep in entries.items()},
        courses=courses,
        titles=titles,
        runs=runs,
        seeds=_as_array(seeds),
        record=_as_array(record),
        keep=keep,
        target=target,
    )


def result_bytes(stored: Mapping[str, Any], runs: Sequence[int]) -> int:
    return math.prod(runs) * cost.size_in_bytes(stored.values())


def _as_array(labels: Any) -> np.ndarray:
    is_range = isinstance(labels, range)
    return np.arange(len(labels), dtype=np.int64) if is_range else np.asarray(labels, np.int64)


def _spaces(sweeps: Mapping[str, Sweep]) -> dict[str, Sweep]:
    return dict(sweeps)


def _size(sweeps: Mapping[str, Sweep]) -> int:
    return sum(sweep.size for sweep in sweeps.values())


def _member(spaces: Mapping[str, Sweep], position: int) -> tuple[str, str]:
    """The name of the sweep that holds this position, and its swept values there."""
    name, first = [pair for pair in _firsts(spaces).items() if pair[1] <= position][-1]
    values = spaces[name].arguments(position - first)
    settings = ", ".join(f"{key}={label(values[key])}" for key in spaces[name].swept)
    return name, f" ({settings})" if settings else ""


def _firsts(sweeps: Mapping[str, Sweep]) -> dict[str, int]:
    sizes = (sweep.size for sweep in sweeps.values())
    return dict(zip(sweeps, itertools.accumulate(sizes, initial=0), strict=False))


def _directions(courses: Any) -> dict[str, str | None]:
    directions: dict[str, str | None] = {}
    for course in courses:
        for name, better in course.directions.items():
            if directions.setdefault(name, better) != better:
                raise ValueError(f"The problems disagree on which way {name!r} is better.")
    return directions


def _are_alike(courses: Sequence[Course]) -> bool:
    return all(outputs.leaves(course) == outputs.leaves(courses[0]) for course in courses[1:])


def _what_to_store(
    courses: Sequence[Course],
    runs: tuple[int, ...],
    steps: int,
    record: Any,
    keep: str | None,
    has_target: bool,
) -> tuple[Any, str]:
    alike = _are_alike(courses)
    if keep in ("path", "final") and not alike:
        raise ValueError(
            f"keep={keep!r} needs problems whose parameters have the same shapes. Leave it out: "
            "result.final_params(problem=...) still works."
        )
    coordinates = max(sum(x.size for x in outputs.kept_leaves(course)) for course in courses)
    is_landscape = coordinates <= _SMALL_COORDINATES and all(c.is_function for c in courses)
    whole = math.prod(runs) * (steps + 1) * (coordinates + 1) * courses[0].loss.dtype.itemsize
    is_small = is_landscape and whole <= _SMALL_RACE_BYTES
    if record is None:
        wanted = "all" if is_small else _default_record(courses, steps, has_target)
        record = _options.as_record(wanted, steps)
    return record, keep or ("path" if is_small and alike else "none")


def _default_record(courses: Sequence[Course], steps: int, has_target: bool) -> Any:
    on_data, most = [c for c in courses if not c.is_function], _RECORD_COUNTS[-1]
    if on_data and has_target:
        # Arrivals are seen only at these steps, so early ones lie closer together.
        early = np.floor(_TARGET_RATIO ** np.arange(math.log(steps, _TARGET_RATIO)))
        early = early[early * (_TARGET_RATIO - 1) < steps / most]
        return np.union1d(early.astype(np.int64), _options.as_record(most, steps))
    passes = math.inf
    for course in on_data:
        trained = steps * (course.needs.batch_size or course.examples[""][1])
        scored = sum(count for count, _ in course.examples.values())
        passes = min(passes, _SCORED_PER_TRAINED * trained / scored)
    if passes > steps:  # Every step can be scored.
        return most
    return max((count for count in _RECORD_COUNTS if count < passes), default=_RECORD_COUNTS[0])


def _refuse_too_large(size: int, runs: Sequence[int], records: int, room: int) -> None:
    if size > room:
        raise MemoryError(
            f"The result would take {_options.as_size(size)} ({math.prod(runs):,} runs, each "
            f"recorded at {records:,} steps), and there is room for {_options.as_size(room)}. "
            "Lower record= (record=1 keeps the first and last loss) and pass keep='none', or give "
            "a checkpoint= folder with room to hold it on disk."
        )
