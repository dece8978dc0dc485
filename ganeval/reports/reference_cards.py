"""Draw image-to-image samples on a card, as labelled columns of input, output, target and heatmap."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from PIL import Image

from ganeval.reports.annotations import (
    draw_boxes,
    draw_colour_bar,
    format_heading,
    format_subheading,
    render_heatmap_tile,
)
from ganeval.reports.cards import (
    CARD_HEIGHT,
    CARD_WIDTH,
    LINE_HEIGHT,
    MUTED_COLOUR,
    PADDING,
    Card,
    compute_cell_origins,
    is_small,
    resize_to_fit,
)
from ganeval.reports.edit_groups import group_edits
from ganeval.reports.report_data import find_values_by_type
from ganeval.results import Detection, Edit
from ganeval.samples import Sample

TILE_GAP = 2
MIN_TILE_WIDTH = 90  # A narrower tile's label would be illegible.


class _Layout(NamedTuple):
    origins: list[tuple[int, int]]  # The left and the top of each sample's cell.
    tile_width: int  # Includes TILE_GAP.
    tile_height: int


def draw_samples_with_references(
    card: Card, samples: Sequence[Sample], metric_name: str | None = None, heatmap_label: str | None = None
) -> None:
    """Draw the leading samples, with the scores, boxes and edits of `metric_name`, and its heatmaps if labelled."""
    available_roles = {"output", *samples[0].reference_previews}
    roles: list[str] = [role for role in ("input", "output", "target") if role in available_roles]
    if heatmap_label is not None:
        roles.append("heatmap")
        draw_colour_bar(card, heatmap_label)
    captions = [_list_caption_lines(sample, metric_name) for sample in samples]
    layout = _compute_layout(samples, roles, caption_line_count=1 + max(map(len, captions)))
    cell_width = len(roles) * layout.tile_width

    for sample, caption_lines, (left, top) in zip(samples, captions, layout.origins, strict=False):
        tiles = _render_tiles(sample, metric_name, layout)
        for index, role in enumerate(roles):
            tile_left = left + index * layout.tile_width
            if top == LINE_HEIGHT:
                card.draw_text(tile_left, 0, role, MUTED_COLOUR, width=layout.tile_width - TILE_GAP)
            if role in tiles:
                card.image.paste(tiles[role], (tile_left, top))

        heading = format_heading(sample, metric_name, cell_width)
        text_top: float = top + max(tile.height for tile in tiles.values())
        for line in (heading, *caption_lines):
            text_top = card.draw_text(left, text_top, line, width=cell_width)


def _list_caption_lines(sample: Sample, metric_name: str | None) -> list[str]:
    """List the lines below the heading. A card without a metric has none, which leaves more space for images."""
    if metric_name is None:
        return []
    edit_groups = group_edits(find_values_by_type(sample, Edit, metric_name))
    lines = [format_subheading(sample), ", ".join(group.text for group in edit_groups)]
    return [line for line in lines if line]


def _compute_layout(samples: Sequence[Sample], roles: Sequence[str], caption_line_count: int) -> _Layout:
    """Fill the card below the line of labels, and above the colour bar if there are heatmaps."""
    grid_height = CARD_HEIGHT - LINE_HEIGHT * (2 if "heatmap" in roles else 1)
    row_count = 3 if is_small(samples[0]) and caption_line_count == 1 else 2
    tile_height = grid_height // row_count - caption_line_count * LINE_HEIGHT - TILE_GAP

    aspect_ratio = median(sample.size[1] / sample.size[0] for sample in samples)
    preferred_width = max(MIN_TILE_WIDTH, round(tile_height * aspect_ratio)) + TILE_GAP
    column_count = max(1, round(CARD_WIDTH / (len(roles) * preferred_width)))
    tile_width = min(preferred_width, (CARD_WIDTH // column_count - PADDING) // len(roles))
    origins = [(left, top + LINE_HEIGHT) for left, top in compute_cell_origins(column_count, row_count, grid_height)]
    return _Layout(origins, tile_width, tile_height)


def _render_tiles(sample: Sample, metric_name: str | None, layout: _Layout) -> dict[str, Image.Image]:
    """Render the tiles that the sample has, by role."""
    images = {"input": sample.input, "output": sample.image, "target": sample.target}
    max_size = (layout.tile_width - TILE_GAP, layout.tile_height)
    tiles = {role: resize_to_fit(image, *max_size) for role, image in images.items() if image or role == "output"}
    if metric_name is None:
        return tiles
    output_tile = tiles["output"]
    draw_boxes(output_tile, find_values_by_type(sample, Detection, metric_name), output_tile.width / sample.size[1])
    if metric_name in sample.stored_heatmaps:
        tiles["heatmap"] = render_heatmap_tile(sample, metric_name, output_tile)
    return tiles
