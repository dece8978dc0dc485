"""Pairing images with rows that have a file name."""

import json
import shutil
import unicodedata
from pathlib import Path

import pytest
from image_fixtures import map_names_to_prompts, write_image_files

import ganeval
from ganeval.sources.pairing import pair_rows
from ganeval.sources.prompt_rows import PromptList, PromptRow


def test_metadata_is_paired_by_file_name():
    write_image_files("set", ["a/1.png", "b/1.png", "b/2.png"])
    Path("set/Metadata.csv").write_text("File Name,Text\nB\\1.PNG,second\ndeleted/2.png,unused\na/1.png,first\n")
    with pytest.warns(UserWarning, match="1 images have no prompt"):
        source = ganeval.from_images("set")
    assert map_names_to_prompts(source) == {"a/1.png": "first", "b/1.png": "second", "b/2.png": None}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1.png,x", "could be"),
        ("a/1.png,x\na/1.png,y", "different prompts"),
        ("9.png,x", "names no image"),
        ("a/001.png,x", "names no image"),
    ],
)
def test_ambiguous_or_unmatched_rows_are_rejected(rows, message):
    write_image_files("set", ["a/1.png", "b/1.png"])
    Path("set/metadata.csv").write_text(f"file_name,text\n{rows}\n")
    with pytest.raises(ValueError, match=message):
        ganeval.from_images("set")


def test_strictest_match_takes_precedence():
    rows = [PromptRow("1", "stem"), PromptRow("1.png", "exact"), PromptRow("01", "number")]
    assert pair_rows(Path(), ["1.png"], PromptList(rows, "rows")) == [rows[1]]


def test_coco_captions_are_paired_by_image_id():
    write_image_files("set", ["000000000002.jpg", "COCO_val2014_000000000001.jpg"])
    annotations = [{"image_id": 1, "caption": "a cat"}, {"image_id": 2, "caption": "a dog"}]
    Path("captions.json").write_text(json.dumps({"annotations": annotations}))
    assert ganeval.from_images("set", prompts="captions.json").prompts == ["a dog", "a cat"]


def test_zip_members_are_paired_by_file_name():
    write_image_files("set", ["1.png", "2.png"])
    Path("prompts.csv").write_text("file_name,prompt\n2.png,a dog\n1.png,a cat\n")
    zip_path = shutil.make_archive("set", "zip", "set")
    assert ganeval.from_images(zip_path, prompts="prompts.csv").prompts == ["a cat", "a dog"]


@pytest.mark.parametrize(("image_prefix", "row_prefix"), [("", "/data/outputs/"), ("outputs/", "")])
def test_partial_paths_with_equal_file_names_are_paired(image_prefix, row_prefix):
    # At this count, comparing each row with every image of the same file name would take minutes.
    prompts = [str(index) for index in range(5000)]
    names = [f"{image_prefix}{prompt}/samples/0.png" for prompt in prompts]
    rows = [PromptRow(f"{row_prefix}{prompt}/samples/0.png", prompt) for prompt in reversed(prompts)]
    assert pair_rows(Path(), names, PromptList(rows, "rows")) == rows[::-1]


@pytest.mark.parametrize(("image_form", "text_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_names_match_under_unicode_normalisation(image_form, text_form):
    write_image_files("samples", [unicodedata.normalize(image_form, "été/café.png")])
    stem = unicodedata.normalize(text_form, "café")
    Path("prompts.csv").write_text(unicodedata.normalize(text_form, "file,prompt\nété/café.png,a dog\n"), "utf-8")
    next(Path("samples").iterdir()).joinpath(f"{stem}.txt").write_text("a cat")
    assert ganeval.from_images("samples", prompts="prompts.csv").prompts == ["a dog"]
    assert ganeval.from_images("samples").prompts == ["a cat"]


def test_row_of_missing_file_does_not_match_image_in_parent_directory():
    write_image_files("set", ["1.png", "val/2.png"])
    Path("set/val/metadata.csv").write_text("file_name,text\n1.png,a dog\n2.png,a cat\n")
    with pytest.warns(UserWarning, match="1 images have no prompt"):
        assert ganeval.from_images("set").prompts == [None, "a cat"]
