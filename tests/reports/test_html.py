"""Tests of the HTML pages in a real browser."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import BrightnessMetric, ConstantDetector, evaluate_images
from page_fixtures import PHONE_VIEWPORT, write_report_page
from playwright.sync_api import expect
from torch.nn import functional as F

import ganeval
from ganeval import Detection, Edit, SampleField
from ganeval.cli import main
from ganeval.reports.html import MAX_PAGE_BYTES, render_report_page

pytestmark = pytest.mark.slow

MARKUP_PROMPTS = ["</script><script>document.title='x'</script> a cat", '"><img src=x onerror=alert(1)> a cat']
PROMPTS = ["a dog on a bench"] * 8 + ["a cat asleep"] * 5 + MARKUP_PROMPTS + ["一只猫 a cat"]


def create_csed_metric():
    """Create a metric that detects a cat in every image, and whose judge denies only questions about a dog."""
    detector = ConstantDetector(Detection("cat", 0.9, (4, 4, 28, 28)), vocabulary=("cat", "dog"))
    return ganeval.ConceptDistance(
        detector, judge=lambda _, questions: [0.0 if "dog" in question else 0.95 for question in questions]
    )


@pytest.fixture(scope="module")
def report(real):
    """A report whose first four samples are copies of real images."""
    images = torch.cat([real[:4], real[100:112]])
    return evaluate_images(images, ganeval.PixelDistance(real[:80]), create_csed_metric(), prompts=PROMPTS)


@pytest.fixture(scope="module")
def page_path(report, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    report.save(directory, include_real_images=True)
    return directory / "report.html"


@pytest.fixture
def page(page_path, page_loader):
    return page_loader(page_path)


def get_gallery_indices(page):
    return page.locator("#gallery .card").evaluate_all("cards => cards.map(card => Number(card.dataset.index))")


def test_page_shows_findings_and_escapes_user_text(page):
    assert page.locator(".finding h3").all_inner_texts() == ["1. Copies", "2. Missing concept"]
    assert page.title() == "ganeval report"
    assert sorted(page.locator("#gallery .prompt").all_inner_texts()) == sorted(PROMPTS)
    assert page.evaluate("[...document.images].every(image => image.alt.length > 8 && image.naturalWidth)")
    assert "25%" in page.locator(".scalars section", has_text="pd/copied").inner_text()


def test_summary_comes_first_as_text(real, page_loader):
    report = evaluate_images(real[:2], BrightnessMetric())
    report.metric_summaries = dict.fromkeys(report.metrics, "the samples are <b>bright</b>")
    page = page_loader(write_report_page(report))
    assert page.inner_text("h1 + #summary") == report.summary
    assert page.get_by_role("heading", name="Findings").count() == 0


def test_links_select_samples_and_add_history_entries(page):
    page.get_by_text("See all 4 affected samples").click()
    assert sorted(get_gallery_indices(page)) == [0, 1, 2, 3]
    page.get_by_role("link", name="dog", exact=True).click()
    assert sorted(get_gallery_indices(page)) == list(range(8))
    page.go_back()
    assert sorted(get_gallery_indices(page)) == [0, 1, 2, 3]
    page.go_back()
    assert len(get_gallery_indices(page)) == 16


def test_url_fragment_restores_search_and_sort_order(page, report, page_path, page_loader):
    page.fill("#search", "ASLEEP cat")
    page.select_option("#sort", label="PD, best first")
    expected_indices = [sample.index for sample in report.best("pd", 16) if 8 <= sample.index < 13]
    assert get_gallery_indices(page) == expected_indices

    reopened_page = page_loader(page_path, "#" + page.url.partition("#")[2])
    assert get_gallery_indices(reopened_page) == expected_indices
    assert reopened_page.input_value("#search") == "ASLEEP cat"


def test_filter_selects_samples_by_fault(page):
    page.select_option("#filter", label="Wrong object (8)")
    assert sorted(get_gallery_indices(page)) == list(range(8))
    page.select_option("#filter", label="Copy (4)")
    assert sorted(get_gallery_indices(page)) == list(range(4))


def test_dialog_is_operable_by_keyboard(page):
    page.select_option("#sort", label="sample order")
    page.locator("#gallery .card").first.focus()
    page.keyboard.press("Enter")
    dialog = page.locator("dialog")
    for text in ("cat 90%", "cat → dog", "is there a dog? 0%", "Copy: real image 0", "Paired image: real image 0"):
        expect(dialog).to_contain_text(text)
    assert dialog.locator("figure").count() == 3

    expect(dialog.locator(".heatmap")).to_be_visible()
    dialog.get_by_label("Heatmap", exact=True).press("Space")
    expect(dialog.locator(".heatmap")).to_be_hidden()
    page.keyboard.press("ArrowRight")
    expect(dialog.locator("#dialog-title")).to_have_text("#1")
    page.reload()
    expect(dialog.locator("#dialog-title")).to_have_text("#1")
    page.keyboard.press("Escape")
    expect(dialog).to_be_hidden()


def test_custom_metric_values_are_shown_by_declaration_and_type(real, page_loader):
    class FaceMetric(BrightnessMetric):
        def summarise(self, samples, records):
            values = [
                {"sharpness": 0.25, "mood": ["calm"], "faces": [Detection("face", 0.5, (0, 0, 8, 8))]},
                {"sharpness": 0.75, "occlusion": "a hand", "fixes": [Edit("insert", target="face")]},
                {"undeclared": ["hidden text"]},
            ]
            sample_fields = {
                "sharpness": SampleField("Sharpness", "score", higher_is_better=True),
                "mood": SampleField("Mood", "list"),
                "occlusion": SampleField("Occluded", "fault"),
            }
            return ganeval.Result({}, values, sample_fields=sample_fields)

    evaluate_images(real[:3], FaceMetric()).save("out")
    assert "hidden text" not in Path("out/report.html").read_text("utf-8")
    page = page_loader("out/report.html")
    assert page.locator("#sort option").first.inner_text() == "Sharpness, highest first"
    assert get_gallery_indices(page) == [1, 0, 2]

    page.locator("#gallery .card").first.click()
    for text in ("Sharpness 0.75", "Occluded: a hand", "insert face"):
        expect(page.locator("dialog")).to_contain_text(text)
    page.keyboard.press("ArrowRight")
    for text in ("Mood", "calm", "face 50%"):
        expect(page.locator("dialog")).to_contain_text(text)
    page.keyboard.press("Escape")
    page.select_option("#filter", label="Occluded (1)")
    assert get_gallery_indices(page) == [1]


@pytest.mark.parametrize("fragment", ["", "#open=0"])
def test_page_fits_phone_viewport_in_dark_mode(page_path, page_loader, fragment):
    page = page_loader(page_path, fragment, viewport=PHONE_VIEWPORT, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    assert page.locator("#dialog-body").evaluate("body => body.scrollWidth <= body.clientWidth")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 24, 28)"


def test_page_works_in_notebook_iframe(report, browser):
    with browser.new_page() as page:
        page.set_content(report._repr_html_())
        frame = page.frame_locator("iframe")
        frame.get_by_text("See all 4 affected samples").click()
        expect(frame.locator("#gallery .card")).to_have_count(4)
        frame.locator("#gallery .card").first.click()
        frame.locator("#next").click()
        expect(frame.locator("#dialog-counter")).to_have_text("2 of 4")


def test_size_limit_keeps_images_of_finding_samples(page_loader):
    class NoiseHeatmapMetric(BrightnessMetric):
        def summarise(self, samples, records):
            heatmaps = np.random.default_rng(0).random((len(samples), 32, 32))
            return replace(super().summarise(samples, records), heatmaps=list(heatmaps))

    images = F.interpolate(torch.randint(256, (10, 3, 96, 96), dtype=torch.uint8), 256, mode="bicubic")
    small_report = evaluate_images(images, NoiseHeatmapMetric())
    samples = [replace(small_report.samples[index % 10], index=index) for index in range(1000)]
    finding = ganeval.Finding("blur", "The samples are blurred.", list(range(935, 1000)))
    max_bytes = MAX_PAGE_BYTES // 4
    html = render_report_page(replace(small_report, samples=samples, findings=[finding]), max_bytes)
    Path("large.html").write_text(html, "utf-8")
    assert Path("large.html").stat().st_size == pytest.approx(max_bytes, rel=0.1)

    page = page_loader("large.html", "#show=finding-1&sort=order")
    page.locator("#show-more").click()
    assert get_gallery_indices(page) == finding.samples
    assert page.locator("#gallery .placeholder").count() == 0
    page.select_option("#filter", label="all")
    page.fill("#search", "#934")
    assert page.locator("#gallery .placeholder").count() == 1


def test_comparison_page_shows_each_prompt_side_by_side(report, real, page_loader):
    report.save("a")
    evaluate_images(real[200:216], create_csed_metric(), prompts=PROMPTS[::-1]).save("b")
    main(["compare", "a", "b", "--out", "both"])
    page = page_loader("both/comparison.html", viewport=PHONE_VIEWPORT)
    assert sorted(page.locator(".side-by-side h3").all_inner_texts()) == sorted(PROMPTS)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    page.fill("#search", "一只猫")
    assert page.locator(".side-by-side:visible .muted").nth(1).inner_text().startswith("#0 · CSED")
    assert page.locator(".side-by-side:visible img").count() == 2


def test_comparison_overwrites_only_earlier_comparison(report):
    report.save("a")
    report.save("b")
    main(["compare", "a", "b", "--out", "both"])
    main(["compare", "b", "a", "--out", "both"])
    assert "<h1>b against a</h1>" in Path("both/comparison.html").read_text("utf-8")
    with pytest.raises(SystemExit, match="was not overwritten"):
        main(["compare", "a", "b", "--out", "a/report.html"])
