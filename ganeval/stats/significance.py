"""Confidence intervals and significance tests for the metrics' tables and findings."""

import importlib
import math
import statistics
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

# A training run makes thousands of tests, and a healthy run must produce no finding. A finding therefore needs a
# p-value below this level as well as a minimum effect size.
SIGNIFICANCE_LEVEL = 1e-4
SIGNIFICANT_Z = 4.0  # The corresponding two-sided z-score.
Z_95 = 1.96


@cache
def import_scipy_module(name: str) -> Any:
    """Import lazily, since `scipy.stats` takes half a second, and discard the warning filters that the import adds."""
    with warnings.catch_warnings():
        return importlib.import_module(f"scipy.{name}")


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval of a rate. It avoids importing SciPy, because nearly every report calls it."""
    failure_count = trial_count - success_count
    centre = success_count + Z_95**2 / 2
    margin = Z_95 * math.sqrt(success_count * failure_count / trial_count + Z_95**2 / 4)
    denominator = trial_count + Z_95**2
    low = (centre - margin) / denominator if success_count else 0.0
    high = (centre + margin) / denominator if failure_count > 0 else 1.0
    return low, high


def is_significantly_above(success_count: int, trial_count: int, rate: float) -> bool:
    """Return whether the success rate exceeds `rate`, by a one-sided binomial test."""
    p_value = import_scipy_module("special").bdtrc(success_count - 1, trial_count, rate)
    return bool(p_value < SIGNIFICANCE_LEVEL)


def is_significantly_rarer(
    success_count: int,
    trial_count: int,
    baseline_success_count: int,
    baseline_trial_count: int,
    significance_level: float = SIGNIFICANCE_LEVEL,
) -> bool:
    """Return whether the success rate is below the baseline's, by a one-sided Fisher's exact test."""
    p_value = import_scipy_module("stats").hypergeom.cdf(
        success_count, trial_count + baseline_trial_count, success_count + baseline_success_count, trial_count
    )
    return bool(p_value < significance_level)


def compute_mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return Student's 95% interval of the mean, which is unbounded for a single value."""
    if len(values) < 2:
        return -math.inf, math.inf
    t_quantile = float(import_scipy_module("special").stdtrit(len(values) - 1, 0.975))
    margin = t_quantile * statistics.stdev(values) / math.sqrt(len(values))
    mean = statistics.fmean(values)
    return mean - margin, mean + margin
