from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import evaluate_images

import ganeval
from ganeval.pd.patch_detector import serialization
from ganeval.pd.patch_detector.calibration import Calibration, encode_calibration
from ganeval.pd.patch_detector.heads import HeadOutputs
from ganeval.pd.patch_detector.scoring import compute_score_logits

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def scorer():
    return ganeval.PixelDistance().detector.scorer


def test_shipped_record_has_every_key(scorer):
    assert scorer.calibration.keys() == Calibration.__annotations__.keys()


@pytest.mark.parametrize("seed", range(3))
def test_score_never_decreases_with_any_output(scorer, seed):
    torch.manual_seed(seed)
    scores = 2 * torch.randn(3, 500)
    increments = torch.rand(3, 500) * (torch.rand(3, 500) < 0.5)
    features = torch.zeros(500, 1)
    logits = compute_score_logits(HeadOutputs(*scores, features), scorer.calibration)
    increased_logits = compute_score_logits(HeadOutputs(*(scores + increments), features), scorer.calibration)
    assert (increased_logits >= logits - 1e-6).all()


def test_retuned_release_does_not_change_saved_detector(scorer, real, monkeypatch):
    metric = ganeval.PixelDistance()
    expected_scores = metric.scores(real[:4])
    earlier_report = evaluate_images(real[:4], metric)
    metric.save("pd.safetensors")

    retuned_scorer = replace(scorer, calibration=scorer.calibration | {"base_logit": -1.0})
    serialization.save_pretrained_scorer(retuned_scorer, "retuned.safetensors")
    monkeypatch.setattr(serialization, "PRETRAINED_PATH", "retuned.safetensors")
    assert np.array_equal(ganeval.PixelDistance.load("pd.safetensors").scores(real[:4]), expected_scores)

    later_report = evaluate_images(real[:4], ganeval.PixelDistance())
    assert later_report.scalars["pd/mean"] > 2 * expected_scores.mean()
    with pytest.raises(ValueError, match="calibration"):
        ganeval.compare_reports({"earlier": earlier_report, "later": later_report})


def test_saved_report_has_record(scorer, real):
    evaluate_images(real[:2], ganeval.PixelDistance()).save("report")
    assert ganeval.Report.load("report").settings["pd"]["calibration"] == scorer.calibration


def test_newer_record_is_rejected(scorer):
    metric = ganeval.PixelDistance()
    state = metric.state_dict()
    state["patches.calibration"] = encode_calibration(scorer.calibration | {"version": 4})
    with pytest.raises(ValueError, match="Upgrade ganeval"):
        metric.load_state_dict(state)
