"""Diagnose why the samples differ from the real images. Each function returns findings and their evidence.

`indices` is always the sample index of each row of the other arguments. Diverged samples are not included.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ganeval.pd.diagnostics.mode_coverage import (
    MAX_DIVERSITY_SAMPLES,
    DroppedCluster,
    compute_neighbour_distances,
    select_random_subset,
)
from ganeval.results import Estimate, Finding, Picture
from ganeval.stats.significance import (
    SIGNIFICANT_Z,
    compute_wilson_interval,
    is_significantly_above,
    is_significantly_rarer,
)

# Real data contains near-duplicates, so up to 3% of a perfect generator's samples are copies or repeats.
BASELINE_DUPLICATE_RATE = 0.03
MIN_COPY_RATE = 0.1
MIN_REPEAT_RATE = 0.2
MIN_COUNT_FOR_TEST = 32  # With fewer samples there is no significance test, and any two duplicates suffice.
LOW_DIVERSITY_RATIO = 0.8  # Relative to the real images. Subsets of their classes stay above this.
COLLAPSED_DIVERSITY_RATIO = 0.5
MIN_ARTIFACT_RATE = 0.25
MIN_ARTIFACT_LOGIT = 1.0  # The margin above 0 excludes imperceptible noise on images that otherwise have none.
LARGE_SEPARATION = 4.0  # Above that of a small GAN that has converged.
MAX_SHOWN_ORIGINALS = 96
MAX_SHOWN_CLUSTERS = 3
MAX_IMAGES_PER_CLUSTER = 8

PictureLoader = Callable[[Sequence[int]], list[Picture]]  # Loads real images by their source indices.


@dataclass(frozen=True)
class Diagnosis:
    scalars: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    pictures: dict[str, list[Picture]] = field(default_factory=dict)
    values: dict[str, dict[int, Any]] = field(default_factory=dict)  # By key, and then by sample index.
    notes: list[str] = field(default_factory=list)

    def __or__(self, other: "Diagnosis") -> "Diagnosis":
        return Diagnosis(
            self.scalars | other.scalars,
            self.findings + other.findings,
            self.pictures | other.pictures,
            self.values | other.values,
            self.notes + other.notes,
        )


def _exceeds_baseline(duplicate_count: int, sample_count: int, baseline_rate: float) -> bool:
    if sample_count < MIN_COUNT_FOR_TEST:
        return duplicate_count >= min(2, sample_count)
    return is_significantly_above(duplicate_count, sample_count, baseline_rate)


def diagnose_copies(
    indices: Tensor,
    originals: Sequence[int | None],
    coverage: float,
    get_real_name: Callable[[int], str],
    load_real_pictures: PictureLoader,
) -> Diagnosis:
    """Report samples that copy real images. `coverage` is the fraction of the real images that was searched."""
    pairs = zip(indices.tolist(), originals, strict=True)
    original_by_copy = {index: original for index, original in pairs if original is not None}
    copy_count = len(original_by_copy)
    sample_count = len(indices)
    copy_rate = min(1, copy_count / sample_count / coverage)
    scalars = {"copied": copy_rate}
    notes = []
    evidence = f"{copy_count} of {sample_count} samples are copies of real images"
    if coverage < 1:
        low, high = (min(1, bound / coverage) for bound in compute_wilson_interval(copy_count, sample_count))
        scalars |= {"copied_low": low, "copied_high": high, "indexed": coverage}
        estimate = f"an estimated {copy_rate:.0%} (95% interval {low:.0%} to {high:.0%})"
        evidence = f"Based on {coverage:.0%} of the real images, {estimate} of the samples are copies"
        notes.append(
            f"The copy search covered {coverage:.0%} of the real images, so the copy rate is {estimate}. "
            "Each evaluation indexes more of them."
        )
    if not original_by_copy:
        return Diagnosis(scalars, notes=notes)

    findings = []
    if copy_rate >= MIN_COPY_RATE and _exceeds_baseline(copy_count, sample_count, BASELINE_DUPLICATE_RATE * coverage):
        text = f"{evidence}: the generator is memorising. Stop earlier, or add data or augmentation."
        findings.append(Finding("copies", text, list(original_by_copy), pictures="originals", disqualifies=True))
    pictures = _load_original_pictures(original_by_copy, load_real_pictures)
    names = {index: get_real_name(original) for index, original in original_by_copy.items()}
    return Diagnosis(scalars, findings, {"originals": pictures}, {"original": names}, notes)


def _load_original_pictures(original_by_copy: dict[int, int], load_real_pictures: PictureLoader) -> list[Picture]:
    """Load the original of each copy. The first copy of every original precedes any second one."""
    first_copy_by_original = {original: index for index, original in reversed(original_by_copy.items())}
    first_copies = set(first_copy_by_original.values())
    shown_copies = sorted(original_by_copy, key=lambda index: index not in first_copies)[:MAX_SHOWN_ORIGINALS]
    pictures = load_real_pictures([original_by_copy[index] for index in shown_copies])
    return [replace(picture, beside=index) for index, picture in zip(shown_copies, pictures, strict=True)]


def diagnose_repeats(indices: Tensor, is_repeat: Tensor, real_first_duplicates: Tensor) -> Diagnosis:
    repeats = indices[is_repeat].tolist()
    sample_count = len(indices)
    repeat_rate = len(repeats) / sample_count
    # Simple drawings resemble each other, and then an equal number of real images has repeats too.
    real_first_duplicates = real_first_duplicates[:sample_count]
    is_real_repeat = real_first_duplicates != torch.arange(len(real_first_duplicates))
    baseline_rate = min(0.99, BASELINE_DUPLICATE_RATE + float(is_real_repeat.float().mean()))

    findings = []
    if repeat_rate >= MIN_REPEAT_RATE and _exceeds_baseline(len(repeats), sample_count, baseline_rate):
        text = (
            f"The {sample_count} samples contain only {sample_count - len(repeats)} distinct images: the generator is "
            "collapsing. Check that each sample has independent noise, or resume from an earlier checkpoint with a "
            "lower learning rate."
        )
        findings.append(Finding("repeats", text, repeats, disqualifies=True))
    return Diagnosis({"repeated": repeat_rate}, findings)


def diagnose_diversity(
    indices: Tensor, features: Tensor, real_features: Tensor | None, real_weights: Tensor | None
) -> Diagnosis:
    """Compute the mean nearest-neighbour distance, and compare it with that of `real_features`, if they are given."""
    if len(indices) < 2:
        return Diagnosis()
    rows = select_random_subset(len(indices), MAX_DIVERSITY_SAMPLES)
    scalars = {"variety": float(compute_neighbour_distances(features[rows]).mean())}
    if real_features is None:
        return Diagnosis(scalars)
    real_rows = _sample_real_rows(len(rows), len(real_features), real_weights)
    if len(real_rows) < MIN_COUNT_FOR_TEST:
        return Diagnosis(scalars)

    real_distances = compute_neighbour_distances(real_features[real_rows])
    if len(real_rows) == len(rows):
        scalars["real_variety"] = float(real_distances.mean())
    rows = rows[: len(real_rows)]
    distances = compute_neighbour_distances(features[rows])
    ratio = float(distances.mean() / real_distances.mean())
    # The variance is doubled, since two images are often each other's nearest neighbour.
    standard_error = math.sqrt(2 * (distances.var() + real_distances.var()) / len(rows))

    findings = []
    if ratio < LOW_DIVERSITY_RATIO and real_distances.mean() - distances.mean() > SIGNIFICANT_Z * standard_error:
        text = (
            f"The samples are too similar: their mean nearest-neighbour distance is {ratio:.0%} of the real images'. "
            "Check for truncated or rescaled noise and strong guidance, or train a larger model for longer."
        )
        most_similar = indices[rows[distances.argsort(stable=True)[: len(rows) // 2]]].tolist()
        findings.append(Finding("low variety", text, most_similar, disqualifies=ratio < COLLAPSED_DIVERSITY_RATIO))
    return Diagnosis(scalars, findings)


def _sample_real_rows(max_count: int, real_count: int, weights: Tensor | None) -> Tensor:
    """Sample up to `max_count` real images, with about the samples' class frequencies if there are `weights`."""
    if weights is None:
        return torch.arange(min(max_count, real_count))  # The rows are in random order.
    rng = torch.Generator().manual_seed(0)
    return weights.multinomial(min(max_count, int(weights.count_nonzero())), generator=rng)


