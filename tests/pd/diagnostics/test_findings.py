import io

import numpy as np
import pytest
import torch
from helpers import add_noise, evaluate_images
from PIL import Image
from shapes import CLASSES, render_shapes
from torch.nn import functional as F
from torchvision.transforms.functional import gaussian_blur

import ganeval
from ganeval.images.conversion import pil_to_tensor
from ganeval.images.transforms import encode_image, tensor_to_pil
from ganeval.pd.diagnostics.findings import diagnose_unexplained_separation
from ganeval.results import Estimate

pytestmark = pytest.mark.slow
IMAGES, LABELS = render_shapes(400, seed=1)
SAMPLES = IMAGES[:64]
IS_IN_TWO_CLASSES = LABELS < 2
CHECKERBOARD = 5 * (-1) ** (torch.arange(32)[:, None] + torch.arange(32))


@pytest.fixture(scope="module")
def metric(real):
    """Only the finding "local flaws" depends on the patch network, so most tests need no pretrained one."""
    return ganeval.PixelDistance(real)


def round_to_uint8(values):
    return values.round().clamp(0, 255).to(torch.uint8)


def apply_jpeg(images, quality):
    files = [io.BytesIO(encode_image(tensor_to_pil(image), "JPEG", quality=quality)) for image in images]
    return torch.stack([pil_to_tensor(Image.open(file)) for file in files])


@pytest.mark.parametrize(
    ("expected_kind", "expected_text", "create_images"),
    [
        ("blur", "blur", lambda: gaussian_blur(SAMPLES, 5, 0.8)),
        ("noise", "grainy", lambda: add_noise(SAMPLES, 8)),
        ("noise", "checkerboard", lambda: round_to_uint8(SAMPLES.float() + CHECKERBOARD)),
        ("colour", "too orange", lambda: round_to_uint8(SAMPLES + torch.tensor([20.0, 0, -20]).view(3, 1, 1))),
        ("compression", "JPEG", lambda: apply_jpeg(SAMPLES, 40)),
        ("range", "levels from", lambda: round_to_uint8(SAMPLES / 2 + 127.5)),
        ("range", "0 or 255", lambda: round_to_uint8(SAMPLES * 2.0 - 150)),
        ("repeats", "6 distinct images", lambda: add_noise(SAMPLES[torch.arange(64) % 6], 1)),
    ],
)
def test_injected_defect_is_first_finding(metric, expected_kind, expected_text, create_images):
    first_finding, *other_findings = evaluate_images(create_images(), metric).findings
    assert first_finding.kind == expected_kind
    assert expected_text in first_finding.text
    assert first_finding.samples
    assert set(first_finding.samples) <= set(range(64))
    for finding in other_findings:
        if finding.kind in ("low variety", "dropped modes"):
            assert expected_kind in finding.text


def test_good_generator_gets_no_findings_in_long_run(real):
    metric = ganeval.PixelDistance(real)
    for seed in range(2, 14):
        assert evaluate_images(add_noise(render_shapes(96, seed)[0], 1), metric).findings == []


def test_size_mismatch_gives_no_findings(real):
    enlarged_real = round_to_uint8(F.interpolate(real.float(), scale_factor=2, mode="bicubic"))
    assert evaluate_images(SAMPLES, ganeval.PixelDistance(enlarged_real)).findings == []


def test_dropped_class_is_shown_by_real_images_without_labels(metric):
    report = evaluate_images(IMAGES[IS_IN_TWO_CLASSES], metric)
    (finding,) = (finding for finding in report.findings if finding.kind == "dropped modes")
    pictures = report.pictures[finding.pictures]
    assert len(pictures) >= 8
    assert pictures[0].image.size == (32, 32)
    assert "of real images" in pictures[0].caption

    report.save("out", include_real_images=True)
    loaded_report = ganeval.Report.load("out")
    assert loaded_report == report
    assert np.array_equal(loaded_report.pictures["pd/dropped"][5].image, pictures[5].image)


