"""Successive halving: spending seeds on the trials that may still win."""

from typing import NamedTuple

import numpy as np

from jaxrace._result.ranking import interquartile_mean
from jaxrace._tuning import adaptive
from jaxrace._tuning.history import History, Trials
from jaxrace._tuning.trials import Trial
from jaxrace.stats._intervals import FEWEST_SEEDS, difference, paired_difference

_FEWEST_FINALISTS = 2
_MOST_RIVALS, _CONFIDENCE = 8, 0.9


class Rung(NamedTuple):
    """The best `1 / divisor` of the trials meet the first `seeds` seeds for `1 / part` of a run."""

    divisor: int
    seeds: int
    part: int = 1

    def places(self, trials: int) -> int:
        return min(trials, max(_FEWEST_FINALISTS, trials // self.divisor))


def rungs_for(seeds: int, cut_short: bool, is_adaptive: bool) -> list[Rung]:
    """At 16 seeds: all trials on 2, a quarter on 4, an eighth on 8 and a sixteenth on 16."""
    if is_adaptive:  # Its leaders are much alike, so runs are better spent on further trials.
        return [Rung(1, 1), Rung(10, min(2, seeds)), Rung(20, min(4, seeds)), Rung(40, seeds)]
    first = max(min(2, seeds), seeds // 8)
    counts = [first, *(n for n in (2 * first, 4 * first) if 1.5 * n <= seeds), seeds]
    rungs = [Rung(1, first, 9), Rung(2, first, 3)]
    rungs, start = (rungs, 4) if cut_short else ([], 1)
    for number, count in enumerate(dict.fromkeys(counts)):
        rungs.append(Rung(start * 2 ** (number + 1) if number else start, count))
    return rungs


def work(rungs: list[Rung], trials: int) -> float:
    """How many whole runs these rungs are worth, for one entry."""
    total, before = 0.0, Rung(1, 0)
    for rung in rungs:  # Each goes on from the last, with more steps or more seeds.
        total += rung.places(trials) * (rung.seeds / rung.part - before.seeds / before.part)
        before = rung
    return total


def winners(history: History, rungs: list[Rung], new: Trials) -> dict[str, Trial]:
    """Take the `new` trials through the rungs, and give each entry's best of all so far."""
    left = {entry: list(trials) for entry, trials in new.items()}
    if any(each.is_adaptive for each in history.searches.values()):
        left = adaptive.search(history, left)
    for rung in rungs:
        left = {entry: left[entry][: rung.places(len(new[entry]))] for entry in left}
        history.run(left, rung.seeds, rung.part)
        left = {e: history.ranked(e, trials, rung.seeds, rung.part) for e, trials in left.items()}
    while True:
        best = {entry: _ranked(history, entry, len(history.seeds))[0] for entry in history.searches}
        recalled = {entry: _recalled(history, entry, trial) for entry, trial in best.items()}
        if not any(recalled.values()):
            return best
        history.run(recalled, len(history.seeds))


def possible_regret(history: History, entry: str, winner: Trial) -> float:
    """How much better than the winner a trial of the last two rungs may truly be."""
    seeds, regret = len(history.seeds), adaptive.luck(history, entry, winner)
    seeds_met = seeds // 2 if seeds // 2 >= FEWEST_SEEDS else seeds
    for rival in _ranked(history, entry, seeds_met)[:_MOST_RIVALS]:
        theirs = history.runs(entry, rival)["cost"]
        ours = history.runs(entry, winner)["cost"][: len(theirs)]
        gaps, bound = difference(ours, theirs), paired_difference(ours, theirs, _CONFIDENCE).high
        regret = max(regret, min(bound, gaps[np.isfinite(gaps)].max(initial=0.0)))
    return float(regret)


def _ranked(history: History, entry: str, seeds: int) -> list[Trial]:
    """The trials that met so many seeds, best first."""
    met = [t for t in history.searches[entry].trials if len(history.runs(entry, t)) >= seeds]
    return history.ranked(entry, met, seeds)


def _recalled(history: History, entry: str, leader: Trial) -> list[Trial]:
    """Dropped trials that deserve all the seeds, since the finalists had only been lucky."""
    if _cost_if_sound(history.runs(entry, leader)) < np.inf:
        return []
    met = {trial: history.runs(entry, trial) for trial in history.searches[entry].trials}
    dropped = {
        t: _cost_if_sound(runs) for t, runs in met.items() if 0 < len(runs) < len(history.seeds)
    }
    sound = sorted((t for t, cost in dropped.items() if cost < np.inf), key=dropped.__getitem__)
    # As many again as have met every seed, so that a long way down takes few races.
    return sound[: sum(len(runs) == len(history.seeds) for runs in met.values())]


def _cost_if_sound(runs: np.ndarray) -> float:
    """A trial's cost, or infinity if it is worse than at the start."""
    cost = float(interquartile_mean(runs["cost"]))
    return cost if cost <= interquartile_mean(runs["cost_start"]) else np.inf
