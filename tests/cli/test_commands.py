"""The command line's subcommands, output and error messages."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from helpers import BrightnessMetric, add_noise, create_tiny_pipeline, get_logged_steps, run_python, write_images
from shapes import CLASSES

import ganeval
from ganeval.cli import commands, generation, main


@pytest.fixture
def run_cli(capsys):
    """A function that runs a command line, and returns its stdout."""

    def run_command(command_line):
        capsys.readouterr()
        main(shlex.split(command_line))
        return capsys.readouterr().out

    return run_command


@pytest.mark.slow
def test_score_with_default_detector(photo, run_cli):
    Path("samples").mkdir()
    photo.save("samples/a.jpg")
    photo.point(lambda _: 0).save("samples/b.png")
    Path("samples/metadata.jsonl").write_text(
        '{"file_name": "a.jpg", "text": "a woman with a dog"}\n{"file_name": "b.png", "text": "a cat"}\n'
    )
    stdout = run_cli("score samples --out out --logdir logs")
    assert "Scored 1 of 2" in stdout
    assert "dog" in stdout.split("Top missing")[1]
    assert "cat" not in stdout
    assert ganeval.Report.load("out").top_missing()[0].concept == "dog"
    assert get_logged_steps("logs", "csed/mean") == [0]


@pytest.mark.slow
def test_score_without_real_images_or_prompts_runs_pd(real, run_cli):
    write_images("samples", [*real[:3], *add_noise(real[3:4], 40)])
    run_cli("score samples --out out")
    report = ganeval.Report.load("out")
    assert report.metrics == ["pd"]
    assert [sample.flagged for sample in report.samples] == [False, False, False, True]
    assert report.samples[3].heatmap.shape == (32, 32)


@pytest.mark.slow
def test_generate_scores_pd_without_real_images(tiny_pipeline_directory, run_cli):
    Path("prompts.txt").write_text("a cat\na dog\n")
    options = "--prompts prompts.txt --out out --steps 2 --score --metrics pd"
    run_cli(f"generate {shlex.quote(tiny_pipeline_directory)} {options}")
    assert all(0 < sample.pd < 1 for sample in ganeval.Report.load("out/report").samples)


@pytest.mark.slow
def test_train_pd_score_and_compare(real, run_cli):
    names = [f"{CLASSES[index % 5]}/{index}.png" for index in range(40)]
    write_images("real", real[:40], names)
    write_images("noisy", add_noise(real[40:80], 30), names)
    write_images("clean", real[40:80], names)

    assert "pixel AUROC" in run_cli("train-pd --real real --generated noisy --steps 2")
    assert "after 3 steps" in run_cli("train-pd --real real --generated noisy --steps 3")
    scalars = json.loads(run_cli("score clean --pd pd.safetensors --json"))["scalars"]
    assert "pd/mean" in scalars
    assert "pd/separation" not in scalars

    options = "--real real --pd pd.safetensors --detector classifier"
    run_cli(f"score clean {options} --out clean-report")
    findings = json.loads(run_cli(f"score noisy {options} --out noisy-report --json"))["findings"]
    assert list(findings[0]) == ["kind", "text", "samples", "pictures", "disqualifies", "show_heatmaps"]

    tables = json.loads(run_cli("compare noisy-report clean-report --json"))
    (differences,) = (table for table in tables if table["title"] == "Differences from noisy-report")
    assert list(differences) == ["title", "columns", "rows", "note", "detail", "percentages", "leads_to"]
    assert differences["rows"][0][-1] == "better"
    assert "mean CSED" in run_cli("compare noisy-report clean-report")


@pytest.mark.slow
def test_generate_resumes_and_never_overwrites(tiny_pipeline_directory, real, run_cli):
    Path("prompts.txt").write_text("../a cat\n<b>a dog</b>\n")
    options = "--prompts prompts.txt --out out --steps 1 --num-samples 4 --batch-size 1"
    command = f"generate {shlex.quote(tiny_pipeline_directory)} {options}"
    run_cli(command)
    kept_path = Path("out/000000.png")
    deleted_path = Path("out/000002.png")
    expected_modification_time = kept_path.stat().st_mtime_ns
    expected_bytes = deleted_path.read_bytes()
    deleted_path.unlink()

    write_images("real", real[:12])
    output = json.loads(run_cli(f"{command} --real real --metrics pd --json"))
    assert output["samples"] == 4
    assert deleted_path.read_bytes() == expected_bytes
    assert kept_path.stat().st_mtime_ns == expected_modification_time
    assert ganeval.from_images("out").prompts == ["../a cat", "<b>a dog</b>"] * 2

    with pytest.raises(SystemExit, match=r"different settings \(seed\)"):
        run_cli(f"{command} --seed 1")
    with pytest.raises(SystemExit, match="contains other files"):
        run_cli(f"{command} --out real")


@pytest.mark.slow
def test_generate_carries_metadata_and_updates_it_on_resumption(tiny_pipeline_directory, run_cli):
    command = f"generate {shlex.quote(tiny_pipeline_directory)} --prompts prompts.csv --out out --steps 1"
    Path("prompts.csv").write_text("prompt\na cat\na bus\n")
    run_cli(command)
    Path("prompts.csv").write_text("prompt,category\na cat,pets\na bus,traffic\n")
    run_cli(f"{command} --metrics pd")
    expected = [{"category": "pets"}, {"category": "traffic"}]
    assert [sample.metadata for sample in ganeval.Report.load("out/report").samples] == expected
    assert [sample.metadata for sample in ganeval.from_images("out").draw([0, 1]).samples] == expected


def test_generate_resumes_only_with_same_scheduler(tiny_pipeline_directory, run_cli):
    Path("prompts.txt").write_text("a cat\n")
    command = f"generate {shlex.quote(tiny_pipeline_directory)} --prompts prompts.txt --steps 2"
    run_cli(f"{command} --out default")
    run_cli(f"{command} --out out --scheduler euler-a")
    assert Path("out/000000.png").read_bytes() != Path("default/000000.png").read_bytes()
    assert "2 images" in run_cli(f"{command} --out out --scheduler 'Euler a' --num-samples 2")
    for options in ("--out out --scheduler euler", "--out out", "--out default --scheduler euler"):
        with pytest.raises(SystemExit, match=r"different settings \(scheduler\)"):
            run_cli(f"{command} {options}")


def test_generate_records_diverged_status_in_file(run_cli):
    pipeline = create_tiny_pipeline()
    pipeline.unet.conv_out.bias.data.fill_(torch.nan)
    pipeline.save_pretrained("model")
    Path("prompts.txt").write_text("a cat")
    run_cli("generate model --prompts prompts.txt --out out --steps 1")
    assert ganeval.from_images("out").draw([0]).samples[0].status == "diverged"


def test_generate_rejects_directory_that_is_not_shared(monkeypatch):
    monkeypatch.setattr(generation, "VISIBILITY_TIMEOUT_SECONDS", 0)
    with pytest.raises(OSError, match="all processes share"):
        generation.check_directory_is_shared(Path("local"))


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("score absent", "absent"),
        ("score absent --by-step", "requires an existing directory, got absent"),
        ("score images --metrics features", "--real DIR is required for --metrics features"),
        ("compare images images", "no report at"),
    ],
)
def test_usage_error_exits_with_one_line(real, run_cli, command_line, message):
    write_images("images", real[:2])
    with pytest.raises(SystemExit, match=f"^ganeval: .*{message}.*$"):
        run_cli(command_line)


def test_help_and_text_comparison_import_no_heavy_library():
    code = """
