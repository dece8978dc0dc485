import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, add_noise, write_images
from PIL import Image

import ganeval
from ganeval.cli import main

pytestmark = pytest.mark.slow
NAMES = ["a.png", "=b.png", "sub/c.png", "noisy.png", "sub/noisy.png"]
CLEAN_NAMES = sorted(NAMES[:3])


def run_filter(options):
    main(["filter", "samples", *shlex.split(options)])


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file())


def read_decisions():
    with open("kept/decisions.csv", encoding="utf-8-sig", newline="") as file:
        return {row["file"]: row for row in csv.DictReader(file)}


@pytest.fixture(autouse=True)
def _samples(real):
    write_images("samples", [*real[:3], *add_noise(real[3:5], 40)], NAMES)


def test_default_keeps_unflagged_images_and_leaves_input_unchanged():
    Path("samples/broken.png").write_bytes(b"not an image")
    Image.new("RGB", (32, 32)).save("samples/black.png")
    expected_input = {name: Path("samples", name).read_bytes() for name in list_files("samples")}
    run_filter("--out kept")
    assert {name: Path("samples", name).read_bytes() for name in list_files("samples")} == expected_input
    assert list_files("kept") == sorted([*CLEAN_NAMES, "decisions.csv"])
    assert Path("kept/sub/c.png").read_bytes() == expected_input["sub/c.png"]

    decisions = read_decisions()
    assert len(decisions) == 7
    assert decisions["'=b.png"]["decision"] == "kept"  # A spreadsheet must not evaluate the name.
    assert decisions["noisy.png"]["decision"] == "rejected"
    assert decisions["broken.png"]["status"] == "unreadable"
    assert decisions["black.png"]["status"] == "blank"
    expected_score = ganeval.PixelDistance().scores(["samples/noisy.png"])[0]
    assert float(decisions["noisy.png"]["pd"]) == pytest.approx(expected_score, rel=0.05)


@pytest.mark.parametrize(
    ("option", "count"), [("--keep 2", 2), ("--keep 99", 5), ("--max-pd 0.9", 5), ("--max-pd 0", 0)]
)
def test_selection_keeps_lowest_scores(option, count):
    Image.new("RGB", (32, 32)).save("samples/black.png")
    run_filter(f"--out kept {option}")
    rows = sorted((row for row in read_decisions().values() if row["pd"]), key=lambda row: float(row["pd"]))
    assert [row["decision"] for row in rows] == ["kept"] * count + ["rejected"] * (5 - count)
    assert len(list_files("kept")) == count + 1


def test_caption_files_follow_their_images():
    for name in NAMES:
        Path("samples", name).with_suffix(".TXT").write_text(f"caption of {name}")
    run_filter("--out kept --link")
    assert Path("kept/a.png").is_symlink()
    assert not Path("kept/a.TXT").is_symlink()
    assert not Path("kept/noisy.TXT").exists()
    assert sorted(ganeval.from_images("kept").prompts) == [f"caption of {name}" for name in CLEAN_NAMES]


@pytest.mark.parametrize(("path", "option"), [("samples/metadata.jsonl", ""), ("rows.jsonl", "--prompts rows.jsonl")])
def test_prompt_rows_follow_their_images(path, option):
    rows = [{"file_name": name, "text": f"row of {name}", "embedding": [name] * 200} for name in NAMES]
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    run_filter(f"--out kept {option}")
    source = ganeval.from_images("kept")
    assert source.prompts == [f"row of {source.get_file_name(index)}" for index in range(3)]
    written_rows = list(map(json.loads, Path("kept/metadata.jsonl").read_text().splitlines()))
    assert all(row in rows for row in written_rows)


def test_masks_are_written_for_flagged_images():
    Image.open("samples/noisy.png").resize((48, 40), Image.Resampling.NEAREST).save("samples/noisy.jpg", quality=95)
    run_filter("--out kept --masks masks")
    assert list_files("masks") == ["noisy.jpg.png", "noisy.png.png", "sub/noisy.png"]
    assert read_decisions()["sub/noisy.png"]["mask"] == "sub/noisy.png"
    assert Image.open("masks/noisy.jpg.png").size == (48, 40)
    assert np.asarray(Image.open("masks/sub/noisy.png")).max() == 255


def test_real_images_adapt_threshold(real):
    write_images("real", add_noise(real[5:45], 40))
    run_filter("--out kept --real real")
    assert float(read_decisions()["noisy.png"]["pd"]) < 0.15


def test_detector_without_threshold_requires_selection():
    detector_path = ROOT / "tests/format-2/pd.safetensors"
    with pytest.raises(SystemExit, match="must be given"):
        run_filter(f"--out kept --pd {shlex.quote(str(detector_path))}")
    run_filter(f"--out kept --pd {shlex.quote(str(detector_path))} --keep 3")
    assert len(list_files("kept")) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out samples", "--out must be outside DIR"),
        ("--out samples/kept", "--out must be outside DIR"),
        ("--out alias/kept", "--out must be outside DIR"),
        ("--out .", "--out must not contain DIR"),
        ("--out used", "--out must be a new or empty directory"),
        ("--out kept --masks kept/masks", "--masks must be outside --out"),
        ("--out kept --keep 0", "--keep must be a positive integer"),
        ("--out kept --max-pd 5", "max_pd must be in"),
    ],
)
def test_invalid_arguments_write_nothing(options, message):
    Path("alias").symlink_to("samples")
    Path("used").mkdir()
    Path("used/notes.txt").touch()
    expected_paths = set(Path().rglob("*"))
    with pytest.raises(SystemExit, match=message):
        run_filter(options)
    assert set(Path().rglob("*")) == expected_paths
