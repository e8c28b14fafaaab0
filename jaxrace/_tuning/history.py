"""The races of a study, how each of their runs began and ended, and what differences matter."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr

from jaxrace._race import race
from jaxrace._result import ranking
from jaxrace._result.files import PathLike
from jaxrace._result.ranking import interquartile_mean, quantile, starting_costs
from jaxrace._result.result import Result
from jaxrace._result.schema import default_metric, progress_metrics
from jaxrace._resume import OtherFormError
from jaxrace._sweep import Sweep
from jaxrace._tuning.options import scoring_of
from jaxrace._tuning.trials import Search, Trial
from jaxrace.problems import Problem

Trials = Mapping[str, Sequence[Trial]]  # by entry

# Scores with lower better. "cost" is the ranking metric, and "tie" the default metric, which
# settles ties and has the target. "loss" is the training loss, or else the default metric again.
# "fit" is the ranking metric on the training set, or "loss" for a target.
_SCORES = ("cost", "fit", "tie", "loss")
_FIELDS = (*_SCORES, *(f"{name}_start" for name in _SCORES), "diverged_at", "overflowed")
RUN = np.dtype([(name, np.float64) for name in _FIELDS])

# No margin but rounding error depends on where a score's zero lies, or on its unit.
_LOSSES = ("loss", "val_loss", "test_loss")


@dataclass
class Races:
    """Calls `race` for a study.

    Attributes:
        options: Further arguments of every race.
        expected: The steps thought to be left, from which the bar's pace follows.
        steps_run: Every step of every run so far.
    """

    problem: Problem
    options: Mapping[str, Any]
    checkpoint: PathLike | None
    report: Callable[[float], None]
    expected: float = 0.0
    steps_run: int = 0
    _done: float = 0.0
    _count: int = 0

    @property
    def is_on_data(self) -> bool:
        return scoring_of(self.problem)[1]

    def __call__(
        self,
        entries: Mapping[str, Sweep],
        seeds: Sequence[int],
        steps: int,
        only: str | None = None,
        **options: Any,
    ) -> Result:
        """One race. With `only`, it scores no more than ranking by that metric needs."""
        configs = sum(sweep.size for sweep in entries.values())
        taken = steps - (options["resume"].data.attrs["steps"] if options.get("resume") else 0)
        work = configs * len(seeds) * taken
        # Widening adds work that nobody foresaw. The bar then slows, and never goes back.
        done, span = self._done, (1 - self._done) * work / max(self.expected, 1.5 * work)
        if self.checkpoint is not None:
            options["checkpoint"] = Path(self.checkpoint, f"{self._count:03}").expanduser()
        self._count += 1
        try:
            result = race(
                _for_ranking(self.problem, only) if only and self.is_on_data else self.problem,
                entries,
                steps=steps,
                seeds=list(seeds),
                progress=lambda share: self.report(done + span * share),
                **{name: value for name, value in self.options.items() if value is not None},
                **options,
            )
        except KeyboardInterrupt:
            # The race would offer its finished runs, which are a fragment of one rung.
            advice = (
                "The same call resumes it."
                if self.checkpoint
                else "With checkpoint=folder, one can be resumed."
            )
            raise KeyboardInterrupt(f"The study was stopped. {advice}") from None
        self._done, self.expected = done + span, max(self.expected - work, 0.0)
        self.steps_run += configs * taken if result.data.attrs["deterministic"] else work
        return result


def _for_ranking(problem: Problem, metric: str) -> Problem:
    # Any metric but the training loss is, or has its ties settled by, a validation score.
    sets = ("",) if metric == "loss" else ("", "val_")
    return replace(
        problem,
        scored={prefix: data for prefix, data in problem.scored.items() if prefix in sets},
        metrics=tuple(each for each in problem.metrics if each.name == metric.removeprefix("val_")),
    )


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
        self._paused: dict[tuple[str, Trial], Result] = {}  # the short race that each was last in

    def runs(self, entry: str, trial: Trial, steps: int | None = None) -> np.ndarray:
        """A `RUN` for each seed that the trial has met."""
        return self._runs.get((entry, trial, steps or self.steps), np.empty(0, RUN))

    def sweeps_of(self, trials: Mapping[str, Trial]) -> dict[str, Sweep]:
        """One trial of each entry, as entries to race."""
        return {entry: self.searches[entry].sweep_of([trial]) for entry, trial in trials.items()}

    def rounding(self, field: str, cost: float, start: float) -> float:
        return rounding(self.attrs, self.names[field], cost, start)

    def run(self, wanted: Trials, seeds: int, steps: int | None = None) -> None:
        """See that each trial has met the first `seeds` seeds, in as few races as can be."""
        steps, seeds = steps or self.steps, min(seeds, len(self.seeds))
        paused, self._paused = self._paused, {}
        batches: dict[Result | None, dict[str, list[list[Trial]]]] = {}
        for entry, trials in wanted.items():
            short = [t for t in dict.fromkeys(trials) if len(self.runs(entry, t, steps)) < seeds]
            for trunk in dict.fromkeys(paused.get((entry, t)) for t in short):
                own = [t for t in short if paused.get((entry, t)) is trunk]
                batches.setdefault(trunk, {})[entry] = self.searches[entry].batches(own)
        for trunk, by_entry in batches.items():
            for together in itertools.zip_longest(*by_entry.values()):
                pairs = zip(by_entry, together, strict=True)
                self._race({entry: batch for entry, batch in pairs if batch}, seeds, steps, trunk)

    def _race(self, wanted: Trials, seeds: int, steps: int, trunk: Result | None) -> None:
        entries = {entry: self.searches[entry].sweep_of(trials) for entry, trials in wanted.items()}
        keys = [(entry, trial, steps) for entry, trials in wanted.items() for trial in trials]
        met = min(len(self.runs(*key)) for key in keys)
        # Where a target is seen only at record points, a pause would add points for some seeds.
        pauses = steps < self.steps and self._record is not None
        result = self._go_on(entries, self.seeds[met:seeds], steps, trunk, pauses)
        if "state" in (data := result.data):
            self._paused |= {(entry, trial): result for entry, trial, _ in keys}
        if not self.attrs:
            self.attrs, self.names = dict(data.attrs), _names(data, self.metric)
            self.signs = {field: ranking.sign(data, name) for field, name in self.names.items()}
            self.seeds = self.seeds[:1] if data.attrs["deterministic"] else self.seeds
        for key, runs in zip(keys, as_runs(data, self.metric), strict=True):
            known = self.runs(*key)
            self._runs[key] = np.concatenate([known, runs[len(known) - met :]])[: len(self.seeds)]

    def _go_on(
        self,
        entries: Mapping[str, Sweep],
        seeds: Sequence[int],
        steps: int,
        trunk: Result | None,
        pauses: bool,
    ) -> Result:
        """Race on from `trunk` and keep the states, as far as that can be done."""
        options = {"record": self._record, "resume": trunk, "keep": "state" if pauses else "none"}
        try:
            return self.races(entries, seeds, steps, self.metric, **options)
        except OtherFormError:  # Survivors that are all ints, say, are no longer traced as floats.
            return self._go_on(entries, seeds, steps, None, pauses)
        except MemoryError:
            if not pauses:
                raise
        return self._go_on(entries, seeds, steps, trunk, pauses=False)

    def ranked(
        self, entry: str, trials: Sequence[Trial], seeds: int, steps: int | None = None
    ) -> list[Trial]:
        """The trials, best first on the first `seeds` seeds, with ties settled as in a race."""
        if not trials:
            return []
        runs = np.stack([self.runs(entry, trial, steps)[:seeds] for trial in trials])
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
    fit = loss if metric == "steps_to_target" else twin if is_alike else metric
    return {"cost": metric, "fit": fit, "tie": default_metric(data), "loss": loss}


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
