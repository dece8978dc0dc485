"""Measure pairs of images. A record is small, so that memory does not depend on the images' count and size."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ganeval.appearance.image_statistics import compute_image_statistics
from ganeval.images.transforms import resize_images
from ganeval.models.cnn_features import CnnFeatureExtractor
from ganeval.reconstruction.alignment import estimate_shifts
from ganeval.reconstruction.perceptual_error import compute_error_maps
from ganeval.reconstruction.pixel_scores import Convention, compute_psnr, compute_ssim
from ganeval.runtime.disk_array import DiskArray

THUMBNAIL_SIZE = (8, 8)
MIN_EXPECTED_CHANGE = 1.0  # A mean squared difference, in intensity levels. Below it, the input is the target.


@dataclass(frozen=True)
class PairRecord:
    """The arrays of shape (2, …) describe the output and then its target."""

    psnr: float
    ssim: float
    perceptual: float
    heatmap: DiskArray
    thumbnails: np.ndarray  # uint8, 2×3×8×8.
    statistics: np.ndarray  # 2×D, from `compute_image_statistics`.
    shift: np.ndarray  # From `estimate_shifts`.
    input_psnr: float | None = None  # That of the resized input. This and the next are None without an input.
    relative_change: float | None = None  # The output's squared distance from the input, over the target's.


def measure_pairs(pairs: Tensor, convention: Convention, network: CnnFeatureExtractor) -> list[PairRecord]:
    """Measure uint8 N×2×3×H×W outputs and targets."""
    images, targets = pairs.to(network.device).unbind(1)
    values = convention.convert_images(images)
    target_values = convention.convert_images(targets)
    psnr = compute_psnr(values, target_values).tolist()
    ssim = compute_ssim(values, target_values, pads_windows=convention.pads_windows).tolist()
    error_maps = compute_error_maps(images, targets, network).cpu()
    shifts = estimate_shifts(images, targets).numpy()

    all_images = pairs.cpu().flatten(0, 1)
    thumbnails = resize_images(all_images, THUMBNAIL_SIZE).unflatten(0, (-1, 2)).numpy()
    statistics = compute_image_statistics(all_images, min(pairs.shape[3:])).unflatten(0, (-1, 2)).numpy()
    return [
        PairRecord(
            psnr=psnr[index],
            ssim=ssim[index],
            perceptual=float(error_map.mean()),
            heatmap=DiskArray(error_map.sqrt().half().numpy()),  # Typical errors would otherwise be nearly black.
            thumbnails=thumbnails[index].copy(),
            statistics=statistics[index],
            shift=shifts[index],
        )
        for index, error_map in enumerate(error_maps)
    ]


def compare_with_input(
    image: Tensor, target: Tensor, input_image: Tensor, convention: Convention
) -> tuple[float, float]:
    """Return `PairRecord.input_psnr` and `relative_change`. All three images are uint8 3×H×W on one device."""
    resized_inputs = _resize_with_each_filter(input_image, target)
    input_psnr = compute_psnr(convention.convert_images(resized_inputs[:1]), convention.convert_images(target[None]))

    resized_inputs = resized_inputs.float()
    change = (resized_inputs - image).square().mean((1, 2, 3)).min()
    expected_change = (resized_inputs - target).square().mean((1, 2, 3)).min()
    relative_change = float(change / expected_change) if expected_change >= MIN_EXPECTED_CHANGE else 1.0
    return float(input_psnr), relative_change


def _resize_with_each_filter(image: Tensor, target: Tensor) -> Tensor:
    """Return `image` at the size of `target`, with the filters that a generator may apply. The first is bicubic."""
    if image.shape == target.shape:
        return image[None]
    values = image[None].float()
    size = target.shape[1:]
    resized = [F.interpolate(values, size, mode=mode, antialias=True) for mode in ("bicubic", "bilinear")]
    resized.append(F.interpolate(values, size, mode="nearest"))
    return torch.cat(resized).round().clamp(0, 255).to(torch.uint8)
