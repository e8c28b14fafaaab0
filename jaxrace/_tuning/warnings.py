"""What a reader must know before trusting a study: the evidence, and then the sentences.

Some evidence comes from probes: runs that change one argument of a winner, and never win.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr

from jaxrace._result.display import told_apart
from jaxrace._result.ranking import quantile
from jaxrace._result.schema import TO_TARGET, steps_taken
from jaxrace._tuning.history import History, distance, median, spread
from jaxrace._tuning.ranges import HIGH, LOW, is_rate
from jaxrace._tuning.trials import Search, Trial
from jaxrace._values import cell, counted
from jaxrace.stats._intervals import difference

# Below this share of the best entry's gain, an entry has not learned. A classifier gains about a
# tenth by predicting every class alike, so data sets ask for more.
_LEARNED_ON_FUNCTION, _LEARNED_ON_DATA = 0.05, 0.15
_HARM = 0.01  # a loss of less than this share of the best entry's gain shows no fault in a rate

NEIGHBOUR = 1.25  # the factor between a winner and its neighbours
_EDGE_SEEDS = 8
_INWARD = 0.15  # how far into the range an edge is compared
MATTERS = 0.01  # the share of a score's room for improvement that an edge must gain
# Nobody knows the best possible score. A noisy one is taken to lie at most this many interquartile
# ranges of its seeds above it. On the digits network, zero loss is 8 or 9 of them away.
_SPREADS_OF_ROOM = 10
_MUCH_OF_GAIN = 0.1

EDGE, NEVER_LEARNED, UNSTABLE = "edge", "never learned", "unstable"
KNIFE_EDGE, UNEQUAL_WORK, MISSES = "knife edge", "more gradients", "misses the target"
OVERFLOW, OVERFITS = "overflow", "overfits"
OF_RUNS = (NEVER_LEARNED, UNSTABLE, MISSES, OVERFLOW, OVERFITS)


class Finding(NamedTuple):
    """One warning.

    Attributes:
        entry: Whom it concerns; "" for the whole study.
        kind: A word or two for the leaderboard.
        veto: If it rules out any verdict on the entry, the reason.
        doubt: How much better the entry might score. A smaller defeat is no verdict.
    """

    entry: str
    kind: str
    text: str
    veto: str = ""
    doubt: float = 0.0


@dataclass(frozen=True)
class Learning:
    """The runs of each entry's winner, in the study that `history` belongs to."""

    history: History
    runs: Mapping[str, np.ndarray]

    @property
    def curve(self) -> str:
        """The field of the ranking metric, or of the one that a target is set on."""
        return "tie" if self.history.metric in TO_TARGET else "cost"

    def has_learned(self, entry: str) -> bool:
        """Whether it reached its target, or its metric improved, if only on the training set."""
        runs = self.runs[entry]
        arrived = self.curve == "tie" and median(runs["cost"]) < np.inf
        return arrived or self._improved(runs, self.curve) or self._improved(runs, "fit")

    def overfits(self, entry: str) -> bool:
        runs = self.runs[entry]
        is_worse = -np.inf < median(_gains(runs, "cost")) < -self._least(runs, "cost", 0.0)
        return self.curve == "cost" and is_worse and self._improved(runs, "fit")

    def overflows(self, entry: str) -> int:
        """How many runs an overflow held back. One that ran away first has its rate to blame."""
        runs = self.runs[entry]
        held = _gains(runs, "fit") >= -self._least(runs, "fit", _HARM)
        return int((held & (runs["overflowed"] > 0)).sum())

    def is_frozen(self, entry: str) -> bool:
        """Whether overflows decide its score, so that its arguments say nothing."""
        return self.overflows(entry) > len(self.runs[entry]) / 4

    def is_harmed(self, runs: np.ndarray) -> bool:
        """Whether most of these runs ended worse than they began.

        The loss decides where the metric shows nothing: accuracy is at chance both for a model that
        never moved and for one that was ruined.
        """
        for field in ("fit", "loss"):
            low, high = quantile(_gains(runs, field), [0.25, 0.75])
            if high < -self._least(runs, field, _HARM):
                return True
            if low > 0:
                break
        return False

    def _improved(self, runs: np.ndarray, field: str) -> bool:
        share = _LEARNED_ON_DATA if self.history.races.is_on_data else _LEARNED_ON_FUNCTION
        return median(_gains(runs, field)) > self._least(runs, field, share)

    def _least(self, runs: np.ndarray, field: str, share: float) -> float:
        """A share of the best entry's gain, and no less than rounding error."""
        gains = np.array([median(_gains(own, field)) for own in self.runs.values()])
        start = median(runs[f"{field}_start"])
        best = gains[np.isfinite(gains)].max(initial=0.0)
        return max(share * best, self.history.rounding(field, start, start))


