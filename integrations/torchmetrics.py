"""Compute any torchmetrics image metric, such as FID, on the samples of an evaluation."""

import copy
import enum
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ganeval.adapters import adapt_source
from ganeval.images.transforms import map_batches_by_shape
from ganeval.images.value_ranges import ValueRange
from ganeval.protocols import BaseMetric, BaseSource, Source
from ganeval.results import Result
from ganeval.runtime.disk_array import DiskArray
from ganeval.runtime.isolation import isolate_torch_state
from ganeval.samples import Batch, Sample, format_prompt
from ganeval.sources.batching import iterate_batches, iterate_random_batches
from ganeval.sources.image_sets import to_source
from ganeval.sources.paired_sources import check_target_size
from ganeval.sources.streams import Stream

SHORT_NAMES = {"FrechetInceptionDistance": "fid", "KernelInceptionDistance": "kid", "InceptionScore": "inception_score"}
BATCH_SIZE = 32


class _ReferenceType(enum.Enum):
    """The data with which a metric's `update` compares the samples."""

    NONE = enum.auto()
    REAL_SET = enum.auto()  # FID and KID.
    REAL_PAIRS = enum.auto()  # SSIM and LPIPS: the source's target, or the real image with the same index.
    PROMPTS = enum.auto()  # CLIP score.


class _Record(NamedTuple):
    image: DiskArray
    target: DiskArray | None = None


