"""Group the samples that a trainer writes to a directory by training step, and watch the directory for new steps."""

import os
import posixpath
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from ganeval.images.transforms import Size
from ganeval.images.value_ranges import ValueRange
from ganeval.protocols import BaseSource
from ganeval.sources.batching import iterate_batches
from ganeval.sources.classes import find_class_labels, list_distinct_classes
from ganeval.sources.directories import ImageDirectory
from ganeval.sources.file_listing import NoImagesError
from ganeval.sources.grids import TileSource
from ganeval.sources.image_sets import ImageSet
from ganeval.sources.name_numbers import STEP_LABELS, parse_trainer_name
from ganeval.sources.pairing import pair_rows
from ganeval.sources.prompt_files import load_prompt_list
from ganeval.sources.prompt_rows import create_rows
from ganeval.sources.stem_matching import select_role_names

POLL_SECONDS = 2.0
# After this multiple of `settle_seconds`, an unreadable file counts as corrupt, not as partially written.
UNREADABLE_FILE_TIMEOUT_FACTOR = 10

# It matches step_200, checkpoint-500 and StyleGAN's fakes000200.
_LABELLED_STEP = re.compile(rf"(?<![a-z])(?:{STEP_LABELS}|gs|fakes)[ _=-]?(\d+|init)")
# The first pattern that matches any file defines the run's steps. It is matched against a path without its suffix.
_STEP_PATTERNS = (
    _LABELLED_STEP,
    re.compile(r"(?<![a-z])(?:epochs?|ep|e)[ _=-]?(\d+)"),
    re.compile(r"^(?:\D*/)?[^\d/]*(\d+)[^\d/]*/"),  # The first number is in a directory name, as in 200/3.png.
    re.compile(r"^\D*(\d+)\D*$"),  # There is only one number, as in samples/0200.png.
)
_TRAILING_STEP = re.compile(r"_(\d+)\.\w+$")
# Trainers save these images beside their samples.
_REAL_IMAGE_NAME = re.compile(r"(?<![a-z])(reals?|inputs?|reconstructions?)(?![a-z])")


class TrainingRun:
    """Lists a run's steps, and creates an image source for each.

    `real_directory` is excluded from the listing, as are the inputs and targets in `pair_directories`. With
    `read_captions` and no `prompts`, the captions stored with the images are used. With `watch`, a step that has fewer
    files than expected counts as complete after `settle_seconds` without a change.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        prompts: Any = None,
        real_directory: str | os.PathLike[str] | None = None,
        pair_directories: Sequence[str] = (),
        step_pattern: str | None = None,
        read_captions: bool = True,
        tile_size: Size | None = None,
        tile_padding: int | None = None,
        value_range: ValueRange | None = None,
        watch: bool = False,
        settle_seconds: float = 30.0,
    ) -> None:
        self.root = Path(directory).expanduser()
        self._prompt_list = None if prompts is None else load_prompt_list(prompts)
        self._is_paired = bool(pair_directories)
        # pix2pix saves its inputs and targets among its samples, so the run's own directory is not excluded.
        pair_paths = [Path(path).expanduser().resolve() for path in pair_directories]
        self._excluded_directories = [path for path in pair_paths if not self.root.resolve().is_relative_to(path)]
        if real_directory:
            self._excluded_directories.append(Path(real_directory).expanduser().resolve())
        self._step_pattern = None if step_pattern is None else _compile_step_pattern(step_pattern)
        self._read_captions = read_captions
        self._tile_size = tile_size
        self._tile_padding = tile_padding
        self._value_range = value_range
        self._watch = watch
        self._settle_seconds = settle_seconds
        # For each step, the state of its files and the monotonic time at which that state was first observed.
        self._last_changes: dict[int, tuple[object, float]] = {}

    def iterate_new_steps(self, scored_steps: set[int]) -> Iterator[tuple[int, list[str]]]:
        """Yield each step that is not in `scored_steps`, with its file names, in ascending order.

        With `watch`, a step is yielded once it is complete, and the iteration never ends.
        """
        if not self._watch:
            for step, names in self._list_steps().items():
                if step not in scored_steps:
                    yield step, names
            return
        while True:
            try:
                names_by_step = self._list_steps()
            except (NoImagesError, FileNotFoundError):  # The trainer has not written a sample yet.
                names_by_step = {}
            new_steps = [step for step in names_by_step if step not in scored_steps]
            ages = {step: self._measure_seconds_unchanged(step, names_by_step[step]) for step in new_steps}
            for step in new_steps:
                if not self._is_step_complete(step, names_by_step, ages[step]):
                    break
                yield step, names_by_step[step]
            time.sleep(POLL_SECONDS)

    def create_source(self, names: list[str]) -> BaseSource:
        """Create the source for the file `names` of one step."""
        captions = None
        if self._prompt_list and not self._tile_size:
            captions = pair_rows(self.root, names, self._prompt_list, is_training_step=True)
        elif self._read_captions:
            captions = ImageDirectory(self.root, names).read_captions()
        class_labels = None if captions else find_class_labels(names)

        rows = captions or create_rows(class_labels)
        source = ImageSet(names, rows, self._value_range, self.root, black_is_diverged=True)
        source.classes = list_distinct_classes(class_labels)
        source.name = str(self.root)
        if not self._tile_size:
            return source
        tile_rows = self._prompt_list.rows if self._prompt_list else None
        return TileSource(source, self._tile_size, tile_rows, padding=self._tile_padding)

    def _list_steps(self) -> dict[int, list[str]]:
        names = ImageDirectory(self.root).names
        for path in self._excluded_directories:  # The training images are often stored in the run's directory too.
            directories = {posixpath.dirname(name) for name in names}
            excluded = {name for name in directories if (self.root / name).resolve().is_relative_to(path)}
            names = [name for name in names if posixpath.dirname(name) not in excluded]
        step_pattern = self._step_pattern
        if self._is_paired:
            names = select_role_names(names, "outputs")
            if step_pattern is None and all(map(_is_basicsr_name, names)):
                step_pattern = _TRAILING_STEP
        names_by_step = group_by_step(names, step_pattern)
        if names and not names_by_step and not self._watch:
            raise ValueError(f"Found no step number in names such as {names[0]}. Pass --step-pattern 'img_(\\d+)_'.")
        return names_by_step

    def _measure_seconds_unchanged(self, step: int, names: list[str]) -> float:
        """Measure by the local clock, since the modification times may come from another machine."""
        try:
            file_stats = {name: (self.root / name).stat() for name in names}
            state: object = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in file_stats.items()]
        except OSError:  # A file was renamed after the listing.
            state = object()
        if step not in self._last_changes or self._last_changes[step][0] != state:
            self._last_changes[step] = state, time.monotonic()
        return time.monotonic() - self._last_changes[step][1]

    def _is_step_complete(self, step: int, names_by_step: dict[int, list[str]], seconds_unchanged: float) -> bool:
        # A trainer finishes one step before the next, but files copied from another machine arrive in any order.
        expected_counts = [len(names) for other_step, names in names_by_step.items() if other_step != step]
        if self._prompt_list and not self._tile_size:
            expected_counts.append(len(self._prompt_list.rows))
        has_all_files = bool(expected_counts) and len(names_by_step[step]) >= max(expected_counts)
        required_seconds = POLL_SECONDS / 2 if has_all_files else self._settle_seconds
        if seconds_unchanged < required_seconds:
            return False
        if seconds_unchanged >= UNREADABLE_FILE_TIMEOUT_FACTOR * self._settle_seconds:
            return True
        source = ImageSet(names_by_step[step], None, self._value_range, self.root)
        return not any(batch.filter_by_status("unreadable") for batch in iterate_batches(source, range(source.size)))


def parse_labelled_step(name: str) -> int | None:
    """Return the step in a name such as step_200, or None if no number has a step label."""
    match = _LABELLED_STEP.search(name.casefold())
    return None if match is None else _parse_step(match)


def group_by_step(names: Sequence[str], pattern: re.Pattern[str] | None = None) -> dict[int, list[str]]:
    """Group `names` in ascending step order. Omit files without a step, and those that a resumed run superseded."""
    if pattern is None:
        steps_by_name = _find_trainer_steps(names) or _find_steps_by_default_patterns(names)
    else:
        matches = {name: pattern.search(name) for name in names}
        steps_by_name = {name: _parse_step(match) for name, match in matches.items() if match}

    names_by_step = defaultdict(list)
    for name, step in steps_by_name.items():
        names_by_step[step].append(name)
    return {step: _remove_superseded_samples(names_by_step[step]) for step in sorted(names_by_step)}


def _is_basicsr_name(name: str) -> bool:
    """Return whether `name` is an input's stem and then a step, as in 0801/0801_5000.png or 0801_5000.png."""
    path = PurePosixPath(name)
    if parse_labelled_step(name) is not None or not _TRAILING_STEP.search(name):
        return False
    return path.parent.name in ("", _TRAILING_STEP.sub("", path.name))


