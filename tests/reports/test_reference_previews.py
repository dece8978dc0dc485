"""The previews of inputs and targets, and the option that omits them."""

import base64
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import BrightnessMetric, evaluate_images
from reference_fixtures import (
    INPUT_COLOUR,
    TARGET_COLOUR,
    ImageToImageSource,
    create_image_to_image_report,
    create_solid_image,
)

import ganeval
from ganeval.reports.html import render_report_page, save_comparison
from ganeval.runtime.disk_array import DiskArray


def create_noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def encode_target(report):
    return base64.b64encode(report.samples[0].reference_previews["target"].read()).decode()


def test_other_samples_have_no_input_or_target(real):
    (sample,) = evaluate_images(real[:1], BrightnessMetric()).samples
    assert sample.input is None
    assert sample.target is None
    assert not sample.is_image_to_image


def test_small_input_is_enlarged_without_smoothing():
    input_image = create_noise(3, 8, 4)
    source = ImageToImageSource([create_solid_image((9, 9, 9))], [input_image])
    (sample,) = ganeval.evaluate(source, BrightnessMetric()).samples
    expected = input_image.permute(1, 2, 0).numpy().repeat(4, 0).repeat(4, 1)
    assert np.array_equal(sample.input, expected)
    assert sample.target is None


def test_low_resolution_input_is_stored_losslessly():
    input_image = create_noise(3, 256, 256)
    source = ImageToImageSource([create_solid_image((9, 9, 9), 512, 512)], [input_image])
    (sample,) = ganeval.evaluate(source, BrightnessMetric()).samples
    assert np.array_equal(sample.input, input_image.permute(1, 2, 0))


def test_previews_stay_on_disk_through_saving_and_pickling():
    create_image_to_image_report().save("out")
    ganeval.Report.load("out").save("again")
    sample = pickle.loads(pickle.dumps(ganeval.Report.load("again").samples[3]))
    assert sample.input.getpixel((0, 0)) == INPUT_COLOUR
    assert sample.target.getpixel((0, 0)) == TARGET_COLOUR
    assert sample.is_image_to_image
    assert {type(preview) for preview in sample.reference_previews.values()} == {DiskArray}


def test_evaluation_without_real_images_stores_no_preview():
    report = create_image_to_image_report(include_real_images=False)
    assert not any(sample.reference_previews for sample in report.samples)


@pytest.mark.parametrize("include_real_images", [None, True, False])
def test_only_false_omits_references_from_shared_outputs(include_real_images):
    report = create_image_to_image_report()
    is_included = include_real_images is not False
    report.save("out", include_real_images=include_real_images)
    assert (encode_target(report) in Path("out/report.html").read_text()) == is_included
    assert bool(ganeval.Report.load("out").samples[0].reference_previews) == is_included

    report.include_real_images = include_real_images
    reports = {"a": report, "b": report}
    comparison_path = save_comparison(reports, ganeval.compare_reports(reports), Path("both"))
    assert (encode_target(report) in report._repr_html_()) == is_included
    assert (encode_target(report) in comparison_path.read_text()) == is_included


def test_references_count_towards_page_size_limit():
    images = list(create_noise(40, 3, 96, 96))
    report = ganeval.evaluate(ImageToImageSource(images, images, images), BrightnessMetric())
    assert len(render_report_page(report)) > 4_000_000
    assert len(render_report_page(report, 1_000_000)) < 1_100_000
