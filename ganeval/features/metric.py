"""`FeatureDistance`: FID, KID, precision and recall of an evaluation's samples."""

import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ganeval.features.distances import (
    NEIGHBOUR_COUNT,
    Gaussian,
    Manifold,
    compute_frechet_distance,
    compute_kernel_distance,
)
from ganeval.features.extractors import INCEPTION, DinoExtractor, InceptionExtractor, NetworkLabel, load_extractor
from ganeval.features.statistics_files import (
    ReferenceStatistics,
    check_statistics_destination,
    is_statistics_file,
    load_statistics,
    save_statistics,
    warn_of_unused_statistics,
)
from ganeval.images.hashing import compute_checksums, hash_checksums
from ganeval.images.transforms import map_batches_by_shape
from ganeval.images.value_ranges import ValueRange
from ganeval.protocols import BaseMetric, BaseSource, Source
from ganeval.results import Estimate, HeadlineInputs, HowToCompare, Meaning, Result
from ganeval.runtime.devices import check_precision, get_default_device, get_scoring_device
from ganeval.runtime.isolation import isolate_torch_state
from ganeval.runtime.serialization import PathLike
from ganeval.samples import Batch, Sample
from ganeval.sources.feature_cache import extract_features_cached
from ganeval.sources.image_sets import to_source
from ganeval.sources.streams import Stream

MIN_IMAGE_COUNT = NEIGHBOUR_COUNT + 1
FEATURE_CACHE_VERSION = 1  # Increase it when an extractor's preprocessing or the layout of an entry changes.
FOREIGN_STATISTICS_NOTE = (
    "The statistics file does not record its network or its resizing. The Fréchet distance is valid only if both match "
    "those of the samples."
)


@dataclass(frozen=True)
class _RealFeatures:
    source_size: int
    is_complete: bool  # Whether every selected image was readable.
    features: Tensor
    statistics: ReferenceStatistics
    device: torch.device

    @cached_property
    def manifold(self) -> Manifold:
        """It takes quadratic time, and `save_statistics` does not need it."""
        return Manifold(self.features, self.device)


