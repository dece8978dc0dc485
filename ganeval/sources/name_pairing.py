"""Pair images with a prompt list that has no file names.

A prompt index or prompt text in an image's name or metadata takes precedence over natural order. A "prompt index" is
a row of the list, and a "prompt id" identifies a distinct prompt in a `PromptMatcher`.
"""

import zipfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ganeval.samples import format_prompt
from ganeval.sources import name_numbers
from ganeval.sources.file_listing import remove_suffix
from ganeval.sources.prompt_files import read_embedded_prompts
from ganeval.sources.prompt_matching import PromptMatch, PromptMatcher
from ganeval.sources.prompt_rows import PromptList, PromptRow, create_rows, merge_rows

# An incomplete match may be a coincidence, so such matches reject a pairing only above this fraction of conflicts.
MAX_INCOMPLETE_CONFLICT_FRACTION = 0.25
# In a training step, numbers up to this multiple of the file count are parsed as a counter, and larger ones as seeds.
MAX_COUNTER_RATIO = 4

_ADVICE = "Pass the prompts in a file with a file_name column."


class _Assignment(NamedTuple):
    """The prompt id and the row of each image."""

    prompt_ids: Sequence[int]
    rows: list[PromptRow]


class NamePairing:
    """Pairs `names`, which are the images under `root` in natural order, with `prompt_list`.

    With `is_training_step`, the list is what a trainer samples once or several times. Otherwise a list that is as
    long as `names` may have one row for each image. Each `_pair_by_*` method returns None if it does not apply.
    """

    def __init__(self, root: Path, names: list[str], prompt_list: PromptList, is_training_step: bool) -> None:
        self._root = root
        self._names = names
        self._rows = prompt_list.rows
        self._prompts = [row.prompt for row in prompt_list.rows]
        self._kohya_rows = create_rows(prompt_list.kohya_prompts)
        self._origin = prompt_list.origin
        self._is_training_step = is_training_step
        self._has_equal_counts = len(names) == len(self._prompts)
        self._has_valid_count = is_valid_image_count(len(names), len(self._prompts), is_training_step)

    def pair_rows(self) -> list[PromptRow]:
        """Return one row for each name. Raise ValueError if the files contradict the list or are ambiguous."""
        if rows := self._pair_by_trainer_index():
            return rows
        if len(self._matcher.prompts) == 1 and self._has_valid_count:
            return self._rows if self._has_equal_counts else [merge_rows(self._rows)] * len(self._names)

        prompt_ids, rows = self._pair_by_unique_matches(self._embedded_matches) or self._pair_by_names()
        self._check_matches(prompt_ids, self._embedded_matches, "embedded prompt")
        self._check_matches(prompt_ids, self._name_matches, "name")
        return rows

    @cached_property
    def _matcher(self) -> PromptMatcher:
        return PromptMatcher(self._prompts)

    @cached_property
    def _name_matches(self) -> list[PromptMatch | None]:
        return self._matcher.match_texts([remove_suffix(name) for name in self._names])

    @cached_property
    def _embedded_matches(self) -> list[PromptMatch | None]:
        root = zipfile.Path(self._root) if self._root.is_file() else self._root
        texts = read_embedded_prompts(root, self._names)
        if texts is None:
            return [None] * len(self._names)
        return self._matcher.match_texts([text or "" for text in texts])

    def _assign_rows(self, indices: Sequence[int]) -> _Assignment:
        prompt_ids = [self._matcher.row_ids[index] for index in indices]
        return _Assignment(prompt_ids, [self._rows[index] for index in indices])

    def _assign_prompts(self, prompt_ids: Sequence[int]) -> _Assignment:
        """Assign by the prompt alone, which does not distinguish the rows that repeat it."""
        rows_by_id = defaultdict(list)
        for prompt_id, row in zip(self._matcher.row_ids, self._rows, strict=True):
            rows_by_id[prompt_id].append(row)
        merged_rows = {prompt_id: merge_rows(rows) for prompt_id, rows in rows_by_id.items()}
        return _Assignment(prompt_ids, [merged_rows[prompt_id] for prompt_id in prompt_ids])

    def _pair_by_trainer_index(self) -> list[PromptRow] | None:
        parsed_names = [name_numbers.parse_trainer_name(name) for name in self._names]
        if not any(parsed_names):
            return None
        indices = [parsed.prompt_index if parsed else None for parsed in parsed_names]
        if self._has_row_per_image(indices):
            return self._rows
        is_kohya = any(parsed.is_kohya for parsed in parsed_names if parsed)
        rows = self._kohya_rows if is_kohya and self._kohya_rows else self._rows
        return [rows[index] for index in self._validate_indices(indices, len(rows))]

    def _pair_by_names(self) -> _Assignment:
        assignment = (
            self._pair_by_unique_matches(self._name_matches)
            or self._pair_by_labelled_number()
            or self._pair_by_counter_and_matches()
            or self._pair_by_order()
        )
        prompt_ids = assignment.prompt_ids
        # With enough images for the whole list, a prompt or number that all names contain may be the run's name.
        has_single_id = len(set(prompt_ids)) == 1 and len(self._matcher.prompts) > 1
        if has_single_id and len(self._names) >= len(self._prompts):
            raise ValueError(
                f"All {len(self._names)} names, such as {self._root / self._names[0]}, refer to the prompt "
                f"{self._quote_prompt(prompt_ids[0])}, but {self._origin} has {len(self._prompts)} prompts. {_ADVICE}"
            )
        return assignment

    def _pair_by_unique_matches(self, matches: list[PromptMatch | None]) -> _Assignment | None:
        prompt_ids = []
        for match in matches:
            if match is None or match.unique_id is None:
                return None
            prompt_ids.append(match.unique_id)
        image_counts = Counter(prompt_ids)
        is_proportional = all(
            image_counts[prompt_id] * len(self._prompts) == row_count * len(self._names)
            for prompt_id, row_count in self._matcher.row_counts.items()
        )
        if is_proportional:
            return self._assign_prompts(prompt_ids)

        # Some prompts have more images than others, or none, so the counts cannot confirm the matches.
        if self._has_equal_counts or not all(match and match.is_complete for match in matches):
            return None
        # Truncation may have given two prompts' images the same name.
        for prompt_id, name in dict(zip(prompt_ids, self._names, strict=True)).items():
            for longer_id in self._matcher.find_extension_ids(prompt_id):
                if image_counts[prompt_id] > 1 and longer_id not in image_counts:
                    raise self._create_ambiguity_error(name, prompt_id, longer_id)
        return self._assign_prompts(prompt_ids)

    def _pair_by_labelled_number(self) -> _Assignment | None:
        numbers = name_numbers.find_labelled_prompt_numbers(self._names)
        prompt_count = len(self._prompts)
        if numbers is None or min(numbers) > prompt_count:  # Such numbers are external ids, not indices into the list.
            return None
        is_one_based = min(numbers) > 0 and max(numbers) >= prompt_count
        indices = [number - 1 for number in numbers] if is_one_based else numbers
        if self._has_row_per_image(indices):
            return self._assign_rows(range(prompt_count))
        if min(numbers) > 0 and not is_one_based:
            raise ValueError(
                f"Cannot determine whether the prompt number in {self._root / self._names[0]} is 0-based or 1-based: "
                f"no file has the number 0 or {prompt_count}. {_ADVICE}"
            )
        return self._assign_rows(self._validate_indices(indices, prompt_count))

    def _pair_by_counter_and_matches(self) -> _Assignment | None:
        """Resolve truncated names that match several prompts by a counter, if only one order fits all names."""
        if not all(self._name_matches) or not self._has_valid_count:
            return None
        row_ids = self._matcher.row_ids
        images_per_row = len(self._names) // len(row_ids)
        candidates = set()
        for counter in name_numbers.find_counters(self._names):
            first_value = min(counter)
            cyclic_ids = tuple(row_ids[(value - first_value) % len(row_ids)] for value in counter)
            grouped_ids = tuple(row_ids[(value - first_value) // images_per_row] for value in counter)
            for prompt_ids in (cyclic_ids, grouped_ids):
                if not _find_conflicts(prompt_ids, self._name_matches):
                    candidates.add(prompt_ids)
        return self._assign_prompts(candidates.pop()) if len(candidates) == 1 else None

    def _pair_by_order(self) -> _Assignment:
        self._check_image_count()
        self._check_truncated_names()
        self._check_counter_gaps()
        if self._has_equal_counts:
            self._check_counter_order()
            return self._assign_rows(range(len(self._rows)))

        indices = name_numbers.find_repeated_prompt_indices(self._names, len(self._prompts))
        if indices is None:
            raise ValueError(
                f"{self._root} has {len(self._names)} images for {len(self._prompts)} prompts, and names such as "
                f"{self._names[0]} and {self._names[-1]} do not show which field is the prompt index. Label it, as in "
                "prompt0_seed1.png, or pass the prompts in a file with a file_name column."
            )
        return self._assign_rows(indices)

    def _has_row_per_image(self, indices: Sequence[int | None]) -> bool:
        """Return whether the list repeats its prompts for each image, as [a, a, b, b] does for indices 0, 0, 1, 1."""
        has_unique_indices = None not in indices and len(set(indices)) == len(indices)
        if self._is_training_step or not self._has_equal_counts or has_unique_indices:
            return False

        ids_by_index: dict[int, int] = {}
        for name, index, prompt_id in zip(self._names, indices, self._matcher.row_ids, strict=True):
            if index is not None and ids_by_index.setdefault(index, prompt_id) != prompt_id:
                raise ValueError(
                    f"{self._root / name} has the prompt index {index}, like an earlier file, but {self._origin} has "
                    f"one row for each image and different prompts for those two. {_ADVICE}"
                )
        return True

    def _validate_indices(self, indices: Sequence[int | None], prompt_count: int) -> list[int]:
        valid_indices = []
        for name, index in zip(self._names, indices, strict=True):
            if index is None:
                raise ValueError(f"{self._root / name} has no prompt index in its name, unlike other files. {_ADVICE}")
            if index >= prompt_count:
                raise ValueError(
                    f"{self._root / name} has the 0-based prompt index {index}, but {self._origin} has "
                    f"{prompt_count} prompts. Pass the prompts that the images were generated from."
                )
            valid_indices.append(index)
        return valid_indices

    def _check_image_count(self) -> None:
        if self._has_valid_count:
            return
        expected = "a multiple of the prompt count" if self._is_training_step else "one prompt for each image"
        unmatched_names = (name for name, match in zip(self._names, self._name_matches, strict=True) if not match)
        raise ValueError(
            f"{self._root} has {len(self._names)} images, but {self._origin} has {len(self._prompts)} prompts, and "
            f"names such as {next(unmatched_names, self._names[0])} do not identify a prompt. Pairing in the order "
            f"of the names requires {expected}. {_ADVICE}"
        )

    def _check_truncated_names(self) -> None:
        """Reject names that are a prefix of several prompts. They sort by that text, not in the list's order."""
        for name, match in zip(self._names, self._name_matches, strict=True):
            if match and match.is_specific and match.is_complete and len(match.id_ranges[0]) > 1:
                raise self._create_ambiguity_error(name, *match.id_ranges[0][:2])

    def _check_counter_gaps(self) -> None:
        """Reject a missing number. With one row for each image, it counts only if another file replaces it."""
        max_span = MAX_COUNTER_RATIO * len(self._names) if self._is_training_step else len(self._names) - 1
        if name := name_numbers.find_name_after_gap(self._names, max_span):
            raise ValueError(
                f"The file numbered before {self._root / name} is missing, so pairing in order could shift the prompts "
                f"of {self._origin}. {_ADVICE}"
            )

    def _check_counter_order(self) -> None:
        """Reject 112_1.png before 8371_0.png, since the list may follow either the names or their counter."""
        counters = name_numbers.find_counters(self._names)
        if all(self._name_matches) or name_numbers.has_ascending_counter(counters):
            return
        row_ids = self._matcher.row_ids
        for counter in counters:
            first_value = min(counter)
            for name, value, prompt_id in zip(self._names, counter, row_ids, strict=True):
                if first_value <= 1 and row_ids[value - first_value] != prompt_id:
                    raise self._create_ambiguity_error(name, prompt_id, row_ids[value - first_value])

    def _check_matches(
        self, prompt_ids: Sequence[int], matches: list[PromptMatch | None], text_description: str
    ) -> None:
        conflicts = _find_conflicts(prompt_ids, matches)
        if len(conflicts) <= max(1, MAX_INCOMPLETE_CONFLICT_FRACTION * len(prompt_ids)):
            conflicts = [(index, match) for index, match in conflicts if match.is_complete]
        if conflicts:
            index, match = conflicts[0]
            raise ValueError(
                f"The {text_description} of {self._root / self._names[index]} matches the prompt "
                f"{self._quote_prompt(match.id_ranges[0].start)}, but {self._origin} would pair it with "
                f"{self._quote_prompt(prompt_ids[index])}. {_ADVICE}"
            )

    def _create_ambiguity_error(self, name: str, first_id: int, second_id: int) -> ValueError:
        return ValueError(
            f"The name of {self._root / name} is ambiguous: its prompt in {self._origin} could be "
            f"{self._quote_prompt(first_id)} or {self._quote_prompt(second_id)}. {_ADVICE}"
        )

    def _quote_prompt(self, prompt_id: int) -> str:
        return repr(format_prompt(self._matcher.prompts[prompt_id])[:200])


def is_valid_image_count(image_count: int, prompt_count: int, is_training_step: bool) -> bool:
    """Return whether the counts allow pairing in order. A trainer samples its whole list one or more times."""
    if is_training_step:
        return image_count > 0 and image_count % prompt_count == 0
    return image_count == prompt_count


def _find_conflicts(prompt_ids: Sequence[int], matches: list[PromptMatch | None]) -> list[tuple[int, PromptMatch]]:
    """Return the index and the match of each file whose match excludes its prompt id."""
    return [(index, match) for index, match in enumerate(matches) if match and not match.contains_id(prompt_ids[index])]
