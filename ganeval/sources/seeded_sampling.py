"""The live source that calls a model. Each index has a fixed seed and prompt."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ganeval.images.conversion import to_batch
from ganeval.images.value_ranges import ValueRange, check_value_range
from ganeval.protocols import BaseSource
from ganeval.runtime.isolation import preserve_random_state
from ganeval.runtime.module_state import find_random_generators
from ganeval.runtime.parallelism import unwrap_module
from ganeval.runtime.tensor_state import seed_generators
from ganeval.samples import Batch, Sample
from ganeval.sources.prompt_rows import EMPTY_ROW, PromptRow, list_prompts

DEFAULT_SAMPLE_COUNT = 256


class Sampler(BaseSource):
    """A live source. Samples cycle through the prompts, and every sample has a different seed.

    Args:
        generate_images: Takes a list of samples and a CPU `torch.Generator` for each, and returns their images.
            For an image-to-image model, it also takes the list of their inputs.
        prompt_rows: The prompts and their metadata, or None for an unconditional model.
        value_range: The values of black and white in the generated images, unless those are 8-bit.
        modules: The modules that are in eval mode during sampling, and whose state is restored afterwards.
        seed: The base seed, which is combined with each sample's index.
        has_class_prompts: Whether the prompts are class names.
        batch_size: The default number of images in a call of `generate_images`.
        name: The model's name in reports.
    """

    live = True

    def __init__(
        self,
        generate_images: Callable[..., Any],
        *,
        prompt_rows: list[PromptRow] | None,
        value_range: ValueRange | None,
        modules: Iterable[nn.Module],
        seed: int,
        has_class_prompts: bool = False,
        batch_size: int = 32,
        name: str = "",
    ) -> None:
        if isinstance(modules, nn.Module):
            modules = [modules]
        prompts = list_prompts(prompt_rows)
        self._prompt_rows = prompt_rows or [EMPTY_ROW]
        self._generate_images = generate_images
        self.name = name
        self.prompts = prompts
        self.seed = seed
        self.batch_size = batch_size
        self.value_range = check_value_range(value_range)
        self.modules = [unwrap_module(module) for module in modules]
        self.classes = prompts if has_class_prompts else None
        if prompts and not has_class_prompts:
            self.size = len(prompts)
        else:
            self.size = max(DEFAULT_SAMPLE_COUNT, len(prompts or ()))

    def draw(self, indices: Sequence[int]) -> Batch:
        """Generate samples.

        Args:
            indices: Non-negative sample indices, which may exceed `size`.

        Returns:
            One sample and one uint8 RGB image of shape (3, H, W) for each index, in order.

        Raises:
            ValueError: If the generated images have the wrong count or shape, or need a `value_range`.
        """
        samples = self.create_samples(indices)
        return to_batch(self.generate_images(samples), samples, self.value_range, live=True)

    def create_samples(self, indices: Sequence[int]) -> list[Sample]:
        """Create samples with their prompts and metadata.

        Args:
            indices: Non-negative sample indices, which may exceed `size`.

        Returns:
            One sample for each index.
        """
        rows = self._prompt_rows
        return [rows[index % len(rows)].create_sample(index) for index in indices]

    def generate_images(self, samples: list[Sample], inputs: list[Tensor] | None = None) -> Any:
        """Call the model once, with the samples' seeds.

        Args:
            samples: The samples to generate.
            inputs: For an image-to-image model, their inputs, which have one shape and dtype.

        Returns:
            The model's images, before any conversion.
        """
        indices = [sample.index for sample in samples]

        # Each sample has two seeds: one for its generator, and one for the global RNGs if it is first in a batch.
        seed_pairs = [np.random.SeedSequence([self.seed, index]).generate_state(2).tolist() for index in indices]
        generators = [torch.Generator().manual_seed(sample_seed) for sample_seed, _ in seed_pairs]
        _, global_seed = seed_pairs[0]

        # A network may sample noise internally, as StyleGAN does, from the global RNGs or from generators in its
        # attributes. Both are seeded, since the noise would otherwise change as training advances them.
        with preserve_random_state(global_seed), seed_generators(find_random_generators(self.modules), global_seed):
            if inputs is None:
                return self._generate_images(samples, generators)
            return self._generate_images(samples, generators, inputs)
