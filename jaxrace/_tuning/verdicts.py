"""Whether one entry beats another, in one sentence."""

import functools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from jaxrace._result import lookup, ranking
from jaxrace._result.display import interval
from jaxrace._result.ranking import starting_costs
from jaxrace._result.schema import TO_TARGET, budgets, default_metric
from jaxrace._tuning import dataset
from jaxrace._tuning.history import distance, median, rounding, spread
from jaxrace._tuning.warnings import UNEQUAL_WORK, UNSTABLE
from jaxrace._values import SETS, cell, counted
from jaxrace.stats._intervals import Estimate, paired_difference, seeds_needed

_ERROR_RATE = 0.05
# Two implementations of one rule round their constants differently, as if one's rate were off by
# about 1e-5, and paired seeds would find that significant. Such a change moves a score by less than
# this share of its spread over seeds, or of its movement in the last tenth of the run.
_NEGLIGIBLE, _LATE = 1e-3, 0.9


@dataclass(frozen=True, repr=False)
class Verdict:
    """The answer to "is `a` better than `b`?". It prints as one sentence.

    Attributes:
        winner: `a`, `b`, or None for "cannot tell".
        difference: The typical value of `a`'s metric minus `b`'s on the same seed.
        low, high: Its interval. The intervals of all pairs of entries hold together 95% of the
            time. They are infinite if the seeds are too few, and NaN if nothing is random.
    """

    a: str
    b: str
    metric: str
    winner: str | None
    difference: float
    low: float
    high: float
    sentence: str

    def __repr__(self) -> str:
        return self.sentence


class Judge:
    """Gives verdicts on one metric of `report`, the race of the winners of `tuning`.

    It reads the Datasets once, since a leaderboard asks about every pair of entries.
    """

    def __init__(self, report: xr.Dataset, tuning: xr.Dataset, metric: str) -> None:
        self.report, self.tuning, self.metric = report, tuning, metric
        self.entries = list(lookup.entry_positions(report))
        self.sign, self.seeds = ranking.sign(report, metric), report.sizes["seed"]
        self.is_random = not report.attrs["deterministic"]
        self.costs = self._by_entry(ranking.final_costs(report, metric)[0])
        self.medians = {entry: median(costs) for entry, costs in self.costs.items()}
        self.starts = self._by_entry(map(median, starting_costs(report, metric)))
        self.steps = self._by_entry(budgets(report)[0, :, 0].tolist())
        self.diverged = self._by_entry((report["diverged_at"].values >= 0).sum(axis=1))
        self.trials = {entry: len(own) for entry, own in lookup.entry_positions(tuning).items()}
        self.findings, self.doubts = dataset.findings_of(report), dataset.doubts_of(tuning)
        tuned_for = tuning.attrs["metric"]
        self.is_tuned_for = metric in (tuned_for, held_out_twin(report, tuned_for))

    def verdict(self, a: str, b: str) -> Verdict:
        pair = _Pair(self, a, b)
        value, low, high = pair.estimate
        reason = next(_doubts(pair), None)
        if reason is not None:
            clauses = [f"Cannot tell {a} from {b}: {reason}"]
        else:
            clauses = [f"{pair.leader} beats {pair.trailer}: {pair.lead}", *_remarks(pair)]
        sentence = "; ".join([*clauses, *self.basis]) + "."
        shown = (value, low, high) if self.sign > 0 else (-value, -high, -low)
        return Verdict(a, b, self.metric, None if reason else pair.leader, *shown, sentence)

    @functools.cached_property
    def basis(self) -> list[str]:
        return list(_basis(self.report, self.metric))

    @functools.cached_property
    def on_test_set(self) -> "Judge | None":
        twin = held_out_twin(self.report, self.metric)
        return None if twin is None else Judge(self.report, self.tuning, twin)

    @functools.cached_property
    def movements(self) -> dict[str, float]:
        """How much each entry's score varies over seeds, or still changes at the end."""
        return self._by_entry(map(self._movement, self.entries))

    def _movement(self, entry: str) -> float:
        steps, values = self.report["step"].values, self.report.variables[self.metric]
        if "step" not in values.dims:
            return distance(self.medians[entry], 0.0)  # a count, whose zero is real
        late = np.flatnonzero(steps <= _LATE * self.steps[entry])[-1] or 1
        curves = values.values[self.entries.index(entry), :, late:]
        changes = list(map(distance, curves.min(axis=1), curves.max(axis=1)))
        return max(spread(self.costs[entry]), median(np.array(changes)))

    def _by_entry(self, values: Iterable[Any]) -> dict[str, Any]:
        return dict(zip(self.entries, values, strict=True))


def confidence_among(entries: int) -> float:
    """That of each pair's interval, for all of them to hold together 95% of the time."""
    return 1 - _ERROR_RATE / math.comb(entries, 2)


def held_out_twin(report: xr.Dataset, metric: str) -> str | None:
    """The same metric on the test set, if there is one."""
    twin = f"test_{metric.removeprefix('val_')}"
    is_alike = twin in report and report[twin].attrs["better"] == report[metric].attrs["better"]
    return twin if is_alike else None


