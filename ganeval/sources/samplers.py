"""Live sources: a generator network, or any function that generates images. Each index has a fixed seed and prompt."""

import bisect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ganeval.images.conversion import to_batch
from ganeval.images.model_inputs import stack_inputs
from ganeval.images.value_ranges import ValueRange, check_value_range
from ganeval.protocols import BaseSource
from ganeval.runtime.isolation import preserve_random_state
from ganeval.runtime.module_state import find_random_generators
from ganeval.runtime.parallelism import unwrap_module
from ganeval.runtime.tensor_state import seed_generators
from ganeval.samples import Batch, Sample
from ganeval.sources.pair_sets import align_prompts, open_pairs
from ganeval.sources.paired_sources import PairedSampler
from ganeval.sources.prompt_files import to_prompt_rows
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


def from_function(
    fn: Callable[..., Any],
    *,
    prompts: Any = None,
    value_range: ValueRange | None = None,
    modules: Iterable[nn.Module] = (),
    seed: int = 0,
    inputs: Any = None,
    targets: Any = None,
    input_range: ValueRange | None = None,
) -> BaseSource:
    """Create a source from any sampling function.

    Args:
        fn: Called as `fn(prompts, generators)`, with a prompt (or None) and a seeded CPU `torch.Generator` for each
            image. It returns one image for each: a tensor or an array of shape (N, C, H, W), (N, H, W, C) or
            (N, H, W), a list of images, or a tensor of shape (N, frames, C, H, W) for stories. With
            `inputs`, it is called as `fn(inputs, prompts, generators)`, where `inputs` is a CPU tensor of shape
            (N, C, H, W) that is prepared as for `from_generator`.
        prompts: A sequence of prompts, or the path of a prompt file, whose other columns become `Sample.metadata`.
            Samples cycle through them in order. By default, the source is unconditional. With `inputs`, there must be
            one prompt, or one for each input, and the default is the text that is stored with the inputs.
        value_range: The values of black and white in the output, such as `(-1, 1)`, or a `Normalised`. Floating-point
            output requires it.
        modules: The modules that `fn` uses. They are in eval mode during each call, and their state is restored
            afterwards.
        seed: The base seed, which is combined with each sample's index.
        inputs: The inputs of an image-to-image model, or its (input, target) pairs. See `from_generator`.
        targets: The ground truth for each input. See `from_generator`.
        input_range: The values of black and white that `fn` expects in its inputs. The default is `value_range`. If
            both are None, 8-bit inputs stay uint8.

    Returns:
        A live source. By default, `evaluate` samples each input or prompt once, or 256 images if there are neither.

    Raises:
        TypeError: If a prompt is not JSON data.
        ValueError: If `prompts` is empty or is not a valid prompt file, if a range is invalid, or if `inputs`,
            `targets` and `prompts` cannot be paired.
    """
    pairs = open_pairs(inputs, targets, value_range, input_range)

    def generate_images(samples: list[Sample], generators: list[torch.Generator], images: Sequence[Tensor] = ()) -> Any:
        sample_prompts = [sample.prompt for sample in samples]
        if pairs is None:
            return fn(sample_prompts, generators)
        return fn(stack_inputs(images, pairs.input_range), sample_prompts, generators)

    prompt_rows = to_prompt_rows(prompts) if pairs is None else align_prompts(pairs, prompts)
    sampler = Sampler(generate_images, prompt_rows=prompt_rows, value_range=value_range, modules=modules, seed=seed)
    return sampler if pairs is None else PairedSampler(sampler, pairs)


