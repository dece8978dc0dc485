"""Compare generated images with the real ones: find duplicates, assign folds and fit the linear probe."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ganeval.pd.diagnostics.duplicate_search import find_first_duplicates, find_first_match
from ganeval.pd.linear_probe import FOLD_COUNT, FeatureSet, LinearProbe, compute_separation, fit_probe
from ganeval.pd.preprocessing import ImageRecord, stack_records
from ganeval.pd.reference import Reference, get_class_label
from ganeval.results import Estimate
from ganeval.runtime.serialization import hash_bytes, hash_json
from ganeval.samples import Sample


@dataclass(frozen=True)
class GeneratedSet:
    """Generated images in relation to a `Reference`. It holds no pixels, so earlier evaluations can be scored again."""

    columns: dict[str, Tensor]  # From `build_columns`.
    is_repeat: Tensor  # Whether each image is a near-duplicate of an earlier one.
    originals: list[int | None]  # The source index of the real image that each one copies.
    folds: Tensor
    repeat_penalties: Tensor  # These are added to the logits.
    real_feature_set: FeatureSet | None  # This and `probe` are None if there are too few real images.
    probe: LinearProbe | None

    @property
    def features(self) -> Tensor:
        return self.columns["features"]

    @property
    def statistics(self) -> Tensor:
        return self.columns["traits"]

    @property
    def real_weights(self) -> Tensor | None:
        """The real images' weights that match the class frequencies, or None if the classes are not matched."""
        return self.real_feature_set.weights if self.real_feature_set else None

    def estimate_separation(self, diverged_count: int = 0) -> Estimate | None:
        """Compute the separation, or return None if there are too few images."""
        real = self.real_feature_set
        if self.probe is None or real is None or len(self.folds) + diverged_count < 2:
            return None
        real_logits = self.probe.predict_held_out_logits(real.features, real.folds)
        logits = self.probe.predict_held_out_logits(self.features, self.folds)
        return compute_separation(real_logits, logits, self.repeat_penalties, diverged_count, real.weights)


def build_columns(samples: Sequence[Sample], records: Sequence[ImageRecord], *, is_live: bool) -> dict[str, Tensor]:
    """Stack the inputs of `compare_with_reference`. Callback checkpoints store them under these keys."""
    columns = stack_records(records)
    columns["label_hashes"] = torch.tensor([hash_json(get_class_label(sample.prompt)) for sample in samples])
    if is_live:  # A seed keeps its fold for the whole run, although its image changes.
        columns["fold_keys"] = torch.tensor([hash_bytes(b"%d" % sample.index) for sample in samples])
    else:
        columns["fold_keys"] = columns["keys"].clone()
    return columns


def compare_with_reference(columns: dict[str, Tensor], reference: Reference) -> GeneratedSet:
    first_duplicates = find_first_duplicates(columns["fingerprints"])
    is_repeat = first_duplicates != torch.arange(len(first_duplicates))
    originals, related_indices = _find_related_real_images(columns, reference)

    real_rows = _find_real_rows(related_indices, columns["fingerprints"], first_duplicates, reference)
    has_real_row = real_rows >= 0
    folds = torch.where(has_real_row, reference.folds[real_rows], columns["fold_keys"][first_duplicates] % FOLD_COUNT)

    # An image that occurs k times as often as among the real images has k times the likelihood: log k in its logit.
    generated_counts = first_duplicates.bincount()[first_duplicates]
    real_counts = reference.first_duplicates.bincount()[reference.first_duplicates[real_rows]]
    real_counts = torch.where(has_real_row, real_counts, 1)
    repeat_penalties = (generated_counts / real_counts).log().clamp(min=0)

    real_label_by_hash = {hash_json(label): label for label in set(reference.labels)}
    labels = [real_label_by_hash.get(label_hash) for label_hash in columns["label_hashes"].tolist()]
    real_feature_set = reference.match_class_frequencies(labels)
    probe = None
    if real_feature_set:
        feature_set = FeatureSet(columns["features"], columns["keys"], folds, is_generated=True)
        probe = fit_probe(real_feature_set, feature_set, reference.invariance_penalty)
    return GeneratedSet(columns, is_repeat, originals, folds, repeat_penalties, real_feature_set, probe)


def _find_related_real_images(
    columns: dict[str, Tensor], reference: Reference
) -> tuple[list[int | None], list[int | None]]:
    """Return the source index of the real image that each sample copies, and of the one that it resembles."""
    device = reference.backbone.device
    matches = reference.copy_index.find_originals(columns["thumbnails"], device)
    if "paired_thumbnails" not in columns:
        return matches, matches

    # An image-to-image generator is meant to reproduce its own target.
    counterparts = reference.copy_index.find_originals(columns["paired_thumbnails"], device)
    pairs = list(zip(matches, counterparts, strict=True))
    originals = [None if match == counterpart else match for match, counterpart in pairs]
    return originals, [counterpart if match is None else match for match, counterpart in pairs]


def _find_real_rows(
    related_indices: list[int | None], fingerprints: Tensor, first_duplicates: Tensor, reference: Reference
) -> Tensor:
    """Return the row of the real image whose fold each sample must have, or -1."""
    row_by_index: dict[int | None, int] = {index: row for row, index in enumerate(reference.indices)}
    rows = torch.tensor([row_by_index.get(index, -1) for index in related_indices])
    # A near-duplicate counts like a copy, and a repeat of a copy has the same original.
    rows = torch.where(rows >= 0, rows, find_first_match(fingerprints, reference.fingerprints))
    return torch.where(rows >= 0, rows, rows[first_duplicates])
