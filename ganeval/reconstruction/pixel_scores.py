"""PSNR and SSIM (Wang et al., 2004) of each image against its target, at full resolution.

torchmetrics is not a dependency, and its SSIM convolves with the full window and not with its two factors.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_PSNR = 100.0  # An exact output would otherwise make the mean infinite.
WINDOW_SIZE = 11
WINDOW_STD = 1.5
LUMINANCE_CONSTANT = 0.01**2  # These two stabilise SSIM's ratios, for values in [0, 1].
CONTRAST_CONSTANT = 0.03**2
LUMA_WEIGHTS = (65.481, 128.553, 24.966)  # BT.601 with studio range, as in MATLAB's rgb2ycbcr, without the offset.
LUMA_OFFSET = 16


class Convention(NamedTuple):
    """Which values are compared."""

    luma: bool
    crop_border: int

    @property
    def pads_windows(self) -> bool:
        """Torchmetrics reflects the image at its edges, whereas super-resolution papers use only complete windows."""
        return not (self.luma or self.crop_border)

    @property
    def min_size(self) -> int:
        return WINDOW_SIZE // 2 + 1 if self.pads_windows else WINDOW_SIZE + 2 * self.crop_border

    def convert_images(self, images: Tensor) -> Tensor:
        """Convert uint8 N×3×H×W images to the float32 values in [0, 1] that are compared."""
        border = self.crop_border
        height, width = images.shape[2:]
        values = images[:, :, border : height - border, border : width - border].float() / 255
        if not self.luma:
            return values
        weights = values.new_tensor(LUMA_WEIGHTS)[:, None, None]
        return ((values * weights).sum(1, keepdim=True) + LUMA_OFFSET) / 255


def compute_psnr(values: Tensor, target_values: Tensor) -> Tensor:
    """Return the PSNR in dB of each of N×C×H×W `values` in [0, 1]."""
    mean_squared_error = (values - target_values).square().mean((1, 2, 3))
    return (-10 * mean_squared_error.log10()).clamp(max=MAX_PSNR)


def compute_ssim(values: Tensor, target_values: Tensor, *, pads_windows: bool) -> Tensor:
    """Return the SSIM of each of N×C×H×W `values` in [0, 1], averaged over the channels."""
    if pads_windows:
        padding = [WINDOW_SIZE // 2] * 4
        values = F.pad(values, padding, mode="reflect")
        target_values = F.pad(target_values, padding, mode="reflect")

    # The variances are needed only as their sum.
    products = [values, target_values, values.square() + target_values.square(), values * target_values]
    mean, target_mean, mean_of_squares, mean_of_product = _average_windows(torch.cat(products, 1)).chunk(4, 1)
    product_of_means = mean * target_mean
    squared_means = mean.square() + target_mean.square()
    luminance = (2 * product_of_means + LUMINANCE_CONSTANT) / (squared_means + LUMINANCE_CONSTANT)
    covariance = mean_of_product - product_of_means
    structure = (2 * covariance + CONTRAST_CONSTANT) / (mean_of_squares - squared_means + CONTRAST_CONSTANT)
    return (luminance * structure).mean((1, 2, 3))


def _average_windows(values: Tensor) -> Tensor:
    """Filter with the Gaussian window. A GPU may convolve in TF32, whose rounding would exceed the variances."""
    offsets = torch.arange(WINDOW_SIZE) - WINDOW_SIZE // 2
    weights = (-offsets.square() / (2 * WINDOW_STD**2)).softmax(0).tolist()
    for dimension in (2, 3):
        length = values.shape[dimension] - WINDOW_SIZE + 1
        sums = values.narrow(dimension, 0, length) * weights[0]
        for offset in range(1, WINDOW_SIZE):
            sums.add_(values.narrow(dimension, offset, length), alpha=weights[offset])
        values = sums
    return values
