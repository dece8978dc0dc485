"""Pair each image with one row of a prompt list. An ambiguous pairing is an error.

This module pairs rows that have a file name, and delegates the other lists to `name_pairing`.
"""

import re
import warnings
from collections import defaultdict
from enum import IntEnum
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ganeval.sources.file_listing import COMMON_SUFFIXES, get_suffix, is_image_name, normalise_name
from ganeval.sources.name_pairing import NamePairing, is_valid_image_count
from ganeval.sources.prompt_rows import EMPTY_ROW, PromptList, PromptRow, merge_rows


class _MatchLevel(IntEnum):
    """The ways in which a row may refer to val/COCO_val2014_0042.jpg, from the strictest to the loosest."""

    EXACT_PATH = 0
    NORMALISED_PATH = 1  # val/coco_val2014_0042.jpg, in any Unicode normalisation form
    STEM = 2  # coco_val2014_0042, with any image suffix or none
    NUMBER = 3  # 42, without a suffix


class _ParsedPath(NamedTuple):
    """The normalised components of a path."""

    directories: tuple[str, ...]
    stem: str
    number: str  # The stem without COCO's prefix and without leading zeros.


_PathKey = tuple[_MatchLevel, str, tuple[str, ...]]  # The level, the stem or number, and the directories.


class _ImageIndex:
    """Finds the images that a row's file name may refer to, in time independent of the image count."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._name_set = set(names)

    def find_images(self, file_name: str) -> tuple[_MatchLevel, list[str]]:
        """Return the strictest level that has matches, and the matching image names."""
        if file_name in self._name_set:
            return _MatchLevel.EXACT_PATH, [file_name]
        if names := self._names_by_normalised_path.get(normalise_name(file_name)):
            return _MatchLevel.NORMALISED_PATH, names
        path = _parse_path(file_name)
        names = self._find_partial_matches(_MatchLevel.STEM, path.stem, path.directories)
        if names or is_image_name(file_name):  # 001.png does not refer to 1.jpg.
            return _MatchLevel.STEM, names
        return _MatchLevel.NUMBER, self._find_partial_matches(_MatchLevel.NUMBER, path.number, path.directories)

    def _find_partial_matches(self, level: _MatchLevel, key: str, directories: tuple[str, ...]) -> list[str]:
        """Match paths of which one ends with the other's directories. So cats/1.png does not refer to dogs/1.png."""
        names_by_full_path, names_by_path_suffix = self._partial_path_tables
        names = list(names_by_path_suffix.get((level, key, directories), ()))
        for start in range(len(directories) + 1):
            names += names_by_full_path.get((level, key, directories[start:]), ())
        return names

    @cached_property
    def _names_by_normalised_path(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self._names:
            names[normalise_name(name).removeprefix("./")].append(name)
        return names

    @cached_property
    def _partial_path_tables(self) -> tuple[dict[_PathKey, list[str]], dict[_PathKey, list[str]]]:
        """The names by all of their directories, and by each proper suffix of their directories."""
        names_by_full_path = defaultdict(list)
        names_by_path_suffix = defaultdict(list)
        for name in self._names:
            path = _parse_path(name)
            for level, key in ((_MatchLevel.STEM, path.stem), (_MatchLevel.NUMBER, path.number)):
                names_by_full_path[level, key, path.directories].append(name)
                for start in range(1, len(path.directories) + 1):
                    names_by_path_suffix[level, key, path.directories[start:]].append(name)
        return names_by_full_path, names_by_path_suffix


def pair_rows(
    root: Path, names: list[str], prompt_list: PromptList, *, is_training_step: bool = False
) -> list[PromptRow]:
    """Return one row for each of `names`, which are the images under `root` in natural order.

    With `is_training_step`, `prompt_list` is what a trainer samples once or several times at each step.
    """
    if is_training_step:
        # In a trainer's list, a file column may refer to input images, such as ControlNet's, instead of the samples.
        has_file_column = _has_row_for_any_image(prompt_list.rows, names)
    else:
        has_file_column = any(row.file_name for row in prompt_list.rows)

    if has_file_column:
        rows_by_name = _pair_by_file_column(root, names, prompt_list)
    else:
        rows_by_name = _pair_without_file_column(root, names, prompt_list, is_training_step)

    unpaired_names = [name for name in names if name not in rows_by_name]
    if unpaired_names:
        message = f"{len(unpaired_names)} images have no prompt in {prompt_list.origin}, such as {unpaired_names[0]}."
        warnings.warn(message, stacklevel=2)
    return [rows_by_name.get(name, EMPTY_ROW) for name in names]


def select_matching_rows(rows: list[PromptRow], names: list[str]) -> list[PromptRow]:
    """Return the rows whose file name refers to one of `names`."""
    image_index = _ImageIndex(names)
    return [row for row in rows if row.file_name and image_index.find_images(_to_posix_path(row.file_name))[1]]


def _has_row_for_any_image(rows: list[PromptRow], names: list[str]) -> bool:
    row_numbers = {_parse_path(_to_posix_path(row.file_name)).number for row in rows if row.file_name}
    return bool(row_numbers) and any(_parse_path(name).number in row_numbers for name in names)


def _pair_by_file_column(root: Path, names: list[str], prompt_list: PromptList) -> dict[str, PromptRow]:
    """Pair each image with the rows that match it most strictly. A row that matches no image is ignored."""
    origin = prompt_list.origin
    image_index = _ImageIndex(names)
    candidates: dict[str, dict[_MatchLevel, list[PromptRow]]] = defaultdict(dict)
    for row in prompt_list.rows:
        if not row.file_name:
            continue
        level, matching_names = image_index.find_images(_to_posix_path(row.file_name))
        if len(matching_names) > 1:
            raise ValueError(f"{origin}: {row.file_name!r} could be {matching_names[0]} or {matching_names[1]}.")
        if matching_names:
            candidates[matching_names[0]].setdefault(level, []).append(row)
    if not candidates:
        first_file_name = prompt_list.rows[0].file_name
        raise ValueError(f"{origin} names no image in {root}. Its first row has the file name {first_file_name!r}.")

    rows_by_name = {}
    for name, rows_by_level in candidates.items():
        rows = rows_by_level[min(rows_by_level)]
        if any(row.prompt != rows[0].prompt for row in rows[1:]):
            raise ValueError(f"{origin} has different prompts for {name}. Keep one row for each image.")
        rows_by_name[name] = merge_rows(rows)
    return rows_by_name


def _pair_without_file_column(
    root: Path, names: list[str], prompt_list: PromptList, is_training_step: bool
) -> dict[str, PromptRow]:
    # A list may include or omit the files in uncommon formats such as HEIC, so either count is accepted.
    common_names = [name for name in names if get_suffix(name) in COMMON_SUFFIXES]
    row_count = len(prompt_list.rows)
    fits_all_names = is_valid_image_count(len(names), row_count, is_training_step)
    fits_common_names = is_valid_image_count(len(common_names), row_count, is_training_step)
    paired_names = common_names if fits_common_names and not fits_all_names else names
    rows = NamePairing(root, paired_names, prompt_list, is_training_step).pair_rows()
    return dict(zip(paired_names, rows, strict=True))


def _to_posix_path(file_name: str) -> str:
    return str(PurePosixPath(file_name.replace("\\", "/")))


def _parse_path(name: str) -> _ParsedPath:
    path = PurePosixPath(normalise_name(name))
    stem = path.stem if is_image_name(path.name) else path.name
    number = re.sub(r"^(coco_\w+_)?0*(?=\d+$)", "", stem)
    return _ParsedPath(path.parts[:-1], stem, number)
