"""Finite sources: existing images in a directory, an archive, a dataset, a list or an array."""

import hashlib
import os
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ganeval.adapters import adapt_source
from ganeval.images.conversion import to_batch
from ganeval.images.value_ranges import ValueRange, check_value_range
from ganeval.protocols import BaseSource, Source
from ganeval.runtime.isolation import preserve_random_state
from ganeval.samples import Batch, Sample
from ganeval.sources.batching import PixelBoundedSource, take_within_budget
from ganeval.sources.classes import list_distinct_classes
from ganeval.sources.datasets import (
    DataLoaderView,
    Indexable,
    convert_label_to_prompt,
    extract_image_and_label,
    find_class_names,
)
from ganeval.sources.directories import ImageDirectory, load_numpy_file, open_zip
from ganeval.sources.image_files import (
    DECODER_VERSION,
    READER_THREAD_COUNT,
    count_image_pixels,
    decode_batch,
    hash_file,
)
from ganeval.sources.paired_sources import PairedImages
from ganeval.sources.pairing import pair_rows
from ganeval.sources.prompt_files import load_prompt_list, to_prompt_rows
from ganeval.sources.prompt_rows import EMPTY_ROW, PromptRow, create_rows, list_prompts
from ganeval.sources.stem_matching import select_role_names
from ganeval.sources.streams import collect_iterable


class _LoadedItem(NamedTuple):
    sample: Sample
    image: Any  # An EncodedImage, a PIL image, an array or a tensor.

    def count_pixels(self) -> int:
        return count_image_pixels(self.image)


class ImageSet(PixelBoundedSource):
    """A source over a sequence of existing images.

    Args:
        items: A sequence of images, paths, encoded bytes, dataset rows or (image, label) pairs, or an array of images.
        prompt_rows: The prompt and metadata of each item, or None to use the items' labels.
        value_range: The values of black and white in images that are not 8-bit.
        root: The directory or zip archive that relative paths refer to.
        black_is_diverged: Whether a black image is "diverged", unless its file records that a safety checker replaced
            it. Otherwise it is "blank".
        image_key: The key of the image in rows that are mappings.

    Raises:
        ValueError: If `items` is empty, or `prompt_rows` has a different length.
    """

    def __init__(
        self,
        items: Any,
        prompt_rows: list[PromptRow] | None,
        value_range: ValueRange | None,
        root: Path | zipfile.Path | None = None,
        *,
        black_is_diverged: bool = False,
        image_key: str | None = None,
    ) -> None:
        self.size = len(items)
        prompts = list_prompts(prompt_rows)
        if not self.size:
            raise ValueError("images must contain at least one image, got an empty sequence.")
        if prompts is not None and len(prompts) != self.size:
            raise ValueError(f"prompts must have one entry for each of the {self.size} images, got {len(prompts)}.")
        self.items = items
        self.prompts = prompts
        self.value_range = check_value_range(value_range)
        self.classes = find_class_names(items)
        self.root = root or Path()
        self.black_is_diverged = black_is_diverged
        self._prompt_rows = prompt_rows
        self._image_key = image_key
        _, first_label = self._read_row(0)
        self._has_labels = first_label is not None

    @property
    def has_prompts(self) -> bool:
        """Whether `prompts` was given, or the items have labels."""
        return self.prompts is not None or self._has_labels

    def count_pixels(self, index: int) -> int:
        """Return an image's pixel count. For a file, only the header is read."""
        return self._load_item(index).count_pixels()

    def load_prefix(self, indices: Sequence[int]) -> Batch:
        """Load the leading `indices` that fit in one batch."""
        if _is_pixel_array(self.items):
            return super().load_prefix(indices)
        # A dataset decodes an image to return its row, so each row is loaded only once.
        return self._decode_items(take_within_budget(map(self._load_item, indices), _LoadedItem.count_pixels))

    def draw(self, indices: Sequence[int]) -> Batch:
        """Load the samples at `indices`. See `BaseSource.draw`."""
        if not _is_pixel_array(self.items):
            return self._decode_items([self._load_item(index) for index in indices])
        samples = [self._create_sample(index) for index in indices]
        images = self.items[list(indices)]
        return to_batch(images, samples, self.value_range, live=False, black_is_diverged=self.black_is_diverged)

    def get_file_name(self, index: int) -> str | None:
        """Return an image's relative path, or None unless `items` is a list of paths."""
        is_file = isinstance(self.items, list) and isinstance(self.items[index], str | os.PathLike)
        return self._get_relative_name(self.items[index]) if is_file else None

    def hash_files(self, indices: Sequence[int]) -> str | None:
        """Hash the files' bytes and the decoding options. Return None unless all images are readable files."""
        if not all(self.get_file_name(index) for index in indices):
            return None
        paths = [self.root / os.fspath(self.items[index]) for index in indices]
        digest = hashlib.sha256(repr((DECODER_VERSION, self.value_range)).encode())
        with ThreadPoolExecutor(READER_THREAD_COUNT) as pool:
            for content_hash in pool.map(hash_file, paths):
                if content_hash is None:
                    return None  # Decoding reports which file is unreadable.
                digest.update(content_hash)
        return digest.hexdigest()

    def _read_row(self, index: int) -> tuple[Any, Any]:
        """Return the image and the label. A dataset's code runs on the calling thread."""
        if isinstance(self.items, list) or _is_pixel_array(self.items):
            return extract_image_and_label(self.items[index], self._image_key)
        with preserve_random_state(index):  # A dataset may crop or flip at random.
            return extract_image_and_label(self.items[index], self._image_key)

    def _create_sample(self, index: int) -> Sample:
        row = self._prompt_rows[index] if self._prompt_rows else EMPTY_ROW
        return row.create_sample(index)

    def _load_item(self, index: int) -> _LoadedItem:
        image, label = self._read_row(index)
        sample = self._create_sample(index)
        if not self.prompts:
            sample.prompt = convert_label_to_prompt(label, self.classes)
        if isinstance(image, str | os.PathLike):
            sample.name = self._get_relative_name(image)
            return _LoadedItem(sample, self.root / os.fspath(image))
        return _LoadedItem(sample, image)

    def _decode_items(self, items: list[_LoadedItem]) -> Batch:
        images = [item.image for item in items]
        samples = [item.sample for item in items]
        return decode_batch(images, samples, self.value_range, black_is_diverged=self.black_is_diverged)

    def _get_relative_name(self, path: str | os.PathLike[str]) -> str:
        """Return a sample's name. Users share reports, so it is never an absolute path."""
        if not os.path.isabs(path):
            return os.fspath(path)
        if self._common_directory is None:
            return os.path.basename(path)
        return Path(os.path.relpath(path, self._common_directory)).as_posix()

    @cached_property
    def _common_directory(self) -> str | None:
        """The absolute paths' common parent, or None if that is a root or if finding it would load a whole dataset."""
        if not isinstance(self.items, list | tuple | np.ndarray):
            return None
        images = (extract_image_and_label(item, self._image_key)[0] for item in self.items)
        paths = [image for image in images if isinstance(image, str | os.PathLike) and os.path.isabs(image)]
        try:
            directory = os.path.commonpath([os.path.dirname(path) for path in paths])
        except ValueError:  # The paths are on different Windows drives.
            return None
        return None if directory == os.path.dirname(directory) else directory


