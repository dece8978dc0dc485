"""The data of the report page's sample gallery: selections of samples, and the samples in order of priority."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from ganeval.reports.data_urls import encode_preview_url
from ganeval.reports.report_data import ReportData, find_values_by_type
from ganeval.reports.sample_entries import build_sample_entries, get_score_titles, list_field_values
from ganeval.reports.text import format_cell
from ganeval.results import EDIT_CATEGORIES, Edit, Table
from ganeval.samples import Sample

MAX_TABLE_ROWS = 100
MAX_SAMPLE_COUNT = 8000  # Includes the samples that are listed without an image.
THUMBNAIL_SIZE = 160


@dataclass(frozen=True)
class Selection:
    """The samples to which a link or a filter option leads."""

    title: str
    indices: list[int]
    is_filter_option: bool = False


def build_selections(report: ReportData) -> dict[str, Selection]:
    """Build the selections of the findings, the faults and the table rows, by their names in the URL fragment."""
    selections = {}
    for number, finding in enumerate(report.findings, 1):
        if finding.samples:
            title = f"Finding {number}: {finding.kind}"
            selections[f"finding-{number}"] = Selection(title, finding.samples, is_filter_option=True)

    indices_by_fault = defaultdict(list)
    for sample in report.scored_samples:
        faults = [EDIT_CATEGORIES.get(edit.kind, edit.kind).capitalize() for edit in find_values_by_type(sample, Edit)]
        faults += [title for title, _ in list_field_values(report, sample, "fault")]
        for fault in dict.fromkeys(faults):
            indices_by_fault[fault].append(sample.index)
    for fault, indices in sorted(indices_by_fault.items()):
        selections[fault.lower()] = Selection(fault, indices, is_filter_option=True)

    for tag, table in report.tables.items():
        selections |= _build_row_selections(report, tag, table)
    return selections


def _build_row_selections(report: ReportData, tag: str, table: Table) -> dict[str, Selection]:
    key = table.leads_to
    if not key:
        return {}
    metric_name = report.get_metric_name(tag)
    indices_by_item = defaultdict(list)
    for sample in report.scored_samples:
        items = [sample.prompt] if key == "prompt" else sample.value_from(metric_name, key, [])
        for item in set(map(str, items)):
            indices_by_item[item].append(sample.index)

    heading = "Class" if key == "prompt" else key.replace("_", " ").capitalize()
    selections = {}
    for item, *_ in table.rows[:MAX_TABLE_ROWS]:
        if indices := indices_by_item.get(str(item)):
            selections[f"{tag}/{item}"] = Selection(f"{heading}: {format_cell(item)}", indices)
    return selections


def build_gallery_data(report: ReportData, selections: Mapping[str, Selection], max_bytes: int) -> dict[str, Any]:
    """Build the JSON that report.js reads, of about `max_bytes` at most."""
    score_titles = get_score_titles(report)
    paired_images = {}
    for group in report.pictures.values():
        for picture in group:
            if picture.beside is not None and picture.preview is not None:
                url = encode_preview_url(picture.preview, 2 * THUMBNAIL_SIZE)
                paired_images[picture.beside] = {"url": url, "caption": picture.caption}

    sources = [(report, sample) for sample in _prioritise_samples(report, selections)]
    entries = build_sample_entries(sources, score_titles, max_bytes - len(json.dumps(paired_images)), THUMBNAIL_SIZE)
    for entry in entries:
        if entry["index"] in paired_images:
            entry["pairedImage"] = paired_images[entry["index"]]

    listed_indices = {entry["index"] for entry in entries}
    encoded_selections = {}
    for name, selection in selections.items():
        indices = [index for index in selection.indices if index in listed_indices]
        encoded_selections[name] = {"title": selection.title, "totalCount": len(selection.indices), "indices": indices}
    return {
        "samples": sorted(entries, key=lambda entry: entry["index"]),
        "totalCount": len(report.scored_samples),
        "scoreTitles": score_titles,
        "heatmapLabels": report.heatmap_labels,
        "selections": encoded_selections,
    }


def _prioritise_samples(report: ReportData, selections: Mapping[str, Selection]) -> list[Sample]:
    """Interleave the samples that findings and main tables link to, the worst and the best, and append the rest."""
    main_table_prefixes = [f"{tag}/" for tag, table in report.tables.items() if not table.detail]
    prefixes = ("finding-", *main_table_prefixes)
    index_lists = [selection.indices for name, selection in selections.items() if name.startswith(prefixes)]
    index_lists += [[sample.index for sample in report.worst(name, 100)] for name in report.metrics]
    index_lists += [[sample.index for sample in report.best(name, 50)] for name in report.metrics]
    interleaved = [index for indices in zip_longest(*index_lists) for index in indices if index is not None]

    samples_by_index = {sample.index: sample for sample in report.scored_samples}
    ordered_indices = dict.fromkeys([*interleaved, *samples_by_index])
    return [samples_by_index[index] for index in ordered_indices if index in samples_by_index][:MAX_SAMPLE_COUNT]
