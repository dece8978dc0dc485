"""Splitting grid images into tiles."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.utils import make_grid

from ganeval.images.conversion import BLACK_NOTE
from ganeval.images.transforms import tensor_to_pil
from ganeval.sources.grids import TileSource
from ganeval.sources.image_sets import ImageSet
from ganeval.sources.prompt_rows import create_rows


def create_tiles(count, margin=0, background=0):
    """Return 32 px tiles of noise, inside a uniform margin."""
    tiles = torch.full((count, 3, 32, 32), background, dtype=torch.uint8)
    content = tiles[..., margin : 32 - margin, margin : 32 - margin]
    content.random_(256, generator=torch.Generator().manual_seed(0))
    return tiles


def split_grid(grid, name="grid.png", black_is_diverged=False, tile_size=(32, 32), **options):
    tensor_to_pil(grid).save(name)
    source = TileSource(ImageSet([name], None, None, black_is_diverged=black_is_diverged), tile_size, **options)
    return source.draw(range(source.size))


# 15 columns with padding 2, and 7 with padding 4, have the size of 16 and of 8 unpadded columns.
LAYOUTS = [(12, 4, 0), (12, 4, 2), (6, 6, 5), (225, 15, 2), (256, 16, 0), (49, 7, 4), (64, 8, 0), (4, 2, 0), (10, 4, 2)]


@pytest.mark.parametrize(("count", "column_count", "padding"), [*LAYOUTS, (1024, 32, 0), (1, 1, 0)])
@pytest.mark.parametrize(("margin", "background"), [(0, 0), (8, 0), (13, 0), (8, 255)])
def test_grid_is_split_into_its_tiles(count, column_count, padding, margin, background):
    tiles = create_tiles(count, margin, background)
    batch = split_grid(make_grid(tiles, column_count, padding, pad_value=background))
    assert torch.equal(torch.stack(batch.images), tiles)


@pytest.mark.parametrize(("count", "column_count", "padding"), LAYOUTS)
@pytest.mark.parametrize(("margin", "background"), [(0, 0), (8, 0), (8, 255)])
def test_jpeg_grid_is_split_at_the_same_offsets(count, column_count, padding, margin, background):
    tiles = create_tiles(count, margin, background)[:, :1].expand(-1, 3, -1, -1)
    batch = split_grid(make_grid(tiles, column_count, padding, pad_value=background), "grid.jpg")
    assert len(batch) == count
    assert (torch.stack(batch.images).float() - tiles).abs().mean() < 10


def test_separators_without_border_are_detected():
    tiles = create_tiles(12)
    batch = split_grid(make_grid(tiles, 4, 6, pad_value=90)[:, 6:-6, 6:-6])
    assert torch.equal(torch.stack(batch.images), tiles)


def test_wrong_tile_size_is_rejected():
    with pytest.raises(ValueError, match="not a grid of 300×300"):
        split_grid(make_grid(create_tiles(12), 4), tile_size=(300, 300))
    with pytest.raises(ValueError, match="not a grid of 30×30"):
        split_grid(make_grid(create_tiles(16), 4, 0)[:, :125, :125], tile_size=(30, 30))


def test_explicit_padding_overrides_detection():
    tiles = create_tiles(49)
    assert len(split_grid(make_grid(tiles, 7, 4), padding=0)) == 64
    assert len(split_grid(make_grid(create_tiles(64), 8, 0), padding=4)) == 49
    assert torch.equal(torch.stack(split_grid(make_grid(tiles, 7, 20), padding=20).images), tiles)
    with pytest.raises(ValueError, match="padding of 3 px"):
        split_grid(make_grid(tiles, 7, 4), padding=3)


@pytest.mark.parametrize("name", ["grid.png", "grid.jpg"])
@pytest.mark.parametrize(
    ("count", "column_count", "black_indices"),
    [(10, 4, [2]), (4, 4, [3]), (12, 4, [7, 8, 9, 10, 11]), (12, 4, list(range(12)))],
)
def test_black_tiles_other_than_filler_are_diverged(real, name, count, column_count, black_indices):
    tiles = real[:count].clone()
    tiles[black_indices] = 0
    batch = split_grid(make_grid(tiles, column_count), name, black_is_diverged=True)
    diverged = batch.filter_by_status("diverged").samples
    assert len(batch) == count
    assert [sample.index for sample in diverged] == black_indices
    assert {sample.note for sample in diverged} == {BLACK_NOTE}


def test_black_tile_is_blank_by_default():
    tiles = create_tiles(4)
    tiles[1] = 0
    assert [sample.status for sample in split_grid(make_grid(tiles, 2)).samples] == ["ok", "blank", "ok", "ok"]


def test_prompt_count_distinguishes_black_sample_from_filler():
    tiles = create_tiles(5)
    tiles[4] = 0
    batch = split_grid(make_grid(tiles, 3), black_is_diverged=True, prompt_rows=create_rows("abcde"))
    assert [sample.prompt for sample in batch.samples] == list("abcde")
    assert batch.samples[4].status == "diverged"


def test_tile_count_must_be_multiple_of_prompt_count():
    with pytest.raises(ValueError, match="prompt count, 3, got 4 tiles"):
        split_grid(make_grid(create_tiles(4), 2), prompt_rows=create_rows("abc"))


def test_unreadable_grid_does_not_shift_prompts():
    names = ["0.png", "1.png", "2.png"]
    Path("0.png").write_bytes(b"damaged")
    tensor_to_pil(make_grid(create_tiles(4), 2)).save("1.png")
    Path("2.png").write_bytes(b"damaged")
    assert TileSource(ImageSet(names, None, None), (32, 32)).size == 6
    with pytest.raises(ValueError, match=r"0\.png is unreadable"):
        TileSource(ImageSet(names, None, None), (32, 32), prompt_rows=create_rows("ab"))


def test_random_layouts_are_recovered(real):
    rng = np.random.default_rng(0)
    for _ in range(40):
        tiles = real[: rng.integers(2, 70)]
        grid = make_grid(tiles, int(rng.integers(1, 9)), int(rng.integers(0, 17)))
        assert torch.equal(torch.stack(split_grid(grid).images), tiles)
