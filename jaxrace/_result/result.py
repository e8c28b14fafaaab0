"""`Result`: what a race returns, and how to read and save it."""

import functools
import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd
import xarray as xr

from jaxrace import stats
from jaxrace._result import files, lookup, reshape, schema
from jaxrace._result.display import Summarised, Summary, remarks
from jaxrace._result.landscape import Frame, Landscape
from jaxrace._result.lookup import ProblemChoice
from jaxrace._result.names import Cost
from jaxrace._result.ranking import best_position, finished, matching, select
from jaxrace._result.reshape import unflatten
from jaxrace._result.schema import recorded, unfinished
from jaxrace._sweep import Sweep
from jaxrace._values import counted, decode, listing, snapshot
from jaxrace.plot import _window

if TYPE_CHECKING:
    from jaxrace.plot._plots import Plots

# Sampling a landscape compiles the problem, so a file holds no more of them than this.
_MOST_SAVED_LANDSCAPES = 36
_PROBLEMS_IN_REPR = 4


class Source(Protocol):
    """What only the process that ran the race can supply. All indices are positions."""

    def final_params(self, problem: int, config: int, seed: int) -> Any:
        """Run one run again, and return the user's pytree."""

    def unflatten(self, problem: int, config: int, vector: np.ndarray) -> Any:
        """Kept coordinates as the user's pytree."""

    def cost(self, problem: int, config: int) -> Cost | None:
        """Count and time one step, if that can still be done. This compiles."""

    def landscape(self, problem: int, frame: Frame) -> Landscape | None:
        """The loss of a function of one or two coordinates, else None. This compiles."""


