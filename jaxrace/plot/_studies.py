"""Pictures of tunings, comparisons and suites. Each takes `ax=` and returns its axes."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from jaxrace._result import lookup, ranking, schema
from jaxrace._result.display import tiers_of
from jaxrace._result.ranking import interquartile_mean
from jaxrace._values import cell, counted
from jaxrace.plot import _scales
from jaxrace.plot._style import Canvas, Racer, caption, racers, subject
from jaxrace.plot._words import Typesettable, Words
from jaxrace.stats import _sensitivity, _suite

_MOST_SEEDS_SHOWN = 200
_MOST_ROWS_WITH_SETTINGS = 8


class TuningPlots(Typesettable):
    """Pictures of a tuning."""

    def __init__(self, data: xr.Dataset, winners: list[int]) -> None:
        super().__init__(data["entry"].values)
        self._data, self._winners = data, winners

    def tuning_curves(self, *, ax: Axes | None = None) -> Axes:
        """The score to expect against the number of trials. See `stats.expected_best`."""
        curves, drawn = _sensitivity.expected_best(self._data), self._racers(settings=False)
        canvas = _canvas(ax, self._words)
        axes = canvas.axes[0]
        _fit_scale(axes, "y", curves.to_numpy())
        for racer in drawn:
            curve = curves[racer.name].dropna().clip(*axes.get_ylim())
            axes.plot(curve.index, curve, label=racer.name, **racer.line())
            axes.plot(curve.index[-1:], curve.iloc[-1:], linestyle="", **racer.dot())
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        notes = dict.fromkeys(schema.adaptive_entries(self._data), "adaptive: as it went")
        remarks = [notes.get(x.name, "untuned" * int(curves[x.name].count() == 1)) for x in drawn]
        title = f"{subject(self._data)}\nexpected score of the best trial so far"
        if len(notes) == len(drawn) > 2:  # Said once, it leaves the legend short.
            title = f"{subject(self._data)}\nbest trial so far, as each adaptive search went"
            remarks = [""] * len(drawn)
        return canvas.finish(drawn, remarks, title=title, xlabel="trials", ylabel=self._metric)

    def trials(self, argument: str | None = None, *, ax: Axes | None = None) -> Axes:
        """Every trial's score against one argument, with each entry's winner enlarged.

        Scores are on the seeds that all trials met. One that ended worse than it began is a cross
        along the edge. The argument is by default `learning_rate`, or else the first swept number.
        """
        data, swept = self._data, schema.swept_arguments(self._data)
        numeric = [n for names in swept.values() for n in names if data[n].dtype.kind == "f"]
        if argument is None:
            argument = numeric[0] if numeric and "learning_rate" not in numeric else "learning_rate"
        if argument not in numeric:
            raise lookup.unknown("swept number", argument, list(dict.fromkeys(numeric)))
        _, _, costs, starts = _sensitivity.shared_costs(data, None, None)
        seeds = counted(costs.shape[1], "seed")
        costs, sign = interquartile_mean(costs), ranking.sign(data, self._metric)
        values, learned = data[argument].values, costs <= interquartile_mean(starts)
        drawn = [racer for racer in self._racers() if argument in swept[racer.name]]
        canvas = _canvas(ax, self._words)
        axes = canvas.axes[0]
        _fit_scale(axes, "x", values)
        axis = _fit_scale(axes, "y", sign * costs[learned & ~np.isnan(values)])
        scores = np.where(learned, np.clip(sign * costs, *axes.get_ylim()), np.nan)
        failures = []
        for racer in drawn:
            own = lookup.entry_positions(data)[racer.name]
            own = own[np.argsort(values[own])]
            line = racer.line() | {"linestyle": ""} if len(swept[racer.name]) > 1 else racer.line()
            axes.plot(values[own], scores[own], marker=racer.marker, markersize=3.5, **line)
            axes.plot(values[racer.position], scores[racer.position], zorder=4, **racer.dot())
            if not learned[own].all():
                failures.append((racer, values[own[~learned[own]]]))
        rows: Any = axis._replace(sign=sign).failure_rows(axes, len(failures)) if failures else []
        edge: Any = {"transform": axes.get_xaxis_transform(), "markersize": 4}
        for (racer, failed), height in zip(failures, rows, strict=True):
            axes.plot(failed, np.full(len(failed), height), "x", color=racer.colour, **edge)
        title = f"{subject(data)}\nevery trial on {seeds} (×: ended worse than it began)"
        remarks = [""] * len(drawn)
        return canvas.finish(drawn, remarks, title=title, xlabel=argument, ylabel=self._metric)

    @property
    def _metric(self) -> str:
        return str(self._data.attrs["metric"])

    def _racers(self, settings: bool = True) -> list[Racer]:
        drawn = racers(self._data, None, self._winners, None)
        return drawn if settings else [racer._replace(settings="") for racer in drawn]


class ComparisonPlots(TuningPlots):
    """Pictures of a comparison. For its curves and paths, use `result.plot`."""

    def __init__(
        self,
        tuning: TuningPlots,
        leaderboard: Callable[[str | None], pd.DataFrame],
        scores: Callable[[str | None], xr.DataArray],
    ) -> None:
        super().__init__(tuning._data, tuning._winners)
        self._leaderboard, self._scores = leaderboard, scores

    def leaderboard(self, metric: str | None = None, *, ax: Axes | None = None) -> Axes:
        """Each entry's median and 95% interval, best on top, with every seed faintly behind.

        A cross at the edge is an entry that is off the scale, and a dot there has a perfect score.
        If no tiers overlap, every second one is shaded; `Comparison.leaderboard` explains them.
        With more than eight entries, the hyperparameters are left to that table.
        """
        board, scores = self._leaderboard(metric), self._scores(metric)
        is_short = len(board) <= _MOST_ROWS_WITH_SETTINGS
        looks = {racer.name: racer for racer in self._racers(settings=is_short)}
        words, pitch = self._words, 0.62 if is_short else 0.38
        axes = _canvas(ax, words, size=(5.6, 1.5 + pitch * len(board))).axes[0]
        estimates = board[[scores.name, "low", "high"]].to_numpy()
        # An entry that never learned would squeeze the others into a corner.
        learned = ~board["note"].str.contains("never learned").to_numpy(bool)
        _fit_scale(axes, "x", estimates[learned] if learned.any() else estimates)
        left, right = axes.get_xlim()
        labels, notes = [], []
        tiers, firsts = tiers_of(board), board["tier"].fillna(0).to_numpy(int)
        is_banded = firsts.max() > 1 and board["tier"].equals(board["last_tier"])
        for row, (entry, (median, low, high)) in enumerate(
            zip(board.index, estimates, strict=True)
        ):
            racer, own = looks[entry], scores.sel(entry=entry).values
            seeds = own[(own >= left) & (own <= right)][:_MOST_SEEDS_SHOWN]
            axes.plot(seeds, np.full(len(seeds), row), "|", color=racer.colour, alpha=0.4, ms=14)
            bar = np.clip([low, high], left, right)
            axes.plot(bar, [row, row], color=racer.colour, linewidth=3.5, solid_capstyle="butt")
            for end, edge, arrow in ((low, left, "<"), (high, right, ">")):
                if np.isinf(end) and left <= median <= right:
                    axes.plot(edge, row, arrow, color=racer.colour, clip_on=False)
            is_perfect = median == (np.inf if scores.attrs["better"] == "higher" else -np.inf)
            mark = racer.dot() if is_perfect or left <= median <= right else racer.cross()
            axes.plot(np.clip(median, left, right), row, clip_on=False, zorder=4, **mark)
            labels.append(caption(racer, "", words))
            share, note = board.at[entry, "diverged"], board.at[entry, "note"]
            tier = f", tier {tiers[row]}" if firsts[row] else ", no tier"
            score = cell(median) + tier * (len(board) > 1)
            remark = ", ".join(filter(None, [note, f"{share:.0%} diverged" if share else ""]))
            if is_banded and firsts[row] % 2:
                axes.axhspan(row - 0.5, row + 0.5, color="#808080", alpha=0.12, linewidth=0)
            notes.append("\n".join(filter(None, [score, remark])))

        beside = axes.secondary_yaxis("right")
        for side, texts in ((axes, labels), (beside, notes)):
            side.set_yticks(range(len(board)), texts, **words.style)
            side.tick_params(axis="y", length=0, pad=9)
        beside.spines["right"].set_visible(False)
        axes.set_ylim(len(board) - 0.5, -0.5)
        axes.grid(False, axis="y")
        axes.set_xlabel(words(f"{scores.name} ({scores.attrs['better']} is better)"), **words.style)
        what = "median" if board["low"].isna().all() else "median and 95% interval"
        what = f"{what} over {counted(scores.sizes['seed'], 'fresh seed')}"
        what = "one run each: nothing is random" if scores.attrs["deterministic"] else what
        axes.set_title(words(f"{subject(self._data)}\n{what}"), **words.style)
        if ax is None:
            figure: Any = axes.figure
            for side in (axes, beside):
                width = max(text.get_window_extent().width for text in side.get_yticklabels())
                figure.set_figwidth(figure.get_figwidth() + width / figure.dpi)
        return axes


class SuitePlots(Typesettable):
    """Pictures of a suite."""

    def __init__(self, any_tuning: TuningPlots, scores: Callable[[str | None], xr.DataArray]):
        super().__init__(any_tuning._entries)
        self._drawn, self._scores = any_tuning._racers(settings=False), scores

    def profiles(
        self,
        metric: str | None = None,
        *,
        max_ratio: float = 4.0,
        log: bool = False,
        ax: Axes | None = None,
    ) -> Axes:
        """Dolan-Moré performance profiles, with each one's score, best first.

        See `stats.performance_profile`.

        Args:
            max_ratio: Where the scores end, and a linear axis too.
            log: Whether the axis is logarithmic, and goes on to the largest ratio.
        """
        scores = self._scores(metric)
        areas = _suite.profile_score(scores, max_ratio=max_ratio)
        profile = _suite.performance_profile(scores)
        end = max(max_ratio, 1.25 * profile.index[-1]) if log else max_ratio
        profile = profile.loc[:end].copy()
        profile.loc[end] = profile.iloc[-1]
        canvas = _canvas(ax, self._words)
        axes, remarks = canvas.axes[0], []
        drawn = sorted(self._drawn, key=lambda racer: -areas.loc[racer.name].iloc[0])
        for place, racer in enumerate(drawn):
            # Profiles often coincide, so earlier ones are wider, and markers take turns.
            line: Any = racer.line() | {"linewidth": 3.6 - 2.2 * place / len(drawn)}
            axes.step(profile.index, profile[racer.name], where="post", label=racer.name, **line)
            share = (place + 1) / (len(drawn) + 1)
            at = end**share if log else 1 + (end - 1) * share
            axes.plot(at, profile[racer.name].loc[:at].iloc[-1], zorder=4, **racer.dot())
            score, low, high = areas.loc[racer.name]
            remarks.append(f"score {score:.2f}" + f" ({low:.2f} to {high:.2f})" * (low <= high))
        if log:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.set_ylim(-0.03, 1.03)
        axes.margins(x=0.01)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return canvas.finish(
            drawn,
            remarks,
            title=f"Performance profiles on {counted(scores.sizes['problem'], 'problem')}",
            xlabel=f"{scores.name}, as a multiple of the best entry's",
            ylabel="problems within that multiple",
        )


def _canvas(ax: Any, words: Words, size: tuple[float, float] = (6.6, 4.6)) -> Canvas:
    canvas = Canvas(ax, 1, False, size, words)
    _scales.light_frame(canvas.axes[0])
    return canvas


def _fit_scale(axes: Axes, which: Literal["x", "y"], values: np.ndarray) -> _scales.Axis:
    """Fit an axis to the finite values, with room at each end for their markers."""
    finite = values[np.isfinite(values)].astype(np.float64)
    finite = finite if len(finite) else np.array([0.0, 1.0])
    axis = _scales.fit(finite, finite.max(), sign=1)
    axis.apply(axes, which, room=0.03)
    return axis
