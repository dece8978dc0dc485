"""The default detector of format 2. It scores as it did when it was saved, and cannot be trained.

Its heads were trained for each user, on synthetic artifacts in the real images.
"""

import torch
from torch import Tensor, nn

from ganeval.pd.detector import UNTRAINED_MESSAGE
from ganeval.pd.linear_probe import LinearProbe
from ganeval.pd.patch_detector.calibration import Calibration
from ganeval.pd.patch_detector.detector import BasePatchDetector, PatchDetector
from ganeval.pd.patch_detector.heads import BaseHeads, HeadOutputs, PatchClassifier, smooth_logits
from ganeval.pd.patch_detector.scoring import PatchScorer, WeightedProbe
from ganeval.pd.preprocessing import InputSize
from ganeval.runtime.isolation import preserve_random_state
from ganeval.runtime.serialization import add_key_prefix, strip_key_prefix

STATE_PREFIX = "flaws."
HIDDEN_WIDTH = 128
EARLY_LAYER_COUNT = 2
MAX_TEXTURE_SIZE = 64  # For larger images the probe omits the first layer.

# Format 2 did not store these values.
CALIBRATION = Calibration(
    version=2,
    grid_size_at_32_px=5,
    grid_size_exponent=0.6,
    max_score=0.8,
    base_logit=-4.8,
    artifact_weight=0.55,
    max_artifact_logit=5.5,
    degradation_weight=2.1,
    severe_degradation=0.65,
    severe_degradation_weight=8.0,
    corruption_weight=5.5,
    corruption_exponent=2.0,
    min_contrast=0.01,
    heatmap_gain=1.5,
    corruption_gain_reduction=0.6,
    max_heatmap_logit_range=7.0,
    colour_bandwidth=0.15,
    unet_gain=1.5,
    unet_sizes=[32, 128],
    unet_weights=[0.95, 0.3],
    mask_level=0.5,
)


class Format2Heads(BaseHeads):
    feature_depths = (3 / 12, 6 / 12, 8 / 12)

    def __init__(self, layer_width: int) -> None:
        super().__init__()
        self._layer_width = layer_width
        self.local = PatchClassifier(len(self.feature_depths) * layer_width, HIDDEN_WIDTH)  # Local artifacts.
        self.ruin = PatchClassifier(EARLY_LAYER_COUNT * layer_width, HIDDEN_WIDTH)  # Corruption.
        self.damage = nn.Linear(EARLY_LAYER_COUNT * layer_width, 1)  # Degradation.

    def forward(self, features: Tensor, square_size: float, calibration: Calibration) -> tuple[Tensor, HeadOutputs]:
        mean_features = features.mean((1, 2))
        patch_logits = smooth_logits(self.local(features - mean_features[:, None, None]))
        early_features = features[..., : EARLY_LAYER_COUNT * self._layer_width]
        if square_size > MAX_TEXTURE_SIZE:
            mean_features = mean_features[:, self._layer_width :]
        outputs = HeadOutputs(
            artifact_logit=patch_logits.amax((1, 2)),
            degradation_score=self.damage(early_features.mean((1, 2)))[:, 0],
            corruption_score=self.ruin(early_features).sigmoid().mean((1, 2)),
            mean_features=mean_features,
        )
        return patch_logits, outputs


class Format2Detector(BasePatchDetector):
    """It is usable only after `load_state_dict`."""

    _scorer_state: dict[str, Tensor]

    @property
    def scorer(self) -> PatchScorer:
        if self._scorer is None:
            raise RuntimeError(UNTRAINED_MESSAGE)
        return self._scorer

    def to_trainable(self, *, keep_unets: bool) -> PatchDetector:
        detector = PatchDetector(self.settings, self.precision, self.unets)
        detector.to(self.device)
        return detector

    def _list_identifying_weights(self) -> list[Tensor]:
        return [*super()._list_identifying_weights(), self._scorer_state["heads.damage.weight"]]

    def _export_scorer(self) -> dict[str, Tensor]:
        return add_key_prefix(STATE_PREFIX, self._scorer_state)

    def _load_scorer(self, state: dict[str, Tensor]) -> None:
        scorer_state = strip_key_prefix(STATE_PREFIX, state)
        height, width, probe_weight, probe_offset = scorer_state["numbers"].tolist()
        network = self.load_patch_network()
        with preserve_random_state():
            heads = Format2Heads(network.layer_width).to(torch.float32).eval().requires_grad_(False)
        try:
            heads.load_state_dict(strip_key_prefix("heads.", scorer_state))
        except RuntimeError as error:
            raise ValueError(f"The PD weights do not match patch_network: {error}") from error

        probe = None
        if probe_weight:
            linear_probe = LinearProbe.from_state_dict(strip_key_prefix("signature.", scorer_state))
            probe = WeightedProbe(linear_probe, probe_weight, probe_offset)
        self._scorer = PatchScorer(network, heads, CALIBRATION, flag_threshold=None, probe=probe)
        self._scorer_state = scorer_state
        self._detail_size = InputSize(int(height), int(width))
