"""`Tuning`: what `tune` returns."""

import copy
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxrace._results import coordinates, lookup, storage
from jaxrace._results.display import Summarised, Summary, remarks
from jaxrace._study import schema
from jaxrace._study.findings import Finding
from jaxrace._values import counted, snapshot
from jaxrace.stats import _choice as choice
from jaxrace.stats._robust import interquartile_mean

if TYPE_CHECKING:
    from jaxrace.plot._studies import TuningPlots


class Tuning(Summarised):
    """Each entry's best configuration, and the trials that found it.

    Attributes:
        data: Every trial's first and last scores, as an `xarray.Dataset` over
            `(config, seed, step)`. They are NaN on the seeds that a trial never met.
    """

    def __init__(self, data: xr.Dataset, best: Mapping[str, dict[str, Any]] | None = None) -> None:
        self.data = data
        self._best = snapshot(best) or schema.stored_best(data)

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
        return [finding.text for finding in schema.findings_of(self.data)]

    @property
    def plot(self) -> "TuningPlots":
        """Pictures: `plot.tuning_curves()`."""
        from jaxrace.plot._studies import TuningPlots

        return TuningPlots(self.data, list(schema.winners_of(self.data).values()))

    def best(self, entry: str | None = None) -> dict[str, Any]:
        """The keyword arguments of an entry's best configuration, so `factory(**best)` works.

        Raises:
            ValueError: If no configuration has a finite score.
        """
        entry = lookup.entry_name(self.data, entry)
        if np.isposinf(self._winning_costs()[list(self._best).index(entry)]):
            metric = self.data.attrs["metric"]
            how = "missed the target" if metric == "steps_to_target" else "diverged"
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
        winners = list(schema.winners_of(self.data).values())
        diverged = (self.data["diverged_at"].values[winners] >= 0).mean(axis=1)
        scores = {metric: choice.sign(self.data, metric) * costs}
        table = board(self.data, scores, diverged, schema.findings_of(self.data))
        return table.iloc[choice.order(costs, diverged)]

    def save(self, path: storage.PathLike) -> None:
        """Write a netCDF file for `jaxrace.load`. If that fails, an older file stays whole."""
        storage.save_study(path, "tuning", [self.data])

    def _winning_costs(self) -> np.ndarray:
        costs = choice.final_costs(self.data, self.data.attrs["metric"])[0]
        return interquartile_mean(costs[list(schema.winners_of(self.data).values())])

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
    entries = counted(len(schema.winners_of(data)), "entry", "entries")
    steps = counted(int(data.attrs["steps"]), "step")
    return f"{kind} on {data.attrs['problem']}: {entries}, {steps} a run, {steps_run:,} in all"


def board(
    data: xr.Dataset, scores: Mapping[str, Any], diverged: np.ndarray, found: Iterable[Finding]
) -> pd.DataFrame:
    """A leaderboard in the order of the entries: the scores, and then what a tuning chose."""
    winners = schema.winners_of(data)
    trials = [len(positions) for positions in lookup.entry_positions(data).values()]
    chosen = coordinates.swept_values(data, list(winners.values()))
    kinds = {e: ["untuned"] * (count == 1) for e, count in zip(winners, trials, strict=True)}
    for finding in found:
        kinds.get(finding.entry, []).append(finding.kind)
    notes = [", ".join(dict.fromkeys(own)) for own in kinds.values()]
    columns = {**scores, "trials": trials, **chosen, "diverged": diverged, "note": notes}
    return pd.DataFrame(columns, pd.Index(list(winners), name="entry"))
