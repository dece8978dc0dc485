"""Encode previews and heatmaps as the data URLs that the HTML pages embed."""

import base64
import io

import numpy as np
from PIL import Image

from ganeval.images.transforms import encode_image
from ganeval.reports.annotations import load_heatmap_palette
from ganeval.samples import LazyArray

THUMBNAIL_BYTES_PER_PIXEL = 1 / 3
HEATMAP_COLOUR_COUNT = 48  # With 256 colours, the PNG files would be much larger.


def encode_preview_url(preview: LazyArray, max_size: int | None = None) -> str:
    """Return a data URL. With `max_size`, a preview with too many pixels or bytes is re-encoded as a JPEG."""
    data = preview.read().tobytes()
    image = Image.open(io.BytesIO(data))
    if max_size and (max(image.size) > max_size or len(data) > max_size**2 * THUMBNAIL_BYTES_PER_PIXEL):
        image.thumbnail((max_size, max_size))
        data = encode_image(image, "JPEG", quality=75)
    return _encode_data_url(data)


def read_preview_size(preview: LazyArray) -> tuple[int, int]:
    """Return the width and the height, without decoding the pixels."""
    return Image.open(io.BytesIO(preview.read().tobytes())).size


def encode_heatmap_url(heatmap: LazyArray, max_size: int | None) -> str:
    palette_indices = (heatmap.read().astype(np.float32) * (HEATMAP_COLOUR_COUNT - 1)).round()
    image = Image.fromarray(palette_indices.astype(np.uint8))
    if max_size:
        image.thumbnail((max_size, max_size), Image.Resampling.BILINEAR)
    colours = load_heatmap_palette()[np.linspace(0, 255, HEATMAP_COLOUR_COUNT).astype(int)]
    image.putpalette(colours.tobytes())
    return _encode_data_url(encode_image(image, "PNG"))


def _encode_data_url(data: bytes) -> str:
    image_format = "png" if data[1:4] == b"PNG" else "jpeg"
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"
