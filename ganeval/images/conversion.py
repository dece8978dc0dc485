"""Convert tensors, arrays and PIL images to uint8 RGB. Every image enters the library through `to_batch`."""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from einops import rearrange, repeat
from PIL import Image
from torch import Tensor

from ganeval.images.pil_images import UINT16_MAX, HighDepthImage, check_pixel_count, decode_pil
from ganeval.images.value_ranges import MIN_IMAGE_COUNT, Normalised, RangeStatistics, ValueRange, format_range_error
from ganeval.runtime.devices import get_scoring_device
from ganeval.samples import Batch, Sample

BLACK_NOTE = "all black"
MIN_IMAGE_SIZE = 5  # A smaller height or width could be mistaken for the channel dimension.
RANGE_CHECK_VALUE_COUNT = 4096  # About this many values per image are checked against `value_range`.


@dataclass(frozen=True)
class QuantisedBatch(Batch):
    """A batch with the statistics of its values before their conversion to uint8."""

    statistics: RangeStatistics = field(default_factory=RangeStatistics)


@dataclass(frozen=True)
class _QuantisedChunk:
    """Converted images of one size."""

    images: Tensor  # uint8, N×3×H×W.
    is_diverged: list[bool]  # Whether each image has NaN or infinity, or is far outside `value_range`.
    range_error: str | None
    statistics: RangeStatistics


def to_batch(
    images: Any, samples: list[Sample], value_range: ValueRange | None, *, live: bool, black_is_diverged: bool = False
) -> QuantisedBatch:
    """Convert an array, a tensor, or a list of those or of PIL images, and set each sample's size and status.

    A black image is "diverged" with `live` or `black_is_diverged`, and otherwise "blank".
    """
    check_image_count(images, len(samples))
    if isinstance(images, list | tuple):  # A list's images may differ in size, so they are converted separately.
        pairs = zip(images, samples, strict=True)
        chunks = [_quantise_image(image, sample, value_range, live) for image, sample in pairs]
    else:
        chunks = [_quantise_array(images, samples, value_range, live)]

    quantised_images: list[Tensor] = []
    diverged_flags = []
    maxima = []
    for chunk in chunks:
        quantised_images.extend(chunk.images)
        diverged_flags += chunk.is_diverged
        maxima += chunk.images.amax((1, 2, 3)).tolist()

    for sample, image, is_diverged, maximum in zip(samples, quantised_images, diverged_flags, maxima, strict=True):
        sample.size = (image.shape[1], image.shape[2])
        if sample.status == "ok" and is_diverged:
            sample.status = "diverged"
            sample.note = "NaN, or far outside value_range"
        elif sample.status == "ok" and maximum == 0:
            sample.status = "diverged" if live or black_is_diverged else "blank"
            sample.note = BLACK_NOTE

    # `value_range` is reported as wrong only if the check fails for at least half of the images.
    range_errors = [chunk.range_error for chunk in chunks if chunk.range_error]
    range_error = range_errors[0] if range_errors and 2 * len(range_errors) >= len(chunks) else None
    statistics = reduce(RangeStatistics.merge, (chunk.statistics for chunk in chunks), RangeStatistics())
    return QuantisedBatch(samples, quantised_images, range_error, statistics)


def check_image_count(images: Any, expected_count: int) -> None:
    is_sequence = isinstance(images, Tensor | np.ndarray | list | tuple)
    if not is_sequence or len(images) != expected_count:
        received = len(images) if is_sequence else type(images).__name__
        raise ValueError(f"Expected {expected_count} images as a tensor, an array or a list, got {received}.")


def pil_to_tensor(image: Image.Image) -> Tensor:
    """Return upright uint8 sRGB, 3×H×W, with transparency composited on white."""
    return to_batch([image], [Sample(0)], None, live=False).images[0]


def _quantise_image(image: Any, sample: Sample, value_range: ValueRange | None, live: bool) -> _QuantisedChunk:
    if isinstance(image, Image.Image):
        image = decode_pil(image)
    if isinstance(image, HighDepthImage):
        return _quantise_high_depth_image(image, sample, value_range, live)
    if not isinstance(image, Tensor | np.ndarray):
        raise ValueError(f"Expected each image as a tensor, an array or a PIL image, got {type(image).__name__}.")
    return _quantise_array(image[None], [sample], value_range, live)


def _quantise_high_depth_image(
    image: HighDepthImage, sample: Sample, value_range: ValueRange | None, live: bool
) -> _QuantisedChunk:
    """Convert one image. Without `value_range`, values that fit in uint16 are scaled from its full range."""
    values = image.values
    if value_range is None and (values.dtype.kind == "f" or values.min() < 0 or values.max() > UINT16_MAX):
        raise ValueError(
            f"The image {sample.label} has {values.dtype.name} values from {values.min():g} to {values.max():g}. "
            "Pass value_range=(low, high), with the values that represent black and white."
        )
    channels_first = values.transpose(2, 0, 1)
    chunk = _quantise_array(channels_first[None], [sample], value_range or (0, UINT16_MAX), live)
    pixels = image.convert_quantised(chunk.images[0])
    return replace(chunk, images=pixels[None], statistics=replace(chunk.statistics, value_range=value_range))