def _gains(runs: np.ndarray, field: str) -> np.ndarray:
    """How far each run's cost fell. A failure or a perfect score is one whatever the start."""
    end = runs[field]
    return np.where(np.isinf(end), 0.0, runs[f"{field}_start"]) - end


class Edge(NamedTuple):
    """An end of a range that scores as well as the winner.

    Attributes:
        gain: How much better the end scores than a value further in.
        matters: Whether that is enough to matter.
        is_steep: Whether it matters even beside all that was gained since the start.
    """

    entry: str
    name: str
    side: int
    gain: float
    matters: bool
    is_steep: bool


def edges(history: History, winners: Mapping[str, Trial]) -> list[Edge]:
    near = {entry: list(_near_ends(history.searches[entry], w)) for entry, w in winners.items()}
    probes = {entry: [t for *_, end, inner in near[entry] for t in (end, inner)] for entry in near}
    history.run(probes, _EDGE_SEEDS)
    found = []
    for entry, winner in winners.items():
        field, cost, start = _standing(history, entry, winner)
        fall = room = distance(start, cost)
        scatter = spread(history.runs(entry, winner)[field])
        # Seeds that tie, as on a count of steps, say nothing. With no randomness, any gain is real.
        if scatter or history.attrs["deterministic"]:
            room = min(fall, _SPREADS_OF_ROOM * scatter)
        matters = max(MATTERS * room, history.rounding(field, cost, start))
        for name, side, *trials in near[entry] if np.isfinite(cost) else ():
            best, end, inner = (
                history.runs(entry, trial)[field][:_EDGE_SEEDS] for trial in (winner, *trials)
            )
            gain = median(difference(inner, end))
            is_outermost = _is_outermost(history.searches[entry], winner, name, side)
            if median(difference(end, best)) <= matters and (is_outermost or gain > matters):
                # A gain in the loss cannot be weighed against a gap in steps to a target.
                is_steep = field != "cost" or gain > MATTERS * fall
                found.append(Edge(entry, name, side, gain, gain > matters, is_steep))
    return found


def way_to_learn(learning: Learning, entry: str) -> dict[str, int]:
    """The end of its rate beyond which an entry that never learned might: {} if it has no rate."""
    history = learning.history
    search = history.searches[entry]
    for name in filter(is_rate, search.ranges):
        tried = [trial for trial in search.trials if len(history.runs(entry, trial))]
        tried.sort(key=lambda trial: search.number(trial, name))
        history.run({entry: [tried[LOW], tried[HIGH]]}, _EDGE_SEEDS)
        if learning.is_harmed(history.runs(entry, tried[LOW])):
            return {name: LOW}
        if not learning.is_harmed(history.runs(entry, tried[HIGH])):
            return {name: HIGH}
    return {}


def of_neighbours(history: History, winners: Mapping[str, Trial], seeds: int) -> Iterator[Finding]:
    """Winners that are much better than both their neighbours, or much worse than one."""
    doubts = {entry: list(_doubts(history, entry, w, seeds)) for entry, w in winners.items()}
    history.run({e: [t for _, *pair in doubts[e] for t in pair] for e in doubts}, seeds)
    for entry, winner in winners.items():
        for name, lower, higher in doubts[entry]:
            costs = [_cost(history, entry, trial, seeds) for trial in (lower, winner, higher)]
            missed = costs[1] - min(costs[::2])
            if abs(missed) > _much(history, costs[1], _standing(history, entry, winner)[2]):
                value = history.searches[entry].number(winner, name)
                best = f"{entry}'s best {name}, {cell(value, 3)},"
                shown = told_apart(*(history.signs["cost"] * cost for cost in costs))
                below, cost, above = np.where(np.isposinf(costs), "failure", shown)
                scores = (
                    f"{history.metric} is {cost} there, {below} at {cell(value / NEIGHBOUR, 3)} "
                    f"and {above} at {cell(value * NEIGHBOUR, 3)}"
                )
                yield _of_optimum(entry, best, scores, missed)


