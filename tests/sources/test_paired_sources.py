"""Sources with inputs and targets."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import BrightnessMetric, get_training_state, write_images
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

import ganeval
from ganeval.adapters import adapt_source
from ganeval.images.transforms import tensor_to_pil
from ganeval.sources import batching

IMAGES = torch.randint(0, 256, (6, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
SMALL_IMAGES = IMAGES[:, :, ::2, ::2]


class RandomCropDataset(Dataset):
    load_count = 0

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        self.load_count += 1
        offset = np.random.randint(8)
        crop = IMAGES[index, :, offset : offset + 8, :8] / 255
        return {"lq": crop, "gt": crop, "lq_path": f"low/{index}.png"}


class NoisyGenerator(nn.Module):
    def forward(self, inputs, z):
        return inputs.mul_(0.9).add_(0.02 * z[:, :, None, None])


def capture_inputs(inputs, **options):
    """Return the first call's inputs, and the batch."""
    calls = []

    def generate_images(batch, prompts, generators):
        calls.append(batch)
        return IMAGES[: len(batch)]

    source = ganeval.from_function(generate_images, inputs=inputs, **options)
    batch = source.draw(range(source.size))
    return calls[0], batch


@pytest.mark.parametrize(
    "create_pairs",
    [
        lambda: TensorDataset(SMALL_IMAGES, IMAGES),
        lambda: DataLoader(TensorDataset(SMALL_IMAGES, IMAGES), 4, shuffle=True),
        lambda: DataLoader(TensorDataset(SMALL_IMAGES, IMAGES), 4, collate_fn=lambda rows: default_collate(rows)),
        lambda: iter(DataLoader(TensorDataset(SMALL_IMAGES, IMAGES), 4)),
        lambda: zip(SMALL_IMAGES, IMAGES, strict=True),
    ],
)
def test_dataset_of_pairs_supplies_targets(create_pairs):
    _, batch = capture_inputs(create_pairs())
    assert torch.equal(torch.stack(batch.inputs), SMALL_IMAGES)
    assert torch.equal(torch.stack(batch.targets), IMAGES)


@pytest.mark.parametrize(
    "keys", [("lq", "gt"), ("A", "B"), ("conditioning_image", "image"), ("original_image", "edited_image")]
)
def test_dict_rows_supply_targets_and_prompts(keys):
    rows = [{keys[1]: IMAGES[0], keys[0]: SMALL_IMAGES[0], "edit_prompt": "a cat", "A_paths": "0.png"}]
    _, batch = capture_inputs(rows)
    assert torch.equal(batch.inputs[0], SMALL_IMAGES[0])
    assert torch.equal(batch.targets[0], IMAGES[0])
    assert batch.samples[0].prompt == "a cat"
    assert capture_inputs(rows, targets=False)[1].targets is None


def test_class_labels_are_not_targets():
    assert capture_inputs(TensorDataset(IMAGES, torch.arange(6)))[1].targets is None


def test_random_crop_is_loaded_once_without_changing_random_state():
    dataset = RandomCropDataset()
    generator = nn.Identity()
    expected_state = get_training_state(generator)
    source = ganeval.from_generator(generator, inputs=dataset, value_range=(0, 1))
    dataset.load_count = 0
    (batch,) = batching.iterate_batches(source, range(6))
    assert dataset.load_count == 6
    assert torch.equal(torch.stack(batch.images), torch.stack(batch.targets))
    assert torch.equal(source.draw([4]).targets[0], batch.targets[4])
    assert get_training_state(generator) == expected_state


@pytest.mark.parametrize(("mode", "channel_count"), [("L", 1), ("LA", 2), ("RGB", 3), ("RGBA", 4)])
def test_files_keep_their_channels(mode, channel_count):
    pixels = torch.cat([IMAGES[0], IMAGES[1]])[:channel_count]
    Image.frombytes(mode, (16, 16), pixels.permute(1, 2, 0).numpy().tobytes()).save("0.png")
    inputs, batch = capture_inputs(".", value_range=(-1, 1))
    assert torch.allclose(inputs[0], pixels / 127.5 - 1, atol=1e-6)
    assert torch.equal(batch.inputs[0][0], pixels[0])
    assert batch.inputs[0].shape == (3, 16, 16)


