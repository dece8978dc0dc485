"""Each sample's similarity to a few photos of one subject: the DINO score of the DreamBooth paper, on DINOv2."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ganeval.images.transforms import Size, iterate_batch_results
from ganeval.models.dinov2 import PatchFeatureExtractor
from ganeval.pd.patch_detector.calibration import INITIAL_CALIBRATION
from ganeval.pd.patch_detector.heads import compute_patch_grid
from ganeval.pd.preprocessing import ImageRecord, InputSize
from ganeval.pd.reference import Reference
from ganeval.pd.settings import Settings
from ganeval.runtime.devices import AdaptiveBatchSize

MAX_REAL_COUNT = 64  # Larger sets seldom show one subject, and the score costs a forward pass.


def is_likeness_enabled(settings: Settings, real_count: int) -> bool:
    if settings.likeness is None:
        return settings.planted_flaws and real_count <= MAX_REAL_COUNT
    return settings.likeness


@dataclass(frozen=True)
class LikenessScorer:
    network: PatchFeatureExtractor
    input_size: InputSize
    mean_real_embedding: Tensor

    @classmethod
    def from_reference(cls, reference: Reference, network: PatchFeatureExtractor) -> "LikenessScorer":
        size = reference.input_sizes.detail
        crops = reference.load_crops(range(min(len(reference.indices), MAX_REAL_COUNT)), size)
        return cls(network, size, _embed_crops(crops, size, network).mean(0))

    def compute_scores(self, records: Sequence[ImageRecord]) -> list[float]:
        """Compute each image's mean cosine similarity to the real images."""
        size = self.input_size

        def embed_batch(images: Tensor, _indices: list[int]) -> Tensor:
            return _embed_crops(size.resize_and_crop(images), size, self.network)

        batch_size = AdaptiveBatchSize(self.network.get_batch_size(_compute_grid(size)))
        embeddings = iterate_batch_results([record.detail_pixels for record in records], embed_batch, batch_size)
        return list((torch.stack(list(embeddings)) @ self.mean_real_embedding).tolist())


def _compute_grid(size: InputSize) -> Size:
    return compute_patch_grid(size, size, INITIAL_CALIBRATION)


def _embed_crops(crops: Tensor, size: InputSize, network: PatchFeatureExtractor) -> Tensor:
    return F.normalize(network.extract_class_tokens(crops, _compute_grid(size))).cpu()
