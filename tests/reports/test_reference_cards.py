"""The logged images of image-to-image samples."""

import io
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import BrightnessMetric, ConstantDetector, load_events
from PIL import Image
from reference_fixtures import (
    INPUT_COLOUR,
    SAMPLE_COUNT,
    TargetErrorMetric,
    create_image_to_image_report,
    create_image_to_image_source,
)

import ganeval
from ganeval.reports.figures import render_figures, render_gallery_cards
from ganeval.reports.log_writer import LogWriter
from ganeval.reports.trackers import build_summary_group


def has_input_pixels(image):
    distances = np.abs(np.asarray(image).astype(int) - INPUT_COLOUR).max(-1)
    return bool((distances < 20).any())


def test_gallery_labels_columns_and_starts_with_worst_sample(drawn_lines):
    card = render_figures(create_image_to_image_report(input_size=(4, 16)))["error/worst"]
    assert drawn_lines[2:7] == ["input", "output", "target", "heatmap", "#19: 0.27"]
    assert card.image.getpixel((40, 35)) == INPUT_COLOUR
    assert card.image.getpixel((140, 35)) == (0, 50, 0)
    assert card.image.getpixel((240, 35)) == (0, 255, 0)


def test_summary_shows_inputs_without_targets_galleries_or_heatmaps(drawn_lines):
    report = ganeval.evaluate(create_image_to_image_source(has_targets=False), BrightnessMetric())
    summary_group = build_summary_group(report, render_gallery_cards(report), [])
    assert has_input_pixels(summary_group["_summary/5 brightness/worst"].image)
    assert has_input_pixels(summary_group["_summary/6 samples"].image)
    assert "#0: 80.00" in drawn_lines
    assert "target" not in drawn_lines
    assert "heatmap" not in drawn_lines


def test_gallery_keeps_prompts_and_edits(drawn_lines):
    source = create_image_to_image_source(prompts=["a dog"] * SAMPLE_COUNT)
    render_figures(ganeval.evaluate(source, ganeval.ConceptDistance(ConstantDetector())))
    assert drawn_lines[:3] == ["input", "output", "target"]
    assert drawn_lines[4:6] == ["a dog", "insert dog"]


@pytest.mark.parametrize(("options", "is_shown"), [({}, True), ({"include_real_images": False}, False)])
def test_logs_show_inputs_unless_real_images_are_excluded(options, is_shown):
    callback = ganeval.Callback(create_image_to_image_source(), TargetErrorMetric(), every=1, log_dir="logs", **options)
    report = callback(1)
    callback.close()
    events = load_events("logs")
    for tag in ("error/best", "_summary/5 error/worst", "_summary/6 samples"):
        image = Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string))
        assert has_input_pixels(image) == is_shown

    tracker = SimpleNamespace(name="aim", log=Mock(), log_images=Mock())
    LogWriter(None, trackers=[tracker]).write_report(report, 1)
    assert has_input_pixels(tracker.log_images.call_args.args[0]["error/worst"]) == is_shown
