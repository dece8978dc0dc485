"""Samples and batches, which sources produce and metrics score.

Only the standard library is imported here, so that comparing text does not wait for PyTorch to load.
"""

from __future__ import annotations

import copy
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    import numpy as np
    from PIL import Image
    from torch import Tensor

Prompt = Any
"""Text, a class name, a list of concepts, a GenEval row, a story, or None. It must be JSON data."""

Status = Literal["ok", "diverged", "blank", "unreadable"]
"""A diverged sample (NaN, black or far out of range) scores worst. Blank and unreadable samples are not scored."""

THUMBNAIL_SIZE = 256
REFERENCE_ROLES = ("input", "target")  # The keys of `Sample.reference_previews`.

# The public API guarantees these attributes on every sample. Each has this default unless a metric sets it.
PUBLIC_ATTRIBUTE_DEFAULTS: dict[str, list[Any] | None] = {
    "pd": None,
    "flagged": None,
    "likeness": None,
    "original": None,
    "csed": None,
    "edits": [],
    "asked": [],
    "missing": [],
    "absent": [],
    "too_few": [],
    "wrong_attribute": [],
    "extra": [],
    "unchecked": [],
    "detections": [],
    "answers": [],
}


def format_prompt(prompt: Prompt) -> str:
    """Format a prompt of any type as one line of text."""
    if prompt is None:
        return ""
    if isinstance(prompt, dict):
        return str(prompt.get("prompt", prompt))
    if isinstance(prompt, list | tuple):
        is_flat = all(isinstance(element, str) for element in prompt)
        separator = ", " if is_flat else "; "
        return separator.join(format_prompt(element) for element in prompt)
    return str(prompt)


class LazyArray(Protocol):
    """An array that is kept out of memory until it is read."""

    def read(self) -> np.ndarray:
        """Load the array into memory."""


def decode_preview(preview: LazyArray) -> Image.Image:
    """Decode the bytes of a PNG or JPEG file to an image whose height and width are at most THUMBNAIL_SIZE."""
    from PIL import Image

    image = Image.open(io.BytesIO(preview.read().tobytes()))
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE), reducing_gap=1)
    return image


