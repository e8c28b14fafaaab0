"""`tune` and `compare`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

import jax
import numpy as np

from jaxrace import _options
from jaxrace._algorithm import Target
from jaxrace._arguments import whole_number
from jaxrace._budgets import Budgets, Steps
from jaxrace._compiler.watch import Watch
from jaxrace._progress import Progress
from jaxrace._race import Aim
from jaxrace._result.files import PathLike
from jaxrace._result.schema import storable_attrs
from jaxrace._sweep import Sweep
from jaxrace._tuning import dataset, halving, options, warnings
from jaxrace._tuning.earlier import Earlier
from jaxrace._tuning.history import History, as_runs
from jaxrace._tuning.options import Entries, Member
from jaxrace._tuning.races import Races
from jaxrace._tuning.ranges import WIDENING
from jaxrace._tuning.studies import Comparison, Suite, Tuning
from jaxrace._tuning.trials import Search, Trial
from jaxrace._tuning.warnings import Finding, Learning
from jaxrace.problems import Problem

Limits = Mapping[str, tuple[float, float]]
Problems = Sweep | Mapping[str, Problem | Sweep]
Seeds = int | Sequence[int] | np.ndarray
Devices: TypeAlias = int | str | jax.Device | Sequence[jax.Device]
Record = int | Sequence[int] | np.ndarray | str | None
Method = Literal["sobol", "adaptive"] | None
Listener = Callable[[float], object]

_MOST_WIDENINGS = 4
_FEWEST_EXTRA_TRIALS = 8


class _Keywords(TypedDict, total=False):
    """Those of `compare`, for its overloads."""

    steps: Steps
    trials: int
    search: Method
    seeds: Seeds
    report_seeds: Seeds
    metric: str | None
    target: Aim | Mapping[str, Aim] | None
    stop: bool
    watch: Watch | None
    record: Record
    resume: Tuning | Comparison | Suite | None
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
    steps: Steps = None,
    trials: int = 64,
    search: Method = None,
    seeds: Seeds = 16,
    metric: str | None = None,
    target: Aim | None = None,
    stop: bool = False,
    watch: Watch | None = None,
    record: Record = None,
    resume: Tuning | Comparison | None = None,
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
        steps: The length of a run, as for `race`.
        trials: Configurations for each entry: a quasi-random sample of its distributions, or its
            grid, thinned evenly if it is larger. At most a million.
        search: "sobol" draws all trials at once. "adaptive" chooses them in batches, by Bayesian
            optimization. By default an entry with three distributions or more is adaptive.
        seeds: How many seeds the finalists meet, or a list of them. At most a million.
        metric: What to rank by: any metric but a `test_` one, `"steps_to_target"` or
            `"evaluations_to_target"`. By default the one that ranks a race on this problem.
        target, stop: As for `race`.
        watch, record: As for `race`. With either, every trial's curves are kept.
        resume: An earlier study of this problem, whose runs are not made again. An entry whose
            mathematics has changed is tuned anew.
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
    ((name, member),) = options.as_problems(problem).items()
    settings = _Settings(
        entries, steps, trials, search, seeds, widen, limits, cut_short, sample_seed
    )
    aim = options.as_targets(target, stop, {name: member})[name]
    given = {"stop": stop, "watch": watch, "record": record, "memory": memory, "devices": devices}
    with Progress(progress, "Tuning") as report:
        earlier = _earlier(resume, None)
        history = settings.history(member, metric, aim, given, earlier, checkpoint, report)
        tuning, _ = settings.tune(history, 0)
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
    steps: Steps = None,
    trials: int = 64,
    search: Method = None,
    seeds: Seeds = 16,
    report_seeds: Seeds = 16,
    metric: str | None = None,
    target: Aim | Mapping[str, Aim] | None = None,
    stop: bool = False,
    watch: Watch | None = None,
    record: Record = None,
    resume: Tuning | Comparison | Suite | None = None,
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
        resume: For several problems, a `Suite`. Those that it lacks are tuned anew.

    Returns:
        A `Comparison`, or for several problems a `Suite`, which maps their names to one each.
    """
    problems, is_suite = options.as_problems(problem), not isinstance(problem, Problem)
    settings = _Settings(
        entries, steps, trials, search, seeds, widen, limits, cut_short, sample_seed
    )
    targets = options.as_targets(target, stop, problems)
    given = {"stop": stop, "watch": watch, "record": record, "memory": memory, "devices": devices}
    histories, fresh = {}, {}
    with Progress(progress, "Comparing") as report:
        for turn, (name, member) in enumerate(problems.items()):

            def report_share(share: float, turn: int = turn) -> None:
                report((turn + share) / len(problems))

            own = Path(checkpoint, f"problem-{turn}") if checkpoint and is_suite else checkpoint
            earlier = _earlier(resume, name if is_suite else None)
            with _options.blaming(_options.problem_title(name if is_suite else "")):
                histories[name] = settings.history(
                    member, metric, targets[name], given, earlier, own, report_share
                )
            fresh[name] = options.fresh_seeds(report_seeds, settings.seeds, turn)
        comparisons = {
            name: settings.compare(histories.pop(name), fresh[name]) for name in problems
        }
        report(1.0)
    return Suite(comparisons) if is_suite else comparisons[name]


