"""Compare the reports of several models, with confidence intervals and significance tests for their differences."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ganeval.reports.comparison_groups import build_breakdown_tables, build_win_tables
from ganeval.reports.comparison_summary import summarise_comparison
from ganeval.reports.contrasts import (
    Contrast,
    Score,
    compute_sample_contrasts,
    compute_scalar_contrasts,
    describe_score,
    list_sample_scores,
)
from ganeval.reports.redaction import shorten_paths_in_json
from ganeval.reports.report_data import ReportData
from ganeval.reports.sample_pairing import select_pairing
from ganeval.reports.text import LINE_WIDTH, format_text_table
from ganeval.results import FailureRates, Meaning, Table
from ganeval.stats.differences import ALPHA
from ganeval.stats.significance import import_scipy_module

MIN_SAMPLE_COUNT_RATIO = 0.95  # A few blank images change a count-dependent scalar by less than its noise.
MAX_PRINTED_ROWS = 24  # In each table.


class ReportComparison(list[Table]):
    """The result of `compare_reports`: a list of tables, with a summary. `print(comparison)` shows both.

    Args:
        tables: The items of the list.
        summary: Plain text that names the better model, or says how many more prompts would tell.
            It is also an attribute.
    """

    def __init__(self, tables: Iterable[Table], summary: str) -> None:
        super().__init__(tables)
        self.summary = summary

    def __str__(self) -> str:
        paragraphs = [textwrap.fill(self.summary, LINE_WIDTH, break_on_hyphens=False)]
        paragraphs += [format_text_table(table, MAX_PRINTED_ROWS) for table in self]
        return "\n\n".join(paragraphs)


class _Model(NamedTuple):
    name: str
    report: ReportData


def compare_reports(reports: Mapping[str, ReportData], *, by: str | Sequence[str] | None = None) -> ReportComparison:
    """Compare the reports of several models.

    A metric whose settings differ between the reports is omitted, and so is a scalar that depends on the sample count
    if the counts differ by more than 5%. The first table's note gives the reasons.

    Args:
        reports: At least two reports, by model name. The first is the baseline.
        by: The columns of `Sample.metadata` by which to break the scores down. The default is the first three that
            have 2 to 20 repeated values.

    Returns:
        The summary, and these tables: the scalars; the wins by common prompt or paired image; the breakdowns;
        those that the metrics declare for merging; the differences from the baseline, with 95% confidence intervals;
        and for each other model, the metrics' failure rates.

    Raises:
        ValueError: If there are fewer than two reports, no metric has equal settings in all of them, or no report has
            a column in `by`.
    """
    if len(reports) < 2:
        raise ValueError(f"reports must contain at least 2 reports, got {len(reports)}.")
    models = [_Model(name, report) for name, report in reports.items()]
    baseline, *candidates = models
    common_metrics = [name for name in baseline.report.metrics if all(name in model.report.metrics for model in models)]
    if not common_metrics:
        metrics_by_model = {name: report.metrics for name, report in reports.items()}
        raise ValueError(f"The reports have no metric in common: {metrics_by_model}.")

    exclusion_reasons = {}  # By metric name or scalar tag.
    for metric_name in common_metrics:
        if reason := _describe_settings_mismatch(baseline, candidates, metric_name):
            exclusion_reasons[metric_name] = reason
    metric_names = [name for name in common_metrics if name not in exclusion_reasons]
    if not metric_names:
        raise ValueError(" ".join(exclusion_reasons.values()))
    exclusion_reasons |= _find_count_mismatches(models, metric_names)

    scalar_tags = [
        tag for tag in baseline.report.scalars if tag.partition("/")[0] in metric_names and tag not in exclusion_reasons
    ]
    pairing = select_pairing(reports.values())
    sample_contrasts = []
    for score in list_sample_scores(list(reports.values()), metric_names, scalar_tags, pairing):
        scores = {name: pairing.group_scores(report.samples, score.value_key) for name, report in reports.items()}
        sample_contrasts += compute_sample_contrasts(score, scores, pairing)
    sample_scores = list(dict.fromkeys(contrast.score for contrast in sample_contrasts))
    tested_keys = {score.key for score in sample_scores}
    untested_tags = {f"{name}/{key}" for name in metric_names for key in baseline.report.comparing[name].untested}
    scalar_contrasts = []
    for tag in scalar_tags:
        if baseline.report.get_interval(tag) and tag not in tested_keys | untested_tags:
            scalar_contrasts += compute_scalar_contrasts(describe_score(baseline.report, tag), reports)
    contrasts = scalar_contrasts + sample_contrasts

    tables = [_build_scalar_table(models, metric_names, exclusion_reasons)]
    tables += build_win_tables(reports, sample_scores, pairing)
    tables += build_breakdown_tables(reports, sample_scores, [by] if isinstance(by, str) else by, pairing)
    for metric_name in metric_names:
        for key, title in baseline.report.comparing[metric_name].tables.items():
            tables.append(_merge_tables(models, f"{metric_name}/{key}", title))
    tables.append(_build_difference_table(baseline, candidates, contrasts))
    for candidate in candidates:
        for metric_name in metric_names:
            for rates in baseline.report.comparing[metric_name].rates:
                tables.append(_build_failure_rate_table(baseline, candidate, metric_name, rates))
    untested_scores = _select_untested_scores(models, scalar_tags, contrasts)
    return ReportComparison(tables, summarise_comparison(reports, contrasts, untested_scores))


def _select_untested_scores(models: list[_Model], tags: list[str], contrasts: list[Contrast]) -> list[Score]:
    """Select the main scalar of each metric that has neither per-sample scores nor intervals, such as FID."""
    baseline = models[0].report
    tested_metrics = {contrast.score.key.partition("/")[0] for contrast in contrasts}
    scores: dict[str, Score] = {}
    for tag in [*baseline.meanings, *tags]:  # A metric describes its main scalar first.
        metric_name = tag.partition("/")[0]
        metadata = baseline.get_scalar_metadata(tag) or Meaning("")
        is_common = tag in tags and all(tag in model.report.scalars for model in models)
        if is_common and not metadata.detail and metric_name not in tested_metrics:
            scores.setdefault(metric_name, describe_score(baseline, tag))
    return list(scores.values())


def _describe_settings_mismatch(baseline: _Model, candidates: list[_Model], metric_name: str) -> str | None:
    # Before format 3, settings were stored with absolute paths.
    baseline_settings = shorten_paths_in_json(baseline.report.settings[metric_name])
    for candidate in candidates:
        candidate_settings = shorten_paths_in_json(candidate.report.settings[metric_name])
        mismatches = []
        for key in sorted(baseline_settings.keys() | candidate_settings.keys()):
            if baseline_settings.get(key) != candidate_settings.get(key):
                mismatches.append(f"{key} is {baseline_settings.get(key)!r} against {candidate_settings.get(key)!r}")
        if mismatches:
            names = f"{baseline.name} and {candidate.name}"
            return f"{names} were measured with different {metric_name} settings: {'; '.join(mismatches)}."
    return None


def _find_count_mismatches(models: list[_Model], metric_names: list[str]) -> dict[str, str]:
    """Return the reason, by tag, for each scalar that cannot be compared at the models' sample counts."""
    counts = [len(model.report.scored_samples) for model in models]
    if min(counts) >= MIN_SAMPLE_COUNT_RATIO * max(counts):
        return {}
    reason = f"it depends on the number of scored samples, which ranges from {min(counts)} to {max(counts)}."
    baseline = models[0].report
    tags = [f"{name}/{key}" for name in metric_names for key in baseline.comparing[name].equal_counts]
    return {tag: reason for tag in tags if tag in baseline.scalars}


