"""How every run of a tuning began and ended, so that no trial meets a seed twice."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from jaxrace._results.schema import default_metric, progress_metrics
from jaxrace._search.sweep import Sweep
from jaxrace._study import margins
from jaxrace._study.racing import Races
from jaxrace._study.trials import Search, Trial
from jaxrace.stats import _choice as choice
from jaxrace.stats._choice import starting_costs
from jaxrace.stats._robust import interquartile_mean

Trials = Mapping[str, Sequence[Trial]]  # by entry

# Scores with lower better. "cost" is the ranking metric, and "tie" the default metric, which
# settles ties and has the target. "loss" is the training loss, or else the default metric again.
# "fit" is the ranking metric on the training set, or "loss" for a target.
_SCORES = ("cost", "fit", "tie", "loss")
_FIELDS = (*_SCORES, *(f"{name}_start" for name in _SCORES), "diverged_at", "overflowed")
RUN = np.dtype([(name, np.float64) for name in _FIELDS])


class History:
    """Runs trials on the first so many seeds, and remembers them.

    Attributes:
        seeds: The tuning seeds: just the first, once a race has shown that nothing is random.
        attrs: The attributes of the first race.
        names: The metric behind each score of a `RUN`.
        signs: For each of those scores, what turns its metric into a cost, and back.
    """

    def __init__(
        self,
        races: Races,
        searches: Mapping[str, Search],
        metric: str,
        seeds: Sequence[int],
        steps: int,
        record: Any,
    ) -> None:
        self.races, self.searches, self.metric = races, searches, metric
        self.seeds, self.steps, self._record = seeds, steps, record
        self.attrs: dict[Any, Any] = {}
        self.names: dict[str, str] = {}
        self.signs: dict[str, int] = {}
        self._runs: dict[tuple[str, Trial, int], np.ndarray] = {}

    def runs(self, entry: str, trial: Trial, steps: int | None = None) -> np.ndarray:
        """A `RUN` for each seed that the trial has met."""
        return self._runs.get((entry, trial, steps or self.steps), np.empty(0, RUN))

    def sweeps_of(self, trials: Mapping[str, Trial]) -> dict[str, Sweep]:
        """One trial of each entry, as entries to race."""
        return {entry: self.searches[entry].sweep_of([trial]) for entry, trial in trials.items()}

    def rounding(self, field: str, cost: float, start: float) -> float:
        return margins.rounding(self.attrs, self.names[field], cost, start)

    def run(self, wanted: Trials, seeds: int, steps: int | None = None) -> None:
        """See that each trial has met the first `seeds` seeds, in as few races as can be."""
        steps, seeds = steps or self.steps, min(seeds, len(self.seeds))
        batches = []
        for entry, trials in wanted.items():
            short = [t for t in dict.fromkeys(trials) if len(self.runs(entry, t, steps)) < seeds]
            batches.append([(entry, batch) for batch in self.searches[entry].batches(short)])
        for together in itertools.zip_longest(*batches):
            self._race(dict(filter(None, together)), seeds, steps)

    def _race(self, wanted: Trials, seeds: int, steps: int) -> None:
        entries = {entry: self.searches[entry].sweep_of(trials) for entry, trials in wanted.items()}
        keys = [(entry, trial, steps) for entry, trials in wanted.items() for trial in trials]
        met = min(len(self.runs(*key)) for key in keys)
        data = self.races(
            entries, self.seeds[met:seeds], steps, self.metric, record=self._record, keep="none"
        ).data
        if not self.attrs:
            self.attrs, self.names = dict(data.attrs), _names(data, self.metric)
            self.signs = {field: choice.sign(data, name) for field, name in self.names.items()}
            self.seeds = self.seeds[:1] if data.attrs["deterministic"] else self.seeds
        for key, runs in zip(keys, as_runs(data, self.metric), strict=True):
            known = self.runs(*key)
            self._runs[key] = np.concatenate([known, runs[len(known) - met :]])[: len(self.seeds)]

    def ranked(
        self, entry: str, trials: Sequence[Trial], seeds: int, steps: int | None = None
    ) -> list[Trial]:
        """The trials, best first on the first `seeds` seeds, with ties settled as in a race."""
        if not trials:
            return []
        runs = np.stack([self.runs(entry, trial, steps)[:seeds] for trial in trials])
        diverged = (runs["diverged_at"] >= 0).sum(axis=1)
        cost, tie_break = (interquartile_mean(runs[field]) for field in ("cost", "tie"))
        return [trials[i] for i in choice.order(cost, diverged, tie_break)]


def as_runs(data: xr.Dataset, metric: str) -> np.ndarray:
    """A race on one problem as a (config, seed) array of `RUN`."""
    runs = np.empty(data["diverged_at"].shape, RUN)
    for field, name in _names(data, metric).items():
        runs[field] = choice.final_costs(data, name)[0]
        runs[f"{field}_start"] = starting_costs(data, name)
    runs["diverged_at"] = data["diverged_at"].values
    runs["overflowed"] = data.get("overflowed", False)
    return runs


def _names(data: xr.Dataset, metric: str) -> dict[str, str]:
    loss, twin = str(progress_metrics(data)[0]), metric.removeprefix("val_")
    is_alike = twin in data and data[twin].attrs["better"] == data[metric].attrs["better"]
    fit = loss if metric == "steps_to_target" else twin if is_alike else metric
    return {"cost": metric, "fit": fit, "tie": default_metric(data), "loss": loss}
