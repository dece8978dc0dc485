"""Image-to-image sources, whose batches also have each sample's input and target."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ganeval.images.conversion import BLACK_NOTE, check_image_count, to_batch
from ganeval.protocols import BaseSource
from ganeval.runtime.parallelism import is_sharded
from ganeval.samples import Batch, Sample
from ganeval.sources.batching import PixelBoundedSource, take_within_budget
from ganeval.sources.image_files import create_placeholder_image
from ganeval.sources.pair_collections import list_file_names
from ganeval.sources.pair_sets import EncodedPair, Pair, PairSet

if TYPE_CHECKING:
    from ganeval.sources.samplers import Sampler


class _PairedSource(PixelBoundedSource):
    """The samples of `source`, with the inputs and targets of `pairs`."""

    def __init__(self, source: BaseSource, pairs: PairSet) -> None:
        self.size = pairs.size
        self.name = source.name
        self.prompts = source.prompts
        self.live = source.live
        self.modules = source.modules
        self.device = source.device
        self.batch_size = source.batch_size
        self.classes = source.classes
        self.value_range = source.value_range
        self.has_inputs = pairs.inputs is not None
        self.has_targets = pairs.has_targets
        self.pairs = pairs
        self._has_prompts = source.has_prompts or pairs.has_prompts

    @property
    def has_prompts(self) -> bool:
        """Whether the samples or the rows of `inputs` have prompts."""
        return self._has_prompts

    def count_pixels(self, index: int) -> int:
        """Return the pixel count of the larger of the input and the target."""
        return self._read_pair(index).count_pixels()

    def _read_pair(self, index: int) -> EncodedPair:
        return self.pairs.read_pair(index % self.size)

    def _read_prefix(self, indices: Sequence[int]) -> list[EncodedPair]:
        return take_within_budget(map(self._read_pair, indices), EncodedPair.count_pixels)

    def _attach_pairs(self, batch: Batch, pairs: list[Pair]) -> Batch:
        inputs = []
        targets = []
        for sample, image, pair in zip(batch.samples, batch.images, pairs, strict=True):
            if pair.error:
                sample.status = "unreadable"
                sample.note = pair.error
            inputs.append(create_placeholder_image() if pair.rendered_input is None else pair.rendered_input)
            if sample.status == "unreadable" or pair.target is None:
                targets.append(torch.zeros_like(image))
                continue
            _check_target_size(sample, image, pair.target, pair.target_name)
            if sample.note == BLACK_NOTE and not pair.target.any():  # Black is the correct output.
                sample.status = "ok"
                sample.note = None
            targets.append(pair.target.to(image.device))
        return replace(batch, inputs=inputs if self.has_inputs else None, targets=targets if self.has_targets else None)


class PairedImages(_PairedSource):
    """Existing outputs, with inputs and targets as `from_images` accepts them."""

    def __init__(self, outputs: BaseSource, inputs: Any, targets: Any) -> None:
        names = list_file_names(outputs)
        pairs = PairSet(inputs, targets, outputs.value_range, output_count=outputs.size, output_names=names)
        super().__init__(outputs, pairs)
        self._outputs = outputs

    def load_prefix(self, indices: Sequence[int]) -> Batch:
        """Load the leading `indices` that fit in one batch."""
        encoded_pairs = self._read_prefix(indices)
        indices = indices[: len(encoded_pairs)]
        if isinstance(self._outputs, PixelBoundedSource):  # Without targets, the outputs may be the largest images.
            return self._complete_batch(self._outputs.load_prefix(indices), encoded_pairs)
        return self._complete_batch(self._outputs.draw(indices), encoded_pairs)

    def draw(self, indices: Sequence[int]) -> Batch:
        """Load the samples at `indices`. See `BaseSource.draw`."""
        return self._complete_batch(self._outputs.draw(indices), list(map(self._read_pair, indices)))

    def get_file_name(self, index: int) -> str | None:
        """Return an output's relative path, or None if it is not a file."""
        return self._outputs.get_file_name(index)

    def _complete_batch(self, batch: Batch, encoded_pairs: list[EncodedPair]) -> Batch:
        encoded_pairs = encoded_pairs[: len(batch)]
        for sample, encoded in zip(batch.samples, encoded_pairs, strict=True):
            sample.prompt = sample.prompt or encoded.prompt
        return self._attach_pairs(batch, self.pairs.decode_pairs(encoded_pairs))


class PairedSampler(_PairedSource):
    """Generates one sample from each input. Indices beyond `size` repeat the inputs with new seeds."""

    def __init__(self, sampler: Sampler, pairs: PairSet) -> None:
        super().__init__(sampler, pairs)
        self._sampler = sampler

    def load_prefix(self, indices: Sequence[int]) -> Batch:
        """Generate the leading `indices` that fit in one batch."""
        encoded_pairs = self._read_prefix(indices)
        return self._generate_batch(indices[: len(encoded_pairs)], encoded_pairs)

    def draw(self, indices: Sequence[int]) -> Batch:
        """Generate the samples at `indices`. See `BaseSource.draw`."""
        return self._generate_batch(indices, list(map(self._read_pair, indices)))

    def _generate_batch(self, indices: Sequence[int], encoded_pairs: list[EncodedPair]) -> Batch:
        samples = self._sampler.create_samples(indices)
        pairs = self.pairs.decode_pairs(encoded_pairs)
        for sample, encoded, pair in zip(samples, encoded_pairs, pairs, strict=True):
            sample.name = encoded.input_name if sample.index < self.size else None  # Labels must be distinct.
            if sample.prompt is None:
                sample.prompt = encoded.prompt
            if pair.error:
                sample.status = "unreadable"
        images = self._generate_by_shape(samples, pairs)
        return self._attach_pairs(to_batch(images, samples, self.value_range, live=True), pairs)

    def _generate_by_shape(self, samples: list[Sample], pairs: list[Pair]) -> Any:
        """Call the generator once for each shape and dtype of the inputs, since only those can be stacked."""
        groups: dict[tuple[torch.Size, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
        for offset, pair in enumerate(pairs):
            if pair.input is not None:
                groups[pair.input.shape, pair.input.dtype][offset] = pair.input

        images: list[Any] = [create_placeholder_image()] * len(samples)
        for inputs_by_offset in groups.values():
            group_samples = [samples[offset] for offset in inputs_by_offset]
            outputs = self._sampler.generate_images(group_samples, list(inputs_by_offset.values()))
            if len(group_samples) == len(samples):
                return outputs
            # Every rank has now run one forward pass, so none waits in a collective.
            if len(groups) > 1 and is_sharded(self.modules):
                raise ValueError(
                    f"With FSDP, the inputs of a batch must have one shape, got {len(groups)}. Pass batch_size=1."
                )
            check_image_count(outputs, len(group_samples))
            for offset, output in zip(inputs_by_offset, outputs, strict=True):
                images[offset] = output
        return images


def _check_target_size(sample: Sample, image: Tensor, target: Tensor, target_name: str | None) -> None:
    if image.shape == target.shape:
        return
    subject = f"its target {target_name}" if target_name else "its target"
    raise ValueError(
        f"The output for {sample.label} must have the size of {subject}, {target.shape[2]}×{target.shape[1]}, got "
        f"{image.shape[2]}×{image.shape[1]}. Crop or resize targets as the model's evaluation does."
    )
