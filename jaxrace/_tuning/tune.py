"""`tune` and `compare`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Required, TypeAlias, TypedDict, Unpack, overload

import jax
import numpy as np

from jaxrace import _options
from jaxrace._arguments import whole_number
from jaxrace._progress import Progress
from jaxrace._result.files import PathLike
from jaxrace._result.schema import storable_attrs
from jaxrace._sweep import Sweep
from jaxrace._tuning import dataset, halving, options, warnings
from jaxrace._tuning.history import History, Races, as_runs
from jaxrace._tuning.options import Entries
from jaxrace._tuning.ranges import WIDENING
from jaxrace._tuning.studies import Comparison, Suite, Tuning
from jaxrace._tuning.trials import Search, Trial
from jaxrace._tuning.warnings import Finding, Learning
from jaxrace.problems import Problem

Limits = Mapping[str, tuple[float, float]]
Problems = Sweep | Mapping[str, Problem | Sweep]
Seeds = int | Sequence[int] | np.ndarray
Devices: TypeAlias = int | str | jax.Device | Sequence[jax.Device]
Listener = Callable[[float], object]

_MOST_WIDENINGS = 4
_FEWEST_EXTRA_TRIALS = 8


class _Keywords(TypedDict, total=False):
    """Those of `compare`, for its overloads."""

    steps: Required[int]
    trials: int
    seeds: Seeds
    report_seeds: Seeds
    metric: str | None
    target: float | Mapping[str, float] | None
    widen: bool
    limits: Limits | None
    cut_short: bool
    sample_seed: int
    checkpoint: PathLike | None
    memory: int | str | None
    devices: Devices | None
    progress: Listener | bool | None


def tune(
    problem: Problem,
    entries: Entries,
    *,
    steps: int,
    trials: int = 64,
    seeds: Seeds = 16,
    metric: str | None = None,
    target: float | None = None,
    widen: bool = True,
    limits: Limits | None = None,
    cut_short: bool = False,
    sample_seed: int = 0,
    checkpoint: PathLike | None = None,
    memory: int | str | None = None,
    devices: Devices | None = None,
    progress: Listener | bool | None = None,
) -> Tuning:
    """Find each entry's best configuration, with the same budget for all.

    Every trial runs to the end on a few seeds, and the better ones meet more.

    Args:
        problem: One `Problem`.
        entries: As for `race`, but distributions need no `.sample`.
        steps: The length of a run.
        trials: Configurations for each entry: a quasi-random sample of its distributions, or its
            grid, thinned evenly if it is larger. At most a million.
        seeds: How many seeds the finalists meet, or a list of them. At most a million.
        metric: What to rank by: any metric but a `test_` one, or `"steps_to_target"`. By default
            the one that ranks a race on this problem.
        target: The value of that default metric to reach, for `steps_to_target`.
        widen: Whether to search beyond a range whose best value lies on its edge, where the legal
            values are known. Every entry then gets the same number of extra trials.
        limits: The legal values of further arguments, as `{name: (low, high)}`, ends included.
        cut_short: Whether to drop trials after short runs, from which the rest go on. It saves
            steps, and favours those that start fast.
        sample_seed: Chooses the quasi-random sample.
        checkpoint: A folder. The same call resumes from it.
        memory, devices, progress: As for `race`.

    Example:
        >>> import jaxrace
        >>> sgd = jaxrace.sweep(jaxrace.sgd, learning_rate=[0.05, 0.25, 0.5, 0.75, 2.0])
        >>> square = jaxrace.Problem.from_function(lambda x: x**2, start=1.0)
        >>> jaxrace.tune(square, sgd, steps=5).best()
        {'learning_rate': 0.5}
    """
    if isinstance(problem, Mapping | Sweep):
        raise TypeError(
            "tune takes one problem, since nothing is chosen across problems. Call it for each, "
            "or give them all to compare."
        )
    ((name, problem),) = options.as_problems(problem).items()
    settings = _Settings(entries, steps, trials, seeds, widen, limits, cut_short, sample_seed)
    target = options.as_targets(target, {name: problem})[name]
    metric = options.as_metric(metric, problem, target)
    with Progress(progress, "Tuning") as report:
        given = {"target": target, "memory": memory, "devices": devices}
        races = Races(problem, given, checkpoint, report)
        tuning, _ = settings.tune(settings.history(races, metric), 0)
        report(1.0)
    return tuning


@overload
def compare(problem: Problem, entries: Entries, **keywords: Unpack[_Keywords]) -> Comparison: ...
@overload
def compare(problem: Problems, entries: Entries, **keywords: Unpack[_Keywords]) -> Suite: ...
def compare(
    problem: Problem | Problems,
    entries: Entries,
    *,
    steps: int,
    trials: int = 64,
    seeds: Seeds = 16,
    report_seeds: Seeds = 16,
    metric: str | None = None,
    target: float | Mapping[str, float] | None = None,
    widen: bool = True,
    limits: Limits | None = None,
    cut_short: bool = False,
    sample_seed: int = 0,
    checkpoint: PathLike | None = None,
    memory: int | str | None = None,
    devices: Devices | None = None,
    progress: Listener | bool | None = None,
) -> Comparison | Suite:
    """Tune every entry, then score the winners on fresh seeds that they all share.

    The other arguments are those of `tune`.

    Args:
        problem: A `Problem`, or a dict or a sweep of them.
        report_seeds: How many fresh seeds, or a list of them. A verdict takes at least 6 between
            two entries, and 9 among five.
        target: The value to reach; for several problems, it may be a dict with one for each.

    Returns:
        A `Comparison`, or for several problems a `Suite`, which maps their names to one each.
    """
    problems, is_suite = options.as_problems(problem), not isinstance(problem, Problem)
    settings = _Settings(entries, steps, trials, seeds, widen, limits, cut_short, sample_seed)
    targets = options.as_targets(target, problems)
    metrics, fresh = {}, {}
    for turn, (name, each) in enumerate(problems.items()):
        with _options.blaming(_options.problem_title(name if is_suite else "")):
            metrics[name] = options.as_metric(metric, each, targets[name])
            options.check_scoring(each, settings.entries)
        fresh[name] = options.fresh_seeds(report_seeds, settings.seeds, turn)

    comparisons = {}
    with Progress(progress, "Comparing") as report:
        for turn, (name, each) in enumerate(problems.items()):

            def report_share(share: float, turn: int = turn) -> None:
                report((turn + share) / len(problems))

            own = Path(checkpoint, f"problem-{turn}") if checkpoint and is_suite else checkpoint
            given = {"target": targets[name], "memory": memory, "devices": devices}
            races = Races(each, given, own, report_share)
            comparisons[name] = settings.compare(races, metrics[name], fresh[name])
        report(1.0)
    return Suite(comparisons) if is_suite else comparisons[name]


class _Settings:
    """The checked arguments that hold for every problem of a study."""

    def __init__(
        self,
        entries: Entries,
        steps: int,
        trials: int,
        seeds: Seeds,
        widen: bool,
        limits: Limits | None,
        cut_short: bool,
        sample_seed: int,
    ) -> None:
        self.entries = options.as_entries(entries)
        options.check_argument_names(self.entries)
        self.seeds = options.as_seeds("seeds", seeds)
        self.steps = whole_number("steps", steps)
        self.trials = options.as_trials(trials, self.entries, len(self.seeds))
        self.limits = options.as_limits(limits, self.entries)
        self.sample_seed = whole_number("sample_seed", sample_seed, least=0)
        self.widen, self.cut_short = bool(widen), bool(cut_short)

    def history(self, races: Races, metric: str) -> History:
        searches = {}
        for name, sweep in self.entries.items():
            with _options.blaming(f"Entry {name!r}"):
                searches[name] = Search(sweep, self.trials, self.limits, self.sample_seed)
        # Except on a function, a target is seen only at the recorded steps. The default ones are
        # the same in every race of this length.
        is_sampled = races.is_on_data or races.problem.own_step is not None
        record = None if metric == "steps_to_target" and is_sampled else 1
        return History(races, searches, metric, self.seeds, self.steps, record)

    def tune(self, history: History, reserve: int) -> tuple[Tuning, dict[str, Sweep]]:
        """The tuning, and each entry's winner as a sweep of one."""
        winners, found = find_winners(history, self.widen, self.cut_short, reserve)
        sweeps = history.sweeps_of(winners)
        best = {entry: sweep.arguments(0) for entry, sweep in sweeps.items()}
        return Tuning(dataset.build(history, winners, found), best), sweeps

    def compare(self, races: Races, metric: str, seeds: Sequence[int]) -> Comparison:
        history = self.history(races, metric)
        tuning, winners = self.tune(history, len(self.entries) * len(seeds) * self.steps)
        result = races(winners, seeds, self.steps)
        runs = dict(zip(winners, as_runs(result.data, metric), strict=True))
        found = [
            *warnings.of_runs(Learning(history, runs)),
            *(f for f in dataset.findings_of(tuning.data) if f.kind not in warnings.OF_RUNS),
            *warnings.of_work(result.data),
        ]
        steps_run = races.steps_run - tuning.steps_run
        result.data.attrs |= storable_attrs({"findings": found, "steps_run": steps_run})
        return Comparison(tuning, result)


