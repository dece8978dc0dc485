"""The tables that compare models within groups of samples: by prompt, and by the values of a metadata column."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from ganeval.reports.contrasts import (
    Score,
    compute_sample_contrasts,
    flatten_scores,
    list_common_keys,
    select_significant_contrasts,
)
from ganeval.reports.report_data import ReportData
from ganeval.reports.sample_pairing import Pairing, ScoresByKey
from ganeval.results import Table
from ganeval.samples import Sample, format_prompt

# Without `by`, a column must look like a category, and not like an identifier or a measurement.
MAX_DEFAULT_COLUMN_COUNT = 3
MAX_DEFAULT_GROUP_COUNT = 20
MIN_DEFAULT_MEAN_GROUP_SIZE = 2
NO_VALUE_LABEL = "(none)"

_Groups = Mapping[str, Mapping[str, list[Sample]]]  # The samples, by group label and then by model name.


def build_win_tables(reports: Mapping[str, ReportData], scores: Sequence[Score], pairing: Pairing) -> list[Table]:
    """Return one table of the prompts or images that each model wins against each other, or none if none is common."""
    rows = []
    for score in scores:
        scores_by_model = {
            name: pairing.group_scores(report.samples, score.value_key) for name, report in reports.items()
        }
        for baseline_name, candidate_name in itertools.combinations(reports, 2):
            counts = _count_wins(scores_by_model[baseline_name], scores_by_model[candidate_name], score)
            if sum(counts) >= 2:
                rows.append([score.title, candidate_name, baseline_name, *counts])
    columns = ["score", "model", "against", "wins", "ties", "losses"]
    note = f"The number of {pairing.unit}s on which the model's mean score is better, equal and worse."
    return [Table(f"Wins by {pairing.unit}", columns, rows, note)] if rows else []


def _count_wins(baseline: ScoresByKey, candidate: ScoresByKey, score: Score) -> tuple[int, int, int]:
    """Count the candidate's wins, ties and losses."""
    win_count = 0
    tie_count = 0
    loss_count = 0
    for key in list_common_keys(baseline, candidate):
        baseline_mean = fmean(baseline[key])
        candidate_mean = fmean(candidate[key])
        if math.isclose(baseline_mean, candidate_mean):
            tie_count += 1
        elif (candidate_mean > baseline_mean) == score.higher_is_better:
            win_count += 1
        else:
            loss_count += 1
    return win_count, tie_count, loss_count


def build_breakdown_tables(
    reports: Mapping[str, ReportData], scores: Sequence[Score], columns: Sequence[str] | None, pairing: Pairing
) -> list[Table]:
    """Return a table for each score and metadata column. If `columns` is None, categorical columns are selected."""
    samples = (sample for report in reports.values() for sample in report.samples)
    available_columns = list(dict.fromkeys(column for sample in samples for column in sample.metadata))
    if columns is None:
        columns = _select_default_columns(reports, available_columns)
    else:
        columns = [_find_column(name, available_columns) for name in columns]

    tables = []
    for column in columns:
        groups = _group_samples(reports, column)
        tables += [_build_breakdown(column, groups, score, pairing) for score in scores]
    return tables


def _find_column(name: str, available_columns: list[str]) -> str:
    for column in available_columns:
        if column == name or (name not in available_columns and column.casefold() == name.casefold()):
            return column
    raise ValueError(f"by must name one of the metadata columns {available_columns}, got {name!r}.")


def _select_default_columns(reports: Mapping[str, ReportData], available_columns: list[str]) -> list[str]:
    categorical_columns = (column for column in available_columns if _is_categorical(reports, column))
    return list(itertools.islice(categorical_columns, MAX_DEFAULT_COLUMN_COUNT))


def _is_categorical(reports: Mapping[str, ReportData], column: str) -> bool:
    sample_count = min(len(report.samples) for report in reports.values())
    max_group_count = min(MAX_DEFAULT_GROUP_COUNT, sample_count / MIN_DEFAULT_MEAN_GROUP_SIZE)
    labels: set[str] = set()
    for sample in itertools.chain.from_iterable(report.samples for report in reports.values()):
        if column in sample.metadata:
            labels.update(_list_labels(sample.metadata[column]))
        if len(labels) > max_group_count:
            return False
    # A column such as the model's name has several values, but none that the reports have in common.
    groups = _group_samples(reports, column)
    return sum(all(samples_by_model.values()) for samples_by_model in groups.values()) >= 2


def _group_samples(reports: Mapping[str, ReportData], column: str) -> _Groups:
    # A report may lack the column, as one from an earlier release does. Its prompts then identify the groups.
    labels_by_prompt = defaultdict(set)
    for report in reports.values():
        for sample in report.samples:
            if column in sample.metadata and sample.prompt:
                labels_by_prompt[format_prompt(sample.prompt)].add(_list_labels(sample.metadata[column]))

    groups: dict[str, dict[str, list[Sample]]] = defaultdict(lambda: {name: [] for name in reports})
    for name, report in reports.items():
        for sample in report.scored_samples:
            labels = _list_labels(sample.metadata.get(column))
            prompt_labels = labels_by_prompt[format_prompt(sample.prompt)]
            if column not in sample.metadata and len(prompt_labels) == 1:
                (labels,) = prompt_labels
            for label in labels:
                groups[label][name].append(sample)
    return groups


def _list_labels(value: object) -> tuple[str, ...]:
    """Return the groups of a metadata value. A list has one for each item, and the CSV cell "1" equals JSON's 1."""
    items = value if isinstance(value, list) else [value]
    labels = [item if isinstance(item, str) else json.dumps(item) for item in items if item not in (None, "")]
    return tuple(dict.fromkeys(labels)) or (NO_VALUE_LABEL,)


def _build_breakdown(column: str, groups: _Groups, score: Score, pairing: Pairing) -> Table:
    scores_by_group = {}
    for label, samples_by_model in groups.items():
        scores_by_group[label] = {
            name: pairing.group_scores(samples, score.value_key) for name, samples in samples_by_model.items()
        }
    contrasts_by_group = {
        label: compute_sample_contrasts(score, scores, pairing) for label, scores in scores_by_group.items()
    }
    significant_contrasts = set(select_significant_contrasts(list(itertools.chain(*contrasts_by_group.values()))))

    model_names = list(next(iter(groups.values()), {}))
    rows = []
    for label, scores_by_model in scores_by_group.items():
        score_lists = [flatten_scores(scores) for scores in scores_by_model.values()]
        means = [fmean(scores) if scores else None for scores in score_lists]
        winners = [contrast.ranking[0] for contrast in contrasts_by_group[label] if contrast in significant_contrasts]
        best_name = next((name for name in winners if winners.count(name) == len(model_names) - 1), "unclear")
        rows.append([label, min(map(len, score_lists)), *means, best_name])
    return Table(
        f"{score.title} by {column}",
        [column, "images", *model_names, "best"],
        sorted(rows, key=lambda row: -row[1]),
        f"Mean scores; {'higher' if score.higher_is_better else 'lower'} is better. “Images” is the lowest count among "
        "the models. “Best” is significant at 5%, corrected for the number of tests in this table.",
    )
