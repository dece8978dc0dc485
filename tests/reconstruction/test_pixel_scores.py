import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

from ganeval.reconstruction.pixel_scores import MAX_PSNR, Convention, compute_psnr, compute_ssim


def create_pair(seed):
    torch.manual_seed(seed)
    height, width = torch.randint(20, 48, [2]).tolist()
    target = torch.randint(256, (1, 3, height, width))
    image = (target + torch.randint(-60, 60, target.shape)).clamp(0, 255)
    return image.to(torch.uint8), target.to(torch.uint8)


def compute_scores(image, target, convention):
    values = [convention.convert_images(pixels) for pixels in (image, target)]
    return compute_psnr(*values).item(), compute_ssim(*values, pads_windows=convention.pads_windows).item()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_default_convention_matches_torchmetrics(seed):
    image, target = create_pair(seed)
    functions = (peak_signal_noise_ratio, structural_similarity_index_measure)
    expected = [function(image / 255, target / 255, data_range=1.0).item() for function in functions]
    assert compute_scores(image, target, Convention(False, 0)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_super_resolution_convention_matches_its_definition(seed):
    image, target = create_pair(seed)
    x, y = (
        16 + np.tensordot([65.481, 128.553, 24.966], pixels[0, :, 4:-4, 4:-4].numpy() / 255, 1)
        for pixels in (image, target)
    )

    def average_windows(values):
        return gaussian_filter(values, 1.5, radius=5)[5:-5, 5:-5]

    mean_x = average_windows(x)
    mean_y = average_windows(y)
    variances = average_windows(x * x) - mean_x**2 + average_windows(y * y) - mean_y**2
    covariance = average_windows(x * y) - mean_x * mean_y
    luminance = (2 * mean_x * mean_y + 2.55**2) / (mean_x**2 + mean_y**2 + 2.55**2)
    structure = (2 * covariance + 7.65**2) / (variances + 7.65**2)
    expected = [10 * np.log10(255**2 / np.mean((x - y) ** 2)), np.mean(luminance * structure)]
    assert compute_scores(image, target, Convention(True, 4)) == pytest.approx(expected, rel=1e-4)


def test_exact_output_has_finite_scores():
    _, target = create_pair(0)
    assert compute_scores(target, target, Convention(False, 0)) == pytest.approx([MAX_PSNR, 1])
