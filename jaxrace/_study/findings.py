"""What a reader must know before trusting a study, as sentences."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import xarray as xr

from jaxrace._results.display import told_apart
from jaxrace._study.learning import Learning
from jaxrace._study.ledger import History
from jaxrace._study.margins import median
from jaxrace._study.probes import MATTERS, NEIGHBOUR, Edge, Neighbours
from jaxrace._study.ranges import LOW
from jaxrace._study.trials import Search, Trial
from jaxrace._values import cell, counted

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


def of_neighbours(found: Neighbours, history: History, winner: Trial) -> Finding:
    value = history.searches[found.entry].number(winner, found.name)
    shown = told_apart(*(history.signs["cost"] * cost for cost in found[2:]))
    below, cost, above = np.where(np.isposinf(found[2:]), "failure", shown)
    scores = (
        f"{history.metric} is {cost} there, {below} at {cell(value / NEIGHBOUR, 3)} "
        f"and {above} at {cell(value * NEIGHBOUR, 3)}"
    )
    best = f"{found.entry}'s best {found.name}, {cell(value, 3)},"
    missed = found.cost - min(found.below, found.above)
    if missed < 0:
        return Finding(found.entry, KNIFE_EDGE, f"{best} is a knife edge: {scores}.")
    text = f"{best} is not its optimum: {scores}. Give it more trials or a narrower range."
    return Finding(found.entry, "coarse search", text, doubt=missed)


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
        elif failed > len(own) / 4 and learning.history.metric == "steps_to_target":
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
    steps, work = data.attrs["steps"], data["gradient_evaluations"].values
    for entry, counts in zip(data["entry"].values, work, strict=True):
        finished = counts[~np.isposinf(counts)]
        count = finished.mean() if len(finished) else 0.0
        # A line search that takes the first point of every step has also evaluated the start.
        if np.isnan(count) or count > steps + 1:
            many = "more than one gradient" if np.isnan(count) else f"{count / steps:.3g} gradients"
            text = f"{entry} takes {many} a step, so equal steps are unequal budgets."
            yield Finding(entry, UNEQUAL_WORK, text)


def _change(history: History, runs: np.ndarray, field: str) -> str:
    ends = (history.signs[field] * median(runs[name]) for name in (f"{field}_start", field))
    return f"its {history.names[field]} went from {' to '.join(told_apart(*ends))}"
