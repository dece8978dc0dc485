"""The feature extractors of `FeatureDistance`: torch-fidelity's Inception, and DINOv2."""

import hashlib
import io
import os
import pickle
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ganeval.images.transforms import resize_images
from ganeval.models.dinov2 import PATCH_SIZE, get_patch_extractor
from ganeval.models.frozen_model import FrozenModel
from ganeval.models.loading import get_shared_model
from ganeval.runtime.isolation import isolate_torch_state

INCEPTION = "inception"
INCEPTION_BATCH_SIZE = 16
DINO_INPUT_SIZE = 224
# The start of the SHA-256 of the weights that torch-fidelity and pytorch-fid publish, as in both files' names.
PUBLISHED_INCEPTION_HASH = "6726825d"


class NetworkLabel(NamedTuple):
    """How text refers to a network."""

    short_name: str
    full_name: str
    is_published_inception: bool = False  # Only its distances are called FID and KID.


class InceptionExtractor(FrozenModel):
    """Inception's pooled features, with TensorFlow's resizing and in float32, to match published scores."""

    def __init__(self, name_or_path: str, allow_unpublished_weights: bool) -> None:
        try:
            from torch_fidelity import FeatureExtractorInceptionV3
        except ImportError as error:
            raise ImportError(
                'The Inception network needs torch-fidelity. Run pip install ".[features]" in the ganeval directory.'
            ) from error
        path = _download_inception_weights() if name_or_path == INCEPTION else Path(name_or_path)
        content = path.read_bytes()
        file_hash = hashlib.sha256(content).hexdigest()[: len(PUBLISHED_INCEPTION_HASH)]
        if file_hash == PUBLISHED_INCEPTION_HASH:
            self.label = NetworkLabel("Inception-v3", "Inception-v3", is_published_inception=True)
        elif allow_unpublished_weights:
            self.label = NetworkLabel("custom Inception", "Inception-v3 with unpublished weights")
        else:
            raise ValueError(
                f"network must be FID's published Inception weights, whose SHA-256 starts with "
                f"{PUBLISHED_INCEPTION_HASH}, got {path} with {file_hash}. Other weights give scores that compare with "
                "no published FID. To use them, pass allow_unpublished_weights=True or --allow-unpublished-weights."
            )

        with isolate_torch_state():
            try:
                network = FeatureExtractorInceptionV3(INCEPTION, ["2048"], _sanitise_weights(content))
            except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
                raise OSError(f"Could not load Inception's weights from {path}: {error!s:.500}") from error
        super().__init__(network, "float32")

    def __call__(self, images: Tensor) -> Tensor:
        features = []
        for batch in images.split(INCEPTION_BATCH_SIZE):
            features.append(self.network(batch.to(self.device))[0].cpu())
        return torch.cat(features)


def _download_inception_weights() -> Path:
    """Return the weights' path in PyTorch's cache, which torch-fidelity shares."""
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

    path = Path(torch.hub.get_dir(), "checkpoints", URL_INCEPTION_V3.rpartition("/")[2])
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(URL_INCEPTION_V3, str(path), PUBLISHED_INCEPTION_HASH)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"Could not download Inception's weights: {error} If this machine is offline, download {URL_INCEPTION_V3} "
            "elsewhere, and pass the file's path as `network`."
        ) from error
    return path


def _sanitise_weights(content: bytes) -> io.BytesIO:
    """Return a file with only the tensors of a pickle, since torch-fidelity would execute its code."""
    buffer = io.BytesIO()
    torch.save(torch.load(io.BytesIO(content), "cpu", weights_only=True), buffer)
    buffer.seek(0)
    return buffer


class DinoExtractor:
    """DINOv2's class token of the uncropped image at 224×224 px."""

    def __init__(self, name_or_path: str, precision: str) -> None:
        self._network = get_patch_extractor(name_or_path, precision)
        model_name = os.path.basename(os.path.abspath(name_or_path))  # Reports are shared, so it has no directories.
        self.label = NetworkLabel("DINOv2", f"DINOv2 ({model_name})")

    @property
    def fingerprint(self) -> list[str]:
        return self._network.fingerprint

    def to(self, device: torch.device) -> None:
        self._network.to(device)

    def __call__(self, images: Tensor) -> Tensor:
        if max(images.shape[2:]) > DINO_INPUT_SIZE:  # The network's resizing has no antialiasing.
            images = resize_images(images, (DINO_INPUT_SIZE, DINO_INPUT_SIZE))
        grid_size = DINO_INPUT_SIZE // PATCH_SIZE
        return self._network.extract_class_tokens(images, (grid_size, grid_size)).cpu()


def load_extractor(
    name_or_path: str, precision: str, allow_unpublished_weights: bool
) -> InceptionExtractor | DinoExtractor:
    if name_or_path == INCEPTION or os.path.isfile(name_or_path):
        return get_shared_model(InceptionExtractor, name_or_path, allow_unpublished_weights)
    return DinoExtractor(name_or_path, precision)
