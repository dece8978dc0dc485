"""from_pipeline with a tiny Stable Diffusion pipeline, a DiT and a pretrained DDPM."""

from pathlib import Path

import pytest
import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    DiTPipeline,
    DiTTransformer2DModel,
    DPMSolverMultistepScheduler,
    EulerDiscreteScheduler,
)
from diffusers.training_utils import EMAModel
from helpers import BrightnessMetric, ConstantDetector, create_tiny_pipeline, get_training_state
from single_file import save_single_file

import ganeval
from ganeval.integrations.diffusers import from_pipeline

PROMPTS = ["a cat", "a dog", "a bus"]


def measure_brightness(source, **options):
    return [sample.brightness for sample in ganeval.evaluate(source, [BrightnessMetric()], **options).samples]


def test_pipeline_is_unmodified_and_results_ignore_batch_size():
    pipeline = create_tiny_pipeline()
    expected_state = get_training_state(pipeline.unet)
    expected_scheduler = pipeline.scheduler
    expected_timesteps = pipeline.scheduler.timesteps.tolist()
    expected_config = dict(pipeline.config)

    source = from_pipeline(pipeline, tuple(PROMPTS), num_inference_steps=2, negative_prompt="blurry")
    values = measure_brightness(source)
    assert len(set(values)) == 3
    assert measure_brightness(source, batch_size=1) == pytest.approx(values, abs=0.01)

    assert get_training_state(pipeline.unet) == expected_state
    assert pipeline.scheduler is expected_scheduler
    assert pipeline.scheduler.timesteps.tolist() == expected_timesteps
    assert dict(pipeline.config) == expected_config


def test_directory_single_file_and_components_generate_same_images(tiny_pipeline_directory):
    pipeline = create_tiny_pipeline()
    save_single_file(pipeline, "model.safetensors")
    expected = measure_brightness(from_pipeline(pipeline, PROMPTS, num_inference_steps=2))

    options = {"num_inference_steps": 2, "device": "cpu"}
    component_source = from_pipeline(tiny_pipeline_directory, PROMPTS, components={"unet": pipeline.unet}, **options)
    directory_source = from_pipeline(Path(tiny_pipeline_directory), PROMPTS, **options)
    single_file_source = from_pipeline("model.safetensors", PROMPTS, config=tiny_pipeline_directory, **options)
    assert pipeline.unet in component_source.modules
    for source in (component_source, directory_source, single_file_source):
        assert measure_brightness(source) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": None}, "requires prompts"),
        ({"prompts": "a cat"}, "list of one"),
        ({"classes": ["cat"]}, "classes must be None"),
        ({"steps": 2}, "must be a parameter .* got 'steps'"),
        ({"output_type": "pil"}, "'output_type' is reserved"),
        ({"pipeline": "model.ckpt"}, "pickle"),
        ({"dtype": torch.float16}, "require a model name or path"),
    ],
)
def test_invalid_argument_raises(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_pipeline(**{"pipeline": create_tiny_pipeline(), "prompts": PROMPTS} | arguments)


def test_prompt_file_supplies_metadata():
    Path("prompts.csv").write_text("prompt,category\na cat,pets\n")
    source = from_pipeline(create_tiny_pipeline(), "prompts.csv", num_inference_steps=1)
    assert source.draw([0]).samples[0].metadata == {"category": "pets"}


def test_words_beyond_token_limit_are_unchecked():
    prompt = "a cat " + "in a very long street " * 5 + "and a dog"
    source = from_pipeline(create_tiny_pipeline(), [prompt], num_inference_steps=1)
    (sample,) = ganeval.evaluate(source, [ganeval.ConceptDistance(ConstantDetector())]).samples
    assert sample.missing == ["cat"]
    assert "dog" in sample.unchecked


def test_censored_images_are_blank():
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
    from transformers import CLIPConfig, CLIPImageProcessor

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = CLIPConfig(text_config=sizes, vision_config=sizes | {"patch_size": 112}, projection_dim=8)
    safety_checker = StableDiffusionSafetyChecker(config)
    safety_checker.concept_embeds_weights.fill_(-2)  # Every image exceeds these thresholds.
    pipeline = create_tiny_pipeline()
    pipeline.register_modules(safety_checker=safety_checker, feature_extractor=CLIPImageProcessor())
    report = ganeval.evaluate(from_pipeline(pipeline, PROMPTS, num_inference_steps=1), [BrightnessMetric()])
    assert report.scalars["samples/blank"] == 1
    assert "brightness/mean" not in report.scalars


def test_nan_images_are_diverged():
    pipeline = create_tiny_pipeline()
    pipeline.unet.conv_out.bias.data.fill_(torch.nan)
    report = ganeval.evaluate(from_pipeline(pipeline, PROMPTS, num_inference_steps=1), [BrightnessMetric()])
    assert report.scalars["samples/diverged"] == 1


def test_ema_weights_are_used_and_training_weights_restored():
    pipeline = create_tiny_pipeline()
    ema = EMAModel(pipeline.unet.parameters())
    source_without_ema = from_pipeline(pipeline, PROMPTS, num_inference_steps=2)
    expected = measure_brightness(source_without_ema)
    pipeline.unet.conv_out.bias.data += 1
    expected_state = get_training_state(pipeline.unet)
    assert measure_brightness(from_pipeline(pipeline, PROMPTS, ema=ema, num_inference_steps=2)) == expected
    assert measure_brightness(source_without_ema) != expected
    assert get_training_state(pipeline.unet) == expected_state


def test_class_conditional_pipeline_receives_label_ids():
    transformer = DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=4, num_layers=1, sample_size=16, out_channels=8
    )
    vae = AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    pipeline = DiTPipeline(transformer, vae, DDIMScheduler(), id2label={3: "tabby, tabby cat", 7: "beagle"})
    received_labels = []
    transformer.register_forward_pre_hook(
        lambda _, __, kwargs: received_labels.append(kwargs["class_labels"].tolist()), with_kwargs=True
    )
    source = from_pipeline(pipeline, classes=["beagle", "tabby"], num_inference_steps=1, guidance_scale=1)
    report = ganeval.evaluate(source, [BrightnessMetric()], num_samples=3)
    assert [sample.prompt for sample in report.samples] == ["beagle", "tabby", "beagle"]
    assert received_labels == [[7, 3, 7]]


