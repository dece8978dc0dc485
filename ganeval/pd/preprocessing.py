"""Resize images and extract their features. Real and generated images take the same code path."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ganeval.appearance.image_statistics import compute_image_statistics
from ganeval.images.hashing import hash_image
from ganeval.images.transforms import Size, crop_centre, map_batches_by_shape, resize_images
from ganeval.models.cnn_features import CnnFeatureExtractor
from ganeval.pd.diagnostics.copy_matching import compute_thumbnails
from ganeval.pd.diagnostics.duplicate_search import compute_fingerprints
from ganeval.pd.settings import Settings
from ganeval.runtime.disk_array import DiskArray

# Part of the cache key of the real images' features. Increment it when any value of `stack_records` changes.
PREPROCESSING_VERSION = 2
MAX_ASPECT_RATIO = 4.0
SIZE_MISMATCH_FACTOR = 0.75
MAX_NATIVE_SIZE = 2**16


class InputSize(NamedTuple):
    """The height and width of a network's input."""

    height: int
    width: int

    def resize_to_cover(self, images: Tensor) -> Tensor:
        """Resize N×C×H×W images to the smallest size that covers this one. Only extreme aspect ratios change."""
        height, width = images.shape[2:]
        factor = max(self.height / height, self.width / width)
        new_height = min(max(round(height * factor), self.height), int(MAX_ASPECT_RATIO * self.height))
        new_width = min(max(round(width * factor), self.width), int(MAX_ASPECT_RATIO * self.width))
        return resize_images(images, (new_height, new_width))

    def resize_and_crop(self, images: Tensor) -> Tensor:
        return crop_centre(self.resize_to_cover(images), self)


class InputSizes(NamedTuple):
    heatmap: InputSize  # For the heatmaps, the linear probe and the U-Nets.
    detail: InputSize  # For the patch network. It is at least as large as `heatmap`.
    # For the image statistics: the median shorter side of the real or the generated images, whichever is less.
    native_size: int = MAX_NATIVE_SIZE


def select_input_sizes(generated_sizes: Sequence[Size], real_sizes: Sequence[Size], settings: Settings) -> InputSizes:
    max_detail_size = max(settings.size, settings.detail_size) if settings.planted_flaws else settings.size
    return InputSizes(
        heatmap=_select_input_size(generated_sizes, real_sizes, settings.size),
        detail=_select_input_size(generated_sizes, real_sizes, max_detail_size),
        native_size=min(_compute_median_shorter_side(generated_sizes), _compute_median_shorter_side(real_sizes)),
    )


def _select_input_size(generated_sizes: Sequence[Size], real_sizes: Sequence[Size], max_size: int) -> InputSize:
    """Select a size with the generated images' aspect ratio that does not exceed either set's median size.

    `max_size`, like every scalar size here, is the side of a square with the same area.
    """
    aspect_ratios = sorted(width / height for height, width in generated_sizes)
    median_aspect_ratio = aspect_ratios[len(aspect_ratios) // 2]
    stretch = math.sqrt(min(max(median_aspect_ratio, 1 / MAX_ASPECT_RATIO), MAX_ASPECT_RATIO))

    def compute_median_size(sizes: Sequence[Size]) -> float:
        return float(np.median([min(height * stretch, width / stretch) for height, width in sizes]))

    generated_size = compute_median_size(generated_sizes)
    real_size = compute_median_size(real_sizes)
    size = min(generated_size, real_size)
    if abs(generated_size - real_size) > 0.5:
        # One set is resized more than the other. Shrinking both further removes the detail in which filters differ.
        size = max(16, size * SIZE_MISMATCH_FACTOR)
    size = min(size, max_size)
    return InputSize(max(8, round(size / stretch)), max(8, round(size * stretch)))


def _compute_median_shorter_side(sizes: Sequence[Size]) -> int:
    return round(float(np.median([min(size) for size in sizes])))


@dataclass(frozen=True)
class ImageRecord:
    """All that PD keeps of one image."""

    input_sizes: InputSizes
    pixels: DiskArray  # The whole image, resized to cover `input_sizes.heatmap`: uint8, 3×H×W.
    detail_pixels: DiskArray  # The same for `input_sizes.detail`.
    content_hash: int  # A hash of `pixels`.
    descriptors: dict[str, np.ndarray]  # From `_compute_descriptors`, or empty if there is no backbone.

    def load_crop(self, size: InputSize) -> Tensor:
        """Load the centre crop for one of the two `input_sizes`."""
        pixels = self.pixels if size == self.input_sizes.heatmap else self.detail_pixels
        return size.resize_and_crop(torch.from_numpy(pixels.read())[None])[0]


def preprocess_images(
    images: Sequence[Tensor], get_input_sizes: Callable[[Size], InputSizes], backbone: CnnFeatureExtractor | None
) -> list[ImageRecord]:
    def preprocess_batch(batch: Tensor) -> Iterator[ImageRecord]:
        # Resizing rounds differently on a GPU. That would change the hashes, and so the folds and the training data.
        batch = batch.cpu()
        input_sizes = get_input_sizes((batch.shape[2], batch.shape[3]))
        resized = input_sizes.heatmap.resize_to_cover(batch)
        descriptors = _compute_descriptors(batch, resized, input_sizes, backbone) if backbone else {}

        resized = resized.contiguous()
        pixels = [DiskArray(array) for array in resized.numpy()]
        detail_pixels = pixels
        if input_sizes.detail != input_sizes.heatmap:
            detail_arrays = input_sizes.detail.resize_to_cover(batch).contiguous().numpy()
            detail_pixels = [DiskArray(array) for array in detail_arrays]
        for index, image in enumerate(resized):
            image_descriptors = {key: rows[index] for key, rows in descriptors.items()}
            yield ImageRecord(input_sizes, pixels[index], detail_pixels[index], hash_image(image), image_descriptors)

    return map_batches_by_shape(images, preprocess_batch)


def _compute_descriptors(
    images: Tensor, resized_images: Tensor, input_sizes: InputSizes, backbone: CnnFeatureExtractor
) -> dict[str, np.ndarray]:
    """Compute what the comparison with real images needs. The cache and callback checkpoints store these keys."""
    crops = input_sizes.heatmap.resize_and_crop(resized_images)
    return {
        "features": backbone(crops).half().cpu().numpy(),
        "fingerprints": compute_fingerprints(crops).numpy(),  # For finding duplicates.
        "thumbnails": compute_thumbnails(images).numpy(),  # For finding copies of real images.
        "traits": compute_image_statistics(images, input_sizes.native_size).numpy(),
    }


def add_paired_thumbnails(records: Sequence[ImageRecord], paired_images: Sequence[Tensor]) -> list[ImageRecord]:
    """Add the thumbnail of each sample's target or input, by which its counterpart among the real images is found."""
    thumbnails = map_batches_by_shape(paired_images, lambda images: compute_thumbnails(images.cpu()).numpy())
    return [
        replace(record, descriptors=record.descriptors | {"paired_thumbnails": thumbnail})
        for record, thumbnail in zip(records, thumbnails, strict=True)
    ]


def stack_records(records: Sequence[ImageRecord]) -> dict[str, Tensor]:
    """Stack the descriptors, and the content hashes under "keys"."""
    columns = {}
    for key in records[0].descriptors:
        columns[key] = torch.from_numpy(np.array([record.descriptors[key] for record in records]))
    return columns | {"keys": stack_content_hashes(records)}


def stack_content_hashes(records: Sequence[ImageRecord]) -> Tensor:
    return torch.tensor([record.content_hash for record in records])
