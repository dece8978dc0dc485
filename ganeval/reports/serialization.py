"""Save and load a report directory.

report.json lists the image files and is written after them, so a failed save leaves the previous report intact.
"""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from ganeval.reports.migrations import migrate_report, migrate_tensor_name
from ganeval.reports.report_data import ReportData, ReportT
from ganeval.reports.sample_table import format_samples_csv
from ganeval.reports.schema import JsonObject, decode_report, encode_report
from ganeval.runtime.disk_array import DiskArray
from ganeval.runtime.serialization import load_json, load_tensors, save_json, save_tensors, write_atomically
from ganeval.samples import REFERENCE_ROLES, LazyArray

SAMPLES_PER_SHARD = 512  # Only one shard is in memory at a time.


def check_destination(directory: Path) -> list[str]:
    """Raise if saving would overwrite files that ganeval did not write, and return the previous report's shards."""
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"The report's output path must be a directory, but {directory} is a file.")
    if (directory / "report.json").exists():
        try:
            stored = load_json(directory / "report.json", "report")
        except ValueError as error:
            raise FileExistsError(f"{error} It was not overwritten. Choose another output directory.") from error
        return _get_shard_names(stored)
    for name in ("samples.csv", "report.html"):
        if (directory / name).exists():
            raise FileExistsError(
                f"{directory / name} is not part of a ganeval report. Choose another output directory."
            )
    return []


def save_report(report: ReportData, directory: Path, html_page: str) -> None:
    previous_shard_names = check_destination(directory)
    shard_names: list[str] = []
    save_id = uuid.uuid4().hex[:8]  # Unique names keep the previous shards valid until report.json is replaced.
    try:
        for suffix, arrays in _iterate_shards(report):
            shard_names.append(f"pictures-{save_id}-{suffix}.safetensors")
            tensors = {name: torch.from_numpy(array.read()) for name, array in arrays.items()}
            save_tensors(directory / shard_names[-1], "pictures", tensors, {})
        save_json(directory / "report.json", "report", encode_report(report) | {"pictures": shard_names})
    except BaseException:
        _delete_files(directory, shard_names)
        raise
    _delete_files(directory, previous_shard_names)
    write_atomically(directory / "samples.csv", format_samples_csv(report.samples).encode("utf-8-sig", "replace"))
    write_atomically(directory / "report.html", html_page.encode("utf-8", "replace"))


def load_report(path: Path, report_class: type[ReportT]) -> ReportT:
    """Load a report from its directory or its report.json."""
    json_path = path if path.is_file() else path / "report.json"
    if not json_path.exists():
        raise FileNotFoundError(f"There is no report at {path}. Create one with report.save or `ganeval score --out`.")
    stored = load_json(json_path, "report")
    try:
        report = decode_report(migrate_report(stored), report_class)
        _attach_arrays(report, _load_shards(json_path.parent, stored))
    except (KeyError, TypeError) as error:
        raise ValueError(f"{json_path} is damaged: {error!r}") from error
    return report


def _get_shard_names(stored: JsonObject) -> list[str]:
    return [Path(name).name for name in stored["pictures"]]  # A stored name must not lead out of the directory.


def _delete_files(directory: Path, names: list[str]) -> None:
    for name in names:
        (directory / name).unlink(missing_ok=True)


def _iterate_shards(report: ReportData) -> Iterator[tuple[str, dict[str, LazyArray]]]:
    """Yield the file name suffix of each shard, and its arrays by tensor name."""
    for start in range(0, len(report.samples), SAMPLES_PER_SHARD):
        arrays = {}
        for sample in report.samples[start : start + SAMPLES_PER_SHARD]:
            if sample.preview is not None:
                arrays[f"{sample.index}.preview"] = sample.preview
            for role, preview in sample.reference_previews.items():
                arrays[f"{sample.index}.{role}"] = preview
            for metric_name, heatmap in sample.stored_heatmaps.items():
                arrays[f"{sample.index}.heatmap.{metric_name}"] = heatmap
        yield str(start // SAMPLES_PER_SHARD), arrays

    previews = [picture.preview for group in report.pictures.values() for picture in group]
    arrays = {f"other.{index}": preview for index, preview in enumerate(previews) if preview is not None}
    if arrays:
        yield "others", arrays


def _load_shards(directory: Path, stored: JsonObject) -> dict[str, DiskArray]:
    arrays = {}
    for shard_name in _get_shard_names(stored):
        tensors, _ = load_tensors(directory / shard_name, "pictures")
        for name, tensor in tensors.items():
            arrays[migrate_tensor_name(name, stored)] = DiskArray(tensor.numpy())
    return arrays


def _attach_arrays(report: ReportData, arrays: dict[str, DiskArray]) -> None:
    for sample in report.samples:
        sample.preview = arrays.get(f"{sample.index}.preview")
        for role in REFERENCE_ROLES:
            preview = arrays.get(f"{sample.index}.{role}")
            if preview is not None:
                sample.reference_previews[role] = preview
        for metric_name in report.heatmap_labels:  # The order matters: `sample.heatmap` is the first metric's.
            heatmap = arrays.get(f"{sample.index}.heatmap.{metric_name}")
            if heatmap is not None:
                sample.stored_heatmaps[metric_name] = heatmap

    start = 0
    for tag, group in report.pictures.items():
        report.pictures[tag] = [
            replace(picture, preview=arrays.get(f"other.{index}")) for index, picture in enumerate(group, start)
        ]
        start += len(group)
