"""Run an evaluation on one or several processes, and build its report."""

import itertools
import logging
import operator
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from tqdm import tqdm

from ganeval.adapters import adapt_metric, adapt_source
from ganeval.measurement import BatchMeasurer, FailurePolicy, FailureTracker, Measurements
from ganeval.protocols import BaseMetric, Metric, Source
from ganeval.reports.redaction import allows_references, shorten_path
from ganeval.reports.report import Report
from ganeval.results import Result
from ganeval.runtime.devices import get_default_device, get_parameter_device, get_scoring_device
from ganeval.runtime.disk_array import DiskArray
from ganeval.runtime.distributed import RankGroup, broadcast_buffers, check_fingerprints
from ganeval.runtime.isolation import isolate_torch_state, prepare_for_sampling
from ganeval.runtime.parallelism import check_parallelism
from ganeval.sources.batching import BlackImageFilter, iterate_rank_shards, select_stratified_indices

MAX_SAMPLE_COUNT = 1_000_000
DRY_RUN_SAMPLE_COUNT = 4
logger = logging.getLogger("ganeval")


def evaluate(
    source: Source,
    metrics: Iterable[Metric] | Metric,
    *,
    num_samples: int | None = None,
    batch_size: int | None = None,
    accelerator: Any = None,
    device: torch.device | str | None = None,
    progress: bool = False,
    include_real_images: bool | None = None,
) -> Report:
    """Score the samples of a source.

    A configuration error is raised before or in the first batch. A metric that fails later is logged and listed in
    `Report.failures`, and the other metrics' results are kept. If every metric fails, the last exception is raised.

    Args:
        source: The images to score, such as the result of `from_generator`, `from_function` or `from_images`.
        metrics: One or more metrics with distinct names.
        num_samples: The number of samples, in [1, 1,000,000]. The default is every image of a finite source, every
            input or prompt once, or else 256. A smaller number is spread evenly over the images, inputs or prompts.
        batch_size: The maximum number of samples in a batch, which is halved when memory runs out. The default is the
            source's.
        accelerator: An `accelerate.Accelerator`, to distribute the work. Every rank must then call this function, and
            every rank receives the report.
        device: The device on which the metrics compute. The default is the accelerator's, or else the generator's, or
            else a GPU if there is one.
        progress: Whether to show a progress bar on stderr.
        include_real_images: By default, the report shows an image-to-image source's inputs and targets, and a saved
            report has only the names of other real images. True saves those too. False stores no input or target.

    Returns:
        The report, whose notes are also logged as warnings.

    Raises:
        TypeError: If `source` or a metric lacks a required member.
        ValueError: If an argument is invalid, a metric does not support the source, pixel values do not match the
            source's `value_range`, or a finite source has no image that can be scored.
    """
    ranks = RankGroup(accelerator)
    ranks.wait_for_ranks()
    device = device or (accelerator and accelerator.device)
    evaluator = Evaluator(source, metrics, num_samples, batch_size, ranks, device, include_real_images)
    report = evaluator.run(progress=progress)
    if ranks.is_main:
        for note in report.notes:
            logger.warning("%s", note)
    return report


