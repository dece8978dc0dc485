"""Compute images' scores and heatmaps from the heads' outputs and a calibration record."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ganeval.images.transforms import Size, iterate_batch_results
from ganeval.images.value_ranges import to_unit_range
from ganeval.models.dinov2 import PatchFeatureExtractor
from ganeval.models.frozen_model import hash_weights
from ganeval.pd.heatmaps import calibrate_heatmaps, upsample_bilateral
from ganeval.pd.linear_probe import LinearProbe
from ganeval.pd.patch_detector.calibration import Calibration
from ganeval.pd.patch_detector.heads import BaseHeads, HeadOutputs, compute_patch_grid, compute_square_size
from ganeval.pd.patch_detector.outliers import OutlierTerm
from ganeval.pd.preprocessing import ImageRecord
from ganeval.runtime.devices import AdaptiveBatchSize
from ganeval.runtime.serialization import hash_json


class WeightedProbe(NamedTuple):
    """A classifier of real against generated images by their mean patch features, as a term of the score's logit."""

    probe: LinearProbe
    weight: float
    offset: float  # The probe's logit at which it adds nothing.

    def compute_score_logits(self, mean_features: Tensor, content_hashes: Tensor | None) -> Tensor:
        logits = self.probe.predict_logits(mean_features, content_hashes) - self.offset
        # A probe may rate noise as real, so it must not lower the score of an out-of-distribution image.
        return self.weight * torch.where(self.probe.is_out_of_distribution(mean_features), logits.relu(), logits)


@dataclass(frozen=True)
class PatchScorer:
    network: PatchFeatureExtractor
    heads: BaseHeads
    calibration: Calibration
    # The adaptation to real images sets the remaining fields.
    flag_threshold: float | None
    offsets: Sequence[float] = (0.0, 0.0, 0.0)  # They are subtracted from `HeadOutputs.stack_scores`.
    probe: WeightedProbe | None = None
    outlier_term: OutlierTerm | None = None

    def hash_model(self) -> int:
        """Identify the heads and the calibration, but not their adaptation."""
        return hash_json([hash_weights(self.heads), self.calibration])

    def get_batch_size(self, input_size: Size) -> int:
        return self.network.get_batch_size(compute_patch_grid(input_size, input_size, self.calibration))

    def predict_batch(self, images: Tensor, input_size: Size) -> tuple[Tensor, HeadOutputs]:
        """Run the heads on images that cover `input_size`: uint8, or differentiable float in [0, 1]."""
        grid = compute_patch_grid((images.shape[2], images.shape[3]), input_size, self.calibration)
        features = self.network(images, grid, self.heads.feature_depths)
        heads = self.heads.to(features.device)  # The network is shared, so another metric may have moved it.
        patch_logits, outputs = heads.forward(features, compute_square_size(input_size), self.calibration)
        blankness = _compute_blankness(images.to(features.device), self.calibration["min_contrast"])
        return patch_logits, outputs._replace(corruption_score=outputs.corruption_score.maximum(blankness))

    def predict_records(self, records: Sequence[ImageRecord]) -> tuple[list[Tensor], HeadOutputs]:
        """Return each image's scaled patch logits, and the heads' outputs, on the CPU. Image shapes may differ."""

        def process_batch(images: Tensor, indices: list[int]) -> list[tuple[Tensor, HeadOutputs]]:
            patch_logits, outputs = self.predict_batch(images, records[indices[0]].input_sizes.detail)
            return [(self._scale_patch_logits(patch_logits, outputs).cpu(), outputs)]

        largest_size = max((record.input_sizes.detail for record in records), key=compute_square_size)
        batch_size = AdaptiveBatchSize(self.get_batch_size(largest_size))
        pixels = [record.detail_pixels for record in records]
        patch_logits: list[Tensor] = []
        output_batches = []
        for batch_logits, batch_outputs in iterate_batch_results(pixels, process_batch, batch_size):
            patch_logits.extend(batch_logits)
            output_batches.append(batch_outputs)
        return patch_logits, HeadOutputs.from_batches(output_batches)

    def _scale_patch_logits(self, patch_logits: Tensor, outputs: HeadOutputs) -> Tensor:
        """Apply the heatmap gain, which is lower the more of an image is corrupted."""
        calibration = self.calibration
        logit_range = (patch_logits.amax((1, 2)) - patch_logits.mean((1, 2))).clamp(min=1e-3)
        gain = (calibration["max_heatmap_logit_range"] / logit_range).clamp(max=calibration["heatmap_gain"])
        gain = gain * (1 - calibration["corruption_gain_reduction"] * outputs.corruption_score.clamp(0, 1))
        return patch_logits * gain[:, None, None]

    def subtract_offsets(self, outputs: HeadOutputs) -> HeadOutputs:
        scores = outputs.stack_scores()
        artifact_logit, degradation_score, corruption_score = (scores - scores.new_tensor(self.offsets)).unbind(1)
        return HeadOutputs(artifact_logit, degradation_score, corruption_score, outputs.mean_features)

    def is_out_of_distribution(self, outputs: HeadOutputs) -> Tensor:
        """Return whether each image is far from the probe's training images. None is if there is no probe."""
        if self.probe is None:
            return torch.zeros(len(outputs.artifact_logit), dtype=torch.bool)
        return self.probe.probe.is_out_of_distribution(outputs.mean_features)

    def compute_scores(self, outputs: HeadOutputs, content_hashes: Tensor | None = None) -> Tensor:
        """Compute each image's PD. With `content_hashes`, the probe's training images get their held-out logits."""
        logits = compute_score_logits(self.subtract_offsets(outputs), self.calibration)
        if self.probe is not None:
            logits = logits + self.probe.compute_score_logits(outputs.mean_features, content_hashes)
        if self.outlier_term is not None:
            logits = logits + self.outlier_term.compute_score_logits(outputs.mean_features, self.calibration)
        return self.calibration["max_score"] * logits.sigmoid()

    def compute_heatmaps(
        self, patch_logits: Tensor, images: Tensor, scores: Tensor, unet_logits: Tensor | None, input_size: Size
    ) -> Tensor:
        """Compute N×H×W heatmaps whose means are `scores`, from the logits that `predict_records` returns."""
        calibration = self.calibration
        logits = upsample_bilateral(patch_logits, images, calibration["colour_bandwidth"])
        logits = (1 - scores[:, None, None]) * logits  # At a high score, most pixels would otherwise saturate.
        if unet_logits is not None:
            fraction = compute_size_ramp(input_size, calibration["unet_sizes"])
            small_weight, large_weight = calibration["unet_weights"]
            unet_weight = small_weight ** (1 - fraction) * large_weight**fraction
            logits = torch.lerp(logits, calibration["unet_gain"] * unet_logits, unet_weight)
        return calibrate_heatmaps(logits, scores)


