"""`Suite`: what `compare` returns for several problems."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from jaxrace._results import lookup, storage
from jaxrace._results.display import Summarised, Summary, remarks
from jaxrace._study.comparison import Comparison
from jaxrace._values import counted
from jaxrace.stats._tables import stacked

if TYPE_CHECKING:
    from jaxrace.plot._studies import SuitePlots


class Suite(Summarised, Mapping[str, Comparison]):
    """A `Comparison` for each problem, by name. Every entry was tuned anew on each."""

    def __init__(self, comparisons: Mapping[str, Comparison]) -> None:
        self._comparisons = dict(comparisons)

    def __getitem__(self, problem: str) -> Comparison:
        if problem not in self._comparisons:
            raise KeyError(str(lookup.unknown("problem", problem, list(self))))
        return self._comparisons[problem]

    def __iter__(self) -> Iterator[str]:
        return iter(self._comparisons)

    def __len__(self) -> int:
        return len(self._comparisons)

    @property
    def steps_run(self) -> int:
        """Every step of every run."""
        return sum(each.steps_run for each in self.values())

    @property
    def warnings(self) -> list[str]:
        """Every problem's warnings, each after the name of its problem."""
        return [f"{name}: {text}" for name, each in self.items() for text in each.warnings]

    @property
    def plot(self) -> "SuitePlots":
        """Pictures: `plot.profiles()`."""
        from jaxrace.plot._studies import SuitePlots

        return SuitePlots(next(iter(self.values())).tuning.plot, self.scores)

    def leaderboard(self, metric: str | None = None) -> pd.DataFrame:
        """Every problem's leaderboard, indexed by problem and entry."""
        return stacked({name: each.leaderboard(metric) for name, each in self.items()})

    def scores(self, metric: str | None = None) -> xr.DataArray:
        """Final scores over `(problem, entry, seed)`, for the suite functions of `jaxrace.stats`.

        Each problem has fresh seeds of its own, so `seed` counts them and has no labels.
        """
        parts = [each.scores(metric) for each in self.values()]
        if len({part.attrs["better"] for part in parts}) > 1:
            raise ValueError(f"The problems disagree on which way {parts[0].name!r} is better.")
        attrs = {
            "better": parts[0].attrs["better"],
            "deterministic": int(all(part.attrs["deterministic"] for part in parts)),
        }
        coords = {"problem": np.array(list(self), object), "entry": parts[0]["entry"].values}
        name = " or ".join(dict.fromkeys(str(part.name) for part in parts))
        return xr.DataArray(np.stack(parts), coords, [*coords, "seed"], name, attrs)

    def save(self, path: storage.PathLike) -> None:
        """Write a netCDF file for `jaxrace.load`. If that fails, an older file stays whole."""
        parts = [data for each in self.values() for data in (each.tuning.data, each.result.data)]
        storage.save_study(path, "suite", parts, list(self))

    def _summary(self) -> Summary:
        title = f"Comparisons on {counted(len(self), 'problem')}: {self.steps_run:,} steps in all"
        remark = "Scores are medians over fresh seeds. For verdicts, index by a problem's name."
        said = [f"{name}: {text}" for name in self for text in remarks(self[name].result.data)]
        return Summary(title, self.leaderboard(), [remark, *said], self.warnings)