@pytest.mark.slow
def test_pretrained_unconditional_pipeline():
    source = from_pipeline("google/ddpm-cifar10-32", num_inference_steps=5)
    samples = ganeval.evaluate(source, [BrightnessMetric()], num_samples=2).samples
    assert [sample.status for sample in samples] == ["ok", "ok"]
    assert [sample.size for sample in samples] == [(32, 32), (32, 32)]
    expected = measure_brightness(source, num_samples=2, batch_size=1)
    assert [sample.brightness for sample in samples] == pytest.approx(expected, abs=0.5)


def measure_brightness_directly(pipeline):
    def generate_images(prompts, generators):
        return pipeline(prompts, generator=generators, num_inference_steps=2, output_type="np").images

    return measure_brightness(ganeval.from_function(generate_images, prompts=PROMPTS, value_range=(0, 1)))


def set_prediction_type(pipeline):
    pipeline.scheduler.register_to_config(prediction_type="v_prediction")


def replace_scheduler(pipeline):
    pipeline.scheduler = EulerDiscreteScheduler(steps_offset=1)


def rescale_alphas(pipeline):
    pipeline.scheduler.alphas_cumprod = pipeline.scheduler.alphas_cumprod.sqrt()


@pytest.mark.parametrize("change_scheduler", [set_prediction_type, replace_scheduler, rescale_alphas])
def test_scheduler_changes_apply_to_next_evaluation(change_scheduler):
    pipeline = create_tiny_pipeline()
    source = from_pipeline(pipeline, PROMPTS, num_inference_steps=2)
    initial = measure_brightness(source)
    change_scheduler(pipeline)
    actual = measure_brightness(source)
    assert pipeline.scheduler.num_inference_steps is None
    assert actual != initial
    assert actual == measure_brightness_directly(pipeline)


@pytest.mark.filterwarnings("ignore:The configuration file of this scheduler")
def test_scheduler_component_keeps_user_settings_and_constructor_corrections(tiny_pipeline_directory):
    scheduler = DDIMScheduler()
    source = from_pipeline(
        tiny_pipeline_directory, PROMPTS, components={"scheduler": scheduler}, device="cpu", num_inference_steps=2
    )
    scheduler.register_to_config(prediction_type="v_prediction")
    reference = create_tiny_pipeline()
    set_prediction_type(reference)
    assert measure_brightness(source) == pytest.approx(measure_brightness_directly(reference), abs=0.01)
    assert scheduler.config.clip_sample
    assert scheduler.config.steps_offset == 0


def test_scheduler_that_holds_autograd_tensors_is_copied():
    pipeline = create_tiny_pipeline()
    pipeline.scheduler = DPMSolverMultistepScheduler(steps_offset=1)
    source = from_pipeline(pipeline, PROMPTS, num_inference_steps=2)
    expected = measure_brightness(source)
    pipeline.scheduler.set_timesteps(4)
    latents = torch.ones(1, 4, 16, 16, requires_grad=True)
    pipeline.scheduler.step(latents, pipeline.scheduler.timesteps[0], latents)
    assert measure_brightness(source) == expected
    assert pipeline.scheduler.step_index == 1


@pytest.mark.filterwarnings("error:.*torch_dtype")
def test_dtype_is_applied_without_deprecation_warning(tiny_pipeline_directory):
    save_single_file(create_tiny_pipeline(), "model.safetensors")
    for model, config in ((tiny_pipeline_directory, None), ("model.safetensors", tiny_pipeline_directory)):
        source = from_pipeline(model, PROMPTS, config=config, dtype=torch.bfloat16, device="cpu")
        assert {module.dtype for module in source.modules} == {torch.bfloat16}