def _of_optimum(entry: str, best: str, scores: str, missed: float) -> Finding:
    if missed < 0:
        return Finding(entry, KNIFE_EDGE, f"{best} is a knife edge: {scores}.")
    text = f"{best} is not its optimum: {scores}. Give it more trials or a narrower range."
    return Finding(entry, "coarse search", text, doubt=missed)


def _near_ends(search: Search, winner: Trial) -> Iterator[tuple[str, int, Trial, Trial]]:
    """Each end that the winner is near, with a probe at that end and a probe further in."""
    # The more ranges share the trials, the further a winner lands from the best value of each.
    zone = np.clip(search.first_count ** (-1 / max(len(search.ranges), 1)), 0.05, 0.24)
    for name, span in search.ranges.items():
        place = span.place(search.number(winner, name))
        for side, inward in ((LOW, _INWARD), (HIGH, -_INWARD)):
            if span.is_at_limit(side) or np.isinf(_outermost(search, name, side)):
                continue
            if abs(place - span.places[side]) < zone or _is_outermost(search, winner, name, side):
                end, inner = span.end(side), span.inward(side, place + inward)
                yield name, side, search.moved(winner, name, end), search.moved(winner, name, inner)


def _outermost(search: Search, name: str, side: int) -> float:
    return sorted(search.number(trial, name) for trial in search.trials)[side]


def _is_outermost(search: Search, winner: Trial, name: str, side: int) -> bool:
    return len(search.trials) > 1 and search.number(winner, name) == _outermost(search, name, side)


def _doubts(
    history: History, entry: str, winner: Trial, seeds: int
) -> Iterator[tuple[str, Trial, Trial]]:
    """The winner's neighbours along each scale on which the trials show no broad optimum."""
    search, cost = history.searches[entry], _cost(history, entry, winner, seeds)
    field, _, start = _standing(history, entry, winner)
    if field != "cost" or not -np.inf < cost < start:
        return
    rivals = [
        trial
        for trial in search.trials
        if len(history.runs(entry, trial))
        and _cost(history, entry, trial, seeds) - cost <= _much(history, cost, start)
    ]
    for name, span in search.ranges.items():
        value = search.number(winner, name)
        low, high = value / NEIGHBOUR, value * NEIGHBOUR
        is_scale = span.legal.scale == "log" if span.legal else span.log and not span.only_knots
        is_inside = value > 0 and span.end(LOW) <= low and high <= span.end(HIGH)
        if (
            is_scale
            and is_inside
            and not span.whole
            and all(low < search.number(t, name) < high for t in rivals)
        ):
            lower, higher = (search.moved(winner, name, span.nearest(x)) for x in (low, high))
            yield name, lower, higher


def _much(history: History, cost: float, start: float) -> float:
    return max(_MUCH_OF_GAIN * (start - cost), history.rounding("cost", cost, start))


def _cost(history: History, entry: str, trial: Trial, seeds: int) -> float:
    return median(history.runs(entry, trial)["cost"][:seeds])


def _standing(history: History, entry: str, winner: Trial) -> tuple[str, float, float]:
    """What tells a winner from its rivals, and where that ended and began.

    That is the loss if the winner never reached the target that ranks.
    """
    runs = history.runs(entry, winner)
    field = "cost" if median(runs["cost"]) < np.inf else "tie"
    return field, median(runs[field]), median(runs[f"{field}_start"])


def of_edge(edge: Edge, history: History, winner: Trial, may_widen: bool) -> Finding:
    search = history.searches[edge.entry]
    span, value = search.ranges[edge.name], search.number(winner, edge.name)
    where = (
        f"{edge.entry}'s best {edge.name}, {cell(value, 3)}, is at the "
        f"{'lower' if edge.side == LOW else 'upper'} edge of its range"
    )
    if not edge.matters:
        text = f"{where}, though the score hardly changes there."
        return Finding(edge.entry, EDGE, text, doubt=max(edge.gain, 0.0))
    if span.legal is None:
        fix = (
            f"Extend the range, or give its legal values as limits={{{edge.name!r}: (low, high)}}."
        )
    else:
        fix = "Widening did not reach the optimum." if may_widen else "Extend the range."
    text = f"{where}, and the score is still improving. {fix}"
    if edge.is_steep:
        return Finding(edge.entry, EDGE, text, where)
    return Finding(edge.entry, EDGE, text, doubt=edge.gain / MATTERS)


