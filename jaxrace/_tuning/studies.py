"""What `tune` and `compare` return, and `load`, for everything that has a `save`."""

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxrace._report import markup, paper
from jaxrace._report.markup import Format
from jaxrace._result import files, folder, lookup, ranking, schema
from jaxrace._result.display import Summarised, Summary, remarks
from jaxrace._result.ranking import interquartile_mean
from jaxrace._result.result import Result
from jaxrace._tuning import dataset, tiers
from jaxrace._tuning.verdicts import Judge, Verdict, held_out_twin
from jaxrace._tuning.warnings import Finding
from jaxrace._values import counted, snapshot
from jaxrace.stats._intervals import FEWEST_SEEDS, median_interval
from jaxrace.stats._tables import stacked

if TYPE_CHECKING:
    from jaxrace.plot._studies import ComparisonPlots, SuitePlots, TuningPlots


class Tuning(Summarised):
    """Each entry's best configuration, and the trials that found it.

    Attributes:
        data: Every trial's first and last scores, as an `xarray.Dataset` over
            `(config, seed, step)`. They are NaN on the seeds that a trial never met. With
            `record` or `watch`, it holds whole curves.
    """

    def __init__(self, data: xr.Dataset, best: Mapping[str, dict[str, Any]] | None = None) -> None:
        self.data = data
        self._best = snapshot(best) or dataset.stored_best(data)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds what a file would, and so none of the user's code."""
        return Tuning, (self.data,)

    def __copy__(self) -> "Tuning":
        return Tuning(self.data, self._best)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tuning":
        return Tuning(copy.deepcopy(self.data, memo), self._best)

    @property
    def steps_run(self) -> int:
        """Every step of every run."""
        return int(self.data.attrs["steps_run"])

    @property
    def warnings(self) -> list[str]:
        """What to know before trusting the result, a sentence or two for each finding."""
        return [finding.text for finding in dataset.findings_of(self.data)]

    @property
    def plot(self) -> "TuningPlots":
        """Pictures: `plot.tuning_curves()`."""
        from jaxrace.plot._studies import TuningPlots

        return TuningPlots(self.data, list(dataset.winners_of(self.data).values()))

    def best(self, entry: str | None = None) -> dict[str, Any]:
        """The keyword arguments of an entry's best configuration, so `factory(**best)` works.

        Raises:
            ValueError: If no configuration has a finite score.
        """
        entry = lookup.entry_name(self.data, entry)
        if np.isposinf(self._winning_costs()[list(self._best).index(entry)]):
            metric = self.data.attrs["metric"]
            how = "missed the target" if metric in schema.TO_TARGET else "diverged"
            raise ValueError(
                f"Every configuration of {entry!r} {how} on more than a quarter of the seeds, so "
                "none is best. Try other learning rates, or for a target more steps."
            )
        return snapshot(self._best[entry])

    def leaderboard(self) -> pd.DataFrame:
        """The entries, best first, by their interquartile mean over the tuning seeds.

        Those seeds also chose the configurations, so the scores flatter. `compare` gives fair ones.
        """
        metric, costs = self.data.attrs["metric"], self._winning_costs()
        winners = list(dataset.winners_of(self.data).values())
        diverged = (self.data["diverged_at"].values[winners] >= 0).mean(axis=1)
        scores = {metric: ranking.sign(self.data, metric) * costs}
        table = board(self.data, scores, diverged, dataset.findings_of(self.data))
        return table.iloc[ranking.order(costs, diverged)]

    def table(self, *, format: Format = "markdown") -> str:
        """The leaderboard, with the chosen arguments, as "markdown" or "latex" for a paper."""
        summary = self._summary()
        said = [f"{summary.headline}.", *summary.remarks]
        return markup.table(paper.of_tuning(self.leaderboard()), said, format)

    def save(self, path: files.PathLike) -> None:
        """Write a netCDF file for `jaxrace.load`. If that fails, an older file stays whole."""
        files.save_study(path, "tuning", [self.data])

    def report(self, path: files.PathLike) -> None:
        """Write one HTML file that needs no network and no Python. See `Result.report`."""
        from jaxrace._report import contents

        contents.of_tuning(self, path)

    def _winning_costs(self) -> np.ndarray:
        costs = ranking.final_costs(self.data, self.data.attrs["metric"])[0]
        return interquartile_mean(costs[list(dataset.winners_of(self.data).values())])

    def _summary(self) -> Summary:
        remark = (
            NO_RANDOMNESS
            if self.data.attrs["deterministic"]
            else f"Scores are on the {counted(self.data.sizes['seed'], 'seed')} that chose the "
            "winners, and so flatter them. `compare` scores on fresh seeds."
        )
        title = headline("Tuning", self.data, self.steps_run)
        return Summary(title, self.leaderboard(), [remark, *remarks(self.data)], self.warnings)


