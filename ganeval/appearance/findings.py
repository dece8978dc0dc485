"""Findings from the samples' pixel statistics: value range, colour, blur, noise and compression.

The thresholds lie between invisible and visible strengths of these defects when they are injected into CIFAR-10,
Fashion-MNIST, FFHQ and the examples' shapes, and above the effect of dropping classes from those datasets.
Intensities are on the scale of 0 to 255.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from ganeval.appearance.image_statistics import split_statistics
from ganeval.results import Finding
from ganeval.stats.significance import SIGNIFICANT_Z

MIN_IMAGE_COUNT = 16  # For both the samples and the real images.
MIN_UNUSED_LEVELS = 64  # At either end of the range.
MIN_CLIPPED_FRACTION_INCREASE = 0.15
MIN_BLOCKINESS_INCREASE = 0.65  # JPEG at a quality of about 80.
MIN_SHARPNESS_DECREASE = 0.2  # A Gaussian blur of about half a pixel.
MAX_EMPTY_OCTAVE_RATIO = 0.35  # Enlargement leaves at most 0.3 of the amplitude, and a change of subject over 0.5.
MIN_ADDED_NOISE_STD = 3.5
MIN_CHECKERBOARD_AMPLITUDE = 2.5
# Effect sizes are in standard deviations of the real images, and apply in addition to the absolute thresholds.
MIN_CLIPPING_EFFECT_SIZE = 1.25
MIN_BLUR_EFFECT_SIZE = 1.75  # If real photos vary widely in sharpness, a change of subject alone can shift the mean.
MIN_COLOUR_EFFECT_SIZE = 0.75
RANGE_ADVICE = "Check value_range, and that the training images were scaled to the generator's output range."


class ColourCheck(NamedTuple):
    statistic_name: str
    min_difference: float
    decrease_description: str
    increase_description: str


COLOUR_CHECKS = (
    ColourCheck("red_minus_blue", 6, "too blue", "too orange"),
    ColourCheck("green_minus_magenta", 6, "too magenta", "too green"),
    ColourCheck("brightness", 12, "too dark", "too bright"),
    ColourCheck("saturation", 8, "undersaturated", "oversaturated"),
    ColourCheck("contrast", 8, "too low in contrast", "too high in contrast"),
)


@dataclass(frozen=True)
class StatisticComparison:
    """The difference in one statistic's mean between the samples and the real images."""

    values: Tensor  # One per sample.
    sample_indices: Sequence[int]
    mean: float
    real_mean: float
    real_std: float
    standard_error: float  # Of `difference`.

    @property
    def difference(self) -> float:
        return self.mean - self.real_mean

    def is_higher_by(self, threshold: float) -> bool:
        return self.difference > max(threshold, SIGNIFICANT_Z * self.standard_error)

    def is_lower_by(self, threshold: float) -> bool:
        return -self.difference > max(threshold, SIGNIFICANT_Z * self.standard_error)

    def select_affected_samples(self) -> list[int]:
        """Return the indices of the samples that deviate by at least half of `difference`, the most extreme first."""
        deviations = (self.values - self.real_mean) / self.difference
        rows = deviations.argsort(descending=True, stable=True)[: int((deviations >= 0.5).sum())]
        return [self.sample_indices[row] for row in rows.tolist()]


def find_appearance_defects(
    statistics: Tensor,
    real_statistics: Tensor,
    real_weights: Tensor | None,
    sample_indices: Sequence[int],
    *,
    native_size: int,
    has_same_content: bool,
) -> list[Finding]:
    """Compare two outputs of `compute_image_statistics` at `native_size`. `statistics` has one row per sample index.

    Unless `has_same_content`, it omits the checks that a different choice of subjects or styles would fail.
    """
    if real_weights is None:
        real_weights = torch.ones(len(real_statistics))
    if min(len(statistics), int(real_weights.count_nonzero())) < MIN_IMAGE_COUNT:
        return []
    columns = []
    for values, real_values in zip(statistics.T, real_statistics.T, strict=True):
        columns.append(_compare_statistic(values, real_values, real_weights, sample_indices))
    return _detect_defects(columns, native_size, has_same_content)


