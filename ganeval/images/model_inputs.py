"""Prepare the input of an image-to-image model, and render it for display. Its channels are never composited."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ganeval.images.conversion import convert_to_tensor
from ganeval.images.pil_images import UINT16_MAX, HighDepthImage, decode_channels
from ganeval.images.value_ranges import Normalised, ValueRange, to_unit_range

MAXIMUM_BY_PIXEL_DTYPE = {torch.uint8: 255, torch.uint16: UINT16_MAX}  # Other integers are labels.
MAX_IMAGE_CHANNEL_COUNT = 4
MAX_RANGE_OVERSHOOT = 0.5  # As a fraction of the range. Added noise stays within it, and a depth map does not.
LABEL_COLOUR_STEPS = (67, 151, 211)  # They are odd, so 256 consecutive labels have distinct colours.


def convert_input(image: Any) -> Tensor:
    """Return a CPU tensor of shape (C, H, W), or (H, W) for such a label map. It may share memory with `image`."""
    if isinstance(image, Image.Image):
        image = decode_channels(image)
    if isinstance(image, HighDepthImage):
        image = _get_high_depth_values(image)
    if not isinstance(image, Tensor | np.ndarray):
        raise ValueError(f"Each of inputs must be an image, a path, an array or a tensor, got {type(image).__name__}.")
    tensor = convert_to_tensor(image).cpu()
    if tensor.ndim not in (2, 3):
        raise ValueError(f"Each of inputs must have shape C×H×W, H×W×C or H×W, got {tuple(tensor.shape)}.")

    if tensor.dtype == torch.bool:
        tensor = tensor.to(torch.uint8) * 255
    if tensor.ndim == 2:
        return tensor if _is_label_map(tensor) else tensor[None]
    first_length, _, last_length = tensor.shape
    is_channels_last = first_length != 3 and last_length < first_length and last_length <= MAX_IMAGE_CHANNEL_COUNT
    return tensor.permute(2, 0, 1) if is_channels_last else tensor


def stack_inputs(tensors: Sequence[Tensor], input_range: ValueRange | None) -> Tensor:
    """Copy inputs to a batch that a model may modify. Pixels are scaled, and floats and labels are unchanged."""
    return torch.stack([_scale_input(tensor, input_range) for tensor in tensors]).contiguous()


def _scale_input(tensor: Tensor, input_range: ValueRange | None) -> Tensor:
    if input_range is None or tensor.dtype not in MAXIMUM_BY_PIXEL_DTYPE:
        return tensor
    values = tensor.float() / MAXIMUM_BY_PIXEL_DTYPE[tensor.dtype]
    if isinstance(input_range, Normalised):
        colour = _select_colour_channels(values)
        extra_channels = values[len(colour) :]
        mean = torch.as_tensor(input_range.mean, dtype=torch.float32, device="cpu").view(-1, 1, 1)
        std = torch.as_tensor(input_range.std, dtype=torch.float32, device="cpu").view(-1, 1, 1)
        return torch.cat([(colour - mean) / std, extra_channels])
    low, high = input_range
    return values * (high - low) + low


def render_input(tensor: Tensor, input_range: ValueRange | None) -> Tensor:
    """Return uint8 RGB of shape (3, H, W): the colour channels of an image, or one colour for each label."""
    if _is_label_map(tensor) and tensor.ndim == 2:
        return _render_labels(tensor)
    if _is_one_hot(tensor):
        return _render_labels(tensor.argmax(0))
    colour = _select_colour_channels(tensor)
    if _is_label_map(colour) and len(colour) == 1:
        return _render_labels(colour[0])
    if colour.dtype != torch.uint8:
        colour = (_map_to_unit_range(colour, input_range) * 255).round().to(torch.uint8)
    return colour.expand(3, -1, -1)


def _get_high_depth_values(image: HighDepthImage) -> np.ndarray:
    values = image.values
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > UINT16_MAX:
        return values
    values = values.astype(np.uint16)
    if image.alpha is None:
        return values
    return np.dstack([values, image.alpha.astype(np.uint16) * (UINT16_MAX // 255)])


def _is_label_map(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype not in MAXIMUM_BY_PIXEL_DTYPE


def _is_one_hot(tensor: Tensor) -> bool:
    if len(tensor) <= MAX_IMAGE_CHANNEL_COUNT or tensor.dtype == torch.uint16:
        return False
    return bool(((tensor == 0) | (tensor == 1)).all())


def _select_colour_channels(tensor: Tensor) -> Tensor:
    return tensor[:3] if len(tensor) >= 3 else tensor[:1]


def _render_labels(labels: Tensor) -> Tensor:
    channels = [labels.long() * step % 256 for step in LABEL_COLOUR_STEPS]
    return torch.stack(channels).to(torch.uint8)


def _map_to_unit_range(colour: Tensor, input_range: ValueRange | None) -> Tensor:
    """Stretch values that `input_range` does not describe, since they would be clipped to black and white."""
    if colour.dtype == torch.uint16:
        return colour.float() / UINT16_MAX
    values = to_unit_range(colour.float()[None], input_range)[0].nan_to_num(0, 0, 0)
    minimum, maximum = values.aminmax()
    if minimum < -MAX_RANGE_OVERSHOOT or maximum > 1 + MAX_RANGE_OVERSHOOT:
        values = (values - minimum) / (maximum - minimum).clamp(min=1)
    return values.clamp(0, 1)
