"""Read images, labels and class names from PyTorch and Hugging Face datasets, and from data loaders."""

import copy
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from ganeval.runtime.isolation import preserve_random_state
from ganeval.samples import Prompt
from ganeval.sources.prompt_rows import PROMPT_KEYS, NoPromptFieldError, find_text_key, normalise_key

# WebDataset names each field after its file's suffix. The keys in each tuple are in order of precedence.
FORMAT_KEYS = ("jpg", "png", "jpeg", "webp", "avif", "tif", "tiff", "bmp", "gif", "ppm")
# A transform often adds "pixel_values" beside the raw image, and training uses those values.
IMAGE_KEYS = ("pixel_values", "image", "img", "images", "imgs", *FORMAT_KEYS, "image_bytes", "photo", "picture", "rgb")
# These fields may also contain text, or the conditioning of an image-to-image model.
GENERIC_KEYS = ("input", "inputs", "input_image", "x", "data")
TARGET_KEYS = ("target", "targets", "target_image", "output", "outputs", "output_image", "edited_image", "y", "gt")
PATH_KEYS = ("image_path", "img_path", "file_path", "filepath", "file_name", "filename", "path")
# The fields of image-to-image rows. Transformed tensors precede the raw images that they were computed from.
PAIR_INPUT_KEYS = (
    *("conditioning_pixel_values", "original_pixel_values", "conditioning_image", "original_image", "hint"),
    *("lq", "lr", "a", "source", "source_image", "masked_image", *GENERIC_KEYS, "label"),
)
PAIR_TARGET_KEYS = ("edited_pixel_values", "hq", "hr", "b", *TARGET_KEYS)


@runtime_checkable
class Indexable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class PairRow(NamedTuple):
    """The fields of a row of `inputs` or `targets`. If it has two images, `image` is the input."""

    image: Any
    target: Any = None
    prompt: Any = None


class DataLoaderView:
    """The (image, label) pairs that a loader's sampler selects, after its `collate_fn`.

    The loader is never iterated, since that would advance its sampler.
    """

    def __init__(self, loader: Any, image_key: str | None = None) -> None:
        self.dataset = loader.dataset
        self._image_key = image_key
        self._dataset_indices = _list_sampled_indices(loader, len(self.dataset))
        has_custom_collate = loader.batch_sampler is not None and loader.collate_fn is not default_collate
        self._collate = loader.collate_fn if has_custom_collate else None

    def __len__(self) -> int:
        return len(self._dataset_indices)

    def __getitem__(self, index: int) -> Any:
        return self.extract_fields(index, partial(extract_image_and_label, image_key=self._image_key))

    def extract_fields(self, index: int, extract: Callable[[Any], tuple[Any, ...]]) -> tuple[Any, ...]:
        """Return the fields that `extract` finds in one row, without a batch dimension."""
        row = self.dataset[self._dataset_indices[index]]
        if self._collate is None:
            return extract(row)
        return tuple(None if field is None else field[0] for field in extract(self._collate([row])))