@dataclass
class Sample:
    """One image of an evaluation, with the metrics' results for it.

    Every key of `values` is also an attribute, such as `sample.pd` or `sample.edits`. Those of the built-in metrics
    exist even if the metric did not run: `pd`, `flagged`, `likeness`, `original` and `csed` default to None, and
    `edits`, `asked`, `missing`, `absent`, `too_few`, `wrong_attribute`, `extra`, `unchecked`, `detections` and
    `answers` to `[]`.

    Attributes:
        index: The sample's index in its source.
        prompt: Text, a class name, a list of concepts, a GenEval row, a story, or None. It must be JSON data.
        status: "ok", "diverged", "blank" or "unreadable". A diverged sample (NaN, black or far out of range) scores
            worst. Blank and unreadable samples are not scored.
        name: The file's path relative to the source's directory, or None if the image is not a file.
        note: The reason for a status other than "ok", or the range error of the sample's batch.
        encoded_length: The number of prompt characters within the text encoder's token limit, or None if all are.
        size: The image's height and width, in pixels.
        values: The metrics' per-sample results. A metric's score has the metric's name as its key. If two metrics
            use the same key, the second one's value is stored under `"<metric name>/<key>"`.
        preview: The bytes of a PNG or JPEG copy of the image. `image` decodes them.
        stored_heatmaps: The heatmaps at their computed resolution, by metric name.
        metadata: The other columns of the sample's row in a prompt file or metadata file, such as "category". In a
            report, absolute paths and very long values are shortened.
        is_image_to_image: Whether the sample has an input or a target, even if their previews are not stored.
        reference_previews: The bytes of PNG or JPEG copies of the "input" and the "target", by those keys. `input` and
            `target` decode them.
    """

    index: int
    prompt: Prompt = None
    status: Status = "ok"
    name: str | None = None
    note: str | None = None
    encoded_length: int | None = None
    size: tuple[int, int] = (0, 0)
    values: dict[str, Any] = field(default_factory=dict)
    preview: LazyArray | None = field(default=None, repr=False, compare=False)
    stored_heatmaps: dict[str, LazyArray] = field(default_factory=dict, repr=False, compare=False)
    metadata: dict[str, Any] = field(default_factory=dict)
    is_image_to_image: bool = False
    reference_previews: dict[str, LazyArray] = field(default_factory=dict, repr=False, compare=False)

    def __getattr__(self, name: str) -> Any:
        values = self.__dict__.get("values", {})  # A sample has no fields while it is being unpickled.
        if name in values:
            return values[name]
        if name in PUBLIC_ATTRIBUTE_DEFAULTS:
            return copy.copy(PUBLIC_ATTRIBUTE_DEFAULTS[name])
        raise AttributeError(f"Sample has no attribute {name!r}. The keys of its values are {sorted(values)}.")

    def value_from(self, metric: str, key: str, default: Any = None) -> Any:
        """Look up a value from a specific metric, for evaluations in which several metrics use the same key.

        Args:
            metric: The metric's name.
            key: A key of the metric's per-sample values, such as "missing".
            default: The result if the sample has no such value.

        Returns:
            The value under `"<metric>/<key>"`, or else the value under `key`, or else `default`.
        """
        return self.values.get(f"{metric}/{key}", self.values.get(key, default))

    @property
    def label(self) -> str:
        """The sample's identifier in summaries, figures and HTML reports: `name`, or else "#" and the index."""
        return self.name or f"#{self.index}"

    @property
    def is_scored(self) -> bool:
        """Whether metrics score the sample, which is so if its status is "ok" or "diverged"."""
        return self.status in ("ok", "diverged")

    @property
    def image(self) -> Image.Image | None:
        """An RGB preview whose height and width are at most 256 pixels, or None if the sample has no preview."""
        return None if self.preview is None else decode_preview(self.preview)

    @property
    def input(self) -> Image.Image | None:
        """An RGB preview of the generator's input, or None if there is none or `include_real_images` was false.

        An input that is smaller than `image` is enlarged to fit it, without smoothing.
        """
        from PIL import Image, ImageOps

        if "input" not in self.reference_previews:
            return None
        input_image = decode_preview(self.reference_previews["input"])
        output_image = self.image
        if output_image and input_image.width < output_image.width and input_image.height < output_image.height:
            return ImageOps.contain(input_image, output_image.size, Image.Resampling.NEAREST)
        return input_image

    @property
    def target(self) -> Image.Image | None:
        """An RGB preview of the ground truth, or None if there is none or `include_real_images` was false."""
        preview = self.reference_previews.get("target")
        return None if preview is None else decode_preview(preview)

    @property
    def heatmap(self) -> np.ndarray | None:
        """The heatmap of the first metric that computed one, as `heatmap_from` returns it, or None."""
        metric_name = next(iter(self.stored_heatmaps), None)
        return None if metric_name is None else self.heatmap_from(metric_name)

    def heatmap_from(self, metric: str) -> np.ndarray | None:
        """Load a specific metric's heatmap.

        Args:
            metric: The metric's name.

        Returns:
            A float32 array in [0, 1] with the image's shape (H, W), or None if the metric computed no heatmap.
        """
        from ganeval.heatmaps import resize_heatmap

        if metric not in self.stored_heatmaps:
            return None
        return resize_heatmap(self.stored_heatmaps[metric].read(), self.size)

    def region_pd(self, region: Any) -> float:
        """Average `heatmap` over a region.

        Args:
            region: A boolean or weight mask with the image's shape (H, W), or (left, top, right, bottom) in pixels.

        Returns:
            The mean, in [0, 1].

        Raises:
            ValueError: If the sample has no heatmap, or if `region` is empty or has another shape.
        """
        from ganeval.heatmaps import compute_region_mean

        heatmap = self.heatmap
        if heatmap is None:
            raise ValueError(f"Sample {self.label} has no heatmap. Evaluate it with a metric that computes heatmaps.")
        return compute_region_mean(heatmap, region)


@dataclass(frozen=True)
class Batch:
    """Samples and their images.

    Attributes:
        samples: The samples.
        images: One uint8 RGB tensor of shape (3, H, W) for each sample, on any device. Their sizes may differ.
        range_error: An error message if the pixel values did not match the source's `value_range`, or else None.
        inputs: For an image-to-image source, each sample's input as uint8 RGB of shape (3, h, w), or else None. The
            generator may have received other channels and values.
        targets: Each sample's ground truth as uint8 RGB of the image's shape, or None if the source has none.
    """

    samples: list[Sample]
    images: list[Tensor]
    range_error: str | None = None
    inputs: list[Tensor] | None = field(default=None, kw_only=True)
    targets: list[Tensor] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.samples)

    def select_samples(self, indices: Sequence[int]) -> Batch:
        """Select samples by their index in this batch.

        Args:
            indices: Indices into `samples`, which are not the samples' indices in their source.

        Returns:
            A batch of those samples and images, without `range_error`.
        """
        return Batch(
            [self.samples[index] for index in indices],
            [self.images[index] for index in indices],
            inputs=None if self.inputs is None else [self.inputs[index] for index in indices],
            targets=None if self.targets is None else [self.targets[index] for index in indices],
        )

    def filter_by_status(self, *statuses: Status) -> Batch:
        """Select samples by their status.

        Args:
            *statuses: The statuses to keep.

        Returns:
            A batch of those samples and images, without `range_error`.
        """
        return self.select_samples([index for index, sample in enumerate(self.samples) if sample.status in statuses])
