"""The races of a study on one problem: their options, their progress and their cost."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxrace._algorithm import Target
from jaxrace._budgets import Budgets, given_to, settings_of
from jaxrace._compiler.cache import Settings
from jaxrace._compiler.compat import plain_settings
from jaxrace._compiler.digest import digest
from jaxrace._race import race
from jaxrace._result import schema
from jaxrace._result.files import PathLike
from jaxrace._result.result import Result
from jaxrace._setup import Studied, set_up
from jaxrace._sweep import Sweep
from jaxrace.problems import Problem


@dataclass
class Races:
    """Calls `race` for a study.

    Attributes:
        options: Further arguments of every race.
        expected: The steps thought to be left, from which the bar's pace follows.
        steps_run: Every step of every run so far.
    """

    problem: Problem
    budgets: Budgets
    target: Target | None
    options: Mapping[str, Any]
    checkpoint: PathLike | None
    report: Callable[[float], None]
    counts_evaluations: bool  # whether they rank
    expected: float = 0.0
    steps_run: int = 0
    _done: float = 0.0
    _count: int = 0
    _studied: dict[str | None, Studied] = field(default_factory=dict)

    @property
    def is_on_data(self) -> bool:
        return self.problem._is_on_data

    @property
    def stops(self) -> bool:
        return bool(self.options["stop"])

    def steps_of(self, entry: str, sweep: Sweep) -> np.ndarray:
        """The budget of each configuration."""
        settings = settings_of(self.problem, self.budgets.known)
        members = range(sweep.size if self.budgets.reads(entry) else 1)
        each = (settings | sweep.arguments(member) for member in members)
        return np.resize(
            [self.budgets.whole(entry, x, self.problem.steps) for x in each], sweep.size
        )

    def arguments(self, entry: str, sweep: Sweep) -> dict[str, Any]:
        """Those of a sweep of one, with what it is given."""
        settings, steps = settings_of(self.problem, self.budgets.known), self.steps_of(entry, sweep)
        return sweep.arguments(0) | given_to(sweep, settings, int(steps[0]))

    def __call__(
        self,
        entries: Mapping[str, Sweep],
        seeds: Sequence[int],
        only: str | None = None,
        part: tuple[int, int] = (0, 1),
        **options: Any,
    ) -> Result:
        """One race. With `only`, it scores no more than ranking by that metric needs.

        Args:
            part: What divides the budgets where the runs begin, or 0; and where they end.
        """
        whole = np.concatenate([self.steps_of(*pair) for pair in entries.items()])[:, None]
        before, after = (np.maximum(1, whole // each) if each else 0 for each in part)
        work = int(np.sum(after - before)) * len(seeds)
        # Widening adds work that nobody foresaw. The bar then slows, and never goes back.
        done, span = self._done, (1 - self._done) * work / max(self.expected, 1.5 * work)
        if self.checkpoint is not None:
            options["checkpoint"] = Path(self.checkpoint, f"{self._count:03}").expanduser()
        self._count += 1
        try:
            result = race(
                self._problem_for(only),  # type: ignore[arg-type]
                entries,
                steps=replace(self.budgets, divisor=part[1]),  # type: ignore[arg-type]
                seeds=list(seeds),
                target=self.target,  # type: ignore[arg-type]
                progress=lambda share: self.report(done + span * share),
                **{**self.options, **options},
            )
        except KeyboardInterrupt:
            # The race would offer its finished runs, which are a fragment of one rung.
            advice = (
                "The same call resumes it."
                if self.checkpoint
                else "With checkpoint=folder, one can be resumed."
            )
            raise KeyboardInterrupt(f"The study was stopped. {advice}") from None
        data = result.data
        self._done, self.expected = done + span, max(self.expected - work, 0.0)
        taken = np.maximum(schema.steps_taken(data)[0] - before, 0)
        self.steps_run += int(taken[:, : 1 if data.attrs["deterministic"] else None].sum())
        if self.counts_evaluations and "evaluations_to_target" not in data:
            data["evaluations_to_target"] = data["steps_to_target"]  # one gradient a step
        return result

    def hashes(
        self, entries: Mapping[str, Sweep], metric: str
    ) -> tuple[str | None, dict[str, str | None]]:
        """Of the problem, and of all that decides each entry's runs; None where there is none."""
        own = {name: self.options[name] for name in ("record", "stop", "watch")}
        fixed: Any = {"seeds": 1, "keep": "none", "resume": None, "room": sys.maxsize}
        try:
            with plain_settings():
                problem = self._problem_for(metric)
                setup = set_up(
                    problem, entries, steps=self.budgets, target=self.target, **own, **fixed
                )
        except (TypeError, ValueError):  # An entry may now refuse an earlier study's values.
            return None, dict.fromkeys(entries)
        problem_hash = setup.identity(Settings.current(None))["the problem"]
        record = np.asarray(own["record"]).tolist()

        def facts(x: Any) -> Any:
            watch = x.watching and x.watching[:2]
            return x.digest or object(), x.hypers, x.configs - x.configs[0], x.steps, watch

        return problem_hash, {
            name: problem_hash and digest(list(map(facts, groups)), record)
            for name, groups in setup.field.traced.items()
        }

    def _problem_for(self, only: str | None) -> Studied:
        only = only if self.is_on_data else None
        if only not in self._studied:
            self._studied[only] = Studied(self._for_ranking(only) if only else self.problem, {})
        return self._studied[only]

    def _for_ranking(self, metric: str) -> Problem:
        problem = self.problem
        # Any metric but the training loss is, or has its ties settled by, a validation score.
        sets = ("",) if metric == "loss" and self.target is None else ("", "val_")
        used = (metric, (self.target and self.target.metric) or "loss")
        wanted = {name.removeprefix("val_") for name in used} - {"loss", *schema.TO_TARGET}
        named = tuple(each for each in problem.metrics if each.name in wanted)
        return replace(
            problem,
            scored={prefix: data for prefix, data in problem.scored.items() if prefix in sets},
            # A name that no metric has comes from a dict that one returns.
            metrics=named if len(named) == len(wanted) else problem.metrics,
        )
