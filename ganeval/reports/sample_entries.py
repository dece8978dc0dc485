"""The JSON entries of samples that both HTML pages read: their text, and as many images as fit the size limit."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ganeval.reports.data_urls import (
    THUMBNAIL_BYTES_PER_PIXEL,
    encode_heatmap_url,
    encode_preview_url,
    read_preview_size,
)
from ganeval.reports.edit_groups import group_edits
from ganeval.reports.report_data import ReportData, find_values_by_type
from ganeval.reports.text import format_cell, format_item_counts, format_number
from ganeval.results import Detection, Edit
from ganeval.samples import LazyArray, Sample, format_prompt

MAX_DETECTIONS_PER_SAMPLE = 100
MIN_IMAGE_BYTES_FRACTION = 0.5  # This fraction of a page is reserved for images, however long the prompts are.
FULL_SIZE_BYTES_FRACTION = 0.55  # This fraction of the image bytes goes to full-size images. The rest are thumbnails.
HEATMAP_THUMBNAIL_SIZE = 48


def build_sample_entries(
    sources: Sequence[tuple[ReportData, Sample]], score_titles: Mapping[str, str], max_bytes: int, thumbnail_size: int
) -> list[dict[str, Any]]:
    """Build the entries of the leading samples, each given with its report, in about `max_bytes` at most."""
    # Text is budgeted first, and images get the remaining bytes.
    entries = []
    remaining_bytes = max_bytes
    for report, sample in sources:
        if remaining_bytes < MIN_IMAGE_BYTES_FRACTION * max_bytes:
            break
        entries.append(_describe_sample(report, sample, score_titles))
        remaining_bytes -= len(json.dumps(entries[-1]))

    samples = [sample for _, sample in sources[: len(entries)]]
    sample_images = _encode_sample_images(samples, remaining_bytes, thumbnail_size)
    return [entry | images for entry, images in zip(entries, sample_images, strict=True)]


def get_score_titles(report: ReportData) -> dict[str, str]:
    """Return the title of each per-sample score, by its key: first the metrics' scores, and then the declared ones."""
    titles = {name: name.upper() for name in report.metrics}
    for key, field in report.sample_fields.items():
        if field.role == "score":
            metric_name = key.rpartition("/")[0]
            titles[key] = f"{field.title} ({metric_name})" if metric_name else field.title
    return {
        key: title
        for key, title in titles.items()
        if any(sample.values.get(key) is not None for sample in report.samples)
    }


def list_field_values(report: ReportData, sample: Sample, role: str) -> list[tuple[str, Any]]:
    """List the title and the value of each declared field that has `role` and is not empty in `sample`."""
    return [
        (field.title, sample.values[key])
        for key, field in report.sample_fields.items()
        if field.role == role and sample.values.get(key)
    ]


def _format_fault(title: str, value: str | bool) -> str:
    return title if value is True else f"{title}: {value}"


def _describe_sample(report: ReportData, sample: Sample, score_titles: Mapping[str, str]) -> dict[str, Any]:
    """Return the JSON of a sample without its images. Empty entries are omitted, to reduce the page's size."""
    height, width = sample.size
    scores = {}
    for key in score_titles:
        score = sample.values.get(key)
        if score is not None and np.isfinite(score):
            scores[key] = float(f"{score:.4g}")
    items_by_title: dict[str, list[str]] = defaultdict(list)  # Two metrics of one type declare equal titles.
    for title, items in list_field_values(report, sample, "list"):
        items_by_title[title] += items
    detections = find_values_by_type(sample, Detection)[:MAX_DETECTIONS_PER_SAMPLE]
    edit_groups = group_edits(find_values_by_type(sample, Edit))

    optional_entries = {
        "prompt": format_cell(format_prompt(sample.prompt), 1000),
        "note": sample.note if sample.status == "diverged" else None,
        "edits": [{"text": group.text, "cost": format_number(group.cost)} for group in edit_groups],
        "metadata": [[format_cell(name), format_cell(value, 200)] for name, value in sample.metadata.items()],
        "detections": [_describe_detection(detection, width, height) for detection in detections],
        "lists": [[title, format_item_counts(items)] for title, items in items_by_title.items()],
        "faults": [_format_fault(title, value) for title, value in list_field_values(report, sample, "fault")],
    }
    entries = {
        "index": sample.index,
        "label": format_cell(sample.label, 200),
        "size": [width, height],
        "scores": scores,
    }
    return entries | {key: value for key, value in optional_entries.items() if value}


def _describe_detection(detection: Detection, width: int, height: int) -> dict[str, Any]:
    """Return the label, and the box in percent of the image's size, clipped to the image."""
    box = None
    if detection.box:
        lengths = (width, height, width, height)
        box = (100 * np.divide(detection.box, lengths)).clip(0, 100).round(1).tolist()
    return {"label": f"{format_cell(detection.label)} {detection.score:.0%}", "box": box}


def _encode_sample_images(samples: Sequence[Sample], max_bytes: int, thumbnail_size: int) -> Iterator[dict[str, Any]]:
    """Yield the data URLs of each sample's images and heatmaps, or an empty dict once `max_bytes` are used."""
    used_bytes = 0
    remaining_image_count = sum(1 + len(sample.reference_previews) for sample in samples)
    for sample in samples:
        reserved_bytes = remaining_image_count * thumbnail_size**2 * THUMBNAIL_BYTES_PER_PIXEL
        remaining_image_count -= 1 + len(sample.reference_previews)
        if sample.preview is None or used_bytes > max_bytes:
            yield {}
            continue
        is_full_size = used_bytes < max(FULL_SIZE_BYTES_FRACTION * max_bytes, max_bytes - reserved_bytes)
        image_size = None if is_full_size else thumbnail_size
        image_url = encode_preview_url(sample.preview, image_size)
        references = {
            role: _encode_reference(preview, sample.preview, image_size)
            for role, preview in sample.reference_previews.items()
        }
        heatmap_size = None if is_full_size else HEATMAP_THUMBNAIL_SIZE
        heatmap_urls = {
            metric_name: encode_heatmap_url(heatmap, heatmap_size)
            for metric_name, heatmap in sample.stored_heatmaps.items()
        }
        used_bytes += len(image_url) + sum(map(len, heatmap_urls.values()))
        used_bytes += sum(len(reference["url"]) for reference in references.values())
        yield {"image": image_url, "heatmaps": heatmap_urls, **references}


def _encode_reference(preview: LazyArray, output_preview: LazyArray, max_size: int | None) -> dict[str, Any]:
    """Return the JSON of an input or a target. The browser enlarges it, which takes fewer bytes."""
    is_enlarged = max(read_preview_size(preview)) < max(read_preview_size(output_preview))
    return {"url": encode_preview_url(preview, max_size), "isEnlarged": is_enlarged}
