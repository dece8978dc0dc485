"""Adapt the pretrained scorer to the domain of the user's real images, in closed form and without random numbers."""

from collections import Counter
from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn import functional as F

from ganeval.images.transforms import Size
from ganeval.pd.linear_probe import MIN_REAL_COUNT_FOR_PROBE, FeatureSet, compute_separation, fit_probe
from ganeval.pd.patch_detector.calibration import Calibration
from ganeval.pd.patch_detector.heads import HeadOutputs, compute_patch_grid
from ganeval.pd.patch_detector.outliers import OutlierTerm, fit_outlier_term
from ganeval.pd.patch_detector.scoring import PatchScorer, WeightedProbe, compute_ramp, compute_size_ramp
from ganeval.pd.reference import Reference
from ganeval.runtime import cache

REAL_OUTPUTS_VERSION = 1  # Part of the cache key. Increment it when `PatchScorer.predict_batch` changes.
REAL_PATCH_BUDGET = 96 * 256  # The time is proportional to the patch count. At 224 px this is 96 images.
MAX_REAL_COUNT = 400
MIN_REAL_COUNT_PER_CLASS = 8
MIN_REAL_COUNT_FOR_THRESHOLD = 32  # With fewer, the quantile depends on only a few images.
MIN_PROBE_SAMPLE_COUNT = 16


@dataclass(frozen=True)
class Adaptation:
    """A scorer that is adapted to a subset of the real images, and the heads' outputs on that subset."""

    scorer: PatchScorer
    input_size: Size
    rows: list[int]  # In the `Reference`.
    outputs: HeadOutputs
    feature_set: FeatureSet
    outlier_term: OutlierTerm | None

    def adapt_to_samples(self, generated: FeatureSet, generated_outputs: HeadOutputs) -> PatchScorer:
        """Return the scorer with the terms that are fitted on these samples, which only small images get."""
        if len(generated.features) < MIN_PROBE_SAMPLE_COUNT:
            return self.scorer
        probe = self._fit_weighted_probe(generated, generated_outputs)
        outlier_term = self.outlier_term.tolerate_median(generated.features) if self.outlier_term else None
        scorer = replace(self.scorer, probe=probe, outlier_term=outlier_term)
        return _calibrate_flag_threshold(scorer, self.outputs, self.feature_set.content_hashes)

    def _fit_weighted_probe(self, generated: FeatureSet, generated_outputs: HeadOutputs) -> WeightedProbe | None:
        """Return None unless a probe helps."""
        if len(self.rows) < MIN_REAL_COUNT_FOR_PROBE:
            return None
        calibration = self.scorer.calibration
        max_weight = calibration["probe_weight"] * compute_size_ramp(self.input_size, calibration["probe_size_range"])
        quality = _compute_quality_z_score(generated_outputs, self.outputs)
        weight = max_weight * compute_ramp(quality, calibration["probe_quality_range"])
        if not weight:
            return None

        real = self.feature_set
        probe = fit_probe(real, generated)
        real_logits = probe.predict_held_out_logits(real.features, real.folds)
        logits = probe.predict_held_out_logits(generated.features, generated.folds)
        weight *= compute_ramp(compute_separation(real_logits, logits).value, calibration["probe_separation_range"])
        if not weight:
            return None

        min_offset = float(logits.mean()) - calibration["max_probe_contribution"] / max_weight
        offset = max(float(real_logits.mean()), min_offset)
        return WeightedProbe(probe, weight, offset)


def adapt_scorer(scorer: PatchScorer, reference: Reference) -> Adaptation:
    """Make the outputs relative to those of typical real images, and set the threshold from those images' scores."""
    size = reference.input_sizes.detail
    calibration = scorer.calibration
    rows = _select_rows(reference, calibration)
    content_hashes = reference.content_hashes[rows]
    outputs = _load_real_outputs(scorer, reference, rows)

    offsets = _compute_offsets(outputs, calibration)
    scorer = PatchScorer(scorer.network, scorer.heads, calibration, calibration["flag_threshold"], offsets)
    scorer = _calibrate_flag_threshold(scorer, outputs, content_hashes)

    feature_set = FeatureSet(outputs.mean_features, content_hashes, reference.folds[rows], is_generated=False)
    outlier_weight = calibration["outlier_weight"] * compute_size_ramp(size, calibration["probe_size_range"])
    outlier_term = fit_outlier_term(outputs.mean_features, outlier_weight, calibration)
    return Adaptation(scorer, size, rows, outputs, feature_set, outlier_term)