class _Pair:
    """Two entries' costs on the same seeds. The leader is ahead, if only by chance."""

    def __init__(self, judge: Judge, a: str, b: str) -> None:
        self.judge, self.a, self.b = judge, a, b
        self.metric, self.seeds, self.is_random = judge.metric, judge.seeds, judge.is_random
        self.costs = {entry: judge.costs[entry] for entry in (a, b)}
        self.confidence = confidence_among(len(judge.entries))
        self.estimate = paired_difference(self.costs[a], self.costs[b], self.confidence)
        if not self.is_random:
            self.estimate = Estimate(self.estimate.value, math.nan, math.nan)
        self.leader, self.trailer = (a, b) if self.estimate.value <= 0 else (b, a)
        self.gap = abs(self.estimate.value)
        self.least_gap = min(map(abs, self.estimate[1:])) if self.is_random else self.gap
        self.findings = [f for f in judge.findings if f.entry in (a, b)]

    @property
    def is_negligible(self) -> bool:
        judge = self.judge
        cost, start = judge.medians[self.leader], judge.starts[self.leader]
        error = rounding(judge.report.attrs, self.metric, cost, start)
        movement = min(judge.movements[self.a], judge.movements[self.b])
        return self.gap <= max(error, _NEGLIGIBLE * movement)

    @property
    def is_chance(self) -> bool:
        return self.estimate.low <= 0 <= self.estimate.high

    @property
    def lead(self) -> str:
        """The leader's advantage and its interval, in words."""
        if math.isinf(self.gap):
            failed = int(np.isposinf(self.costs[self.trailer]).sum())
            perfect = int(np.isneginf(self.costs[self.leader]).sum())
            if perfect > failed:
                how = f"{self.leader}'s {self.metric} is perfect"
            elif self.metric in TO_TARGET:
                how = f"{self.trailer} never reached the target"
            elif self.judge.diverged[self.trailer] < failed:
                how = f"{self.trailer}'s {self.metric} is the worst possible"
            else:
                how = f"{self.trailer} diverged"
            return how + f" on {max(perfect, failed)} of {self.seeds} seeds" * self.is_random
        way = "lower" if self.judge.sign > 0 else "higher"
        lead = f"{self.leader}'s {self.metric} is {way} by {cell(self.gap, 3)}"
        if not self.is_random:
            return f"{lead} (nothing is random, so there is no interval)"
        ends = self.estimate[1:]
        low, high = sorted(0.0 - end if self.leader == self.a else end for end in ends)
        pairs = math.comb(len(self.judge.entries), 2)
        corrected = f", corrected for {pairs} pairs" * (pairs > 1)
        span = interval(low, high)
        return f"{lead} (95% interval {span} over {self.seeds} paired seeds{corrected})"

    def on_test_set(self) -> "_Pair | None":
        judge = self.judge.on_test_set
        return None if judge is None else _Pair(judge, self.a, self.b)


def _doubts(pair: _Pair) -> Iterator[str]:
    """The reasons not to name a winner, the weightiest first."""
    yield from (finding.veto for finding in pair.findings if finding.veto)
    judge, needed = pair.judge, seeds_needed(pair.confidence)
    if pair.is_random and pair.seeds < needed:
        among = f"among {len(judge.entries)} entries"
        yield (
            f"{counted(pair.seeds, 'seed')} {'is' if pair.seeds == 1 else 'are'} too few for any "
            f"verdict {among}, which takes report_seeds={needed} or more"
        )
    typical = {judge.medians[entry] for entry in pair.costs}
    if typical == {math.inf}:
        yield f"neither typically has a finite {pair.metric}"
    if typical == {-math.inf}:
        yield f"both typically have a perfect {pair.metric}"
    if np.array_equal(*pair.costs.values()):
        yield f"their {pair.metric} is the same" + " on every seed" * pair.is_random
    if pair.is_negligible and not pair.is_chance:
        yield f"their {pair.metric} differs by {cell(pair.gap, 3)}, which rounding could explain"
    if pair.is_chance:
        yield f"{pair.lead}, which could be chance"
    for finding in pair.findings:
        if finding.entry == pair.leader and finding.kind == UNSTABLE:
            yield f"{pair.lead}, but {finding.text.removesuffix('.')}"
    if judge.is_tuned_for and judge.doubts[pair.trailer] >= pair.least_gap:
        yield f"{pair.lead}, but more tuning of {pair.trailer} could close that gap"
    test = pair.on_test_set()
    if test and test.leader != pair.leader and not (test.is_chance or test.is_negligible):
        yield f"{pair.lead}, but on the test set {pair.trailer} is the better"


def _remarks(pair: _Pair) -> Iterator[str]:
    """What qualifies a win."""
    if test := pair.on_test_set():
        agrees = not (test.is_chance or test.is_negligible)
        yield "the test set agrees" if agrees else "the test set cannot tell them apart"
    trials, steps = pair.judge.trials, pair.judge.steps
    if (won := trials[pair.leader]) > (lost := trials[pair.trailer]):
        yield f"but it had {won:,} trials to {pair.trailer}'s {lost:,}"
    if (won := steps[pair.leader]) > (lost := steps[pair.trailer]):
        yield f"it had {won:,} steps to {pair.trailer}'s {lost:,}"
    if pair.metric != "evaluations_to_target" and any(
        finding.entry == pair.leader and finding.kind == UNEQUAL_WORK for finding in pair.findings
    ):
        yield "but it takes more than one gradient a step"


def _basis(report: xr.Dataset, metric: str) -> Iterator[str]:
    """How many examples the metric was scored on, if it has any and the file says."""
    aimed = report.attrs.get("target_metric") or default_metric(report)
    name = aimed if metric in TO_TARGET else metric
    prefix = max(filter(name.startswith, SETS), key=len)
    for sets in json.loads(report.attrs.get("examples", "[]")):
        scored, whole = sets[prefix]
        if whole is None:
            yield f"scored on {scored:,} sampled examples"
            continue
        part = f"a sample of {scored:,} of the" if scored < whole else "all"
        yield f"scored on {part} {counted(whole, f'{SETS[prefix]} example')}"
