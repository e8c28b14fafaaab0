"""How each run of a study began and ended, and what differences matter."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import xarray as xr

from jaxrace._result import ranking
from jaxrace._result.ranking import interquartile_mean, quantile, starting_costs
from jaxrace._result.result import Result
from jaxrace._result.schema import TO_TARGET, default_metric, progress_metrics, watched_names
from jaxrace._resume import OtherFormError
from jaxrace._sweep import Sweep
from jaxrace._tuning.earlier import Earlier
from jaxrace._tuning.races import Races
from jaxrace._tuning.trials import Search, Trial

Trials = Mapping[str, Sequence[Trial]]  # by entry

# Scores with lower better. "cost" is the ranking metric. "tie" is the default metric, which settles
# ties; or, where arrival ranks, the one that has the target. "loss" is the training loss, or else
# the default metric. "fit" is the ranking metric on the training set, or "loss" for a target.
_SCORES = ("cost", "fit", "tie", "loss")
_FIELDS = (*_SCORES, *(f"{name}_start" for name in _SCORES), "diverged_at", "overflowed")
RUN = np.dtype([(name, np.float64) for name in _FIELDS])

# No margin but rounding error depends on where a score's zero lies, or on its unit.
_LOSSES = ("loss", "val_loss", "test_loss")


class Curves(NamedTuple):
    """What one race recorded of some trials, on the seeds from `first_seed` on."""

    data: xr.Dataset
    keys: Mapping[tuple[str, Trial], int]  # each trial's position in it
    first_seed: int


class History:
    """Runs trials on the first so many seeds, and remembers them.

    Attributes:
        seeds: The tuning seeds: just the first, once a race has shown that nothing is random.
        attrs: The attributes of the first race.
        names: The metric behind each score of a `RUN`.
        signs: For each of those scores, what turns its metric into a cost, and back.
        curves: Kept only if the study was asked to record or to watch.
    """

    def __init__(
        self,
        races: Races,
        searches: Mapping[str, Search],
        metric: str,
        seeds: Sequence[int],
        earlier: Earlier | None,
    ) -> None:
        self.races, self.searches, self.metric, self.seeds = races, searches, metric, seeds
        self.attrs: dict[Any, Any] = {}
        self.names: dict[str, str] = {}
        self.signs: dict[str, int] = {}
        self.curves: list[Curves] = []
        self._earlier = earlier or None
        self._earlier_runs = as_runs(earlier.data, metric) if earlier else np.empty(0, RUN)
        self._runs: dict[tuple[str, Trial, int], np.ndarray] = {}
        self._paused: dict[tuple[str, Trial], tuple[Result, int]] = {}  # with its part of a run
        self._keeps_curves = any(races.options[name] is not None for name in ("record", "watch"))
        problem = races.problem
        is_exact = problem._is_exact and problem.draws is None
        # Such a target is seen only at the recorded steps, so those must not be few.
        self._samples_target = (metric in TO_TARGET or races.stops) and not is_exact

    def runs(self, entry: str, trial: Trial, part: int = 1) -> np.ndarray:
        """A `RUN` for each seed that the trial has met, for `1 / part` of its budget."""
        return self._runs.get((entry, trial, part), np.empty(0, RUN))[: len(self.seeds)]

    def probed(self) -> dict[str, list[tuple[Trial, list[Any]]]]:
        """Each entry's probes with their runs, which a later study need not make again."""
        trials = {entry: set(search.trials) for entry, search in self.searches.items()}
        found: dict[str, list[tuple[Trial, list[Any]]]] = {entry: [] for entry in trials}
        for (entry, trial, _), runs in self._runs.items():
            # A probe may be a later study's trial, which would then lack its curves.
            if trial not in trials[entry] and not self._keeps_curves:
                found[entry].append((trial, runs.tolist()))
        return found

    def sweeps_of(self, trials: Mapping[str, Trial]) -> dict[str, Sweep]:
        """One trial of each entry, as entries to race."""
        return {entry: self.searches[entry].sweep_of([trial]) for entry, trial in trials.items()}

    def rounding(self, field: str, cost: float, start: float) -> float:
        return rounding(self.attrs, self.names[field], cost, start)

    def run(self, wanted: Trials, seeds: int, part: int = 1) -> None:
        """See that each trial has met the first `seeds` seeds, in as few races as can be."""
        seeds = min(seeds, len(self.seeds))
        if part == 1:
            self._reuse(wanted, seeds)
        paused, self._paused = self._paused, {}
        batches: dict[tuple[Result, int] | None, dict[str, list[list[Trial]]]] = {}
        for entry, trials in wanted.items():
            short = [t for t in dict.fromkeys(trials) if len(self.runs(entry, t, part)) < seeds]
            for trunk in dict.fromkeys(paused.get((entry, t)) for t in short):
                own = [t for t in short if paused.get((entry, t)) == trunk]
                batches.setdefault(trunk, {})[entry] = self.searches[entry].batches(own)
        for trunk, by_entry in batches.items():
            for together in itertools.zip_longest(*by_entry.values()):
                pairs = zip(by_entry, together, strict=True)
                self._race({entry: batch for entry, batch in pairs if batch}, seeds, part, trunk)
        if not self.attrs and self._earlier:
            self._learn(self._earlier.data)

    def _reuse(self, wanted: Trials, seeds: int) -> None:
        if (earlier := self._earlier) is None:
            return
        found = {(e, t): earlier.position(e, t) for e, trials in wanted.items() for t in trials}
        keys = {key: position for key, position in found.items() if position is not None}
        for key, position in found.items():
            if position is None:
                runs = np.array(earlier.probed(*key), RUN)
            else:
                runs = self._earlier_runs[position]
                runs = runs[~np.isnan(runs["loss_start"])]
            if earlier.data.attrs["deterministic"]:  # A newcomer may be random.
                runs = runs.repeat(seeds)
            if min(len(runs), seeds) > len(self.runs(*key)):
                self._runs[*key, 1] = runs[:seeds]
        if self._keeps_curves:
            met = np.minimum(np.arange(seeds), earlier.data.sizes["seed"] - 1)
            met = met if earlier.data.attrs["deterministic"] else np.unique(met)
            self.curves.append(Curves(self._recorded(earlier.data).isel(seed=met), keys, 0))

    def _race(
        self, wanted: Trials, seeds: int, part: int, trunk: tuple[Result, int] | None
    ) -> None:
        entries = {entry: self.searches[entry].sweep_of(trials) for entry, trials in wanted.items()}
        keys = [(entry, trial) for entry, trials in wanted.items() for trial in trials]
        met = min(len(self.runs(*key, part)) for key in keys)
        # A pause would add record points for some seeds, at which only they could arrive.
        pauses = part > 1 and not self._samples_target
        pauses = pauses and all(self.races.steps_of(*x).min() >= 9 for x in entries.items())
        result = self._go_on(entries, self.seeds[met:seeds], part, trunk, pauses)
        if "state" in (data := result.data):
            self._paused |= dict.fromkeys(keys, (result, part))
        if not self.attrs:
            self._learn(data)
        if self._keeps_curves and part == 1:
            self.curves.append(
                Curves(self._recorded(data), {x: i for i, x in enumerate(keys)}, met)
            )
        for key, runs in zip(keys, as_runs(data, self.metric), strict=True):
            known = self.runs(*key, part)
            self._runs[*key, part] = np.concatenate([known, runs[len(known) - met :]])

    def _learn(self, data: xr.Dataset) -> None:
        """Take in what the first race shows."""
        self.attrs, self.names = dict(data.attrs), _names(data, self.metric)
        self.signs = {field: ranking.sign(data, name) for field, name in self.names.items()}
        if self._earlier:
            self.attrs["deterministic"] &= self._earlier.data.attrs["deterministic"]
        self.seeds = self.seeds[:1] if self.attrs["deterministic"] else self.seeds

    def _recorded(self, data: xr.Dataset) -> xr.Dataset:
        scores = [name for name in _names(data, self.metric).values() if name not in TO_TARGET]
        return data[list(dict.fromkeys([*scores, *watched_names(data)]))]

    def _go_on(
        self,
        entries: Mapping[str, Sweep],
        seeds: Sequence[int],
        part: int,
        trunk: tuple[Result, int] | None,
        pauses: bool,
    ) -> Result:
        """Race on from `trunk` and keep the states, as far as that can be done."""
        (earlier, before), record = trunk or (None, 0), self.races.options["record"]
        if not (self._keeps_curves or self._samples_target):
            record = 1
        elif part > 1 and np.ndim(record):  # Listed steps may lie beyond a short run.
            record = len(record)
        options = {"record": record, "resume": earlier, "keep": "state" if pauses else "none"}
        try:
            return self.races(entries, seeds, self.metric, (before, part), **options)
        except OtherFormError:  # Survivors that are all ints, say, are no longer traced as floats.
            return self._go_on(entries, seeds, part, None, pauses)
        except MemoryError:
            if not pauses:
                raise
        return self._go_on(entries, seeds, part, trunk, pauses=False)

    def ranked(self, entry: str, trials: Sequence[Trial], seeds: int, part: int = 1) -> list[Trial]:
        """The trials, best first on the first `seeds` seeds, with ties settled as in a race."""
        if not trials:
            return []
        runs = np.stack([self.runs(entry, trial, part)[:seeds] for trial in trials])
        diverged = (runs["diverged_at"] >= 0).sum(axis=1)
        cost, tie_break = (interquartile_mean(runs[field]) for field in ("cost", "tie"))
        return [trials[i] for i in ranking.order(cost, diverged, tie_break)]


