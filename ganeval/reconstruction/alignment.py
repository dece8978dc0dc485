"""Estimate the translation between an image and its target, to a fraction of a pixel."""

import torch
from torch import Tensor

from ganeval.images.transforms import crop_centre

CROP_SIZE = 128


def estimate_shifts(images: Tensor, targets: Tensor) -> Tensor:
    """Return N×2: the pixels by which each of uint8 N×3×H×W `images` lies below and to the right of its target."""
    height = min(CROP_SIZE, images.shape[2])
    width = min(CROP_SIZE, images.shape[3])
    window = torch.outer(*(torch.hann_window(length + 2, periodic=False)[1:-1] for length in (height, width)))

    def compute_spectrum(batch: Tensor) -> Tensor:
        grey = crop_centre(batch, (height, width)).cpu().float().mean(1)
        spectrum: Tensor = torch.fft.rfft2((grey - grey.mean((1, 2), keepdim=True)) * window)
        return spectrum

    # Partial whitening narrows the peak, without amplifying the frequencies that a blurred output lacks.
    cross_spectrum = compute_spectrum(images) * compute_spectrum(targets).conj()
    correlations = torch.fft.irfft2(cross_spectrum / (cross_spectrum.abs() + 1).sqrt(), (height, width))
    rows, columns = torch.unravel_index(correlations.flatten(1).argmax(1), (height, width))
    indices = torch.arange(len(images))
    vertical_shifts = _refine_peaks(correlations[indices, :, columns], rows)
    horizontal_shifts = _refine_peaks(correlations[indices, rows], columns)
    return torch.stack([vertical_shifts, horizontal_shifts], 1)


def _refine_peaks(profiles: Tensor, peak_indices: Tensor) -> Tensor:
    """Return the signed coordinate of the parabola's vertex through each circular profile's peak and its neighbours."""
    length = profiles.shape[1]
    neighbour_indices = (peak_indices[:, None] + torch.tensor([-1, 0, 1])) % length
    before, peak, after = profiles.gather(1, neighbour_indices).unbind(1)
    fractions = (after - before) / (2 * (2 * peak - before - after)).clamp(min=1e-6)
    return (peak_indices + length // 2) % length - length // 2 + fractions
