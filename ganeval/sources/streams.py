"""Sources that store images which are available only once: in a training loop, or in an iterable without indices."""

import itertools
import logging
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ganeval.images.conversion import QuantisedBatch, to_batch
from ganeval.images.value_ranges import RangeStatistics, ValueRange, check_value_range
from ganeval.runtime.disk_array import DiskArray
from ganeval.runtime.isolation import preserve_random_state
from ganeval.samples import Batch, Prompt, Sample
from ganeval.sources.batching import MAX_RANGE_PROBE_IMAGES, PixelBoundedSource
from ganeval.sources.datasets import convert_label_to_prompt, extract_image_and_label, find_class_names
from ganeval.sources.image_files import decode_batch
from ganeval.sources.prompt_rows import EMPTY_ROW, PromptRow

DEFAULT_CAPACITY = 2048

logger = logging.getLogger("ganeval")


class Stream(PixelBoundedSource):
    """A source that stores the first images that are added to it. `from_stream` creates one.

    Images with NaN, or with values far outside `value_range`, are not stored.

    Args:
        value_range: The values of black and white in images that are not 8-bit.
        classes: The class names in label order, or None.
        capacity: The maximum number of images to store.
    """

    def __init__(self, value_range: ValueRange | None, classes: Sequence[str] | None, capacity: int) -> None:
        self.value_range = check_value_range(value_range)
        self.classes = classes
        self.capacity = capacity
        self.size = 0
        self.prompts: list[Prompt] = []
        self._prompt_rows: list[PromptRow] = []
        self._images: list[DiskArray] = []
        self._statistics = RangeStatistics()
        self._accepted_count = 0  # The number of images in batches that were within value_range.
        self._rejected_count = 0  # The number of images in the other batches.
        self._rejection_message: str | None = None
        self._first_error: str | None = None  # An exception's traceback would keep the batch in memory.

    def add(self, images: Any, labels: Any = None) -> None:
        """Copy a batch into the stream. Once the stream is full, nothing more is stored.

        It never raises: an invalid batch is skipped, and the first error is logged.

        Args:
            images: A tensor or an array of shape (N, C, H, W), (N, H, W, C) or (N, H, W), or a list of N images, paths
                or encoded bytes. A tensor may be on any device, and may require gradients.
            labels: N class indices, one-hot vectors or strings, or None.
        """
        try:
            self._store_batch(images, labels)
            if self.size >= self.capacity or self._accepted_count >= MAX_RANGE_PROBE_IMAGES:
                self.raise_if_unusable()
        except Exception as error:
            if self._first_error is None:
                self._first_error = f"{type(error).__name__}: {error}"
                logger.error("stream.add failed, and its later errors will not be logged. %s", self._first_error)

    def raise_if_unusable(self) -> None:
        """Raise the error that `add` suppressed, if it makes the stream unusable.

        Raises:
            ValueError: If `value_range` does not fit the images, or the stream is empty because `add` failed.
        """
        if range_error := self._find_range_error():
            raise ValueError(range_error)
        if self.size == 0 and self._first_error:
            raise ValueError(f"The stream has no images, because stream.add failed with {self._first_error}")

    def count_pixels(self, index: int) -> int:
        """Look up the size of a stored image.

        Args:
            index: A sample index, in [0, `size`).

        Returns:
            The image's height × width.
        """
        return math.prod(self._images[index].shape[1:])

    def draw(self, indices: Sequence[int]) -> Batch:
        """Load stored samples.

        Args:
            indices: Sample indices, in [0, `size`).

        Returns:
            One sample and one uint8 RGB image of shape (3, H, W) for each index, in order.
        """
        samples = [self._prompt_rows[index].create_sample(index) for index in indices]
        batch = to_batch([self._images[index].read() for index in indices], samples, None, live=False)
        return replace(batch, range_error=self._find_range_error())

    def _store_batch(self, images: Any, labels: Any, rows: Sequence[PromptRow] | None = None) -> None:
        """Store a batch, or raise if it is invalid. `rows`, if given, replace `labels`."""
        free_count = self.capacity - self.size
        # A full stream inspects more batches only while those may still show that value_range is correct.
        is_range_unconfirmed = self._accepted_count < DEFAULT_CAPACITY and self._statistics.find_range_error()
        if free_count <= 0 and not is_range_unconfirmed:
            return
        if not isinstance(images, Tensor | np.ndarray | list | tuple):
            raise TypeError(f"images must be a tensor, an array or a list, got {type(images).__name__}.")
        if labels is not None and len(labels) != len(images):
            raise ValueError(f"labels must have one entry for each of the {len(images)} images, got {len(labels)}.")
        if len(images) == 0:
            return

        batch = self._convert_batch(images if is_range_unconfirmed else images[:free_count])
        if batch.range_error:
            self._rejected_count += len(batch)
            self._rejection_message = batch.range_error
            raise ValueError(batch.range_error)
        if unreadable_samples := batch.filter_by_status("unreadable").samples:
            raise ValueError(f"Image {unreadable_samples[0].label} is unreadable. {unreadable_samples[0].note}")
        self._accepted_count += len(batch)
        self._statistics = self._statistics.merge(batch.statistics)

        usable_indices = [index for index, sample in enumerate(batch.samples) if sample.status != "diverged"]
        stored_indices = usable_indices[:free_count]
        if rows is not None:
            stored_rows = [rows[index] for index in stored_indices]
        elif labels is not None:
            prompts = [convert_label_to_prompt(labels[index], self.classes) for index in stored_indices]
            stored_rows = [PromptRow(None, prompt) for prompt in prompts]
        else:
            stored_rows = [EMPTY_ROW] * len(stored_indices)
        stored_images = [DiskArray(batch.images[index].cpu().numpy()) for index in stored_indices]
        self._images += stored_images
        self._prompt_rows += stored_rows
        self.prompts += [row.prompt for row in stored_rows]
        self.size += len(stored_images)

    def _convert_batch(self, images: Any) -> QuantisedBatch:
        samples = [Sample(self._accepted_count + offset) for offset in range(len(images))]
        with torch.no_grad():
            if isinstance(images, list | tuple):
                return decode_batch(images, samples, self.value_range)
            return to_batch(images, samples, self.value_range, live=False)

    def _find_range_error(self) -> str | None:
        """Check `value_range` against all images that were added so far."""
        if self._rejected_count and self._rejected_count >= self._accepted_count:
            return self._rejection_message
        return self._statistics.find_range_error()


