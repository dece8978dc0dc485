"""Test each pair of models on one score, with the most sensitive test that their samples allow."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from ganeval.reports.report_data import ReportData
from ganeval.reports.sample_pairing import BY_PROMPT, Pairing, ScoresByKey
from ganeval.stats.differences import (
    Difference,
    compute_interval_difference,
    compute_paired_difference,
    compute_stratified_difference,
    select_significant_indices,
)

# Prompts are the observations only if there are many, so a few class names do not qualify. The minimum is
# MIN_PAIRED_FRACTION of PAIRED_PROMPT_COUNT, or of the sample count if that is smaller.
PAIRED_PROMPT_COUNT = 20
MIN_PAIRED_FRACTION = 0.75


class Score(NamedTuple):
    key: str  # The name of a metric that scores each sample, or the tag of a scalar.
    title: str
    higher_is_better: bool
    value_key: str  # The key in `Sample.values` of the per-sample scores, if there are any.


class Observations(NamedTuple):
    """What a test is based on."""

    unit: str  # "prompts", "paired images" or "images".
    counts: tuple[int, ...]  # One count if they are paired, or else one for each model.
    is_scalable: bool = True  # Whether more of them would only narrow the interval, and not change the score.

    def __str__(self) -> str:
        return f"{' and '.join(map(str, self.counts))} {self.unit}"


class Contrast(NamedTuple):
    score: Score
    baseline_name: str
    candidate_name: str
    difference: Difference
    observations: Observations

    @property
    def ranking(self) -> tuple[str, str]:
        """The name of the model with the better score, whether or not significantly, and then the other's."""
        if (self.difference.value > 0) == self.score.higher_is_better:
            return self.candidate_name, self.baseline_name
        return self.baseline_name, self.candidate_name


def describe_score(report: ReportData, key: str) -> Score:
    tag = f"{key}/mean" if key in report.metrics else key
    metadata = report.get_scalar_metadata(tag)
    title = metadata.title if metadata and metadata.title else key
    titled_tags = [other_tag for other_tag, other in report.meanings.items() if other.title == title]
    if len(set(map(report.get_metric_name, titled_tags))) > 1:  # Two metrics have the same class.
        title = f"{title} of {report.get_metric_name(tag)}"
    return Score(key, title, report.is_higher_better(tag), value_key=key)


def list_sample_scores(
    reports: Sequence[ReportData], metric_names: Sequence[str], scalar_tags: Sequence[str], pairing: Pairing
) -> list[Score]:
    """List the scores to test on per-sample values: each metric's, and for paired images each scalar that is a mean."""
    baseline = reports[0]
    scores: dict[str, Score] = {}
    # The interval of a mean includes the variation between inputs, which a paired test removes.
    for tag in [] if pairing is BY_PROMPT else scalar_tags:
        if value_key := _find_averaged_value_key(reports, tag):
            scores.setdefault(value_key, describe_score(baseline, tag)._replace(value_key=value_key))
    for metric_name in metric_names:
        scores.setdefault(metric_name, describe_score(baseline, metric_name))
    return list(scores.values())


def _find_averaged_value_key(reports: Sequence[ReportData], tag: str) -> str | None:
    """Return the key of the per-sample score whose mean is the scalar `tag` in every report."""
    metric_name = reports[0].get_metric_name(tag)
    scalar_key = tag.removeprefix(f"{metric_name}/")
    score_keys = [key for key, field in reports[0].sample_fields.items() if field.role == "score"]
    value_keys = [key for key in (tag, scalar_key) if key in score_keys]
    # Another scalar, such as a fraction of 0, could equal the mean by coincidence.
    if not (value_keys or scalar_key == "mean" or reports[0].get_interval(tag)):
        return None
    for value_key in [*value_keys, metric_name]:
        if all(_is_mean_of_values(report, tag, value_key) for report in reports):
            return value_key
    return None


