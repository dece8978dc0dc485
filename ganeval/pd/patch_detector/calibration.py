"""The calibration record: every constant that turns patch features into scores, heatmaps and decisions.

Detector files and reports store it, so retuning a constant never changes a saved detector's scores.
"""

import json
from typing import TypedDict, cast

import torch
from torch import Tensor

CALIBRATION_VERSION = 3  # It identifies the heads' architecture and the formulas. Version 2 is that of format 2.


class _CommonCalibration(TypedDict):
    """The values that the detectors of all formats have."""

    version: int

    # Small images are enlarged, since a patch is 14 px. The patch count of a side grows with this power of the size.
    grid_size_at_32_px: float
    grid_size_exponent: float

    # The score. See `compute_score_logits`.
    max_score: float  # It is below a diverged sample's 1, so that even the worst heatmap has contrast.
    base_logit: float
    artifact_weight: float
    max_artifact_logit: float  # One artifact, however clear, does not make the whole image an error.
    degradation_weight: float
    severe_degradation: float  # A degradation score's excess over this has an additional weight.
    severe_degradation_weight: float
    corruption_weight: float
    corruption_exponent: float
    min_contrast: float  # An image whose mean absolute deviation is lower, in [0, 1], counts as corrupted.

    # The heatmap.
    heatmap_gain: float
    corruption_gain_reduction: float
    max_heatmap_logit_range: float  # From the mean logit to the maximum. A wider range would saturate the maximum.
    colour_bandwidth: float  # In upsampling, a patch has little weight at a pixel whose colour differs by more.
    unet_gain: float
    unet_sizes: list[float]  # After `fit`, the U-Nets' weight is interpolated geometrically between these image sizes.
    unet_weights: list[float]
    mask_level: float  # A mask has the pixels that reach this fraction of the heatmap's maximum.


class Calibration(_CommonCalibration, total=False):
    """The keys are stored. docs/model_card.md says which values are fitted, and which are set by hand.

    A record of the current version has every key. Format 2's detector is frozen, and needs none of the following.
    """

    # The heads' outputs. See `ScaleHeads`.
    max_small_size: float  # Up to this image size, the heads that were trained at 32 and 64 px apply.
    top_patch_fraction: float  # An image's logit for annotated artifacts is the mean over this fraction of its patches.
    # The synthetic head's maximum is noise on most generated images, so this map lets only a high one affect the score.
    synthetic_gain: float
    synthetic_bias: float

    # The decision.
    false_positive_rate: float  # The fraction of real images that are flagged.
    flag_threshold: float  # The PD that gives that rate on the training photos.
    min_flag_threshold: float  # Real images that all score alike must not make imperceptible changes flagged.

    # The adaptation to real images.
    photo_logit_median: float  # This and the next describe the artifact logits of the training photos.
    photo_logit_std: float
    tolerated_quantile: float  # This fraction of the real images gets no severe degradation and no corruption.
    probe_weight: float
    max_probe_contribution: float  # To the samples' mean logit. A probe can be certain of an imperceptible difference.
    # Each range gives the value at which the probe has no weight, and the one at which it has its full weight.
    probe_size_range: list[float]  # Only small images need the probe, since they have no parts to localise.
    probe_separation_range: list[float]  # A probe with a low d′ has fitted noise.
    # In standard deviations below the real images' outputs. A good generator's probe detects only over-represented
    # content, and rates the generator's failures as the most real.
    probe_quality_range: list[float]
    # See `OutlierTerm`. Its weight follows `probe_size_range` too.
    subspace_rank: int
    outlier_weight: float
    max_outlier_contribution: float


# The values that `fit_calibration` does not replace are set by hand.
INITIAL_CALIBRATION = Calibration(
    version=CALIBRATION_VERSION,
    grid_size_at_32_px=5,
    grid_size_exponent=0.6,
    max_small_size=90,
    top_patch_fraction=0.05,
    synthetic_gain=1.5,
    synthetic_bias=-2.0,
    max_score=0.8,
    base_logit=0.0,
    artifact_weight=0.0,
    max_artifact_logit=5.5,
    degradation_weight=0.0,  # Below `severe_degradation`, the score is noise on good images.
    severe_degradation=0.3,
    severe_degradation_weight=0.0,
    corruption_weight=0.0,
    corruption_exponent=1.0,
    min_contrast=0.01,
    heatmap_gain=1.5,
    corruption_gain_reduction=0.6,
    max_heatmap_logit_range=7.0,
    colour_bandwidth=0.15,
    unet_gain=1.5,
    unet_sizes=[32, 128],
    unet_weights=[0.95, 0.3],
    false_positive_rate=0.25,
    flag_threshold=0.0,
    min_flag_threshold=0.0,
    mask_level=0.5,
    photo_logit_median=0.0,
    photo_logit_std=0.0,
    tolerated_quantile=0.95,
    probe_weight=2.9,
    max_probe_contribution=1.5,
    probe_size_range=[90, 32],
    probe_separation_range=[0.4, 0.8],
    probe_quality_range=[0.7, 0.35],
    subspace_rank=48,
    outlier_weight=8.0,
    max_outlier_contribution=2.0,
)


def encode_calibration(calibration: Calibration) -> Tensor:
    """Return the record as JSON in a uint8 tensor, since a metric's state holds only tensors."""
    return torch.tensor(list(json.dumps(calibration, sort_keys=True).encode()), dtype=torch.uint8)


def decode_calibration(encoded: Tensor) -> Calibration:
    calibration = json.loads(bytes(encoded.tolist()))
    if calibration["version"] != CALIBRATION_VERSION:
        raise ValueError(
            f"The PD calibration must have version {CALIBRATION_VERSION}, got {calibration['version']}. "
            "Upgrade ganeval."
        )
    return cast(Calibration, calibration)
