"""ReconstructionError: PSNR, SSIM and a perceptual distance between each output and its target."""

from dataclasses import replace
from functools import cached_property

import torch

from ganeval.adapters import adapt_source
from ganeval.images.transforms import map_batches_by_shape
from ganeval.models.cnn_features import CnnFeatureExtractor, get_cnn_extractor
from ganeval.models.defaults import DEFAULT_BACKBONE
from ganeval.protocols import BaseMetric, Source
from ganeval.reconstruction.pixel_scores import Convention
from ganeval.reconstruction.records import PairRecord, compare_with_input, measure_pairs
from ganeval.reconstruction.results import build_result
from ganeval.results import Result
from ganeval.runtime.devices import check_precision
from ganeval.runtime.serialization import hash_bytes
from ganeval.samples import Batch, Sample

MAX_CPU_BATCH_PIXELS = 2**16  # SSIM's intermediate arrays then fit in a CPU's cache.
MAX_GPU_BATCH_PIXELS = 2**22
MISSING_TARGETS_MESSAGE = "ReconstructionError requires a source with targets, got none. Pass targets= or --targets."


class ReconstructionError(BaseMetric):
    """Compares each output of an image-to-image generator with its target.

    It logs "psnr", "ssim" and "perceptual", which are also attributes of each sample. The perceptual distance is the
    sample's score, and `is_best` follows it. It is not LPIPS, which `TorchMetric` can compute.

    By default, PSNR and SSIM are those of torchmetrics on RGB. For the figures of super-resolution papers, pass
    `luma=True` and the scale factor as `crop_border`. With either, SSIM uses only windows inside the image.

    Args:
        luma: Whether PSNR and SSIM compare only the Y channel of BT.601's YCbCr.
        crop_border: The number of pixels at each edge that PSNR and SSIM ignore.
        backbone: The name or directory of the timm model whose features give the perceptual distance.
        precision: "auto" runs that model in reduced precision where the hardware supports it. "float32" never does.
        name: The prefix of the logged tags.

    Raises:
        ValueError: If `crop_border` is not an integer of at least 0, or `precision` is unknown.
    """

    def __init__(
        self,
        *,
        luma: bool = False,
        crop_border: int = 0,
        backbone: str = DEFAULT_BACKBONE,
        precision: str = "auto",
        name: str = "reconstruction",
    ) -> None:
        if isinstance(crop_border, bool) or not isinstance(crop_border, int) or crop_border < 0:
            raise ValueError(f"crop_border must be an integer of at least 0, got {crop_border!r}.")
        self.name = name
        self._convention = Convention(bool(luma), crop_border)
        self._backbone = backbone
        self._precision = check_precision(precision)

    @cached_property
    def _network(self) -> CnnFeatureExtractor:
        return get_cnn_extractor(self._backbone, self._precision)

    def prepare(self, source: Source, device: torch.device) -> None:
        """Load the network onto `device`.

        Args:
            source: The source that is about to be evaluated.
            device: The device on which to compute.

        Raises:
            ValueError: If `source` has no targets.
            OSError: If the network cannot be loaded.
        """
        if not adapt_source(source).has_targets:
            raise ValueError(MISSING_TARGETS_MESSAGE)
        self._network.to(device)

    def offload(self) -> None:
        """Move the network to the CPU."""
        if "_network" in vars(self):  # Accessing the property would load it.
            self._network.to(torch.device("cpu"))

    def measure(self, batch: Batch) -> list[PairRecord]:
        """Compare the images with their targets, and with their inputs if there are any.

        Args:
            batch: Samples, with their uint8 RGB images and targets of shape (3, H, W).

        Returns:
            One record for each image.

        Raises:
            ValueError: If an image differs from its target in size, or is too small for SSIM's window.
        """
        if batch.targets is None:
            raise ValueError(MISSING_TARGETS_MESSAGE)
        pairs = []
        for sample, image, target in zip(batch.samples, batch.images, batch.targets, strict=True):
            self._check_size(sample, image.shape[1:], target.shape[1:])
            pairs.append(torch.stack([image, target.to(image.device)]))

        max_pixels = MAX_CPU_BATCH_PIXELS if self._network.device.type == "cpu" else MAX_GPU_BATCH_PIXELS
        records = map_batches_by_shape(
            pairs, lambda pair_batch: measure_pairs(pair_batch, self._convention, self._network), max_pixels
        )
        for index, input_image in enumerate(batch.inputs or ()):
            image, target = pairs[index]
            input_psnr, change = compare_with_input(image, target, input_image.to(image.device), self._convention)
            records[index] = replace(records[index], input_psnr=input_psnr, relative_change=change)
        return records

    def _check_size(self, sample: Sample, size: torch.Size, target_size: torch.Size) -> None:
        if size != target_size:
            raise ValueError(f"{sample.label} must have its target's size, {tuple(target_size)}, got {tuple(size)}.")
        if min(size) < self._convention.min_size:
            raise ValueError(
                f"{sample.label} must have a height and width of at least {self._convention.min_size} for SSIM with "
                f"crop_border={self._convention.crop_border}, got {tuple(size)}."
            )

    def summarise(self, samples: list[Sample], records: list[PairRecord]) -> Result:
        """Average the scores, and diagnose the outputs.

        Args:
            samples: All scored samples, in index order.
            records: The record of each sample.

        Returns:
            The scalars, scores, heatmaps and findings.
        """
        target_thumbnails = sorted(record.thumbnails[1].tobytes() for record in records)
        settings = {
            "targets": hash_bytes(b"".join(target_thumbnails)),  # Scores compare only on the same targets.
            "luma": self._convention.luma,
            "crop_border": self._convention.crop_border,
            "backbone": self._network.digest,
        }
        return build_result(self.name, samples, records, settings)
