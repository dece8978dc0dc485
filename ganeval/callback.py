"""Evaluate on a schedule inside a training loop, and log the results. A failed evaluation does not stop training."""

import logging
import math
import operator
import re
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from ganeval.adapters import adapt_source
from ganeval.evaluation import Evaluator, check_positive_integer
from ganeval.measurement import FailurePolicy
from ganeval.protocols import BaseSource, Metric, Source
from ganeval.reports.best_checkpoint import BestRecord, update_best_record
from ganeval.reports.log_destinations import NO_LOG_DESTINATION_MESSAGE, LogDestinations
from ganeval.reports.log_writer import LogWriter
from ganeval.reports.report import Report
from ganeval.reports.snapshots import Snapshot
from ganeval.runtime.distributed import RankGroup
from ganeval.runtime.isolation import isolate_torch_state, preserve_random_state
from ganeval.runtime.serialization import (
    PathLike,
    add_key_prefix,
    check_header,
    create_header,
    load_tensors,
    save_tensors,
    strip_key_prefix,
)
from ganeval.schedule import BudgetSchedule, IntervalSchedule, Schedule
from ganeval.sources.seeded_sampling import DEFAULT_SAMPLE_COUNT

T = TypeVar("T")
STATE_FILE_NAME = "ganeval.safetensors"
STATE_FILE_TYPE = "callback state"
SNAPSHOT_PREFIX = "/best/"  # It cannot collide with the metrics' prefixes, which start with their names.
logger = logging.getLogger("ganeval")


