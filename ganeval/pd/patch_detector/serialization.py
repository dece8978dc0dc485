"""Convert a scorer to and from tensors, and load the pretrained one that ships in the package."""

from pathlib import Path

import torch
from torch import Tensor

from ganeval.models.defaults import DEFAULT_PATCH_NETWORK
from ganeval.models.dinov2 import PatchFeatureExtractor
from ganeval.pd.linear_probe import LinearProbe
from ganeval.pd.patch_detector.calibration import decode_calibration, encode_calibration
from ganeval.pd.patch_detector.heads import PatchHeads
from ganeval.pd.patch_detector.outliers import OutlierTerm
from ganeval.pd.patch_detector.scoring import PatchScorer, WeightedProbe
from ganeval.runtime.isolation import preserve_random_state
from ganeval.runtime.serialization import PathLike, add_key_prefix, load_tensors, save_tensors, strip_key_prefix

PRETRAINED_PATH = Path(__file__).with_name("weights.safetensors")
PRETRAINED_FILE_TYPE = "pretrained PD heads"
CLASS_TOKEN_TOLERANCE = 0.01  # Relative. It admits a copy of the network in 16 bits.


def export_scorer(scorer: PatchScorer) -> dict[str, Tensor]:
    # Training rounds the heads to float16, so this conversion loses nothing.
    state = add_key_prefix("heads.", {name: tensor.half() for name, tensor in scorer.heads.state_dict().items()})
    state["calibration"] = encode_calibration(scorer.calibration)
    state["class_token"] = scorer.network.class_token
    state["offsets"] = torch.tensor(scorer.offsets, dtype=torch.float64)
    state["flag_threshold"] = torch.tensor([scorer.flag_threshold], dtype=torch.float64)
    if scorer.probe:
        state |= add_key_prefix("probe.", scorer.probe.probe.state_dict())
        state["probe_weight_and_offset"] = torch.tensor([scorer.probe.weight, scorer.probe.offset], dtype=torch.float64)
    if scorer.outlier_term:
        state |= add_key_prefix("outliers.", scorer.outlier_term.state_dict())
    return state


def restore_scorer(state: dict[str, Tensor], network: PatchFeatureExtractor) -> PatchScorer:
    calibration = decode_calibration(state["calibration"])
    _check_network(network, state["class_token"])
    with preserve_random_state():
        heads = PatchHeads(network.layer_width).float().eval().requires_grad_(False)
    try:
        heads.load_state_dict(strip_key_prefix("heads.", state))
    except RuntimeError as error:
        raise ValueError(f"The PD weights do not match the patch detector's heads: {error}") from error

    probe = None
    if probe_state := strip_key_prefix("probe.", state):
        probe = WeightedProbe(LinearProbe.from_state_dict(probe_state), *state["probe_weight_and_offset"].tolist())
    outlier_state = strip_key_prefix("outliers.", state)
    outlier_term = OutlierTerm.from_state_dict(outlier_state) if outlier_state else None
    flag_threshold = state["flag_threshold"].item()
    return PatchScorer(network, heads, calibration, flag_threshold, state["offsets"].tolist(), probe, outlier_term)


def _check_network(network: PatchFeatureExtractor, expected_token: Tensor) -> None:
    token = network.class_token
    has_same_shape = token.shape == expected_token.shape
    if not has_same_shape or (token - expected_token).norm() > CLASS_TOKEN_TOLERANCE * expected_token.norm():
        raise ValueError(
            f"patch_network must be {DEFAULT_PATCH_NETWORK!r} or a directory with a copy of it, since the patch "
            "detector was trained on its features, got a network with other weights."
        )


def load_pretrained_scorer(network: PatchFeatureExtractor) -> PatchScorer:
    state, _ = load_tensors(PRETRAINED_PATH, PRETRAINED_FILE_TYPE)
    return restore_scorer(state, network)


def save_pretrained_scorer(scorer: PatchScorer, path: PathLike) -> None:
    save_tensors(path, PRETRAINED_FILE_TYPE, export_scorer(scorer), {})