class TorchMetric(BaseMetric):
    """Computes a torchmetrics image metric on the main process, and logs it as `"<name>/value"`.

    The signature of the metric's `update` determines its inputs: the real images as a second set if it has a `real`
    parameter (FID, KID), a target for each sample (PSNR, SSIM, LPIPS), the prompts (CLIP score), or only the samples.
    Images are converted to the dtype and range that the metric expects. With targets, each sample also gets a score
    under the metric's name.

    Args:
        metric: A `torchmetrics.Metric`. It is copied, and the original is never modified.
        real: The real images, if the metric requires them: a source, or anything that `from_images` accepts. A
            pairwise metric uses the image with each sample's index, and by default the source's targets.
        name: The prefix of its tags. The default is "fid", "kid", "inception_score", or the lower-case class name.
        num_real: The maximum number of images in the real set.
        value_range: The values of black and white in `real`, if its images are floats.

    Raises:
        ValueError: If the metric compares two sets of images and `real` is None.
    """

    def __init__(
        self,
        metric: Any,
        real: Any = None,
        *,
        name: str | None = None,
        num_real: int = 10_000,
        value_range: ValueRange | None = None,
    ) -> None:
        class_name = type(metric).__name__
        self.name = name or SHORT_NAMES.get(class_name, class_name.lower())
        self.num_real = num_real
        self._reference_type = _detect_reference_type(metric)
        self._input_range = _detect_input_range(metric)
        if self._reference_type is _ReferenceType.REAL_SET and real is None:
            raise ValueError(f"real must be a set of real images for {class_name}, got None.")
        self._uses_targets = self._reference_type is _ReferenceType.REAL_PAIRS and real is None
        with isolate_torch_state():
            self.real = None if real is None else to_source(real, value_range, read_captions=False)
            self.metric = copy.deepcopy(metric)
        self.metric.sync_on_compute = False  # Only the main process computes the metric.
        self.metric._to_sync = False

        # The metric's state after the real set, the number of images in it, and the size of `real` at that time.
        self._state_after_real: dict[str, Any] = {}
        self._real_image_count = 0
        self._real_source_size = 0

    def prepare(self, source: Source, device: torch.device) -> None:
        """Move the metric to its device.

        Args:
            source: The source that is about to be evaluated.
            device: The device on which to compute.

        Raises:
            ValueError: If the metric is pairwise, `real` is None and `source` has no targets.
        """
        if self._uses_targets and not adapt_source(source).has_targets:
            raise ValueError(
                f"{type(self.metric).__name__} requires a source with targets, or real, got neither. "
                "Pass targets= to the source."
            )
        self.metric.to(device)

    def get_real_source(self) -> BaseSource | None:
        """Identify the real set.

        Returns:
            `real` if the metric compares two sets of images, or else None.
        """
        return self.real if self._reference_type is _ReferenceType.REAL_SET else None

    def offload(self) -> None:
        """Move the metric to the CPU."""
        self.metric.cpu()

    def measure(self, batch: Batch) -> list[_Record]:
        """Store the images for `summarise`.

        Args:
            batch: Samples and their images.

        Returns:
            Each uint8 image of shape (3, H, W), stored on disk with its target if the metric uses that.
        """
        images = [DiskArray(image.cpu().numpy()) for image in batch.images]
        if not (self._uses_targets and batch.targets):
            return [_Record(image) for image in images]
        targets = [DiskArray(target.cpu().numpy()) for target in batch.targets]
        return [_Record(image, target) for image, target in zip(images, targets, strict=True)]

    def rehearse(self, samples: list[Sample], records: list[_Record]) -> Result | None:
        """Run `summarise` for a callback's dry run, unless `real` is a stream, which may still be empty.

        Args:
            samples: A few samples, repeated up to the evaluation's count.
            records: The image of each sample.

        Returns:
            The result of `summarise`, or None for a stream.
        """
        return None if isinstance(self.real, Stream) else self.summarise(samples, records)

    def summarise(self, samples: list[Sample], records: list[_Record]) -> Result:
        """Compute the metric on all samples.

        Args:
            samples: All scored samples.
            records: The image of each sample.

        Returns:
            The scalar "value", with "std" if the metric returns a pair. If it returns a dict, that dict's keys.
            A pairwise metric also has each sample's score, which is None unless it is finite.
        """
        scores: list[float | None] = []
        if self._reference_type is _ReferenceType.REAL_PAIRS:
            for chunk in _iterate_chunks(samples, records):
                scores += map(self._score_pair, self._load_pairs(*chunk))
        self._reset_metric()
        for chunk in _iterate_chunks(samples, records):
            self._update_metric(*chunk)

        torch.default_generator.manual_seed(0)  # KID and IS sample subsets. The evaluator restores the random state.
        output = self.metric.compute()
        if isinstance(output, tuple):
            output = dict(zip(("value", "std"), output, strict=False))
        elif not isinstance(output, Mapping):
            output = {"value": output}
        scalars = {key: float(value.float().mean()) for key, value in output.items()}

        class_name = type(self.metric).__name__
        settings = {"metric": class_name, "real images": self._real_image_count, "samples": len(samples)}
        direction = "higher" if self.metric.higher_is_better else "lower"
        descriptions = dict.fromkeys(scalars, f"{class_name} of {len(samples):,} samples; {direction} is better")
        descriptions["std"] = f"the standard deviation of {class_name}; neither direction is better"
        if scores:  # Reports read the direction of per-sample scores from this key.
            descriptions["mean"] = f"the mean of each sample's {class_name}; {direction} is better"
        values = [{self.name: score} for score in scores]
        return Result(scalars, values, settings=settings, meanings=descriptions)

    def _load_pairs(self, samples: list[Sample], records: list[_Record]) -> list[Tensor]:
        """Stack each image with its target, as 2×3×H×W."""
        if self.real is None:
            targets = [torch.from_numpy(record.target.read()) for record in records if record.target is not None]
        else:
            batches = iterate_batches(self.real, [sample.index for sample in samples])
            targets = [image.cpu() for batch in batches for image in batch.images]
        pairs = []
        for sample, record, target in zip(samples, records, targets, strict=True):
            image = torch.from_numpy(record.image.read())
            check_target_size(sample, image, target)
            pairs.append(torch.stack([image, target]))
        return pairs

    def _score_pair(self, pair: Tensor) -> float | None:
        self.metric.reset()
        self._update_with_pairs(pair[None])
        output = self.metric.compute()
        score = float(output.float().mean()) if isinstance(output, Tensor) else math.nan
        return score if math.isfinite(score) else None

    def _update_with_pairs(self, pairs: Tensor) -> list[None]:
        images, targets = pairs.unbind(1)
        self.metric.update(self._convert_images(images), self._convert_images(targets))
        return [None] * len(pairs)

    def _reset_metric(self) -> None:
        """Restore the state after the real set, whose features are computed again only if its size has changed."""
        self.metric.reset_real_features = True
        self.metric.reset()
        real_source = self.get_real_source()
        if real_source is not None and real_source.size != self._real_source_size:
            self._real_image_count = 0
            for batch in iterate_random_batches(real_source, min(real_source.size, self.num_real)):
                self._update_by_shape(batch.images, real=True)
                self._real_image_count += len(batch)
            self._state_after_real = _copy_state(self.metric.metric_state, "cpu")
            self._real_source_size = real_source.size
        for name, value in _copy_state(self._state_after_real, self.metric.device).items():
            setattr(self.metric, name, value)

    def _update_metric(self, samples: list[Sample], records: list[_Record]) -> None:
        if self._reference_type is _ReferenceType.REAL_PAIRS:
            map_batches_by_shape(self._load_pairs(samples, records), self._update_with_pairs)
            return
        images = [torch.from_numpy(record.image.read()) for record in records]
        if self._reference_type is _ReferenceType.PROMPTS:
            prompts = [format_prompt(sample.prompt) for sample in samples]
            self.metric.update(self._convert_images(torch.stack(images)), prompts)
        elif self._reference_type is _ReferenceType.REAL_SET:
            self._update_by_shape(images, real=False)
        else:
            self._update_by_shape(images)

    def _update_by_shape(self, images: list[Tensor], **options: bool) -> None:
        def update_with_batch(batch: Tensor) -> list[None]:
            self.metric.update(self._convert_images(batch), **options)
            return [None] * len(batch)

        map_batches_by_shape(images, update_with_batch)

    def _convert_images(self, images: Tensor) -> Tensor:
        images = images.to(self.metric.device)
        if self._input_range is None:
            return images
        low, high = self._input_range
        return images / (255 / (high - low)) + low


