"""PixelDistance: per-pixel error heatmaps, each image's PD (Eq. 4), and the separation from the real images."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ganeval.adapters import adapt_source
from ganeval.images.value_ranges import ValueRange
from ganeval.pd.checkpoint import create_detector, load_detector, restore_detector, save_detector
from ganeval.pd.detector import UNTRAINED_MESSAGE
from ganeval.pd.evaluation import Evaluation, evaluate_diverged_samples, evaluate_frozen_detector, train_and_evaluate
from ganeval.pd.fitting import FitSchedule, collect_samples, fit_detector, resume_fit
from ganeval.pd.inference import (
    ImagePrediction,
    compute_region_scores,
    iterate_predictions,
    reject_unreadable_images,
    resolve_max_pd,
    stack_arrays,
)
from ganeval.pd.loss import compute_loss
from ganeval.pd.preprocessing import ImageRecord, InputSizes, add_paired_thumbnails, preprocess_images
from ganeval.pd.reference import RealImages
from ganeval.pd.reference_cache import ReferenceCache
from ganeval.pd.results import build_result, describe_settings
from ganeval.pd.settings import NETWORK_SETTINGS, create_settings
from ganeval.protocols import BaseMetric, BaseSource, Source
from ganeval.results import Result
from ganeval.runtime.devices import check_precision, get_default_device, get_scoring_device
from ganeval.runtime.distributed import RankGroup
from ganeval.runtime.isolation import isolate_torch_state
from ganeval.runtime.serialization import PathLike
from ganeval.samples import Batch, Sample
from ganeval.sources.batching import sample_image_sizes
from ganeval.sources.image_sets import to_source


class PixelDistance(BaseMetric):
    """A per-pixel error detector, and the distance between the generated and the real images.

    The default detector is pretrained, and needs neither real images nor `fit`. The "paper" presets train the paper's
    U-Nets on collages of real and generated pixels instead.

    Args:
        real: At least 3 real images: a source, or anything that `from_images` takes. They add the separation, the copy
            search and the findings, and adapt the detector to their domain. With None, the detector is frozen.
        value_range: The range of `real`, such as (-1, 1), if its images are floats.
        masks: One segmentation mask for each real image, in any form that `from_images` takes. Pixels above 0 get
            `segmentation_weight` in the U-Nets' loss.
        preset: "default", "paper" or "paper-mode-collapse".
        weights: A file from `save` or `fit`. Its settings replace `preset` and `settings`, except `patch_network`,
            `backbone` and `vgg`.
        precision: "auto" uses reduced precision where the hardware supports it. "float32" never does.
        name: The prefix of the logged tags.
        **settings: Fields of `ganeval.pd.settings.Settings`, which override those of the preset.

    Attributes:
        validation: The results of the latest `fit`: "steps", and on collages of held-out images the per-pixel "loss",
            the pixel "auroc" and "dead", which is 1 if the output is saturated.

    Raises:
        ValueError: If there are too few real images, an argument is out of range, or `weights` is damaged.
        TypeError: If a setting is unknown.
        OSError: If `weights` cannot be loaded. The pretrained networks are loaded later, on first use.
    """

    def __init__(
        self,
        real: Any = None,
        *,
        value_range: ValueRange | None = None,
        masks: Any = None,
        preset: str = "default",
        weights: PathLike | None = None,
        precision: str = "auto",
        name: str = "pd",
        **settings: Any,
    ) -> None:
        preset_settings = create_settings(preset, settings)
        if real is None and weights is None and not preset_settings.planted_flaws:
            raise ValueError("real must be real images, since the U-Nets are trained on them, got None.")
        if real is None and masks is not None:
            raise ValueError("masks must be None if real is None, since they describe the real images.")
        self.name = name
        self.precision = check_precision(precision)
        self._real = None if real is None else ReferenceCache(RealImages(real, masks, value_range))
        self.validation: dict[str, float] = {}
        # These three describe the latest source. A live one's input sizes are known after its first batch.
        self._source: BaseSource | None = None
        self._input_sizes: InputSizes | None = None
        self._device: torch.device | None = None
        # An instance attribute shadows the classmethod, whose result `metric.load(path)` would silently discard.
        vars(self)["load"] = _reject_instance_load

        with isolate_torch_state():
            if weights:
                network_overrides = {key: value for key, value in settings.items() if key in NETWORK_SETTINGS}
                self.detector = load_detector(weights, precision, network_overrides)
            else:
                self.detector = create_detector(preset_settings, precision)

    @classmethod
    def load(cls, path: PathLike, real: Any = None, **options: Any) -> "PixelDistance":
        """Create a metric from a detector file. Call it on the class, not on an instance.

        Args:
            path: A file from `save` or `fit`.
            real: Real images, to which evaluations adapt the detector again. With None it is frozen.
            **options: Other arguments of the constructor.

        Returns:
            A new metric.

        Raises:
            FileNotFoundError: If there is no file at `path`.
            ValueError: If the file is damaged, is not a detector file, or has a newer format.
            TypeError: If it is called on an instance.
        """
        return cls(real, weights=path, **options)

    @property
    def _is_ready(self) -> bool:
        """Whether the detector has been fitted to the real images, or needs none."""
        return self.detector.is_fitted or self._real is None

    def save(self, path: PathLike) -> None:
        """Write the detector's weights, calibration and settings, and the format version, to one safetensors file.

        Args:
            path: The file to write. Missing directories are created.

        Raises:
            RuntimeError: If the metric has real images, but has not been evaluated or fitted yet.
        """
        if not self._is_ready:
            raise RuntimeError(UNTRAINED_MESSAGE)
        save_detector(self.detector, path)

    def fit(
        self,
        source: Any,
        *,
        steps: int | None = None,
        seconds: float | None = None,
        num_samples: int | None = None,
        checkpoint: PathLike | None = None,
        accelerator: Any = None,
        progress: bool = False,
    ) -> "PixelDistance":
        """Train the U-Nets on collages of real and generated pixels, and set `validation`.

        With the default preset, the U-Nets refine the heatmaps and do not change the scores.

        Args:
            source: The generated images: a source, or anything that `from_images` takes.
            steps: The maximum number of steps. If neither this nor `seconds` is given, it is 2,000.
            seconds: The maximum duration, including sampling.
            num_samples: The number of generated images. By default it is up to 4,096, fewer for large images or a
                live source, and limited to a third of `seconds`.
            checkpoint: A detector file that is written every 20 s, on Ctrl-C and at the end. The same call resumes
                from it.
            accelerator: An `Accelerator`, whose processes average their gradients. Call `fit` on every rank.
            progress: Whether to show a progress bar.

        Returns:
            This metric.

        Raises:
            ValueError: If the metric has no real images, `source` has fewer than 2 usable images, a limit is not
                positive, or `checkpoint` is from a different fit.
        """
        real = self._real
        if real is None:
            raise ValueError("fit needs real images, but real is None. Pass real to the constructor or to load.")
        source = to_source(source, read_captions=False)
        schedule = FitSchedule(steps, seconds, show_progress=progress)
        ranks = RankGroup(accelerator)
        ranks.wait_for_ranks()
        device = get_scoring_device(accelerator.device) if accelerator else self._device
        self.prepare(source, device or get_default_device())
        with isolate_torch_state():
            samples, records = collect_samples(source, self.measure, num_samples, schedule, ranks)
            reference = ranks.run_locally(lambda: real.load_reference(records[0].input_sizes, self.detector))
            if checkpoint:
                self.detector = resume_fit(self.detector, checkpoint, reference, schedule, ranks)
            self.detector = self.detector.to_trainable(keep_unets=True)
            self.validation = fit_detector(
                self.detector,
                reference,
                samples,
                records,
                is_live=source.live,
                schedule=schedule,
                checkpoint_path=checkpoint,
                ranks=ranks,
            )
        return self

    def heatmaps(self, images: Any, *, value_range: ValueRange | None = None) -> np.ndarray:
        """Predict each pixel's error probability. The detector is not trained on `images`.

        Args:
            images: Images of one size: a source, or anything that `from_images` takes.
            value_range: The range of `images`, such as (-1, 1), if they are floats.

        Returns:
            A float32 array of shape (N, H, W) in [0, 1], at the images' size. It is 1 for a black or NaN image.

        Raises:
            ValueError: If the images differ in size, or one is unreadable.
            RuntimeError: If the detector is a U-Net that is untrained or saturated.
        """
        predictions = reject_unreadable_images(self.iterate_predictions(images, value_range=value_range))
        return stack_arrays(prediction.resize_heatmap() for prediction in predictions)

    def predict_masks(
        self, images: Any, *, max_pd: float | None = None, value_range: ValueRange | None = None
    ) -> np.ndarray:
        """Predict which pixels to inpaint: the brightest part of each flagged image's heatmap.

        Args:
            images: Images of one size: a source, or anything that `from_images` takes.
            max_pd: An image with a higher PD is flagged. It is in [0, 1). The default is the calibrated threshold,
                which 25% of real images exceed.
            value_range: The range of `images`, such as (-1, 1), if they are floats.

        Returns:
            A boolean array of shape (N, H, W), at the images' size. An image that is not flagged has an empty mask,
            and a black or NaN image a full one.

        Raises:
            ValueError: If the images differ in size or one is unreadable, or if `max_pd` is out of range, or is None
                for a detector other than the default one.
            RuntimeError: If the detector is a U-Net that is untrained or saturated.
        """
        predictions = reject_unreadable_images(self.iterate_predictions(images, value_range=value_range))
        max_pd = resolve_max_pd(self.detector, max_pd)
        return stack_arrays(prediction.compute_mask(max_pd, self.detector.mask_level) for prediction in predictions)

    def scores(self, images: Any, *, region: Any = None, value_range: ValueRange | None = None) -> np.ndarray:
        """Compute each image's PD, the mean of its heatmap (Eq. 4). The detector is not trained on `images`.

        Args:
            images: A source, or anything that `from_images` takes. Sizes may differ.
            region: The area to average over: (left, top, right, bottom) in pixels, a mask of shape (H, W), or masks
                of shape (N, H, W). By default it is the whole image.
            value_range: The range of `images`, such as (-1, 1), if they are floats.

        Returns:
            A float array of shape (N,) in [0, 1]. Lower is better.

        Raises:
            ValueError: If an image is unreadable, or `region` is empty or has the wrong shape.
            RuntimeError: If the detector is a U-Net that is untrained or saturated.
        """
        predictions = reject_unreadable_images(self.iterate_predictions(images, value_range=value_range))
        return compute_region_scores(predictions, region)

    def keep_best(self, images: Any, k: int, *, value_range: ValueRange | None = None) -> list[int]:
        """Select the images with the lowest PD.

        Args:
            images: A source, or anything that `from_images` takes.
            k: The number of images to select.
            value_range: The range of `images`, such as (-1, 1), if they are floats.

        Returns:
            Up to `k` indices into `images`, best first.

        Raises:
            ValueError: If an image is unreadable.
            RuntimeError: If the detector is a U-Net that is untrained or saturated.
        """
        scores = self.scores(images, value_range=value_range)
        return list(np.argsort(scores, kind="stable")[:k].tolist())

    def iterate_predictions(
        self, images: Any, *, value_range: ValueRange | None = None, device: torch.device | str | None = None
    ) -> Iterator[ImagePrediction]:
        """Score any number of images in constant memory. The detector is not trained on `images`.

        Args:
            images: A source, or anything that `from_images` takes. Sizes may differ.
            value_range: The range of `images`, such as (-1, 1), if they are floats.
            device: The device on which to compute. The default is the latest evaluation's, or else a GPU if there is
                one.

        Returns:
            An iterator with one item for each image, which has the attributes `sample` and `score`, and `heatmap` at
            the detector's resolution. The score is 1 unless `sample.status` is "ok".

        Raises:
            RuntimeError: During iteration, if the detector is a U-Net that is untrained or saturated.
        """
        source = to_source(images, value_range, read_captions=False)
        with isolate_torch_state():
            self.detector.to(get_scoring_device(device or self._device or get_default_device()))
            if self._real:
                self._real.ensure_adapted(self.detector, source)
        return iterate_predictions(self.detector, source)

    def loss(self, images: Tensor, *, value_range: ValueRange | None = None) -> Tensor:
        """Compute the mean PD as a training loss. A generator that is trained on it needs another metric.

        Args:
            images: A float tensor of shape (N, C, H, W), with 1 or 3 channels.
            value_range: The range of `images`. By default it is that of the latest source.

        Returns:
            A scalar on the device of `images`, with a first derivative with respect to them only. With real
            images, it is 0 until the first evaluation.

        Raises:
            ValueError: If `images` has the wrong shape or dtype, there is no value range, or `images` clearly exceeds
                the default one.
        """
        source_range = self._source.value_range if self._source else None
        return compute_loss(self.detector, images, value_range, source_range, is_ready=self._is_ready)

    def prepare(self, source: Source, device: torch.device) -> None:
        """Load the networks onto `device`, and select the input sizes unless `source` is live.

        Args:
            source: The source that is about to be evaluated.
            device: The device on which to compute.
        """
        self._source = adapt_source(source)
        self._device = device
        self.detector.to(device)
        self.detector.load_networks()  # Weights that are unavailable must fail before any sample is generated.
        self._input_sizes = None
        if self._real is None:
            return
        self.detector.load_backbone()
        if not self._source.live and (sizes := sample_image_sizes(self._source)):
            self._input_sizes = self._real.select_input_sizes(sizes, self.detector.settings)

    def measure(self, batch: Batch) -> list[ImageRecord]:
        """Resize the images and extract their features.

        Args:
            batch: Samples and their uint8 RGB images of shape (3, H, W).

        Returns:
            One record for each image.
        """
        if self._real is None:
            return self.detector.preprocess_images(batch.images)
        if self._input_sizes is None:
            self._input_sizes = self._real.select_input_sizes([batch.samples[0].size], self.detector.settings)
        input_sizes = self._input_sizes
        records = preprocess_images(batch.images, lambda _: input_sizes, self.detector.load_backbone())
        paired_images = batch.targets or batch.inputs
        return add_paired_thumbnails(records, paired_images) if paired_images else records

    def rehearse(self, samples: list[Sample], records: list[ImageRecord]) -> None:
        """Do the work that depends only on the real images, without changing the detector's state.

        Args:
            samples: The samples of the callback's dry run.
            records: The record of each sample.
        """
        if self._real and not self._real.images.is_stream:
            self._real.load_reference(records[0].input_sizes, self.detector).copy_index.index_next_chunk()

    def summarise(self, samples: list[Sample], records: list[ImageRecord]) -> Result:
        """Update the detector if there are real images, and score the samples.

        Args:
            samples: All scored samples, in index order.
            records: The record of each sample.

        Returns:
            The scalars, scores, heatmaps and findings.
        """
        evaluation = self._evaluate_samples(samples, records)
        settings = describe_settings(self.detector, samples, records, has_real_images=self._real is not None)
        return build_result(self.name, samples, evaluation, self.detector, settings)

    def _evaluate_samples(self, samples: list[Sample], records: list[ImageRecord]) -> Evaluation:
        valid_samples = [sample for sample in samples if sample.status == "ok"]
        valid_records = [record for sample, record in zip(samples, records, strict=True) if sample.status == "ok"]
        if self._real is None:
            return evaluate_frozen_detector(self.detector, valid_records)
        reference = self._real.load_reference(records[0].input_sizes, self.detector)
        if not valid_samples:
            return evaluate_diverged_samples(reference)

        # A format 1 run trained its U-Nets in every evaluation. Without further steps they would become stale.
        self.detector = self.detector.to_trainable(keep_unets=bool(self.detector.settings.steps))
        return train_and_evaluate(
            self.detector,
            reference,
            valid_samples,
            valid_records,
            diverged_count=len(samples) - len(valid_samples),
            is_live=bool(self._source and self._source.live),
            likeness_scorer=self._real.likeness_scorer,
        )

    def get_real_source(self) -> BaseSource | None:
        """Identify the real images.

        Returns:
            The source of the real images, or None for a frozen detector.
        """
        return self._real.images.source if self._real else None

    def offload(self) -> None:
        """Move the detector to the CPU."""
        self.detector.to(torch.device("cpu"))

    def state_dict(self) -> dict[str, Tensor]:
        """Export the detector's trained state.

        Returns:
            A flat dict of tensors on the CPU, which is empty for a U-Net detector before training.
        """
        return self.detector.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore the detector's trained state.

        Args:
            state: A value that `state_dict` returned. An empty one has no effect.

        Raises:
            ValueError: If `state` does not match this metric's settings. The metric is then unchanged.
        """
        if state:
            with isolate_torch_state():
                self.detector = restore_detector(self.detector, state)


def _reject_instance_load(*_args: Any, **_options: Any) -> NoReturn:
    raise TypeError(
        "PixelDistance.load is a classmethod and does not change an existing metric. Replace metric.load(path) with "
        "metric = PixelDistance.load(path, real=...)."
    )