def test_unrequested_classes_are_not_dropped_modes(labelled):
    prompts = [CLASSES[label] for label in LABELS[IS_IN_TWO_CLASSES]]
    report = evaluate_images(IMAGES[IS_IN_TWO_CLASSES], ganeval.PixelDistance(labelled), prompts=prompts)
    assert report.findings == []


def test_imperceptible_changes_separate_less_than_dropped_classes(metric):
    def measure_separation(images):
        return evaluate_images(images, metric).scalars["pd/separation"]

    dropped_class_separation = measure_separation(IMAGES[IS_IN_TWO_CLASSES])
    assert measure_separation(add_noise(IMAGES[:160], 2)) < dropped_class_separation
    assert measure_separation(apply_jpeg(IMAGES[:160], 75)) < dropped_class_separation


@pytest.fixture(scope="module")
def photo_crops(photo):
    corners = np.random.default_rng(0).integers(0, 300, (68, 2)).tolist()
    return torch.stack([pil_to_tensor(photo.crop((x, y, x + 192, y + 192)).reduce(2)) for x, y in corners])


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("factor", [4, 8])
def test_enlarged_images_have_low_effective_resolution(photo_crops, mode, factor):
    small_images = F.avg_pool2d(photo_crops[:28].float(), factor)
    images = round_to_uint8(F.interpolate(small_images, scale_factor=factor, mode=mode))
    report = evaluate_images(images, ganeval.PixelDistance(photo_crops[28:]))
    (finding,) = (finding for finding in report.findings if finding.kind == "blur")
    assert f"enlarged images of {96 // factor} px or less" in finding.text


def test_large_separation_without_cause_is_reported():
    indices = torch.arange(3)
    scores = torch.tensor([0.1, 0.3, 0.2])
    assert diagnose_unexplained_separation(Estimate(4.2, 3.5, 4.9), indices, scores).findings == []
    (finding,) = diagnose_unexplained_separation(Estimate(9.0, 7.0, 11.0), indices, scores).findings
    assert finding.kind == "unexplained difference"
    assert finding.samples == [1, 2, 0]


@pytest.mark.parametrize(
    ("prompt", "real_prompt", "has_same_content"),
    [
        ("sports car", None, True),
        ("an orange shape at sunset", "an orange shape at sunset", True),
        ("an orange shape at sunset", None, False),
    ],
)
def test_colour_is_not_compared_with_unrelated_real_images(real, prompt, real_prompt, has_same_content):
    images = round_to_uint8(SAMPLES + torch.tensor([20.0, 0, -20]).view(3, 1, 1))
    real_source = ganeval.from_images(real, prompts=real_prompt and [real_prompt] * len(real))
    report = evaluate_images(images, ganeval.PixelDistance(real_source), prompts=[prompt] * len(images))
    assert ("colour" in [finding.kind for finding in report.findings]) == has_same_content
    assert ("separation" in report.summary) == has_same_content

    clean_report = evaluate_images(SAMPLES, ganeval.PixelDistance(real_source), prompts=[prompt] * len(images))
    comparison = ganeval.compare_reports({"tinted": report, "clean": clean_report})
    assert ("Distance from the real images" in comparison.summary) == has_same_content


def test_summary_rates_samples_and_names_first_finding(metric, real):
    assert evaluate_images(SAMPLES, metric).summary.startswith("The samples are not measurably different from the real")
    assert "Fix first: noise." in evaluate_images(add_noise(SAMPLES, 8), metric).summary
    assert evaluate_images(real[:64], metric).summary.startswith("The samples copy real images")
    assert "Faults were not diagnosed" in evaluate_images(SAMPLES[:8], metric).summary

    summary_without_real_images = evaluate_images(SAMPLES, ganeval.PixelDistance()).summary
    assert summary_without_real_images.startswith("PD flags")
    assert "Faults were not diagnosed" in summary_without_real_images
