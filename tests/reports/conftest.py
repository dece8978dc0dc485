"""Fixtures that write the HTML pages, open them in Chromium, and record the text of cards."""

import shutil
from pathlib import Path

import pytest
from page_fixtures import create_stub_report, write_comparison_page, write_report_page
from playwright.sync_api import sync_playwright

from ganeval.reports import cards, figures
from ganeval.reports.cards import CARD_HEIGHT, LINE_HEIGHT
from ganeval.reports.fonts import draw_text_line


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium on PATH")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page_loader(browser):
    """A function that opens a file. Teardown asserts that no page made a network request or raised an error."""
    pages = []
    request_urls = []
    errors = []

    def load_page(path, fragment="", **options):
        page = browser.new_page(**options)
        pages.append(page)
        page.on("request", lambda request: request_urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(Path(path).resolve().as_uri() + fragment)
        return page

    yield load_page
    for page in pages:
        page.close()
    assert [url for url in request_urls if not url.startswith(("data:", "file:"))] == []
    assert errors == []


@pytest.fixture(scope="session")
def stub_report():
    return create_stub_report()


@pytest.fixture(scope="session")
def stub_report_path(stub_report, tmp_path_factory):
    return write_report_page(stub_report, tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="session")
def stub_comparison_path(stub_report, tmp_path_factory):
    return write_comparison_page(stub_report, tmp_path_factory.mktemp("comparison"))


@pytest.fixture
def drawn_lines(monkeypatch):
    """The text that cards draw, which must lie inside the card."""
    lines = []

    def record_line(image, left, top, text, colour):
        assert top + LINE_HEIGHT <= CARD_HEIGHT
        if text:
            lines.append(text.strip())
        draw_text_line(image, left, top, text, colour)

    monkeypatch.setattr(cards, "draw_text_line", record_line)
    monkeypatch.setattr(figures, "draw_text_line", record_line)
    return lines
