import pytest
import torch
from torch.nn import functional as F
from torchvision.transforms.functional import gaussian_blur

import ganeval
from ganeval.reconstruction.alignment import estimate_shifts

pytestmark = pytest.mark.slow


def round_to_uint8(values):
    return values.round().clamp(0, 255).to(torch.uint8)


def shift_images(images, down, right):
    transform = torch.tensor([[1, 0, -2 * right / images.shape[3]], [0, 1, -2 * down / images.shape[2]]])
    grid = F.affine_grid(transform.expand(len(images), 2, 3), images.shape, align_corners=False)
    return F.grid_sample(images, grid, "bicubic", "reflection", align_corners=False)


def reduce_images(images):
    return F.avg_pool2d(images, 4).round()


def list_findings(outputs, targets, *metrics):
    outputs, inputs, targets = map(round_to_uint8, (outputs, reduce_images(targets), targets))
    source = ganeval.from_images(outputs, inputs=inputs, targets=targets)
    return ganeval.evaluate(source, [ganeval.ReconstructionError(), *metrics]).findings


@pytest.mark.parametrize(
    ("expected_kind", "expected_text", "create_outputs"),
    [
        ("ignores conditioning", "chance level", lambda targets: targets.roll(7, 0)),
        ("returns its input", "64 of 64", lambda targets: F.interpolate(reduce_images(targets), 32)),
        ("returns its input", "64 of 64", lambda targets: F.interpolate(reduce_images(targets), 32, mode="bilinear")),
        ("misalignment", "-1.0 px in x and 0.0 px in y", lambda targets: shift_images(targets, 0, -1)),
        ("blur", "blurred", lambda targets: gaussian_blur(targets, 5, 0.7)),
        ("colour", "too orange", lambda targets: targets + torch.tensor([10.0, 0, 0]).view(3, 1, 1)),
        ("colour", "BGR", lambda targets: targets.flip(1)),
    ],
)
def test_injected_defect_is_only_finding(targets, expected_kind, expected_text, create_outputs):
    (finding,) = list_findings(create_outputs(targets), targets)
    assert finding.kind == expected_kind
    assert expected_text in finding.text
    assert len(finding.samples) > 32


def test_accurate_outputs_are_not_copies_of_their_targets(targets):
    outputs = targets + torch.randn_like(targets)
    assert list_findings(outputs, targets, ganeval.PixelDistance(round_to_uint8(targets))) == []


def test_other_real_images_are_still_copies(targets):
    findings = list_findings(targets[32:], targets[:32], ganeval.PixelDistance(round_to_uint8(targets)))
    assert "copies" in [finding.kind for finding in findings]


def test_defect_that_two_metrics_detect_is_listed_once(targets):
    outputs = targets + 10 * torch.randn_like(targets)
    findings = list_findings(outputs, targets, ganeval.PixelDistance(round_to_uint8(targets)))
    assert [finding.kind for finding in findings].count("noise") == 1


def test_identical_targets_do_not_look_like_ignored_inputs(targets):
    identical_targets = targets[:1].expand(32, -1, -1, -1)
    assert list_findings(identical_targets + torch.randn_like(identical_targets), identical_targets) == []


@pytest.mark.parametrize("seed", range(4))
def test_shift_is_estimated_to_fraction_of_pixel(targets, seed):
    torch.manual_seed(seed)
    shift = 6 * torch.rand(2) - 3
    images = round_to_uint8(shift_images(targets, *shift.tolist()))
    estimates = estimate_shifts(images, round_to_uint8(targets))
    torch.testing.assert_close(estimates.median(0).values, shift, atol=0.2, rtol=0)
