"""Tests marked `gpu` need a CUDA device. Without one, the device placement test runs on a simulated GPU."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import ToyGenerator, add_noise, create_source
from scipy.stats import spearmanr
from simulated_gpu import simulate_gpu
from torch.nn import functional as F

import ganeval
from ganeval.csed.predictors.runners import JudgeRunner
from ganeval.models.defaults import DEFAULT_JUDGE

pytestmark = pytest.mark.slow


def run_callback(source, metrics, **options):
    callback = ganeval.Callback(source, metrics, every=1, log_dir="logs", on_error="raise", **options)
    return callback(1)


def test_metrics_place_all_tensors_on_gpu(real, photo):
    """An operation that mixes CPU and GPU tensors raises, on the simulated GPU as on a real one."""
    with nullcontext() if torch.cuda.is_available() else simulate_gpu():
        source = create_source(ToyGenerator().cuda())
        pixel_distance = ganeval.PixelDistance(real[:64])
        assert len(run_callback(source, [pixel_distance], num_samples=16).samples) == 16
        assert pixel_distance.fit(source, steps=2, num_samples=16).validation["steps"] == 2

        images = (add_noise(real[:2], 30).cuda() / 255).requires_grad_()
        loss = pixel_distance.loss(images, value_range=(0, 1))
        pixel_distance.offload()  # A callback may do this before the training loop's backward pass.
        loss.backward()
        assert images.grad.is_cuda
        assert images.grad.abs().sum() > 0

        paired_source = ganeval.from_generator(
            torch.nn.Conv2d(3, 3, 1).cuda(), inputs=real[:16], targets=real[:16], value_range=(-1, 1)
        )
        assert run_callback(paired_source, [ganeval.ReconstructionError(), pixel_distance]).samples[0].psnr > 0

        # float32 is used because the simulated GPU computes on the CPU, where float16 is slow.
        metrics = [
            ganeval.ConceptDistance(precision="float32"),
            ganeval.PixelDistance([photo] * 4, size=48, detail_size=64),
        ]
        photos = ganeval.from_images([photo.reduce(2)], prompts=["a woman and a dog"])
        (sample,) = ganeval.evaluate(photos, metrics, device="cuda").samples
        assert sample.missing == ["dog"]
        assert 0 <= sample.pd <= 1


@pytest.mark.gpu
def test_pd_ranking_on_gpu_matches_cpu(photo):
    corners = np.random.default_rng(0).integers(380, size=(90, 2)).tolist()
    crops = [photo.crop((x, y, x + 100, y + 100)) for x, y in corners]

    def evaluate_crops(device):
        metric = ganeval.PixelDistance(crops[:50], size=48, detail_size=64)
        return ganeval.evaluate(ganeval.from_images(crops[50:]), [metric], device=device)

    cpu_report = evaluate_crops("cpu")
    gpu_report = evaluate_crops("cuda")
    cpu_scores = [sample.pd for sample in cpu_report.samples]
    gpu_scores = [sample.pd for sample in gpu_report.samples]
    assert gpu_report.scalars == pytest.approx(cpu_report.scalars, rel=0.05, abs=0.03)
    assert spearmanr(gpu_scores, cpu_scores).statistic > 0.97


@pytest.mark.gpu
def test_pd_scalars_on_gpu_match_cpu_for_small_images(real):
    source = ganeval.from_images(add_noise(real[:64], 10))
    cpu_report = ganeval.evaluate(source, [ganeval.PixelDistance(real[64:])], device="cpu")
    gpu_report = ganeval.evaluate(source, [ganeval.PixelDistance(real[64:])], device="cuda")
    assert gpu_report.scalars == pytest.approx(cpu_report.scalars, rel=0.05, abs=0.01)


@pytest.mark.gpu
def test_csed_on_gpu_matches_cpu(photo):
    source = ganeval.from_images([photo], prompts=["a woman and a dog"])
    cpu_report = ganeval.evaluate(source, [ganeval.ConceptDistance()], device="cpu")
    gpu_report = ganeval.evaluate(source, [ganeval.ConceptDistance()], device="cuda")
    assert cpu_report.samples[0].missing == ["dog"]
    assert gpu_report.samples[0].missing == ["dog"]
    assert gpu_report.scalars == pytest.approx(cpu_report.scalars, rel=0.05, abs=0.01)


@pytest.mark.gpu
def test_batched_judge_on_gpu_matches_per_image_judge_on_cpu(photo):
    """The images differ in size and in question count. The last has too many questions for one forward pass."""
    crops = [photo, photo.crop((0, 0, 150, 300)), photo.crop((180, 100, 360, 330))]
    images = ganeval.from_images(crops).draw(range(3)).images
    nouns = ["person", "flag", "tie", "dog", "hat", "striped umbrella"]
    templates = ["a {}?", "is there a {}?", "is it a {}?", "is the {} blue?"]
    questions = [template.format(noun) for template in templates for noun in nouns]
    questions_per_image = [questions[6:9], questions[7:8], questions]

    judge = JudgeRunner(DEFAULT_JUDGE, "float32")
    cpu_answers = judge(images, questions_per_image)
    judge.move_model("cuda")
    gpu_answers = judge(images, questions_per_image)
    judge.offload_model()
    assert gpu_answers == [pytest.approx(answers, abs=0.02) for answers in cpu_answers]


@pytest.mark.gpu
def test_callback_preserves_cuda_random_state(real):
    source = create_source(ToyGenerator().cuda())
    expected_state = torch.cuda.get_rng_state()
    assert run_callback(source, [ganeval.PixelDistance(real)])
    assert torch.equal(torch.cuda.get_rng_state(), expected_state)


@pytest.mark.gpu
@pytest.mark.parametrize(("offload", "max_retained_bytes"), [(False, 300e6), (True, 40e6)])  # cuBLAS keeps a workspace.
def test_memory_use_at_512_px(real, offload, max_retained_bytes):
    images = F.interpolate(real[:64], 512)
    source = ganeval.from_function(lambda prompts, _: images[: len(prompts)].cuda(), prompts=["a dog"])
    initial_bytes = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    metrics = [ganeval.PixelDistance(images.flip(2)), ganeval.ConceptDistance()]

    assert run_callback(source, metrics, num_samples=64, offload=offload)
    assert torch.cuda.max_memory_allocated() - initial_bytes < 3e9
    assert torch.cuda.memory_allocated() - initial_bytes < max_retained_bytes