def diagnose_dropped_modes(
    clusters: Sequence[DroppedCluster], real_indices: Sequence[int], load_real_pictures: PictureLoader
) -> Diagnosis:
    """Report clusters of real images that the samples lack. `real_indices` maps their members to source indices."""
    if not clusters:
        return Diagnosis()
    pictures = []
    for number, cluster in enumerate(clusters[:MAX_SHOWN_CLUSTERS], 1):
        member_indices = [real_indices[row] for row in cluster.member_indices[:MAX_IMAGES_PER_CLUSTER]]
        caption = (
            f"Cluster {number}: {cluster.real_fraction:.0%} of real images, {cluster.sample_fraction:.0%} of samples"
        )
        pictures += [replace(picture, caption=caption) for picture in load_real_pictures(member_indices)]

    cluster_count = "one cluster" if len(clusters) == 1 else f"{len(clusters)} clusters"
    real_fraction = sum(cluster.real_fraction for cluster in clusters)
    generated_fraction = sum(cluster.sample_fraction for cluster in clusters)
    text = (
        f"The generator rarely produces images from {cluster_count}: {real_fraction:.0%} of the real images, but "
        f"{generated_fraction:.0%} of the samples. Check that its training data has them, then try larger batches, "
        "class labels or a larger model."
    )
    return Diagnosis(findings=[Finding("dropped modes", text, [], pictures="dropped")], pictures={"dropped": pictures})


