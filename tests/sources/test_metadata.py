"""The other columns of a prompt file reach `Sample.metadata` through every source."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_images
from torchvision.utils import make_grid

import ganeval
from ganeval.cli.generation import format_metadata_line
from ganeval.sources.prompt_rows import parse_row
from ganeval.sources.training_runs import TrainingRun

TABLE = "Prompt,Category\na cat,pets\na bus,traffic\n"
EXPECTED = [{"Category": "pets"}, {"Category": "traffic"}]


def load_metadata(source, count=None):
    return [sample.metadata for sample in source.draw(range(count or source.size)).samples]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.csv", ",Prompt, Category ,\n0,a cat, pets ,\n", {"Category": "pets"}),
        ("p.csv", "prompt;tag;tag;id;note\na cat;a;b;007\n", {"tag": "a", "tag.1": "b", "id": "007", "note": ""}),
        ("p.txt", "prompt\tnegative_prompt\na cat\tblurry\n", {"negative_prompt": "blurry"}),
        ("p.txt", "a cat\n", {}),
        ("p.jsonl", '{"text": "a cat", "file": "0.png", "seed": 1, "tags": ["a"]}', {"seed": 1, "tags": ["a"]}),
        ("p.jsonl", '{"tag": "counting", "prompt": "a cat", "include": []}', {"tag": "counting"}),
        ("p.json", '{"0.png": {"caption": "a cat", "label": 3}}', {"label": 3}),
        ("p.toml", '[prompt]\nseed = 1\n[[prompt.subset]]\nprompt = "a cat"', {"seed": 1}),
    ],
)
def test_other_columns_become_metadata(real, name, content, expected):
    Path(name).write_text(content)
    assert load_metadata(ganeval.from_images(real[:1], prompts=name)) == [expected]


def test_every_finite_source_has_metadata(real):
    Path("prompts.csv").write_text(TABLE)
    write_images("images", real[:2])
    shutil.make_archive("images", "zip", "images")
    np.save("images.npy", real[:2].numpy())
    for images in ("images", "images.zip", "images.npy", list(real[:2]), iter(real[:2])):
        assert load_metadata(ganeval.from_images(images, prompts="prompts.csv")) == EXPECTED


def test_source_without_metadata_can_be_sent_to_spawned_process(real):
    source = ganeval.from_images(write_images("images", real[:2]), prompts=["a cat", "a bus"])
    assert load_metadata(pickle.loads(pickle.dumps(source))) == [{}, {}]


def test_sampler_cycles_through_independent_copies(real):
    Path("prompts.csv").write_text(TABLE)
    source = ganeval.from_function(lambda prompts, _: real[: len(prompts)], prompts="prompts.csv")
    load_metadata(source)[0].clear()
    assert load_metadata(source, 4) == EXPECTED * 2


def test_metadata_files_in_subdirectories(real):
    write_images(".", real[:3], ["a/0.png", "a/1.png", "b/0.png"])
    Path("a/metadata.jsonl").write_text('{"prompt": "a cat", "tag": "one"}')
    Path("b/metadata.csv").write_text("file_name,text,tag\n0.png,a bus,two\n")
    assert load_metadata(ganeval.from_images(".")) == [{"tag": "one"}, {"tag": "one"}, {"tag": "two"}]


def test_training_steps_and_tiles_have_metadata(real):
    Path("prompts.csv").write_text(TABLE)
    names = ["step_1_prompt1.png", "step_1_prompt0.png"]
    write_images("run", [*real[:2], make_grid(real[:4], 2, padding=0)], [*names, "grid.png"])
    assert load_metadata(TrainingRun("run", prompts="prompts.csv").create_source(names)) == EXPECTED[::-1]
    tiled_run = TrainingRun("run", prompts="prompts.csv", tile_size=(32, 32), tile_padding=0)
    assert load_metadata(tiled_run.create_source(["grid.png"])) == EXPECTED * 2


@pytest.mark.parametrize(
    ("names", "expected_seeds"),
    [(["0.png", "1.png", "2.png"], ["1", "2", "3"]), (["a bus.png", "a cat_x.png", "a cat_y.png"], ["3", None, None])],
)
def test_repeated_prompt_keeps_only_unambiguous_metadata(real, names, expected_seeds):
    Path("prompts.csv").write_text("prompt,subject,seed\na cat,cat,1\na cat,cat,2\na bus,bus,3\n")
    samples = ganeval.from_images(write_images("images", real[:3], names), prompts="prompts.csv").draw(range(3)).samples
    assert [sample.metadata.get("seed") for sample in samples] == expected_seeds
    assert [f"a {sample.metadata['subject']}" for sample in samples] == [sample.prompt for sample in samples]


@pytest.mark.parametrize("seed", range(50))
def test_written_line_is_read_as_the_same_row(seed):
    other_keys = ["Text", "prompts", "caption", "label", "file_name", "image", "path", "prompt_id", "revised_prompt"]
    indices = torch.randperm(len(other_keys), generator=torch.Generator().manual_seed(seed))[:4]
    row = parse_row({other_keys[index]: f"value {index}" for index in indices} | {"Caption": "a cat"})
    parsed_row = parse_row(json.loads(format_metadata_line("0.png", row)))
    assert parsed_row == row._replace(file_name="0.png")