def test_grey_file_among_colour_files_is_expanded():
    write_images("low", IMAGES[:2])
    Image.fromarray(IMAGES[2, 0].numpy()).save("low/2.png")
    assert capture_inputs("low")[0].shape == (3, 3, 16, 16)


def test_16_bit_files_are_scaled_from_their_full_range():
    Image.fromarray(IMAGES[0, 0].numpy().astype(np.uint16) * 257).save("0.png")
    inputs, batch = capture_inputs(".", targets=".", value_range=(-1, 1))
    assert torch.allclose(inputs[0, 0], IMAGES[0, 0] / 127.5 - 1, atol=1e-6)
    assert torch.equal(batch.targets[0][0], IMAGES[0, 0])


@pytest.mark.parametrize("expected", [IMAGES[:, 0].long(), IMAGES.repeat(1, 3, 1, 1) * 7.0, IMAGES[:, :1].int()])
def test_floats_and_label_maps_are_unchanged(expected):
    inputs, batch = capture_inputs(expected, value_range=(-1, 1))
    assert inputs.dtype == expected.dtype
    assert torch.equal(inputs, expected)
    assert batch.inputs[0].shape == (3, 16, 16)
    assert len(batch.inputs[0].unique()) > 50


def test_input_range_overrides_value_range():
    inputs, _ = capture_inputs(IMAGES, value_range=(-1, 1), input_range=ganeval.Normalised(0.5, 0.25))
    assert torch.allclose(inputs, (IMAGES / 255 - 0.5) / 0.25)


@pytest.mark.parametrize("seed", range(5))
def test_mixed_sizes_ignore_batching_and_are_not_modified(seed):
    rng = np.random.default_rng(seed)
    inputs = [image[:, : rng.choice([8, 12]), :] / 127.5 - 1 for image in IMAGES]
    expected_inputs = [image.clone() for image in inputs]
    source = ganeval.from_generator(NoisyGenerator(), z_shape=3, inputs=inputs, targets=inputs, value_range=(-1, 1))
    indices = rng.permutation(6).tolist()
    for index, image in zip(indices, source.draw(indices).images, strict=True):
        assert torch.equal(image, source.draw([index]).images[0])
    assert all(map(torch.equal, inputs, expected_inputs))


def test_batches_are_limited_by_target_pixels(monkeypatch):
    monkeypatch.setattr(batching, "BATCH_PIXEL_BUDGET", 2 * 16 * 16)
    source = ganeval.from_generator(nn.Upsample(16), inputs=SMALL_IMAGES, targets=IMAGES, value_range=(0, 1))
    assert [len(batch.targets) for batch in batching.iterate_batches(source, range(6))] == [2, 2, 2]


def test_sample_count_defaults_to_input_count_and_subsets_are_spread():
    source = ganeval.from_generator(nn.Identity(), inputs=IMAGES, value_range=(-1, 1))
    assert len(ganeval.Callback(source, BrightnessMetric(), every=1, log_dir="logs")(1).samples) == 6
    assert len(ganeval.evaluate(source, BrightnessMetric(), num_samples=8).samples) == 8
    assert ganeval.evaluate(source, BrightnessMetric(), num_samples=2).samples[1].index >= 3


def test_nan_and_black_outputs_are_diverged_unless_target_is_black():
    outputs = torch.zeros(3, 3, 16, 16)
    outputs[0] = torch.nan
    targets = [IMAGES[0], IMAGES[1], IMAGES[2] * 0]
    source = ganeval.from_function(lambda *_: outputs, inputs=IMAGES[:3], targets=targets, value_range=(0, 1))
    assert [sample.status for sample in source.draw(range(3)).samples] == ["diverged", "diverged", "ok"]