def _is_mean_of_values(report: ReportData, tag: str, value_key: str) -> bool:
    scores = flatten_scores(BY_PROMPT.group_scores(report.samples, value_key))
    return bool(scores) and math.isclose(fmean(scores), report.scalars.get(tag, math.nan), rel_tol=1e-5)


def list_common_keys(first: ScoresByKey, second: ScoresByKey) -> list[str]:
    return [key for key in first if key and key in second]


def flatten_scores(scores_by_key: ScoresByKey) -> list[float]:
    return [score for scores in scores_by_key.values() for score in scores]


def compute_sample_contrasts(
    score: Score, scores_by_model: Mapping[str, ScoresByKey], pairing: Pairing
) -> list[Contrast]:
    """Compare the means of per-sample scores, for each pair of models that have at least two scores each."""
    names = [name for name, scores in scores_by_model.items() if len(flatten_scores(scores)) >= 2]
    contrasts = []
    for baseline_name, candidate_name in itertools.combinations(names, 2):
        difference, observations = _test_means(scores_by_model[baseline_name], scores_by_model[candidate_name], pairing)
        contrasts.append(Contrast(score, baseline_name, candidate_name, difference, observations))
    return contrasts


def _test_means(baseline: ScoresByKey, candidate: ScoresByKey, pairing: Pairing) -> tuple[Difference, Observations]:
    baseline_scores = flatten_scores(baseline)
    candidate_scores = flatten_scores(candidate)
    image_counts = (len(baseline_scores), len(candidate_scores))
    min_prompt_count = max(2, MIN_PAIRED_FRACTION * min(PAIRED_PROMPT_COUNT, *image_counts))

    common_keys = list_common_keys(baseline, candidate)
    if len(common_keys) >= min_prompt_count:
        means = (_average_by_key(baseline, common_keys), _average_by_key(candidate, common_keys))
        return compute_paired_difference(*means), Observations(f"{pairing.unit}s", (len(common_keys),))

    # The images of one prompt are correlated, so each prompt is one observation.
    if min(len(baseline), len(candidate)) >= min_prompt_count:
        means = (_average_by_key(baseline, baseline), _average_by_key(candidate, candidate))
        unit = "prompts" if pairing is BY_PROMPT else "images"
        return compute_stratified_difference([means]), Observations(unit, (len(baseline), len(candidate)))

    # A few prompts, such as class names, are strata.
    min_image_count = min(map(len, [*baseline.values(), *candidate.values()]))
    if baseline.keys() == candidate.keys() and min_image_count >= 2:
        strata = [(baseline[prompt], candidate[prompt]) for prompt in baseline]
    else:
        strata = [(baseline_scores, candidate_scores)]
    return compute_stratified_difference(strata), Observations("images", image_counts)


def _average_by_key(scores_by_key: ScoresByKey, keys: Iterable[str]) -> list[float]:
    return [fmean(scores_by_key[key]) for key in keys]


def compute_scalar_contrasts(score: Score, reports: Mapping[str, ReportData]) -> list[Contrast]:
    """Compare a scalar, for each pair of models whose reports have an interval for it."""
    widths = {}
    for name, report in reports.items():
        if interval := report.get_interval(score.key):
            widths[name] = interval[1] - interval[0]

    contrasts = []
    for names in itertools.combinations(widths, 2):
        baseline_value, candidate_value = (reports[name].scalars[score.key] for name in names)
        difference = compute_interval_difference(baseline_value, candidate_value, [widths[name] for name in names])
        counts = tuple(len(reports[name].scored_samples) for name in names)
        contrasts.append(Contrast(score, *names, difference, Observations("images", counts, is_scalable=False)))
    return contrasts


def select_significant_contrasts(contrasts: Sequence[Contrast]) -> list[Contrast]:
    """Select those that remain significant after the correction for testing all of them."""
    p_values = [contrast.difference.p_value for contrast in contrasts]
    return [contrasts[index] for index in select_significant_indices(p_values)]