NO_RANDOMNESS = "Nothing here is random, so each score is one run's and has no interval."


def headline(kind: str, data: xr.Dataset, steps_run: int) -> str:
    entries = counted(len(dataset.winners_of(data)), "entry", "entries")
    is_uneven = "step_budget" in data or "stop" in data.attrs
    steps = "up to " * is_uneven + counted(int(data.attrs["steps"]), "step")
    return f"{kind} on {data.attrs['problem']}: {entries}, {steps} a run, {steps_run:,} in all"


def board(
    data: xr.Dataset, scores: Mapping[str, Any], diverged: np.ndarray, found: Iterable[Finding]
) -> pd.DataFrame:
    """A leaderboard in the order of the entries: the scores, and then what a tuning chose."""
    winners = dataset.winners_of(data)
    trials = [len(positions) for positions in lookup.entry_positions(data).values()]
    chosen = schema.swept_values(data, list(winners.values()))
    if "step_budget" in data:
        chosen["step_budget"] = data["step_budget"].values[list(winners.values()), 0]
    kinds = {e: ["untuned"] * (count == 1) for e, count in zip(winners, trials, strict=True)}
    for finding in found:
        kinds.get(finding.entry, []).append(finding.kind)
    notes = [", ".join(dict.fromkeys(own)) for own in kinds.values()]
    chosen = {f"{name} (argument)" if name in scores else name: x for name, x in chosen.items()}
    columns = {**scores, "trials": trials, **chosen, "diverged": diverged, "note": notes}
    return pd.DataFrame(columns, pd.Index(list(winners), name="entry"))


