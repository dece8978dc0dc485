"""Tests of the search on both HTML pages."""

import pytest
from page_fixtures import CAR_INDICES, PROMPTS, SAMPLE_COUNT

pytestmark = pytest.mark.slow

EXPECTED_INDICES_BY_QUERY = {
    "car": CAR_INDICES,
    "CARS": CAR_INDICES,
    "car, red": [0],
    "carrots": [4],
    "care": [4],
    "carn": [],
    "puppy box": [5],
    "woman knife cafe": [6],
    "猫": [7],
    "🐕 buses": [8],
    "#012": [12],
    "(": list(range(SAMPLE_COUNT)),
}


def test_report_search_matches_whole_words_and_updates_count(stub_report_path, page_loader):
    page = page_loader(stub_report_path)
    for query, expected_indices in EXPECTED_INDICES_BY_QUERY.items():
        page.fill("#search", query)
        indices = page.locator("#gallery .card").evaluate_all("cards => cards.map(card => Number(card.dataset.index))")
        assert indices == expected_indices[:60], query
        assert page.inner_text("#sample-count").startswith(f"{len(expected_indices)} of {SAMPLE_COUNT} samples")


def test_comparison_search_matches_whole_words_and_updates_count(stub_comparison_path, page_loader):
    page = page_loader(stub_comparison_path)
    for query, expected_indices in EXPECTED_INDICES_BY_QUERY.items():
        page.fill("#search", query)
        assert page.locator(".side-by-side:visible").count() == len(expected_indices), query
        assert page.inner_text("#row-count").startswith(f"{len(expected_indices)} of {SAMPLE_COUNT} rows")


def test_comparison_url_fragment_restores_search(stub_comparison_path, page_loader):
    page = page_loader(stub_comparison_path, "#search=carrot")
    assert page.locator(".side-by-side:visible h3").all_inner_texts() == [PROMPTS[4]]
    assert page.input_value("#search") == "carrot"
