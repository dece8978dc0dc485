"""Open one `inputs` or `targets` argument as a sequence of rows, whose images are neither decoded nor converted."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ganeval.adapters import adapt_source
from ganeval.images.transforms import encode_image
from ganeval.protocols import BaseSource, Source
from ganeval.runtime.disk_array import DiskArray
from ganeval.runtime.isolation import preserve_random_state
from ganeval.sources.batching import iterate_batches
from ganeval.sources.datasets import DataLoaderView, Indexable, PairRow, extract_pair
from ganeval.sources.directories import ImageDirectory, load_numpy_file, open_zip
from ganeval.sources.side_by_side import SideBySideImages
from ganeval.sources.stem_matching import Role, select_role_names
from ganeval.sources.streams import DEFAULT_CAPACITY


@dataclass(frozen=True)
class RowCollection:
    """Rows with random access. A directory or a zip archive also has a `root`, and the `names` of its files."""

    size: int
    read_row: Callable[[int], PairRow]
    root: Path | None = None
    names: list[str] | None = None


def open_collection(images: Any, role: Role) -> RowCollection:
    """Open anything that `from_images` accepts, or a source. Errors refer to `images` as `role`."""
    collection = _open_by_type(images, role)
    if not collection.size:
        raise ValueError(f"{role} must contain at least one image, got an empty sequence.")
    return collection


def _open_by_type(images: Any, role: Role) -> RowCollection:
    if isinstance(images, str | os.PathLike):
        return _open_path(Path(images).expanduser(), role)
    if isinstance(images, SideBySideImages):
        return RowCollection(len(images), lambda index: PairRow(*images[index]), images.root, images.names)
    if isinstance(images, Source):
        return _open_source(adapt_source(images))
    if isinstance(images, DataLoader):
        if isinstance(images.dataset, IterableDataset):
            return _collect_rows(images.dataset, role)
        view = DataLoaderView(images)
        return _open_dataset(len(view), lambda index: PairRow(*view.extract_fields(index, extract_pair)))
    if isinstance(images, Image.Image | bytes):
        images = [images]
    if isinstance(images, Indexable) and not isinstance(images, IterableDataset):
        return _open_dataset(len(images), lambda index: extract_pair(images[index]))
    if isinstance(images, Iterable):
        return _collect_rows(images, role)
    raise TypeError(f"{role} must be a directory, a dataset, a list or an array, got {type(images).__name__}.")


def _open_path(path: Path, role: Role) -> RowCollection:
    suffix = path.suffix.lower() if path.is_file() else None
    if suffix in (".npy", ".npz"):
        images, _ = load_numpy_file(path)
        return _open_by_type(images, role)
    if suffix not in (None, ".zip"):
        raise ValueError(f"{role} must be a directory or a .zip, .npz or .npy file, got {path}.")
    if not path.exists():
        raise FileNotFoundError(f"{role} must be an existing directory, got {path}.")

    root, all_names = open_zip(path)[:2] if suffix else (path, ImageDirectory(path).names)
    names = select_role_names(all_names, role)
    return RowCollection(len(names), lambda index: PairRow(root / names[index]), path, names)


def _open_dataset(size: int, read_row: Callable[[int], PairRow]) -> RowCollection:
    def read_seeded_row(index: int) -> PairRow:
        with preserve_random_state(index):  # A dataset may crop or flip at random.
            return read_row(index)

    return RowCollection(size, read_seeded_row)


def _open_source(source: BaseSource) -> RowCollection:
    def read_row(index: int) -> PairRow:
        (batch,) = iterate_batches(source, [index])
        (sample,) = batch.samples
        if sample.status == "unreadable":
            raise ValueError(f"Image {sample.label} is unreadable. {sample.note}")
        return PairRow(batch.images[0])

    return RowCollection(source.size, read_row, names=list_file_names(source))


def list_file_names(source: BaseSource) -> list[str] | None:
    """Return the name of every image, or None unless all are files."""
    all_names = map(source.get_file_name, range(source.size))
    names = [name for name in itertools.takewhile(bool, all_names) if name]
    return names if len(names) == source.size else None


def _collect_rows(items: Iterable[Any], role: Role) -> RowCollection:
    """Store the rows on disk, since an iterable can be read only once."""
    stored_rows = []
    with preserve_random_state(0):  # The iterable may shuffle, crop or flip at random.
        rows = itertools.chain.from_iterable(_split_batch(extract_pair(item)) for item in items)
        for row in itertools.islice(rows, DEFAULT_CAPACITY):
            stored_rows.append(list(map(_store_field, row)))
    if len(stored_rows) == DEFAULT_CAPACITY:
        warnings.warn(f"Only the first {DEFAULT_CAPACITY} images of {role}, an iterable, are used.", stacklevel=2)
    return RowCollection(len(stored_rows), lambda index: PairRow(*(load_field() for load_field in stored_rows[index])))


def _split_batch(row: PairRow) -> Sequence[PairRow]:
    batches = [field for field in row if isinstance(field, Tensor | np.ndarray) and field.ndim == 4]
    if not batches:
        return [row]
    rows = []
    for index in range(len(batches[0])):
        fields = [None if field is None else field[index] for field in row]
        rows.append(PairRow(*fields))
    return rows


def _store_field(field: Any) -> Callable[[], Any]:
    """Write an image to a temporary file, and return the function that loads it. Other values stay in memory."""
    if isinstance(field, Image.Image):
        file_bytes = encode_image(ImageOps.exif_transpose(field), "TIFF")  # TIFF stores every mode without loss.
        encoded = DiskArray(np.frombuffer(file_bytes, np.uint8))
        return lambda: encoded.read().tobytes()
    if isinstance(field, Tensor):
        tensor = field.detach().cpu()
        stored = DiskArray((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy())
        return lambda: torch.from_numpy(stored.read())
    if isinstance(field, np.ndarray):
        return DiskArray(field).read
    return lambda: field
