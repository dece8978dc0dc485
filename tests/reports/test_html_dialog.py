"""Tests of the sample dialog, on the report page."""

import io

import numpy as np
import pytest
from page_fixtures import (
    COUNT_MISPLACED_LABELS,
    DESKTOP_VIEWPORT,
    FINDING_INDICES,
    IMAGE_SIZES,
    LAPTOP_VIEWPORT,
    SAMPLE_COUNT,
    VIEWPORTS,
    create_detections,
    create_stub_report,
    write_report_page,
)
from PIL import Image
from playwright.sync_api import expect

from ganeval import Detection
from ganeval.reports.annotations import load_heatmap_palette

pytestmark = pytest.mark.slow


def get_centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def capture_pixel(locator, x_fraction):
    """Return the RGB value at half of the element's height."""
    image = Image.open(io.BytesIO(locator.screenshot())).convert("RGB")
    return np.array(image.getpixel((int(x_fraction * image.width), image.height // 2)))


def wait_for_layout(page):
    page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")


@pytest.mark.parametrize("viewport", VIEWPORTS)
def test_four_clicks_at_one_position_advance_four_samples(stub_report_path, page_loader, viewport):
    page = page_loader(stub_report_path, "#open=0", viewport=viewport)
    initial_frame = page.locator("dialog").bounding_box()
    position = get_centre(page.locator("#next"))
    for number in range(2, 6):
        page.mouse.click(*position)
        assert page.inner_text("#dialog-counter") == f"{number} of {SAMPLE_COUNT}"
        assert page.locator("dialog").bounding_box() == initial_frame


def test_focus_survives_sample_without_boxes_and_end_of_sequence(stub_report_path, page_loader):
    page = page_loader(stub_report_path, "#search=car&open=0")
    page.get_by_label("Boxes").focus()
    page.keyboard.press("ArrowRight")
    expect(page.locator(".box")).to_have_count(0)
    expect(page.get_by_label("Boxes")).to_be_focused()

    page.locator("#next").focus()
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator("#dialog-counter")).to_have_text("3 of 3")
    expect(page.locator("#next")).to_have_attribute("aria-disabled", "true")
    expect(page.locator("#next")).to_be_focused()


def test_escape_returns_to_last_sample_beyond_rendered_cards(stub_report_path, page_loader):
    page = page_loader(stub_report_path)
    page.locator("#gallery .card").last.click()
    for _ in range(8):
        page.keyboard.press("ArrowRight")
    page.keyboard.press("Escape")
    card = page.locator("#gallery .card[data-index='67']")
    expect(card).to_be_focused()
    expect(card).to_be_in_viewport(ratio=0.99)


@pytest.mark.parametrize(("step_count", "container"), [(1, ".finding"), (6, "#gallery")])
def test_dialog_follows_order_of_finding_cards(stub_report_path, page_loader, step_count, container):
    page = page_loader(stub_report_path)
    page.locator(".finding .card").first.click()
    for _ in range(step_count):
        page.keyboard.press("ArrowRight")
    expect(page.locator("#dialog-counter")).to_have_text(f"{step_count + 1} of {len(FINDING_INDICES)}")
    page.keyboard.press("Escape")
    expect(page.locator(f"{container} .card[data-index='{FINDING_INDICES[step_count]}']")).to_be_focused()


def test_only_click_on_backdrop_closes_dialog(stub_report_path, page_loader):
    page = page_loader(stub_report_path, "#open=0")
    frame = page.locator("dialog").bounding_box()
    page.mouse.click(frame["x"] + 8, frame["y"] + frame["height"] - 8)
    expect(page.locator("dialog")).to_be_visible()

    page.mouse.move(*get_centre(page.locator("#dialog-prompt")))
    page.mouse.down()
    page.mouse.move(3, 3)
    page.mouse.up()
    expect(page.locator("dialog")).to_be_visible()

    page.mouse.click(3, 3)
    expect(page.locator("dialog")).to_be_hidden()
    assert "open" not in page.url.partition("#")[2]


def test_double_click_on_card_leaves_dialog_open(stub_report_path, page_loader):
    page = page_loader(stub_report_path, "#show=", viewport={"width": 1000, "height": 720})
    page.locator("#gallery .card").first.dblclick(position={"x": 4, "y": 40})  # The backdrop covers this position.
    expect(page.locator("dialog")).to_be_visible()


def test_show_more_reaches_every_sample_and_focuses_first_new_card(stub_report_path, page_loader):
    page = page_loader(stub_report_path)
    for first_new_index in (60, 120):
        page.click("#show-more")
        expect(page.locator("#gallery .card").nth(first_new_index)).to_be_focused()
        expect(page.locator("#gallery .card").nth(first_new_index)).to_be_in_viewport()
    expect(page.locator("#gallery .card")).to_have_count(SAMPLE_COUNT)
    expect(page.locator("#show-more")).to_be_hidden()


@pytest.mark.parametrize(("fragment", "container"), [("#boxes=off&open=0", "dialog"), ("#search=red", "#gallery")])
def test_plain_image_is_beside_heatmap_that_has_none_of_its_colour(stub_report_path, page_loader, fragment, container):
    page = page_loader(stub_report_path, fragment)
    image, heatmap = page.locator(f"{container} .image-container").all()
    assert heatmap.bounding_box()["y"] == image.bounding_box()["y"]
    assert capture_pixel(image, 0.9) == pytest.approx([20, 230, 20], abs=5)
    assert np.ptp(capture_pixel(heatmap, 0.1)) < 8
    assert capture_pixel(heatmap, 0.9) == pytest.approx(load_heatmap_palette()[255].astype(int), abs=25)


def test_heatmap_has_labelled_colour_scale(stub_report_path, page_loader):
    page = page_loader(stub_report_path, "#open=0")
    expect(page.locator("figure:has(.heatmap) figcaption")).to_contain_text("STUB: error probability")
    colour = capture_pixel(page.locator("dialog .colour-bar"), 0.5)
    assert colour == pytest.approx(load_heatmap_palette()[128].astype(int), abs=8)


@pytest.mark.parametrize("viewport", [LAPTOP_VIEWPORT, DESKTOP_VIEWPORT])
def test_figures_of_any_aspect_ratio_are_fully_visible(stub_report_path, page_loader, viewport):
    page = page_loader(stub_report_path, "#open=0", viewport=viewport)
    for _ in IMAGE_SIZES:
        expect(page.locator("dialog figure").last).to_be_in_viewport(ratio=0.99)
        page.keyboard.press("ArrowRight")


def test_box_labels_neither_overlap_nor_leave_image_after_resize(stub_report_path, page_loader):
    page = page_loader(stub_report_path, "#open=0")
    for viewport in VIEWPORTS:
        page.set_viewport_size(viewport)
        wait_for_layout(page)
        assert page.locator(".box-label:visible").count() == len(create_detections(1, 1))
        assert page.evaluate(COUNT_MISPLACED_LABELS) == 0


def test_labels_without_free_position_are_only_listed(page_loader):
    report = create_stub_report()
    report.samples[0].values["detections"] = [Detection("bee", 0.5, (70, 70, 74, 74))] * 40
    page = page_loader(write_report_page(report), "#open=0")
    wait_for_layout(page)
    assert 0 < page.locator(".box-label:visible").count() < 40
    assert page.evaluate(COUNT_MISPLACED_LABELS) == 0
    assert page.locator("#sample-details li", has_text="bee 50%").count() == 40

    page.locator("#sample-details li").last.scroll_into_view_if_needed()
    expect(page.locator("dialog figure").first).to_be_in_viewport(ratio=0.95)


def test_equal_edits_are_grouped_with_total_cost(stub_report_path, page_loader):
    page = page_loader(stub_report_path, "#open=0")
    expected_edits = ["insert dog ×2 (cost 1.5)", "delete cat (cost 0.25)"]
    expect(page.locator("#sample-details .error li")).to_have_text(expected_edits)
    expect(page.locator("#gallery .error").first).to_have_text(", ".join(expected_edits))


def test_metadata_is_shown_as_text(page_loader):
    report = create_stub_report()
    report.samples[0].metadata = {"<i>category</i>": "<b>Colours</b>", "seed": 7}
    page = page_loader(write_report_page(report), "#open=0")
    items = page.locator("#sample-details div", has_text="Metadata").locator("li")
    expect(items).to_have_text(["<i>category</i>: <b>Colours</b>", "seed: 7"])
