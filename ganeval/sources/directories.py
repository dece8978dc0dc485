"""Find the images in a directory, a zip archive or a NumPy file, and the prompts that are stored with them."""

import math
import posixpath
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ganeval.samples import Prompt
from ganeval.sources.classes import STYLEGAN_LABEL_FILE, find_class_labels
from ganeval.sources.datasets import IMAGE_KEYS, convert_label_to_prompt
from ganeval.sources.file_listing import (
    check_limit,
    is_image_name,
    list_directory_files,
    list_zip_files,
    normalise_name,
    remove_suffix,
    select_images,
)
from ganeval.sources.pairing import pair_rows, select_matching_rows
from ganeval.sources.prompt_files import check_prompt_file_size, read_embedded_prompts, read_rows, read_text
from ganeval.sources.prompt_rows import NoPromptFieldError, PromptList, PromptRow, create_rows, extract_positive_prompt

METADATA_FILE_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv")
CAPTION_SUFFIXES = (".txt", ".caption")
# np.savez names positional arrays arr_0 and arr_1, and guided-diffusion saves its samples that way.
IMAGE_ARRAY_KEYS = ("arr_0", "samples", *IMAGE_KEYS)
LABEL_ARRAY_KEYS = ("arr_1", "labels", "label")
MAX_IMAGE_ARRAY_BYTES = 64 * 2**30  # 50,000 RGB images of 512 px have 37 GiB.


class ImageDirectory:
    """The images under `root`, as relative paths in natural order. Hidden files and directories are skipped.

    If `names` is given, other images are ignored.
    """

    def __init__(self, root: Path, names: list[str] | None = None) -> None:
        if root.is_file():
            raise ValueError(f"Expected a directory, got the file {root}. If it is an archive, extract it.")
        if not root.is_dir():
            raise FileNotFoundError(f"There is no directory {root}.")

        file_names = list_directory_files(root)
        self.root = root
        self.names = names or select_images(file_names, root)
        self._non_image_names = {name for name in file_names if not is_image_name(name)}
        self._non_image_names_by_key = {normalise_name(name): name for name in sorted(self._non_image_names)}

    def read_captions(self) -> list[PromptRow] | None:
        """Read each image's prompt from metadata files, or else from text files, or else from PNG metadata."""
        for read_image_rows in (self.read_metadata, self._read_caption_files, self._read_embedded_prompts):
            rows = read_image_rows()
            if rows and any(row.prompt is not None for row in rows):
                return rows
        return None

    def read_class_labels(self) -> list[Prompt] | None:
        """Read each image's class from StyleGAN's label file, or else from the directory names."""
        label_file_name = self._find_non_image_file(STYLEGAN_LABEL_FILE)
        if label_file_name is None:
            return find_class_labels(self.names)
        path = self.root / label_file_name
        check_prompt_file_size(path, path.stat().st_size)
        return find_class_labels(self.names, path.read_bytes())

    def read_metadata(self) -> list[PromptRow] | None:
        """Read Hugging Face's layout, in which a metadata file has image paths relative to its directory."""
        metadata_names = sorted(
            name for name in self._non_image_names if posixpath.basename(name).casefold() in METADATA_FILE_NAMES
        )
        rows = []
        for metadata_name in metadata_names:
            try:
                rows += self._read_metadata_file(metadata_name)
            except NoPromptFieldError as error:  # Unrelated metadata must not stop a metric that needs no prompts.
                warnings.warn(str(error), stacklevel=2)
        if not rows:
            return None
        return pair_rows(self.root, self.names, PromptList(rows, str(self.root / metadata_names[0])))

    def _read_metadata_file(self, metadata_name: str) -> list[PromptRow]:
        """Return the file's rows, with image paths relative to `root`."""
        path = self.root / metadata_name
        directory = PurePosixPath(metadata_name).parent
        rows = read_rows(path)
        names = self._relative_names_by_directory[directory]
        if any(row.file_name for row in rows):
            if names and directory.name:  # A row whose file is missing must not match a namesake in a parent directory.
                rows = select_matching_rows(rows, names)
            return [row._replace(file_name=str(directory / row.file_name)) for row in rows if row.file_name]

        # Rows without file names apply to the images below the metadata file.
        if not names:  # For example, the file is in another step's directory.
            return []
        if len(rows) == 1 and directory.name:  # GenEval has one row for all images of a subdirectory.
            rows = rows * len(names)
        rows = pair_rows(self.root / directory, names, PromptList(rows, str(path)))
        return [row._replace(file_name=str(directory / name)) for name, row in zip(names, rows, strict=True)]

    @cached_property
    def _relative_names_by_directory(self) -> dict[PurePosixPath, list[str]]:
        """For each directory, the relative paths of all images below it."""
        names = defaultdict(list)
        for path in map(PurePosixPath, self.names):
            for directory in path.parents:
                names[directory].append(str(path.relative_to(directory)))
        return names

    def _read_caption_files(self) -> list[PromptRow] | None:
        return create_rows(map(self._read_caption_file, self.names))

    def _read_caption_file(self, image_name: str) -> str | None:
        caption_names = self._find_sidecar_files(image_name, CAPTION_SUFFIXES)
        return extract_positive_prompt(read_text(self.root / caption_names[0])) if caption_names else None

    def _find_sidecar_files(self, image_name: str, suffixes: Sequence[str]) -> list[str]:
        stem = remove_suffix(image_name)
        candidates = [f"{prefix}{suffix}" for suffix in suffixes for prefix in (image_name, stem)]
        return [name for name in map(self._find_non_image_file, candidates) if name]

    def list_companion_files(self, image_names: Sequence[str]) -> list[str]:
        """List the files that describe these images: their captions and JSON sidecars, and StyleGAN's label file."""
        suffixes = (*CAPTION_SUFFIXES, ".json")
        names = {name for image_name in image_names for name in self._find_sidecar_files(image_name, suffixes)}
        if label_file_name := self._find_non_image_file(STYLEGAN_LABEL_FILE):
            names.add(label_file_name)
        return sorted(names)

    def _read_embedded_prompts(self) -> list[PromptRow] | None:
        return create_rows(read_embedded_prompts(self.root, self.names))

    def _find_non_image_file(self, name: str) -> str | None:
        # The exact name takes precedence, since A.txt and a.txt may both exist.
        return name if name in self._non_image_names else self._non_image_names_by_key.get(normalise_name(name))


