"""Schedulers by name, against the schedulers that a user would assign to the pipeline."""

import diffusers
import pytest
import torch
from helpers import create_tiny_pipeline

from ganeval.integrations._diffusers_scheduler_names import create_scheduler, parse_scheduler_name
from ganeval.integrations.diffusers import from_pipeline

pytestmark = pytest.mark.filterwarnings("ignore:__array:DeprecationWarning")  # diffusers passes tensors to NumPy.

NOISE_SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def generate_image(source):
    return source.draw([0]).images[0]


def create_source(pipeline, **options):
    return from_pipeline(pipeline, ["a cat"], num_inference_steps=4, **options)


@pytest.fixture
def pipeline():
    pipeline = create_tiny_pipeline()
    pipeline.scheduler = diffusers.PNDMScheduler(**NOISE_SCHEDULE, steps_offset=1, skip_prk_steps=True)
    return pipeline


@pytest.mark.parametrize(
    ("name", "class_name", "options"),
    [
        ("ddim", "DDIMScheduler", {"clip_sample": False}),
        ("DDPM", "DDPMScheduler", {"clip_sample": False}),
        ("deis", "DEISMultistepScheduler", {}),
        ("dpm++", "DPMSolverMultistepScheduler", {}),
        ("DPM++ 2M Karras", "DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
        ("dpmpp_2m_sde", "DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
        ("dpm2", "KDPM2DiscreteScheduler", {}),
        ("DPM2 a", "KDPM2AncestralDiscreteScheduler", {}),
        ("euler", "EulerDiscreteScheduler", {}),
        ("euler_ancestral", "EulerAncestralDiscreteScheduler", {}),
        ("heun", "HeunDiscreteScheduler", {}),
        ("lcm", "LCMScheduler", {}),
        ("lms", "LMSDiscreteScheduler", {}),
        ("uni_pc", "UniPCMultistepScheduler", {}),
        ("DPMSolverSinglestepScheduler", "DPMSolverSinglestepScheduler", {}),
    ],
)
def test_name_equals_assigned_scheduler_and_leaves_pipeline_unchanged(pipeline, name, class_name, options):
    original_scheduler = pipeline.scheduler
    expected_configs = (dict(pipeline.config), dict(original_scheduler.config))
    image = generate_image(create_source(pipeline, scheduler=name))
    assert pipeline.scheduler is original_scheduler
    assert (dict(pipeline.config), dict(original_scheduler.config)) == expected_configs
    assert original_scheduler.num_inference_steps is None
    assert not torch.equal(image, generate_image(create_source(pipeline)))

    pipeline.scheduler = getattr(diffusers, class_name).from_config(original_scheduler.config, **options)
    assert torch.equal(image, generate_image(create_source(pipeline)))


def test_named_scheduler_follows_later_config_change(pipeline):
    source = create_source(pipeline, scheduler="euler")
    pipeline.scheduler.register_to_config(prediction_type="v_prediction")
    image = generate_image(source)
    pipeline.scheduler = diffusers.EulerDiscreteScheduler(**NOISE_SCHEDULE, prediction_type="v_prediction")
    assert torch.equal(image, generate_image(create_source(pipeline)))


def test_short_name_replaces_solver_options_but_not_default_noise_schedule():
    original = diffusers.DPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++", use_karras_sigmas=True)
    config = create_scheduler(parse_scheduler_name("dpm++"), original).config
    assert config.algorithm_type == "dpmsolver++"
    assert not config.use_karras_sigmas
    assert torch.equal(create_scheduler(parse_scheduler_name("heun"), original).betas, original.betas)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("eular", "one of ddim, .* got 'eular'"),
        ("AutoencoderKL", "got 'AutoencoderKL'"),
        ("ddim-karras", "must not end in -karras for DDIMScheduler"),
        ("FlowMatchEulerDiscreteScheduler", "must reproduce the noise schedule"),
        (diffusers.DDIMScheduler(), "must be a name, got a DDIMScheduler"),
    ],
)
def test_invalid_name_raises(pipeline, name, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create_source(pipeline, scheduler=name)


def test_zero_terminal_snr_is_kept_or_refused(pipeline):
    pipeline.scheduler = diffusers.DDIMScheduler(rescale_betas_zero_snr=True, prediction_type="v_prediction")
    assert create_scheduler(parse_scheduler_name("euler"), pipeline.scheduler).config.rescale_betas_zero_snr
    with pytest.raises(ValueError, match="must reproduce the noise schedule"):
        create_source(pipeline, scheduler="pndm")


def test_pipeline_without_input_scaling_refuses_euler():
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    unet = diffusers.UNet2DModel(sample_size=8, norm_num_groups=4, **blocks)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    assert generate_image(from_pipeline(pipeline, scheduler="ddim", num_inference_steps=2)).shape == (3, 8, 8)
    with pytest.raises(ValueError, match=r"no input scaling for DDPMPipeline.* got 'euler'"):
        from_pipeline(pipeline, scheduler="euler")


def test_combined_pipeline_is_refused(pipeline):
    pipeline.decoder_pipe = create_tiny_pipeline()  # Kandinsky's combined pipelines delegate to such an attribute.
    with pytest.raises(ValueError, match="scheduler must be None"):
        create_source(pipeline, scheduler="ddim")
