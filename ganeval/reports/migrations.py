"""Convert a stored report of an earlier format to the current one.

Earlier formats did not store all that metrics now declare, because the code knew PD and CSED by name. Those
assumptions are listed here. No other module of this package may name a metric or one of its per-sample keys.
"""

from ganeval.reports.schema import TYPE_KEY, JsonObject

_FORMAT_1_DESCRIPTIONS = {
    "pd/separation": "separability of the samples from real images; 0 is best",
    "pd/mean": "mean error probability of the samples",
    "pd/real": "mean error probability of held-out real images",
    "pd/copied": "fraction of samples that copy a real image",
    "pd/repeated": "fraction of samples that repeat another sample",
    "csed/mean": "mean cost of the edits from the detected concepts to the requested ones; 0 is best",
    "csed/coverage": "fraction of prompts that request a checkable concept",
}
_FORMAT_1_COMPARISON_OPTIONS: dict[str, JsonObject] = {
    "pd": {"equal_counts": ["separation"]},
    "csed": {
        "tables": {"thresholds": "Edits at each detection threshold"},
        "rates": [{"title": "Concepts missed", "item": "concept", "tested": "asked", "failed": "missing"}],
    },
}
_FORMAT_2_SAMPLE_FIELDS = {
    "likeness": {"title": "Likeness", "role": "score", "higher_is_better": True},
    "original": {"title": "Copy", "role": "fault", "higher_is_better": False},
    "unchecked": {"title": "Not checked", "role": "list", "higher_is_better": False},
    "answers": {"title": "The judge's answers", "role": "list", "higher_is_better": False},
}
_DIAGNOSED_TAG_SUFFIXES = ("/separation", "/coverage")
_FORMAT_2_ITEM_TYPES = {"edits": "edit", "detections": "detection"}
_FORMAT_2_REAL_IMAGE_TAG_SUFFIXES = ("/originals", "/dropped")


def migrate_report(stored: JsonObject) -> JsonObject:
    """Return the content of report.json in the current format. Nested values of `stored` may be modified."""
    if stored["format"] == 1:
        stored = _migrate_format_1(stored)
    if "sample_fields" not in stored:
        stored = _migrate_format_2(stored)
    for sample in stored["samples"]:
        sample.setdefault("metadata", {})
        sample.setdefault("is_image_to_image", False)
    return stored


def migrate_tensor_name(name: str, stored: JsonObject) -> str:
    """Return the current name of a tensor in an image file of the report `stored`."""
    if stored["format"] > 1:
        return name
    sample_index, _, suffix = name.partition(".")
    new_suffixes = {"encoded": "preview", "heat": f"heatmap.{stored['heatmaps_from']}"}
    return f"{sample_index}.{new_suffixes[suffix]}"


def _migrate_format_1(stored: JsonObject) -> JsonObject:
    heatmap_metric = stored["heatmaps_from"]
    return stored | {
        "meanings": {tag: text for tag, text in _FORMAT_1_DESCRIPTIONS.items() if tag in stored["scalars"]},
        "heatmap_labels": {heatmap_metric: "P(error)"} if heatmap_metric else {},
        "comparing": {name: _FORMAT_1_COMPARISON_OPTIONS.get(name, {}) for name in stored["settings"]},
        "failures": {},
    }


def _migrate_format_2(stored: JsonObject) -> JsonObject:
    stored = {
        "findings": [],
        "other_pictures": {},
        "headline": None,
        "is_best": False,
        "subject": "",
        "date": "",
        "metric_summaries": {},
        # In format 2, PD always had real images. Format 1 had no findings.
        "is_diagnosed": "findings" in stored
        and any(tag.endswith(_DIAGNOSED_TAG_SUFFIXES) for tag in stored["scalars"]),
        **stored,
    }
    stored["meanings"] = {
        tag: {"text": metadata} if isinstance(metadata, str) else metadata
        for tag, metadata in stored["meanings"].items()
    }

    for finding in stored["findings"]:
        finding["show_heatmaps"] = finding["kind"] == "local flaws"

    # Real images were identified only by their tags.
    for tag, group in stored["other_pictures"].items():
        if tag.endswith(_FORMAT_2_REAL_IMAGE_TAG_SUFFIXES):
            for picture in group:
                picture.setdefault("real_name", "real image" if picture["beside"] is None else picture["caption"])

    # Per-sample values were identified only by their keys, which may have a metric's name as a prefix.
    stored["sample_fields"] = {}
    for sample in stored["samples"]:
        for key, value in sample["values"].items():
            base_key = key.rpartition("/")[2]
            if base_key in _FORMAT_2_SAMPLE_FIELDS:
                stored["sample_fields"][key] = _FORMAT_2_SAMPLE_FIELDS[base_key]
            if base_key in _FORMAT_2_ITEM_TYPES:
                for item in value:
                    item[TYPE_KEY] = _FORMAT_2_ITEM_TYPES[base_key]
    return stored
