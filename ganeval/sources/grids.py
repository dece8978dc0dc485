"""Split the grid images that trainers save into tiles, detecting the padding, the border and filler tiles."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ganeval.images.conversion import to_batch
from ganeval.images.transforms import Size
from ganeval.protocols import BaseSource
from ganeval.samples import Batch, Sample
from ganeval.sources.batching import PixelBoundedSource, iterate_batches
from ganeval.sources.file_listing import LOSSY_SUFFIXES, get_suffix
from ganeval.sources.image_sets import ImageSet
from ganeval.sources.prompt_rows import PromptRow, list_prompts

BLACK = (0, 0, 0)
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
JPEG_BLOCK_SIZE = 8
MAX_DETECTED_PADDING = 16
# These bound the mean luma deviation, in 8-bit levels, of a region that had one colour before lossy compression.
MAX_SEPARATOR_DEVIATION = 24
MAX_FLAT_SEPARATOR_DEVIATION = 2
MAX_TILE_DEVIATION = 8
MAX_TILE_INTERIOR_DEVIATION = 2
MIN_CONTRAST_RATIO = 3  # The ratio of `tile_deviation` to `separator_deviation` from which separators are visible.


class _GridLayout(NamedTuple):
    """The offsets of the tiles. A deviation is the mean luma difference from `background_colour` along one line."""

    row_offsets: range
    column_offsets: range
    background_colour: tuple[int, ...] = BLACK  # make_grid uses it for separators and for filler tiles.
    separator_deviation: float = 0.0  # The maximum over all separator lines.
    tile_deviation: float = 0.0  # The maximum within a row or column of tiles, averaged over those rows and columns.

    def has_visible_separators(self) -> bool:
        is_uniform = self.separator_deviation <= MAX_SEPARATOR_DEVIATION
        return is_uniform and MIN_CONTRAST_RATIO * self.separator_deviation < self.tile_deviation


class _SplitGrid(NamedTuple):
    sample: Sample
    tiles: list[Tensor]
    filler_count: int  # The number of trailing `tiles` that are filler.


def parse_tile_size(text: str) -> Size:
    """Return the height and width in "256" or in "WIDTHxHEIGHT"."""
    match = re.fullmatch(r"([1-9]\d*)(?:[x×]([1-9]\d*))?", text.strip().lower())
    if not match:
        raise ValueError(f"--tile must be a size in pixels, such as 256, or WIDTHxHEIGHT, got {text!r}.")
    return int(match[2] or match[1]), int(match[1])


class TileSource(PixelBoundedSource):
    """The tiles of each image of `grids`, in row-major order.

    A tile has its grid's prompt and metadata, unless `prompt_rows` is given, which the tiles cycle through. `padding`
    is the width of the separators in pixels. If it is None, it is detected for each grid.
    """

    def __init__(
        self, grids: BaseSource, tile_size: Size, prompt_rows: list[PromptRow] | None = None, padding: int | None = None
    ) -> None:
        if padding is not None and padding < 0:
            raise ValueError(f"--tile-padding must be 0 or more pixels, got {padding}.")
        self.name = grids.name
        self._black_is_diverged = isinstance(grids, ImageSet) and grids.black_is_diverged
        self._grids = grids
        self._prompt_rows = prompt_rows
        self._tile_size = tile_size
        self._padding = padding
        self._split_grid_cached = lru_cache(1)(self._split_grid)

        grid_samples = []
        tile_counts = []
        filler_counts = []
        for grid_index in range(grids.size):
            grid = self._split_grid_cached(grid_index)
            grid_samples.append(grid.sample)
            tile_counts.append(len(grid.tiles) - grid.filler_count)
            filler_counts.append(grid.filler_count)

        if prompts := list_prompts(prompt_rows):
            _check_grids_are_readable(grid_samples, len(prompts))
            tile_counts = _fit_tile_counts_to_prompts(tile_counts, filler_counts, len(prompts))
            self.prompts = prompts * (sum(tile_counts) // len(prompts))
        elif grids.has_prompts:
            pairs = zip(grid_samples, tile_counts, strict=True)
            self.prompts = [sample.prompt for sample, tile_count in pairs for _ in range(tile_count)]
            self.classes = grids.classes
        self._start_indices = [0, *accumulate(tile_counts)]
        self.size = self._start_indices[-1]

    def count_pixels(self, index: int) -> int:
        return self._tile_size[0] * self._tile_size[1]

    def draw(self, indices: Sequence[int]) -> Batch:
        samples = []
        images = []
        for index in indices:
            grid_index = bisect_right(self._start_indices, index) - 1
            tile_index = index - self._start_indices[grid_index]
            grid_sample, tiles, _ = self._split_grid_cached(grid_index)
            prompt = self.prompts[index] if self.prompts else None
            rows = self._prompt_rows
            metadata = rows[index % len(rows)].metadata if rows else grid_sample.metadata
            name = f"{grid_sample.label}[{tile_index}]"
            samples.append(Sample(index, prompt, grid_sample.status, name, grid_sample.note, metadata=dict(metadata)))
            tile = tiles[tile_index].clone()  # A view would keep the whole grid in memory.
            if _has_uniform_colour(tile, BLACK, grid_sample):
                tile.zero_()  # This removes compression ringing, so that the tile counts as black.
            images.append(tile)
        return to_batch(images, samples, None, live=False, black_is_diverged=self._black_is_diverged)

    def _split_grid(self, grid_index: int) -> _SplitGrid:
        (batch,) = iterate_batches(self._grids, [grid_index])
        sample = batch.samples[0]
        image = batch.images[0].cpu()
        if sample.status == "unreadable":
            return _SplitGrid(sample, [image], 0)

        height, width = self._tile_size
        layout = _find_layout(image, self._tile_size, self._padding)
        if layout is None:
            padding = "separators of one colour" if self._padding is None else f"a padding of {self._padding} px"
            raise ValueError(
                f"{sample.label} is {image.shape[2]}×{image.shape[1]} px, which is not a grid of {width}×{height} px "
                f"tiles with {padding}. Check --tile and --tile-padding."
            )
        rows = [image[:, top : top + height] for top in layout.row_offsets]
        tiles = [row[:, :, left : left + width] for row in rows for left in layout.column_offsets]
        return _SplitGrid(sample, tiles, _count_filler_tiles(tiles, layout, sample))


def _check_grids_are_readable(grid_samples: list[Sample], prompt_count: int) -> None:
    """Reject an unreadable grid if its unknown tile count could shift the prompts of other tiles."""
    for sample in grid_samples:
        if sample.status == "unreadable" and prompt_count > 1:
            raise ValueError(
                f"Cannot pair tiles with prompts, because the grid {sample.label} is unreadable. {sample.note}"
            )


def _fit_tile_counts_to_prompts(tile_counts: list[int], filler_counts: list[int], prompt_count: int) -> list[int]:
    """Count apparent filler tiles as black samples where needed: a trainer samples only whole prompt lists."""
    if sum(tile_counts) % prompt_count == 0:
        return tile_counts
    fitted_counts = []
    for tile_count, filler_count in zip(tile_counts, filler_counts, strict=True):
        missing_count = -tile_count % prompt_count
        fitted_counts.append(tile_count + missing_count if missing_count <= filler_count else tile_count)
    if sum(fitted_counts) % prompt_count:
        raise ValueError(
            f"The tile count must be a multiple of the prompt count, {prompt_count}, got {sum(fitted_counts)} tiles."
        )
    return fitted_counts


def _count_filler_tiles(tiles: list[Tensor], layout: _GridLayout, grid_sample: Sample) -> int:
    """Count the background tiles with which make_grid completes the last of several rows."""
    if len(layout.row_offsets) == 1:
        return 0
    last_row = tiles[-len(layout.column_offsets) :]
    for filler_count, tile in enumerate(reversed(last_row)):
        if not _has_uniform_colour(tile, layout.background_colour, grid_sample):
            return filler_count
    return 0  # Filler never occupies a whole row, so these tiles are black samples.


def _has_uniform_colour(tile: Tensor, colour: tuple[int, ...], grid_sample: Sample) -> bool:
    """Return whether all of `tile` is `colour`. In a lossy file, adjacent tiles cause ringing at its edges."""
    expected = torch.tensor(colour, dtype=torch.uint8).view(3, 1, 1)
    if get_suffix(grid_sample.label) not in LOSSY_SUFFIXES:
        return bool((tile == expected).all())
    deviations = (_compute_luma(tile) - _compute_luma(expected)).abs()
    margin = min(JPEG_BLOCK_SIZE, min(deviations.shape) // 4)
    interior = deviations[margin:-margin, margin:-margin]
    return bool(deviations.mean() <= MAX_TILE_DEVIATION and interior.mean() <= MAX_TILE_INTERIOR_DEVIATION)


def _compute_luma(pixels: Tensor) -> Tensor:
    """Reduce the first dimension, RGB. JPEG subsamples chroma, so only luma stays uniform along a thin separator."""
    luma = torch.zeros(pixels.shape[1:])
    for channel, weight in zip(pixels, LUMA_WEIGHTS, strict=True):
        luma.add_(channel, alpha=weight)
    return luma.round_()


def _find_layout(grid: Tensor, tile_size: Size, padding: int | None) -> _GridLayout | None:
    """Return None if the (3, H, W) `grid` does not consist of tiles of `tile_size`. A `padding` of None is detected.

    One size often fits both n unpadded tiles and n - 1 padded tiles, and a uniform background resembles a separator.
    But the offset of false separators within a tile varies, so some of them cross the tiles' content.
    """
    candidate_paddings = range(MAX_DETECTED_PADDING + 1) if padding is None else [padding]
    unpadded_layout = None
    padded_layouts = []
    for candidate_padding in candidate_paddings:
        for border in (candidate_padding, 0):
            row_offsets = _compute_offsets(grid.shape[1], tile_size[0], candidate_padding, border)
            column_offsets = _compute_offsets(grid.shape[2], tile_size[1], candidate_padding, border)
            if not (row_offsets and column_offsets):
                continue
            if grid.shape[1:] == (len(row_offsets) * tile_size[0], len(column_offsets) * tile_size[1]):
                unpadded_layout = _GridLayout(row_offsets, column_offsets)
            else:
                padded_layouts.append(_measure_separators(grid, tile_size, row_offsets, column_offsets))

    if padding is not None:
        return _select_most_uniform(padded_layouts) or unpadded_layout
    visible_layouts = [layout for layout in padded_layouts if layout.has_visible_separators()]
    flat_layouts = [layout for layout in padded_layouts if layout.separator_deviation <= MAX_FLAT_SEPARATOR_DEVIATION]
    return _select_most_uniform(visible_layouts) or unpadded_layout or _select_most_uniform(flat_layouts)


def _compute_offsets(length: int, tile_length: int, padding: int, border: int) -> range | None:
    tile_count, remainder = divmod(length - 2 * border + padding, tile_length + padding)
    if tile_count < 1 or remainder:
        return None
    return range(border, length - border, tile_length + padding)


def _select_most_uniform(layouts: list[_GridLayout]) -> _GridLayout | None:
    """Among layouts that differ only by compression noise, select the first, which has torchvision's border."""
    if not layouts:
        return None
    max_deviation = min(layout.separator_deviation for layout in layouts) + 1
    return next(layout for layout in layouts if layout.separator_deviation <= max_deviation)


