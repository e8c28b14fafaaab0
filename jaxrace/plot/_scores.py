"""The scores of one problem's configurations, as the pictures of sweeps need them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from jaxrace._result import lookup, ranking, schema
from jaxrace._result.ranking import interquartile_mean, matching
from jaxrace._result.schema import TO_TARGET, default_metric, per_run
from jaxrace.plot import _style
from jaxrace.plot._words import Words


class Scores:
    """The scores that rank one problem's configurations, as costs: lower is better.

    Attributes:
        runs: The cost of each (config, seed).
        cost: The interquartile mean of each configuration's; NaN while a seed is unfinished.
        diverged: Whether divergence made that infinite.
        start: The cost before the first step, or inf for a count up to the target.
    """

    def __init__(
        self,
        data: xr.Dataset,
        entries: str | Iterable[str] | None,
        config: Mapping[str, Any] | None,
        metric: str | None,
        words: Words,
    ) -> None:
        if config is not None and not isinstance(config, Mapping):
            raise ValueError("`config` must be a dict of values to hold, such as {'b1': 0.9}.")
        self.swept = schema.swept_arguments(data)
        if isinstance(entries, str) and entries not in self.swept and entries in data.coords:
            raise ValueError(f"{entries!r} is an argument, not an entry. Pass it as x={entries!r}.")
        self.data, self.words = data, words
        is_running = ranking.require_finished(data)[0]
        self.racers = _style.racers(data, entries, config, metric)
        groups = lookup.entry_positions(data)
        self.positions = matching(data, {r.name: groups[r.name] for r in self.racers}, config or {})

        outcomes = ranking.outcomes(data, metric)
        self.metric = metric or default_metric(data)
        self.sign = ranking.sign(data, self.metric)
        self.runs = outcomes.cost[0]
        self.cost = interquartile_mean(self.runs)
        self.diverged = np.isposinf(self.cost) & ranking.too_often(outcomes.diverged[0])
        self.start = np.inf
        if "step" in data[self.metric].dims:
            first = self.sign * per_run(data, self.metric, step=0)[0, is_running.argmin()]
            self.start = float(interquartile_mean(first))

    def values(self, entry: str, argument: str) -> np.ndarray:
        return schema.argument_values(self.data, argument, self.positions[entry])

    def varied(self, entry: str) -> list[str]:
        """The arguments that take several values in the entry, with the learning rate first."""
        names = [n for n in self.swept[entry] if _has_several(self.values(entry, n))]
        return sorted(names, key=lambda name: name != "learning_rate")

    def best_in_cells(self, positions: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Which of `positions` is the best in each cell that holds any, in the cells' order."""
        if np.bincount(cells).max() == 1:
            return np.argsort(cells)
        order = ranking.order(self.cost[positions], self.diverged[positions])
        return order[np.unique(cells[order], return_index=True)[1]]

    @property
    def summary(self) -> str:
        """How the seeds were summarised, for a title."""
        seeds = self.data.sizes["seed"]
        return f"interquartile mean of {seeds:,} seeds" if _style.varies(self.data) else ""

    @property
    def shortfall(self) -> str:
        """Words for a score that is infinite without divergence."""
        return "target not reached" if self.metric in TO_TARGET else "not finite"

    @property
    def label(self) -> str:
        is_curve = "step" in self.data[self.metric].dims
        ends = np.unique(schema.steps_taken(self.data))
        when = f"step {ends[0]:,}" if len(ends) == 1 else "the last step"
        return f"{self.metric} at {when}" if is_curve else self.metric


def _has_several(values: np.ndarray) -> bool:
    return bool((values != values[0]).any())