def _iterate_chunks(samples: list[Sample], records: list[_Record]) -> Iterator[tuple[list[Sample], list[_Record]]]:
    for start in range(0, len(samples), BATCH_SIZE):
        yield samples[start : start + BATCH_SIZE], records[start : start + BATCH_SIZE]


def _get_second_parameter_name(metric: Any) -> str:
    names = list(inspect.signature(metric.update).parameters)
    return names[1] if len(names) > 1 else ""


def _detect_reference_type(metric: Any) -> _ReferenceType:
    parameter_name = _get_second_parameter_name(metric)
    if parameter_name == "real":
        return _ReferenceType.REAL_SET
    if parameter_name in ("target", "img2") and "CLIP" not in type(metric).__name__:
        return _ReferenceType.REAL_PAIRS
    if parameter_name in ("text", "target"):
        return _ReferenceType.PROMPTS
    return _ReferenceType.NONE


def _detect_input_range(metric: Any) -> tuple[float, float] | None:
    """Return the range of the floats that `metric` expects, or None if it expects uint8."""
    expects_unit_range = getattr(metric, "normalize", None)
    if (hasattr(metric, "inception") and not expects_unit_range) or "CLIPScore" in type(metric).__name__:
        return None
    if _get_second_parameter_name(metric) == "img2" and expects_unit_range is False:  # LPIPS
        return -1, 1
    data_range = getattr(metric, "data_range", None)  # In PSNR and SSIM, this is a width or both bounds.
    if data_range is None:
        return 0, 1
    if isinstance(data_range, tuple):
        return data_range
    return 0, float(data_range)


def _copy_state(state: dict[str, Any], device: Any) -> dict[str, Any]:
    """Copy a metric's state. It adds to its tensors in place, but only appends to its lists of tensors."""
    copies: dict[str, Any] = {}
    for name, value in state.items():
        if isinstance(value, Tensor):
            copies[name] = value.to(device, copy=True)
        else:
            copies[name] = [tensor.to(device) for tensor in value]
    return copies