def find_paired_appearance_defects(
    statistics: Tensor, target_statistics: Tensor, sample_indices: Sequence[int], *, native_size: int
) -> list[Finding]:
    """Compare each sample with its own target. The variation between subjects cancels, so smaller defects show."""
    if len(statistics) < MIN_IMAGE_COUNT:
        return []
    columns = []
    for values, target_values in zip(statistics.T, target_statistics.T, strict=True):
        target_mean = float(target_values.mean())
        adjusted_values = values - target_values + target_mean
        standard_error = math.sqrt(adjusted_values.var() / len(values))
        mean = float(values.mean())
        columns.append(StatisticComparison(adjusted_values, sample_indices, mean, target_mean, 0.0, standard_error))
    return _detect_defects(columns, native_size, has_same_content=True)


def _detect_defects(columns: Sequence[StatisticComparison], native_size: int, has_same_content: bool) -> list[Finding]:
    comparisons, tile_pixels, octaves = split_statistics(columns)

    # The order matters: each defect also shifts the statistics of the later ones, which would be false positives.
    if resolution_finding := _detect_low_resolution(octaves, native_size, min_empty_count=2):
        return [resolution_finding]
    if range_finding := _detect_narrow_range(comparisons):
        return [range_finding]
    texture_finding = (
        _detect_compression(comparisons["blockiness"])
        or _detect_checkerboard(tile_pixels)
        or _detect_noise(comparisons["noise_std"])
        or _detect_blur(comparisons["sharpness"])
    )
    if not has_same_content:
        return [texture_finding] if texture_finding else []

    if clipping_finding := _detect_clipping(comparisons["clipped_fraction"]):
        return [clipping_finding]
    texture_finding = texture_finding or _detect_low_resolution(octaves, native_size, min_empty_count=1)
    colour_finding = _detect_colour_shift(comparisons, has_texture_defect=texture_finding is not None)
    return [finding for finding in (texture_finding, colour_finding) if finding]


def _compare_statistic(
    values: Tensor, real_values: Tensor, real_weights: Tensor, sample_indices: Sequence[int]
) -> StatisticComparison:
    normalised_weights = real_weights / real_weights.sum()
    real_mean = float(normalised_weights @ real_values)
    real_std = float(normalised_weights @ (real_values - real_mean).square()) ** 0.5
    standard_error = math.sqrt(values.var() / len(values) + real_std**2 * normalised_weights.square().sum())
    return StatisticComparison(values, sample_indices, float(values.mean()), real_mean, real_std, standard_error)


def _detect_low_resolution(
    octaves: Sequence[StatisticComparison], native_size: int, min_empty_count: int
) -> Finding | None:
    min_decrease = -math.log(MAX_EMPTY_OCTAVE_RATIO)
    empty_octaves = list(takewhile(lambda octave: octave.is_lower_by(min_decrease), octaves))
    if len(empty_octaves) < min_empty_count:
        return None
    text = (
        f"The samples have a low effective resolution: at {native_size} px, they have only the detail of enlarged "
        f"images of {math.ceil(native_size / 2 ** len(empty_octaves))} px or less. This is normal early in progressive "
        "training. Otherwise, check whether the samples or the training data are resized."
    )
    return Finding("blur", text, empty_octaves[0].select_affected_samples())


def _detect_narrow_range(comparisons: dict[str, StatisticComparison]) -> Finding | None:
    minimum = comparisons["minimum"]
    maximum = comparisons["maximum"]
    if not (minimum.is_higher_by(MIN_UNUSED_LEVELS) or maximum.is_lower_by(MIN_UNUSED_LEVELS)):
        return None
    text = (
        f"On average, a sample uses only the intensity levels from {minimum.mean:.0f} to {maximum.mean:.0f}, and a "
        f"real image those from {minimum.real_mean:.0f} to {maximum.real_mean:.0f}. {RANGE_ADVICE} An untrained "
        "generator also has a narrow range."
    )
    most_shifted = max(minimum, maximum, key=lambda comparison: abs(comparison.difference))
    return Finding("range", text, most_shifted.select_affected_samples())


