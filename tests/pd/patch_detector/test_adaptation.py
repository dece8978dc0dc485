import numpy as np
import pytest
import torch
from helpers import add_noise, evaluate_images
from shapes import render_shapes

import ganeval
from ganeval.pd.linear_probe import FOLD_COUNT, FeatureSet
from ganeval.pd.patch_detector.adaptation import Adaptation
from ganeval.pd.patch_detector.heads import HeadOutputs
from ganeval.pd.patch_detector.scoring import PatchScorer

pytestmark = pytest.mark.slow


def sample_head_outputs(mean_output, mean_feature, is_generated):
    artifact_logit, degradation_score = mean_output + torch.randn(2, 200)
    features = mean_feature + torch.randn(200, 16)
    content_hashes = torch.arange(200) + 200 * is_generated
    feature_set = FeatureSet(features, content_hashes, content_hashes % FOLD_COUNT, is_generated)
    return feature_set, HeadOutputs(artifact_logit, degradation_score, torch.zeros(200), features)


@pytest.mark.parametrize(
    ("size", "mean_output", "mean_feature", "has_probe"),
    [(32, 0, 1, True), (64, 2, 1, True), (32, -2, 1, False), (32, 0, 0, False), (128, 0, 1, False)],
)
def test_probe_is_added_only_for_small_distinguishable_samples(size, mean_output, mean_feature, has_probe):
    real_features, real_outputs = sample_head_outputs(0, 0, is_generated=False)
    scorer = ganeval.PixelDistance().detector.scorer
    adaptation = Adaptation(scorer, (size, size), list(range(200)), real_outputs, real_features, None)
    generated = sample_head_outputs(mean_output, mean_feature, is_generated=True)
    assert (adaptation.adapt_to_samples(*generated).probe is not None) == has_probe


def test_grain_of_real_images_is_discounted(real):
    grainy_images = add_noise(real, 25)
    pretrained_score = ganeval.PixelDistance().scores(grainy_images[:32]).mean()
    adapted_score = ganeval.PixelDistance(grainy_images[32:]).scores(grainy_images[:32]).mean()
    assert pretrained_score > 0.2
    assert adapted_score < 0.08


def test_quarter_of_unseen_real_images_is_flagged(real):
    images = add_noise(render_shapes(600, seed=2)[0], 10)
    report = evaluate_images(images[:200], ganeval.PixelDistance(images[200:]))
    assert report.scalars["pd/flagged"] == pytest.approx(0.25, abs=0.1)


def test_cached_outputs_are_reused_for_any_order_of_real_images(real, monkeypatch):
    images = add_noise(real[:4], 9)
    expected_heatmaps = ganeval.PixelDistance(real[:30]).heatmaps(images)

    batch_sizes = []
    predict_batch = PatchScorer.predict_batch

    def record_batch_size(scorer, batch, input_size):
        batch_sizes.append(len(batch))
        return predict_batch(scorer, batch, input_size)

    monkeypatch.setattr(PatchScorer, "predict_batch", record_batch_size)
    assert np.array_equal(ganeval.PixelDistance(real[:30].flip(0)).heatmaps(images), expected_heatmaps)
    assert batch_sizes == [4]