def of_budgets(searches: Mapping[str, Search], cut_short: bool) -> Iterator[Finding]:
    for entry, search in searches.items():
        if search.is_thinned:
            text = (
                f"{entry}'s grid of {search.grid_size:,} configurations was thinned evenly to "
                f"{counted(search.first_count, 'trial')}."
            )
            yield Finding(entry, "thinned", text)
    by_count: dict[int, list[str]] = {}
    for entry, search in searches.items():
        by_count.setdefault(len(search.trials), []).append(entry)
    if len(by_count) > 1:
        had = (
            f"{f'{count:,} trials' if count > 1 else 'no tuning'} for {', '.join(entries)}"
            for count, entries in by_count.items()
        )
        text = f"The budgets are unequal: {'; '.join(had)}. More trials favour an entry."
        yield Finding("", "unequal budgets", text)
    if cut_short:
        text = "Trials were dropped after short runs, which favours those that start fast."
        yield Finding("", "cut short", text)


def of_runs(learning: Learning) -> Iterator[Finding]:
    """What the runs of each entry's winner show."""
    is_random = not learning.history.attrs["deterministic"]
    for entry, own in learning.runs.items():
        diverged, failed = (own["diverged_at"] >= 0).sum(), np.isposinf(own["cost"]).sum()
        seeds = f" on {{}} of {len(own)} seeds" if is_random and len(own) > 1 else ""
        if overflows := learning.overflows(entry):
            reason = f"{entry}'s state or squared gradient overflowed{seeds.format(overflows)}"
            fix = "Clip the gradients or rescale the loss"
            if learning.history.attrs["dtype"] != "float64":
                fix += ", or race in float64, inside `with jax.enable_x64(True):`"
            text = f"{reason}, which can freeze a run at any rate. {fix}."
            yield Finding(entry, OVERFLOW, text, reason * learning.is_frozen(entry))
        if learning.is_frozen(entry):
            continue
        if not learning.has_learned(entry):
            how = _change(learning.history, own, learning.curve)
            how = f"it diverged{seeds.format(diverged)}" if 2 * diverged >= len(own) else how
            reason = f"{entry} never learned ({how})"
            yield Finding(entry, NEVER_LEARNED, f"{reason}. Check its range of rates.", reason)
        elif diverged > len(own) / 4:
            yield Finding(entry, UNSTABLE, f"{entry} diverged{seeds.format(diverged)}.")
        elif failed > len(own) / 4 and learning.history.metric in TO_TARGET:
            text = f"{entry} never reached the target{seeds.format(failed)}."
            yield Finding(entry, MISSES, text)
        elif learning.overfits(entry):
            held_out, fit = (_change(learning.history, own, field) for field in ("cost", "fit"))
            text = f"{entry} overfits: {held_out}, while {fit}. Regularise it, or take fewer steps."
            yield Finding(entry, OVERFITS, text)


def of_work(data: xr.Dataset) -> Iterator[Finding]:
    """The entries in a race of winners whose steps cost more than one gradient."""
    if "gradient_evaluations" not in data:
        return
    rows = data["entry"].values, data["gradient_evaluations"].values, steps_taken(data)[0]
    for entry, counts, taken in zip(*rows, strict=True):
        if not (finished := ~np.isposinf(counts)).any():
            continue
        count, steps = counts[finished].mean(), max(taken[finished].mean(), 1)
        # A line search that takes the first point of every step has also evaluated the start.
        if np.isnan(count) or count > steps + 1:
            many = "more than one gradient" if np.isnan(count) else f"{count / steps:.3g} gradients"
            text = f"{entry} takes {many} a step, so equal steps are unequal budgets."
            yield Finding(entry, UNEQUAL_WORK, text)


def _change(history: History, runs: np.ndarray, field: str) -> str:
    ends = (history.signs[field] * median(runs[name]) for name in (f"{field}_start", field))
    return f"its {history.names[field]} went from {' to '.join(told_apart(*ends))}"