def _build_scalar_table(models: list[_Model], metric_names: list[str], exclusion_reasons: Mapping[str, str]) -> Table:
    metadata_by_tag = {tag: model.report.get_scalar_metadata(tag) for model in models for tag in model.report.scalars}
    rows = []
    for tag in metadata_by_tag:
        prefix, _, key = tag.rpartition("/")
        is_excluded = tag.removesuffix("_low").removesuffix("_high") in exclusion_reasons
        values = [model.report.scalars.get(tag) for model in models]
        if prefix in (*metric_names, "samples") and not is_excluded and (any(values) or "mean" in key):
            metadata = metadata_by_tag[tag] or Meaning("")
            rows.append([tag, *values, _describe_direction(metadata), _get_scalar_title(metadata)])
    note = " ".join(f"{name} is left out: {reason}" for name, reason in exclusion_reasons.items())
    fraction_tags = [tag for tag, metadata in metadata_by_tag.items() if metadata and metadata.is_share]
    columns = ["", *(model.name for model in models), "better", "title"]
    return Table("Scores", columns, rows, note, percentages=fraction_tags)


def _describe_direction(metadata: Meaning) -> str | None:
    if metadata.higher_is_better:
        return "higher"
    return None if metadata.detail else "lower"  # A detail may be a count or a threshold, which has no direction.


