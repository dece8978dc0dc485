"""Tests of the comparison page with three models."""

from dataclasses import replace
from pathlib import Path

import pytest
from page_fixtures import (
    COUNT_OVERFLOWING_TABLES,
    DESKTOP_VIEWPORT,
    LAPTOP_VIEWPORT,
    MODEL_NAMES,
    SAMPLE_COUNT,
    VIEWPORTS,
    write_comparison_page,
)
from playwright.sync_api import expect

from ganeval import Table
from ganeval.reports.comparison import ReportComparison
from ganeval.reports.html import save_comparison

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("viewport", [LAPTOP_VIEWPORT, DESKTOP_VIEWPORT])
def test_verdict_column_fits_with_long_model_name(stub_comparison_path, page_loader, viewport):
    page = page_loader(stub_comparison_path, viewport=viewport)
    assert page.locator("th", has_text="verdict").count() == 1
    assert page.evaluate(COUNT_OVERFLOWING_TABLES) == 0


@pytest.mark.parametrize("viewport", VIEWPORTS)
def test_three_models_share_one_row(stub_comparison_path, page_loader, viewport):
    page = page_loader(stub_comparison_path, viewport=viewport)
    cards = page.locator(".side-by-side").first.locator(".card")
    assert cards.locator("b").all_inner_texts() == MODEL_NAMES
    assert len({card.bounding_box()["y"] for card in cards.all()}) == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]


def test_image_opens_with_heatmap_and_dialog_follows_search(stub_comparison_path, page_loader):
    page = page_loader(stub_comparison_path, "#search=car")
    cards = page.locator(".card:visible")
    cards.nth(1).click()
    expect(page.locator("#dialog-title")).to_have_text(f"{MODEL_NAMES[1]} · #0")
    expect(page.locator("dialog .heatmap")).to_be_visible()
    assert page.locator("dialog figure").first.bounding_box()["width"] > cards.first.bounding_box()["width"]

    for _ in range(5):
        page.keyboard.press("ArrowRight")
    expect(page.locator("#dialog-title")).to_have_text(f"{MODEL_NAMES[0]} · #2")
    expect(page.locator("#dialog-counter")).to_have_text("7 of 9")
    page.keyboard.press("Escape")
    expect(cards.nth(6)).to_be_focused()
    expect(cards.nth(6)).to_be_in_viewport()


def test_summary_comes_first_and_any_table_is_rendered(stub_report, page_loader):
    summary = "<b>a</b> is better."
    tables = [
        Table("Wins", ["model", "wins", "against"], [["a", 3, "b"]]),
        Table("Rates", ["concept"], [["dog"]], detail=True),
    ]
    page = page_loader(
        save_comparison({"a": stub_report, "b": stub_report}, ReportComparison(tables, summary), Path("out"))
    )
    assert page.inner_text("h1 + #summary") == summary
    assert page.locator(".tables h2").all_inner_texts() == ["Wins"]
    assert page.locator("details summary").all_inner_texts() == ["Rates"]
    expect(page.locator(".tables td").first).to_have_css("text-align", "right")
    expect(page.locator(".tables td").last).to_have_css("text-align", "left")


def test_size_limit_omits_whole_rows_and_says_so(stub_report, page_loader, monkeypatch):
    monkeypatch.setattr("ganeval.reports.html.MAX_PAGE_BYTES", 60_000)
    page = page_loader(write_comparison_page(stub_report))
    row_count = page.locator(".side-by-side").count()
    assert 0 < row_count < SAMPLE_COUNT
    assert page.locator(".card").count() == len(MODEL_NAMES) * row_count
    assert f"{SAMPLE_COUNT - row_count} more exceed" in page.inner_text("#row-count")


def test_reports_without_common_prompt_have_no_rows(stub_report, page_loader):
    other_report = replace(stub_report, samples=[replace(sample, prompt="a fish") for sample in stub_report.samples])
    page = page_loader(save_comparison({"a": stub_report, "b": other_report}, ReportComparison([], ""), Path("out")))
    expect(page.get_by_text("These reports have no prompt in common.")).to_be_visible()
