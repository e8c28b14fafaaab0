"""The order and the tiers that follow from verdicts on every pair of entries.

"Cannot tell" is not transitive: A may beat C while B can be told from neither. So tiers overlap, as
the bars of a critical difference diagram do: A is in the first, C in the second, and B in both.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from jaxrace._tuning.verdicts import Judge, confidence_among
from jaxrace.stats._intervals import paired_difference
from jaxrace.stats._suite import mean_rank, seed_ranks

PAIRED_ORDER = "The order follows the differences on each seed, which the medians do not show."
MEAN_RANK = (
    "Entries are ranked on every fresh seed of every problem. One beats another if its mean rank "
    "is lower by more than chance, and it wins more of their verdicts than it loses."
)
# Mean ranks that are equal may differ in their last bits.
_ROUNDING = 1e-9


class Standing(NamedTuple):
    """A comparison's verdicts. Rows and columns follow the entries in the order of the race."""

    beats: pd.DataFrame  # whether the row beats the column
    is_judged: pd.Series  # whether a verdict on the entry could be given at all
    order: list[int]

    @property
    def columns(self) -> dict[str, Any]:
        return _columns(self.beats.to_numpy(), self.is_judged.to_numpy(), self.order)


def of_comparison(judge: Judge) -> Standing:
    entries = judge.entries
    beats, leads = np.zeros((2, len(entries), len(entries)), bool)
    for (i, a), (j, b) in itertools.combinations(enumerate(entries), 2):
        verdict = judge.verdict(a, b)
        beats[i, j], beats[j, i] = verdict.winner == a, verdict.winner == b
        gap = judge.sign * verdict.difference
        leads[i, j], leads[j, i] = gap < 0, gap > 0

    diverged = np.array(list(judge.diverged.values())) / judge.seeds
    is_stable = diverged <= 0.25
    leads = np.where(is_stable[:, None] == is_stable, leads, is_stable[:, None])
    first_guess = np.lexsort([diverged, list(judge.medians.values()), ~is_stable])
    vetoed = {finding.entry for finding in judge.findings if finding.veto}
    return Standing(
        pd.DataFrame(beats, entries, entries),
        pd.Series([entry not in vetoed for entry in entries], entries),
        in_order(beats, leads, first_guess.tolist()),
    )


def of_suite(scores: Sequence[xr.DataArray], standings: Sequence[Standing]) -> pd.DataFrame:
    """See `Suite.standing`. Each problem gives its (entry, seed) scores and its verdicts."""
    # Comparisons that were made apart may differ in their entries and their number of seeds.
    entries = [x for x in standings[0].beats if all(x in each.beats for each in standings)]
    seeds = min(part.sizes["seed"] for part in scores)
    costs = [
        part.sel(entry=entries).values[:, :seeds] * (1 if part.attrs["better"] == "lower" else -1)
        for part in scores
    ]
    is_random = not all(part.attrs["deterministic"] for part in scores)
    ranks = seed_ranks(np.stack(costs))
    table = mean_rank(ranks, pd.Index(entries, name="entry"), is_random)
    ranks = ranks[list(map(entries.index, table.index))]
    entries, means = list(table.index), table["mean_rank"].to_numpy()

    # Seeds alone would part two entries that differ only by rounding or by luck in tuning.
    wins = sum(each.beats.loc[entries, entries].to_numpy(int) for each in standings)
    beats = (means[:, None] < means) & (wins > np.transpose(wins))
    if is_random:
        for i, j in np.argwhere(beats):
            gap = paired_difference(ranks[i], ranks[j], confidence_among(len(entries)))
            beats[i, j] = gap.high < -_ROUNDING
    is_judged = np.any([each.is_judged[entries] for each in standings], axis=0)
    return table.assign(**_columns(beats, is_judged, range(len(entries))))


def in_order(beats: np.ndarray, leads: np.ndarray, first_guess: list[int]) -> list[int]:
    """Positions with every winner before its loser, and none just behind one that it leads.

    Paired differences can go round in a circle. Only where wins do is a loser before its winner.
    """
    leads = beats | (leads & ~beats.T)
    left, order = list(first_guess), list[int]()
    while left:
        entry = left.pop(int(beats[np.ix_(left, left)].sum(axis=0).argmin()))
        place = len(order)
        while place and leads[entry, order[place - 1]]:
            place -= 1
        order.insert(place, entry)
    return order


def _columns(beats: np.ndarray, is_judged: np.ndarray, order: Sequence[int]) -> dict[str, Any]:
    """`tier`, `last_tier` and `beaten_by`. An entry with no verdict would be in every tier."""
    judged = [position for position in order if is_judged[position]]
    # A tier runs from an entry to the last one that it does not beat, unless another holds it all.
    reach = [np.flatnonzero(~row)[-1] for row in beats[np.ix_(judged, judged)]]
    ends, starts = np.unique(np.maximum.accumulate(np.array(reach, int)), return_index=True)
    places = np.arange(len(judged))
    found = {
        "tier": ends.searchsorted(places) + 1,
        "last_tier": starts.searchsorted(places, "right"),
        "beaten_by": beats.sum(axis=0)[judged],
    }
    return {
        name: pd.Series(values, judged, "Int64").reindex(range(len(beats))).array
        for name, values in found.items()
    }


def rules(board: pd.DataFrame) -> Iterator[str]:
    """Sentences that say what the tiers of a leaderboard or a standing mean."""
    if len(board) < 2:
        return
    yield "Entries that cannot be told apart share a tier. Of two that share none, the first wins."
    if (board["tier"] < board["last_tier"]).any():
        yield "Tiers overlap where an entry can be told from neither of two that differ."
    if board["tier"].isna().any():
        yield "An entry has no tier where a warning rules out any verdict on it."
