"""Write reports to TensorBoard, to Accelerate's other trackers, and to a JSON Lines log beside the event files.

The size of what one evaluation writes is bounded, for any number of samples.
"""

import errno
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ganeval.reports.best_checkpoint import BestRecord
from ganeval.reports.charts import History
from ganeval.reports.figures import render_gallery_cards, render_picture_cards
from ganeval.reports.report_data import ReportData
from ganeval.reports.schema import JsonObject
from ganeval.reports.snapshots import Snapshot
from ganeval.reports.trackers import DURATION_TAG, Dashboard, build_summary_group, log_to_tensorboard, log_to_tracker
from ganeval.runtime.serialization import PathLike, create_header, load_tensors, save_tensors

JSONL_FILE_NAME = "ganeval.jsonl"
SNAPSHOT_FILE_NAME = "ganeval-best.safetensors"
SNAPSHOT_FILE_TYPE = "best evaluation"
EVENT_FILE_SUFFIX = ".ganeval"
MAX_JSONL_TABLE_ROWS = 10
MIN_FREE_BYTES = 2**20


class LogWriter:
    """Writes to each destination that is passed: `log_directory`, the user's SummaryWriter `writer`, and `trackers`."""

    def __init__(self, log_directory: PathLike | None, *, writer: Any = None, trackers: Sequence[Any] = ()) -> None:
        if "://" in str(log_directory):
            raise ValueError(
                f"log_dir must be a local directory, got {log_directory}. Log locally, and upload that directory."
            )
        self._trackers = trackers
        self._history: list[tuple[int, Mapping[str, float]]] | None = None
        writer_directory = _get_local_directory(writer)
        self._remote_writer = None if writer_directory else writer
        self._local_logs = [_LocalLog(writer_directory, writer)] if writer_directory else []
        used_directories = [local_log.directory.resolve() for local_log in self._local_logs]
        if log_directory and Path(log_directory).resolve() not in used_directories:
            self._local_logs.append(_LocalLog(Path(log_directory)))

    def check_writable(self) -> None:
        """Create the log directories, and raise OSError if one is not writable."""
        for local_log in self._local_logs:
            local_log.create_directory()

    def get_last_step(self) -> int | None:
        """Return the step of the last evaluation that this or an earlier process logged."""
        return self._local_logs[0].get_last_step() if self._local_logs else None

    def get_logged_steps(self) -> set[int]:
        """Return the steps of the evaluations of all runs in the log directory."""
        return self._local_logs[0].get_logged_steps() if self._local_logs else set()

    def load_best_record(self) -> BestRecord | None:
        """Load the most recently logged best record."""
        return self._local_logs[0].load_best_record() if self._local_logs else None

    def save_best_record(self, best: BestRecord) -> None:
        """Record a new best at a step that is not logged again, because a resumed run has repeated it."""
        for local_log in self._local_logs:
            local_log.save_best_record(best, local_log.get_last_step())

    def write_report(self, report: ReportData, step: int, best: BestRecord | None = None) -> None:
        """Write to every destination, even if one fails, and then raise the first error."""
        scalars = report.scalars | {DURATION_TAG: report.seconds}
        shared_report = report.prepare_for_sharing()
        gallery_cards = render_gallery_cards(shared_report)
        summary_group = build_summary_group(shared_report, gallery_cards, self._extend_history(step, scalars))

        # Picture cards always show their real images in local logs, so remote destinations get separate ones.
        write_calls = []
        if self._trackers or self._remote_writer:
            cards = gallery_cards | render_picture_cards(shared_report)
            write_calls += [partial(log_to_tracker, tracker, scalars, cards, step) for tracker in self._trackers]
            if self._remote_writer:
                dashboard = {**summary_group, **cards}
                write_calls.append(partial(log_to_tensorboard, self._remote_writer, report, dashboard, step))
        if self._local_logs:
            dashboard = {**summary_group, **gallery_cards, **render_picture_cards(report)}
            write_calls += [partial(log.write_report, report, dashboard, step, best) for log in self._local_logs]

        errors = []
        for write_call in write_calls:
            try:
                write_call()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _extend_history(self, step: int, scalars: Mapping[str, float]) -> History:
        """Append an evaluation to the current run's history, which the first call loads from the log."""
        entries = [(step, scalars)]
        if self._history is None:
            self._history = []
            records = self._local_logs[0].load_records() if self._local_logs else []
            entries = [(record["step"], record["scalars"]) for record in records] + entries
        for entry_step, entry_scalars in entries:
            if self._history and entry_step <= self._history[-1][0]:  # A new run has started.
                self._history = []
            self._history.append((entry_step, entry_scalars))
        return self._history

    def close(self) -> None:
        for local_log in self._local_logs:
            local_log.close()