def _build_separator_mask(length: int, offsets: range, tile_length: int) -> Tensor:
    is_separator = torch.ones(length, dtype=torch.bool)
    for offset in offsets:
        is_separator[offset : offset + tile_length] = False
    return is_separator


def _measure_separators(grid: Tensor, tile_size: Size, row_offsets: range, column_offsets: range) -> _GridLayout:
    is_separator_row = _build_separator_mask(grid.shape[1], row_offsets, tile_size[0])
    is_separator_column = _build_separator_mask(grid.shape[2], column_offsets, tile_size[1])
    separator_pixels = torch.cat([grid[:, is_separator_row].flatten(1), grid[:, :, is_separator_column].flatten(1)], 1)

    deviations = _compute_luma(grid).sub_(_compute_luma(separator_pixels).median()).abs_()
    row_deviations = deviations.mean(1)
    column_deviations = deviations.mean(0)
    separator_deviations = torch.cat([row_deviations[is_separator_row], column_deviations[is_separator_column]])
    row_maxima = row_deviations[~is_separator_row].view(-1, tile_size[0]).amax(1)
    column_maxima = column_deviations[~is_separator_column].view(-1, tile_size[1]).amax(1)
    return _GridLayout(
        row_offsets,
        column_offsets,
        background_colour=tuple(separator_pixels.median(1).values.tolist()),
        separator_deviation=separator_deviations.max().item(),
        tile_deviation=torch.cat([row_maxima, column_maxima]).mean().item(),
    )