def _is_pixel_array(items: Any) -> bool:
    """Return whether `items` is a numeric array or a tensor, as opposed to a sequence of paths or of images."""
    if isinstance(items, np.ndarray):
        return items.dtype.kind not in ("O", "S", "U")
    return isinstance(items, Tensor)


def from_images(
    images: Any,
    *,
    prompts: Any = None,
    value_range: ValueRange | None = None,
    image_key: str | None = None,
    inputs: Any = None,
    targets: Any = None,
) -> BaseSource:
    """Create a source from existing images.

    Args:
        images: One of the following.

            - The path of a directory, or of a `.zip`, `.npz` or `.npy` file.
            - A tensor or an array of shape (N, C, H, W), (N, H, W, C) or (N, H, W).
            - A list or a `Dataset` of PIL images, arrays, tensors, paths, encoded bytes, mappings or
              (image, label) pairs.
            - A `DataLoader`. Its sampler and `collate_fn` are applied, and its state does not change.
            - Any other iterable of images or batches, of which the first 2,048 images are used.
        prompts: A sequence with one prompt for each image, or the path of a prompt file. For a directory or a zip
            archive, a file name column or the image names determine the pairing before natural order does. By default,
            the captions, classes or labels that are stored with the images are used. A file's other columns become
            `Sample.metadata`.
        value_range: The values of black and white in images that are not 8-bit, such as `(-1, 1)`, or a `Normalised`.
            Floating-point images require it. By default, 16-bit files are scaled from [0, 65535].
        image_key: The key of the image in rows that are mappings, or of the image array in a `.npz` file. By default,
            common keys such as `pixel_values` and `image` are tried.
        inputs: For an image-to-image model, the inputs that `images` were generated from, in any form that `images`
            accepts. A dataset of (input, target) pairs, or the result of `split_side_by_side`, supplies the targets
            too. Files are paired with a directory by stem, and everything else by index.
        targets: The ground truth of each image, of the same size, in any form that `images` accepts. False ignores
            the targets in `inputs`.

    Returns:
        A finite source of uint8 RGB images. A file that cannot be decoded becomes a sample with status "unreadable".

    Raises:
        FileNotFoundError: If `images`, `inputs` or `targets` is a path that does not exist.
        ValueError: If there are no images, the file format is unsupported, `image_key` or `value_range` is invalid, or
            the prompts, inputs or targets cannot be paired with the images unambiguously.
    """
    is_paired = inputs is not None or (targets is not None and targets is not False)
    source = open_images(images, prompts, value_range, image_key, is_paired=is_paired)
    return PairedImages(source, inputs, targets) if is_paired else source


