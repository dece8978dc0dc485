import pytest
import torch
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric

from ganeval.features.distances import Gaussian, compute_frechet_distance, compute_kernel_distance


@pytest.mark.parametrize(("generated_count", "real_count"), [(10, 200), (300, 120), (90, 90)])
def test_distances_match_torch_fidelity(generated_count, real_count):
    generated = torch.randn(generated_count, 32) @ torch.rand(32, 32) / 3 + 0.5
    real = torch.randn(real_count, 32)
    fid_scores = fid_statistics_to_metric(
        fid_features_to_statistics(generated), fid_features_to_statistics(real), False
    )
    kid_scores = kid_features_to_metric(
        generated, real, kid_subset_size=min(generated_count, real_count), verbose=False
    )

    fid = compute_frechet_distance(Gaussian.from_features(generated), Gaussian.from_features(real))
    kid, _ = compute_kernel_distance(generated, real, torch.device("cpu"))

    assert fid == pytest.approx(fid_scores["frechet_inception_distance"], rel=1e-4)
    assert kid == pytest.approx(kid_scores["kernel_inception_distance_mean"], rel=1e-4)
