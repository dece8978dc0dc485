"""The table with one row for each sample, for samples.csv and `Report.to_pandas`."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from ganeval.results import Detection, Edit
from ganeval.samples import Sample, format_prompt

FORMULA_PREFIXES = tuple("=+-@\t\r\n")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def build_sample_columns(
    samples: Sequence[Sample], convert_metadata: Callable[[Any], Any] = lambda value: value
) -> dict[str, list[Any]]:
    """Return each column's cells, by its name. A missing value is None."""
    columns: dict[str, list[Any]] = {
        "index": [sample.index for sample in samples],
        "file": [sample.name for sample in samples],
        "prompt": [format_prompt(sample.prompt) for sample in samples],
        "status": [sample.status for sample in samples],
    }
    for key in dict.fromkeys(key for sample in samples for key in sample.values):
        cells = [_describe_objects(sample.values.get(key)) for sample in samples]
        _add_column(columns, key, cells, "values/")
    for key in dict.fromkeys(key for sample in samples for key in sample.metadata):
        cells = [convert_metadata(sample.metadata.get(key)) for sample in samples]
        _add_column(columns, key, cells, "metadata/")
    return columns


def _add_column(columns: dict[str, list[Any]], name: str, cells: list[Any], collision_prefix: str) -> None:
    while name in columns:
        name = collision_prefix + name
    columns[name] = cells


def _describe_objects(value: Any) -> Any:
    """Replace edits and detections with text, so that the table holds only data that other tools can store."""
    if isinstance(value, list):
        return list(map(_describe_objects, value))
    if isinstance(value, Detection):
        return value.label
    return str(value) if isinstance(value, Edit) else value


def format_samples_csv(samples: Sequence[Sample]) -> str:
    columns = build_sample_columns(samples, _encode_nested_value)
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(format_csv_cell, columns))
    for cells in zip(*columns.values(), strict=True):
        writer.writerow(map(format_csv_cell, cells))
    return buffer.getvalue()


def _encode_nested_value(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def format_csv_cell(value: Any) -> Any:
    if isinstance(value, list):
        value = "; ".join(map(str, value))
    if isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_PREFIXES) and not _NUMBER.fullmatch(value):
        return f"'{value}"  # Otherwise a spreadsheet evaluates it as a formula.
    return value