def from_generator(
    module: nn.Module,
    *,
    z_shape: int | Sequence[int] | None = None,
    value_range: ValueRange,
    classes: Sequence[str] | None = None,
    seed: int = 0,
    train_mode: bool = False,
    inputs: Any = None,
    targets: Any = None,
    input_range: ValueRange | None = None,
) -> BaseSource:
    """Create a source from a GAN's generator.

    Args:
        module: The generator, called as `module(z)`, or with `classes` as `module(z, y)`. With `inputs`, those come
            first: `module(inputs)`, or `module(inputs, z)` with `z_shape`. It returns images of shape (N, C, H, W), or
            a tuple, list or dict with exactly one such tensor. It may be wrapped by DDP, FSDP or `torch.compile`.
        z_shape: The shape of one latent. `z` is standard normal, has shape (N, *z_shape), and has the device and dtype
            of the module's weights. It is required unless `inputs` is given.
        value_range: The values of black and white in the output, such as `(-1, 1)` after tanh, or a `Normalised`.
        classes: The class names in label order. `y` is an int64 tensor of shape (N,) that cycles through their
            indices. By default, the generator is unconditional.
        seed: The base seed, which is combined with each sample's index.
        train_mode: Whether to sample with dropout and with each batch's BatchNorm statistics. Modes and buffers are
            restored afterwards.
        inputs: The inputs of an image-to-image model, in any form that `from_images` accepts. A dataset of
            (input, target) pairs, or the result of `split_side_by_side`, supplies the targets too. 8-bit images are
            scaled to `input_range`, with all of their channels. Floats and integer label maps keep their values.
        targets: The ground truth for each input, of the output's size. Floats are in `value_range`. Two directories
            are paired by file stem, and everything else by index. False ignores the targets in `inputs`.
        input_range: The values of black and white that `module` expects in its inputs. The default is `value_range`.

    Returns:
        A live source. By default, `evaluate` samples each input once. Without inputs, it samples 256 images, or one
        for each class if there are more classes.

    Raises:
        TypeError: If `module` is not an `nn.Module`, `classes` is a number or a string, or both `z_shape` and
            `inputs` are None.
        ValueError: If `classes` is empty, a range is invalid, or `inputs` and `targets` cannot be paired.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}. Use from_function.")
    if isinstance(classes, int | str):
        raise TypeError(f"classes must list the class names in label order, such as ['cat', 'dog'], got {classes!r}.")
    pairs = open_pairs(inputs, targets, value_range, input_range)
    if z_shape is None and pairs is None:
        raise TypeError("z_shape must be the shape of one latent, such as 128, unless inputs is given, got None.")
    module = unwrap_module(module)
    latent_shape = (z_shape,) if isinstance(z_shape, int) else z_shape
    class_names = None if classes is None else [str(name) for name in classes]

    def generate_images(samples: list[Sample], generators: list[torch.Generator], images: Sequence[Tensor] = ()) -> Any:
        weight = next((parameter for parameter in module.parameters() if parameter.is_floating_point()), torch.empty(0))
        arguments = []
        if pairs is not None:
            batch = stack_inputs(images, pairs.input_range)
            arguments.append(batch.to(weight.device, weight.dtype if batch.is_floating_point() else batch.dtype))
        if latent_shape is not None:
            latents = [torch.randn(tuple(latent_shape), generator=generator, device="cpu") for generator in generators]
            arguments.append(torch.stack(latents).to(weight.device, weight.dtype))
        if class_names is not None:
            labels = [sample.index % len(class_names) for sample in samples]
            arguments.append(torch.tensor(labels, device=weight.device))
        if train_mode:
            for submodule in module.modules():
                submodule.training = True  # `iterate_batches` restores the modes and the buffers.
        return _extract_images(module(*arguments))

    sampler = Sampler(
        generate_images,
        prompt_rows=to_prompt_rows(class_names),
        value_range=value_range,
        modules=[module],
        seed=seed,
        has_class_prompts=True,
        name=type(module).__name__,
    )
    return sampler if pairs is None else PairedSampler(sampler, pairs)


def _extract_images(output: Any) -> Any:
    """Return the images in a generator's output, which may also contain latents or features."""
    if not isinstance(output, tuple | list | Mapping):
        return output
    values = list(output.values() if isinstance(output, Mapping) else output)
    batches = [value for value in values if isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] in (1, 3)]
    if len(batches) == 1:
        return batches[0]
    if not batches and isinstance(output, list):  # It may be a list of single images.
        return output
    raise ValueError(
        f"module must return one tensor of shape (N, 1, H, W) or (N, 3, H, W), got {len(batches)} among its "
        f"{len(values)} outputs. Wrap it in a module that returns only the images to score, or use from_function."
    )


def count_encoded_characters(tokenizers: Iterable[Any], text: str, max_sequence_length: int | None) -> int | None:
    """Return the length of the longest prefix of `text` that a text encoder receives, or None if one receives all.

    A sampler stores it as `Sample.encoded_length`, so that the truncated part of a prompt is not scored.
    """
    prefix_lengths = []
    for component in tokenizers:
        # A pipeline's `tokenizer` may be a multimodal processor that contains the tokenizer, as in FLUX.2.
        tokenizer = component if hasattr(component, "tokenize") else component.tokenizer
        # CLIP has a fixed limit, so `max_sequence_length` applies only to the pipeline's other encoders.
        if max_sequence_length and "CLIP" not in type(tokenizer).__name__:
            token_limit = max_sequence_length
        else:
            token_limit = tokenizer.model_max_length
        max_token_count = token_limit - tokenizer.num_special_tokens_to_add()

        if len(tokenizer.tokenize(text)) <= max_token_count:
            return None
        prefix_lengths.append(_find_truncation_offset(tokenizer, text, max_token_count))
    return max(prefix_lengths, default=None)


def _find_truncation_offset(tokenizer: Any, text: str, max_token_count: int) -> int:
    """Return the end of the last whole word within `max_token_count`. Not every tokenizer provides token offsets."""
    word_ends = [0, *(match.end() for match in re.finditer(r"\w+|\S", text))]
    index = bisect.bisect_right(word_ends, max_token_count, key=lambda end: len(tokenizer.tokenize(text[:end])))
    return word_ends[index - 1]
