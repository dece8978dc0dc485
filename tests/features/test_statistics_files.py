import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import add_noise, evaluate_images, write_images
from torch_fidelity.metric_fid import fid_statistics_to_metric

import ganeval
from ganeval.cli import main
from ganeval.features.distances import Gaussian, compute_frechet_distance
from ganeval.features.statistics_files import load_statistics

FEATURE_COUNT = 32  # Of the tiny DINOv2.


@pytest.fixture
def create_metric(tiny_dinov2_directory):
    return lambda real: ganeval.FeatureDistance(real, network=tiny_dinov2_directory, precision="float32")


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("real_count", [10, 40, 300])
def test_file_of_other_tool_gives_distance_of_its_features(real_count, dtype):
    rng = np.random.default_rng(real_count)
    real = rng.normal(size=(real_count, 32)) @ rng.random((32, 32))
    generated = Gaussian.from_features(torch.from_numpy(rng.normal(size=(50, 32))))
    np.savez_compressed("real.npz", mu=real.mean(0).astype(dtype), sigma=np.cov(real, rowvar=False).astype(dtype))
    expected = compute_frechet_distance(generated, Gaussian.from_features(torch.from_numpy(real)))
    actual = compute_frechet_distance(generated, load_statistics(Path("real.npz")).gaussian)
    assert actual == pytest.approx(expected, rel=1e-3)


def test_saved_statistics_replace_images_here_and_in_other_tools(real, create_metric):
    samples = add_noise(real[50:100], 30)
    create_metric(real[:50]).save_statistics("real.npz")
    create_metric(samples).save_statistics("samples.npz")
    expected = evaluate_images(samples, create_metric(real[:50]))
    actual = evaluate_images(samples, create_metric("real.npz"))
    assert actual.scalars["features/fid"] == pytest.approx(expected.scalars["features/fid"])
    assert actual.settings == expected.settings
    assert "features/kid" not in actual.scalars
    assert actual.notes == []

    statistics = [dict(np.load(name, allow_pickle=False)) for name in ("real.npz", "samples.npz")]
    external_fid = fid_statistics_to_metric(*statistics, False)["frechet_inception_distance"]
    assert external_fid == pytest.approx(expected.scalars["features/fid"], rel=1e-3)


def test_callback_monitors_file_of_other_tool(real, create_metric):
    np.savez("real.npz", mu=np.zeros(FEATURE_COUNT), sigma=np.eye(FEATURE_COUNT))
    source = ganeval.from_images(real[:8])
    report = ganeval.Callback(source, [create_metric("real.npz")], every=1, num_samples=8, log_dir="logs")(1)
    assert report.is_best
    assert "does not record its network" in report.notes[0]
    assert "8 samples against a statistics file" in report.meanings["features/fid"].text


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"mu": np.zeros(2)}, r"expected an array named 'sigma', got \['mu'\]"),
        ({"mu": np.zeros(2), "sigma": np.eye(3)}, r"shapes \(D,\) and \(D, D\), got \(2,\) and \(3, 3\)"),
        ({"mu": np.full(2, np.nan), "sigma": np.eye(2)}, "mu must be finite, got nan"),
        ({"mu": np.array(["a", "b"]), "sigma": np.eye(2)}, "mu must have a floating-point dtype"),
        ({"mu": np.array([{}, {}]), "sigma": np.eye(2)}, "allow_pickle=False"),
        ({"mu": np.zeros(2), "sigma": -np.eye(2)}, "positive semi-definite"),
        ({"mu": np.zeros(2), "sigma": np.tri(2)}, "symmetric"),
        ({"mu": np.zeros(64), "sigma": np.eye(64)}, f"with {FEATURE_COUNT} features, got 64"),
    ],
)
def test_invalid_statistics_are_refused(real, create_metric, arrays, message):
    np.savez("real.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        evaluate_images(real[:4], create_metric("real.npz"))


def test_statistics_of_other_weights_are_refused(real, create_metric):
    create_metric(real[:8]).save_statistics("real.npz")
    arrays = dict(np.load("real.npz"))
    arrays["ganeval"] = json.dumps(json.loads(str(arrays["ganeval"])) | {"network": "other"})
    np.savez("real.npz", **arrays)
    with pytest.raises(ValueError, match="got those of other"):
        evaluate_images(real[:4], create_metric("real.npz"))


def test_file_with_images_is_read_as_images_and_never_overwritten(real, create_metric):
    np.savez("batch.npz", real[:6].numpy(), mu=np.zeros(2), sigma=np.eye(2))
    with pytest.warns(UserWarning, match="also mu and sigma"):
        metric = create_metric("batch.npz")
    assert evaluate_images(real[6:10], metric).scalars["features/real_images"] == 6
    with pytest.raises(FileExistsError, match="was not overwritten"):
        metric.save_statistics("batch.npz")
    with pytest.raises(ValueError, match=r"must end in \.npz, got real\.pkl"):
        metric.save_statistics("real.pkl")


def test_commands_write_and_read_statistics(real, tiny_dinov2_directory, capsys):
    write_images("real", real[:6])
    write_images("run/step_1", add_noise(real[6:11], 30))
    network_options = ["--network", tiny_dinov2_directory]
    main(["fid-stats", "real", "--out", "real.npz", *network_options])
    distances = []
    for reference in ("real", "real.npz"):
        capsys.readouterr()
        main(["score", "run", "--real", reference, "--metrics", "features", "--json", *network_options])
        distances.append(json.loads(capsys.readouterr().out)["scalars"]["features/fid"])
    assert distances[1] == pytest.approx(distances[0], rel=1e-4)

    main(["score", "run", "--by-step", "--real", "real.npz", "--metrics", "features", *network_options])
    assert "Fréchet distance (DINOv2)" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--metrics must include features"):
        main(["score", "run", "--real", "real.npz", "--metrics", "pd"])
    with pytest.raises(SystemExit, match="Expected images, got FID statistics"):
        main(["score", "real.npz"])
