"""The leaderboard, and the table of a metric over steps."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from jaxrace._result import lookup, ranking, reshape, schema
from jaxrace._result.lookup import ProblemChoice
from jaxrace._result.ranking import interquartile_mean, select
from jaxrace._result.schema import (
    TO_TARGET,
    curve_names,
    default_metric,
    default_metrics,
    has_metric,
    per_run,
    progress_metrics,
    unfinished,
)
from jaxrace._values import counted

_HELD_OUT = "scored on held-out seeds"
_ONE_SEED = "optimistic: one seed both chose and scored"
_UNSTABLE = "unstable: fails on held-out seeds"
_ALL_DIVERGED = "every configuration diverged"
_UNEQUAL_WORK = "does more than one gradient a step"
_OVERFLOWED = "overflowed, so it may be frozen"


def leaderboard(
    data: xr.Dataset, metric: str | None = None, *, problem: ProblemChoice = None
) -> pd.DataFrame:
    """The entries of a result's Dataset, best first. See `Result.leaderboard`."""
    data = reshape.as_of_last_step(data)
    if problem is not None:
        data = lookup.one_problem(data, problem)
    if not ranking.require_finished(data).any():
        return _board(data, metric)
    if "problem" not in data.dims:
        return _board_so_far(data, metric)
    is_curve = metric is not None and lookup.metric_name(data, metric) in curve_names(data)
    labels = data.indexes["problem"][has_metric(data, str(metric)) if is_curve else slice(None)]
    boards = {label: _board_so_far(lookup.one_problem(data, label), metric) for label in labels}
    return stacked(boards)


def stacked(boards: Mapping[Any, pd.DataFrame]) -> pd.DataFrame:
    """The leaderboards of several problems as one, with all their scores first."""
    table = pd.concat(boards, names=["problem"])
    metrics = [board.columns[0] for board in boards.values()]
    widest = max(boards.values(), key=lambda board: len(board.columns))
    return table[list(dict.fromkeys([*metrics, *widest.columns, *table.columns]))]


def _board_so_far(data: xr.Dataset, metric: str | None) -> pd.DataFrame:
    """One problem's finished configurations. An entry that has none comes last, with no score."""
    is_running, groups = np.any(unfinished(data)[0], axis=-1), lookup.entry_positions(data)
    board = pd.DataFrame({metric or default_metric(data): [], "config": [], "note": []})
    if not is_running.all():
        board = _board(data.isel(config=~is_running), metric)
    board = board.reindex(pd.Index(dict.fromkeys([*board.index, *groups]), name="entry"))
    notes = board["note"].astype(object).where(board["config"].notna(), "").to_dict()
    for entry, positions in groups.items():
        if count := int(is_running[positions].sum()):
            left_out = f"{counted(count, 'unfinished configuration')} left out"
            notes[entry] = "; ".join(filter(None, [notes[entry], left_out]))
    return board.assign(config=board["config"].astype("Int64"), note=list(notes.values()))


def _board(data: xr.Dataset, metric: str | None) -> pd.DataFrame:
    runs = ranking.outcomes(data, metric)
    blown_up = ranking.blown_up(data)
    failed = np.isposinf(runs.cost) | blown_up
    is_random = not data.attrs.get("deterministic")
    groups = lookup.entry_positions(data)
    ranked = [_rank_entry(runs, failed, positions, is_random) for positions in groups.values()]
    config, cost, note = (np.stack(column, axis=1) for column in zip(*ranked, strict=True))

    # Rows go problem by problem, best entry first. A problem that lacks the metric gets none.
    diverged = np.take_along_axis(runs.diverged.mean(axis=-1), config, axis=1)
    problems = np.flatnonzero(~np.isnan(runs.cost).any(axis=(1, 2)))
    tie_break = runs.tie_break
    if tie_break is not None:
        tie_break = interquartile_mean(np.take_along_axis(tie_break, config[..., None], 1))
    entries = ranking.order(cost, diverged, tie_break)[problems].ravel()
    problems = np.repeat(problems, len(groups))
    is_tied = (cost[problems] == cost[problems, entries, None]).sum(axis=1) > 1
    config, cost, note, diverged = (a[problems, entries] for a in (config, cost, note, diverged))

    if metric is None:
        metrics = default_metrics(data)[problems]
        names = sorted(ranking.distinct(metrics), key=lambda name: name != "val_loss")
        columns: dict[str, Any] = {
            name: np.where(metrics == name, ranking.sign(data, name) * cost, np.nan)
            for name in names
        }
    else:
        columns = {metric: ranking.sign(data, metric) * cost}
    columns["configurations"] = np.array([len(group) for group in groups.values()])[entries]
    if "problem" in data.dims:
        swept = (x for own in schema.swept_arguments(data, "problems").values() for x in own)
        columns |= {
            name: schema.argument_values(data, name, problems)
            for name in swept
            if data[name].ndim == 1
        }
    columns |= schema.swept_values(data, config)
    if "step_budget" in data:
        columns["step_budget"] = schema.budgets(data)[problems, config].max(axis=-1)
    columns["diverged"] = diverged
    if "steps_to_target" in data and metric != "steps_to_target":
        steps = ranking.final_costs(data, "steps_to_target")[problems, config]
        columns["steps_to_target"] = interquartile_mean(steps)
    if "gradient_evaluations" in data:
        columns["gradient_evaluations"] = work = _mean_work(data, (problems, config))
        note = _with_note(note, np.isnan(work), _UNEQUAL_WORK)
        if metric == "evaluations_to_target":
            columns[metric] = np.where(np.isnan(work) & np.isposinf(cost), np.nan, cost)
    # A score ignores a quarter of the seeds, and where more diverged that is plain to see.
    went_wrong = ranking.too_often((blown_up | runs.diverged)[problems, config])
    for name in ranking.distinct(watched := progress_metrics(data)[problems]):
        text = f"ended far {'above' if ranking.sign(data, name) > 0 else 'below'} its start"
        note = _with_note(note, went_wrong & (diverged <= 0.25) & (watched == name), text)
    if "overflowed" in data:
        overflowed = per_run(data, "overflowed")[problems, config]
        note = _with_note(note, overflowed.any(axis=-1), _OVERFLOWED)
    if metric in TO_TARGET:
        note = _with_note(note, is_tied & np.isfinite(cost), f"tied on {metric}")
    columns |= {"config": data["config"].values[config], "note": note}

    index = pd.Index(list(groups), name="entry")[entries]
    if "problem" in data.dims:
        index = pd.MultiIndex.from_arrays([data.indexes["problem"][problems], index])
    return pd.DataFrame(columns, index)