def test_directories_are_paired_by_stem():
    write_images("outputs", IMAGES[[3, 1]], ["3_5000.png", "1_5000.png"])
    write_images("low", SMALL_IMAGES, [f"{index}x2.png" for index in range(6)])
    write_images("high", IMAGES, [f"{index}.bmp" for index in range(6)])
    batch = ganeval.from_images("outputs", inputs="low", targets="high").draw([0, 1])
    assert torch.equal(torch.stack(batch.inputs), SMALL_IMAGES[[1, 3]])
    assert torch.equal(torch.stack(batch.targets), IMAGES[[1, 3]])


def test_pix2pix_results_directory_supplies_all_roles():
    write_images("results", IMAGES[:3], ["1_fake_B.png", "1_real_A.png", "1_real_B.png"])
    source = ganeval.from_images("results", inputs="results", targets="results")
    batch = source.draw(range(source.size))
    assert torch.equal(torch.stack(batch.images + batch.inputs + batch.targets), IMAGES[:3])


@pytest.mark.parametrize(("direction", "expected_indices"), [("AtoB", [0, 1]), ("BtoA", [1, 0])])
def test_side_by_side_files_are_split(direction, expected_indices):
    write_images("pairs", [torch.cat([IMAGES[0], IMAGES[1]], 2)])
    _, batch = capture_inputs(ganeval.split_side_by_side("pairs", direction))
    assert torch.equal(torch.stack(batch.inputs + batch.targets), IMAGES[expected_indices])


def test_unreadable_input_or_target_excludes_its_sample(tmp_path):
    write_images("low", IMAGES[:3])
    write_images("high", IMAGES[:3])
    Path("low/0.png").write_text("damaged")
    Path("high/1.png").write_text("damaged")
    source = ganeval.from_generator(nn.Identity(), inputs=tmp_path / "low", targets="high", value_range=(-1, 1))
    samples = ganeval.evaluate(source, BrightnessMetric()).samples
    assert [sample.status for sample in samples] == ["unreadable", "unreadable", "ok"]
    assert samples[1].note.startswith("Its target 1.png is unreadable")
    assert str(tmp_path) not in samples[0].note


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": IMAGES[:2]}, "targets must have one entry for each of the 6 inputs, got 2"),
        ({"targets": SMALL_IMAGES}, "output for 0.png must have the size of its target, 8×8, got 16×16"),
        ({"targets": IMAGES.float()}, "targets has an invalid image. value_range is"),
        ({"inputs": None, "targets": IMAGES}, "require inputs"),
        ({"inputs": None}, "z_shape must be"),
        ({"inputs": []}, "inputs must contain at least one"),
        ({"inputs": "missing"}, "inputs must be an existing directory"),
        ({"inputs": [{"left": IMAGES[0], "right": IMAGES[1]}]}, r"got \['left', 'right'\]"),
        ({"inputs": TensorDataset(IMAGES, IMAGES[:, :1], IMAGES)}, "more than two images"),
        ({"input_range": (1, 0)}, "input_range must be"),
    ],
)
def test_invalid_argument_raises(options, message):
    options = {"inputs": write_images("low", IMAGES), "value_range": (-1, 1)} | options
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        ganeval.from_generator(nn.Identity(), **options).draw([0])


def test_duck_typed_source_declares_targets():
    assert adapt_source(SimpleNamespace(size=1, prompts=None, draw=None, has_targets=True)).has_targets


@pytest.mark.parametrize("convert", [tensor_to_pil, torch.Tensor.numpy, torch.Tensor.clone])
def test_pairs_of_iterator_can_be_read_repeatedly(real, convert):
    rows = ((convert(image // 2), convert(image)) for image in real[:3])
    source = ganeval.from_images(real[:3], inputs=rows)
    for _ in range(2):
        batch = source.draw(range(3))
        assert torch.equal(torch.stack(batch.inputs), real[:3] // 2)
        assert torch.equal(torch.stack(batch.targets), real[:3])