def _list_sampled_indices(loader: DataLoader[Any], dataset_size: int) -> Sequence[int]:
    """Return one epoch's sorted indices. There are at most `dataset_size`, since some samplers are infinite."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while hasattr(sampler, "batch_sampler"):  # Accelerate wraps the batch sampler in a shard.
        sampler = sampler.batch_sampler
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
        yields_batches = False
    else:
        yields_batches = loader.batch_sampler is not None
    if isinstance(sampler, SequentialSampler | RandomSampler | DistributedSampler):
        return range(dataset_size)

    # The copy has separate iteration and generator state, but shares the dataset.
    sampler_copy = copy.deepcopy(sampler, memo={id(loader.dataset): loader.dataset})
    with preserve_random_state(0):
        indices = itertools.chain.from_iterable(sampler_copy) if yields_batches else sampler_copy
        return sorted(int(index) for index in itertools.islice(indices, dataset_size))


def find_class_names(dataset: Any) -> Sequence[str] | None:
    """Return torchvision's `classes` or the label names in Hugging Face's `features`, also through a Subset."""
    if hasattr(dataset, "dataset"):
        return find_class_names(dataset.dataset)
    if classes := getattr(dataset, "classes", None):
        return classes
    label_column = getattr(dataset, "features", {}).get("label")
    return getattr(label_column, "names", None)


def extract_image_and_label(row: Any, image_key: str | None = None) -> tuple[Any, Any]:
    """Return the image, which may be encoded bytes or a path, and the label, which is None if `row` has none."""
    if isinstance(row, Mapping):
        fields = _normalise_fields(row)
        label = _find_label(fields)
        if image_key is None:
            return _unwrap_encoded_image(_find_image(fields, list(row))), label
        if image_key not in row:
            raise ValueError(f"image_key must be one of the row's keys {list(row)}, got {image_key!r}.")
        return _unwrap_encoded_image(row[image_key]), label

    if image_key is not None:
        raise ValueError(f"image_key={image_key!r} requires rows that are mappings, got {type(row).__name__}.")
    if isinstance(row, tuple | list):
        label = row[1] if len(row) > 1 else None
        return _unwrap_encoded_image(row[0]), label
    return row, None


def extract_pair(row: Any) -> PairRow:
    """Find the input, the target and the text of a row. A class label is neither a target nor a prompt."""
    if not isinstance(row, Mapping):
        image, label = extract_image_and_label(row)
        return PairRow(image, _unwrap_encoded_image(label) if _is_image_data(label) else None)

    fields = _normalise_fields(row)
    images = {key: _unwrap_encoded_image(value) for key, value in fields.items() if _is_image_data(value)}
    input_key = next((key for key in (*PAIR_INPUT_KEYS, *IMAGE_KEYS) if key in images), None)
    target_key = next((key for key in (*PAIR_TARGET_KEYS, *IMAGE_KEYS) if key in images and key != input_key), None)
    if input_key is None and len(images) != 1:
        raise ValueError(
            "A row of inputs or targets must have keys such as 'input' and 'target', 'lq' and 'gt', or 'A' and 'B', "
            f"got {list(row)}. Return (input, target) tuples instead."
        )
    if input_key is None or (input_key in IMAGE_KEYS and target_key in IMAGE_KEYS):  # An image and its transform.
        target_key = None
    image = images[input_key or next(iter(images))]

    label = _find_label({key: value for key, value in fields.items() if key not in images})
    is_text = isinstance(label[0] if isinstance(label, list) and label else label, str)
    return PairRow(image, images[target_key] if target_key else None, label if is_text else None)


def _normalise_fields(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {normalise_key(str(key)): value for key, value in row.items() if value is not None}


def convert_label_to_prompt(label: Any, classes: Sequence[str] | None) -> Prompt:
    """Return the name of a class index or a one-hot vector, text unchanged, and None for others, such as masks."""
    if isinstance(label, Tensor | np.ndarray | np.generic):
        label = _convert_label_array(label)
    if not isinstance(label, int):
        return label if isinstance(label, str) else None
    if classes is None:
        return str(label)
    if label >= len(classes):
        raise ValueError(f"A label must be a class index below {len(classes)}, got {label}.")
    return str(classes[label]) if label >= 0 else None  # A negative index marks an unlabelled image.


def _convert_label_array(label: Any) -> Any:
    if np.prod(label.shape) == 1:
        return label.item()
    is_one_hot = label.ndim == 1 and label.sum() == 1 and (label != 0).sum() == 1
    return int(label.argmax()) if is_one_hot else None


def _find_label(fields: dict[str, Any]) -> Any:
    # A compound key such as "prompt_text" counts only if its value is a string, which excludes "text_embeds".
    string_keys = tuple(key for key, value in fields.items() if isinstance(value, str))
    with suppress(NoPromptFieldError):  # Ambiguous captions must not stop a metric that needs no captions.
        if text_key := find_text_key(string_keys):
            return fields[text_key]
    return next((fields[key] for key in PROMPT_KEYS if key in fields), None)


def _find_image(fields: dict[str, Any], row_keys: list[Any]) -> Any:
    """Return the image in `fields`, which is the row with normalised keys and without None values."""
    for key in IMAGE_KEYS:
        if key in fields:
            return fields[key]

    suffixed_keys = [key for key in fields if key.rpartition(".")[2] in FORMAT_KEYS]  # For example, "rgb.jpg".
    candidate_keys = suffixed_keys or _find_generic_image_keys(fields)
    if len(candidate_keys) > 1:
        raise ValueError(f"The keys {candidate_keys} all contain images. Select one with from_images(..., image_key=).")

    for key in (*candidate_keys, "bytes", *PATH_KEYS):
        if key in fields:
            return fields[key]
    raise ValueError(f"None of the keys {row_keys} names an image. Select one with from_images(..., image_key=).")


def _find_generic_image_keys(fields: dict[str, Any]) -> list[str]:
    """Return the first of GENERIC_KEYS that contains an image, followed by the TARGET_KEYS that do too."""
    for key in GENERIC_KEYS:
        if _is_image_data(fields.get(key)):
            target_keys = [name for name in TARGET_KEYS if _is_similar_image(fields.get(name), fields[key])]
            return [key, *target_keys]
    return []


def _is_image_data(value: Any) -> bool:
    """Return whether `value` can be an image, or a collated batch of images, as opposed to text or tokens."""
    if isinstance(value, list | tuple):
        return len(value) > 0 and _is_image_data(value[0])
    if isinstance(value, str):
        return value.lower().rpartition(".")[2] in FORMAT_KEYS
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim >= 2
    return isinstance(_unwrap_encoded_image(value), Image.Image | bytes | str | os.PathLike)


def _is_similar_image(value: Any, image: Any) -> bool:
    """Return whether `value` is image data like `image`. A label or a mask array has fewer dimensions."""
    if isinstance(value, Tensor | np.ndarray) and isinstance(image, Tensor | np.ndarray):
        return value.ndim == image.ndim
    return _is_image_data(value)


def _unwrap_encoded_image(image: Any) -> Any:
    # Hugging Face stores an image that it has not decoded as {"bytes": ..., "path": ...}.
    if isinstance(image, Mapping) and ("bytes" in image or "path" in image):
        image = image.get("bytes") or image.get("path")
    return bytes(image) if isinstance(image, bytearray | memoryview) else image
