"""Render the logged images: findings, and samples with their heatmaps, boxes, edits or paired images.

All lengths are in pixels.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby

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
    ERROR_COLOUR,
    LINE_HEIGHT,
    MUTED_COLOUR,
    PADDING,
    TEXT_COLOUR,
    Card,
    compute_cell_origins,
    is_small,
    resize_to_fit,
)
from ganeval.reports.edit_groups import EditGroup, group_edits
from ganeval.reports.findings_layout import lay_out_findings
from ganeval.reports.fonts import draw_text_line, measure_text_width
from ganeval.reports.reference_cards import draw_samples_with_references
from ganeval.reports.report_data import ReportData, find_values_by_type
from ganeval.results import Detection, Edit, Picture
from ganeval.samples import Sample, format_prompt

FINDINGS_CARD_LINES = 14  # The remaining height separates the paragraphs.


def render_figures(report: ReportData) -> dict[str, Card]:
    """Render a card, by tag, for each non-empty gallery and each non-empty list of pictures."""
    return render_gallery_cards(report) | render_picture_cards(report)


def render_gallery_cards(report: ReportData) -> dict[str, Card]:
    samples_by_index = {sample.index: sample for sample in report.samples}
    cards = {}
    for tag, indices in report.galleries.items():
        if not indices:
            continue
        samples = [samples_by_index[index] for index in indices]
        metric_name = report.get_metric_name(tag)
        cards[tag] = Card(report.get_description(tag))
        if samples[0].reference_previews:
            draw_samples_with_references(cards[tag], samples, metric_name, report.heatmap_labels.get(metric_name))
        elif metric_name in report.heatmap_labels:
            _draw_samples_with_heatmaps(cards[tag], samples, metric_name)
            draw_colour_bar(cards[tag], report.heatmap_labels[metric_name])
        else:
            _draw_samples_with_edits(cards[tag], samples, metric_name)
    return cards


def render_picture_cards(report: ReportData) -> dict[str, Card]:
    samples_by_index = {sample.index: sample for sample in report.samples}
    cards = {}
    for tag, pictures in report.pictures.items():
        if pictures:
            cards[tag] = Card(report.get_description(tag))
            _draw_pictures(cards[tag], pictures, samples_by_index)
    return cards


def render_findings_card(report: ReportData) -> Card:
    """Render the summary and the findings as an image, because TensorBoard's first tab shows no text."""
    card = Card("The summary and the findings, causes first; none is best. The Text tab has all findings.")
    paragraphs = lay_out_findings(report, CARD_WIDTH - 2 * PADDING, FINDINGS_CARD_LINES)
    spare_height = CARD_HEIGHT - LINE_HEIGHT * sum(len(paragraph.lines) for paragraph in paragraphs)
    spacing = min(2 * PADDING, spare_height // len(paragraphs))
    top = 0
    for (first_line, *other_lines), heading_length in paragraphs:
        heading = first_line[:heading_length]
        draw_text_line(card.image, PADDING, top, heading, ERROR_COLOUR)
        draw_text_line(card.image, PADDING + measure_text_width(heading), top, first_line[heading_length:], TEXT_COLOUR)
        for line in other_lines:
            top += LINE_HEIGHT
            draw_text_line(card.image, PADDING, top, line, TEXT_COLOUR)
        top += LINE_HEIGHT + spacing
    return card


def render_worst_card(report: ReportData, metric_name: str) -> Card:
    """Render the worst image-to-image samples of a metric that has no gallery."""
    card = Card(f"The samples with the worst {metric_name} scores, worst first.")
    draw_samples_with_references(card, report.worst(metric_name), metric_name, report.heatmap_labels.get(metric_name))
    return card


def render_grid_card(samples: Sequence[Sample]) -> Card:
    card = Card("The first samples, without annotations.")
    if samples[0].reference_previews:
        draw_samples_with_references(card, samples)
        return card
    max_row_count = 6 if is_small(samples[0]) else 3
    row_count = min(max_row_count, math.ceil(math.sqrt(len(samples) * CARD_HEIGHT / CARD_WIDTH)))
    height, width = samples[0].size
    column_count = max(1, round(row_count * CARD_WIDTH / CARD_HEIGHT * height / width))
    for sample, origin in zip(samples, compute_cell_origins(column_count, row_count), strict=False):
        tile = resize_to_fit(sample.image, CARD_WIDTH // column_count - 2, CARD_HEIGHT // row_count - 2)
        card.image.paste(tile, origin)
    return card


def _draw_samples_with_heatmaps(card: Card, samples: Sequence[Sample], metric_name: str) -> None:
    """Draw each sample beside its heatmap, leaving the last line of the card for the colour bar."""
    column_count, row_count = (4, 3) if is_small(samples[0]) else (3, 2)
    caption_lines = 2 if any(map(format_subheading, samples)) else 1
    grid_height = CARD_HEIGHT - LINE_HEIGHT
    cell_width = CARD_WIDTH // column_count - PADDING
    tile_height = grid_height // row_count - caption_lines * LINE_HEIGHT - PADDING

    for sample, (left, top) in zip(samples, compute_cell_origins(column_count, row_count, grid_height), strict=False):
        tile = resize_to_fit(sample.image, cell_width // 2, tile_height)
        card.image.paste(tile, (left, top))
        if metric_name in sample.stored_heatmaps:
            card.image.paste(render_heatmap_tile(sample, metric_name, tile), (left + tile.width + 1, top))

        heading = format_heading(sample, metric_name, cell_width)
        text_top = card.draw_text(left, top + tile.height, heading, width=cell_width)
        card.draw_text(left, text_top, format_subheading(sample), width=cell_width)


def _draw_samples_with_edits(card: Card, samples: Sequence[Sample], metric_name: str) -> None:
    """Draw each sample with its bounding boxes, above its prompt and its edits."""
    height, width = samples[0].size
    if width > 2 * height:  # The frames of a story are concatenated horizontally.
        column_count, row_count, prompt_lines, edit_lines = 1, 2, 1, 2
    elif is_small(samples[0]):
        column_count, row_count, prompt_lines, edit_lines = 3, 2, 1, 2
    else:
        column_count, row_count, prompt_lines, edit_lines = 3, 1, 2, 4
    cell_width = CARD_WIDTH // column_count - PADDING
    tile_height = CARD_HEIGHT // row_count - (1 + prompt_lines + edit_lines) * LINE_HEIGHT - PADDING

    for sample, (left, top) in zip(samples, compute_cell_origins(column_count, row_count), strict=False):
        tile = resize_to_fit(sample.image, cell_width, tile_height)
        draw_boxes(tile, find_values_by_type(sample, Detection, metric_name), tile.width / sample.size[1])
        card.image.paste(tile, (left, top))

        heading = format_heading(sample, metric_name, cell_width)
        prompt = format_prompt(sample.prompt)
        text_top = card.draw_text(left, top + tile.height, heading, MUTED_COLOUR, width=cell_width)
        text_top = card.draw_text(left, text_top, prompt, width=cell_width, max_lines=prompt_lines)
        edit_groups = group_edits(find_values_by_type(sample, Edit, metric_name))
        for text, cost in _limit_edit_groups(edit_groups, edit_lines):
            # The cost comes first, so that truncation cannot remove it.
            text_top = card.draw_text(left, text_top, f"+{cost:.2f} {text}", ERROR_COLOUR, width=cell_width)


def _draw_pictures(card: Card, pictures: Sequence[Picture], samples_by_index: Mapping[int, Sample]) -> None:
    """Draw a cell for each picture that is paired with a sample, or a row for each group of unpaired pictures."""
    column_count, row_count, caption_lines = (1, 3, 1) if pictures[0].beside is None else (3, 2, 2)
    cell_width = CARD_WIDTH // column_count - PADDING
    tile_size = min(cell_width // 2, CARD_HEIGHT // row_count - caption_lines * LINE_HEIGHT - PADDING)
    origins = compute_cell_origins(column_count, row_count)
    groups = groupby(pictures, lambda picture: (picture.caption, picture.beside))

    for (left, top), ((caption, sample_index), group_iterator) in zip(origins, groups, strict=False):
        group = list(group_iterator)
        images = [picture.image for picture in group if picture.preview is not None]
        text_top: float = top + tile_size
        if sample_index is not None:
            sample = samples_by_index[sample_index]
            heading = f"{sample.label} {'beside' if images else 'matches'}"
            text_top = card.draw_text(left, text_top, heading, width=cell_width)
            images.insert(0, sample.image)
        elif not images:
            names = ", ".join(str(picture.real_name) for picture in group)
            card.draw_text(left, top, names, MUTED_COLOUR, width=cell_width, max_lines=tile_size // LINE_HEIGHT)
        card.draw_text(left, text_top, caption, width=cell_width)
        for index, image in enumerate(images[: cell_width // tile_size]):
            card.image.paste(resize_to_fit(image, tile_size - 2, tile_size), (left + index * tile_size, top))


def _limit_edit_groups(groups: list[EditGroup], max_count: int) -> list[EditGroup]:
    """Merge the last groups if there are more than `max_count`, so that the costs still add up to the score."""
    if len(groups) <= max_count:
        return groups
    merged_groups = groups[max_count - 1 :]
    remainder = EditGroup(f"{len(merged_groups)} more edits", sum(group.cost for group in merged_groups))
    return [*groups[: max_count - 1], remainder]
