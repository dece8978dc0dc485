import hashlib
import os
import pickle
from pathlib import Path

import pytest
import torch
import torch_fidelity
from helpers import add_noise, evaluate_images, write_images
from torch_fidelity import feature_extractor_inceptionv3

import ganeval
from ganeval.cli import main
from ganeval.features import extractors

TORCH_FIDELITY_KEYS = {
    "features/fid": "frechet_inception_distance",
    "features/kid": "kernel_inception_distance_mean",
    "features/precision": "precision",
    "features/recall": "recall",
}


def save_random_inception_weights(path, images):
    """Calibrate BatchNorm on `images`, so that the features neither vanish nor explode."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: {})
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *_, **__: None)
        network = torch_fidelity.FeatureExtractorInceptionV3("inception", ["2048"], "none")
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train()
            module.momentum = 1
    network(images)
    torch.save(network.state_dict(), path)


@pytest.mark.slow
def test_scores_match_torch_fidelity_on_the_same_network(real):
    real_images = real[:8]
    samples = torch.cat([add_noise(real[40:43], 100), real[8:11]])
    save_random_inception_weights("inception.pth", real[:11])  # Only the noisy samples are out of distribution.
    expected = torch_fidelity.calculate_metrics(
        input1=torch.utils.data.Subset(samples, range(len(samples))),
        input2=torch.utils.data.Subset(real_images, range(len(real_images))),
        feature_extractor="inception-v3-compat",
        feature_extractor_weights_path="inception.pth",
        feature_layer_prc="2048",
        fid=True,
        kid=True,
        prc=True,
        kid_subset_size=len(samples),
        cuda=False,
        cache=False,
        verbose=False,
        save_cpu_ram=True,
    )

    metric = ganeval.FeatureDistance(real_images, network="inception.pth", allow_unpublished_weights=True)
    scalars = ganeval.evaluate(ganeval.from_images(samples), [metric], device="cpu").scalars

    for tag, key in TORCH_FIDELITY_KEYS.items():
        assert scalars[tag] == pytest.approx(expected[key], rel=1e-3), tag
    assert 0 < scalars["features/precision"] < 1


@pytest.mark.slow
def test_only_published_weights_are_called_fid(real, monkeypatch):
    save_random_inception_weights("inception.pth", real[:4])
    file_hash = hashlib.sha256(Path("inception.pth").read_bytes()).hexdigest()[:8]

    def get_title(**options):
        report = evaluate_images(real[:4], ganeval.FeatureDistance(real[4:8], **options))
        return report.meanings["features/fid"].title

    with pytest.raises(ValueError, match=rf"starts with 6726825d, got inception\.pth with {file_hash}"):
        get_title(network="inception.pth")
    assert get_title(network="inception.pth", allow_unpublished_weights=True) == "Fréchet distance (custom Inception)"

    # The random weights now act as the published ones, which are downloaded from a local file.
    monkeypatch.setenv("TORCH_HOME", "torch")
    monkeypatch.setattr(feature_extractor_inceptionv3, "URL_INCEPTION_V3", Path("inception.pth").resolve().as_uri())
    with pytest.raises(OSError, match=r"Could not download .* invalid hash"):
        get_title()
    monkeypatch.setattr(extractors, "PUBLISHED_INCEPTION_HASH", file_hash)
    assert get_title() == "FID (Inception-v3)"


def test_published_hash_is_that_of_torch_fidelity():
    assert feature_extractor_inceptionv3.URL_INCEPTION_V3.endswith(f"-{extractors.PUBLISHED_INCEPTION_HASH}.pth")


def test_callback_rejects_weights_file_without_executing_its_code(real):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    Path("weights.pth").write_bytes(pickle.dumps(DirectoryCreator(), protocol=2))
    metric = ganeval.FeatureDistance(real, network="weights.pth", allow_unpublished_weights=True)
    with pytest.raises(OSError, match="Inception's weights"):
        ganeval.Callback(ganeval.from_images(real[:8]), [metric], every=1, log_dir="logs")
    assert not Path("executed").exists()


@pytest.mark.slow
def test_cli_prints_counts_with_every_dinov2_score(real, capsys, tiny_dinov2_directory):
    write_images("real", real[:6])
    write_images("samples", add_noise(real[6:11], 30))
    main(["score", "samples", "--real", "real", "--metrics", "features", "--network", tiny_dinov2_directory])
    output = " ".join(capsys.readouterr().out.split())
    assert "Fréchet distance (DINOv2)" in output
    assert "fid" not in output.lower()
    assert output.count("5 samples against 6 real images, with DINOv2") == 4
    assert tiny_dinov2_directory not in output


def test_dinov2_distance_is_not_called_fid(real, tiny_dinov2_directory):
    report = evaluate_images(real[:4], ganeval.FeatureDistance(real[4:8], network=tiny_dinov2_directory))
    assert report.meanings["features/fid"].title == "Fréchet distance (DINOv2)"
    assert [tag for tag, meaning in report.meanings.items() if "ID" in meaning.title + meaning.text] == []
