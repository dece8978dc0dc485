"""Align the inputs and targets of an image-to-image source with its samples, and decode them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ganeval.images.conversion import to_batch
from ganeval.images.model_inputs import convert_input, render_input
from ganeval.images.pil_images import UINT16_MAX, HighDepthImage, decode_channels, decode_pil
from ganeval.images.value_ranges import ValueRange, check_value_range
from ganeval.samples import Sample
from ganeval.sources.directories import ImageDirectory
from ganeval.sources.image_files import (
    READER_THREAD_COUNT,
    PilDecoder,
    count_image_pixels,
    decode_file,
    find_encoded_image,
)
from ganeval.sources.pair_collections import RowCollection, open_collection
from ganeval.sources.pairing import pair_rows
from ganeval.sources.prompt_files import load_prompt_list
from ganeval.sources.prompt_rows import PromptRow
from ganeval.sources.stem_matching import match_stems

COLOUR_PROBE_COUNT = 4


class EncodedPair(NamedTuple):
    """A pair as its collections store it. The names are None unless those are directories."""

    input: Any
    target: Any
    prompt: str | None
    input_name: str | None
    target_name: str | None

    def count_pixels(self) -> int:
        return max(count_image_pixels(self.input), count_image_pixels(self.target))


@dataclass
class Pair:
    """A decoded pair. If `error` is set, a file is unreadable and the images are incomplete."""

    input: Tensor | None = None  # As `convert_input` returns it.
    rendered_input: Tensor | None = None  # uint8 RGB.
    target: Tensor | None = None  # uint8 RGB.
    target_name: str | None = None
    error: str | None = None


class _UnreadableImageError(ValueError):
    """A pair's file cannot be decoded."""


class PairSet:
    """The input and the target of each sample index.

    Args:
        inputs: The inputs, rows with an input and a target, or None.
        targets: The targets, None to use those in the rows of `inputs`, or False to ignore those.
        value_range: The values of black and white in targets that are not 8-bit.
        input_range: The same for floating-point inputs. The default is `value_range`.
        output_count: The number of existing outputs. By default, there is one sample for each input.
        output_names: The existing outputs' file names, if they are files.
    """

    def __init__(
        self,
        inputs: Any,
        targets: Any,
        value_range: ValueRange | None,
        input_range: ValueRange | None = None,
        *,
        output_count: int | None = None,
        output_names: list[str] | None = None,
    ) -> None:
        self.value_range = check_value_range(value_range)
        self.input_range = check_value_range(input_range, "input_range") or self.value_range
        # A live source's `value_range` describes the generator's floats, and not 16-bit files.
        self._is_live = output_count is None
        self.inputs = None if inputs is None else open_collection(inputs, "inputs")
        self._targets = None if targets is None or targets is False else open_collection(targets, "targets")
        self.size = output_count or (self.inputs.size if self.inputs else 0)

        self._input_indices = self._align_rows(self.inputs, output_names, "inputs")
        names = output_names or self._list_input_names()
        self._target_indices = self._align_rows(self._targets, names, "targets")

        first_row = self.inputs.read_row(self._input_indices[0]) if self.inputs else None
        self._uses_row_targets = targets is None and first_row is not None and first_row.target is not None
        self.has_targets = self._uses_row_targets or self._targets is not None
        self.has_prompts = first_row is not None and first_row.prompt is not None

    def read_pair(self, index: int) -> EncodedPair:
        """Read each row once, on the calling thread, so that a random crop is the same for both of its images."""
        input_image = target = prompt = input_name = target_name = None
        if self.inputs:
            row_index = self._input_indices[index]
            input_image, row_target, prompt = self.inputs.read_row(row_index)
            input_name = self.inputs.names[row_index] if self.inputs.names else None
            if self._uses_row_targets:
                target = row_target
                target_name = input_name
        if self._targets:
            row_index = self._target_indices[index]
            row = self._targets.read_row(row_index)
            target = row.image if row.target is None else row.target
            target_name = self._targets.names[row_index] if self._targets.names else None
        if self.has_targets and target is None:
            raise ValueError(f"Every row of inputs must have a target, as the first does, got none in row {index}.")
        return EncodedPair(input_image, target, prompt, input_name, target_name)

    def decode_pairs(self, encoded_pairs: Sequence[EncodedPair]) -> list[Pair]:
        with ThreadPoolExecutor(READER_THREAD_COUNT) as pool:
            pairs = list(pool.map(self._decode_pair, encoded_pairs))
        for pair in pairs:
            # Set14 has one grey file among its colour files, and a network accepts only one channel count.
            if pair.input is not None and _count_8_bit_channels(pair.input) == 1 and self._has_colour_inputs:
                pair.input = pair.input.expand(3, -1, -1)
        return pairs

    def _align_rows(self, collection: RowCollection | None, names: list[str] | None, parameter: str) -> Sequence[int]:
        if collection and collection.names and names:
            return match_stems(names, collection.names, parameter)
        if collection and collection.size != self.size:
            subject = "inputs" if self._is_live else "images"
            raise ValueError(
                f"{parameter} must have one entry for each of the {self.size} {subject}, got {collection.size}."
            )
        return range(self.size)

    def _list_input_names(self) -> list[str] | None:
        if self.inputs is None or self.inputs.names is None:
            return None
        return [self.inputs.names[index] for index in self._input_indices]

    @cached_property
    def _has_colour_inputs(self) -> bool:
        indices = range(min(COLOUR_PROBE_COUNT, self.size))
        inputs = [self._decode_pair(self.read_pair(index)).input for index in indices]
        return any(tensor is not None and _count_8_bit_channels(tensor) == 3 for tensor in inputs)

    def _decode_pair(self, encoded: EncodedPair) -> Pair:
        pair = Pair(target_name=encoded.target_name)
        try:
            if encoded.input is not None:
                decoded = _decode_image(encoded.input, decode_channels, "input", encoded.input_name)
                pair.input = convert_input(decoded)
                pair.rendered_input = render_input(pair.input, self.input_range)
            if encoded.target is not None:
                decoded = _decode_image(encoded.target, decode_pil, "target", encoded.target_name)
                pair.target = self._quantise_target(decoded, encoded.target_name)
        except _UnreadableImageError as error:
            return Pair(error=str(error))
        return pair

    def _quantise_target(self, image: Any, name: str | None) -> Tensor:
        value_range = self.value_range
        if _has_16_bit_pixels(image) and (self._is_live or value_range is None):
            value_range = (0, UINT16_MAX)
        sample = Sample(0, name=name)
        try:
            batch = to_batch([image], [sample], value_range, live=False)
        except ValueError as error:
            raise ValueError(f"targets has an invalid image. {error}") from error
        if batch.range_error:
            raise ValueError(f"targets has an invalid image. {batch.range_error}")
        if sample.status == "diverged":
            raise _UnreadableImageError("Its target has NaN or infinite values.")
        return batch.images[0].cpu()