class FeatureDistance(BaseMetric):
    """FID, KID, precision and recall between the samples and real images.

    It reports the scalars `fid`, `kid`, `kid_std`, `precision`, `recall`, `samples` and `real_images`. FID, precision
    and recall depend on the sample count, so only evaluations with equal counts are comparable. The network is loaded
    when the first evaluation starts, or when a `Callback` is built.

    Args:
        real: The real images: a source, or anything that `from_images` accepts. Or the path of a .npz file with their
            `mu` and `sigma`, which suffice only for `fid`.
        network: "inception" for torch-fidelity's Inception, the path of its weights file, or the Hugging Face Hub name
            or directory of a DINOv2 model.
        num_real: The maximum number of real images to use, at least 4. A larger set is subsampled with a fixed seed.
        value_range: The range of `real`, if its images are not uint8: `(low, high)` or a `Normalised`.
        precision: "auto" for reduced precision where the hardware supports it, or "float32". Inception always runs in
            float32.
        name: The prefix of the scalars' tags.
        allow_unpublished_weights: Whether to accept an Inception weights file other than the published one. Its scores
            compare with no published FID.

    Raises:
        ValueError: If `num_real`, `value_range`, `precision` or the statistics file is invalid.
    """

    def __init__(
        self,
        real: Any,
        *,
        network: PathLike = INCEPTION,
        num_real: int = 50_000,
        value_range: ValueRange | None = None,
        precision: str = "auto",
        name: str = "features",
        allow_unpublished_weights: bool = False,
    ) -> None:
        if num_real < MIN_IMAGE_COUNT:
            raise ValueError(f"num_real must be at least {MIN_IMAGE_COUNT}, got {num_real!r}.")
        self.name = name
        self._network_name = os.fspath(network)
        self._precision = check_precision(precision)
        self._max_real_count = num_real
        self._device = torch.device("cpu")
        self._allow_unpublished_weights = allow_unpublished_weights
        self._real_features: _RealFeatures | None = None
        self._real: BaseSource | ReferenceStatistics
        with isolate_torch_state():
            if is_statistics_file(real):
                self._real = load_statistics(Path(real).expanduser())
            else:
                warn_of_unused_statistics(real)
                self._real = to_source(real, value_range, read_captions=False)

    @cached_property
    def _extractor(self) -> InceptionExtractor | DinoExtractor:
        with isolate_torch_state():
            return load_extractor(self._network_name, self._precision, self._allow_unpublished_weights)

    def prepare(self, source: Source, device: torch.device) -> None:
        """Load the network, if it is not loaded yet, and move it to `device`.

        Args:
            source: The source that is about to be evaluated.
            device: The device on which to compute.

        Raises:
            ImportError: If the network is Inception and torch-fidelity is not installed.
            OSError: If the weights cannot be loaded.
            ValueError: If Inception's weights are not the published ones, or `real` has another network's statistics.
        """
        self._device = device
        self._extractor.to(device)
        if isinstance(self._real, ReferenceStatistics):
            self._check_network(self._real)

    def _check_network(self, statistics: ReferenceStatistics) -> None:
        requirement = f"real must hold the statistics of the network, {self._extractor.label.full_name}"
        weights_hash = self._extractor.fingerprint[0]
        if statistics.weights_hash not in (None, weights_hash):
            raise ValueError(f"{requirement} with the weights {weights_hash}, got those of {statistics.weights_hash}.")
        if len(statistics.gaussian.mean) != self._feature_count:
            raise ValueError(
                f"{requirement}, with {self._feature_count} features, got {len(statistics.gaussian.mean)}."
            )

    @cached_property
    def _feature_count(self) -> int:
        return self._extractor(torch.zeros(1, 3, 32, 32, dtype=torch.uint8)).shape[1]

    def save_statistics(self, path: PathLike, *, device: torch.device | str | None = None) -> None:
        """Write the `mu` and `sigma` of up to `num_real` real images, for `real=` and for other FID tools.

        Args:
            path: A .npz file. It replaces earlier statistics, but no other file.
            device: The device on which to compute. The default is a GPU if there is one.

        Raises:
            FileExistsError: If `path` exists, and is not a statistics file.
            ValueError: If `path` has another suffix, or `real` is not at least 4 usable images.
        """
        path = Path(path).expanduser()
        check_statistics_destination(path)
        if isinstance(self._real, ReferenceStatistics):
            raise ValueError("save_statistics requires images as real, got a statistics file.")
        with isolate_torch_state():
            self.prepare(self._real, get_scoring_device(device or get_default_device()))
            save_statistics(path, self._load_real_features(self._real).statistics)

    def get_real_source(self) -> BaseSource | None:
        """Identify the real images.

        Returns:
            The `real` argument, as a source, or None if it is a statistics file.
        """
        return None if isinstance(self._real, ReferenceStatistics) else self._real

    def offload(self) -> None:
        """Move the network to the CPU."""
        self._extractor.to(torch.device("cpu"))

    def measure(self, batch: Batch) -> list[np.ndarray]:
        """Extract the features of a batch.

        Args:
            batch: Samples, and their uint8 RGB images of shape (3, H, W).

        Returns:
            One feature vector of shape (D,) for each image. D is 2048 for Inception.
        """
        return map_batches_by_shape(batch.images, lambda images: self._extractor(images).numpy())

    def rehearse(self, samples: list[Sample], records: list[np.ndarray]) -> None:
        """Check the counts and extract the real images' features, in a callback's start-up dry run.

        Args:
            samples: A few samples, repeated up to the evaluation's count.
            records: The feature vector of each sample.

        Raises:
            ValueError: If there are fewer than 4 samples or usable real images.
        """
        _check_image_count(len(samples), "samples")
        if not isinstance(self._real, Stream | ReferenceStatistics):  # A stream is filled during training.
            self._load_real_features(self._real)

    def summarise(self, samples: list[Sample], records: list[np.ndarray]) -> Result:
        """Compare the samples' features with the real images' features.

        Args:
            samples: All scored samples, in index order.
            records: The feature vector of each sample.

        Returns:
            The scalars, with FID as the headline. Lower FID and KID are better. Precision and recall are in [0, 1], and
            higher is better.

        Raises:
            ValueError: If there are fewer than 4 samples or usable real images.
        """
        _check_image_count(len(samples), "samples")
        features = torch.from_numpy(np.stack(records))
        if isinstance(self._real, ReferenceStatistics):
            statistics = self._real
            set_scalars = {}
        else:
            real = self._load_real_features(self._real)
            statistics = real.statistics
            set_scalars = self._compare_feature_sets(features, real)

        def compute_fid(tensors: dict[str, Tensor]) -> Estimate:
            if len(tensors["features"]) < 2:
                return Estimate(math.nan)
            return Estimate(compute_frechet_distance(Gaussian.from_features(tensors["features"]), statistics.gaussian))

        weights_hash = self._extractor.fingerprint[0]
        scalars = {"fid": compute_fid({"features": features}).value, **set_scalars, "samples": len(features)}
        settings: dict[str, Any] = {"network": weights_hash, "real digest": statistics.content_hash}
        if statistics.image_count is not None:
            scalars["real_images"] = statistics.image_count
            settings["real images"] = statistics.image_count
        return Result(
            scalars,
            settings=settings,
            notes=[] if statistics.weights_hash else [FOREIGN_STATISTICS_NOTE],
            meanings=_describe_scalars(self._extractor.label, len(features), statistics.image_count),
            comparing=HowToCompare(equal_counts=["fid", "precision", "recall"]),
            headline="fid",
            headline_inputs=HeadlineInputs({"features": features}, weights_hash, compute_fid),
        )

    def _compare_feature_sets(self, features: Tensor, real: _RealFeatures) -> dict[str, float]:
        """Compute the scalars that need each real image's features, and not only their mean and covariance."""
        kid, kid_std = compute_kernel_distance(features, real.features, self._device)
        return {
            "kid": kid,
            "kid_std": kid_std,
            "precision": real.manifold.compute_fraction_inside(features, self._device),
            "recall": Manifold(features, self._device).compute_fraction_inside(real.features, self._device),
        }

    def _load_real_features(self, source: BaseSource) -> _RealFeatures:
        """Reuse the previous features, unless the source's size has changed or an image was unreadable."""
        previous = self._real_features
        if previous and previous.is_complete and previous.source_size == source.size:
            return previous

        cache_key = ["feature distance", FEATURE_CACHE_VERSION, self._extractor.fingerprint]
        count = min(source.size, self._max_real_count)
        extracted = extract_features_cached(source, count, cache_key, self._compute_cache_entry)
        _check_image_count(len(extracted.indices), "real images")
        row_order = np.argsort(extracted.indices)  # KID's subsets depend on it.
        features = extracted.tensors["features"][row_order]
        statistics = ReferenceStatistics(
            gaussian=Gaussian.from_features(features),
            content_hash=hash_checksums(extracted.tensors["checksums"].sort().values)[:12],
            image_count=len(features),
            weights_hash=self._extractor.fingerprint[0],
        )
        is_complete = not extracted.unreadable_samples
        self._real_features = _RealFeatures(source.size, is_complete, features, statistics, self._device)
        return self._real_features

    def _compute_cache_entry(self, batch: Batch) -> dict[str, Tensor]:
        features = torch.from_numpy(np.stack(self.measure(batch)))
        return {"features": features, "checksums": compute_checksums(batch.images)}


