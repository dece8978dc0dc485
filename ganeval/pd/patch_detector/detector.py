"""The default detector: pretrained patch heads give the scores and the heatmaps, which trained U-Nets refine."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ganeval.images.transforms import Size
from ganeval.pd.detector import ErrorDetector, Predictions, RealPredictions, TrainableDetector
from ganeval.pd.generated_set import GeneratedSet
from ganeval.pd.linear_probe import FeatureSet
from ganeval.pd.patch_detector.adaptation import Adaptation, adapt_scorer
from ganeval.pd.patch_detector.heads import HeadOutputs
from ganeval.pd.patch_detector.scoring import PatchScorer
from ganeval.pd.patch_detector.serialization import export_scorer, load_pretrained_scorer, restore_scorer
from ganeval.pd.preprocessing import (
    ImageRecord,
    InputSize,
    InputSizes,
    preprocess_images,
    select_input_sizes,
    stack_content_hashes,
)
from ganeval.pd.reference import Reference
from ganeval.pd.settings import Settings
from ganeval.pd.unet import UNetPair
from ganeval.runtime.serialization import add_key_prefix, hash_json, strip_key_prefix

STATE_PREFIX = "patches."


class BasePatchDetector(ErrorDetector):
    """Predicts with a `PatchScorer`. Subclasses say where that comes from."""

    requires_unets = False

    def __init__(self, settings: Settings, precision: str, unets: UNetPair | None = None) -> None:
        super().__init__(settings, precision, unets)
        self._scorer: PatchScorer | None = None
        self._detail_size: InputSize | None = None

    @property
    @abstractmethod
    def scorer(self) -> PatchScorer: ...

    @property
    def flag_threshold(self) -> float | None:
        return self.scorer.flag_threshold

    @property
    def mask_level(self) -> float:
        return self.scorer.calibration["mask_level"]

    def select_input_sizes(self, image_size: Size) -> InputSizes:
        """Without real images, each image has its own input sizes, so that its score depends on no other image."""
        if self._heatmap_size and self._detail_size:
            return InputSizes(self._heatmap_size, self._detail_size)
        return select_input_sizes([image_size], [image_size], self.settings)

    def preprocess_images(self, images: Sequence[Tensor]) -> list[ImageRecord]:
        return preprocess_images(images, self.select_input_sizes, None)

    def load_networks(self) -> None:
        self.scorer.network.to(self.device)

    def to(self, device: torch.device) -> None:
        super().to(device)
        if self._scorer:
            self._scorer.heads.to(device)

    def predict_scores(self, records: Sequence[ImageRecord]) -> Predictions:
        patch_logits, outputs = self.scorer.predict_records(records)
        return self._build_predictions(records, self._find_folds(records), patch_logits, outputs)

    def _build_predictions(
        self, records: Sequence[ImageRecord], folds: Tensor, patch_logits: list[Tensor], outputs: HeadOutputs
    ) -> Predictions:
        scores = self.scorer.compute_scores(outputs, stack_content_hashes(records))
        is_out_of_distribution = self.scorer.is_out_of_distribution(outputs)
        artifact_logits = self.scorer.subtract_offsets(outputs).artifact_logit
        return Predictions(records, folds, scores, is_out_of_distribution, patch_logits, artifact_logits)

    def predict_heatmaps(self, predictions: Predictions) -> Iterator[Tensor]:
        def predict_batch(images: Tensor, indices: list[int]) -> Tensor:
            unet_logits = None
            if self.unets and self.unets.steps and not self.unets.is_saturated:
                unet_logits = self.unets.predict_held_out_logits(images, predictions.folds[indices])
            patch_logits = torch.stack([predictions.patch_logits[index] for index in indices]).to(self.device)
            scores = predictions.scores[indices].to(self.device)
            input_size = predictions.records[indices[0]].input_sizes.detail
            return self.scorer.compute_heatmaps(patch_logits, images, scores, unet_logits, input_size).cpu()

        grid_shapes = [logits.shape for logits in predictions.patch_logits]
        return self._map_pixel_batches(predictions.records, predict_batch, grid_shapes)

    def compute_loss(self, images: Tensor) -> Tensor:
        size = self.select_input_sizes((images.shape[2], images.shape[3])).detail
        _, outputs = self.scorer.predict_batch(size.resize_to_cover(images), size)
        return self.scorer.compute_scores(outputs).mean()


class PatchDetector(BasePatchDetector, TrainableDetector):
    """It needs no training. Real images adapt it to their domain, which `is_fitted` reports."""

    is_pretrained = True

    def __init__(self, settings: Settings, precision: str, unets: UNetPair | None = None) -> None:
        super().__init__(settings, precision, unets)
        self._adaptations: dict[tuple[Reference, int], Adaptation] = {}  # Holds only the latest one.

    @property
    def scorer(self) -> PatchScorer:
        if self._scorer is None:
            self._scorer = load_pretrained_scorer(self.load_patch_network())
        return self._scorer

    def describe_model(self) -> dict[str, Any]:
        return {"heads": self.scorer.hash_model(), "calibration": self.scorer.calibration}

    def hash_weights(self) -> int:
        return hash_json([super().hash_weights(), self.scorer.offsets, self.scorer.flag_threshold])

    def load_adaptation(self, reference: Reference) -> Adaptation:
        """Compute the adaptation to `reference`, once. This does not change the detector's predictions."""
        key = (reference, self.scorer.hash_model())
        if key not in self._adaptations:
            self._adaptations = {key: adapt_scorer(self.scorer, reference)}
        return self._adaptations[key]

    def fit_real_images(self, reference: Reference) -> None:
        """Adapt to the real images alone, which leaves the detector without probes."""
        self._scorer = self.load_adaptation(reference).scorer
        self._heatmap_size = reference.input_sizes.heatmap
        self._detail_size = reference.input_sizes.detail
        self._probe = None

    def fit_probes(self, reference: Reference, generated: GeneratedSet, records: Sequence[ImageRecord]) -> None:
        self.fit_and_predict_scores(reference, generated, records)  # The scorer's probe needs the heads' outputs.

    def fit_and_predict_scores(
        self, reference: Reference, generated: GeneratedSet, records: Sequence[ImageRecord]
    ) -> Predictions:
        adaptation = self.load_adaptation(reference)
        patch_logits, outputs = adaptation.scorer.predict_records(records)
        content_hashes = stack_content_hashes(records)
        feature_set = FeatureSet(outputs.mean_features, content_hashes, generated.folds, is_generated=True)
        self._scorer = adaptation.adapt_to_samples(feature_set, outputs)
        self._detail_size = reference.input_sizes.detail
        super().fit_probes(reference, generated, records)
        return self._build_predictions(records, generated.folds, patch_logits, outputs)

    def predict_real_scores(self, reference: Reference, sample_count: int) -> RealPredictions:
        adaptation = self.load_adaptation(reference)
        scorer = adaptation.scorer  # Without a probe, its scores are constant over a run.
        artifact_logits = scorer.subtract_offsets(adaptation.outputs).artifact_logit
        return RealPredictions(adaptation.rows, scorer.compute_scores(adaptation.outputs), artifact_logits)

    def _export_scorer(self) -> dict[str, Tensor]:
        state = export_scorer(self.scorer)
        if self._detail_size:
            state["input_size"] = torch.tensor(self._detail_size)
        return add_key_prefix(STATE_PREFIX, state)

    def _load_scorer(self, state: dict[str, Tensor]) -> None:
        scorer_state = strip_key_prefix(STATE_PREFIX, state)
        if not scorer_state:
            raise ValueError("The PD weights require planted_flaws=False, got True.")
        self._scorer = restore_scorer(scorer_state, self.load_patch_network())
        self._detail_size = InputSize(*scorer_state["input_size"].tolist()) if "input_size" in scorer_state else None