def compute_global_terms(outputs: HeadOutputs, calibration: Calibration) -> tuple[Tensor, Tensor]:
    """Return the severe degradation and the corruption, which are both 0 for nearly all good images."""
    severe_degradation = (outputs.degradation_score - calibration["severe_degradation"]).relu()
    return severe_degradation, outputs.corruption_score.clamp(0, 1) ** calibration["corruption_exponent"]


def compute_score_logits(outputs: HeadOutputs, calibration: Calibration) -> Tensor:
    """Return logits whose sigmoid, multiplied by `max_score`, is each image's PD."""
    # Softplus suppresses differences between low logits, which are mostly noise.
    limit = calibration["max_artifact_logit"]
    artifact_evidence = limit * torch.tanh(F.softplus(outputs.artifact_logit) / limit)
    severe_degradation, corruption = compute_global_terms(outputs, calibration)
    return (
        calibration["base_logit"]
        + calibration["artifact_weight"] * artifact_evidence
        + calibration["degradation_weight"] * outputs.degradation_score
        + calibration["severe_degradation_weight"] * severe_degradation
        + calibration["corruption_weight"] * corruption
    )


def _compute_blankness(images: Tensor, min_contrast: float) -> Tensor:
    """Return 1 for an image of one colour, which the heads may miss, and a negative value for an ordinary one."""
    images = to_unit_range(images)
    deviation = (images - images.mean((2, 3), keepdim=True)).abs().mean((1, 2, 3))
    return 1 - deviation / min_contrast


def compute_ramp(value: float, bounds: Sequence[float]) -> float:
    """Return 0 at the first bound and 1 at the second, clamped to [0, 1]."""
    zero_at, one_at = bounds
    return min(1.0, max(0.0, (value - zero_at) / (one_at - zero_at)))


def compute_size_ramp(size: Size, bounds: Sequence[float]) -> float:
    return compute_ramp(math.log(compute_square_size(size)), [math.log(bound) for bound in bounds])
