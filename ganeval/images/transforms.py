"""Batch, resize, crop and encode images after their conversion to uint8 RGB tensors."""

import io
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from ganeval.runtime.devices import AdaptiveBatchSize
from ganeval.runtime.disk_array import DiskArray

T = TypeVar("T")
Size = tuple[int, int]  # Height and width.
MAX_BATCH_PIXELS = 2**22
MAX_GPU_DOWNSCALE_FACTOR = 32  # CUDA's antialiasing runs out of shared memory at a factor of about 94.
MIN_PREVIEW_SIZE = 256
MAX_PREVIEW_SIZE = 1024
TOTAL_PREVIEW_PIXELS = 256 * 1024**2  # About 50 MB for an evaluation.
MAX_LOSSLESS_PREVIEW_SIZE = 128  # Images up to this size are shown enlarged, where JPEG's blocks would be visible.


def iterate_batch_results(
    images: Sequence[Tensor] | Sequence[DiskArray],
    function: Callable[[Tensor, list[int]], Iterable[T]],
    batch_size: AdaptiveBatchSize,
    group_keys: Sequence[Hashable] = (),
) -> Iterator[T]:
    """Yield the items of `function(batch, indices)` for batches of consecutive images, loading one batch at a time.

    A batch's images have the same shape, and the same entry in `group_keys` if that is given.
    """

    def process_batch(indices: list[int]) -> Iterable[T]:
        return function(_stack_images([images[index] for index in indices]), indices)

    def get_group_key(index: int) -> Hashable:
        return images[index].shape, group_keys[index] if group_keys else None

    for _, indices in groupby(range(len(images)), get_group_key):
        for results in batch_size.map_batches(process_batch, list(indices)):
            yield from results


def map_batches_by_shape(
    images: Sequence[Tensor], function: Callable[[Tensor], Iterable[T]], max_pixels: int = MAX_BATCH_PIXELS
) -> list[T]:
    """Call `function` on batches of equally shaped images, consecutive or not, and return one result for each image."""
    groups = defaultdict(list)
    for index, image in enumerate(images):
        groups[image.shape, image.device].append(index)

    results: dict[int, T] = {}
    for (shape, _), indices in groups.items():
        size = max(1, max_pixels // (shape[-2] * shape[-1]))
        # `function` may have side effects, so an out-of-memory error is raised rather than retried.
        batch_size = AdaptiveBatchSize(size, min_size=size)
        group = [images[index] for index in indices]
        group_results = iterate_batch_results(group, lambda batch, _: function(batch), batch_size)
        results.update(zip(indices, group_results, strict=True))
    return [results[index] for index in range(len(images))]


def _stack_images(images: Sequence[Tensor | DiskArray]) -> Tensor:
    """Stack images, keeping the channels-last layout of decoded files, which resizing and encoding need too."""
    tensors = [torch.from_numpy(image.read()) if isinstance(image, DiskArray) else image for image in images]
    if tensors[0].ndim == 3 and tensors[0].stride(0) == 1:
        return torch.stack([tensor.permute(1, 2, 0) for tensor in tensors]).permute(0, 3, 1, 2)
    return torch.stack(tensors)


def resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize N×C×H×W images bilinearly, with antialiasing. uint8 stays uint8, and float stays differentiable."""
    if tuple(images.shape[2:]) == tuple(size):
        return images
    downscale_factor = max(old / new for old, new in zip(images.shape[2:], size, strict=True))
    if images.device.type != "cpu" and downscale_factor > MAX_GPU_DOWNSCALE_FACTOR:
        return resize_images(images.cpu(), size).to(images.device)
    if images.is_floating_point() or images.device.type == "cpu":
        images = images.contiguous(memory_format=torch.channels_last)
        return F.interpolate(images, size, mode="bilinear", antialias=True)
    return resize_images(images.float(), size).round().to(torch.uint8)


def scale_size(size: Sequence[int], factor: float) -> Size:
    height, width = size
    return max(1, round(height * factor)), max(1, round(width * factor))


def crop_centre(images: Tensor, size: Sequence[int]) -> Tensor:
    """Crop the centre of N×C×H×W images, which must be at least as large as `size`."""
    height, width = size
    top = (images.shape[2] - height) // 2
    left = (images.shape[3] - width) // 2
    return images[:, :, top : top + height, left : left + width]


def tensor_to_pil(image: Tensor) -> Image.Image:
    """Convert a uint8 3×H×W image."""
    image = image.cpu()
    if image.is_contiguous():  # Pillow interleaves whole planes over ten times as fast as NumPy does.
        return Image.merge("RGB", [Image.fromarray(plane) for plane in image.numpy()])
    return Image.fromarray(image.permute(1, 2, 0).numpy())


def encode_image(image: Image.Image, image_format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_previews(
    images: Tensor, count: int | None = None, max_lossless_size: int = MAX_LOSSLESS_PREVIEW_SIZE
) -> list[DiskArray]:
    """Encode previews for galleries. Given an evaluation's sample `count`, they fill `TOTAL_PREVIEW_PIXELS`."""
    budget_size = round((TOTAL_PREVIEW_PIXELS / count) ** 0.5) if count else 0
    preview_size = min(max(budget_size, MIN_PREVIEW_SIZE), MAX_PREVIEW_SIZE)
    longer_side = max(images.shape[2:])
    previews = resize_images(images, scale_size(images.shape[2:], min(1, preview_size / longer_side))).cpu()
    if longer_side <= max_lossless_size:
        files = [encode_image(tensor_to_pil(preview), "PNG", compress_level=1) for preview in previews]
    else:
        files = [encode_image(tensor_to_pil(preview), "JPEG", quality=85) for preview in previews]
    return [DiskArray(np.frombuffer(file, np.uint8)) for file in files]