def check_positive_integer(name: str, value: Any) -> int:
    """Return `value` as an int, or raise a ValueError that names the parameter `name`."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or operator.index(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}.")
    return operator.index(value)


class Evaluator:
    """Evaluates one configuration any number of times. Every rank must call the same methods in the same order."""

    def __init__(
        self,
        source: Source,
        metrics: Iterable[Metric] | Metric,
        num_samples: int | None,
        batch_size: int | None,
        ranks: RankGroup,
        device: torch.device | str | None,
        include_real_images: bool | None = None,
    ) -> None:
        self._source = adapt_source(source)
        self._original_source = source  # A custom metric may need members that the adapter does not expose.
        self._ranks = ranks
        self._device = device
        self._include_real_images = include_real_images
        self._results: dict[str, Result] = {}
        self.metrics = _adapt_metrics(metrics)
        self._black_filter = _create_black_filter(self.metrics)

        sample_count = check_positive_integer("num_samples", self._source.size if num_samples is None else num_samples)
        if sample_count > self._source.size and not self._source.live:
            raise ValueError(f"num_samples must be at most the source's size, {self._source.size}, got {sample_count}.")
        if sample_count > MAX_SAMPLE_COUNT:
            raise ValueError(f"num_samples must be at most {MAX_SAMPLE_COUNT:,}, got {sample_count:,}.")
        self._indices = select_stratified_indices(self._source, sample_count)

        batch_size = self._source.batch_size if batch_size is None else batch_size
        self._batch_size = check_positive_integer("batch_size", batch_size)
        store_references = allows_references(include_real_images)
        self._measurer = BatchMeasurer(
            self._source, self.metrics, self._batch_size, sample_count, store_references=store_references
        )

        check_parallelism(self._source.modules)
        if self._measurer.is_sharded and ranks.world_size < torch.distributed.get_world_size():
            raise ValueError(
                "The source's model is sharded by FSDP, so every rank must sample. Use Callback, or pass accelerator."
            )

    def dry_run(self) -> None:
        """Evaluate a few samples on every rank and discard the result, so that configuration errors raise early."""
        failures = FailureTracker(FailurePolicy.RAISE_ALL, self.metrics)
        indices = self._indices[: min(DRY_RUN_SAMPLE_COUNT, self._batch_size)]
        measure_samples = partial(self._measurer.measure_samples, indices, failures, check_range=True)
        with self._finish_metrics_on_exit():
            with self._prepare_models(failures):
                measurements = self._ranks.run_locally(measure_samples)
            self._ranks.run_on_main(lambda: self._check_summaries(measurements))

    def run(
        self,
        *,
        failure_policy: FailurePolicy = FailurePolicy.RAISE_SETUP_ERRORS,
        check_range: bool = True,
        progress: bool = False,
    ) -> Report:
        """Run an evaluation. Without `check_range`, images far outside `value_range` are diverged, not an error."""
        start_time = time.perf_counter()
        DiskArray.start_new_segment()
        failures = FailureTracker(failure_policy, self.metrics)
        measurements = Measurements()  # Only the main process fills this.
        sample_count = len(self._indices)
        show_progress = progress and self._ranks.is_main
        progress_bar = tqdm(total=sample_count, desc="Scoring", unit="image", disable=not show_progress)
        with progress_bar, self._finish_metrics_on_exit():
            with self._prepare_models(failures):
                for shard in iterate_rank_shards(sample_count, self._batch_size, self._ranks):
                    indices = [self._indices[offset] for offset in shard]
                    measure_shard = partial(self._measurer.measure_samples, indices, failures, check_range=check_range)
                    self._ranks.gather_on_main(measure_shard, measurements.extend)
                    failures.is_setup_phase = False
                    progress_bar.update(len(measurements.samples) - progress_bar.n)
            progress_bar.set_description("Summarising")
            return self._build_and_broadcast_report(measurements, failures, start_time)

    def pop_results(self) -> dict[str, Result]:
        """Remove and return the results of the last run, by metric name. Only the main process has them."""
        results = self._results
        self._results = {}
        return results

    def offload_metrics(self) -> None:
        """Free the device memory that the metrics hold."""
        with isolate_torch_state():
            for metric in self.metrics:
                metric.offload()

    @contextmanager
    def _finish_metrics_on_exit(self) -> Iterator[None]:
        try:
            yield
        finally:
            for metric in self.metrics:
                try:
                    with isolate_torch_state():
                        metric.finish()
                except Exception:  # The results remain valid, and the other ranks need no notification.
                    logger.exception("finish() of the metric %r failed after the evaluation.", metric.name)

    @contextmanager
    def _prepare_models(self, failures: FailureTracker) -> Iterator[None]:
        """Move the metrics to their device, and keep the source's modules in eval mode until exit."""
        modules = self._source.modules

        def prepare_local_models() -> None:
            source_device = self._source.device or get_parameter_device(modules)
            device = get_scoring_device(self._device or source_device or get_default_device())
            for metric in self.metrics:
                with failures.catch_errors(metric), isolate_torch_state():
                    metric.prepare(self._original_source, device)
            stack.enter_context(prepare_for_sampling(modules))

        with ExitStack() as stack:
            self._ranks.run_on_all_ranks(prepare_local_models)
            if self._ranks.world_size > 1:
                check_fingerprints(self._ranks)
                broadcast_buffers(modules, self._ranks)  # `prepare_for_sampling` restores the local buffers.
            yield

    def _check_summaries(self, measurements: Measurements) -> None:
        """Summarise the dry run's samples, repeated up to the full count, since metrics such as KID need many."""
        if not measurements.scored_samples:
            return
        samples = []
        for index, sample in zip(self._indices, itertools.cycle(measurements.scored_samples)):
            samples.append(replace(sample, index=index, values={}, stored_heatmaps={}))
        report = Report.from_samples(samples)
        for metric in self.metrics:
            repeated_records = itertools.cycle(measurements.records[metric.name])
            records = list(itertools.islice(repeated_records, len(samples)))
            with isolate_torch_state():
                if result := metric.rehearse(samples, records):
                    report.add_result(metric.name, result)

    def _build_report(self, measurements: Measurements, failures: FailureTracker) -> Report:
        if self._black_filter:
            measurements.filter_black_samples(self._black_filter)
        scored_samples = measurements.scored_samples
        if not scored_samples and not self._source.live:
            reason = measurements.samples[0].note
            raise ValueError(f"None of the {len(measurements.samples)} images can be scored. The first is {reason}.")
        failures.reasons |= measurements.failure_reasons  # These include the other ranks' failures.
        if not failures.working_metrics:
            raise RuntimeError(f"Every metric failed: {failures.reasons}")

        report = Report.from_samples(measurements.samples)
        report.subject = shorten_path(str(self._source.name))
        report.include_real_images = self._include_real_images
        report.date = datetime.now().astimezone().isoformat(timespec="seconds")
        if scored_samples:
            for metric in failures.working_metrics:
                with failures.catch_errors(metric), isolate_torch_state():
                    result = metric.summarise(scored_samples, measurements.records[metric.name])
                    report.add_result(metric.name, result)
                    self._results[metric.name] = result
        for name, reason in failures.reasons.items():
            report.add_failure(name, reason)
        report.mark_symptoms()
        return report

    def _build_and_broadcast_report(
        self, measurements: Measurements, failures: FailureTracker, start_time: float
    ) -> Report:
        """Build the report on the main process, and send it to the other ranks with the metrics' learned state."""
        local_report: Report

        def build_message() -> tuple[Report, list[dict[str, Tensor]]] | None:
            nonlocal local_report
            local_report = self._build_report(measurements, failures)
            local_report.seconds = time.perf_counter() - start_time
            if self._ranks.world_size == 1:
                return None
            with isolate_torch_state():
                return local_report.copy_for_other_ranks(), [metric.state_dict() for metric in self.metrics]

        def apply_message() -> None:
            nonlocal local_report
            if message is None or self._ranks.is_main:
                return
            local_report, states = message
            with isolate_torch_state():
                for metric, state in zip(self.metrics, states, strict=True):
                    metric.load_state_dict(state)

        message = self._ranks.run_on_main(build_message)
        self._ranks.run_on_all_ranks(apply_message)
        return local_report


def _adapt_metrics(metrics: Iterable[Metric] | Metric) -> list[BaseMetric]:
    if not isinstance(metrics, Iterable):
        metrics = [metrics]
    adapted_metrics = [adapt_metric(metric) for metric in metrics]
    names = [metric.name for metric in adapted_metrics]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"metrics must contain at least one metric, with distinct names, got the names {names}.")
    return adapted_metrics


def _create_black_filter(metrics: list[BaseMetric]) -> BlackImageFilter | None:
    """Use the real images of the first metric that has any."""
    for metric in metrics:
        real_source = metric.get_real_source()
        if real_source is not None:
            return BlackImageFilter(real_source)
    return None