def as_runs(data: xr.Dataset, metric: str) -> np.ndarray:
    """A race on one problem as a (config, seed) array of `RUN`."""
    runs = np.empty(data["diverged_at"].shape, RUN)
    for field, name in _names(data, metric).items():
        runs[field] = ranking.final_costs(data, name)[0]
        runs[f"{field}_start"] = starting_costs(data, name)
    runs["diverged_at"] = data["diverged_at"].values
    runs["overflowed"] = data.get("overflowed", False)
    return runs


def _names(data: xr.Dataset, metric: str) -> dict[str, str]:
    loss, twin = str(progress_metrics(data)[0]), metric.removeprefix("val_")
    is_alike = twin in data and data[twin].attrs["better"] == data[metric].attrs["better"]
    fit = loss if metric in TO_TARGET else twin if is_alike else metric
    tie = data.attrs.get("target_metric") if metric in TO_TARGET else None
    return {"cost": metric, "fit": fit, "tie": tie or default_metric(data), "loss": loss}


def median(values: np.ndarray) -> float:
    return float(quantile(values, 0.5))


def distance(a: float, b: float) -> float:
    """How far apart two costs are; 0 if that is not finite."""
    return abs(a - b) if np.isfinite(a) and np.isfinite(b) else 0.0


def spread(costs: np.ndarray) -> float:
    """The interquartile range of the finite costs."""
    finite = costs[np.isfinite(costs)]
    return distance(*quantile(finite, [0.25, 0.75]).tolist()) if len(finite) else 0.0


def rounding(attrs: Mapping[Any, Any], metric: str, cost: float, start: float) -> float:
    """The error that rounding may leave in a cost, in a race with these attributes."""
    dtype = attrs["dtype"]
    halves = json.loads(attrs.get("half_precision", "[]")) if metric in _LOSSES else []
    returned = next((half["loss"] for half in halves if "loss" in half), dtype)
    # The score's last operations each round it. And near a minimum the loss is quadratic, so
    # parameters off by eps leave a loss of about eps² of its fall.
    return max(
        4 * float(jnp.finfo(returned).eps) * distance(cost, 0.0),
        100 * float(jnp.finfo(dtype).eps) ** 2 * distance(cost, start),
    )