def _with_note(notes: np.ndarray, applies: np.ndarray, text: str) -> np.ndarray:
    return np.where(applies, np.where(notes == "", text, notes + f"; {text}"), notes)


def _mean_work(data: xr.Dataset, rows: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """The mean gradients of the seeds that arrived or finished, or inf if none did."""
    evaluations = per_run(data, "gradient_evaluations")[rows]
    if "evaluations_to_target" in data:
        to_target = per_run(data, "evaluations_to_target")[rows]
        evaluations = np.where(np.isposinf(to_target), evaluations, to_target)
    finished = ~np.isposinf(evaluations)
    total, count = evaluations.sum(axis=-1, where=finished), finished.sum(axis=-1)
    return np.where(count > 0, total / np.maximum(count, 1), np.inf)


def _rank_entry(
    runs: ranking.Outcomes, failed: np.ndarray, positions: np.ndarray, is_random: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each problem: an entry's best configuration, its cost, and what to know about that."""
    runs = runs.take(positions)
    winner = ranking.choose(runs)
    cost = interquartile_mean(ranking.pick(runs.cost, winner))
    note = np.full(len(cost), "", object)
    if len(positions) == 1:
        return positions[winner], cost, note
    is_sound = cost < np.inf
    if is_random and runs.cost.shape[-1] == 1:
        note[is_sound] = _ONE_SEED
    elif is_random:
        cost = ranking.held_out_cost(runs, failed[:, positions], winner)
        note[is_sound] = _HELD_OUT
        note[is_sound & np.isposinf(cost)] = _UNSTABLE
    note[runs.all_diverged()] = _ALL_DIVERGED
    return positions[winner], cost, note


def table(
    data: xr.Dataset,
    steps: int | Iterable[int] | None = None,
    metric: str | None = None,
    *,
    by: str | None = None,
    problem: ProblemChoice = None,
) -> pd.DataFrame:
    """A metric at some steps for each entry of a result's Dataset. See `Result.table`."""
    data = lookup.one_problem(reshape.as_of_last_step(data), problem)
    metric = ranking.curve_metric(data, metric)
    if "unfinished" in data:
        data = data.isel(config=ranking.finished(data))
    rows = _milestones(data["step"].values) if steps is None else lookup.step_positions(data, steps)
    configs = select(data, metric=by)
    values = data.variables[metric].isel(config=configs, step=rows).values
    sign = ranking.sign(data, metric)
    return pd.DataFrame(
        sign * interquartile_mean(sign * values, axis=1).T,
        index=data.indexes["step"][rows],
        columns=pd.Index(data["entry"].values[configs], name="entry"),
    )


def _milestones(recorded: np.ndarray) -> np.ndarray:
    """The positions of a few recorded steps, denser early on, where curves change fastest."""
    last = recorded[-1]
    wanted = np.array([0, 1, 5, last / 16, last / 4, last / 2, last])
    return np.unique(np.abs(recorded[:, None] - wanted).argmin(axis=0))