def _quantise_array(images: Any, samples: list[Sample], value_range: ValueRange | None, live: bool) -> _QuantisedChunk:
    batch = _convert_to_nchw(images)
    is_diverged = [False] * len(batch)
    range_error = None
    statistics = RangeStatistics(has_8_bit_images=any(sample.status != "unreadable" for sample in samples))

    if batch.dtype == torch.bool:
        batch = batch.to(torch.uint8) * 255
    if batch.dtype != torch.uint8:
        if value_range is None:
            raise ValueError(
                f"{batch.dtype} images need value_range, such as (-1, 1) or (0, 1), got None. "
                f"Their values run from {batch.float().min():.3g} to {batch.float().max():.3g}."
            )
        batch = batch.float()
        statistics = _compute_range_statistics(batch, samples, value_range)
        if isinstance(value_range, Normalised):
            batch = value_range.denormalise(batch)
            value_range = (0, 1)
        low, high = value_range
        range_error, is_out_of_range = _check_range(batch, low, high, live)
        batch = (batch - low).mul_(255 / (high - low))
        is_finite = batch.sum((1, 2, 3)).isfinite()
        is_diverged = (is_out_of_range | ~is_finite).tolist()
        batch = batch.nan_to_num_(0).clamp_(0, 255).round_().to(torch.uint8)

    if batch.shape[1] == 4:  # RGBA is composited on white.
        colour = batch[:, :3]
        alpha = batch[:, 3:]
        batch = (255 - (255.0 - colour) * alpha / 255).round().to(torch.uint8)
    return _QuantisedChunk(batch.expand(-1, 3, -1, -1), is_diverged, range_error, statistics)


def convert_to_tensor(images: Any) -> Tensor:
    if isinstance(images, Tensor):
        return images.detach()
    array = np.asarray(images)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))  # PyTorch has only the native byte order.


def _convert_to_nchw(images: Any) -> Tensor:
    batch = convert_to_tensor(images)
    shape = tuple(batch.shape)
    batch = batch.to(get_scoring_device(batch.device))

    # Move the channels to dimension -3.
    if batch.ndim == 3:
        batch = batch[:, None]
    if batch.ndim in (4, 5):
        if batch.shape[-3] not in (1, 3) and batch.shape[-1] in (1, 3, 4):
            batch = batch.movedim(-1, -3)
        if batch.shape[-3] == 4 and batch.is_floating_point():
            raise ValueError(
                f"Expected float images with 1 or 3 channels, got 4 channels in shape {shape}. "
                "Decode latents to images, or remove the alpha channel."
            )

    if batch.ndim == 4 and batch.shape[1] == 3 and batch.shape[2:] == (4, 4):  # A progressive GAN's first resolution.
        batch = repeat(batch, "n c h w -> n c (h 2) (w 2)")
    if batch.ndim == 5:  # A story's frames are concatenated horizontally.
        batch = rearrange(batch, "n frames c h w -> n c h (frames w)")
    if batch.ndim != 4 or batch.shape[1] not in (1, 3, 4) or min(batch.shape[2:]) < MIN_IMAGE_SIZE:
        raise ValueError(
            f"Expected images as N×C×H×W, N×H×W×C or N×H×W, with 1 or 3 channels and with H and W of at least "
            f"{MIN_IMAGE_SIZE}, got shape {shape}."
        )
    check_pixel_count(width=batch.shape[3], height=batch.shape[2])
    return batch


def _check_range(batch: Tensor, low: float, high: float, live: bool) -> tuple[str | None, Tensor]:
    """Return an error message if the declared range seems wrong, and a mask of the images that are far outside it.

    Generators without a final tanh overshoot their range, so a few outliers are only clipped.
    """
    stride = 1 + 2 * (batch[0].numel() // (2 * RANGE_CHECK_VALUE_COUNT))  # An even stride could skip whole columns.
    values = batch.flatten(1)[:, ::stride].float()
    range_width = high - low
    midpoint = (low + high) / 2
    is_outlier = (values - midpoint).abs() > 1.5 * range_width
    is_out_of_range = is_outlier.float().mean(1) > 0.25

    values = values[values.isfinite()]
    if not len(values):
        return None, is_out_of_range
    is_mostly_out_of_range = is_out_of_range.float().mean() >= 0.5
    seems_signed = low >= 0 and (values < low - 0.05 * range_width).float().mean() > 0.1
    outside_fraction = ((values - midpoint).abs() > 0.55 * range_width).float().mean()
    # Normalised images exceed the range by a bounded amount, whereas a generator's overshoot is unbounded.
    seems_normalised = not live and outside_fraction > 0.1 and not is_outlier.any()
    if is_mostly_out_of_range or seems_signed or seems_normalised:
        return format_range_error(low, high, values.min().item(), values.max().item()), is_out_of_range
    return None, is_out_of_range


def _compute_range_statistics(batch: Tensor, samples: list[Sample], value_range: ValueRange | None) -> RangeStatistics:
    """Return the extremes of a float `batch`, excluding the images that have NaN or infinity."""
    extremes = torch.stack([batch.amin((1, 2, 3)), batch.amax((1, 2, 3))], dim=1).cpu()
    is_finite = extremes.isfinite().all(1)
    indices = [sample.index for sample, is_included in zip(samples, is_finite.tolist(), strict=True) if is_included]
    if not indices:
        return RangeStatistics(value_range)
    minimum, maximum = extremes[is_finite].aminmax()
    return RangeStatistics(value_range, minimum.item(), maximum.item(), frozenset(indices[:MIN_IMAGE_COUNT]))
