"""From paired differences to an interval, and from that to a verdict."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

_CONFIDENCE = 0.95
_MOST_SEEDS = 100_000


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


class Verdict(NamedTuple):
    outcome: Literal["within", "over", "undecided"]
    more_seeds: int | None = None  # when undecided; None if the mean is so near the budget that none would do


def estimate(gaps: Sequence[float]) -> Estimate:
    """Student's t interval of the mean."""
    mean, margin = float(np.mean(gaps)), float(_margin(gaps, len(gaps)))
    return Estimate(mean, mean - margin, mean + margin)


def judge(gaps: Sequence[float], budget: float) -> Verdict:
    mean, low, high = estimate(gaps)
    if high <= budget:
        return Verdict("within")
    if low > budget:
        return Verdict("over")
    # The count at which the interval would clear the budget, if the mean and the spread stayed as they are.
    counts = np.arange(len(gaps) + 1, _MOST_SEEDS)
    enough = counts[_margin(gaps, counts) < math.fabs(budget - mean)]
    return Verdict("undecided", int(enough[0]) - len(gaps) if len(enough) else None)


def _margin(gaps: Sequence[float], count: int | np.ndarray) -> np.ndarray:
    return stats.t.ppf((1 + _CONFIDENCE) / 2, count - 1) * np.std(gaps, ddof=1) / np.sqrt(count)
