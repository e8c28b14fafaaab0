"""A whole tuning: the rungs, any widenings, and what was found."""

from jaxrace._study import findings, halving, probes
from jaxrace._study.findings import Finding
from jaxrace._study.learning import Learning
from jaxrace._study.ledger import History
from jaxrace._study.ranges import WIDENING
from jaxrace._study.trials import Trial

_MOST_WIDENINGS = 4
_FEWEST_EXTRA_TRIALS = 8


def find_winners(
    history: History, widen: bool, cut_short: bool, reserve: int
) -> tuple[dict[str, Trial], list[Finding]]:
    """Each entry's winner, and the findings. `reserve` is the steps that will follow the tuning."""
    searches = history.searches
    rungs = halving.rungs_for(len(history.seeds), history.steps, cut_short)
    most = max(each.first_count for each in searches.values())
    extra = max(_FEWEST_EXTRA_TRIALS, int(WIDENING * most))
    new = {entry: list(each.trials) for entry, each in searches.items()}
    for widenings in range(_MOST_WIDENINGS + 1):
        history.races.expected = reserve + sum(halving.work(rungs, len(t)) for t in new.values())
        winners = halving.winners(history, rungs, new)
        learning = Learning(
            history, {entry: history.runs(entry, t) for entry, t in winners.items()}
        )
        moving = {entry: t for entry, t in winners.items() if not learning.is_frozen(entry)}
        edges = probes.edges(history, moving)
        if not widen or widenings == _MOST_WIDENINGS:
            break
        ends = {entry: _ends_to_widen(learning, entry, edges) for entry in moving}
        if not any(ends.values()):
            break
        new = {entry: each.extend(extra, ends.get(entry, {})) for entry, each in searches.items()}

    narrow = probes.neighbours(history, moving, rungs[0].seeds)
    return winners, [
        *(findings.of_edge(edge, history, winners[edge.entry], widen) for edge in edges),
        *(findings.of_neighbours(each, history, winners[each.entry]) for each in narrow),
        *findings.of_budgets(searches, cut_short),
        *findings.of_runs(learning),
    ]


def _ends_to_widen(learning: Learning, entry: str, edges: list[probes.Edge]) -> dict[str, int]:
    ranges = learning.history.searches[entry].ranges
    # An end that is only a little better gets one look beyond it.
    wanted = {
        edge.name: edge.side
        for edge in edges
        if edge.entry == entry
        and (edge.matters or (edge.gain > 0 and not ranges[edge.name].is_widened(edge.side)))
    }
    if not learning.has_learned(entry):
        wanted |= probes.way_to_learn(learning, entry)
    return {name: side for name, side in wanted.items() if ranges[name].can_widen(side)}
