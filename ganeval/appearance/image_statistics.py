"""Per-image pixel statistics at the image's native resolution: intensity, colour, sharpness, noise and blockiness."""

import math
from collections.abc import Sequence
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from ganeval.images.transforms import crop_centre, resize_images

T = TypeVar("T")
DETAIL_CROP_SIZE = 128  # Fine detail is measured in a centre crop of at most this size.
COLOUR_SAMPLE_SIZE = 64  # Intensity and colour are measured on an image that is subsampled to about this size.
JPEG_BLOCK_SIZE = 8
TILE_SIZE = 4
OCTAVE_COUNT = 5
# The leading columns of `compute_image_statistics`. Saved reports store them in this order. Intensities are 0 to 255.
STATISTIC_NAMES = (
    "minimum",
    "maximum",
    "clipped_fraction",  # Of the values, those that are 0 or 255.
    "brightness",
    "contrast",
    "saturation",
    "red_minus_blue",
    "green_minus_magenta",  # Green minus the mean of red and blue.
    "sharpness",  # The log ratio of the detail's amplitude at full and at half resolution.
    "noise_std",  # In the smoothest regions.
    "blockiness",  # The log ratio of the high frequencies' amplitude off and on JPEG's block grid.
)


def compute_image_statistics(images: Tensor, max_short_side: int) -> Tensor:
    """Return one row per uint8 N×3×H×W image on the CPU, which `split_statistics` divides.

    Sharpness, octaves and noise are measured after downsampling to a shorter side of at most `max_short_side`.
    """
    # Periodic patterns are aligned with the pixel grid, so they are measured without resizing, on an aligned crop.
    height, width = images.shape[2:]
    top = max(0, height - DETAIL_CROP_SIZE) // 2 // JPEG_BLOCK_SIZE * JPEG_BLOCK_SIZE
    left = max(0, width - DETAIL_CROP_SIZE) // 2 // JPEG_BLOCK_SIZE * JPEG_BLOCK_SIZE
    aligned_crops = images[:, :, top : top + DETAIL_CROP_SIZE, left : left + DETAIL_CROP_SIZE].float()
    aligned_luma = _compute_luma(aligned_crops)

    downsampling_factor = min(height, width) / max_short_side
    detail_crops = _downsample_centre(images, downsampling_factor) if downsampling_factor > 1 else aligned_crops
    stride = max(1, min(height, width) // COLOUR_SAMPLE_SIZE)
    statistics = _compute_colour_statistics(images[:, :, ::stride, ::stride].float())
    detail_luma = _compute_luma(detail_crops)
    statistics["sharpness"] = _compute_sharpness(detail_luma)
    statistics["noise_std"] = _estimate_noise_std(detail_crops)
    statistics["blockiness"] = _compute_blockiness(aligned_luma)
    named_columns = torch.stack([statistics[name] for name in STATISTIC_NAMES], 1)
    octave_amplitudes = _compute_octave_amplitudes(detail_luma, statistics["contrast"])
    return torch.cat([named_columns, _compute_mean_tile(aligned_luma), octave_amplitudes], 1)


def split_statistics(columns: Sequence[T]) -> tuple[dict[str, T], Sequence[T], Sequence[T]]:
    """Divide one item per column into the named statistics, the mean tile's pixels, and the octaves, finest first."""
    named_columns = dict(zip(STATISTIC_NAMES, columns, strict=False))
    return named_columns, columns[len(STATISTIC_NAMES) : -OCTAVE_COUNT], columns[-OCTAVE_COUNT:]


def _compute_luma(images: Tensor) -> Tensor:
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def _downsample_centre(images: Tensor, factor: float) -> Tensor:
    """Downsample by `factor` the centre crop that gives an output of at most `DETAIL_CROP_SIZE` pixels."""
    output_size = []
    crop_size = []
    for length in images.shape[2:]:
        output_length = min(DETAIL_CROP_SIZE, max(JPEG_BLOCK_SIZE, round(length / factor)))
        output_size.append(output_length)
        crop_size.append(min(length, round(output_length * factor)))
    return resize_images(crop_centre(images, crop_size), output_size).float()


def _compute_colour_statistics(images: Tensor) -> dict[str, Tensor]:
    values = images.flatten(1)
    red, green, blue = images.mean((2, 3)).T
    luma = _compute_luma(images).flatten(1)
    return {
        "minimum": values.amin(1),
        "maximum": values.amax(1),
        "clipped_fraction": ((values == 0) | (values == 255)).float().mean(1),
        "brightness": luma.mean(1),
        "contrast": luma.std(1),
        "saturation": (images.amax(1) - images.amin(1)).mean((1, 2)),
        "red_minus_blue": red - blue,
        "green_minus_magenta": green - (red + blue) / 2,
    }


def _compute_sharpness(luma: Tensor) -> Tensor:
    half_resolution = F.avg_pool2d(luma, 2, ceil_mode=True)
    return (_compute_detail_amplitude(luma) / _compute_detail_amplitude(half_resolution)).log()


def _compute_detail_amplitude(luma: Tensor) -> Tensor:
    vertical_energy = luma.diff(n=2, dim=2).square().mean((1, 2, 3))
    horizontal_energy = luma.diff(n=2, dim=3).square().mean((1, 2, 3))
    return (vertical_energy + horizontal_energy + 1).sqrt()


def _compute_octave_amplitudes(luma: Tensor, contrast: Tensor) -> Tensor:
    """Return the log amplitude of the diagonal Haar wavelets of each octave, relative to the image's contrast.

    Enlarging an image leaves the finest octaves empty with any filter. Its edges stay sharp with the nearest-neighbour
    filter, but they are horizontal and vertical.
    """
    wavelet = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])[None, None]
    amplitudes = []
    for _ in range(OCTAVE_COUNT):
        if min(luma.shape[2:]) < 2:
            amplitudes.append(contrast)  # An octave that the image is too small for is never empty.
            continue
        amplitudes.append(F.conv2d(luma, wavelet, stride=2).abs().mean((1, 2, 3)))
        luma = F.avg_pool2d(luma, 2)
    return ((torch.stack(amplitudes, 1) + 0.1) / (contrast[:, None] + 1)).log()