def open_zip(path: Path) -> tuple[zipfile.Path, list[str], list[Prompt] | None]:
    """Return the archive's root, its image names and their classes, without extracting any image."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not a complete zip file: {error}.") from error
    file_names = list_zip_files(archive, path)
    names = select_images(file_names, path)

    label_file_name = next((name for name in file_names if posixpath.basename(name) == STYLEGAN_LABEL_FILE), None)
    if label_file_name is None:
        return zipfile.Path(archive), names, find_class_labels(names)
    byte_count = archive.getinfo(label_file_name).file_size
    check_prompt_file_size(path / label_file_name, byte_count)
    with archive.open(label_file_name) as label_file:
        dataset_json = label_file.read(byte_count)  # The read is bounded, since the declared size may be false.
    prefix = label_file_name.removesuffix(STYLEGAN_LABEL_FILE)
    relative_names = [name.removeprefix(prefix) for name in names]
    return zipfile.Path(archive), names, find_class_labels(relative_names, dataset_json)


def load_numpy_file(path: Path, image_key: str | None = None) -> tuple[Any, list[Prompt] | None]:
    """Return the images of a .npy or .npz file, and their classes. `image_key` names the array in a .npz file."""
    if path.suffix.lower() == ".npy":
        return np.load(path, mmap_mode="r", allow_pickle=False), None

    with np.load(path, allow_pickle=False) as arrays:
        keys = arrays.files
        if image_key is None and len(keys) == 1:
            image_key = keys[0]
        elif image_key is None:
            image_key = next((key for key in IMAGE_ARRAY_KEYS if key in keys), None)
        if image_key is None and "sigma" in keys:
            raise ValueError(
                f"Expected images, got FID statistics in {path}. Only FeatureDistance accepts them as real."
            )
        if image_key is None or image_key not in keys:
            raise ValueError(f"image_key must name the image array of {path}, one of {keys}, got {image_key!r}.")
        byte_count = measure_array_bytes(arrays.zip, image_key)
        advice = "Save it as a .npy file, which is memory-mapped."
        check_limit(f"{path}: the array {image_key!r}", byte_count, "bytes", MAX_IMAGE_ARRAY_BYTES, advice)

        label_key = next((key for key in LABEL_ARRAY_KEYS if key in keys and key != image_key), None)
        if label_key is None:
            return arrays[image_key], None
        check_prompt_file_size(f"{path}: the array {label_key!r}", measure_array_bytes(arrays.zip, label_key))
        return arrays[image_key], [convert_label_to_prompt(label, None) for label in arrays[label_key]]


def measure_array_bytes(archive: zipfile.ZipFile, key: str) -> int:
    """Return the memory that loading would allocate. Only the array's header is decompressed."""
    name = key if key in archive.namelist() else f"{key}.npy"
    with archive.open(name) as file:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    return max(math.prod(shape) * dtype.itemsize, archive.getinfo(name).file_size)