def open_pairs(
    inputs: Any, targets: Any, value_range: ValueRange | None, input_range: ValueRange | None
) -> PairSet | None:
    """Open a live source's pairs, or return None if it has no inputs."""
    if inputs is not None:
        return PairSet(inputs, targets, value_range, input_range)
    if targets is not None or input_range is not None:
        raise ValueError("targets and input_range require inputs, got inputs=None.")
    return None


def align_prompts(pairs: PairSet, prompts: Any) -> list[PromptRow] | None:
    """Return one row for each input of a live source. By default, read the captions of a directory of inputs."""
    root = pairs.inputs.root if pairs.inputs else None
    names = pairs.inputs.names if pairs.inputs else None
    if prompts is None:
        return ImageDirectory(root, names).read_captions() if root and root.is_dir() else None

    prompt_list = load_prompt_list(prompts)
    rows = prompt_list.rows
    if len(rows) == 1 and not rows[0].file_name:
        return rows * pairs.size
    if root and names:
        return pair_rows(root, names, prompt_list)
    if len(rows) != pairs.size:
        raise ValueError(f"prompts must have one entry, or one for each of the {pairs.size} inputs, got {len(rows)}.")
    return rows


def _decode_image(image: Any, decode: PilDecoder, role: str, name: str | None) -> Any:
    encoded = find_encoded_image(image)
    if encoded is None:
        return decode(image) if isinstance(image, Image.Image) else image
    sample = Sample(0)
    decoded = decode_file(encoded, sample, decode)
    if sample.status == "unreadable":
        subject = f"{role} {name}" if name else role
        raise _UnreadableImageError(f"Its {subject} is unreadable. {sample.note}")
    return decoded


def _count_8_bit_channels(tensor: Tensor) -> int | None:
    return len(tensor) if tensor.dtype == torch.uint8 else None


def _has_16_bit_pixels(image: Any) -> bool:
    if isinstance(image, HighDepthImage):
        return image.values.dtype.kind != "f"
    return getattr(image, "dtype", None) in (torch.uint16, "uint16")