class Result(Summarised):
    """Every run of a race.

    Attributes:
        data: One flat `xarray.Dataset` with dimensions `([problem,] config, seed, step)`.

    Wherever a method takes `problem`, it is a label of that dimension or swept values such as
    `{"width": 32}`, and is needed only if the race had several problems.
    Nothing is ever chosen across problems.
    """

    def __init__(
        self,
        data: xr.Dataset,
        *,
        entries: Mapping[str, Sweep] | None = None,
        source: Source | None = None,
        landscapes: Mapping[int, Landscape] | None = None,
        costs: files.Costs | None = None,
    ) -> None:
        self._costs = dict(costs or {})
        self.data = reshape.as_of_last_step(data)
        self._entries = {  # Copies, since the user may go on to change their lists and arrays.
            name: replace(sweep, axes=snapshot(sweep.axes), constants=snapshot(sweep.constants))
            for name, sweep in (entries or {}).items()
        }
        self._source = source
        self._landscapes: dict[int, Landscape | None] = dict(landscapes or {})

    @property
    def plot(self) -> "Plots":
        """Pictures of the race, such as `plot.curves()`, `plot.paths()` and `plot.heatmap()`."""
        from jaxrace.plot._plots import Plots

        return Plots(self.data, self._landscape, self._cost)

    def leaderboard(
        self, metric: str | None = None, *, problem: ProblemChoice = None
    ) -> pd.DataFrame:
        """The entries, best first, each with the configuration that `best` returns.

        The first column, named after the metric, is an interquartile mean over seeds. For an entry
        with several configurations, each half of the seeds chooses one and the other half scores
        it, so that a large sweep gains nothing from luck. The `note` column says which applies.

        Args:
            metric: What to rank by: any metric but a `test_` one, `"steps_to_target"` or
                `"evaluations_to_target"`. By default the problem's own: the first name in its
                `better`, else `val_loss` where there is one, else `loss`.
            problem: One problem. Otherwise a race of several is indexed by problem and entry.
        """
        return stats.leaderboard(self.data, metric, problem=problem)

    def best(
        self,
        entry: str | None = None,
        metric: str | None = None,
        *,
        problem: ProblemChoice = None,
    ) -> dict[str, Any]:
        """The keyword arguments of an entry's best configuration, so `factory(**best)` works.

        It is chosen on all seeds, by `metric` as in `leaderboard`. `entry` may be left out if
        there is only one.

        Raises:
            ValueError: If every configuration diverged, or none reached the target that ranks.
        """
        entry = lookup.entry_name(self.data, entry)
        data, sweep = lookup.one_problem(self.data, problem), self.sweep_of(entry)
        position, first = (
            best_position(data, entry, metric),
            schema.entry_configs(data, entry).start,
        )
        known = {name: decode(x) for name, x in (schema.by_problem(data, "given")[0] or {}).items()}
        known["steps"] = int(schema.budgets(data)[0, position, 0])
        given = {argument: known[name] for argument, name in sweep.given.items()}
        return sweep.arguments(data["config"].values[position] - first) | given

    def costs(self, *, problem: ProblemChoice = None) -> pd.DataFrame:
        """By entry: the `flops`, and the measured `seconds`, of one step of one run.

        The first call compiles and times each entry's best configuration, alone on the device and
        without scoring. `save` keeps what has been measured. `flops` is NaN where it depends on
        the values, as with a line search.

        Args:
            problem: One problem. Otherwise a race of several is indexed by problem and entry.
        """
        if problem is None and self.data.sizes.get("problem", 1) > 1:
            tables = {x: self.costs(problem=x) for x in self.data.indexes["problem"]}
            return pd.concat(tables, names=["problem"])
        data, at = (
            lookup.one_problem(self.data, problem),
            lookup.problem_position(self.data, problem),
        )
        best = select(data)
        index = pd.Index(data["entry"].values[best], name="entry")
        return pd.DataFrame([self._cost(at, position) for position in best], index)

    def grid(self, entry: str | None = None) -> xr.Dataset:
        """One entry's runs with a dimension for each swept argument, ready for `.sel`.

        Arguments that were sampled together lie along one dimension, `sample`.
        """
        return reshape.grid(self.data, lookup.entry_name(self.data, entry))

    def table(
        self,
        steps: int | Iterable[int] | None = None,
        metric: str | None = None,
        *,
        by: str | None = None,
        problem: ProblemChoice = None,
    ) -> pd.DataFrame:
        """A row for each step and a column for each entry: the interquartile mean over seeds.

        Args:
            steps: Recorded steps; by default up to seven, from the first to the last.
            metric: What to show, a `test_` metric included; by default the one that ranks.
            by: The metric that chooses each entry's configuration, as in `best`.
            problem: Which problem.
        """
        return stats.table(self.data, steps, metric, by=by, problem=problem)

    def to_dataframe(self, steps: int | Iterable[int] | None = None) -> pd.DataFrame:
        """A row for each run and recorded step (or those in `steps`), without parameters."""
        return reshape.long_table(self.data, steps)

    def final_params(
        self,
        entry: str | None = None,
        *,
        seed: int | None = None,
        problem: ProblemChoice = None,
        config: int | Mapping[str, Any] | None = None,
    ) -> Any:
        """The parameters at the end of one run, as the problem's pytree.

        If the race kept no parameters, that run is run again. A loaded result needs kept ones, and
        gives nested dicts and lists of NumPy arrays.

        Args:
            entry: May be left out if there is only one, or if `config` is a label.
            seed: By default the first.
            problem: Which problem.
            config: A label of the `config` dimension, or values such as `{"b1": 0.9}` for the best
                configuration that has them. By default the entry's best.

        Raises:
            ValueError: If that run diverged or is unfinished.
        """
        data = lookup.one_problem(self.data, problem)
        if config is None:
            at_config = best_position(data, lookup.entry_name(data, entry), None)
        else:
            if isinstance(config, Mapping):
                entry = lookup.entry_name(data, entry)
                own = {entry: lookup.entry_positions(data)[entry]}
                finished(data, matching(data, own, config)[entry], repr(entry))
            at_config, *others = select(data, entry, config)
            if others:
                raise ValueError(f"`config` must name one configuration, not {config!r}.")
        at_seed = 0 if seed is None else lookup.position(data, "seed", seed)
        at_problem = lookup.problem_position(self.data, problem)
        _require_parameters(data.isel(config=at_config), at_seed)

        run = data.isel(config=at_config, seed=at_seed, step=-1)
        kept = run.get("final_params", run.get("params"))
        if self._source is not None:
            if kept is None:
                return self._source.final_params(at_problem, at_config, at_seed)
            return self._source.unflatten(at_problem, at_config, kept.values.copy())
        if kept is None:
            raise ValueError(
                "This result kept no parameters, and has no problem to run again. "
                'Pass keep="final" to `race` to have them saved with it.'
            )
        if "leaves" not in data.attrs:
            return kept.values.copy()
        return unflatten(kept.values, json.loads(data.attrs["leaves"]))

    def save(self, path: files.PathLike) -> None:
        """Write a netCDF file for `jaxrace.load`. If that fails, an older file stays whole."""
        files.save(path, files.with_costs(self.data, self._costs), self._landscapes_to_keep())

    def report(self, path: files.PathLike) -> None:
        """Write one HTML file that needs no network and no Python.

        It has the tables, the pictures that apply, and the settings and versions. Paths in two
        dimensions get an animation. The name must end in `.html`. If writing fails, an older file
        stays whole.
        """
        from jaxrace._report import contents

        contents.of_race(self, path)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a deep copy holds what a file would: no user's code, and no device memory."""
        landscapes = self._landscapes_to_keep()
        return {**vars(self), "_entries": None, "_source": None, "_landscapes": landscapes}

    def __copy__(self) -> "Result":
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def sweep_of(self, entry: str) -> Sweep:
        """An entry's sweep. In a loaded result, its factory and other code are placeholders."""
        return self._entries[entry] if self._entries else schema.stored_sweep(self.data, entry)

    def _summary(self, problems: int = _PROBLEMS_IN_REPR) -> Summary:
        data, said = self.data, remarks(self.data)
        if (hidden := data.sizes.get("problem", 1) - problems) > 0:
            data = data.isel(problem=slice(problems))
            said.insert(0, f"... and {counted(hidden, 'more problem')}: see leaderboard()")
        ranked: xr.Dataset | None = data
        if "unfinished" in self.data:
            if np.any(unfinished(data), axis=-1).all():
                ranked = reshape.as_far_as_all_got(data)
                step = 0 if ranked is None else int(ranked["step"][-1])
                ranked = ranked if step else None
                moment = f"The ranking is at step {step:,}, which all runs have passed."
                said.insert(0, moment if step else "Nothing can be ranked yet.")
            said.insert(0, _how_far(self.data))
        board = None if ranked is None else stats.leaderboard(ranked)
        return Summary(_headline(self.data), board, said, width=None)

    def _cost(self, problem: int, config: int) -> Cost:
        if (problem, config) not in self._costs:
            cost = None if self._source is None else self._source.cost(problem, config)
            if cost is None:
                raise ValueError(
                    "This result has no code to time, and that configuration was not timed before "
                    "it was saved. Call result.costs() before result.save()."
                )
            self._costs[problem, config] = cost
        return self._costs[problem, config]

    def _landscape(self, problem: int, window: np.ndarray | None = None) -> Landscape | None:
        """The loss over `window`, if it can still be sampled; else over the usual one."""
        if self._source is not None and window is not None:
            return self._source.landscape(problem, lambda bounds, minima: window)
        if self._source is not None and problem not in self._landscapes:
            frame = functools.partial(_window.choose, self.data, problem)
            self._landscapes[problem] = self._source.landscape(problem, frame)
        return self._landscapes.get(problem)

    def _landscape_if_possible(
        self, problem: int, window: np.ndarray | None = None
    ) -> Landscape | None:
        try:
            return self._landscape(problem, window)
        except Exception as error:  # The user's function must not cost them their runs.
            warnings.warn(f"Going on without contours for plots: {error}", stacklevel=4)
            return None

    def _landscapes_to_keep(self) -> dict[int, Landscape]:
        problems = self._problems_to_draw()
        found = zip(problems, list(map(self._landscape_if_possible, problems)), strict=True)
        return {problem: landscape for problem, landscape in found if landscape is not None}

    def _problems_to_draw(self) -> list[int]:
        """The problems whose landscapes the pictures of a loaded result may ask for."""
        count = self.data.sizes.get("problem", 1)
        if "params" in self.data and count <= _MOST_SAVED_LANDSCAPES:
            return list(range(count))
        if "params" in self.data or "final_params" in self.data:
            sweeps = lookup.problem_sweeps(self.data).values()
            return [int(members[0]) for members in sweeps][:_MOST_SAVED_LANDSCAPES]
        return []


