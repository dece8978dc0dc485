from dataclasses import replace

import numpy as np
import pytest
from helpers import BrightnessMetric, ConstantDetector, evaluate_images

import ganeval
from ganeval.reports.cards import Card
from ganeval.reports.figures import render_figures, render_findings_card

FINDING_TEXT = (
    "The samples are blurred: they have 31% of the real images' high-frequency detail. Lower the weight of any L1 or "
    "L2 loss, and check whether the samples or the training data are resized."
)
LONG_SUMMARY = " ".join(["The samples are easy to distinguish from real images."] * 8)


class HeatmapGalleryMetric(BrightnessMetric):
    def summarise(self, samples, records):
        heatmaps = [np.zeros((4, 4))] * len(samples)
        galleries = {"worst": [sample.index for sample in samples]}
        return replace(super().summarise(samples, records), heatmaps=heatmaps, galleries=galleries)


def create_report(real, finding_texts, clause="good"):
    report = evaluate_images(real[:2], BrightnessMetric())
    report.findings = [ganeval.Finding(f"kind {index}", text) for index, text in enumerate(finding_texts)]
    report.metric_summaries = dict.fromkeys(report.metrics, clause)
    return report


def test_card_shows_file_name_and_edit_costs_that_sum_to_score(photo, drawn_lines):
    photo.save("142.jpg")
    concepts = ["cat", "dog", "dog", "bus", "car", "cow", "bed"]
    source = ganeval.from_images(["142.jpg"], prompts=[concepts])
    render_figures(ganeval.evaluate(source, [ganeval.ConceptDistance(ConstantDetector(vocabulary=concepts))]))
    assert drawn_lines[0] == "142.jpg: 7.00"
    assert drawn_lines[-4] == "+2.00 insert dog ×2"
    assert drawn_lines[-1] == "+3.00 3 more edits"


@pytest.mark.parametrize("prompt", ["triangle", "electrocardiograph"])
def test_one_word_caption_of_small_image_is_not_truncated(real, drawn_lines, prompt):
    render_figures(evaluate_images(real[:12], HeatmapGalleryMetric(), prompts=[prompt] * 12))
    assert drawn_lines.count(prompt) == 12


def test_downscaled_text_stays_within_width():
    card = Card("")
    card.draw_text(0, 0, "electrocardiograph", width=180)
    text_columns = np.flatnonzero((np.asarray(card.image) < 128).any(axis=(0, 2)))
    assert 170 < text_columns.max() < 180


@pytest.mark.parametrize("clause", ["good", LONG_SUMMARY])
@pytest.mark.parametrize("finding_count", [1, 3, 5, 12])
def test_findings_are_complete_or_counted_in_footer(real, drawn_lines, clause, finding_count):
    report = create_report(real, [FINDING_TEXT] * finding_count, clause)
    render_findings_card(report)
    text = " ".join(drawn_lines)
    shown_count = text.count(FINDING_TEXT)
    assert text.startswith(f"{report.summary} Kind 0: {FINDING_TEXT}")
    assert text.count("The samples are blurred") == shown_count
    assert shown_count == finding_count or f"{finding_count - shown_count} more in the Text tab" in text


def test_finding_longer_than_card_is_only_named(real, drawn_lines):
    render_findings_card(create_report(real, [FINDING_TEXT * 20]))
    assert " ".join(drawn_lines) == "Good. Fix first: kind 0. 1 more in the Text tab: kind 0"


def test_card_without_findings_shows_whole_summary(real, drawn_lines):
    report = create_report(real, [], LONG_SUMMARY)
    render_findings_card(report)
    assert " ".join(drawn_lines) == report.summary
