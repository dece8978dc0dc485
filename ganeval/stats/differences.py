"""Two-sided tests for the difference between two scores, and the sample count that such a test needs."""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ganeval.stats.significance import import_scipy_module

ALPHA = 0.05
POWER = 0.8
NORMAL_DEGREES_OF_FREEDOM = 1e6  # Student's distribution is then normal to five digits.


class Difference(NamedTuple):
    """A candidate's score against a baseline's."""

    baseline: float
    candidate: float
    standard_error: float
    degrees_of_freedom: float
    # The lowest p-value that a permutation test could reach. Without this bound, two prompts with the same discrete
    # gap would have no variance, and so a p-value of 0.
    min_p_value: float = 0.0

    @property
    def value(self) -> float:
        return self.candidate - self.baseline

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `value`."""
        margin = _compute_t_quantile(self.degrees_of_freedom, 1 - ALPHA / 2) * self.standard_error
        return self.value - margin, self.value + margin

    @property
    def is_zero(self) -> bool:
        """Whether the scores are equal, except for rounding."""
        return math.isclose(self.baseline, self.candidate)

    @property
    def p_value(self) -> float:
        if self.is_zero:
            return 1.0
        t_statistic = abs(self.value) / self.standard_error if self.standard_error else math.inf
        return max(
            2 * float(import_scipy_module("special").stdtr(self.degrees_of_freedom, -t_statistic)), self.min_p_value
        )


def compute_paired_difference(baseline: Sequence[float], candidate: Sequence[float]) -> Difference:
    """Apply Student's t-test to at least two pairs."""
    gaps = np.subtract(candidate, baseline, dtype=float)
    return Difference(
        baseline=float(np.mean(baseline)),
        candidate=float(np.mean(candidate)),
        standard_error=float(gaps.std(ddof=1)) / math.sqrt(len(gaps)),
        degrees_of_freedom=len(gaps) - 1,
        min_p_value=2 * 0.5 ** int(np.count_nonzero(gaps)),
    )


def compute_stratified_difference(strata: Sequence[tuple[Sequence[float], Sequence[float]]]) -> Difference:
    """Apply Welch's t-test within strata, each of which has at least two scores of the baseline and the candidate."""
    counts = np.array([[len(scores) for scores in stratum] for stratum in strata])
    means = np.array([[np.mean(scores) for scores in stratum] for stratum in strata])
    variances = np.array([[np.var(scores, ddof=1) for scores in stratum] for stratum in strata])
    weights = counts.sum(1, keepdims=True) / counts.sum()
    baseline, candidate = (weights * means).sum(0).tolist()

    variance_terms = weights**2 * variances / counts
    variance = float(variance_terms.sum())
    if variance:
        degrees_of_freedom = 1 / float(((variance_terms / variance) ** 2 / (counts - 1)).sum())  # Satterthwaite's.
    else:
        degrees_of_freedom = float((counts - 1).sum())
    min_p_value = 2 * float(np.prod(1 / import_scipy_module("special").comb(counts.sum(1), counts[:, 0])))
    return Difference(baseline, candidate, math.sqrt(variance), degrees_of_freedom, min_p_value)


def compute_interval_difference(baseline: float, candidate: float, interval_widths: Sequence[float]) -> Difference:
    """Compare two independent estimates by the widths of their 95% intervals."""
    margin = math.hypot(*interval_widths) / 2
    standard_error = margin / _compute_t_quantile(NORMAL_DEGREES_OF_FREEDOM, 1 - ALPHA / 2)
    return Difference(baseline, candidate, standard_error, NORMAL_DEGREES_OF_FREEDOM)


def select_significant_indices(p_values: Sequence[float]) -> list[int]:
    """Apply Holm's method, so that the probability of any false positive among all tests is at most ALPHA."""
    indices = []
    for rank, index in enumerate(np.argsort(p_values).tolist()):
        if p_values[index] > ALPHA / (len(p_values) - rank):
            break
        indices.append(index)
    return sorted(indices)


def estimate_additional_count(difference: Difference, count: int, test_count: int, max_count: int) -> int | None:
    """Return how many observations beyond `count` detect a true difference of this size with probability POWER.

    The test is one of `test_count`. The result is None if more than `max_count` are needed.
    """
    alpha = ALPHA / test_count

    def is_sufficient(additional_count: int) -> bool:
        ratio = 1 + additional_count / count
        degrees_of_freedom = (difference.degrees_of_freedom + 1) * ratio - 1
        required_t = sum(_compute_t_quantile(degrees_of_freedom, level) for level in (1 - alpha / 2, POWER))
        is_detectable = abs(difference.value) >= required_t * difference.standard_error / math.sqrt(ratio)
        return is_detectable and 2 * (difference.min_p_value / 2) ** ratio <= alpha

    if difference.is_zero or not is_sufficient(max_count):
        return None
    return bisect.bisect_left(range(max_count), True, lo=1, key=is_sufficient)


def _compute_t_quantile(degrees_of_freedom: float, probability: float) -> float:
    return float(import_scipy_module("special").stdtrit(degrees_of_freedom, probability))
