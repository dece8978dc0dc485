"""Inputs and targets on the HTML pages, in a real browser."""

from pathlib import Path

import pytest
from helpers import BrightnessMetric
from page_fixtures import LAPTOP_VIEWPORT, PHONE_VIEWPORT, write_report_page
from playwright.sync_api import expect
from reference_fixtures import (
    SAMPLE_COUNT,
    ImageToImageSource,
    TargetErrorMetric,
    create_image_to_image_report,
    create_image_to_image_source,
    create_solid_image,
)

import ganeval
from ganeval.reports.html import save_comparison

pytestmark = pytest.mark.slow


def get_captions(locator):
    return locator.locator("figcaption:visible").all_inner_texts()


def write_comparison(**tuned_options):
    reports = {"base": create_image_to_image_report(), "tuned": create_image_to_image_report(-1, **tuned_options)}
    return save_comparison(reports, ganeval.compare_reports(reports), Path("out"))


@pytest.mark.parametrize("viewport", [PHONE_VIEWPORT, LAPTOP_VIEWPORT])
def test_gallery_starts_with_worst_sample_of_headline_metric(page_loader, viewport):
    names = [f"<b>{index}.png" for index in range(SAMPLE_COUNT)]
    source = create_image_to_image_source(input_size=(4, 16), names=names)
    report = ganeval.evaluate(source, [BrightnessMetric(), TargetErrorMetric()])
    page = page_loader(write_report_page(report), viewport=viewport)
    card = page.locator("#gallery .card").first
    boxes = [container.bounding_box() for container in card.locator(".image-container").all()]
    expect(card).to_contain_text("<b>19.png")
    assert get_captions(card) == ["Input", "Output", "Target", "Heatmap"]
    assert len({(round(box["y"]), round(box["height"])) for box in boxes}) == 1
    assert get_captions(page.locator(".finding .card").first) == ["Input", "Output", "Target"]
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]

    page.locator(".controls [data-layer=heat]").uncheck()
    assert get_captions(card) == ["Input", "Output", "Target"]


@pytest.mark.parametrize("viewport", [PHONE_VIEWPORT, LAPTOP_VIEWPORT])
def test_dialog_shows_all_images_without_scrolling(page_loader, viewport):
    page = page_loader(write_report_page(create_image_to_image_report()), "#open=3", viewport=viewport)
    assert get_captions(page.locator("dialog"))[:3] == ["Input", "Output, 32 × 32 px", "Target"]
    expect(page.locator("dialog .heatmap")).to_be_in_viewport(ratio=0.99)


def test_only_small_input_of_large_output_is_pixelated(page_loader):
    source = ImageToImageSource([create_solid_image((9, 9, 9), 600, 600)], [create_solid_image((9, 9, 9), 150, 150)])
    page = page_loader(write_report_page(ganeval.evaluate(source, BrightnessMetric())))
    expect(page.get_by_alt_text("Input of #0")).to_have_css("image-rendering", "pixelated")
    expect(page.get_by_alt_text("Sample #0")).to_have_css("image-rendering", "auto")


def test_comparison_shows_and_embeds_references_once_in_each_row(page_loader):
    page = page_loader(write_comparison())
    row = page.locator(".side-by-side").first
    expect(row).to_contain_text("#19")
    assert get_captions(row) == ["Input", "Target", "Output", "Heatmap", "Output", "Heatmap"]
    assert page.locator("#data").text_content().count('"url"') == 2 * SAMPLE_COUNT

    row.locator(".card").last.click()
    expect(page.locator("dialog").get_by_alt_text("Target of #19")).to_be_visible()


def test_comparison_shows_different_inputs_for_each_model(page_loader):
    page = page_loader(write_comparison(input_size=(16, 16)))
    assert get_captions(page.locator(".side-by-side").first) == ["Target", *["Input", "Output", "Heatmap"] * 2]
