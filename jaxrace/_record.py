"""At which steps a race scores its runs."""

import bisect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrace import _options
from jaxrace._arguments import as_real
from jaxrace._compiler.groups import Group
from jaxrace._runtime import cost

_RECORD_COUNTS = 5, 10, 20, 25, 50, 100  # these give round steps
# Scoring an example takes a forward pass, which is about a third of training on one.
_SCORED_PER_TRAINED = 2
_CHEAP_SCORE = 1000  # work like a small function's, which is scored at every step
_TARGET_RATIO = 1.1


def pieces(record: Any, budgets: Sequence[int]) -> list[Any]:
    """The steps to record. A count is for each budget, whose own begin after the next shorter."""
    if as_real(record) is None:
        points = _options.as_record(record, budgets[-1])
        return [points if isinstance(points, range) else np.union1d(points, budgets)]
    pairs = zip([-1, *budgets], (_options.as_record(record, x) for x in budgets), strict=False)
    return [points[bisect.bisect(points, shorter) :] for shorter, points in pairs]


def default(groups: Sequence[Group], budgets: Sequence[int]) -> Any:
    most = _RECORD_COUNTS[-1]

    def points(count: int) -> np.ndarray:
        return np.concatenate(list(map(_options.as_array, pieces(count, budgets))))

    if any(group.aimed and not group.aims_every_step for group in groups):
        # Arrivals are seen only at these steps, so early ones lie closer together.
        early = np.floor(_TARGET_RATIO ** np.arange(math.log(budgets[-1], _TARGET_RATIO)))
        early = early[early * (_TARGET_RATIO - 1) < budgets[-1] / most]
        return np.union1d(early.astype(np.int64), points(most))
    shares = [(x.steps, _scores_per_step(x)) for x in groups if not x.rules.scored_every_step]
    # Where a score costs less than a step, every step can be scored.
    limits = {(steps, steps * share) for steps, share in shares if share < 1}

    def is_affordable(count: int) -> bool:
        recorded = points(count)
        return all(max(count, int((recorded < steps).sum())) < passes for steps, passes in limits)

    return next(filter(is_affordable, reversed(_RECORD_COUNTS)), _RECORD_COUNTS[0])


def _scores_per_step(group: Group) -> float:
    """How many times a run could be scored for the cost of one step."""
    if not (examples := dict(group.problems.examples)):
        step, score = (
            sum(cost.of(x).work for x in group.graphs_for(role)) for role in ("step", "score")
        )
        return math.inf if score <= _CHEAP_SCORE else step / score
    scored = sum(count for count, _ in examples.values())
    return _SCORED_PER_TRAINED * group.problems.examples_a_step / scored
