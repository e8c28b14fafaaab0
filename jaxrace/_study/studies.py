"""`tune` and `compare`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxrace import _options
from jaxrace._arguments import whole_number
from jaxrace._progress import Progress
from jaxrace._results.schema import storable_attrs
from jaxrace._search.sweep import Sweep
from jaxrace._study import findings, options, schema
from jaxrace._study.comparison import Comparison
from jaxrace._study.learning import Learning
from jaxrace._study.ledger import Ledger, as_runs
from jaxrace._study.racing import Racing
from jaxrace._study.search import search
from jaxrace._study.suite import Suite
from jaxrace._study.trials import Search
from jaxrace._study.tuning import Tuning
from jaxrace.problems import Problem


def tune(
    problem: Problem,
    entries: Any,
    *,
    steps: int,
    trials: int = 64,
    seeds: Any = 16,
    metric: str | None = None,
    target: float | None = None,
    widen: bool = True,
    limits: Mapping[str, tuple[float, float]] | None = None,
    cut_short: bool = False,
    sample_seed: int = 0,
    checkpoint: Any = None,
    memory: Any = None,
    devices: Any = None,
    progress: Any = None,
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
            the final `val_loss` where there is one, else the final `loss`.
        target: The loss to reach, for `steps_to_target`.
        widen: Whether to search beyond a range whose best value lies on its edge, where the legal
            values are known. Every entry then gets the same number of extra trials.
        limits: The legal values of further arguments, as `{name: (low, high)}`, ends included.
        cut_short: Whether to drop trials after short runs. It saves steps, and favours those that
            start fast.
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
    plan = _plan(entries, steps, trials, seeds, widen, limits, cut_short, sample_seed)
    target = options.as_targets(target, {name: problem})[name]
    metric = options.as_metric(metric, problem, target)
    with Progress(progress, "Tuning") as report:
        racing = _racing(problem, target, _folder(checkpoint), memory, devices, report)
        tuning, _ = plan.tune(plan.ledger(racing, metric), 0)
        report(1.0)
    return tuning


def compare(
    problem: Any,
    entries: Any,
    *,
    steps: int,
    trials: int = 64,
    seeds: Any = 16,
    report_seeds: Any = 16,
    metric: str | None = None,
    target: float | Mapping[str, float] | None = None,
    widen: bool = True,
    limits: Mapping[str, tuple[float, float]] | None = None,
    cut_short: bool = False,
    sample_seed: int = 0,
    checkpoint: Any = None,
    memory: Any = None,
    devices: Any = None,
    progress: Any = None,
) -> Any:
    """Tune every entry, then score the winners on fresh seeds that they all share.

    The other arguments are those of `tune`.

    Args:
        problem: A `Problem`, or a dict or a sweep of them.
        report_seeds: How many fresh seeds, or a list of them. A verdict takes at least 6 between
            two entries, and 9 among five.
        target: The loss to reach; for several problems, it may be a dict with one for each.

    Returns:
        A `Comparison`, or for several problems a `Suite`, which maps their names to one each.
    """
    problems, is_suite = options.as_problems(problem), not isinstance(problem, Problem)
    plan = _plan(entries, steps, trials, seeds, widen, limits, cut_short, sample_seed)
    targets, folder = options.as_targets(target, problems), _folder(checkpoint)
    metrics, fresh = {}, {}
    for turn, (name, each) in enumerate(problems.items()):
        with _options.blaming(_options.problem_title(name if is_suite else "")):
            metrics[name] = options.as_metric(metric, each, targets[name])
            options.check_scoring(each, plan.entries)
        fresh[name] = options.fresh_seeds(report_seeds, plan.seeds, turn)

    comparisons = {}
    with Progress(progress, "Comparing") as report:
        for turn, (name, each) in enumerate(problems.items()):

            def report_share(share: float, turn: int = turn) -> None:
                report((turn + share) / len(problems))

            own = folder / f"problem-{turn}" if folder and is_suite else folder
            racing = _racing(each, targets[name], own, memory, devices, report_share)
            comparisons[name] = plan.compare(racing, metrics[name], fresh[name])
        report(1.0)
    return Suite(comparisons) if is_suite else comparisons[name]


@dataclass(frozen=True)
class _Plan:
    """The checked settings that hold for every problem of a study."""

    entries: Mapping[str, Sweep]
    steps: int
    trials: int
    seeds: Sequence[int]
    widen: bool
    limits: Mapping[str, tuple[float, float]]
    cut_short: bool
    sample_seed: int

    def ledger(self, racing: Racing, metric: str) -> Ledger:
        searches = {}
        for name, sweep in self.entries.items():
            with _options.blaming(f"Entry {name!r}"):
                searches[name] = Search(sweep, self.trials, self.limits, self.sample_seed)
        # On a data set a target is seen only at the recorded steps. The default ones are the same
        # in every race of this length.
        record = None if metric == "steps_to_target" and racing.problem.data is not None else 1
        return Ledger(racing, searches, metric, self.seeds, self.steps, record)

    def tune(self, ledger: Ledger, reserve: int) -> tuple[Tuning, dict[str, Sweep]]:
        """The tuning, and each entry's winner as a sweep of one."""
        winners, found = search(ledger, self.widen, self.cut_short, reserve)
        best = {entry: ledger.searches[entry].arguments(t) for entry, t in winners.items()}
        sweeps = {entry: ledger.searches[entry].sweep_of([t]) for entry, t in winners.items()}
        return Tuning(schema.build(ledger, winners, found), best), sweeps

    def compare(self, racing: Racing, metric: str, seeds: Sequence[int]) -> Comparison:
        ledger = self.ledger(racing, metric)
        tuning, winners = self.tune(ledger, len(self.entries) * len(seeds) * self.steps)
        result = racing(winners, seeds, self.steps)
        runs = dict(zip(winners, as_runs(result.data, metric), strict=True))
        found = [
            *findings.of_runs(Learning(ledger, runs)),
            *(f for f in schema.findings_of(tuning.data) if f.kind not in findings.OF_RUNS),
            *findings.of_work(result.data),
        ]
        steps_run = racing.steps_run - tuning.steps_run
        result.data.attrs |= storable_attrs({"findings": found, "steps_run": steps_run})
        return Comparison(tuning, result)


def _plan(
    entries: Any,
    steps: Any,
    trials: Any,
    seeds: Any,
    widen: Any,
    limits: Any,
    cut_short: Any,
    sample_seed: Any,
) -> _Plan:
    entries = options.as_entries(entries)
    options.check_argument_names(entries)
    seeds = options.as_seeds("seeds", seeds)
    return _Plan(
        entries,
        whole_number("steps", steps),
        options.as_trials(trials, entries, len(seeds)),
        seeds,
        bool(widen),
        options.as_limits(limits, entries),
        bool(cut_short),
        whole_number("sample_seed", sample_seed, least=0),
    )


def _folder(checkpoint: Any) -> Path | None:
    return None if checkpoint is None else Path(checkpoint).expanduser()


def _racing(
    problem: Problem,
    target: float | None,
    folder: Path | None,
    memory: Any,
    devices: Any,
    report: Callable[[float], None],
) -> Racing:
    given = {"target": target, "memory": memory, "devices": devices}
    return Racing(problem, {k: v for k, v in given.items() if v is not None}, folder, report)
