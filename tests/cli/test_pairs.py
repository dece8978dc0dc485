"""--inputs and --targets."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from helpers import add_noise, write_images

import ganeval
from ganeval.cli import main

OPTIONS = "--metrics reconstruction --json"


@pytest.fixture
def run_json(capsys):
    """A function that runs a command line, and returns the JSON values that it prints."""

    def run_command(command_line):
        capsys.readouterr()
        main(shlex.split(f"{command_line} {OPTIONS}"))
        output = capsys.readouterr().out
        return list(map(json.loads, output.splitlines() if "--by-step" in command_line else [output]))

    return run_command


def test_score_matches_python_api(real, run_json):
    outputs = add_noise(real[:2], 20)
    write_images("outputs", outputs)
    write_images("pairs", torch.cat([real[:2], real[2:4]], 3))
    (summary,) = run_json("score outputs --inputs pairs --side-by-side BtoA --luma --crop-border 2")
    metric = ganeval.ReconstructionError(luma=True, crop_border=2)
    expected = ganeval.evaluate(ganeval.from_images(outputs, targets=real[:2]), metric).scalars
    assert summary["scalars"]["reconstruction/psnr"] == pytest.approx(expected["reconstruction/psnr"])


@pytest.mark.parametrize(
    ("output_name", "target_name", "target_directory"),
    [
        ("{stem}/{stem}_{step}.png", "high/{stem}.png", "run/high"),
        ("step_{step}/{stem}.png", "high/{stem}.png", "run/high"),
        ("epoch{step}_{stem}_fake_B.png", "epoch{step}_{stem}_real_B.png", "run"),
    ],
)
def test_by_step_pairs_each_step(real, run_json, output_name, target_name, target_directory):
    for step, std in ((100, 60), (200, 5)):
        for pattern, images in ((output_name, add_noise(real[:2], std)), (target_name, real[:2])):
            write_images("run", images, [pattern.format(stem=stem, step=step) for stem in ("0801", "0802")])
    first, second = run_json(f"score run --by-step --targets {target_directory}")
    assert [(line["step"], line["samples"]) for line in (first, second)] == [(100, 2), (200, 2)]
    assert second["scalars"]["reconstruction/psnr"] > first["scalars"]["reconstruction/psnr"] + 10


def test_generate_names_outputs_by_stem_and_detects_changed_inputs(real, run_json, tiny_pipeline_directory, capsys):
    write_images("low", real[:2], ["cat.jpg", "dog.png"])
    write_images("high", real[2:4], ["cat.png", "dog.png"])
    Path("prompts.txt").write_text("a photo\n")
    command = f"generate {tiny_pipeline_directory} --inputs low --targets high --prompts prompts.txt --out out"
    command += " --steps 2 --strength 0.5"
    assert run_json(command)[0]["samples"] == 2
    (generated,) = run_json(f"{command} --num-samples 3")
    (scored,) = run_json("score out --targets high")
    assert Path("out/repeat-1/cat.png").exists()
    assert scored["scalars"]["reconstruction/psnr"] == pytest.approx(generated["scalars"]["reconstruction/psnr"])

    write_images("low", real[5:6], ["dog.png"])
    with pytest.raises(SystemExit) as error:
        run_json(command)
    assert "different settings (inputs)" in f"{error.value}{capsys.readouterr().err}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--metrics reconstruction", "--targets DIR is required"),
        ("--luma", "require --targets"),
        ("--side-by-side AtoB", "requires --inputs"),
        ("--targets high", "stem of 1.png"),
    ],
)
def test_invalid_options_exit_with_message(real, capsys, options, message):
    write_images("outputs", real[:2])
    write_images("high", real[:1])
    with pytest.raises(SystemExit) as error:
        main(shlex.split(f"score outputs {options}"))
    assert message in f"{error.value}{capsys.readouterr().err}"
