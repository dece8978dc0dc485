"""TorchMetric with real torchmetrics metrics."""

import pytest
import torch
from helpers import ToyGenerator, add_noise, create_source, evaluate_images
from torchmetrics.image import FrechetInceptionDistance, KernelInceptionDistance, PeakSignalNoiseRatio, TotalVariation

import ganeval
from ganeval.integrations.torchmetrics import TorchMetric


class PoolingExtractor(torch.nn.Module):
    num_features = 12

    def forward(self, images):
        return torch.nn.functional.adaptive_avg_pool2d(images.float(), 2).flatten(1)


def test_kid_with_too_few_samples_raises_in_callback_constructor(real):
    def create_callback(subset_size):
        metric = TorchMetric(KernelInceptionDistance(PoolingExtractor(), subsets=2, subset_size=subset_size), real)
        return ganeval.Callback(create_source(ToyGenerator()), [metric], every=1, num_samples=64, log_dir="logs")

    with pytest.raises(ValueError, match="subset_size"):
        create_callback(100)
    callback = create_callback(50)
    assert "kid/value" in callback(1).scalars


def test_psnr_receives_images_in_its_data_range(real):
    images = add_noise(real[:8], 40)
    unit_range_report = evaluate_images(images, TorchMetric(PeakSignalNoiseRatio(1.0), real))
    byte_range_report = evaluate_images(images, TorchMetric(PeakSignalNoiseRatio(255.0), real))
    assert unit_range_report.scalars == pytest.approx(byte_range_report.scalars, rel=1e-4)


def test_values_match_torchmetrics(real):
    images = add_noise(real[:60], 40)
    fid = FrechetInceptionDistance(PoolingExtractor())
    metrics = [
        TorchMetric(fid, real),
        TorchMetric(PeakSignalNoiseRatio(1.0), real, name="psnr"),
        TorchMetric(TotalVariation(), name="tv"),
    ]
    scalars = evaluate_images(images, *metrics).scalars
    assert evaluate_images(images, *metrics).scalars == scalars
    assert fid.real_features_num_samples == 0

    fid.update(real, real=True)
    fid.update(images, real=False)
    expected_psnr = PeakSignalNoiseRatio(1.0)(images / 255, real[:60] / 255)
    assert scalars["fid/value"] == pytest.approx(fid.compute().item(), rel=1e-4)
    assert scalars["psnr/value"] == pytest.approx(expected_psnr.item(), rel=1e-4)
    assert scalars["tv/value"] == pytest.approx(TotalVariation()(images / 255).item(), rel=1e-4)


def test_is_best_follows_higher_psnr():
    targets = torch.full((4, 3, 16, 16), 99, dtype=torch.uint8)
    outputs = targets + 40
    source = ganeval.from_function(lambda prompts, _: outputs[: len(prompts)])
    metric = TorchMetric(PeakSignalNoiseRatio(data_range=1.0), real=targets)
    callback = ganeval.Callback(source, [metric], every=1, num_samples=4, log_dir=".")
    best_flags = []
    for step, error in enumerate([40, 5, 60], 1):
        outputs.copy_(targets + error)
        best_flags.append(callback(step).is_best)
    assert best_flags == [True, True, False]


def test_pairwise_metric_scores_each_target_of_mixed_sizes(real):
    targets = [real[0], real[1, :, :20], real[2]]
    images = [add_noise(target, std) for target, std in zip(targets, (10, 60, 30), strict=True)]
    metric = TorchMetric(PeakSignalNoiseRatio(1.0), name="psnr")
    report = ganeval.evaluate(ganeval.from_images(images, targets=targets), metric)

    reference = PeakSignalNoiseRatio(1.0)
    expected = [reference(image / 255, target / 255).item() for image, target in zip(images, targets, strict=True)]
    assert [sample.psnr for sample in report.samples] == pytest.approx(expected, rel=1e-4)
    assert report.scalars["psnr/value"] == pytest.approx(reference.compute().item(), rel=1e-4)
    assert report.worst()[0].index == 1
    with pytest.raises(ValueError, match="requires a source with targets"):
        evaluate_images(images, metric)
