"""Spending seeds on the trials that may still win."""

from typing import NamedTuple

import numpy as np

from jaxrace._study.ledger import Ledger, Trials
from jaxrace._study.trials import Trial
from jaxrace.stats._intervals import FEWEST_SEEDS, difference, paired_difference
from jaxrace.stats._robust import interquartile_mean

_FEWEST_FINALISTS = 2
_MOST_RIVALS, _CONFIDENCE = 8, 0.9


class Heat(NamedTuple):
    """The best `1 / divisor` of the trials meet the first `seeds` seeds for `steps` steps."""

    divisor: int
    seeds: int
    steps: int

    def places(self, trials: int) -> int:
        return min(trials, max(_FEWEST_FINALISTS, trials // self.divisor))


def schedule(seeds: int, steps: int, cut_short: bool) -> list[Heat]:
    """At 16 seeds: all trials on 2, a quarter on 4, an eighth on 8 and a sixteenth on 16."""
    first = max(min(2, seeds), seeds // 8)
    counts = [first, *(n for n in (2 * first, 4 * first) if 1.5 * n <= seeds), seeds]
    heats = [Heat(1, first, max(1, steps // 9)), Heat(2, first, max(1, steps // 3))]
    heats, start = (heats, 4) if cut_short else ([], 1)
    for number, count in enumerate(dict.fromkeys(counts)):
        heats.append(Heat(start * 2 ** (number + 1) if number else start, count, steps))
    return heats


def work(heats: list[Heat], trials: int) -> int:
    """The steps that these heats take for one entry."""
    total, met = 0, {heat.steps: 0 for heat in heats}
    for heat in heats:
        total += heat.places(trials) * (heat.seeds - met[heat.steps]) * heat.steps
        met[heat.steps] = heat.seeds
    return total


def winners(ledger: Ledger, heats: list[Heat], new: Trials) -> dict[str, Trial]:
    """Take the `new` trials through the heats, and give each entry's best of all so far."""
    field = {entry: list(trials) for entry, trials in new.items()}
    for heat in heats:
        field = {entry: field[entry][: heat.places(len(new[entry]))] for entry in field}
        ledger.run(field, heat.seeds, heat.steps)
        field = {e: ledger.ranked(e, trials, heat.seeds, heat.steps) for e, trials in field.items()}
    while True:
        best = {entry: _ranked(ledger, entry, len(ledger.seeds))[0] for entry in ledger.searches}
        recalled = {entry: _recalled(ledger, entry, trial) for entry, trial in best.items()}
        if not any(recalled.values()):
            return best
        ledger.run(recalled, len(ledger.seeds))


def possible_regret(ledger: Ledger, entry: str, winner: Trial) -> float:
    """How much better than the winner a trial of the last two heats may truly be."""
    seeds, regret = len(ledger.seeds), 0.0
    seeds_met = seeds // 2 if seeds // 2 >= FEWEST_SEEDS else seeds
    for rival in _ranked(ledger, entry, seeds_met)[:_MOST_RIVALS]:
        theirs = ledger.runs(entry, rival)["cost"]
        ours = ledger.runs(entry, winner)["cost"][: len(theirs)]
        gaps, bound = difference(ours, theirs), paired_difference(ours, theirs, _CONFIDENCE).high
        regret = max(regret, min(bound, gaps[np.isfinite(gaps)].max(initial=0.0)))
    return float(regret)


def _ranked(ledger: Ledger, entry: str, seeds: int) -> list[Trial]:
    """The trials that met so many seeds, best first."""
    met = [t for t in ledger.searches[entry].trials if len(ledger.runs(entry, t)) >= seeds]
    return ledger.ranked(entry, met, seeds)


def _recalled(ledger: Ledger, entry: str, leader: Trial) -> list[Trial]:
    """Dropped trials that deserve all the seeds, since the finalists had only been lucky."""
    if _cost_if_sound(ledger.runs(entry, leader)) < np.inf:
        return []
    met = {trial: ledger.runs(entry, trial) for trial in ledger.searches[entry].trials}
    dropped = {
        t: _cost_if_sound(runs) for t, runs in met.items() if 0 < len(runs) < len(ledger.seeds)
    }
    sound = sorted((t for t, cost in dropped.items() if cost < np.inf), key=dropped.__getitem__)
    # As many again as have met every seed, so that a long way down takes few races.
    return sound[: sum(len(runs) == len(ledger.seeds) for runs in met.values())]


def _cost_if_sound(runs: np.ndarray) -> float:
    """A trial's cost, or infinity if it is worse than at the start."""
    cost = float(interquartile_mean(runs["cost"]))
    return cost if cost <= interquartile_mean(runs["cost_start"]) else np.inf
