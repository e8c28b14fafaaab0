"""Statistics of runs, in which one that diverged counts and never wins."""

from jaxrace._result.ranking import interquartile_mean, quantile, score
from jaxrace.stats._intervals import Estimate, median_interval, paired_difference
from jaxrace.stats._sensitivity import expected_best, near_best
from jaxrace.stats._suite import (
    performance_profile,
    probability_of_improvement,
    profile_score,
    suite_iqm,
)
from jaxrace.stats._tables import leaderboard, table

__all__ = [
    "Estimate",
    "expected_best",
    "interquartile_mean",
    "leaderboard",
    "median_interval",
    "near_best",
    "paired_difference",
    "performance_profile",
    "probability_of_improvement",
    "profile_score",
    "quantile",
    "score",
    "suite_iqm",
    "table",
]