def from_stream(
    *, value_range: ValueRange | None = None, classes: Sequence[str] | None = None, keep: int = DEFAULT_CAPACITY
) -> Stream:
    """Create an empty source of real images, which the training loop fills with `add(images, labels)`.

    Args:
        value_range: The values of black and white in images that are not 8-bit, such as `(-1, 1)`, or a `Normalised`.
            Floating-point images require it.
        classes: The class names in label order. By default, a class index is used as its name.
        keep: The maximum number of images to store. They are stored as uint8 in temporary files.

    Returns:
        An empty stream. It never accesses the data loader.

    Raises:
        ValueError: If `value_range` is invalid.
    """
    return Stream(value_range, classes, keep)


def collect_iterable(
    items: Iterable[Any], rows: list[PromptRow] | None, value_range: ValueRange | None, image_key: str | None = None
) -> Stream:
    """Store the first DEFAULT_CAPACITY images of an iterable, which may yield single images or batches."""
    stream = from_stream(value_range=value_range, classes=find_class_names(items))
    remaining_rows = iter(rows or ())
    with preserve_random_state(0):  # The iterable may shuffle, crop or flip at random.
        for item in itertools.islice(items, stream.capacity):
            images, labels = extract_image_and_label(item, image_key)
            if not (isinstance(images, Tensor | np.ndarray) and images.ndim == 4):
                images = [images]
                labels = [labels]
            batch_rows = [next(remaining_rows, EMPTY_ROW) for _ in range(len(images))] if rows else None
            stream._store_batch(images, labels, batch_rows)
            if stream.size == stream.capacity:
                message = f"Only the first {stream.capacity} images of an iterable are used. See from_stream."
                warnings.warn(message, stacklevel=3)
                break
    stream.raise_if_unusable()
    if rows and len(rows) != stream.size:
        raise ValueError(f"prompts must have one entry for each of {stream.size} usable images, got {len(rows)}.")
    return stream