import sys, ganeval, ganeval.cli
ganeval.cli.arguments.build_parser().format_help()
assert ganeval.ConceptDistance().compare(["cat"], "a dog").missing == ["dog"]
print(sorted({"torch", "numpy", "nltk", "transformers", "PIL"} & set(sys.modules)))
"""
    assert run_python("-c", code).stdout == "[]\n"


@pytest.mark.slow
def test_downloaded_models_suffice_offline(real, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", "models")
    assert "HF_HUB_OFFLINE" in run_python("-m", "ganeval", "download", "--metrics", "pd").stdout
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_images("real", real[:4])
    assert "pd/mean" in run_python("-m", "ganeval", "score", "real", "--real", "real").stdout


@pytest.mark.parametrize(
    ("flag", "expected"), [("", None), ("--include-real-images", True), ("--no-include-real-images", False)]
)
def test_real_image_flags_reach_saved_report(real, run_cli, monkeypatch, flag, expected):
    saved_values = []
    monkeypatch.setattr(commands, "create_metrics", lambda *_: [BrightnessMetric()])
    monkeypatch.setattr(ganeval.Report, "save", lambda report, _: saved_values.append(report.include_real_images))
    write_images("samples", real[:2])
    run_cli(f"score samples --out out {flag}")
    assert saved_values == [expected]
