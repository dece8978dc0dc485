import numpy as np
import pytest
import torch

from ganeval.images.conversion import pil_to_tensor


@pytest.fixture(scope="package")
def targets(photo):
    """Seeded crops of a photo, as floats in [0, 255]."""
    corners = np.random.default_rng(0).integers(0, 380, (64, 2)).tolist()
    crops = [pil_to_tensor(photo.crop((x, y, x + 128, y + 128)).reduce(4)) for x, y in corners]
    return torch.stack(crops).float()
