import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch import nn

import ganeval

pytestmark = pytest.mark.slow


class OffsetGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        return (inputs + self.offset).clamp(-1, 1)


def evaluate_pairs(outputs, targets, **options):
    source = ganeval.from_images(outputs, targets=targets, value_range=(0, 255))
    return ganeval.evaluate(source, [ganeval.ReconstructionError(**options)])


def create_callback(generator, targets, metrics, **options):
    images = targets.to(torch.uint8)
    source = ganeval.from_generator(generator, inputs=images, targets=images, value_range=(-1, 1))
    return ganeval.Callback(source, metrics, every=1, log_dir="logs", on_error="raise", **options)


def test_heatmap_locates_error_and_its_mean_square_is_score(targets):
    outputs = targets[:4].clone()
    outputs[1, :, 4:14, 16:28] = 255 * torch.rand(3, 10, 12)
    report = evaluate_pairs(outputs, targets[:4])
    (sample,) = report.worst("reconstruction", 1)
    assert sample.index == 1
    assert sample.heatmap[4:14, 16:28].mean() > 3 * sample.heatmap[20:].mean()
    assert np.square(sample.heatmap).mean() == pytest.approx(sample.perceptual, abs=1e-3)
    assert report.samples[0].perceptual == 0
    assert report.scalars["reconstruction/ssim"] == pytest.approx(np.mean([item.ssim for item in report.samples]))

    report.save("out")
    assert ganeval.Report.load("out") == report


def test_large_images_of_mixed_sizes_are_not_shrunk_for_psnr():
    targets = [torch.full((3, *size), 100.0) for size in ((1100, 1200), (40, 24))]
    outputs = [target + 10 * (-1) ** torch.arange(target.shape[2]) for target in targets]  # Shrinking would cancel it.
    samples = evaluate_pairs(outputs, targets).samples
    assert [sample.psnr for sample in samples] == pytest.approx([20 * np.log10(25.5)] * 2, abs=1e-3)
    assert samples[0].heatmap.shape == (1100, 1200)


def test_is_best_follows_it_even_after_another_metric(targets):
    generator = OffsetGenerator()
    metrics = [ganeval.PixelDistance(targets[16:].to(torch.uint8)), ganeval.ReconstructionError()]
    callback = create_callback(generator, targets[:16], metrics)
    reports = []
    for step, offset in enumerate([0.4, 0.1, 0.2], 1):
        generator.offset.data.fill_(offset)
        reports.append(callback(step))
    assert reports[0].headline == "reconstruction/perceptual"
    assert [report.is_best for report in reports] == [True, True, False]


def test_best_score_survives_resume(targets):
    generator = OffsetGenerator()
    generator.offset.data.fill_(0.1)
    accelerator = Accelerator(cpu=True)
    assert create_callback(generator, targets[:8], [ganeval.ReconstructionError()], accelerator=accelerator)(1).is_best
    accelerator.save_state("checkpoint")

    accelerator = Accelerator(cpu=True)
    callback = create_callback(generator, targets[:8], [ganeval.ReconstructionError()], accelerator=accelerator)
    accelerator.load_state("checkpoint")
    generator.offset.data.fill_(0.2)
    assert not callback(2).is_best


def test_diverged_outputs_score_worst(targets):
    generator = OffsetGenerator()
    callback = create_callback(generator, targets[:4], [ganeval.ReconstructionError()])
    generator.offset.data.fill_(torch.nan)
    report = callback(1)
    assert report.scalars["reconstruction/perceptual"] == 1
    assert report.scalars["reconstruction/psnr"] == 0
    assert [finding.kind for finding in report.findings] == ["diverged"]


def test_source_without_targets_is_rejected(real):
    with pytest.raises(ValueError, match="Pass targets="):
        ganeval.evaluate(ganeval.from_images(real[:2]), [ganeval.ReconstructionError()])


@pytest.mark.parametrize(("crop_border", "message"), [(-1, "crop_border must be"), (11, "at least 33")])
def test_invalid_border_is_rejected(targets, crop_border, message):
    with pytest.raises(ValueError, match=message):
        evaluate_pairs(targets[:2], targets[:2], crop_border=crop_border)


def test_reports_compare_only_on_same_targets(targets):
    def evaluate_noisy_outputs(images, noise_std):
        return evaluate_pairs((images + noise_std * torch.randn_like(images)).clamp(0, 255), images)

    report = evaluate_noisy_outputs(targets[:10], 2)
    comparison = ganeval.compare_reports({"clean": report, "noisy": evaluate_noisy_outputs(targets[:10], 9)})
    assert comparison.summary.startswith("clean is better than noisy on “Perceptual distance”")
    with pytest.raises(ValueError, match="targets"):
        ganeval.compare_reports({"first": report, "second": evaluate_noisy_outputs(targets[10:20], 2)})