def _headline(data: xr.Dataset) -> str:
    sizes = data.sizes
    if "problem" in sizes:
        where = f" on {counted(sizes['problem'], 'problem')}"
    else:
        where = f" on {name}" if (name := data.attrs.get("problem")) else ""
    parts = [
        counted(len(pd.unique(data["entry"].values)), "entry", "entries"),
        counted(sizes["config"], "configuration"),
        counted(sizes["seed"], "seed"),
        "up to " * ("step_budget" in data or "stop" in data.attrs)
        + counted(int(data["step"][-1]), "step"),
    ]
    return f"Race{where}: {', '.join(parts)}"


def _how_far(data: xr.Dataset) -> str:
    marks, waiting = unfinished(data), int((~recorded(data, 0)).sum())
    return (
        f"Unfinished: {int((~marks).sum()):,} of {counted(marks.size, 'run')} ended, "
        f"{int(marks.sum()) - waiting:,} under way, {waiting:,} not begun."
    )


def _require_parameters(config: xr.Dataset, seed: int) -> None:
    steps, seeds = config["diverged_at"].values, config["seed"].values
    if (is_running := unfinished(config)[0])[seed]:
        raise ValueError(
            f"{config['entry'].item()!r} is unfinished on seed {seeds[seed]}, so it has no final "
            "parameters yet. Load the checkpoint again later."
        )
    if steps[seed] >= 0:
        sound = seeds[(steps < 0) & ~is_running]
        raise ValueError(
            f"{config['entry'].item()!r} diverged at step {steps[seed]} on seed {seeds[seed]}, so "
            "it has no final parameters."
            + (f" Pass `seed=` one that finished: {listing(sound)}." if len(sound) else "")
        )