def _compile_step_pattern(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"--step-pattern must be a regular expression, got '{pattern}': {error}.") from error
    if not compiled.groups:
        raise ValueError(
            rf"--step-pattern must have a group around the step's digits, as in 'img_(\d+)_', got '{pattern}'."
        )
    return compiled


def _parse_step(match: re.Match[str]) -> int:
    return 0 if match[1] == "init" else int(match[1])


def _find_trainer_steps(names: Sequence[str]) -> dict[str, int]:
    """Prefer steps to epochs, but keep epoch 0, which is how kohya's --sample_at_first names step 0."""
    parsed_names = {name: parsed for name in names if (parsed := parse_trainer_name(name))}
    has_steps = any(parsed.step > 0 and not parsed.is_epoch for parsed in parsed_names.values())
    steps_by_name = {}
    for name, parsed in parsed_names.items():
        if not (has_steps and parsed.is_epoch and parsed.step > 0):
            steps_by_name[name] = parsed.step
    return steps_by_name


def _find_steps_by_default_patterns(names: Sequence[str]) -> dict[str, int]:
    paths = {name: PurePosixPath(name.casefold()) for name in names}
    stems = {name: str(path.with_suffix("")) for name, path in paths.items() if not _REAL_IMAGE_NAME.match(path.name)}
    for pattern in _STEP_PATTERNS:
        steps_by_name = {}
        for name, stem in stems.items():
            # The last match counts, since a run that resumed from checkpoint-500 may have that in its directory name.
            if matches := list(pattern.finditer(stem)):
                steps_by_name[name] = _parse_step(matches[-1])
        if steps_by_name:
            return steps_by_name
    return {}


def _remove_superseded_samples(names: Sequence[str]) -> list[str]:
    """Keep the latest of `names` for each step and prompt index, since a resumed run samples a step again."""
    keys_and_timestamps = {}
    latest_timestamps: dict[tuple[str, int, int], int] = {}
    for name in names:
        if parsed := parse_trainer_name(name):
            key = (parsed.output_prefix, parsed.step, parsed.prompt_index)
            keys_and_timestamps[name] = key, parsed.timestamp
            latest_timestamps[key] = max(parsed.timestamp, latest_timestamps.get(key, 0))
    superseded_names = {
        name for name, (key, timestamp) in keys_and_timestamps.items() if timestamp < latest_timestamps[key]
    }
    return [name for name in names if name not in superseded_names]
