"""Regenerate the documentation's figure of PD heatmaps. Run it as `python scripts/draw_flaws.py`.

The photo is Matplotlib's public-domain portrait of Grace Hopper.
"""

from pathlib import Path

import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageFilter

import ganeval
from ganeval.reports.annotations import colourise_heatmap

OUTPUT_PATH = Path(__file__).parents[1] / "docs/images/flaws.png"
CROP_SIZE = 384
PANEL_SIZE = 160


def crop_square(image: Image.Image, left: int, top: int) -> Image.Image:
    return image.crop((left, top, left + CROP_SIZE, top + CROP_SIZE))


def shuffle_tiles(image: Image.Image, left: int, top: int) -> Image.Image:
    """Permute a 4×4 grid of 14 px tiles."""
    tiles = np.array(image.crop((left, top, left + 56, top + 56))).reshape(4, 14, 4, 14, 3)
    tiles = tiles[[2, 0, 3, 1]][:, :, [1, 3, 0, 2]]
    shuffled = image.copy()
    shuffled.paste(Image.fromarray(tiles.reshape(56, 56, 3)), (left, top))
    return shuffled


def main() -> None:
    photo = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).convert("RGB")
    original = crop_square(photo, 70, 30)
    images = [
        original,
        original.convert("L").convert("RGB"),
        shuffle_tiles(original, 200, 130),
        shuffle_tiles(original, 150, 310),
        original.filter(ImageFilter.GaussianBlur(6)),
    ]
    heatmaps = ganeval.PixelDistance().heatmaps(images)

    figure = Image.new("RGB", (len(images) * PANEL_SIZE, 2 * PANEL_SIZE))
    for column, (image, heatmap) in enumerate(zip(images, heatmaps, strict=True)):
        heatmap_image = colourise_heatmap(heatmap).convert("RGB")
        figure.paste(image.resize((PANEL_SIZE, PANEL_SIZE)), (column * PANEL_SIZE, 0))
        figure.paste(heatmap_image.resize((PANEL_SIZE, PANEL_SIZE)), (column * PANEL_SIZE, PANEL_SIZE))
        print(f"PD {heatmap.mean():.2f}")
    figure.save(OUTPUT_PATH)


if __name__ == "__main__":
    main()