class Comparison(Summarised):
    """Tuned entries, scored on seeds that took no part in the tuning.

    Attributes:
        tuning: The search for each entry's best configuration.
        result: The race of those configurations on the fresh seeds, with their curves.

    Wherever a method takes `metric`, the default is the one that the entries were tuned for.
    Another, one of the test set included, scores the same configurations.
    """

    def __init__(self, tuning: Tuning, result: Result) -> None:
        self.tuning, self.result = tuning, result

    @property
    def steps_run(self) -> int:
        """Every step of every run, the tuning's included."""
        return self.tuning.steps_run + int(self.result.data.attrs["steps_run"])

    @property
    def warnings(self) -> list[str]:
        """What to know before trusting the result, a sentence or two for each finding."""
        return [finding.text for finding in dataset.findings_of(self.result.data)]

    @property
    def plot(self) -> "ComparisonPlots":
        """Pictures: `plot.leaderboard()` and `plot.tuning_curves()`."""
        from jaxrace.plot._studies import ComparisonPlots

        return ComparisonPlots(self.tuning.plot, self.leaderboard, self.scores)

    def best(self, entry: str | None = None) -> dict[str, Any]:
        """The keyword arguments of an entry's best configuration. See `Tuning.best`."""
        return self.tuning.best(entry)

    def scores(self, metric: str | None = None) -> xr.DataArray:
        """Each entry's final metric on each fresh seed: the worst infinity if the run failed."""
        data, metric = self.result.data, self._metric(metric)
        values = ranking.sign(data, metric) * ranking.final_costs(data, metric)[0]
        coords = {"entry": data["entry"].values, "seed": data["seed"].values}
        attrs = {**data[metric].attrs, "deterministic": data.attrs["deterministic"]}
        return xr.DataArray(values.astype(np.float64), coords, list(coords), metric, attrs)

    def leaderboard(self, metric: str | None = None) -> pd.DataFrame:
        """The entries, best first: the median over the fresh seeds, and its 95% interval.

        An entry is in the tiers from `tier` to `last_tier`. Two that `verdict` cannot tell apart
        always share one, and of two that share none, the first beats the second. An entry on which
        no verdict can be given, as it never learned, say, has none. `beaten_by` counts the
        verdicts that an entry loses.

        The order follows the verdicts and their paired differences, and so not always the medians.
        An entry that diverged on more than a quarter of the seeds comes after those that did not.
        """
        data, metric = self.result.data, self._metric(metric)
        standing = self._standing(metric)
        columns = self._estimates(metric, "") | standing.columns
        if twin := held_out_twin(data, metric):
            columns |= self._estimates(twin, "test_")
        diverged = (data["diverged_at"].values >= 0).mean(axis=1)
        table = board(self.tuning.data, columns, diverged, dataset.findings_of(data))
        return table.iloc[standing.order]

    def table(self, metric: str | None = None, *, format: Format = "markdown") -> str:
        """The leaderboard as "markdown" or "latex" for a paper, rounded to its intervals.

        Sentences for a caption come with it: below it in Markdown, and as a comment in LaTeX.
        `tuning.table()` has the chosen arguments.
        """
        table, data = self.leaderboard(metric), self.result.data
        said = [f"{self._headline()}.", self._way(metric), self._legend(table), *remarks(data)]
        return markup.table(paper.of_standing(table), said, format)

    def verdict(self, a: str, b: str, metric: str | None = None) -> Verdict:
        """Whether `a` or `b` is better. Its `winner` is None for "cannot tell".

        The interval is corrected for every pair of entries, so all of them may be asked about.
        """
        data = self.result.data
        a, b = lookup.entry_name(data, a), lookup.entry_name(data, b)
        if a == b:
            raise ValueError(f"A verdict needs two different entries, not {a!r} twice.")
        return self._judge(metric).verdict(a, b)

    def save(self, path: files.PathLike) -> None:
        """Write a netCDF file for `jaxrace.load`. If that fails, an older file stays whole."""
        landscapes = self.result._landscapes_to_keep()
        files.save_study(path, "comparison", self._parts(), landscapes=landscapes)

    def report(self, path: files.PathLike) -> None:
        """Write one HTML file that needs no network and no Python. See `Result.report`."""
        from jaxrace._report import contents

        contents.of_comparison(self, path)

    def _parts(self) -> list[xr.Dataset]:
        return [self.tuning.data, files.with_costs(self.result.data, self.result._costs)]

    def _metric(self, metric: str | None) -> str:
        metric = self.tuning.data.attrs["metric"] if metric is None else metric
        return lookup.ranking_metric(self.result.data, metric)

    def _judge(self, metric: str | None = None) -> Judge:
        return Judge(self.result.data, self.tuning.data, self._metric(metric))

    def _standing(self, metric: str | None = None) -> tiers.Standing:
        if (metric := self._metric(metric)) not in self._standings:
            self._standings[metric] = tiers.of_comparison(self._judge(metric))
        return self._standings[metric]

    @functools.cached_property
    def _standings(self) -> dict[str, tiers.Standing]:
        """By metric. Each takes a verdict on every pair, and a report asks many times."""
        return {}

    def _estimates(self, metric: str, prefix: str) -> dict[str, np.ndarray]:
        data = self.result.data
        sign = ranking.sign(data, metric)
        costs = ranking.final_costs(data, metric)[0]
        median, *ends = sign * np.array([median_interval(own) for own in costs]).T
        if data.attrs["deterministic"] or data.sizes["seed"] < FEWEST_SEEDS:
            ends = [np.full_like(median, np.nan)] * 2
        return {metric: median, f"{prefix}low": ends[::sign][0], f"{prefix}high": ends[::sign][1]}

    def _summary(self) -> Summary:
        table = self.leaderboard()
        first = [str(self.verdict(*table.index[:2]))] if len(table) > 1 else []
        said = [self._legend(table), *first, *remarks(self.result.data)]
        return Summary(self._headline(), table, said, self.warnings)

    def _headline(self) -> str:
        return headline("Comparison", self.tuning.data, self.steps_run)

    def _way(self, metric: str | None) -> str:
        metric = self._metric(metric)
        return f"A {self.result.data[metric].attrs['better']} {metric} is better."

    def _legend(self, table: pd.DataFrame) -> str:
        """How to read the scores, the tiers and the order of this leaderboard."""
        data, metric = self.result.data, table.columns[0]
        said = [f"Scores are medians over {counted(data.sizes['seed'], 'fresh seed')}."]
        if data.attrs["deterministic"]:
            said = [NO_RANDOMNESS]
        elif data.sizes["seed"] < FEWEST_SEEDS:
            said.append(f"That is too few for an interval, which takes {FEWEST_SEEDS}.")
        costs = ranking.sign(data, metric) * table[metric][table["diverged"] <= 0.25]
        order = [] if costs.is_monotonic_increasing else [tiers.PAIRED_ORDER]
        return " ".join([*said, *tiers.rules(table), *order])


