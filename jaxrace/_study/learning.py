"""Whether an entry learned, judged by the metric that ranks."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxrace._study.ledger import History
from jaxrace._study.margins import median
from jaxrace.stats._robust import quantile

# Below this share of the best entry's gain, an entry has not learned. A classifier gains about a
# tenth by predicting every class alike, so data sets ask for more.
_LEARNED_ON_FUNCTION, _LEARNED_ON_DATA = 0.05, 0.15
_HARM = 0.01  # a loss of less than this share of the best entry's gain shows no fault in a rate


@dataclass(frozen=True)
class Learning:
    """The runs of each entry's winner, in the study that `history` belongs to."""

    history: History
    runs: Mapping[str, np.ndarray]

    @property
    def curve(self) -> str:
        """The field of the ranking metric, or of the one that a target is set on."""
        return "tie" if self.history.metric == "steps_to_target" else "cost"

    def has_learned(self, entry: str) -> bool:
        """Whether it reached its target, or its metric improved, if only on the training set."""
        runs = self.runs[entry]
        arrived = self.curve == "tie" and median(runs["cost"]) < np.inf
        return arrived or self._improved(runs, self.curve) or self._improved(runs, "fit")

    def overfits(self, entry: str) -> bool:
        runs = self.runs[entry]
        is_worse = -np.inf < median(_gains(runs, "cost")) < -self._least(runs, "cost", 0.0)
        return self.curve == "cost" and is_worse and self._improved(runs, "fit")

    def overflows(self, entry: str) -> int:
        """How many runs an overflow held back. One that ran away first has its rate to blame."""
        runs = self.runs[entry]
        held = _gains(runs, "fit") >= -self._least(runs, "fit", _HARM)
        return int((held & (runs["overflowed"] > 0)).sum())

    def is_frozen(self, entry: str) -> bool:
        """Whether overflows decide its score, so that its arguments say nothing."""
        return self.overflows(entry) > len(self.runs[entry]) / 4

    def is_harmed(self, runs: np.ndarray) -> bool:
        """Whether most of these runs ended worse than they began.

        The loss decides where the metric shows nothing: accuracy is at chance both for a model that
        never moved and for one that was ruined.
        """
        for field in ("fit", "loss"):
            low, high = quantile(_gains(runs, field), [0.25, 0.75])
            if high < -self._least(runs, field, _HARM):
                return True
            if low > 0:
                break
        return False

    def _improved(self, runs: np.ndarray, field: str) -> bool:
        share = _LEARNED_ON_DATA if self.history.races.is_on_data else _LEARNED_ON_FUNCTION
        return median(_gains(runs, field)) > self._least(runs, field, share)

    def _least(self, runs: np.ndarray, field: str, share: float) -> float:
        """A share of the best entry's gain, and no less than rounding error."""
        gains = np.array([median(_gains(own, field)) for own in self.runs.values()])
        start = median(runs[f"{field}_start"])
        best = gains[np.isfinite(gains)].max(initial=0.0)
        return max(share * best, self.history.rounding(field, start, start))


def _gains(runs: np.ndarray, field: str) -> np.ndarray:
    """How far each run's cost fell. A failure or a perfect score is one whatever the start."""
    end = runs[field]
    return np.where(np.isinf(end), 0.0, runs[f"{field}_start"]) - end
