"""Diagnose an image-to-image generator from its outputs, inputs and targets. `indices` are the samples' indices."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ganeval.appearance.findings import MIN_IMAGE_COUNT, find_paired_appearance_defects
from ganeval.reconstruction.records import PairRecord
from ganeval.results import Finding
from ganeval.stats.significance import SIGNIFICANT_Z

MAX_RELATIVE_CHANGE = 0.05
MIN_AFFECTED_FRACTION = 2 / 3
MAX_SWAPPED_ERROR_RATIO = 0.8
OTHER_TARGET_COUNT = 32
# An output's accuracy is the fraction of other targets that are farther from it than its own. Chance gives 0.5.
MAX_CHANCE_ACCURACY = 0.6
MIN_CONDITIONED_ACCURACY = 0.75
MIN_SHIFT = 0.35  # In pixels. The commonest error is half a pixel.
SHIFT_TOLERANCE = 0.5  # Relative to the common shift.


def diagnose_pairs(records: Sequence[PairRecord], indices: Sequence[int], native_size: int) -> list[Finding]:
    """Each of the first three findings also explains any difference in appearance."""
    if finding := _detect_returned_inputs(records, indices):
        return [finding]
    if len(records) < MIN_IMAGE_COUNT:
        return []
    thumbnails = _stack_arrays([record.thumbnails for record in records])
    if finding := _detect_swapped_channels(thumbnails, indices) or _detect_ignored_inputs(thumbnails, indices):
        return [finding]

    statistics, target_statistics = _stack_arrays([record.statistics for record in records]).unbind(1)
    findings = find_paired_appearance_defects(statistics, target_statistics, indices, native_size=native_size)
    if finding := _detect_misalignment(_stack_arrays([record.shift for record in records]), indices):
        findings.append(finding)
    return findings


def _stack_arrays(arrays: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(arrays)).float()


def _detect_returned_inputs(records: Sequence[PairRecord], indices: Sequence[int]) -> Finding | None:
    affected_indices = []
    for index, record in zip(indices, records, strict=True):
        if record.relative_change is not None and record.relative_change < MAX_RELATIVE_CHANGE:
            affected_indices.append(index)
    if not affected_indices or len(affected_indices) < MIN_AFFECTED_FRACTION * len(records):
        return None
    text = (
        f"{len(affected_indices)} of {len(records)} outputs are their input, at most resized, although their targets "
        "differ from it. A residual network starts like this. If it persists, check that the loss compares with the "
        "target and that the learned branch gets gradients."
    )
    return Finding("returns its input", text, affected_indices)


def _detect_swapped_channels(thumbnails: Tensor, indices: Sequence[int]) -> Finding | None:
    outputs, targets = thumbnails.unbind(1)
    errors = (outputs - targets).abs().mean((1, 2, 3))
    swapped_errors = (outputs.flip(1) - targets).abs().mean((1, 2, 3))
    is_swapped = swapped_errors < MAX_SWAPPED_ERROR_RATIO * errors
    if is_swapped.float().mean() < MIN_AFFECTED_FRACTION:
        return None
    text = (
        f"{int(is_swapped.sum())} of {len(indices)} outputs are closer to their targets with red and blue swapped. "
        "Check the channel order: OpenCV uses BGR, and ganeval RGB."
    )
    return Finding("colour", text, [indices[row] for row in is_swapped.nonzero()[:, 0].tolist()])


def _detect_ignored_inputs(thumbnails: Tensor, indices: Sequence[int]) -> Finding | None:
    # Standardising makes the match independent of a wrong brightness or contrast, which are separate findings.
    vectors = thumbnails.flatten(2)
    vectors = (vectors - vectors.mean(2, keepdim=True)) / (vectors.std(2, keepdim=True) + 1)
    outputs, targets = vectors.unbind(1)
    own_distances = (outputs - targets).norm(dim=1)

    # The offsets span all samples, since neighbours may be frames of one video.
    offsets = torch.linspace(1, len(indices) - 1, OTHER_TARGET_COUNT).long().unique().tolist()
    other_distances = torch.stack([(outputs - targets.roll(offset, 0)).norm(dim=1) for offset in offsets], 1)
    accuracies = (other_distances >= own_distances[:, None]).float().mean(1)
    accuracy = float(accuracies.mean())
    upper_bound = accuracy + SIGNIFICANT_Z * math.sqrt(accuracies.var() / len(accuracies))
    if accuracy > MAX_CHANCE_ACCURACY or upper_bound > MIN_CONDITIONED_ACCURACY:
        return None
    text = (
        f"The outputs fit other samples' targets as well as their own: their own is the closer one in {accuracy:.0%} "
        "of comparisons, and chance level is 50%. Check that inputs stay paired with their targets, here and in "
        "training, and that both networks receive the input."
    )
    return Finding("ignores conditioning", text, [indices[row] for row in accuracies.argsort(stable=True).tolist()])


def _detect_misalignment(shifts: Tensor, indices: Sequence[int]) -> Finding | None:
    common_shift = shifts.median(0).values
    distance = float(common_shift.norm())
    has_common_shift = (shifts - common_shift).norm(dim=1) < SHIFT_TOLERANCE * distance
    if distance < MIN_SHIFT or has_common_shift.float().mean() < MIN_AFFECTED_FRACTION:
        return None
    down, right = (common_shift.round(decimals=1) + 0).tolist()  # The addition turns −0 into 0.
    text = (
        f"The outputs are shifted against their targets by {right:.1f} px in x and {down:.1f} px in y, which lowers "
        "PSNR and SSIM. Check the padding, the crops, and the pixel centres (align_corners) of each resizing."
    )
    return Finding("misalignment", text, [indices[row] for row in has_common_shift.nonzero()[:, 0].tolist()])
