import pytest
from helpers import evaluate_images, write_images
from shapes import CLASSES, render_shapes

import ganeval
from ganeval.cli import main

IMAGES, LABELS = render_shapes(150, seed=1)


def test_matching_frequencies_give_no_findings(classifier_metric):
    assert evaluate_images(IMAGES, classifier_metric).findings == []


def test_dropped_class_is_reported(classifier_metric):
    report = evaluate_images(IMAGES[CLASSES.index("star") != LABELS], classifier_metric)
    (row,) = report.top_missing(1)
    assert (row.concept, row.missing, row.asked, row.rate) == ("star", 24, 24, 1)
    assert 0.8 < row.low < row.high
    assert row.high == 1
    assert report.scalars["csed/mean"] == pytest.approx(0.2, abs=0.02)
    assert report.scalars["csed/missing/star"] == 1
    assert report.tables["csed/frequent_edits"].rows[0] == ["insert star", 24]
    (finding,) = report.findings
    assert finding.kind == "dropped modes"
    assert "star: 20% of real images, 0% of samples" in finding.text


def test_judge_counts_custom_concepts_without_loading_detector():
    def answer_questions(image, questions):
        assert questions == ["are there glasses?", "is there a hat?"]
        return [1.0, float(image.max() > 200)]

    metric = ganeval.ConceptDistance(real=IMAGES, concepts=["glasses", "hat"], judge=answer_questions)
    report = evaluate_images(IMAGES[:40] // 2, metric)
    assert [(row.concept, row.rate) for row in report.top_missing()] == [("hat", 1)]
    assert report.samples[0].shown == ["glasses"]
    assert vars(metric._predictor).keys() & {"detector_runner", "judge_ensemble"} == {"judge_ensemble"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concepts": ["hat"]}, "real=None"),
        ({"concepts": ["hat"], "real": IMAGES, "judge": None}, "judge=None"),
        ({"concepts": "hat", "real": IMAGES}, "got 'hat'"),
        ({"concepts": [], "real": IMAGES}, r"got \[\]"),
    ],
)
def test_invalid_concepts_raise(options, message):
    with pytest.raises(ValueError, match=f"^concepts .*{message}"):
        ganeval.ConceptDistance(**options)


@pytest.mark.slow
def test_command_line_prints_dropped_class_first(capsys):
    file_names = [f"{CLASSES[label]}/{index}.png" for index, label in enumerate(LABELS)]
    write_images("real", IMAGES, file_names)
    samples, labels = render_shapes(100, seed=2)
    write_images("samples", samples[labels != CLASSES.index("circle")])
    main(["score", "samples", "--real", "real", "--detector", "classifier", "--metrics", "csed"])
    summary, findings, *_ = capsys.readouterr().out.split("\n\n")
    assert summary.endswith("Fix first: dropped modes.")
    assert findings.startswith("1. Dropped modes: The generator rarely produces some concepts (circle: 20%")
