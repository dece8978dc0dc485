"""One evaluation of PD: update the detector if there are real images, score the samples and diagnose them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ganeval.appearance.findings import MIN_IMAGE_COUNT, find_appearance_defects
from ganeval.pd.detector import ErrorDetector, TrainableDetector
from ganeval.pd.diagnostics import findings
from ganeval.pd.diagnostics.findings import Diagnosis
from ganeval.pd.generated_set import GeneratedSet, build_columns, compare_with_reference
from ganeval.pd.likeness import LikenessScorer
from ganeval.pd.linear_probe import MAX_SEPARATION
from ganeval.pd.preprocessing import ImageRecord
from ganeval.pd.reference import Reference
from ganeval.pd.unet_detector.training import create_unet_trainer
from ganeval.results import Estimate, HeadlineInputs
from ganeval.runtime.distributed import RankGroup
from ganeval.samples import Prompt, Sample

MAX_CLASS_NAME_WORDS = 3


@dataclass(frozen=True)
class Evaluation:
    """The outputs of an evaluation, from which `build_result` creates the `Result`."""

    settings: dict[str, Any]  # These identify the real images or the saved weights.
    heatmaps: Iterable[Tensor] = ()  # One for each sample that did not diverge.
    separation: Estimate | None = None
    out_of_distribution_rate: float | None = None
    real_scores: Sequence[tuple[str | None, float]] = ()  # Each scored real image's class and PD.
    unreadable_real_names: Sequence[str | None] = ()
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    headline_inputs: HeadlineInputs | None = None
    has_same_content: bool = True  # Whether the samples are meant to show what the real images show.
    is_diagnosed: bool = False  # Whether there were enough samples and real images for the findings' tests.


def evaluate_frozen_detector(detector: ErrorDetector, records: Sequence[ImageRecord]) -> Evaluation:
    """There are no findings: without real images of the same content, a flagged rate has no baseline."""
    settings = {"weights": detector.hash_weights()}
    if not records:
        return Evaluation(settings)
    predictions = detector.predict_scores(records)
    rate = float(predictions.is_out_of_distribution.float().mean()) if detector.is_fitted else None
    return Evaluation(settings, detector.predict_heatmaps(predictions), out_of_distribution_rate=rate)


def evaluate_diverged_samples(reference: Reference) -> Evaluation:
    """Return the evaluation of samples that have all diverged."""
    separation = Estimate(MAX_SEPARATION, MAX_SEPARATION, MAX_SEPARATION) if reference.feature_set else None
    return replace(_describe_reference(reference), separation=separation)


def _describe_reference(reference: Reference) -> Evaluation:
    settings = {"real images": len(reference.indices), "real digest": reference.content_hash}
    return Evaluation(settings, unreadable_real_names=[sample.name for sample in reference.unreadable_samples])


def train_and_evaluate(
    detector: TrainableDetector,
    reference: Reference,
    samples: Sequence[Sample],
    records: Sequence[ImageRecord],
    *,
    diverged_count: int,
    is_live: bool,
    likeness_scorer: LikenessScorer | None,
) -> Evaluation:
    """Update `detector` and evaluate `samples`, which are the ones that did not diverge."""
    reference.copy_index.index_next_chunk()
    generated = compare_with_reference(build_columns(samples, records, is_live=is_live), reference)
    if step_count := _count_unet_steps(detector):
        trainer = create_unet_trainer(detector.ensure_unets(), reference, generated, samples, records)
        trainer.train_networks((step / step_count for step in range(step_count)), RankGroup())
    predictions = detector.fit_and_predict_scores(reference, generated, records)
    reference.clear_record_cache()
    real_predictions = detector.predict_real_scores(reference, len(records))
    real_labels = [reference.labels[row] for row in real_predictions.rows]

    indices = torch.tensor([sample.index for sample in samples])
    has_prompts = any(sample.prompt is not None for sample in samples)
    has_same_content = _has_same_content([sample.prompt for sample in samples], reference)
    diagnosis = _diagnose_distribution(indices, generated, reference, has_prompts, has_same_content)
    if predictions.artifact_logits is not None and real_predictions.artifact_logits is not None:
        diagnosis |= findings.diagnose_local_artifacts(
            indices, predictions.artifact_logits, real_predictions.artifact_logits
        )
    if likeness_scorer:
        diagnosis |= findings.summarise_likeness(indices, likeness_scorer.compute_scores(records))

    separation = generated.estimate_separation(diverged_count)
    is_diagnosed = min(len(samples), len(reference.indices)) >= MIN_IMAGE_COUNT
    if separation and has_same_content and not (diagnosis.findings or diverged_count):
        diagnosis |= findings.diagnose_unexplained_separation(separation, indices, predictions.scores)
    return replace(
        _describe_reference(reference),
        heatmaps=detector.predict_heatmaps(predictions),
        separation=separation,
        real_scores=list(zip(real_labels, real_predictions.scores.tolist(), strict=True)),
        diagnosis=diagnosis,
        headline_inputs=_build_headline_inputs(generated, reference, detector) if separation else None,
        has_same_content=has_same_content,
        is_diagnosed=is_diagnosed,
    )


def _has_same_content(prompts: Sequence[Prompt], reference: Reference) -> bool:
    """Return False if most prompts are descriptions, and not class names or the real images' captions."""
    real_labels = set(reference.labels)

    def is_unrelated(prompt: Prompt) -> bool:
        if not isinstance(prompt, str):
            return prompt is not None
        return len(prompt.split()) > MAX_CLASS_NAME_WORDS and prompt not in real_labels

    return 2 * sum(map(is_unrelated, prompts)) <= len(prompts)


def _count_unet_steps(detector: ErrorDetector) -> int:
    if detector.unets and detector.unets.steps:
        return detector.settings.steps
    return detector.settings.first_steps or detector.settings.steps


def _diagnose_distribution(
    indices: Tensor, generated: GeneratedSet, reference: Reference, has_prompts: bool, has_same_content: bool
) -> Diagnosis:
    real_weights = generated.real_weights
    diagnosis = findings.diagnose_copies(
        indices, generated.originals, reference.copy_index.coverage, reference.get_image_name, reference.load_pictures
    )
    diagnosis |= findings.diagnose_repeats(indices, generated.is_repeat, reference.first_duplicates)

    is_distinct = ~generated.is_repeat  # Repeats are not independent evidence.
    appearance_findings = find_appearance_defects(
        generated.statistics[is_distinct],
        reference.statistics,
        real_weights,
        indices[is_distinct].tolist(),
        native_size=reference.input_sizes.native_size,
        has_same_content=has_same_content,
    )
    diagnosis |= Diagnosis(findings=appearance_findings)

    # Prompts determine the content, so the real images are a baseline for it only if the classes are matched.
    if has_prompts and real_weights is None:
        return diagnosis | findings.diagnose_diversity(indices, generated.features, None, None)
    diagnosis |= findings.diagnose_diversity(indices, generated.features, reference.features, real_weights)
    dropped_clusters = reference.clusters.find_dropped_clusters(generated.features, real_weights)
    return diagnosis | findings.diagnose_dropped_modes(dropped_clusters, reference.indices, reference.load_pictures)


def _build_headline_inputs(generated: GeneratedSet, reference: Reference, detector: ErrorDetector) -> HeadlineInputs:
    def estimate_separation(columns: dict[str, Tensor]) -> Estimate:
        return compare_with_reference(columns, reference).estimate_separation() or Estimate(math.nan)

    settings = [detector.settings.backbone, reference.input_sizes.heatmap]
    return HeadlineInputs(generated.columns, settings, estimate_separation)
