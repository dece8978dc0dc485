"""A perceptual error map: the cosine distance between two images' frozen CNN features, averaged over the stages.

It has the form of LPIPS, but another network, and no channel weights that are fitted to human judgements.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ganeval.images.transforms import Size, resize_images, scale_size
from ganeval.models.cnn_features import CnnFeatureExtractor

STAGE_COUNT = 4  # The last stage's receptive field is too large to locate an error.
MAX_INPUT_PIXELS = 1024**2
MAX_HEATMAP_PIXELS = 256**2


def compute_error_maps(images: Tensor, targets: Tensor, network: CnnFeatureExtractor) -> Tensor:
    """Return N×h×w maps in [0, 1] for uint8 N×3×H×W images. A map's mean is the perceptual distance."""
    size = (images.shape[2], images.shape[3])
    input_size = _limit_size(size, MAX_INPUT_PIXELS)
    heatmap_size = _limit_size(size, MAX_HEATMAP_PIXELS)
    stages = network.extract_stages(resize_images(images, input_size))[:STAGE_COUNT]
    target_stages = network.extract_stages(resize_images(targets, input_size))[:STAGE_COUNT]

    stage_maps = []
    for features, target_features in zip(stages, target_stages, strict=True):
        # Unlike 1 − cosine, this form is exactly 0 for equal features, even if they are all 0.
        differences = F.normalize(features.float()) - F.normalize(target_features.float())
        distances = differences.square().sum(1, keepdim=True) / 2
        stage_maps.append(resize_images(distances, heatmap_size))
    return torch.cat(stage_maps, 1).mean(1).clamp(0, 1)


def _limit_size(size: Size, max_pixels: int) -> Size:
    return scale_size(size, min(1, (max_pixels / (size[0] * size[1])) ** 0.5))