def _describe_scalars(network: NetworkLabel, sample_count: int, real_count: int | None) -> dict[str, Meaning]:
    """Return the scalars' metadata. Each description states the network and the counts, on which the score depends."""
    reference = "a statistics file" if real_count is None else f"{real_count:,} real images"
    basis = f"{sample_count:,} samples against {reference}, with {network.full_name}"
    frechet_name, kernel_name = (
        ("FID", "KID") if network.is_published_inception else ("Fréchet distance", "Kernel distance")
    )
    return {
        "fid": Meaning(
            f"Fréchet distance, from {basis}; lower is better", f"{frechet_name} ({network.short_name})", hides_tag=True
        ),
        "kid": Meaning(
            f"kernel distance, from {basis}; lower is better",
            f"{kernel_name} ({network.short_name})",
            of_real=0,
            hides_tag=True,
        ),
        "precision": Meaning(
            f"fraction of samples inside the real manifold, from {basis}; higher is better",
            f"Precision ({network.short_name})",
            is_share=True,
        ),
        "recall": Meaning(
            f"fraction of real images inside the generated manifold, from {basis}; higher is better",
            f"Recall ({network.short_name})",
            is_share=True,
        ),
        "kid_std": Meaning(
            "standard deviation of the kernel distance over its subsets; neither way is better", detail=True
        ),
        "samples": Meaning("number of samples compared; neither way is better", detail=True),
        "real_images": Meaning("number of real images compared; neither way is better", detail=True),
    }


def _check_image_count(count: int, description: str) -> None:
    if count < MIN_IMAGE_COUNT:
        raise ValueError(f"FeatureDistance needs at least {MIN_IMAGE_COUNT} usable {description}, got {count}.")
