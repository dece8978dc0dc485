"""The scripts in examples/, and the manual's callback for the Hugging Face Trainer."""

import re
from pathlib import Path

import finetune_diffusion
import inpainting_gan
import lightning_gan
import pytest
import stylegan_stream
import torch
import train_gan
from helpers import ROOT, ToyGenerator, get_logged_steps, write_images
from shapes import CLASSES, render_shapes

import ganeval

pytestmark = pytest.mark.slow


def test_gan_example_finds_withheld_shape(monkeypatch):
    monkeypatch.setattr(train_gan, "render_shapes", lambda _: render_shapes(500))
    first_report, last_report = train_gan.train(1200, 600, Path("runs/a")).reports
    assert last_report.top_missing(1)[0].concept == "star"
    assert last_report.scalars["pd/separation"] < first_report.scalars["pd/separation"]


def test_pd_loss_changes_generator(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)  # Otherwise runs on a GPU are not reproducible.
    monkeypatch.setattr(train_gan, "render_shapes", lambda _: render_shapes(40))
    baseline_reports = train_gan.train(8, 4, Path("runs/a")).reports
    guided_reports = train_gan.train(8, 4, Path("runs/b"), pd_weight=1).reports
    assert get_logged_steps("runs/b", "pd/separation") == [4, 8]
    assert guided_reports[0].scalars == baseline_reports[0].scalars  # The loss applies after the first evaluation.
    assert guided_reports[1].scalars["pd/mean"] != baseline_reports[1].scalars["pd/mean"]


def test_inpainting_example_improves_on_its_inputs(monkeypatch):
    monkeypatch.setattr(inpainting_gan, "VALIDATION_COUNT", 16)
    first_report, last_report = inpainting_gan.train(100, 50, Path("runs/a"))
    assert last_report.scalars["reconstruction/perceptual"] < first_report.scalars["reconstruction/perceptual"]
    assert last_report.scalars["reconstruction/psnr"] > last_report.scalars["reconstruction/input_psnr"]
    assert get_logged_steps("runs/a", "reconstruction/ssim") == [50, 100]


def test_lightning_example_keeps_best_checkpoint():
    lightning_gan.main(["--epochs", "2", "--images", "64"])
    assert len(list(Path("runs").rglob("*.ckpt"))) == 1
    assert get_logged_steps("runs/lightning_logs/version_0", "pd/separation") == [2, 4]


def test_stream_example_saves_best_generator():
    stylegan_stream.main(["--steps", "12"])
    assert Path("runs/stylegan/best.safetensors").exists()
    assert get_logged_steps("runs/stylegan", "pd/separation") == [11]


def test_evaluation_does_not_change_lora_example_weights(tiny_pipeline_directory):
    arguments = [
        tiny_pipeline_directory,
        "--steps",
        "3",
        "--samples",
        "4",
        "--sampling-steps",
        "1",
        "--mixed-precision",
        "bf16",
    ]
    actual_weights = finetune_diffusion.main([*arguments, "--every", "2", "--logdir", "evaluated"])
    expected_weights = finetune_diffusion.main([*arguments, "--every", "99", "--logdir", "baseline"])
    torch.testing.assert_close(actual_weights, expected_weights, rtol=0, atol=0)
    assert {tensor.dtype for tensor in actual_weights.values()} == {torch.bfloat16, torch.float32}
    assert get_logged_steps("evaluated/finetune", "pd/separation") == [2]


class TrainerModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.G = ToyGenerator()  # The manual's callback reads this attribute.

    def forward(self, label):
        return {"loss": self.G(torch.randn(len(label), 8), label).mean()}


def test_documented_trainer_callback_keeps_best_checkpoint(real):
    from transformers import Trainer, TrainingArguments

    write_images("data/train", real[:12])
    code_blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text("utf-8"), re.DOTALL)
    (code,) = (block for block in code_blocks if "TrainerCallback" in block)
    code = code.replace("z_shape=128", "z_shape=8").replace("every=500", "every=2, num_samples=8")
    namespace = {"ganeval": ganeval, "classes": CLASSES}
    exec(code, namespace)

    # Step 2 is the only evaluation and therefore the best, so the checkpoint of step 3 must not replace it.
    options = {"save_steps": 3, "save_total_limit": 1, "remove_unused_columns": False}
    arguments = TrainingArguments("out", max_steps=3, report_to=[], use_cpu=True, **options)
    rows = [{"label": index % 5} for index in range(16)]
    callbacks = [namespace["Ganeval"]()]
    Trainer(TrainerModel(), arguments, torch.utils.data.default_collate, rows, callbacks=callbacks).train()
    assert get_logged_steps("out/ganeval", "pd/mean") == [2]
    assert Path("out/checkpoint-2").is_dir()
