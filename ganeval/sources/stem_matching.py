"""Match the files of two directories by stem, allowing for the suffixes that trainers and datasets append."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

from ganeval.sources.file_listing import normalise_name, remove_suffix

Role = Literal["outputs", "inputs", "targets"]

# pix2pix and CycleGAN save all three roles in one directory. The first tag that occurs is used.
TAGS_BY_ROLE = {"outputs": ("fake_b", "fake"), "inputs": ("real_a", "real"), "targets": ("real_b",)}
_ROLE_TAG = re.compile(r"_((?:fake|real|rec|idt)(?:_[ab])?)$")
# These describe an image's role or scale, not its identity: 0001x4, 0001x4m, 12_fake_B, img_001_SRF_4_LR.
_DESCRIPTIVE_SUFFIX = re.compile(
    r"(?<=.)(?:[_-]?x[2348][dmw]?|_(?:fake|real)(?:_[ab])?|[_-](?:lr|hr|sr|lq|hq|gt|input|target|output|out|pred))$"
)
_LAST_FIELD = re.compile(r"(?<=.)[_-][^_-]*$")


def select_role_names(names: list[str], role: Role) -> list[str]:
    """Return the files of `role` if `names` mixes pix2pix's roles, and otherwise all of them."""
    matches = [_ROLE_TAG.search(_get_stem(name)) for name in names]
    tags = [match[1] if match else None for match in matches]
    distinct_tags = set(tags) - {None}
    if len(distinct_tags) < 2:
        return names
    for role_tag in TAGS_BY_ROLE[role]:
        if role_tag in distinct_tags:
            return [name for name, tag in zip(names, tags, strict=True) if tag == role_tag]
    raise ValueError(
        f"{role} must include files whose stems end in _{TAGS_BY_ROLE[role][0]}, got only names such as {names[0]}."
    )


def match_stems(names: Sequence[str], candidates: Sequence[str], parameter: str) -> list[int]:
    """Return the index in `candidates` for each of `names`. Errors refer to `candidates` as `parameter`."""
    directory_names = {_get_parent_name(candidate) for candidate in candidates} - {""}
    indices = []
    for name, matches in zip(names, _list_matches(names, candidates), strict=True):
        # If there is a subdirectory "cat", cat/1.png must not fall back to dog/1.png.
        if _get_parent_name(name) in directory_names:
            matches = [index for index in matches if _get_parent_name(candidates[index]) == _get_parent_name(name)]
        if not matches:
            raise ValueError(
                f"{parameter} must have a file with the stem of {name}, got none among {len(candidates)} files such as "
                f"{candidates[0]}."
            )
        indices.append(_select_closest_path(name, matches, candidates, parameter))
    return indices


def _list_matches(names: Sequence[str], candidates: Sequence[str]) -> list[list[int]]:
    """Apply the strictest rule that matches any name to all names, so that a missing file stays an error."""
    key_functions: list[Callable[[str], str]] = [str, _remove_descriptive_suffixes]
    lookups = [_index_by_key(candidates, get_key) for get_key in key_functions]
    stems = [_get_stem(name) for name in names]
    while True:
        for get_key, lookup in zip(key_functions, lookups, strict=True):
            matches = [lookup.get(get_key(stem), []) for stem in stems]
            if any(matches):
                return matches
        shorter_stems = [_LAST_FIELD.sub("", stem) for stem in stems]  # BasicSR appends a step or a model's name.
        if shorter_stems == stems:
            return matches
        stems = shorter_stems


def _index_by_key(names: Sequence[str], get_key: Callable[[str], str]) -> dict[str, list[int]]:
    indices_by_key = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_key[get_key(_get_stem(name))].append(index)
    return indices_by_key


def _select_closest_path(name: str, matches: list[int], candidates: Sequence[str], parameter: str) -> int:
    shared_counts = {index: _count_shared_directories(name, candidates[index]) for index in matches}
    max_count = max(shared_counts.values())
    closest_indices = [index for index in matches if shared_counts[index] == max_count]
    if len(closest_indices) > 1:
        ambiguous_names = ", ".join(candidates[index] for index in closest_indices[:3])
        raise ValueError(
            f"{parameter} must have one file with the stem of {name}, got {len(closest_indices)}: {ambiguous_names}."
        )
    return closest_indices[0]


def _count_shared_directories(name: str, candidate: str) -> int:
    """Count the equal directory names from the innermost outwards. The root counts as a directory."""
    paths = [f"/{normalise_name(path)}".split("/")[:-1] for path in (name, candidate)]
    directory_pairs = zip(reversed(paths[0]), reversed(paths[1]), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], directory_pairs)))


def _remove_descriptive_suffixes(stem: str) -> str:
    while match := _DESCRIPTIVE_SUFFIX.search(stem):
        stem = stem[: match.start()]
    return stem


def _get_stem(name: str) -> str:
    return normalise_name(remove_suffix(posixpath.basename(name)))


def _get_parent_name(name: str) -> str:
    return normalise_name(posixpath.basename(posixpath.dirname(name)))
