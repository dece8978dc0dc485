"""The annotations of samples on a card: heatmaps with their colour bar, bounding boxes and captions."""

import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from ganeval.heatmaps import resize_heatmap
from ganeval.reports.cards import CARD_HEIGHT, CARD_WIDTH, LINE_HEIGHT, MUTED_COLOUR, PADDING, Card
from ganeval.reports.fonts import measure_text_width, wrap_text
from ganeval.results import Detection
from ganeval.samples import Sample, format_prompt

COLOUR_BAR_WIDTH = 300
BOX_COLOUR = "#00e5ff"


@functools.cache
def load_heatmap_palette() -> np.ndarray:
    """Return the inferno colour map as uint8 of shape (256, 3). At every step, 0 is black and 1 is pale yellow."""
    from matplotlib import colormaps

    return np.asarray(colormaps["inferno"](np.arange(256), bytes=True))[:, :3]


def colourise_heatmap(heatmap: np.ndarray) -> Image.Image:
    palette_indices = (heatmap.astype(np.float32) * 255).round().clip(0, 255)
    image = Image.fromarray(palette_indices.astype(np.uint8))
    image.putpalette(load_heatmap_palette().tobytes())
    return image


def render_heatmap_tile(sample: Sample, metric_name: str, sample_tile: Image.Image) -> Image.Image:
    """Render the sample's heatmap at the size of `sample_tile`."""
    heatmap = resize_heatmap(sample.stored_heatmaps[metric_name].read(), (sample_tile.height, sample_tile.width))
    return colourise_heatmap(heatmap)


def draw_colour_bar(card: Card, label: str) -> None:
    top = CARD_HEIGHT - LINE_HEIGHT
    (minimum_label,) = wrap_text(f"{label}  0", CARD_WIDTH / 2)
    bar_left = round(measure_text_width(minimum_label)) + PADDING
    gradient = np.tile(np.linspace(0, 1, COLOUR_BAR_WIDTH), (LINE_HEIGHT - PADDING, 1))
    card.draw_text(0, top, minimum_label, MUTED_COLOUR)
    card.image.paste(colourise_heatmap(gradient), (bar_left, top + PADDING // 2))
    card.draw_text(bar_left + COLOUR_BAR_WIDTH + PADDING, top, "1", MUTED_COLOUR)


def draw_boxes(tile: Image.Image, detections: Sequence[Detection], scale: float) -> None:
    """Draw boxes without labels, which would be illegible at this size. The HTML page shows the labels."""
    draw = ImageDraw.Draw(tile)
    for detection in detections:
        if detection.box:
            draw.rectangle([coordinate * scale for coordinate in detection.box], outline=BOX_COLOUR, width=2)


def format_heading(sample: Sample, metric_name: str | None, width: int) -> str:
    """Format the label and the score. A long label is truncated on the left, since file names differ at the end."""
    score = "" if metric_name is None else f": {sample.values.get(metric_name) or 0:.2f}"
    label = sample.label
    while measure_text_width(label + score) > width:
        label = "…" + label.removeprefix("…")[1:]
    return label + score


def format_subheading(sample: Sample) -> str:
    return (sample.note or "") if sample.status == "diverged" else format_prompt(sample.prompt)
