"""The patch detector's architecture: small heads on frozen DINOv2 patch features.

Saved detectors depend on it. To change it, add a class for a new `Calibration.version`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ganeval.images.transforms import Size
from ganeval.models.dinov2 import PATCH_SIZE
from ganeval.pd.patch_detector.calibration import Calibration


def compute_square_size(size: Size) -> float:
    """Return the side of a square with the same area."""
    return float((size[0] * size[1]) ** 0.5)


def compute_patch_grid(image_size: Size, input_size: Size, calibration: Calibration) -> Size:
    """Return the numbers of patch rows and columns for an image that was resized to cover `input_size`."""
    square_size = compute_square_size(input_size)
    min_grid_size = calibration["grid_size_at_32_px"] * (square_size / 32) ** calibration["grid_size_exponent"]
    grid_size = max(square_size / PATCH_SIZE, min_grid_size)
    row_count, column_count = (max(2, round(length * grid_size / square_size)) for length in image_size)
    return row_count, column_count


class HeadOutputs(NamedTuple):
    """The values from which N images' scores are computed."""

    artifact_logit: Tensor  # From the worst patches, since people do not rate an image by its artifact-free area.
    degradation_score: Tensor  # About 0 for a real image, and 1 for one that is globally incoherent, like a collage.
    corruption_score: Tensor  # At most about 0 for a real image, and 1 for a noisy, blurred, warped or blank one.
    mean_features: Tensor  # N×D: the mean of the patch features.

    @classmethod
    def from_batches(cls, batches: Sequence["HeadOutputs"]) -> "HeadOutputs":
        """Concatenate `batches` on the CPU."""
        return cls(*(torch.cat(tensors).cpu() for tensors in zip(*batches, strict=True)))

    def stack_scores(self) -> Tensor:
        """Return the first three fields as N×3."""
        return torch.stack([self.artifact_logit, self.degradation_score, self.corruption_score], 1)


def smooth_logits(patch_logits: Tensor) -> Tensor:
    """Average each logit with its neighbours: an artifact covers several patches, and a false positive seldom does."""
    taps = torch.tensor([1.0, 2.0, 1.0], device=patch_logits.device)
    kernel = torch.outer(taps, taps)[None, None]
    sums = F.conv2d(patch_logits[:, None], kernel, padding=1)
    weights = F.conv2d(torch.ones_like(patch_logits[:1, None]), kernel, padding=1)
    return (sums / weights)[:, 0]


class PatchClassifier(nn.Module):
    """An MLP. It needs a hidden layer, since artifacts depend on context: smooth skin suits a cheek but not a mouth."""

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.layers = nn.Sequential(nn.Linear(width, hidden_width), nn.GELU(), nn.Linear(hidden_width, 1))

    def forward(self, features: Tensor) -> Tensor:
        """Map N×rows×columns×D features to one logit for each patch."""
        # Folding the standardisation into the weights saves two passes over the features.
        first_layer = cast(nn.Linear, self.layers[0])
        weight = first_layer.weight / self.scale
        bias = first_layer.bias - weight @ self.centre
        # As a convolution, the product runs in oneDNN, which is twice as fast on AMD CPUs.
        hidden = F.conv2d(features.permute(0, 3, 1, 2), weight[:, :, None, None], bias)
        logits: Tensor = self.layers[1:](hidden.permute(0, 2, 3, 1))
        return logits[..., 0]


class BaseHeads(nn.Module, ABC):
    """Submodule names are tensor names in detector files."""

    feature_depths: ClassVar[tuple[float, ...]]  # The DINOv2 layers that it reads, as fractions of their count.

    @abstractmethod
    def forward(self, features: Tensor, square_size: float, calibration: Calibration) -> tuple[Tensor, HeadOutputs]:
        """Map N×rows×columns×D patch features to each patch's artifact logit and the per-image outputs."""


class ScaleHeads(nn.Module):
    """The heads for one range of image sizes.

    One classifier for both annotated and synthetic artifacts is less accurate on each than these two together.
    """

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.annotated_head = PatchClassifier(width, hidden_width)
        self.synthetic_head = PatchClassifier(width, hidden_width)
        self.global_head = nn.Linear(width, 2)

    def forward(self, features: Tensor, calibration: Calibration) -> tuple[Tensor, HeadOutputs]:
        annotated_logits = smooth_logits(self.annotated_head(features))
        synthetic_logits = smooth_logits(self.synthetic_head(features))
        top_count = math.ceil(calibration["top_patch_fraction"] * annotated_logits[0].numel())
        annotated_logit = annotated_logits.flatten(1).topk(top_count).values.mean(1)
        synthetic_logit = calibration["synthetic_gain"] * synthetic_logits.amax((1, 2)) + calibration["synthetic_bias"]
        artifact_logit = torch.logaddexp(annotated_logit, synthetic_logit)

        mean_features = features.mean((1, 2))
        degradation_score, corruption_score = self.global_head(mean_features).unbind(1)
        outputs = HeadOutputs(artifact_logit, degradation_score, corruption_score, mean_features)
        return torch.logaddexp(annotated_logits, synthetic_logits), outputs

    def shift_outputs(self, shifts: Tensor, calibration: Calibration) -> None:
        """Add three `shifts` to `HeadOutputs.stack_scores`, by changing the biases."""
        self.annotated_head.get_parameter("layers.2.bias").add_(shifts[0])
        self.synthetic_head.get_parameter("layers.2.bias").add_(shifts[0] / calibration["synthetic_gain"])
        self.global_head.bias.add_(shifts[1:])


class PatchHeads(BaseHeads):
    feature_depths = (6 / 12, 8 / 12, 10 / 12, 1.0)
    small_hidden_width = 160
    large_hidden_width = 320

    def __init__(self, layer_width: int) -> None:
        super().__init__()
        width = layer_width * len(self.feature_depths)
        self.small = ScaleHeads(width, self.small_hidden_width)
        self.large = ScaleHeads(width, self.large_hidden_width)

    def forward(self, features: Tensor, square_size: float, calibration: Calibration) -> tuple[Tensor, HeadOutputs]:
        heads = self.small if square_size <= calibration["max_small_size"] else self.large
        return heads.forward(features, calibration)
