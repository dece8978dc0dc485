"""Build the pretrained detector's training data: patch features of annotated samples and of augmented photos."""

import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2

from ganeval.images.augmentations.context import Augmentation
from ganeval.images.augmentations.global_augmentations import (
    BENIGN_AUGMENTATIONS,
    CORRUPTIONS,
    blend_perlin_collage,
    generate_augmented_batches,
)
from ganeval.images.augmentations.local_artifacts import generate_artifact_batches
from ganeval.images.augmentations.perturbations import add_faint_noise
from ganeval.images.augmentations.primitives import apply_jpeg_compression, round_to_uint8
from ganeval.images.conversion import pil_to_tensor
from ganeval.images.transforms import resize_images
from ganeval.models.dinov2 import PatchFeatureExtractor
from ganeval.pd.patch_detector.calibration import INITIAL_CALIBRATION
from ganeval.pd.patch_detector.heads import PatchHeads, compute_patch_grid

FOLD_COUNT = 5
PHOTO_SIZE = 256
ANNOTATED_SIZE = 448
JPEG_QUALITY = 85
MIN_CROP_AREA = 0.36
MIN_VISIBLE_CHANGE = 0.03  # A patch whose pixels an artifact changes by less, in [0, 1], has no label.
CORRUPTED_STRIDE = 2  # Corruption is easy to learn, so only every second image is corrupted.


@dataclass(frozen=True)
class LabelledImages:
    images: Tensor  # N×3×H×W, uint8.
    masks: Tensor  # N×1×H×W, uint8: 255 inside an artifact's box.
    is_flawed: Tensor  # It may be true for an image without a box.
    folds: Tensor


@dataclass(frozen=True)
class PatchSet:
    """Features and labels of N images of one size."""

    features: Tensor  # N×rows×columns×D, float16.
    coverage: Tensor  # N×rows×columns: the fraction of each patch that is an artifact, or NaN if that is unknown.
    is_flawed: Tensor
    folds: Tensor


class View(NamedTuple):
    """One pass over all the images, at one size."""

    annotated: PatchSet
    photos: PatchSet
    synthetic: PatchSet  # Photos with local artifacts.
    degraded: PatchSet  # The paper's collages, of two images.
    corrupted: PatchSet  # Blurred, noisy or warped images.


def load_annotated_images(directory: Path) -> LabelledImages:
    """Load generated images, whose metadata.jsonl has `file_name`, `text` and `flaws`. A prompt has only one fold.

    `flaws` lists boxes as (left, top, right, bottom). It is empty for a clean image, and null if a flaw has no box.
    """
    rows = [json.loads(line) for line in (directory / "metadata.jsonl").read_text("utf-8").splitlines()]
    images = []
    masks = []
    for row in rows:
        image = Image.open(directory / row["file_name"])
        mask = Image.new("L", image.size)
        for box in row["flaws"] or ():
            ImageDraw.Draw(mask).rectangle(box, fill=255)
        images.append(_fit_to_square(image, ANNOTATED_SIZE))
        masks.append(_fit_to_square(mask, ANNOTATED_SIZE)[:1])
    is_flawed = torch.tensor([row["flaws"] != [] for row in rows])
    folds = torch.tensor([zlib.crc32(row["text"].encode()) % FOLD_COUNT for row in rows])
    return LabelledImages(torch.stack(images), torch.stack(masks), is_flawed, folds)


def load_photos(directory: Path) -> LabelledImages:
    images = torch.stack([_fit_to_square(Image.open(path), PHOTO_SIZE) for path in sorted(directory.glob("*.jpg"))])
    count = len(images)
    masks = torch.zeros_like(images[:, :1])
    return LabelledImages(images, masks, torch.zeros(count, dtype=torch.bool), torch.arange(count) % FOLD_COUNT)


def _fit_to_square(image: Image.Image, size: int) -> Tensor:
    return pil_to_tensor(ImageOps.fit(image.convert("RGB"), (size, size)))


