"""Tests of the HTML pages in Firefox, for the behaviour that depends on the browser's layout, focus and events."""

import pytest
from firefox import ARROW_RIGHT, ESCAPE, launch_firefox
from page_fixtures import COUNT_MISPLACED_LABELS, COUNT_OVERFLOWING_TABLES, LAPTOP_VIEWPORT, SAMPLE_COUNT, VIEWPORTS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with launch_firefox(tmp_path_factory.mktemp("firefox")) as page:
        yield page


@pytest.mark.parametrize("viewport", VIEWPORTS)
def test_dialog_keeps_its_frame_and_returns_to_last_sample(page, stub_report_path, viewport):
    page.open_file(stub_report_path, viewport)
    page.click_element("#gallery .card[data-index='58']")
    assert page.evaluate("document.querySelectorAll('.box-label').length") > 0
    assert page.evaluate(COUNT_MISPLACED_LABELS) == 0

    button = page.get_rectangle("#next")
    for _ in range(4):
        page.click_at(button["x"] + 10, button["y"] + 10)
    assert page.get_text("#dialog-counter") == f"63 of {SAMPLE_COUNT}"
    page.press_keys([ARROW_RIGHT, ESCAPE])
    assert page.evaluate("document.activeElement.dataset.index") == "63"
    assert 0 <= page.get_rectangle(".card[data-index='63']")["top"] < viewport["height"]


def test_comparison_supports_search_heatmaps_and_backdrop_click(page, stub_comparison_path):
    page.open_file(stub_comparison_path, LAPTOP_VIEWPORT)
    assert page.evaluate(COUNT_OVERFLOWING_TABLES) == 0
    page.click_element("#search")
    page.press_keys("two car")
    assert page.get_text("#row-count").startswith(f"1 of {SAMPLE_COUNT} rows")

    page.click_element(".side-by-side:not([hidden]) .card")
    heatmap = page.get_rectangle("dialog .heatmap")
    assert heatmap["width"] > 400
    assert heatmap["bottom"] < page.get_rectangle("dialog")["bottom"]
    page.click_at(3, 3)
    assert not page.evaluate("document.querySelector('dialog').open")