def _get_scalar_title(metadata: Meaning) -> str | None:
    """Return the title, or else the first clause of the description, without a tag at its end."""
    title = metadata.title or re.split(r"[:;]| of \S+/", metadata.text)[0]
    return title[:1].upper() + title[1:] or None


def _merge_tables(models: list[_Model], tag: str, title: str) -> Table:
    """Concatenate the models' tables, grouping the rows by their first cell."""
    tables = {model.name: model.report.tables[tag] for model in models if tag in model.report.tables}
    rows_by_first_cell = defaultdict(list)
    for model_name, table in tables.items():
        for row in table.rows:
            rows_by_first_cell[row[0]].append([model_name, *row])
    rows = [row for group in rows_by_first_cell.values() for row in group]
    columns = next(iter(tables.values())).columns if tables else []
    return Table(title, ["model", *columns], rows)


def _build_difference_table(baseline: _Model, candidates: list[_Model], contrasts: list[Contrast]) -> Table:
    rows = []
    for candidate in candidates:
        for contrast in contrasts:
            if (contrast.baseline_name, contrast.candidate_name) == (baseline.name, candidate.name):
                estimate = (contrast.difference.value, *contrast.difference.interval)
                verdict = _classify_contrast(contrast)
                rows.append([candidate.name, contrast.score.key, *estimate, str(contrast.observations), verdict])
    return Table(
        f"Differences from {baseline.name}",
        ["model", "metric", "difference", "at least", "at most", "compared", "verdict"],
        rows,
        "“At least” and “at most” bound the 95% interval. Per-sample scores are paired by prompt or input where the "
        "reports allow it. Each verdict is a single test, whereas the summary corrects for the number of tests.",
    )


def _classify_contrast(contrast: Contrast) -> str:
    if contrast.difference.p_value > ALPHA:
        return "no clear change"
    return "better" if contrast.ranking[0] == contrast.candidate_name else "worse"


def _count_samples_by_item(model: _Model, metric_name: str, key: str) -> Counter[str]:
    """Count, for each item, the samples whose list value `key` contains it."""
    return Counter(item for sample in model.report.samples for item in set(sample.value_from(metric_name, key, [])))


def _build_failure_rate_table(baseline: _Model, candidate: _Model, metric_name: str, rates: FailureRates) -> Table:
    baseline_trials = _count_samples_by_item(baseline, metric_name, rates.tested)
    candidate_trials = _count_samples_by_item(candidate, metric_name, rates.tested)
    baseline_failures = _count_samples_by_item(baseline, metric_name, rates.failed)
    candidate_failures = _count_samples_by_item(candidate, metric_name, rates.failed)

    rows = []
    sort_keys = {}
    for item in sorted(baseline_trials.keys() & candidate_trials.keys()):
        change = candidate_failures[item] / candidate_trials[item] - baseline_failures[item] / baseline_trials[item]
        if not change:
            continue
        counts = [(baseline_failures[item], baseline_trials[item]), (candidate_failures[item], candidate_trials[item])]
        contingency_table = [[failure_count, trial_count - failure_count] for failure_count, trial_count in counts]
        p_value = float(import_scipy_module("stats").fisher_exact(contingency_table).pvalue)
        count_cells = [f"{failure_count} of {trial_count}" for failure_count, trial_count in counts]
        rows.append([item, *count_cells, change, "worse" if change > 0 else "better", p_value])
        sort_keys[item] = (round(p_value, 6), -abs(change))
    return Table(
        f"{rates.title} by {candidate.name} against {baseline.name}",
        [rates.item, baseline.name, candidate.name, "change in rate", "looks", "p"],
        sorted(rows, key=lambda row: sort_keys[row[0]]),
        f"Sorted by p, the p-value of Fisher's exact test for one {rates.item}. It is not corrected for multiple "
        "comparisons, so rely only on values under 0.01.",
        percentages=["change in rate"],
    )
