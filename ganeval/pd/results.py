"""Build PD's `Result`: its scalars with their descriptions, notes, class table and galleries."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

import numpy as np
from torch import Tensor

from ganeval.pd.detector import ErrorDetector
from ganeval.pd.evaluation import Evaluation
from ganeval.pd.patch_detector.heads import compute_square_size
from ganeval.pd.preprocessing import ImageRecord
from ganeval.pd.reference import get_class_label
from ganeval.pd.settings import serialise_settings
from ganeval.pd.summary import describe_flagged_fraction, describe_separation
from ganeval.results import HowToCompare, Meaning, Result, SampleField, Table
from ganeval.runtime.disk_array import DiskArray
from ganeval.samples import Sample

GALLERY_SIZE = 12
MIN_OUT_OF_DISTRIBUTION_RATE = 0.1
SCALAR_METADATA = {
    "separation": Meaning(
        "the distance between the samples and the real images, in standard deviations (d′); 0 is best",
        "Distance from the real images",
        of_real=0,
    ),
    "mean": Meaning("the mean of the samples' heatmaps, from 0 to 1; lower is better", "Flaws (PD)"),
    "flagged": Meaning("samples whose PD exceeds the threshold; lower is better", "Flagged", is_share=True),
    "copied": Meaning("samples that copy a real image; lower is better", "Copies", is_share=True),
    "repeated": Meaning("samples that repeat another sample; lower is better", "Repeats", is_share=True),
    "likeness": Meaning(
        "the samples' cosine similarity to the real images; higher is more alike", "Likeness", higher_is_better=True
    ),
    "variety": Meaning(
        "the samples' mean nearest-neighbour distance; higher is more varied", "Variety", higher_is_better=True
    ),
    "real": Meaning("the PD of real images; the samples' is best at this value", detail=True),
    "threshold": Meaning("the PD above which a sample is flagged; samples are best below it", detail=True),
    "real_variety": Meaning("the variety of as many real images; the samples' is best at this value", detail=True),
    "indexed": Meaning("real images that the copy search covers; higher is better", is_share=True, detail=True),
    "unfamiliar": Meaning(
        "samples outside the detector's training distribution; lower is better", "Unfamiliar", is_share=True
    ),
    "worst": Meaning("the samples with the highest PD, each beside its heatmap; darker is better"),
    "best": Meaning("the samples with the lowest PD, each beside its heatmap; darker is better"),
    "heatmaps": Meaning("the first samples, each beside its heatmap; darker is better"),
    "originals": Meaning("samples that copy a real image, each beside its original; none is best"),
    "dropped": Meaning("real images from clusters that the generator rarely produces; none is best"),
    "dead": Meaning("1 if the U-Nets' output is saturated; 0 is best", detail=True),
}
SAMPLE_FIELDS = {
    "likeness": SampleField("Likeness", "score", higher_is_better=True),
    "flagged": SampleField("Flagged by PD", "fault"),
    "original": SampleField("Copy", "fault"),
}
SATURATION_MESSAGE = (
    "The output of PD's U-Nets is saturated: every pixel has the same extreme value, so the heatmaps are meaningless. "
    "Eq. 3 can cause this early in training. Use preset='default', or pass logarithmic=True or a lower real_weight."
)


def format_out_of_distribution_note(rate: float | None) -> str | None:
    if rate is None or rate < MIN_OUT_OF_DISTRIBUTION_RATE:
        return None
    return (
        f"{rate:.0%} of these images are outside the training distribution of this PD detector, so their scores are "
        "unreliable. Fit it on this generator."
    )


def describe_settings(
    detector: ErrorDetector, samples: Sequence[Sample], records: Sequence[ImageRecord], *, has_real_images: bool
) -> dict[str, Any]:
    """Return the settings that must be equal for scores to compare, other than those of an `Evaluation`."""
    settings = serialise_settings(detector.settings) | detector.describe_model()
    if has_real_images or detector.is_fitted:
        return settings | {"frame": list(records[0].input_sizes.heatmap)}
    median_size = round(median(compute_square_size(sample.size) for sample in samples))
    return settings | {"median input size": min(median_size, detector.settings.detail_size)}


def build_result(
    name: str, samples: Sequence[Sample], evaluation: Evaluation, detector: ErrorDetector, settings: dict[str, Any]
) -> Result:
    scalars = {}
    if separation := evaluation.separation:
        scalars = {"separation": separation.value, "separation_low": separation.low, "separation_high": separation.high}
    if evaluation.out_of_distribution_rate is not None:
        scalars["unfamiliar"] = evaluation.out_of_distribution_rate
    if not detector.settings.planted_flaws:
        scalars["dead"] = float(detector.is_saturated)

    diagnosis = evaluation.diagnosis
    result = Result(
        scalars | diagnosis.scalars,
        values=[_get_sample_values(diagnosis.values, sample.index) for sample in samples],
        settings=settings | evaluation.settings,
        notes=_list_notes(evaluation, samples) + diagnosis.notes,
        meanings=SCALAR_METADATA,
        sample_fields=SAMPLE_FIELDS,
        comparing=HowToCompare(
            equal_counts=["separation", "variety", "real_variety"],
            untested=[] if evaluation.has_same_content else ["separation"],
        ),
        findings=diagnosis.findings,
        pictures=diagnosis.pictures,
        headline="separation" if separation else None,
        headline_inputs=evaluation.headline_inputs,
        summary=describe_separation(evaluation, len(samples)),
        is_diagnosed=evaluation.is_diagnosed,
    )
    if detector.is_saturated:
        return replace(result, notes=[*result.notes, SATURATION_MESSAGE])
    result = _add_scores(result, name, samples, evaluation)
    if detector.flag_threshold is None:
        return result
    return _add_flags(
        result, name, detector.flag_threshold, settings["calibration"]["false_positive_rate"], detector.is_fitted
    )


def _add_flags(result: Result, name: str, threshold: float, false_positive_rate: float, is_adapted: bool) -> Result:
    values = [row | {"flagged": row[name] > threshold} for row in result.values]
    scalars = {"flagged": fmean(row["flagged"] for row in values), "threshold": threshold}
    text = f"samples with a higher PD than all but {false_positive_rate:.0%} of real images; lower is better"
    scalar_metadata = {**result.meanings, "flagged": replace(SCALAR_METADATA["flagged"], text=text)}
    summary = result.summary or describe_flagged_fraction(
        scalars["flagged"], false_positive_rate, is_adapted=is_adapted
    )
    return replace(result, values=values, scalars=result.scalars | scalars, meanings=scalar_metadata, summary=summary)


def _get_sample_values(values: dict[str, dict[int, Any]], index: int) -> dict[str, Any]:
    return {key: value_by_index[index] for key, value_by_index in values.items() if index in value_by_index}


def _list_notes(evaluation: Evaluation, samples: Sequence[Sample]) -> list[str]:
    notes = []
    if note := format_out_of_distribution_note(evaluation.out_of_distribution_rate):
        notes.append(note)
    if names := evaluation.unreadable_real_names:
        notes.append(f"{len(names)} real images, such as {names[0]}, are unreadable. PD skips them for now.")
    if evaluation.separation is None:
        return notes
    sample_count = sum(sample.status == "ok" for sample in samples)
    if 0 < sample_count < 16:
        notes.append(f"pd/separation comes from only {sample_count} samples, so it is mostly noise. Use 64 or more.")
    if evaluation.separation.value < -0.5 and sample_count >= 64:
        notes.append("pd/separation is well below 0: the samples may be cropped or altered copies of real images.")
    return notes


def _add_scores(result: Result, name: str, samples: Sequence[Sample], evaluation: Evaluation) -> Result:
    """Return a copy of `result` with everything that depends on the heatmaps."""
    scores, heatmaps = _store_heatmaps(samples, evaluation.heatmaps)
    scalars = result.scalars | {"mean": fmean(scores)}
    if evaluation.real_scores:
        scalars["real"] = fmean(score for _, score in evaluation.real_scores)
    scalar_metadata = SCALAR_METADATA | {
        "mean": replace(SCALAR_METADATA["mean"], of_real=scalars.get("real")),
        "variety": replace(SCALAR_METADATA["variety"], of_real=scalars.get("real_variety")),
    }
    class_table = _build_class_table(samples, scores, evaluation.real_scores)
    return replace(
        result,
        scalars=scalars,
        meanings=scalar_metadata,
        values=[{name: score} | values for score, values in zip(scores, result.values, strict=True)],
        heatmaps=heatmaps,
        tables={"classes": class_table} if class_table else {},
        galleries=_select_galleries(samples, scores),
        heatmap_label="error probability",
    )


def _store_heatmaps(samples: Sequence[Sample], heatmaps: Iterable[Tensor]) -> tuple[list[float], list[DiskArray]]:
    """Return each sample's score and its heatmap on disk. A diverged sample is not in `heatmaps`, and scores 1."""
    heatmaps = iter(heatmaps)
    diverged_heatmap = DiskArray(np.ones((1, 1), np.float16))
    scores = []
    stored_heatmaps = []
    for sample in samples:
        if sample.status == "ok":
            heatmap = next(heatmaps)
            scores.append(float(heatmap.mean()))
            stored_heatmaps.append(DiskArray(heatmap.half().numpy()))
        else:
            scores.append(1.0)
            stored_heatmaps.append(diverged_heatmap)
    return scores, stored_heatmaps


