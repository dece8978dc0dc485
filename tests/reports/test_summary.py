import numpy as np
from helpers import BrightnessMetric, evaluate_images

import ganeval
from ganeval.reports.text import format_markdown_findings

IMAGES = np.full((4, 8, 8, 3), 100, np.uint8)


class SummarisingMetric:
    name = "custom"

    def __init__(self, **result_fields):
        self.result_fields = result_fields

    def measure(self, batch):
        return [None] * len(batch)

    def summarise(self, samples, records):
        return ganeval.Result({"mean": 1.0}, summary="the samples are <b>fine</b>", **self.result_fields)


def test_metric_without_clause_gives_its_mean_and_claims_no_checks():
    summary = evaluate_images(IMAGES, BrightnessMetric()).summary
    assert "is 100 (lower is better)" in summary
    assert "Faults were not diagnosed" in summary


def test_summary_opens_text_and_survives_saving():
    report = evaluate_images(IMAGES, SummarisingMetric(is_diagnosed=True))
    assert report.summary == "The samples are <b>fine</b>. No check found a specific fault."
    assert str(report).startswith(report.summary)
    assert format_markdown_findings(report).startswith("The samples are &#60;b")
    report.save("out")
    assert ganeval.Report.load("out").summary == report.summary


def test_summary_names_cause_before_symptom():
    findings = [ganeval.Finding("low variety", "Alike."), ganeval.Finding("blur", "Soft.")]
    summary = evaluate_images(IMAGES, SummarisingMetric(findings=findings)).summary
    assert summary.endswith("Fix first: blur.")
