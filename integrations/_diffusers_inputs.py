"""Pass the inputs of an image-to-image source to a diffusers pipeline."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ganeval.images.model_inputs import render_input, stack_inputs
from ganeval.images.transforms import tensor_to_pil
from ganeval.images.value_ranges import ValueRange

INPUT_PARAMETERS = ("image", "control_image")  # The ControlNet pipelines of SD3 and Flux have only the second.
# These pipelines accept no list of PIL images, and do not normalise a tensor.
INPUT_RANGE_BY_PIPELINE = {"LDMSuperResolutionPipeline": (-1.0, 1.0)}


def find_input_parameter(pipeline: Any) -> str | None:
    call_parameters = inspect.signature(pipeline.__call__).parameters
    return next((name for name in INPUT_PARAMETERS if name in call_parameters), None)


def convert_to_image_to_image(pipeline: Any) -> Any:
    """Return the img2img form of a loaded text-to-image model, which shares its modules."""
    from diffusers import AutoPipelineForImage2Image

    if find_input_parameter(pipeline):
        return pipeline
    try:
        return AutoPipelineForImage2Image.from_pipe(pipeline)
    except ValueError:  # There is no such form, which `InputArguments` reports.
        return pipeline


class InputArguments:
    """Builds the keyword arguments that carry a batch's inputs. Without `input_range`, 8-bit images are PIL images."""

    def __init__(self, pipeline: Any, options: Mapping[str, Any], input_range: ValueRange | None) -> None:
        self._pipeline_name = type(pipeline).__name__
        parameter = find_input_parameter(pipeline)
        if parameter is None:
            raise ValueError(f"inputs requires a pipeline with an image parameter, got {self._pipeline_name}.")
        if parameter in options:
            raise TypeError(f"The option {parameter!r} is reserved, because it receives inputs.")
        self._parameter = parameter
        self._input_range = input_range or INPUT_RANGE_BY_PIPELINE.get(self._pipeline_name)
        accepts_mask = "mask_image" in inspect.signature(pipeline.__call__).parameters
        self._needs_mask = accepts_mask and "mask_image" not in options

    def build(self, inputs: Sequence[Tensor]) -> dict[str, Any]:
        """Return the arguments for inputs of one shape and dtype."""
        if not self._needs_mask:
            return {self._parameter: self._convert_images(inputs)}
        if len(inputs[0]) != 4:
            raise ValueError(
                f"inputs must have 4 channels for {self._pipeline_name}, of which the last is the mask, got shape "
                f"{tuple(inputs[0].shape)}. Or pass one mask for all inputs as mask_image."
            )
        images = self._convert_images([tensor[:3] for tensor in inputs])
        masks = stack_inputs([tensor[3:] for tensor in inputs], (0, 1))
        return {self._parameter: images, "mask_image": masks}

    def _convert_images(self, inputs: Sequence[Tensor]) -> Any:
        # Pipelines differ in the range that they expect of a tensor, but all convert a PIL image themselves.
        if self._input_range is None and inputs[0].dtype in (torch.uint8, torch.uint16):
            return [tensor_to_pil(render_input(tensor, None)) for tensor in inputs]
        return stack_inputs(inputs, self._input_range)