class Suite(Summarised, Mapping[str, Comparison]):
    """A `Comparison` for each problem, by name. Every entry was tuned anew on each."""

    def __init__(self, comparisons: Mapping[str, Comparison]) -> None:
        self._comparisons = dict(comparisons)

    def __getitem__(self, problem: str) -> Comparison:
        if problem not in self._comparisons:
            raise KeyError(str(lookup.unknown("problem", problem, list(self))))
        return self._comparisons[problem]

    def __iter__(self) -> Iterator[str]:
        return iter(self._comparisons)

    def __len__(self) -> int:
        return len(self._comparisons)

    @property
    def steps_run(self) -> int:
        """Every step of every run."""
        return sum(each.steps_run for each in self.values())

    @property
    def warnings(self) -> list[str]:
        """Every problem's warnings, each after the name of its problem."""
        return [f"{name}: {text}" for name, each in self.items() for text in each.warnings]

    @property
    def plot(self) -> "SuitePlots":
        """Pictures: `plot.profiles()`."""
        from jaxrace.plot._studies import SuitePlots

        return SuitePlots(next(iter(self.values())).tuning.plot, self.scores)

    def leaderboard(self, metric: str | None = None) -> pd.DataFrame:
        """Every problem's leaderboard, indexed by problem and entry."""
        return stacked({name: each.leaderboard(metric) for name, each in self.items()})

    def standing(self, metric: str | None = None) -> pd.DataFrame:
        """The entries over all problems, best first: `mean_rank`, its 95% interval, and tiers.

        Entries are ranked on each fresh seed of each problem, so every problem weighs the same.
        The interval covers the seeds, and says nothing of other problems.

        Here one entry beats another if its mean rank is lower by more than chance, corrected for
        all pairs, and it also wins more of their verdicts than it loses. Tiers and `beaten_by`
        follow from that as in `Comparison.leaderboard`.
        """
        return tiers.of_suite(
            [each.scores(metric) for each in self.values()],
            [each._standing(metric) for each in self.values()],
        )

    def table(self, metric: str | None = None, *, format: Format = "markdown") -> str:
        """The standing and each problem's medians, for a paper. See `Comparison.table`."""
        standing = self.standing(metric)
        boards = {name: each.leaderboard(metric) for name, each in self.items()}
        parts = [paper.of_standing(standing), paper.by_problem(boards, standing.index)]
        said = [tiers.MEAN_RANK, *tiers.rules(standing), paper.key_to(parts[1])]
        said += [*dict.fromkeys(each._way(metric) for each in self.values()), *self._remarks()]
        return markup.table(pd.concat(parts, axis=1), said, format)

    def scores(self, metric: str | None = None) -> xr.DataArray:
        """Final scores over `(problem, entry, seed)`, for the suite functions of `jaxrace.stats`.

        Each problem has fresh seeds of its own, so `seed` counts them and has no labels.
        """
        parts = [each.scores(metric) for each in self.values()]
        if len({part.attrs["better"] for part in parts}) > 1:
            ways = dict.fromkeys(f"a {part.attrs['better']} {part.name!r}" for part in parts)
            raise ValueError(f"The problems disagree on which way is better: {' and '.join(ways)}.")
        attrs = {
            "better": parts[0].attrs["better"],
            "deterministic": int(all(part.attrs["deterministic"] for part in parts)),
        }
        coords = {"problem": np.array(list(self), object), "entry": parts[0]["entry"].values}
        name = " or ".join(dict.fromkeys(str(part.name) for part in parts))
        return xr.DataArray(np.stack(parts), coords, [*coords, "seed"], name, attrs)

    def save(self, path: files.PathLike) -> None:
        """Write a netCDF file for `jaxrace.load`. If that fails, an older file stays whole."""
        parts = [data for each in self.values() for data in each._parts()]
        files.save_study(path, "suite", parts, list(self))

    def report(self, path: files.PathLike) -> None:
        """Write one HTML file that needs no network and no Python. See `Result.report`."""
        from jaxrace._report import contents

        contents.of_suite(self, path)

    def _summary(self) -> Summary:
        title = f"Comparisons on {counted(len(self), 'problem')}: {self.steps_run:,} steps in all"
        remark = "Scores are medians over fresh seeds. For verdicts, index by a problem's name."
        said = [remark, *self._remarks()]
        if len(standing := self.standing()) < 2:
            return Summary(title, self.leaderboard(), said, self.warnings)
        rules = " ".join([tiers.MEAN_RANK, *tiers.rules(standing)])
        each = Summary("On each problem", self.leaderboard(), said)
        return Summary(title, standing, [rules], self.warnings, details=each)

    def _remarks(self) -> list[str]:
        return [f"{name}: {text}" for name in self for text in remarks(self[name].result.data)]


def load(path: files.PathLike) -> Result | Tuning | Comparison | Suite:
    """Read a saved `Result`, `Tuning`, `Comparison` or `Suite`. The file holds no code.

    A race's checkpoint folder opens too, at any time, with what has been recorded so far.

    Raises:
        ValueError: If the file is truncated, is none of those, or comes from a newer jaxrace.
    """
    if Path(path).expanduser().is_dir():
        return Result(folder.load(path))
    kind, parts, names, landscapes = files.read(path)
    if kind == "race":
        return Result(parts[0], landscapes=landscapes, costs=files.take_costs(parts[0]))
    if kind == "tuning":
        return Tuning(parts[0])
    pairs = zip(parts[::2], parts[1::2], strict=True)
    comparisons = [
        Comparison(
            Tuning(trials), Result(report, landscapes=landscapes, costs=files.take_costs(report))
        )
        for trials, report in pairs
    ]
    return Suite(dict(zip(names, comparisons, strict=True))) if kind == "suite" else comparisons[0]