def build_view(
    annotated: LabelledImages, photos: LabelledImages, size: int, network: PatchFeatureExtractor, *, augment: bool
) -> View:
    """Extract one view. Without `augment`, its annotated images and photos are only resized. It uses the global RNG."""
    rng = torch.Generator().manual_seed(int(torch.randint(2**31, [])))
    annotated = _crop_randomly(annotated, size) if augment else _resize_labelled_images(annotated, size)
    photos = _crop_randomly(photos, size) if augment else _resize_labelled_images(photos, size)
    grid = compute_patch_grid((size, size), (size, size), INITIAL_CALIBRATION)

    def extract_features(images: Tensor) -> Tensor:
        features = []
        for batch in images.split(network.get_batch_size(grid)):
            if augment:
                batch = add_faint_noise(batch / 255, rng)
            features.append(network(batch, grid, PatchHeads.feature_depths).half().cpu())
        return torch.cat(features)

    def build_uniform_set(images: Tensor, folds: Tensor, is_flawed: bool) -> PatchSet:
        coverage = torch.full((len(images), *grid), float(is_flawed))
        return PatchSet(extract_features(images), coverage, torch.full([len(images)], is_flawed), folds)

    def augment_images(images: Tensor, augmentations: Sequence[Augmentation]) -> Tensor:
        return _concatenate_as_uint8(generate_augmented_batches(images, len(images), augmentations, rng))

    box_coverage = F.adaptive_avg_pool2d(annotated.masks[:, 0] / 255, grid)
    box_coverage[annotated.is_flawed & (box_coverage.amax((1, 2)) == 0)] = torch.nan

    artifact_batches = list(generate_artifact_batches(photos.images, len(photos.images), rng))
    artifact_images = _concatenate_as_uint8(batch.images for batch in artifact_batches)
    artifact_coverage = F.adaptive_avg_pool2d(torch.cat([batch.masks for batch in artifact_batches]), grid)
    changes = F.adaptive_avg_pool2d(torch.cat([batch.differences for batch in artifact_batches]), grid)
    artifact_coverage[(artifact_coverage > 0.5) & (changes < MIN_VISIBLE_CHANGE)] = torch.nan

    # Generated images are degraded too, or the global heads would separate the two sets by their style.
    benign_images = augment_images(photos.images, BENIGN_AUGMENTATIONS) if augment else photos.images
    mixed_images = torch.cat([benign_images, annotated.images])
    mixed_folds = torch.cat([photos.folds, annotated.folds])
    degraded_images = augment_images(mixed_images, [blend_perlin_collage])
    corrupted_images = augment_images(mixed_images[::CORRUPTED_STRIDE], CORRUPTIONS)
    return View(
        annotated=PatchSet(extract_features(annotated.images), box_coverage, annotated.is_flawed, annotated.folds),
        photos=build_uniform_set(benign_images, photos.folds, is_flawed=False),
        synthetic=PatchSet(extract_features(artifact_images), artifact_coverage, ~photos.is_flawed, photos.folds),
        degraded=build_uniform_set(degraded_images, mixed_folds, is_flawed=True),
        corrupted=build_uniform_set(corrupted_images, mixed_folds[::CORRUPTED_STRIDE], is_flawed=True),
    )


def _concatenate_as_uint8(batches: Iterable[Tensor]) -> Tensor:
    return torch.cat([round_to_uint8(255 * batch) for batch in batches])


def _resize_labelled_images(labelled: LabelledImages, size: int) -> LabelledImages:
    images = resize_images(labelled.images, (size, size))
    masks = resize_images(labelled.masks, (size, size))
    return LabelledImages(images, masks, labelled.is_flawed, labelled.folds)


def _crop_randomly(labelled: LabelledImages, size: int) -> LabelledImages:
    """Crop and flip each image with its mask.

    The annotated images first get the photos' resolution and compression, by which a head could tell them apart.
    """
    images = labelled.images
    masks = labelled.masks
    if images.shape[-1] > PHOTO_SIZE:
        reduced = _resize_labelled_images(labelled, PHOTO_SIZE)
        images = apply_jpeg_compression(reduced.images, JPEG_QUALITY)
        masks = reduced.masks
    transform = v2.Compose([v2.RandomResizedCrop(size, (MIN_CROP_AREA, 1), (1, 1)), v2.RandomHorizontalFlip()])
    crops = torch.stack([transform(channels) for channels in torch.cat([images, masks], 1)])
    return LabelledImages(crops[:, :3], crops[:, 3:], labelled.is_flawed, labelled.folds)
