"""The data of the comparison page's rows, each of which has one sample of every model for the same prompt or input."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ganeval.reports.report_data import ReportData
from ganeval.reports.sample_entries import build_sample_entries, get_score_titles
from ganeval.reports.sample_pairing import BY_PROMPT, Pairing, select_pairing
from ganeval.samples import REFERENCE_ROLES, Sample

MAX_ROW_COUNT = 1000
THUMBNAIL_SIZE = 256


def build_comparison_data(reports: Mapping[str, ReportData], max_bytes: int) -> dict[str, Any]:
    """Build the JSON that comparison.js reads, of about `max_bytes` at most. Its samples are in row-major order."""
    score_titles: dict[str, str] = {}
    heatmap_labels: dict[str, str] = {}
    for report in reports.values():
        score_titles |= get_score_titles(report)
        heatmap_labels |= report.heatmap_labels

    report_list = list(reports.values())
    pairing = select_pairing(report_list)
    is_image_to_image = pairing is not BY_PROMPT
    ranking_metric = report_list[0].get_ranking_metric() if is_image_to_image else None
    rows = _sort_rows(_match_samples(report_list, pairing), report_list, ranking_metric)

    shared_roles = []
    sources: list[tuple[ReportData, Sample]] = []
    for row in rows[:MAX_ROW_COUNT]:
        shared_roles.append(_list_shared_roles(row))
        sources += zip(report_list, _deduplicate_references(row, shared_roles[-1]), strict=True)
    entries = build_sample_entries(sources, score_titles, max_bytes, THUMBNAIL_SIZE)
    model_names = list(reports) * (len(entries) // len(reports))  # This omits an incomplete last row.
    samples = []
    for index, (entry, model_name) in enumerate(zip(entries, model_names, strict=False)):
        # The page identifies a sample by its index, and those of different reports would collide.
        samples.append(entry | {"index": index, "model": model_name})
    return {
        "samples": samples,
        "modelCount": len(reports),
        "totalRowCount": len(rows),
        "scoreTitles": score_titles,
        "heatmapLabels": heatmap_labels,
        "isImageToImage": is_image_to_image,
        "rankingMetric": ranking_metric,
        "sharedRoles": shared_roles[: len(samples) // len(reports)],
    }


def _match_samples(reports: Sequence[ReportData], pairing: Pairing) -> list[list[Sample]]:
    """Group the n-th sample of each key across the reports."""
    samples_by_key: dict[tuple[str, int], list[Sample]] = {}
    for report in reports:
        occurrence_counts: Counter[str] = Counter()
        for sample in report.scored_samples:
            key = pairing.get_key(sample)
            occurrence_counts[key] += 1
            samples_by_key.setdefault((key, occurrence_counts[key]), []).append(sample)
    return [samples for samples in samples_by_key.values() if len(samples) == len(reports)]


def _sort_rows(
    rows: list[list[Sample]], reports: Sequence[ReportData], ranking_metric: str | None
) -> list[list[Sample]]:
    """Sort by any model's worst score of `ranking_metric`, or without one by the largest score differences."""
    if ranking_metric:
        sign = -1 if reports[0].is_higher_better(f"{ranking_metric}/mean") else 1
        return sorted(
            rows, key=lambda row: -max((sign * score for score in _list_scores(row, ranking_metric)), default=-math.inf)
        )
    metric_names = [name for name in reports[0].metrics if all(name in report.metrics for report in reports)]
    return sorted(rows, key=lambda samples: -_sum_score_ranges(samples, metric_names))


def _list_scores(samples: Sequence[Sample], metric_name: str) -> list[float]:
    return [sample.values[metric_name] for sample in samples if sample.values.get(metric_name) is not None]


def _sum_score_ranges(samples: Sequence[Sample], metric_names: Sequence[str]) -> float:
    total = 0.0
    for name in metric_names:
        if scores := _list_scores(samples, name):
            total += max(scores) - min(scores)
    return total


def _list_shared_roles(row: Sequence[Sample]) -> list[str]:
    """List the references that are equal for all models. Inputs differ if, for example, the scale factors do."""
    roles = []
    for role in REFERENCE_ROLES:
        previews = [sample.reference_previews[role] for sample in row if role in sample.reference_previews]
        if len(previews) == len(row) and len({preview.read().tobytes() for preview in previews}) == 1:
            roles.append(role)
    return roles


def _deduplicate_references(row: Sequence[Sample], shared_roles: Sequence[str]) -> list[Sample]:
    """Keep the shared references only in the first sample, so that the page embeds them once."""
    samples = [row[0]]
    for sample in row[1:]:
        previews = {role: preview for role, preview in sample.reference_previews.items() if role not in shared_roles}
        samples.append(replace(sample, reference_previews=previews))
    return samples