def open_images(
    images: Any,
    prompts: Any,
    value_range: ValueRange | None,
    image_key: str | None = None,
    *,
    read_captions: bool = True,
    is_paired: bool = False,
) -> BaseSource:
    """Open the `images` of `from_images`. With `is_paired`, a directory's inputs and targets are skipped."""
    if isinstance(images, str | os.PathLike):
        path = Path(images).expanduser()
        return _open_path(path, prompts, value_range, image_key, read_captions=read_captions, is_paired=is_paired)
    if isinstance(images, DataLoader):
        if not isinstance(images.dataset, IterableDataset):
            return ImageSet(DataLoaderView(images, image_key), to_prompt_rows(prompts), value_range)
        images = images.dataset
    if isinstance(images, Image.Image | bytes):
        images = [images]
    if isinstance(images, Indexable) and not isinstance(images, IterableDataset):
        return ImageSet(images, to_prompt_rows(prompts), value_range, image_key=image_key)
    return collect_iterable(images, to_prompt_rows(prompts), value_range, image_key)


def to_source(images: Any, value_range: ValueRange | None = None, *, read_captions: bool = True) -> BaseSource:
    """Convert a source, or any input of `from_images`. Without `read_captions`, a directory has only labels."""
    if isinstance(images, Source):
        return adapt_source(images)
    return open_images(images, None, value_range, read_captions=read_captions)


def _open_path(
    path: Path,
    prompts: Any,
    value_range: ValueRange | None,
    image_key: str | None,
    *,
    read_captions: bool,
    is_paired: bool,
) -> ImageSet:
    suffix = path.suffix.lower() if path.is_file() else None
    if suffix not in (None, ".zip", ".npy", ".npz"):
        raise ValueError(
            f"Expected a directory or a .zip, .npz or .npy file, got {path}, whose format is not supported. "
            "If it is an archive or a table, extract its images to a directory. Pass one image file in a list."
        )
    if image_key is not None and suffix != ".npz":
        raise ValueError(f"image_key={image_key!r} requires a .npz file or rows that are mappings, got {path}.")

    if suffix is None:
        source = _open_directory(path, prompts, value_range, read_captions, is_paired)
    elif suffix == ".zip":
        root, names, labels = open_zip(path)
        rows = create_rows(labels) if prompts is None else pair_rows(path, names, load_prompt_list(prompts))
        source = ImageSet(names, rows, value_range, root)
    else:
        images, labels = load_numpy_file(path, image_key)
        source = ImageSet(images, to_prompt_rows(prompts) or create_rows(labels), value_range)
    if suffix is not None and prompts is None:  # An archive stores classes, but no captions.
        source.classes = list_distinct_classes(source.prompts)
    source.name = str(path)
    return source


def _open_directory(
    path: Path, prompts: Any, value_range: ValueRange | None, read_captions: bool, is_paired: bool
) -> ImageSet:
    directory = ImageDirectory(path)
    if is_paired:
        directory.names = select_role_names(directory.names, "outputs")
    captions = None
    class_labels = None
    if prompts is not None:
        captions = pair_rows(path, directory.names, load_prompt_list(prompts))
    elif read_captions:
        captions = directory.read_captions()
        class_labels = None if captions else directory.read_class_labels()
    else:
        # A metadata file may contain classes. The caller needs no prompts, so an invalid file is ignored.
        with suppress(ValueError, OSError):
            captions = directory.read_metadata()
        with suppress(ValueError, OSError):
            class_labels = None if captions else directory.read_class_labels()
    source = ImageSet(directory.names, captions or create_rows(class_labels), value_range, path)
    source.classes = list_distinct_classes(class_labels)
    return source