class _LocalLog:
    """A directory with a JSON Lines log and TensorBoard events. Later runs get numbered subdirectories.

    Events go through `external_writer`, which is never closed here, or else through an internal SummaryWriter.
    """

    def __init__(self, root: Path, external_writer: Any = None) -> None:
        self._root = root
        self._external_writer = external_writer
        self._internal_writer: Any = None
        self._event_directory: Path | None = None  # That of the internal writer.
        self._last_written_step: int | None = None
        self._saved_snapshot: Snapshot | None = None
        self._run_number = 1
        while self._get_run_directory(self._run_number + 1).is_dir():
            self._run_number += 1

    def _get_run_directory(self, run_number: int) -> Path:
        return self._root if run_number == 1 else self._root / f"ganeval-run-{run_number}"

    @property
    def directory(self) -> Path:
        """The current run's directory."""
        return self._get_run_directory(self._run_number)

    def create_directory(self) -> None:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            (self.directory / JSONL_FILE_NAME).touch()
        except OSError as error:
            raise OSError(f"Cannot write logs to {self.directory} ({error}). Pass a writable directory.") from error

    def load_records(self, run_number: int | None = None) -> list[JsonObject]:
        """Load the JSON Lines log of a run, by default the current one."""
        path = self._get_run_directory(run_number or self._run_number) / JSONL_FILE_NAME
        if not path.is_file():
            return []
        records = []
        for line in path.read_text("utf-8").splitlines():
            with suppress(ValueError):  # A killed process may have left a truncated line.
                records.append(json.loads(line))
        return records

    def get_last_step(self) -> int | None:
        records = self.load_records()
        return records[-1]["step"] if records else None

    def get_logged_steps(self) -> set[int]:
        run_numbers = range(1, self._run_number + 1)
        return {record["step"] for run_number in run_numbers for record in self.load_records(run_number)}

    def load_best_record(self) -> BestRecord | None:
        # An evaluation that was logged without being ranked has no best record, and does not reset the earlier one.
        stored = next((record["best"] for record in reversed(self.load_records()) if record.get("best")), None)
        with suppress(OSError, ValueError):  # Without a snapshot, it is comparable only under unchanged conditions.
            tensors, header = load_tensors(self.directory / SNAPSHOT_FILE_NAME, SNAPSHOT_FILE_TYPE)
            snapshot = Snapshot.from_state_dict(tensors) if tensors else None
            saved = header["best"]
            if stored and (saved["step"], saved["value"]) == (stored["step"], stored["value"]):
                return BestRecord.from_json(stored, snapshot)
            if header["last_logged_step"] == self.get_last_step():  # The file is newer than the log's last line.
                return BestRecord.from_json(saved, snapshot)
        return BestRecord.from_json(stored) if stored else None

    def write_report(self, report: ReportData, dashboard: Dashboard, step: int, best: BestRecord | None) -> None:
        # A step that does not increase starts a new run, whose curves must not overlap the previous run's.
        last_step = self.get_last_step() if self._last_written_step is None else self._last_written_step
        if not self._external_writer and last_step is not None and step <= last_step:
            self.close()
            self._run_number += 1
        if self._event_directory and not any(self._event_directory.glob(f"*{EVENT_FILE_SUFFIX}")):
            self.close()  # The event file was deleted.
        self.create_directory()

        # A SummaryWriter never recovers from a full disk, and this one may be the user's.
        if shutil.disk_usage(self.directory).free < MIN_FREE_BYTES:
            raise OSError(errno.ENOSPC, "The log disk is full", str(self.directory))

        # The best record is written before the events, so that a failing writer cannot lose it.
        _append_json_line(self.directory / JSONL_FILE_NAME, _encode_record(report, step, best))
        self._last_written_step = step
        has_file = (self.directory / SNAPSHOT_FILE_NAME).exists()
        if best and best.snapshot and (best.snapshot is not self._saved_snapshot or not has_file):
            self.save_best_record(best, step)
        try:
            log_to_tensorboard(self._external_writer or self._open_internal_writer(), report, dashboard, step)
        except Exception:
            self.close()  # The next evaluation opens a new event file.
            raise

    def save_best_record(self, best: BestRecord, last_logged_step: int | None) -> None:
        tensors = best.snapshot.state_dict() if best.snapshot else {}
        header = {"best": best.to_json(), "last_logged_step": last_logged_step}
        save_tensors(self.directory / SNAPSHOT_FILE_NAME, SNAPSHOT_FILE_TYPE, tensors, header)
        self._saved_snapshot = best.snapshot

    def _open_internal_writer(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        if self._internal_writer is None:
            # TensorBoard follows only a directory's newest event file, so a new one would freeze the user's curves.
            has_external_events = any(path.suffix != EVENT_FILE_SUFFIX for path in self.directory.glob("*tfevents*"))
            self._event_directory = self.directory / "ganeval" if has_external_events else self.directory
            self._internal_writer = SummaryWriter(str(self._event_directory), filename_suffix=EVENT_FILE_SUFFIX)
        return self._internal_writer

    def close(self) -> None:
        if self._internal_writer is not None:
            with suppress(Exception):  # A writer that has failed may fail to close too.
                self._internal_writer.close()
            self._internal_writer = None


def _get_local_directory(writer: Any) -> Path | None:
    """Return the directory of a SummaryWriter, from PyTorch or tensorboardX, unless it is remote."""
    directory = getattr(writer, "log_dir", None) or getattr(writer, "logdir", None)
    is_local = isinstance(directory, str | os.PathLike) and "://" not in str(directory)
    return Path(str(directory)) if is_local else None


def _encode_record(report: ReportData, step: int, best: BestRecord | None) -> JsonObject:
    tables = {
        tag: {"columns": table.columns, "rows": table.rows[:MAX_JSONL_TABLE_ROWS]}
        for tag, table in report.tables.items()
        if not table.detail
    }
    return create_header("evaluation") | {
        "step": step,
        "samples": len(report.samples),
        "scalars": report.scalars | {DURATION_TAG: report.seconds},
        "findings": [{"kind": finding.kind, "text": finding.text} for finding in report.findings],
        "best": best and best.to_json(),
        "tables": tables,
        "notes": report.notes,
        "settings": report.settings,
    }


def _append_json_line(path: Path, record: JsonObject) -> None:
    with path.open("ab+") as file:
        file.seek(max(0, file.tell() - 1))
        has_truncated_line = file.read(1) not in (b"", b"\n")  # A killed process may have left one.
        separator = b"\n" if has_truncated_line else b""
        file.write(separator + json.dumps(record).encode() + b"\n")