def _earlier(resume: object, name: str | None) -> Tuning | None:
    """The earlier tuning on one problem, which has a name if it is one of several."""
    if resume is None:
        return None
    if name is not None and isinstance(resume, Suite):
        return resume[name].tuning if name in resume else None
    if name is None and isinstance(resume, Tuning | Comparison):
        return resume if isinstance(resume, Tuning) else resume.tuning
    wanted = "a Tuning or a Comparison" if name is None else "a Suite, for several problems"
    raise TypeError(
        f"resume takes {wanted}, not {type(resume).__name__}. Open a file with jaxrace.load first; "
        "to finish a checkpoint, pass checkpoint= and no resume=."
    )


class _Settings:
    """The checked arguments that hold for every problem of a study."""

    def __init__(
        self,
        entries: Entries,
        steps: Steps,
        trials: int,
        search: Method,
        seeds: Seeds,
        widen: bool,
        limits: Limits | None,
        cut_short: bool,
        sample_seed: int,
    ) -> None:
        self.entries = options.as_entries(entries)
        options.check_argument_names(self.entries)
        self.seeds = options.as_seeds("seeds", seeds)
        self.budgets = Budgets.of(steps, self.entries)
        self.trials = options.as_trials(trials, self.entries, len(self.seeds))
        self.limits = options.as_limits(limits, self.entries)
        self.sample_seed = whole_number("sample_seed", sample_seed, least=0)
        self.widen, self.cut_short = bool(widen), bool(cut_short)
        self.search = options.as_search(search, self.cut_short)

    def history(
        self,
        member: Member,
        metric: str | None,
        target: Target | None,
        given: Mapping[str, Any],
        earlier: Tuning | None,
        checkpoint: PathLike | None,
        report: Callable[[float], None],
    ) -> History:
        """That of a study which is checked, and has yet to begin."""
        metric = options.as_metric(metric, member.problem, target, self.entries)
        budgets, counts = (
            replace(self.budgets, known=member.arguments),
            metric == "evaluations_to_target",
        )
        races, searches = (
            Races(member.problem, budgets, target, given, checkpoint, report, counts),
            {},
        )
        for name, sweep in self.entries.items():
            with _options.blaming(f"Entry {name!r}"):
                searches[name] = Search(
                    sweep, self.trials, self.limits, self.sample_seed, self.search
                )
                races.arguments(name, searches[name].sweep_of(searches[name].trials[:1]))
        reused = (
            None if earlier is None else Earlier(earlier.data, races, searches, metric, self.seeds)
        )
        return History(races, searches, metric, self.seeds, reused)

    def tune(self, history: History, reserve: int) -> tuple[Tuning, dict[str, Sweep]]:
        """The tuning, and each entry's winner as a sweep of one."""
        winners, found = find_winners(history, self.widen, self.cut_short, reserve)
        sweeps = history.sweeps_of(winners)
        best = {entry: history.races.arguments(entry, sweep) for entry, sweep in sweeps.items()}
        return Tuning(dataset.build(history, winners, found), best), sweeps

    def compare(self, history: History, seeds: Sequence[int]) -> Comparison:
        races, metric = history.races, history.metric
        tuning, winners = self.tune(history, len(seeds))
        result = races(winners, seeds)
        runs = dict(zip(winners, as_runs(result.data, metric), strict=True))
        found = [
            *warnings.of_runs(Learning(history, runs)),
            *(f for f in dataset.findings_of(tuning.data) if f.kind not in warnings.OF_RUNS),
            *(() if races.counts_evaluations else warnings.of_work(result.data)),
        ]
        steps_run = races.steps_run - tuning.steps_run
        result.data.attrs |= storable_attrs({"findings": found, "steps_run": steps_run})
        return Comparison(tuning, result)


def find_winners(
    history: History, widen: bool, cut_short: bool, reserve: int
) -> tuple[dict[str, Trial], list[Finding]]:
    """Each entry's winner, and the findings. Each will then make `reserve` further runs."""
    searches = history.searches
    is_adaptive = any(each.is_adaptive for each in searches.values())
    rungs = halving.rungs_for(len(history.seeds), cut_short, is_adaptive)
    most = max(each.first_count for each in searches.values())
    extra = max(_FEWEST_EXTRA_TRIALS, int(WIDENING * most))
    new = {entry: list(each.trials) for entry, each in searches.items()}
    steps = {e: history.races.steps_of(e, searches[e].sweep_of(new[e])).mean() for e in new}
    for widenings in range(_MOST_WIDENINGS + 1):
        history.races.expected = sum(
            steps[e] * (reserve + halving.work(rungs, len(t))) for e, t in new.items()
        )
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
