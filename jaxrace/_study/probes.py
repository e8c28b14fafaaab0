"""Runs beside a winner, which show whether its range holds it back and how narrow its optimum is.

A probe changes one argument of the winner. It informs the findings, and never wins.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxrace._study import margins
from jaxrace._study.learning import Learning
from jaxrace._study.ledger import History
from jaxrace._study.margins import median
from jaxrace._study.ranges import HIGH, LOW, is_rate
from jaxrace._study.trials import Search, Trial
from jaxrace.stats._intervals import difference

NEIGHBOUR = 1.25  # the factor between a winner and its neighbours
_EDGE_SEEDS = 8
_INWARD = 0.15  # how far into the range an edge is compared
MATTERS = 0.01  # the share of a score's room for improvement that an edge must gain
# Nobody knows the best possible score. A noisy one is taken to lie at most this many interquartile
# ranges of its seeds above it. On the digits network, zero loss is 8 or 9 of them away.
_SPREADS_OF_ROOM = 10
_MUCH_OF_GAIN = 0.1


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


class Neighbours(NamedTuple):
    """The costs of a winner and of a value to each side, if these differ from it by much."""

    entry: str
    name: str
    below: float
    cost: float
    above: float


def edges(history: History, winners: Mapping[str, Trial]) -> list[Edge]:
    near = {entry: list(_near_ends(history.searches[entry], w)) for entry, w in winners.items()}
    probes = {entry: [t for *_, end, inner in near[entry] for t in (end, inner)] for entry in near}
    history.run(probes, _EDGE_SEEDS)
    found = []
    for entry, winner in winners.items():
        field, cost, start = _standing(history, entry, winner)
        fall = room = margins.distance(start, cost)
        spread = margins.spread(history.runs(entry, winner)[field])
        # Seeds that tie, as on a count of steps, say nothing. With no randomness, any gain is real.
        if spread or history.attrs["deterministic"]:
            room = min(fall, _SPREADS_OF_ROOM * spread)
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


def neighbours(history: History, winners: Mapping[str, Trial], seeds: int) -> list[Neighbours]:
    """Winners that are much better than both their neighbours, or much worse than one."""
    doubts = {entry: list(_doubts(history, entry, w, seeds)) for entry, w in winners.items()}
    history.run({e: [t for _, *pair in doubts[e] for t in pair] for e in doubts}, seeds)
    found = []
    for entry, winner in winners.items():
        for name, lower, higher in doubts[entry]:
            below, cost, above = (_cost(history, entry, t, seeds) for t in (lower, winner, higher))
            nearest, start = min(below, above), _standing(history, entry, winner)[2]
            is_narrow = nearest - cost > _much(history, cost, start)
            if is_narrow or cost - nearest > _much(history, cost, start):
                found.append(Neighbours(entry, name, below, cost, above))
    return found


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
