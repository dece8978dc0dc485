"""The data of a report: the metrics' results, merged under tags of the form "<metric name>/<key>"."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from ganeval.protocols import Metric
from ganeval.reports.causes import add_cause, merge_findings
from ganeval.reports.redaction import (
    allows_references,
    remove_real_pixels,
    shorten_path,
    shorten_paths_in_json,
    shorten_paths_in_picture,
    shorten_paths_in_text,
)
from ganeval.reports.result_validation import check_and_store_heatmap, check_result
from ganeval.reports.sample_status import (
    STATUS_METADATA,
    compute_status_fractions,
    create_status_findings,
    create_status_notes,
)
from ganeval.reports.summary import compose_summary, describe_scalar
from ganeval.results import (
    Finding,
    HowToCompare,
    Meaning,
    Picture,
    Result,
    SampleField,
    Table,
)
from ganeval.samples import Sample

T = TypeVar("T")
ReportT = TypeVar("ReportT", bound="ReportData")


class MissingConcept(NamedTuple):
    """One row of `Report.top_missing`.

    Attributes:
        concept: The concept's name.
        missing: The number of images in which the concept is absent or has too few instances.
        asked: The number of images whose prompts request the concept.
        rate: `missing / asked`, in [0, 1].
        low: The lower bound of the 95% confidence interval of `rate`.
        high: The upper bound of that interval.
        detector_miss_rate: The detector's miss rate for the concept on real images, or None if it is unknown.
    """

    concept: str
    missing: int
    asked: int
    rate: float
    low: float
    high: float
    detector_miss_rate: float | None


class _Scalars(dict[str, float]):
    """Returns NaN for the tags of failed metrics, so that `scalars[tag] < best` cannot stop a training loop."""

    failed_metrics: tuple[str, ...] = ()

    def __missing__(self, tag: str) -> float:
        if any(str(tag).startswith(f"{name}/") for name in self.failed_metrics):
            return math.nan
        raise KeyError(tag)


@dataclass(repr=False)
class ReportData:
    """The attributes and query methods of `Report`. A tag has the form "<metric name>/<key>".

    Attributes:
        scalars: Finite values by tag. Indexing with a tag of a failed metric gives NaN.
        samples: All samples in index order, including those that were not scored.
        tables: Tables by tag.
        galleries: By tag, the indices of the samples that a logged figure shows.
        settings: By metric name, the settings that must be equal for two reports to be comparable.
        notes: Warnings for the reader.
        meanings: By tag, the metadata of a scalar, a gallery or a list of pictures.
        heatmap_labels: By metric name, the label of the colour scale, for the metrics that returned heatmaps.
        comparing: By metric name, the options of `compare_reports`.
        failures: By metric name, the error message of each metric that has no results.
        findings: The diagnosed problems, with causes before their symptoms.
        pictures: By tag, images that are not samples, such as real images.
        sample_fields: By key of `Sample.values`, how the HTML page displays that value.
        headline: The tag of the scalar that `is_best` monitors, or None if no metric declared one.
        metric_summaries: By metric name, its clause of `summary`, if it has one.
        is_diagnosed: Whether any metric ran checks that could have produced findings.
        subject: The name of the evaluated model or directory.
        date: The time of the evaluation, in ISO 8601.
        seconds: The wall-clock duration of the evaluation.
        step: The training step, or None outside a training run.
        is_best: Whether this is the best evaluation of its training run so far.
        include_real_images: Whether saved reports, notebooks and remote trackers receive the pixels of real images.
            With None, they receive only those of inputs and targets.
        is_main_process: False for the copies on other ranks, which have no images.
    """

    scalars: dict[str, float]
    samples: list[Sample]
    tables: dict[str, Table] = field(default_factory=dict)
    galleries: dict[str, list[int]] = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    meanings: dict[str, Meaning] = field(default_factory=dict)
    heatmap_labels: dict[str, str] = field(default_factory=dict)
    comparing: dict[str, HowToCompare] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    pictures: dict[str, list[Picture]] = field(default_factory=dict)
    sample_fields: dict[str, SampleField] = field(default_factory=dict)
    headline: str | None = None
    subject: str = ""
    date: str = field(default="", compare=False)
    seconds: float = 0.0
    step: int | None = None
    is_best: bool = False
    include_real_images: bool | None = field(default=None, compare=False)
    is_main_process: bool = field(default=True, compare=False)
    metric_summaries: dict[str, str] = field(default_factory=dict)
    is_diagnosed: bool = False

    def __post_init__(self) -> None:
        self._mark_failed_scalars()

    def _mark_failed_scalars(self) -> None:
        scalars = _Scalars(self.scalars)
        scalars.failed_metrics = tuple(self.failures)
        self.scalars = scalars

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics that returned results."""
        return list(self.settings)

    @property
    def scored_samples(self) -> list[Sample]:
        """The samples whose status is "ok" or "diverged", in index order."""
        return [sample for sample in self.samples if sample.is_scored]

    @property
    def summary(self) -> str:
        """Two sentences: how good the samples are against stated reference points, and what to fix first."""
        clauses = [clause for name in self.metrics if (clause := self._describe_metric(name))]
        clauses += [f"the metric {name!r} failed" for name in self.failures]
        return compose_summary(clauses, self.findings, is_diagnosed=self.is_diagnosed)

    def _describe_metric(self, name: str) -> str | None:
        if name in self.metric_summaries:
            return self.metric_summaries[name]
        tags = [tag for tag in self.scalars if tag.startswith(f"{name}/")]
        for tag in (self.headline, f"{name}/mean", *tags):
            if tag in tags:
                return describe_scalar(tag, self.scalars[tag], self.get_scalar_metadata(tag))
        return None

    def top_missing(self, k: int = 10, metric: Metric | str | None = None) -> list[MissingConcept]:
        """List the concepts that are most often missing.

        Concepts are ranked by the lower confidence bound of their miss rate, so 40 of 50 precedes 1 of 1.

        Args:
            k: The maximum number of concepts.
            metric: A metric or its name. The default is the first metric that has a "top_missing" table.

        Returns:
            Up to `k` concepts, in rank order.

        Raises:
            ValueError: If `metric` is not in the report, or there is no "top_missing" table.
        """
        names = self.metrics if metric is None else [self._resolve_metric_name(metric)]
        for name in names:
            if table := self.tables.get(f"{name}/top_missing"):
                return [MissingConcept(*row[: len(MissingConcept._fields)]) for row in table.rows[:k]]
        raise ValueError(f"top_missing requires a metric that lists missing concepts, got the metrics {names}.")

    def worst(self, metric: Metric | str | None = None, k: int = 10) -> list[Sample]:
        """List the samples with the worst scores: the highest, unless the metric declares that higher is better.

        Args:
            metric: A metric or its name. The default is the first metric with heatmaps, or else the first metric.
            k: The maximum number of samples.

        Returns:
            Up to `k` samples, worst first. Samples without a score are omitted.

        Raises:
            ValueError: If `metric` is not in the report.
        """
        return self._sort_samples(metric, worst_first=True)[:k]

    def best(self, metric: Metric | str | None = None, k: int = 10) -> list[Sample]:
        """List the samples with the best scores: the lowest, unless the metric declares that higher is better.

        Args:
            metric: A metric or its name. The default is the first metric with heatmaps, or else the first metric.
            k: The maximum number of samples.

        Returns:
            Up to `k` samples, best first. Samples without a score are omitted.

        Raises:
            ValueError: If `metric` is not in the report.
        """
        return self._sort_samples(metric, worst_first=False)[:k]

    def get_ranking_metric(self) -> str | None:
        """Select the metric by which pages and logs list the worst samples first.

        Returns:
            The name of the headline's metric if it scores each sample, or else of the first that does, or else None.
        """
        names = [name for name in self.metrics if any(sample.values.get(name) is not None for sample in self.samples)]
        if self.headline and self.get_metric_name(self.headline) in names:
            return self.get_metric_name(self.headline)
        return next(iter(names), None)

    def _sort_samples(self, metric: Metric | str | None, *, worst_first: bool) -> list[Sample]:
        default_name = next(iter(self.heatmap_labels or self.metrics), "")
        name = self._resolve_metric_name(metric or default_name)
        samples = [sample for sample in self.samples if sample.values.get(name) is not None]
        is_descending = worst_first != self.is_higher_better(f"{name}/mean")
        return sorted(samples, key=lambda sample: sample.values[name], reverse=is_descending)

    def _resolve_metric_name(self, metric: Metric | str) -> str:
        name = metric if isinstance(metric, str) else metric.name
        if name not in self.metrics and name not in self.failures:
            raise ValueError(f"metric must be one of this report's metrics, {self.metrics}, got {name!r}.")
        return name

    def get_metric_name(self, tag: str) -> str:
        """Look up the metric to which a tag belongs.

        Args:
            tag: A tag, such as "pd/mean".

        Returns:
            The longest metric name that is a prefix of `tag`.

        Raises:
            ValueError: If `tag` belongs to no metric of the report.
        """
        return max((name for name in self.metrics if tag.startswith(f"{name}/")), key=len)

    def get_interval(self, tag: str) -> tuple[float, float] | None:
        """Look up the 95% confidence interval of a scalar.

        Args:
            tag: The scalar's tag.

        Returns:
            The scalars "<tag>_low" and "<tag>_high", or None if either is absent.
        """
        low = self.scalars.get(f"{tag}_low")
        high = self.scalars.get(f"{tag}_high")
        return None if low is None or high is None else (low, high)

    def get_scalar_metadata(self, tag: str) -> Meaning | None:
        """Look up the metadata of a scalar, a gallery or a list of pictures.

        Args:
            tag: The tag, which may be that of an interval bound.

        Returns:
            The metadata declared for `tag` or for a prefix of it that ends in "/", or None if there is none.
        """
        base_tag, _, suffix = tag.rpartition("_")
        if suffix in ("low", "high") and base_tag in self.meanings:
            base_metadata = self.meanings[base_tag]
            bound = "lower" if suffix == "low" else "upper"
            text = f"the {bound} bound of the 95% interval of {base_tag}: {base_metadata.text}"
            return Meaning(text, is_share=base_metadata.is_share, detail=True)
        if metadata := self.meanings.get(tag) or STATUS_METADATA.get(tag):
            return metadata
        for prefix, metadata in self.meanings.items():
            if prefix.endswith("/") and tag.startswith(prefix):
                return metadata
        return None

    def is_higher_better(self, tag: str) -> bool:
        """Look up the direction of a scalar.

        Args:
            tag: The scalar's tag.

        Returns:
            Whether its metadata declares that higher is better. False if it has no metadata.
        """
        metadata = self.get_scalar_metadata(tag)
        return bool(metadata and metadata.higher_is_better)

    def get_description(self, tag: str) -> str:
        """Look up the description that is logged with a tag.

        Args:
            tag: The tag of a scalar, a gallery or a list of pictures.

        Returns:
            The capitalised text of its metadata, or else a default that names its metric.
        """
        metadata = self.get_scalar_metadata(tag)
        if metadata is None:
            return f"From the metric {self.get_metric_name(tag)}, for which lower is better"
        return metadata.text[:1].upper() + metadata.text[1:]

    def prepare_for_sharing(self: ReportT, include_real_images: bool | None = None) -> ReportT:
        """Remove the pixels of real images, unless they are to be included.

        Args:
            include_real_images: Whether to keep them. The default, None, uses the `include_real_images` attribute.

        Returns:
            This report if they are kept, or else a shallow copy in which real images have only their names. The copy
            keeps inputs and targets unless the option is false.
        """
        if include_real_images is None:
            include_real_images = self.include_real_images
        if include_real_images:
            return self
        pictures = {tag: list(map(remove_real_pixels, group)) for tag, group in self.pictures.items()}
        if allows_references(include_real_images):
            return replace(self, pictures=pictures)
        samples = [replace(sample, reference_previews={}) for sample in self.samples]
        return replace(self, pictures=pictures, samples=samples)

    @classmethod
    def from_samples(cls: type[ReportT], samples: list[Sample]) -> ReportT:
        """Create a report that has no metric results yet.

        Args:
            samples: At least one sample. Absolute paths in their names and notes are shortened in place.

        Returns:
            A report with the scalars, notes and findings that follow from the samples' statuses.
        """
        for sample in samples:
            sample.name = sample.name and shorten_path(sample.name)
            sample.note = sample.note and shorten_paths_in_text(sample.note)
        fractions = compute_status_fractions(samples)
        return cls(fractions, samples, notes=create_status_notes(samples), findings=create_status_findings(samples))

    def add_result(self, name: str, result: Result) -> None:
        """Merge a metric's result into the report. A scalar that is not finite is replaced by a note.

        Args:
            name: The metric's name, which prefixes its tags.
            result: The metric's result for `scored_samples`.

        Raises:
            ValueError: If `result` is malformed, in which case the report is unchanged.
        """
        samples = self.scored_samples
        check_result(name, result, len(samples))
        scalars = {key: float(value) for key, value in result.scalars.items()}
        heatmaps = [check_and_store_heatmap(heatmap) for heatmap in result.heatmaps]
        settings = json.loads(json.dumps(result.settings))  # Now equal to the settings of a saved and loaded report.
        findings = [_normalise_finding(name, finding) for finding in result.findings]
        pictures = {key: list(map(shorten_paths_in_picture, group)) for key, group in result.pictures.items()}

        for key, value in scalars.items():
            if math.isfinite(value):
                self.scalars[f"{name}/{key}"] = value
            else:
                self.notes.append(f"{name}/{key} is left out, because its value is {value}.")
        for key, metadata in result.meanings.items():
            self.meanings[f"{name}/{key}"] = Meaning(metadata) if isinstance(metadata, str) else metadata
        self.tables |= _prefix_keys(name, result.tables)
        self.galleries |= _prefix_keys(name, result.galleries)
        self.pictures |= _prefix_keys(name, pictures)
        self.settings[name] = shorten_paths_in_json(settings)
        self.comparing[name] = result.comparing
        self.notes += map(shorten_paths_in_text, result.notes)
        self.findings = merge_findings(self.findings, findings)
        self.is_diagnosed |= bool(result.is_diagnosed)
        if result.summary:
            self.metric_summaries[name] = shorten_paths_in_text(result.summary)
        if result.headline and (result.overrides_headline or not self.headline):
            self.headline = f"{name}/{result.headline}"

        self._add_sample_values(name, result)
        for sample, heatmap in zip(samples, heatmaps, strict=False):
            sample.stored_heatmaps[name] = heatmap
        if heatmaps:
            self.heatmap_labels[name] = result.heatmap_label

    def _add_sample_values(self, name: str, result: Result) -> None:
        """Add the per-sample values and their declarations. A key that is already in use gets `name` as a prefix."""
        used_keys = {key for sample in self.samples for key in sample.values} - {name}
        new_keys = {key: f"{name}/{key}" if key in used_keys else key for row in result.values for key in row}
        fault_keys = set()
        for key, sample_field in result.sample_fields.items():
            if key in new_keys:
                self.sample_fields[new_keys[key]] = sample_field
            if sample_field.role == "fault":
                fault_keys.add(key)

        for sample, values in zip(self.scored_samples, result.values, strict=False):
            for key, value in values.items():
                # A fault may be the name of a real image's file.
                sample.values[new_keys[key]] = shorten_paths_in_json(value) if key in fault_keys else value

    def add_failure(self, name: str, reason: str) -> None:
        """Record that a metric has no results.

        Args:
            name: The metric's name.
            reason: The error message.
        """
        reason = shorten_paths_in_text(reason)
        self.failures[name] = reason
        self.notes.append(f"The metric {name!r} failed, and is left out. {reason}")
        self._mark_failed_scalars()

    def mark_symptoms(self) -> None:
        """Name a possible cause in the text of each symptom. Call this once, after all results are added."""
        scored_indices = [sample.index for sample in self.scored_samples]
        self.findings = [add_cause(finding, self.findings, scored_indices) for finding in self.findings]


def find_values_by_type(sample: Sample, value_type: type[T], metric_name: str | None = None) -> list[T]:
    """Return the instances of `value_type` in the sample's list values, of all metrics or only of `metric_name`."""
    values = list(sample.values.values())
    if metric_name is not None:
        keys = dict.fromkeys(key.rpartition("/")[2] for key in sample.values)
        values = [sample.value_from(metric_name, key) for key in keys]
    lists = [value for value in values if isinstance(value, list | tuple)]
    return [item for items in lists for item in items if isinstance(item, value_type)]


def _prefix_keys(metric_name: str, entries: Mapping[str, T]) -> dict[str, T]:
    return {f"{metric_name}/{key}": entry for key, entry in entries.items()}


def _normalise_finding(metric_name: str, finding: Finding) -> Finding:
    return replace(
        finding,
        text=shorten_paths_in_text(finding.text),
        samples=[int(index) for index in finding.samples],
        pictures=finding.pictures and f"{metric_name}/{finding.pictures}",
    )