def _estimate_noise_std(images: Tensor) -> Tensor:
    """Return the lower quartile over 3×3 tiles of Immerkær's estimate, whose filter ignores straight edges."""
    residuals = images.diff(n=2, dim=2).diff(n=2, dim=3).abs().mean(1, keepdim=True)
    tile_means = F.avg_pool2d(residuals, 3, ceil_mode=True).flatten(1)
    return tile_means.quantile(0.25, dim=1) * math.sqrt(math.pi / 2) / 6


def _compute_mean_tile(luma: Tensor) -> Tensor:
    """Return the zero-mean average of the tiles. Over many images, content averages out and a checkerboard remains."""
    row_count = luma.shape[2] // TILE_SIZE
    column_count = luma.shape[3] // TILE_SIZE
    height = TILE_SIZE * row_count
    width = TILE_SIZE * column_count
    tiles = luma[:, 0, :height, :width].unflatten(2, (column_count, TILE_SIZE)).unflatten(1, (row_count, TILE_SIZE))
    # Without a window function, a gradient such as a bright sky over dark ground would look like a pattern.
    vertical_window = torch.hann_window(height + 2, periodic=False)[1:-1].view(row_count, TILE_SIZE, 1, 1)
    horizontal_window = torch.hann_window(width + 2, periodic=False)[1:-1].view(column_count, TILE_SIZE)
    weights = vertical_window * horizontal_window
    mean_tile = ((tiles * weights).sum((1, 3)) / weights.sum((0, 2))).flatten(1)
    return mean_tile - mean_tile.mean(1, keepdim=True)


def _compute_blockiness(luma: Tensor) -> Tensor:
    if min(luma.shape[2:]) < 2 * JPEG_BLOCK_SIZE:
        return torch.zeros(len(luma))
    # The shifted grid and the aligned grid cover nearly the same pixels.
    return _compute_log_dct_amplitude(luma[:, :, 2:, 2:]) - _compute_log_dct_amplitude(luma[:, :, :-2, :-2])


def _compute_log_dct_amplitude(luma: Tensor) -> Tensor:
    """Return each image's mean log amplitude of the high frequencies in its 8×8 blocks."""
    blocks = luma.unfold(2, JPEG_BLOCK_SIZE, JPEG_BLOCK_SIZE).unfold(3, JPEG_BLOCK_SIZE, JPEG_BLOCK_SIZE)
    coefficients = blocks.reshape(len(luma), -1, JPEG_BLOCK_SIZE**2) @ _build_high_frequency_dct_basis()
    return (coefficients.abs() + 1).log().mean((1, 2))


@cache
def _build_high_frequency_dct_basis() -> Tensor:
    """Return JPEG's DCT basis without its lowest frequencies, as 64×frequencies."""
    indices = torch.arange(JPEG_BLOCK_SIZE)
    basis_1d = torch.cos((indices[:, None] + 0.5) * indices * math.pi / JPEG_BLOCK_SIZE) / 2
    is_high_frequency = (indices[:, None] + indices >= 4).flatten()
    return torch.kron(basis_1d, basis_1d)[:, is_high_frequency]
