import numpy as np
import pytest
from scipy import stats

from ganeval.stats.differences import (
    compute_paired_difference,
    compute_stratified_difference,
    estimate_additional_count,
    select_significant_indices,
)


@pytest.mark.parametrize("seed", range(10))
def test_tests_match_scipy(seed):
    rng = np.random.default_rng(seed)
    baseline = rng.normal(size=rng.integers(15, 40))
    candidate = baseline + rng.normal(0.2, 2, len(baseline))
    paired = compute_paired_difference(baseline, candidate)
    unpaired = compute_stratified_difference([(baseline, candidate[3:])])
    expected_paired = stats.ttest_rel(candidate, baseline)
    expected_unpaired = stats.ttest_ind(candidate[3:], baseline, equal_var=False)
    for actual, expected in ((paired, expected_paired), (unpaired, expected_unpaired)):
        assert actual.p_value == pytest.approx(expected.pvalue)
        assert actual.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_stratified_test_has_nominal_error_rate():
    rng = np.random.default_rng(0)
    p_values = []
    for _ in range(1000):
        strata = [(rng.normal(mean, 1, 6), rng.normal(mean, 2, 4 + mean // 10)) for mean in (0, 10, 30)]
        p_values.append(compute_stratified_difference(strata).p_value)
    assert np.mean(np.less(p_values, 0.05)) == pytest.approx(0.05, abs=0.02)


def test_few_equal_gaps_are_not_significant():
    assert compute_paired_difference([0, 0, 0], [1, 1, 1]).p_value == stats.binomtest(3, 3).pvalue
    assert compute_stratified_difference([([0, 0], [1, 1])]).p_value == pytest.approx(2 / 6)


def test_holm_stops_at_first_failure():
    assert select_significant_indices([0.024, 0.9, 0.016]) == [0, 2]
    assert select_significant_indices([0.02, 0.02, 0.02]) == []


@pytest.mark.parametrize("effect_size", [0.15, 0.3, 0.5])
def test_estimated_count_reaches_stated_power(effect_size):
    rng = np.random.default_rng(0)
    gaps = stats.zscore(rng.normal(size=12), ddof=1) + effect_size
    count = 12 + estimate_additional_count(compute_paired_difference(np.zeros(12), gaps), 12, 2, 10_000)
    p_values = stats.ttest_1samp(rng.normal(effect_size, 1, (2000, count)), 0, axis=1).pvalue
    assert np.mean(p_values < 0.05 / 2) == pytest.approx(0.8, abs=0.04)
