"""`Comparison`: what `compare` returns for one problem."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxrace._result import Result
from jaxrace._results import lookup, storage
from jaxrace._results.display import Summarised, Summary, remarks
from jaxrace._study import schema
from jaxrace._study.tuning import NO_RANDOMNESS, Tuning, board, headline
from jaxrace._study.verdict import Verdict, held_out_twin, judge
from jaxrace._values import counted
from jaxrace.stats import _choice as choice
from jaxrace.stats._intervals import FEWEST_SEEDS, median_interval

if TYPE_CHECKING:
    from jaxrace.plot._studies import ComparisonPlots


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
        return [finding.text for finding in schema.findings_of(self.result.data)]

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
        values = choice.sign(data, metric) * choice.final_costs(data, metric)[0]
        coords = {"entry": data["entry"].values, "seed": data["seed"].values}
        attrs = {**data[metric].attrs, "deterministic": data.attrs["deterministic"]}
        return xr.DataArray(values.astype(np.float64), coords, list(coords), metric, attrs)

    def leaderboard(self, metric: str | None = None) -> pd.DataFrame:
        """The entries, best first: the median over the fresh seeds, and its 95% interval.

        An entry that diverged on more than a quarter of the seeds comes after those that did not.
        """
        data, metric = self.result.data, self._metric(metric)
        columns = self._estimates(metric, "")
        if twin := held_out_twin(data, metric):
            columns |= self._estimates(twin, "test_")
        diverged = (data["diverged_at"].values >= 0).mean(axis=1)
        order = np.lexsort((diverged, choice.sign(data, metric) * columns[metric], diverged > 0.25))
        return board(self.tuning.data, columns, diverged, schema.findings_of(data)).iloc[order]

    def verdict(self, a: str, b: str, metric: str | None = None) -> Verdict:
        """Whether `a` or `b` is better. Its `winner` is None for "cannot tell".

        The interval is corrected for every pair of entries, so all of them may be asked about.
        """
        data = self.result.data
        a, b = lookup.entry_name(data, a), lookup.entry_name(data, b)
        if a == b:
            raise ValueError(f"A verdict needs two different entries, not {a!r} twice.")
        return judge(data, self.tuning.data, a, b, self._metric(metric))

    def save(self, path: storage.PathLike) -> None:
        """Write a netCDF file for `jaxrace.load`. If that fails, an older file stays whole."""
        storage.save_study(path, "comparison", [self.tuning.data, self.result.data])

    def _metric(self, metric: str | None) -> str:
        metric = self.tuning.data.attrs["metric"] if metric is None else metric
        return lookup.ranking_metric(self.result.data, metric)

    def _estimates(self, metric: str, prefix: str) -> dict[str, np.ndarray]:
        data = self.result.data
        sign = choice.sign(data, metric)
        costs = choice.final_costs(data, metric)[0]
        median, *ends = sign * np.array([median_interval(own) for own in costs]).T
        if data.attrs["deterministic"] or data.sizes["seed"] < FEWEST_SEEDS:
            ends = [np.full_like(median, np.nan)] * 2
        return {metric: median, f"{prefix}low": ends[::sign][0], f"{prefix}high": ends[::sign][1]}

    def _summary(self) -> Summary:
        table, seeds = self.leaderboard(), self.result.data.sizes["seed"]
        said = [f"Scores are medians over {counted(seeds, 'fresh seed')}."]
        if self.result.data.attrs["deterministic"]:
            said = [NO_RANDOMNESS]
        elif seeds < FEWEST_SEEDS:
            said[0] += f" That is too few for an interval, which takes {FEWEST_SEEDS}."
        if len(table) > 1:
            said.append(str(self.verdict(*table.index[:2])))
        title = headline("Comparison", self.tuning.data, self.steps_run)
        return Summary(title, table, [*said, *remarks(self.result.data)], self.warnings)