def _compute_offsets(real_outputs: HeadOutputs, calibration: Calibration) -> list[float]:
    """Return the amounts by which to lower the heads' outputs.

    Only the artifact logit may be raised. In a simple domain, even clear artifacts have lower logits than photos do.
    """
    # The shift is shrunk by its standard error, so that a few photos do not change the scale by chance.
    standard_error = calibration["photo_logit_std"] / len(real_outputs.artifact_logit) ** 0.5
    artifact_shift = real_outputs.artifact_logit.median() - calibration["photo_logit_median"]
    quantile = calibration["tolerated_quantile"]
    degradation_excess = real_outputs.degradation_score.quantile(quantile) - calibration["severe_degradation"]
    corruption_excess = real_outputs.corruption_score.quantile(quantile)
    offsets = [F.softshrink(artifact_shift, standard_error), degradation_excess.relu(), corruption_excess.relu()]
    return list(map(float, offsets))


def _calibrate_flag_threshold(scorer: PatchScorer, real_outputs: HeadOutputs, content_hashes: Tensor) -> PatchScorer:
    if len(content_hashes) < MIN_REAL_COUNT_FOR_THRESHOLD:
        return scorer
    scores = scorer.compute_scores(real_outputs, content_hashes)
    threshold = float(scores.quantile(1 - scorer.calibration["false_positive_rate"]))
    return replace(scorer, flag_threshold=max(threshold, scorer.calibration["min_flag_threshold"]))


def _compute_quality_z_score(outputs: HeadOutputs, real_outputs: HeadOutputs) -> float:
    """Return how far the mean artifact and degradation outputs are below the real images', in standard deviations."""
    scores = outputs.stack_scores()[:, :2]
    real_scores = real_outputs.stack_scores()[:, :2]
    margins = (real_scores.mean(0) - scores.mean(0)) / real_scores.std(0).clamp(min=1e-3)
    return float(margins.mean())


def _select_rows(reference: Reference, calibration: Calibration) -> list[int]:
    """Select real images without duplicates, and with the classes interleaved."""
    # Sorting by content makes the result independent of the files' order.
    rows = [row for row in reference.content_hashes.argsort().tolist() if reference.first_duplicates[row] == row]
    class_sizes = Counter(reference.labels)
    rank_in_class = {}
    class_counts = Counter[str | None]()
    for row in rows:
        label = reference.labels[row]
        if class_sizes[label] == 1:  # A unique label is a caption, not a class.
            label = None
        rank_in_class[row] = class_counts[label]
        class_counts[label] += 1
    rows.sort(key=rank_in_class.__getitem__)

    size = reference.input_sizes.detail
    row_count, column_count = compute_patch_grid(size, size, calibration)
    count = max(REAL_PATCH_BUDGET // (row_count * column_count), MIN_REAL_COUNT_FOR_THRESHOLD)
    count = max(count, MIN_REAL_COUNT_PER_CLASS * len(class_counts))
    return rows[: min(count, MAX_REAL_COUNT)]


def _load_real_outputs(scorer: PatchScorer, reference: Reference, rows: list[int]) -> HeadOutputs:
    """Run the heads on real images, or load their outputs from the disk cache."""
    size = reference.input_sizes.detail
    model_key = [scorer.network.fingerprint, scorer.hash_model()]
    cache_key = ["patch outputs", REAL_OUTPUTS_VERSION, model_key, size, reference.content_hashes[rows].tolist()]
    entry = cache.load_entry(cache_key)
    if entry is None:
        batches = reference.load_crops(rows, size).split(scorer.get_batch_size(size))
        outputs = HeadOutputs.from_batches([scorer.predict_batch(batch, size)[1] for batch in batches])
        entry = {"scores": outputs.stack_scores(), "features": outputs.mean_features}
        cache.save_entry(cache_key, entry)
        cache.evict_entries()
    artifact_logit, degradation_score, corruption_score = entry["scores"].unbind(1)
    return HeadOutputs(artifact_logit, degradation_score, corruption_score, entry["features"])
