import numpy as np
import pytest
import torch
from helpers import evaluate_images
from scipy.stats import mannwhitneyu
from shapes import render_shapes

import ganeval
from ganeval.pd.patch_detector.calibration import INITIAL_CALIBRATION
from ganeval.pd.patch_detector.outliers import fit_outlier_term

CALIBRATION = INITIAL_CALIBRATION | {"subspace_rank": 4}


@pytest.mark.parametrize("seed", range(3))
def test_only_features_outside_real_subspace_are_penalised(seed):
    torch.manual_seed(seed)
    directions = torch.randn(4, 32)
    features = torch.randn(400, 4) @ directions + 0.1 * torch.randn(400, 32)
    term = fit_outlier_term(features[:200], 8.0, CALIBRATION)

    extreme_inliers = features[200:] + 2 * directions[0]
    outliers = features[200:] + 0.3 * torch.randn(200, 32)
    assert term.compute_score_logits(extreme_inliers, CALIBRATION).mean() < 0.1
    assert (term.compute_score_logits(outliers, CALIBRATION) == CALIBRATION["max_outlier_contribution"]).all()
    assert term.tolerate_median(outliers).compute_score_logits(outliers, CALIBRATION).median() == 0


@pytest.mark.parametrize(("real_count", "weight"), [(8, 8.0), (200, 0.0)])
def test_term_needs_enough_images_and_weight(real_count, weight):
    assert fit_outlier_term(torch.randn(real_count, 32), weight, CALIBRATION) is None


@pytest.mark.slow
def test_malformed_shapes_rank_worst_and_saved_detector_agrees():
    real_images = render_shapes(400, seed=1)[0]
    images = render_shapes(80, seed=2)[0]
    images[:16] = images[:16] // 2 + images[16:32] // 2  # Two translucent shapes.
    metric = ganeval.PixelDistance(real_images)
    scores = np.array([sample.pd for sample in evaluate_images(images, metric).samples])
    assert metric.detector.scorer.outlier_term is not None
    assert mannwhitneyu(scores[:16], scores[16:]).statistic / (16 * 64) > 0.95

    metric.save("pd.safetensors")
    np.testing.assert_allclose(ganeval.PixelDistance.load("pd.safetensors").scores(images), scores, atol=2e-3)