def find_winners(
    history: History, widen: bool, cut_short: bool, reserve: int
) -> tuple[dict[str, Trial], list[Finding]]:
    """Each entry's winner, and the findings. `reserve` is the steps that will follow the tuning."""
    searches = history.searches
    rungs = halving.rungs_for(len(history.seeds), history.steps, cut_short)
    most = max(each.first_count for each in searches.values())
    extra = max(_FEWEST_EXTRA_TRIALS, int(WIDENING * most))
    new = {entry: list(each.trials) for entry, each in searches.items()}
    for widenings in range(_MOST_WIDENINGS + 1):
        history.races.expected = reserve + sum(halving.work(rungs, len(t)) for t in new.values())
        winners = halving.winners(history, rungs, new)
        learning = Learning(
            history, {entry: history.runs(entry, t) for entry, t in winners.items()}
        )
        moving = {entry: t for entry, t in winners.items() if not learning.is_frozen(entry)}
        edges = warnings.edges(history, moving)
        if not widen or widenings == _MOST_WIDENINGS:
            break
        ends = {entry: _ends_to_widen(learning, entry, edges) for entry in moving}
        if not any(ends.values()):
            break
        new = {entry: each.extend(extra, ends.get(entry, {})) for entry, each in searches.items()}

    return winners, [
        *(warnings.of_edge(edge, history, winners[edge.entry], widen) for edge in edges),
        *warnings.of_neighbours(history, moving, rungs[0].seeds),
        *warnings.of_budgets(searches, cut_short),
        *warnings.of_runs(learning),
    ]


def _ends_to_widen(learning: Learning, entry: str, edges: list[warnings.Edge]) -> dict[str, int]:
    ranges = learning.history.searches[entry].ranges
    # An end that is only a little better gets one look beyond it.
    wanted = {
        edge.name: edge.side
        for edge in edges
        if edge.entry == entry
        and (edge.matters or (edge.gain > 0 and not ranges[edge.name].is_widened(edge.side)))
    }
    if not learning.has_learned(entry):
        wanted |= warnings.way_to_learn(learning, entry)
    return {name: side for name, side in wanted.items() if ranges[name].can_widen(side)}