def diagnose_local_artifacts(indices: Tensor, artifact_logits: Tensor, real_artifact_logits: Tensor) -> Diagnosis:
    """Report samples with an artifact logit that few real images reach."""
    sample_count = len(artifact_logits)
    real_count = len(real_artifact_logits)
    if not real_count:
        return Diagnosis()
    threshold = max(MIN_ARTIFACT_LOGIT, float(real_artifact_logits.quantile(0.9)))
    artifact_count = int((artifact_logits > threshold).sum())
    real_artifact_count = int((real_artifact_logits > threshold).sum())
    artifact_rate = artifact_count / sample_count
    if artifact_rate < MIN_ARTIFACT_RATE:
        return Diagnosis()
    if not is_significantly_rarer(real_artifact_count, real_count, artifact_count, sample_count):
        return Diagnosis()

    text = (
        f"{artifact_rate:.0%} of the samples have a local artifact, against {real_artifact_count / real_count:.0%} of "
        "real images. Their heatmaps show where. Train for longer, sample from EMA weights, or filter them with "
        "keep_best or `ganeval filter`."
    )
    worst_rows = artifact_logits.argsort(descending=True, stable=True)[:artifact_count]
    return Diagnosis(findings=[Finding("local flaws", text, indices[worst_rows].tolist(), show_heatmaps=True)])


def diagnose_unexplained_separation(separation: Estimate, indices: Tensor, scores: Tensor) -> Diagnosis:
    """Report a large separation. Call this only if no other check has a finding."""
    if separation.low < LARGE_SEPARATION:
        return Diagnosis()
    text = (
        f"The samples are far from the real images, with a separation of {separation.value:.1f}, but no check "
        "identifies the cause. Compare them side by side, and check that both sets have the same subjects, cropping "
        "and preprocessing. If they do, train for longer."
    )
    worst_indices = indices[scores.argsort(descending=True, stable=True)].tolist()
    return Diagnosis(findings=[Finding("unexplained difference", text, worst_indices)])


def summarise_likeness(indices: Tensor, scores: Sequence[float]) -> Diagnosis:
    score_by_index = dict(zip(indices.tolist(), scores, strict=True))
    return Diagnosis({"likeness": sum(scores) / len(scores)}, values={"likeness": score_by_index})
