"""Fit the pretrained detector's calibration record on held-out predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn import functional as F

from ganeval.pd.heatmaps import calibrate_heatmaps
from ganeval.pd.patch_detector.calibration import INITIAL_CALIBRATION, Calibration
from ganeval.pd.patch_detector.heads import HeadOutputs, ScaleHeads
from ganeval.pd.patch_detector.scoring import compute_global_terms, compute_score_logits
from ganeval.pd.patch_detector.training_data import PatchSet, View

PREDICTION_BATCH_SIZE = 32
DEGRADED_TARGET = 0.5  # A collage's PD, as in the paper: the fraction of its pixels that are foreign.
CORRUPTED_TARGET = 0.7
MIN_THRESHOLD_QUANTILE = 0.1
MASK_LEVELS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


class HeldOutPredictions(NamedTuple):
    patch_logits: Tensor
    outputs: HeadOutputs


def predict_held_out(fold_heads: Sequence[ScaleHeads], patches: PatchSet) -> HeldOutPredictions:
    """Predict each image with the heads that were trained without its fold."""
    predictions = []
    for fold, heads in enumerate(fold_heads):
        for indices in (patches.folds == fold).nonzero()[:, 0].split(PREDICTION_BATCH_SIZE):
            predictions.append(heads.forward(patches.features[indices].float(), INITIAL_CALIBRATION))
    original_order = patches.folds.argsort(stable=True).argsort()
    patch_logits = torch.cat([logits for logits, _ in predictions])
    outputs = HeadOutputs.from_batches([outputs for _, outputs in predictions])
    return HeldOutPredictions(patch_logits[original_order], HeadOutputs(*(field[original_order] for field in outputs)))


def compute_scores(outputs: HeadOutputs, calibration: Calibration) -> Tensor:
    return calibration["max_score"] * compute_score_logits(outputs, calibration).sigmoid()


def compute_photo_medians(fold_heads: Sequence[ScaleHeads], view: View) -> Tensor:
    return predict_held_out(fold_heads, view.photos).outputs.stack_scores().median(0).values


def fit_calibration(fold_heads: Sequence[ScaleHeads], view: View) -> Calibration:
    """Fit the score's weights and the decisions' thresholds, on a view without augmentation."""
    annotated, photos, synthetic, degraded, corrupted = (predict_held_out(fold_heads, patches) for patches in view)
    calibration = INITIAL_CALIBRATION.copy()
    # The boxes are omitted. They are much larger than their artifacts, and would raise the score of every clean image.
    local_sets = [
        (photos.outputs, view.photos.coverage.mean((1, 2))),
        (synthetic.outputs, view.synthetic.coverage.nanmean((1, 2))),
    ]
    _fit_local_weights(calibration, local_sets)
    _fit_global_weights(calibration, degraded.outputs, corrupted.outputs)

    photo_scores = compute_scores(photos.outputs, calibration)
    calibration["flag_threshold"] = _round_value(photo_scores.quantile(1 - calibration["false_positive_rate"]))
    calibration["min_flag_threshold"] = _round_value(photo_scores.quantile(MIN_THRESHOLD_QUANTILE))
    calibration["photo_logit_median"] = _round_value(photos.outputs.artifact_logit.median())
    calibration["photo_logit_std"] = _round_value(photos.outputs.artifact_logit.std())

    has_boxes = view.annotated.coverage.amax((1, 2)) > 0
    coverage = view.annotated.coverage[has_boxes]
    patch_logits = annotated.patch_logits[has_boxes]
    scores = compute_scores(annotated.outputs, calibration)[has_boxes]
    heatmaps = calibrate_heatmaps(calibration["heatmap_gain"] * patch_logits, scores)
    calibration["mask_level"] = max(MASK_LEVELS, key=lambda level: _compute_mean_iou(heatmaps, level, coverage))
    return calibration


def _fit_local_weights(calibration: Calibration, outputs_and_targets: Sequence[tuple[HeadOutputs, Tensor]]) -> None:
    """Regress PD to the fraction of each image that artifacts cover. Every set has the same total weight."""

    def set_weights(base_logit: float, artifact_weight: float) -> None:
        calibration["base_logit"] = _round_value(base_logit)
        calibration["artifact_weight"] = _round_value(artifact_weight)

    def compute_loss(weights: Sequence[float]) -> float:
        set_weights(*weights)
        loss = 0.0
        for outputs, targets in outputs_and_targets:
            is_known = targets.isfinite()
            loss += float(F.binary_cross_entropy(compute_scores(outputs, calibration)[is_known], targets[is_known]))
        return loss

    set_weights(*minimize(compute_loss, [-3.0, 0.5], method="Nelder-Mead").x)


def _fit_global_weights(calibration: Calibration, degraded: HeadOutputs, corrupted: HeadOutputs) -> None:
    """Regress the logits to their targets, with the local weights fixed.

    In a joint fit, the degraded images that the global heads miss would raise every image's score.
    """
    outputs = HeadOutputs.from_batches([degraded, corrupted])
    targets = torch.full_like(outputs.degradation_score, CORRUPTED_TARGET)
    targets[: len(degraded.degradation_score)] = DEGRADED_TARGET
    residuals = (targets / calibration["max_score"]).logit() - compute_score_logits(outputs, calibration)
    terms = torch.stack(compute_global_terms(outputs, calibration), 1)
    severe_degradation_weight, corruption_weight = torch.linalg.lstsq(terms, residuals[:, None]).solution[:, 0]
    calibration["severe_degradation_weight"] = _round_value(severe_degradation_weight)
    calibration["corruption_weight"] = _round_value(corruption_weight)


def _compute_mean_iou(heatmaps: Tensor, mask_level: float, coverage: Tensor) -> float:
    masks = (heatmaps >= mask_level * heatmaps.amax((1, 2), keepdim=True)).float()
    intersection = (masks * coverage).sum((1, 2))
    union = masks.sum((1, 2)) + coverage.sum((1, 2)) - intersection
    return float((intersection / union).mean())


def _round_value(value: Tensor | float) -> float:
    return round(float(value), 4)
