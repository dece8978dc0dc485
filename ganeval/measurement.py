"""The per-rank part of an evaluation: load batches, compute the metrics' records, and track which metrics fail."""

import enum
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from ganeval.images.transforms import MIN_PREVIEW_SIZE, encode_previews, map_batches_by_shape
from ganeval.models.cnn_features import share_forward_passes
from ganeval.protocols import BaseMetric, BaseSource
from ganeval.reports.redaction import shorten_metadata
from ganeval.runtime.devices import AdaptiveBatchSize
from ganeval.runtime.isolation import isolate_torch_state
from ganeval.runtime.parallelism import is_sharded
from ganeval.samples import Batch, LazyArray, Sample
from ganeval.sources.batching import BlackImageFilter, iterate_batches, load_sharded_batch

SETUP_ERRORS = (ValueError, TypeError, OSError, ImportError)
logger = logging.getLogger("ganeval")


class FailurePolicy(enum.Enum):
    """Whether a metric's exception is raised or only recorded. The last working metric's exception is always raised."""

    RAISE_ALL = enum.auto()
    RAISE_SETUP_ERRORS = enum.auto()  # SETUP_ERRORS up to the end of the first batch, when no work is lost.
    RECORD_ALL = enum.auto()


class FailureTracker:
    """Records which metrics have failed in one evaluation, and why."""

    def __init__(self, policy: FailurePolicy, metrics: Sequence[BaseMetric]) -> None:
        self.reasons: dict[str, str] = {}
        self.is_setup_phase = True
        self._policy = policy
        self._metrics = metrics

    @property
    def working_metrics(self) -> list[BaseMetric]:
        return [metric for metric in self._metrics if metric.name not in self.reasons]

    @contextmanager
    def catch_errors(self, metric: BaseMetric) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._should_raise(error):
                raise
            logger.exception("The metric %r failed. The other metrics continue.", metric.name)
            self.reasons[metric.name] = f"{type(error).__name__}: {error}"

    def _should_raise(self, error: Exception) -> bool:
        if self._policy is FailurePolicy.RAISE_ALL or len(self.working_metrics) <= 1:
            return True
        is_setup_error = self.is_setup_phase and isinstance(error, SETUP_ERRORS)
        return is_setup_error and self._policy is FailurePolicy.RAISE_SETUP_ERRORS


@dataclass
class Measurements:
    """Samples and, by metric name, either one record for each scored sample or the reason for a failure."""

    samples: list[Sample] = field(default_factory=list)
    records: dict[str, list[Any]] = field(default_factory=dict)
    failure_reasons: dict[str, str] = field(default_factory=dict)

    @property
    def scored_samples(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.is_scored]

    def extend(self, other: "Measurements") -> None:
        self.samples += other.samples
        self.failure_reasons |= other.failure_reasons
        for name, records in other.records.items():
            self.records.setdefault(name, []).extend(records)

    def filter_black_samples(self, black_filter: BlackImageFilter) -> None:
        """Apply the filter, and drop the records of the samples that it marks as blank."""
        measured_samples = self.scored_samples
        with isolate_torch_state():
            black_filter.apply(measured_samples)
        is_kept = [sample.is_scored for sample in measured_samples]
        self.records = {name: list(itertools.compress(records, is_kept)) for name, records in self.records.items()}


class BatchMeasurer:
    """Measures samples in batches that fit in memory. `sample_count` is the size of the whole evaluation."""

    def __init__(
        self,
        source: BaseSource,
        metrics: Sequence[BaseMetric],
        batch_size: int,
        sample_count: int,
        *,
        store_references: bool,
    ) -> None:
        self.is_sharded = is_sharded(source.modules)
        self._source = source
        self._store_references = store_references
        self._encode_previews = partial(encode_previews, count=sample_count)

        # Sampling and each metric run out of memory at different batch sizes.
        self._sampling_batch_size = AdaptiveBatchSize(batch_size)
        self._metric_batch_sizes = {metric.name: AdaptiveBatchSize(batch_size) for metric in metrics}

    def measure_samples(self, indices: Sequence[int], failures: FailureTracker, *, check_range: bool) -> Measurements:
        measurements = Measurements()
        for batch in self._load_batches(indices):
            if batch.range_error and check_range:
                raise ValueError(batch.range_error)
            for sample, image in zip(batch.samples, batch.images, strict=True):
                sample.size = (image.shape[1], image.shape[2])
                sample.note = sample.note or batch.range_error
                sample.is_image_to_image = batch.inputs is not None or batch.targets is not None
            measurements.samples += batch.samples

            scored_batch = batch.filter_by_status("ok", "diverged")
            with isolate_torch_state(), share_forward_passes():
                for metric in failures.working_metrics:
                    with failures.catch_errors(metric):
                        records = self._compute_records(metric, scored_batch)
                        measurements.records.setdefault(metric.name, []).extend(records)
                self._attach_previews(scored_batch)
            for sample in batch.samples:  # `measure` has had the complete values.
                sample.metadata = shorten_metadata(sample.metadata)
        measurements.failure_reasons = dict(failures.reasons)
        return measurements

    def _attach_previews(self, batch: Batch) -> None:
        previews = map_batches_by_shape(batch.images, self._encode_previews)
        for index, sample in enumerate(batch.samples):
            sample.preview = previews[index]
            sample.reference_previews = self._encode_references(batch, index) if self._store_references else {}

    def _encode_references(self, batch: Batch, index: int) -> dict[str, LazyArray]:
        previews: dict[str, LazyArray] = {}
        if batch.inputs is not None:
            previews["input"] = self._encode_input(batch.inputs[index], batch.images[index])
        if batch.targets is not None:
            (previews["target"],) = self._encode_previews(batch.targets[index][None])
        return previews

    def _encode_input(self, input_image: Tensor, output_image: Tensor) -> LazyArray:
        # A low-resolution input is shown enlarged, where JPEG's blocks would look like part of its degradation.
        is_enlarged = 2 * max(input_image.shape[1:]) <= max(output_image.shape[1:])
        if is_enlarged:
            return self._encode_previews(input_image[None], max_lossless_size=MIN_PREVIEW_SIZE)[0]
        return self._encode_previews(input_image[None])[0]

    def _load_batches(self, indices: Sequence[int]) -> Iterable[Batch]:
        if not self.is_sharded:
            return iterate_batches(self._source, indices, self._sampling_batch_size, check_range=False)

        batch = load_sharded_batch(self._source, indices or [0])  # A rank without samples must join the collective.
        return [batch] if indices else []

    def _compute_records(self, metric: BaseMetric, batch: Batch) -> list[Any]:
        def measure_chunk(indices: Sequence[int]) -> list[Any]:
            return metric.measure(batch.select_samples(indices))

        chunks = self._metric_batch_sizes[metric.name].map_batches(measure_chunk, range(len(batch)))
        records = list(itertools.chain.from_iterable(chunks))
        if len(records) != len(batch):
            raise ValueError(
                f"measure() of the metric {metric.name!r} must return one record for each of the {len(batch)} images, "
                f"got {len(records)}."
            )
        return records
