"""The races of one study: one problem, one progress bar, and a checkpoint folder for each."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jaxrace._race import race
from jaxrace._result import Result
from jaxrace._results.storage import PathLike
from jaxrace._search.sweep import Sweep
from jaxrace._study.options import scoring_of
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
    options: Mapping[str, Any]
    checkpoint: PathLike | None
    report: Callable[[float], None]
    expected: float = 0.0
    steps_run: int = 0
    _done: float = 0.0
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def is_on_data(self) -> bool:
        return scoring_of(self.problem)[1]

    def __call__(
        self,
        entries: Mapping[str, Sweep],
        seeds: Sequence[int],
        steps: int,
        only: str | None = None,
        **options: Any,
    ) -> Result:
        """One race. With `only`, it scores no more than ranking by that metric needs."""
        configs = sum(sweep.size for sweep in entries.values())
        work = configs * len(seeds) * steps
        # Widening adds work that nobody foresaw. The bar then slows, and never goes back.
        done, span = self._done, (1 - self._done) * work / max(self.expected, 1.5 * work)
        if self.checkpoint is not None:
            options["checkpoint"] = Path(self.checkpoint, f"{next(self._numbers):03}").expanduser()
        try:
            result = race(
                _for_ranking(self.problem, only) if only and self.is_on_data else self.problem,
                entries,
                steps=steps,
                seeds=list(seeds),
                progress=lambda share: self.report(done + span * share),
                **{name: value for name, value in self.options.items() if value is not None},
                **options,
            )
        except KeyboardInterrupt:
            # The race would offer its finished runs, which are a fragment of one rung.
            advice = (
                "The same call resumes it."
                if self.checkpoint
                else "With checkpoint=folder, one can be resumed."
            )
            raise KeyboardInterrupt(f"The study was stopped. {advice}") from None
        self._done, self.expected = done + span, max(self.expected - work, 0.0)
        self.steps_run += configs * steps if result.data.attrs["deterministic"] else work
        return result


def _for_ranking(problem: Problem, metric: str) -> Problem:
    # Any metric but the training loss is, or has its ties settled by, a validation score.
    sets = ("",) if metric == "loss" else ("", "val_")
    return replace(
        problem,
        scored={prefix: data for prefix, data in problem.scored.items() if prefix in sets},
        metrics=tuple(each for each in problem.metrics if each.name == metric.removeprefix("val_")),
    )
