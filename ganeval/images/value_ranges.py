"""Declare the value range of images that are not 8-bit, and detect a declaration that does not fit them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

MIN_IMAGE_COUNT = 4  # Fewer images may all be bright, or all be dark, by chance.
UINT12_MAX = 2**12 - 1
UINT14_MAX = 2**14 - 1


@dataclass(frozen=True)
class Normalised:
    """A `value_range` for images that were in [0, 1] before torchvision's `Normalize(mean, std)`.

    Attributes:
        mean: The mean that was subtracted: one number, or one for each of R, G and B.
        std: The positive standard deviation that was divided by: one number, or one for each of R, G and B.

    Raises:
        ValueError: If `mean` or `std` does not have 1 or 3 values, or `std` is not positive.
    """

    mean: float | Sequence[float]
    std: float | Sequence[float]

    def __post_init__(self) -> None:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if np.size(values) not in (1, 3):
                raise ValueError(f"{name} must be one number, or one for each of R, G and B, got {values!r}.")
        if not np.all(np.greater(self.std, 0)):
            raise ValueError(f"std must be positive, got {self.std!r}.")

    def denormalise(self, images: Tensor) -> Tensor:
        """Invert the normalisation.

        Args:
            images: Normalised images of shape (N, C, H, W).

        Returns:
            Float32 images on the scale of 0 to 1, without clamping, on the same device.
        """
        mean = torch.as_tensor(self.mean, dtype=torch.float32, device=images.device).view(-1, 1, 1)
        std = torch.as_tensor(self.std, dtype=torch.float32, device=images.device).view(-1, 1, 1)
        return images.float() * std + mean


ValueRange = tuple[float, float] | Normalised


def check_value_range(value_range: Sequence[float] | Normalised | None, name: str = "value_range") -> ValueRange | None:
    """Validate the argument `name`, and convert a pair of bounds to floats."""
    if value_range is None or isinstance(value_range, Normalised):
        return value_range
    if np.shape(value_range) != (2,) or not value_range[0] < value_range[1]:
        raise ValueError(
            f"{name} must be (lowest, highest), such as (-1, 1) or (0, 1), or ganeval.Normalised(mean, std), "
            f"got {value_range!r}."
        )
    return float(value_range[0]), float(value_range[1])


def to_unit_range(images: Tensor, value_range: ValueRange | None = None) -> Tensor:
    """Scale to floats in [0, 1]. Without `value_range`, floats are in [0, 1] already and integers in [0, 255]."""
    if value_range is None:
        return images if images.is_floating_point() else images.float() / 255
    if isinstance(value_range, Normalised):
        return value_range.denormalise(images)
    low, high = value_range
    return (images.float() - low) / (high - low)


@dataclass(frozen=True)
class RangeStatistics:
    """The extremes of the images that are not 8-bit. The defaults describe an empty set.

    One bright or dark batch is indistinguishable from a wrong `value_range`, so these are merged over a whole source.
    """

    value_range: ValueRange | None = None  # None means 16-bit images, scaled from their full range.
    minimum: float = float("inf")
    maximum: float = float("-inf")
    # Up to MIN_IMAGE_COUNT sample indices. Unlike a count, a set is unchanged when an image is loaded twice.
    indices: frozenset[int] = frozenset()
    has_8_bit_images: bool = False

    def merge(self, other: RangeStatistics) -> RangeStatistics:
        """Return the statistics of both sets of images."""
        indices = sorted(self.indices | other.indices)[:MIN_IMAGE_COUNT]
        return RangeStatistics(
            self.value_range or other.value_range,
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            frozenset(indices),
            self.has_8_bit_images or other.has_8_bit_images,
        )

    def find_range_error(self) -> str | None:
        """Return an error message if `value_range` is evidently wider than the range of the images."""
        if self.maximum <= 0:
            return None
        if self.value_range is None:
            return self._find_bit_depth_error()
        if not isinstance(self.value_range, tuple):
            return None

        low, high = self.value_range
        if high >= 100 and self.maximum <= 1 and self.minimum >= -1:
            return format_range_error(low, high, self.minimum, self.maximum)
        fills_upper_half = 0 <= self.minimum < 0.15 * high and 0.8 * high < self.maximum <= high
        if low == -high and fills_upper_half and len(self.indices) >= MIN_IMAGE_COUNT:
            return (
                f"value_range is ({low:g}, {high:g}), but no value is below 0. "
                f"If the images run from 0 to {high:g}, pass (0, {high:g})."
            )
        return None

    def _find_bit_depth_error(self) -> str | None:
        if len(self.indices) == 1 and self.has_8_bit_images:  # One dark 16-bit file in a set of 8-bit files.
            return None
        threshold = UINT14_MAX if len(self.indices) >= MIN_IMAGE_COUNT else UINT12_MAX
        if self.maximum > threshold:
            return None
        return (
            f"The 16-bit images run only from {self.minimum:g} to {self.maximum:g}, and would be nearly black. "
            "Pass value_range, such as (0, 4095) for 12-bit data, or (0, 65535) if they are dark 16-bit images."
        )


def format_range_error(low: float, high: float, minimum: float, maximum: float) -> str:
    """Return the message for images from `minimum` to `maximum` whose declared range is (`low`, `high`)."""
    return (
        f"value_range is ({low:g}, {high:g}), but the images run from {_format_value(minimum)} to "
        f"{_format_value(maximum)}. "
        "Pass the range that your images use, such as (-1, 1) after tanh, or clamp them yourself. "
        "If they are normalised, pass value_range=ganeval.Normalised(mean, std)."
    )


def _format_value(value: float) -> str:
    return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"