def _detect_clipping(clipped: StatisticComparison) -> Finding | None:
    if not clipped.is_higher_by(max(MIN_CLIPPED_FRACTION_INCREASE, MIN_CLIPPING_EFFECT_SIZE * clipped.real_std)):
        return None
    text = (
        f"{clipped.mean:.0%} of the samples' pixel values are 0 or 255, compared with {clipped.real_mean:.0%} in real "
        f"images. {RANGE_ADVICE}"
    )
    return Finding("range", text, clipped.select_affected_samples())


def _detect_compression(blockiness: StatisticComparison) -> Finding | None:
    if not blockiness.is_higher_by(MIN_BLOCKINESS_INCREASE):
        return None
    text = (
        "The samples have much stronger 8×8 JPEG block artifacts than the real images. Save them as PNG, and check "
        "whether the training images were compressed more heavily than these real images."
    )
    return Finding("compression", text, blockiness.select_affected_samples())


def _detect_checkerboard(tile_pixels: Sequence[StatisticComparison]) -> Finding | None:
    amplitude = math.sqrt(sum(pixel.difference**2 for pixel in tile_pixels) / len(tile_pixels))
    most_shifted = max(tile_pixels, key=lambda pixel: abs(pixel.difference))
    is_insignificant = abs(most_shifted.difference) < SIGNIFICANT_Z * most_shifted.standard_error
    if amplitude < MIN_CHECKERBOARD_AMPLITUDE or is_insignificant:
        return None
    text = (
        f"The samples have a checkerboard pattern of amplitude {amplitude:.0f}/255 that the real images lack. It is "
        "common early in training. If it persists, replace transposed convolutions with upsampling and a convolution."
    )
    return Finding("noise", text, most_shifted.select_affected_samples())


def _detect_noise(noise_std: StatisticComparison) -> Finding | None:
    threshold = math.hypot(MIN_ADDED_NOISE_STD, noise_std.real_mean) - noise_std.real_mean  # Variances add.
    if not noise_std.is_higher_by(threshold):
        return None
    text = (
        f"The samples are grainy: the noise in their smoothest regions has a standard deviation of "
        f"{noise_std.mean:.1f}/255, compared with {noise_std.real_mean:.1f}/255 in real images. Train for longer, "
        "sample from EMA weights, or use more sampling steps."
    )
    return Finding("noise", text, noise_std.select_affected_samples())


def _detect_blur(sharpness: StatisticComparison) -> Finding | None:
    if not sharpness.is_lower_by(max(MIN_SHARPNESS_DECREASE, MIN_BLUR_EFFECT_SIZE * sharpness.real_std)):
        return None
    text = (
        f"The samples are blurred: they have {math.exp(sharpness.difference):.0%} of the real images' high-frequency "
        "detail. Lower the weight of any L1 or L2 loss, and check whether the samples or the training data are resized."
    )
    return Finding("blur", text, sharpness.select_affected_samples())


def _detect_colour_shift(comparisons: dict[str, StatisticComparison], has_texture_defect: bool) -> Finding | None:
    shifted_statistics = []
    descriptions = []
    for check in COLOUR_CHECKS:
        if has_texture_defect and check.statistic_name in ("saturation", "contrast"):
            continue  # A texture defect changes these two as a side effect.
        comparison = comparisons[check.statistic_name]
        threshold = max(check.min_difference, MIN_COLOUR_EFFECT_SIZE * comparison.real_std)
        if comparison.is_higher_by(threshold) or comparison.is_lower_by(threshold):
            description = check.increase_description if comparison.difference > 0 else check.decrease_description
            descriptions.append(f"{description} by {abs(comparison.difference):.0f}/255")
            shifted_statistics.append(comparison)
    if not shifted_statistics:
        return None
    text = (
        f"Compared with the real images, the samples are {' and '.join(descriptions)}. Check the channel order and "
        "the normalisation, and check for leaking colour augmentations or an excessive guidance scale."
    )
    return Finding("colour", text, shifted_statistics[0].select_affected_samples())