def _select_galleries(samples: Sequence[Sample], scores: Sequence[float]) -> dict[str, list[int]]:
    indices_by_score = [samples[row].index for row in np.argsort(scores, kind="stable")]
    return {
        "worst": indices_by_score[::-1][:GALLERY_SIZE],
        "heatmaps": [sample.index for sample in samples[:GALLERY_SIZE]],
        "best": indices_by_score[:GALLERY_SIZE],
    }


def _build_class_table(
    samples: Sequence[Sample], scores: Sequence[float], real_scores: Iterable[tuple[str | None, float]]
) -> Table | None:
    """Tabulate each class's PD minus that of its real images (paper, 4.6), or return None without common classes."""
    labels = [get_class_label(sample.prompt) for sample in samples]
    generated = _group_by_class(zip(labels, scores, strict=True))
    real = _group_by_class(real_scores)
    common_labels = [label for label in generated if label and label in real]
    if all(len(real[label]) == 1 and len(generated[label]) == 1 for label in common_labels):
        return None  # The labels are captions.

    rows: list[list[Any]] = []
    for label in common_labels:
        generated_mean = fmean(generated[label])
        real_mean = fmean(real[label])
        rows.append([label, generated_mean - real_mean, generated_mean, real_mean, len(generated[label])])
    rows.sort(key=lambda row: row[1], reverse=True)
    columns = ["class", "PD above real", "PD", "real PD", "samples"]
    return Table("Classes, worst first", columns, rows, leads_to="prompt")


def _group_by_class(labelled_scores: Iterable[tuple[str | None, float]]) -> dict[str | None, list[float]]:
    scores_by_class = defaultdict(list)
    for label, score in labelled_scores:
        scores_by_class[label].append(score)
    return scores_by_class