class Callback:
    """Evaluates a source periodically during training, and logs the results.

    Construct it on every rank, and call it on every rank after each optimiser step. The constructor evaluates a few
    samples without logging them, so that configuration errors are raised before training starts. Evaluation does not
    change the model's weights, buffers or modes, or any random state.

    Args:
        source: The generator to evaluate, such as the result of `from_generator` or `from_function`.
        metrics: One or more metrics with distinct names.
        every: Evaluate whenever the step crosses a multiple of this positive integer. Pass either this or `budget`.
        budget: Evaluate as often as this fraction of the wall-clock time allows, in (0, 1).
        num_samples: The number of samples in each evaluation, limited to the size of a finite source. The default is
            256, or the number of inputs of an image-to-image source if that is smaller.
        batch_size: The maximum number of samples in a batch, which is halved when memory runs out. The default is the
            source's.
        accelerator: An `accelerate.Accelerator`. Its trackers receive the logs, and its checkpoints include the
            callback's state.
        log_dir: The directory for TensorBoard events and ganeval.jsonl.
        writer: A `SummaryWriter` of PyTorch or tensorboardX to log to.
        on_error: "warn" logs a failure after construction and continues training. "raise" raises it.
        device: The device on which the metrics compute. The default is the accelerator's, or else the generator's, or
            else a GPU if there is one.
        offload: Whether to move the metrics' models off the GPU between evaluations.
        include_real_images: By default, all logs and reports show an image-to-image source's inputs and targets, and
            only local TensorBoard logs show other real images. True shows those in saved reports and remote trackers
            too. False stores no input or target.

    Attributes:
        report: The report of the last evaluation, or None before the first.

    Raises:
        TypeError: If `source` or a metric lacks a required member.
        ValueError: If an argument is invalid, there is no log destination, a metric does not support the source, or
            not every rank constructs the callback.
        OSError: If `log_dir` is not writable, or a metric's weights cannot be loaded.
    """

    def __init__(
        self,
        source: Source,
        metrics: Iterable[Metric] | Metric,
        *,
        every: int | None = None,
        budget: float | None = None,
        num_samples: int | None = None,
        batch_size: int | None = None,
        accelerator: Any = None,
        log_dir: PathLike | None = None,
        writer: Any = None,
        on_error: str = "warn",
        device: torch.device | str | None = None,
        offload: bool = False,
        include_real_images: bool | None = None,
    ) -> None:
        if on_error not in ("warn", "raise"):
            raise ValueError(f"on_error must be 'warn' or 'raise', got {on_error!r}.")
        self.report: Report | None = None
        self._schedule = _create_schedule(every, budget)
        self._ranks = RankGroup(accelerator, shared=True)
        self._destinations = LogDestinations(log_dir, writer, accelerator)
        self._on_error = on_error
        self._offload = offload
        self._log_writer: LogWriter | None = None
        self._best: BestRecord | None = None
        self._was_best_reset = False
        self._logged_warning_keys: set[str] = set()

        # Fail now if there is no log destination, or if the directory is not writable.
        can_log = self._destinations.is_configured or not self._ranks.is_main
        self._ranks.wait_for_ranks(None if can_log else NO_LOG_DESTINATION_MESSAGE)
        self._ranks.run_on_main(lambda: LogWriter(log_dir).check_writable())

        # Fail now if the source and the metrics are incompatible.
        num_samples = _select_sample_count(adapt_source(source), num_samples)
        device = device or (accelerator and accelerator.device)
        self._evaluator = Evaluator(source, metrics, num_samples, batch_size, self._ranks, device, include_real_images)
        self._evaluator.dry_run()
        if offload:
            self._evaluator.offload_metrics()

        self._finaliser = weakref.finalize(self, _warn_if_never_evaluated, self._schedule, self._ranks.is_main)

        # With register_for_checkpointing, a checkpoint saved with ganeval would not load without it, and vice versa.
        self._hook_handles = []
        if accelerator is not None:
            self._hook_handles.append(accelerator.register_save_state_pre_hook(self._save_to_checkpoint))
            self._hook_handles.append(accelerator.register_load_state_pre_hook(self._load_from_checkpoint))

    def __call__(self, step: int) -> Report | None:
        """Evaluate and log if an evaluation is due.

        Args:
            step: The training step, which must be equal on all ranks. Steps may be skipped or repeated.

        Returns:
            The report, or None if no evaluation was due or if it failed.

        Raises:
            ValueError: At the first call, if the only log destination is an accelerator without initialised trackers.
        """
        schedule = self._schedule
        if schedule.idle_start_step <= step < schedule.due_step:
            return None
        step = operator.index(step)
        with preserve_random_state():  # Trackers generate random file names.
            if step < schedule.idle_start_step:
                self._log_writer = self._log_writer or self._open_log_writer()
                last_logged_step = self.run_guarded("read ganeval.jsonl", self._log_writer.get_last_step)
                schedule.start_at_step(step, last_logged_step)
                self.run_guarded("read ganeval.jsonl", lambda: self._load_best_from_log(step))
            return self._run_evaluation(step) if step >= schedule.due_step else None

    def reset_best(self) -> None:
        """Discard the best evaluation, so that the next one becomes the best. Call it after loading any checkpoint."""
        self._best = None
        self._was_best_reset = True

    def state_dict(self) -> dict[str, Any]:
        """Export the metrics' learned state, the last evaluated step and the best evaluation.

        Returns:
            Only built-in types and tensors, so that a checkpoint that contains them loads with `weights_only=True`.
        """
        tensors: dict[str, torch.Tensor] = {}
        for metric in self._evaluator.metrics:
            tensors |= add_key_prefix(f"{metric.name}/", metric.state_dict())
        if self._best and self._best.snapshot:
            tensors |= add_key_prefix(SNAPSHOT_PREFIX, self._best.snapshot.state_dict())
        return create_header(STATE_FILE_TYPE) | {
            "evaluated": self._schedule.last_evaluated_step,
            "best": self._best.to_json() if self._best else None,
            "tensors": tensors,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the callback's state. Call it on every rank.

        Args:
            state: A value that `state_dict` returned.

        Raises:
            ValueError: If `state` is not a callback's state, has a newer format, or does not match a metric.
        """
        check_header(state, STATE_FILE_TYPE, "This state")
        self._schedule.resume_from_checkpoint(state["evaluated"])
        snapshot_state = strip_key_prefix(SNAPSHOT_PREFIX, state["tensors"])
        snapshot = Snapshot.from_state_dict(snapshot_state) if snapshot_state else None
        self._best = BestRecord.from_json(state["best"], snapshot) if state.get("best") else None
        self._was_best_reset = False
        for metric in self._evaluator.metrics:
            if metric_state := strip_key_prefix(f"{metric.name}/", state["tensors"]):
                with isolate_torch_state():
                    metric.load_state_dict(metric_state)

    def close(self) -> None:
        """Close the writer that the callback opened, and remove its checkpoint hooks from the accelerator.

        Calling this is optional, because every evaluation is flushed to disk.
        """
        self._finaliser()
        for handle in self._hook_handles:
            handle.remove()
        if self._log_writer:
            self._log_writer.close()

    def restore_state(self, read_state: Callable[[], dict[str, Any] | None]) -> None:
        """Resume from a training framework's checkpoint. Invalid state is handled according to `on_error`.

        Args:
            read_state: Returns a value of `state_dict`, or None if the checkpoint has none.
        """
        self._schedule.resume_from_checkpoint(None)
        if state := self.run_guarded("restore its state", read_state):
            self.run_guarded("restore its state", lambda: self.load_state_dict(state))

    def run_guarded(self, action: str, function: Callable[[], T]) -> T | None:
        """Call a function, and handle its exceptions according to `on_error`.

        Args:
            action: The verb phrase that completes the log message "ganeval could not ...".
            function: A function without parameters.

        Returns:
            The function's result, or None if its exception was logged.
        """
        try:
            return function()
        except Exception:
            if self._on_error == "raise":
                raise
            logger.exception("ganeval could not %s. Training continues.", action)
        torch.cuda.empty_cache()  # Outside the handler, the traceback no longer references the failed call's tensors.
        return None

    def _open_log_writer(self) -> LogWriter:
        if not self._ranks.is_main:
            self._ranks.wait_for_ranks()
            return LogWriter(None)
        destinations = self._destinations
        self._ranks.wait_for_ranks(None if destinations.is_available else NO_LOG_DESTINATION_MESSAGE)
        return self.run_guarded("open its logs", destinations.open_log_writer) or destinations.open_remote_log_writer()

    def _load_best_from_log(self, step: int) -> None:
        """Prefer the log's best evaluation if it is later than the checkpoint's, since the user saved its weights."""
        if self._log_writer is None or self._was_best_reset:
            return
        # A run that starts after the first logged step is a resumed run, even if it loaded no callback state.
        starts_after_log = step > min(self._log_writer.get_logged_steps(), default=step)
        if not (starts_after_log or self._schedule.is_continuation):
            return
        logged_best = self._log_writer.load_best_record()
        if logged_best is None or (self._best and self._best.step > logged_best.step):
            return
        if self._best and (self._best.step, self._best.value) == (logged_best.step, logged_best.value):
            logged_best = replace(logged_best, snapshot=logged_best.snapshot or self._best.snapshot)
        self._best = logged_best

    def _run_evaluation(self, step: int) -> Report | None:
        ranks = self._ranks
        schedule = self._schedule
        start_time = time.perf_counter()

        # All ranks must arrive, and all follow the main process's clock.
        schedule.record_attempt(step)
        if not self.run_guarded("evaluate", lambda: ranks.wait_for_ranks(step=step)):
            return None
        if delay_steps := ranks.run_on_main(lambda: schedule.compute_delay_steps(step)):
            schedule.due_step = step + delay_steps  # Training was faster than estimated.
            return None

        policy = FailurePolicy.RAISE_ALL if self._on_error == "raise" else FailurePolicy.RECORD_ALL
        report = self.run_guarded("evaluate", lambda: self._evaluator.run(failure_policy=policy, check_range=False))
        if report:
            report.step = step
            self.report = report
            self.run_guarded("update the best evaluation", lambda: self._update_best(report, step))
            self.run_guarded("log", lambda: ranks.run_on_main(lambda: self._log_report(report, step)))
        if self._offload:
            self.run_guarded("offload the metrics", lambda: ranks.run_on_all_ranks(self._evaluator.offload_metrics))

        schedule.last_evaluated_step = step
        schedule.due_step = ranks.run_on_main(lambda: schedule.plan_next_step(step, time.perf_counter() - start_time))
        return report

    def _update_best(self, report: Report, step: int) -> None:
        """Decide on the main process, which alone has read the log, and broadcast the decision."""

        def compare_with_best() -> tuple[BestRecord | None, bool, list[str]]:
            self._best = update_best_record(self._best, report, self._evaluator.pop_results(), step)
            return self._best, report.is_best, report.notes

        self._best, report.is_best, report.notes = self._ranks.run_on_main(compare_with_best)
        self._was_best_reset = False

    def _log_report(self, report: Report, step: int) -> None:
        for message in [*map(str, report.findings), *report.notes]:
            # Messages that differ only in their numbers have the same key, and are logged only once.
            warning_key = re.sub(r"[\d#,… ]+", " ", message)[:60]
            if warning_key not in self._logged_warning_keys:
                self._logged_warning_keys.add(warning_key)
                logger.warning("ganeval, step %d: %s", step, message)
        if self._log_writer is None:
            return
        if not self._schedule.is_logged(step):
            self._log_writer.write_report(report, step, self._best)
        elif report.is_best and self._best:
            self._log_writer.save_best_record(self._best)

    def _save_to_checkpoint(self, _models: Any, _weights: Any, directory: str) -> None:
        def save_state() -> None:
            header = self.state_dict()
            tensors = header.pop("tensors")
            save_tensors(Path(directory) / STATE_FILE_NAME, STATE_FILE_TYPE, tensors, header)

        if self._ranks.is_main:
            self.run_guarded("save its state", save_state)

    def _load_from_checkpoint(self, _models: Any, directory: str) -> None:
        def read_state() -> dict[str, Any] | None:
            path = Path(directory) / STATE_FILE_NAME
            if not path.exists():
                return None
            tensors, header = load_tensors(path, STATE_FILE_TYPE)
            return header | {"tensors": tensors}

        self.restore_state(lambda: self._ranks.run_on_main(read_state))  # All ranks must have the same schedule.


def _select_sample_count(source: BaseSource, num_samples: int | None) -> int:
    if num_samples is None:
        is_unlimited = source.live and not source.has_inputs
        return DEFAULT_SAMPLE_COUNT if is_unlimited else min(DEFAULT_SAMPLE_COUNT, source.size)
    return num_samples if source.live else min(num_samples, source.size)


def _create_schedule(every: int | None, budget: float | None) -> Schedule:
    if (every is None) == (budget is None):
        raise ValueError(
            "Pass exactly one of every and budget, such as every=500 or budget=0.02, "
            f"got every={every!r} and budget={budget!r}."
        )
    if budget is not None:
        return BudgetSchedule(budget)
    return IntervalSchedule(check_positive_integer("every", every))


def _warn_if_never_evaluated(schedule: Schedule, is_main: bool) -> None:
    was_called = schedule.idle_start_step < math.inf
    if is_main and was_called and schedule.last_evaluated_step is None and not schedule.has_attempted_evaluation:
        logger.warning(
            "ganeval never evaluated, because step did not reach %d. Pass a global step that is never reset.",
            schedule.due_step,
        )
