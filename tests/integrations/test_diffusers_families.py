"""Pipelines other than Stable Diffusion 1, with tiny random weights, and their mixed dtypes and offloading."""

import copy
import shlex
from pathlib import Path

import accelerate
import diffusers
import pytest
import safetensors.torch
import torch
import transformers
from helpers import (
    TINY_TRANSFORMER_SIZES,
    BrightnessMetric,
    ConstantDetector,
    create_letter_tokenizer,
    create_tiny_pipeline,
)

import ganeval
from ganeval.cli import main
from ganeval.integrations._diffusers_loading import detect_pipeline_class_name, select_default_dtype
from ganeval.integrations.diffusers import from_pipeline
from ganeval.sources.samplers import count_encoded_characters


def create_tiny_clip():
    config = transformers.CLIPTextConfig(
        vocab_size=56, bos_token_id=54, eos_token_id=55, projection_dim=16, **TINY_TRANSFORMER_SIZES
    )
    return transformers.CLIPTextModelWithProjection(config)


def create_tiny_t5():
    config = transformers.T5Config(vocab_size=56, d_model=32, d_kv=8, d_ff=8, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config)


def create_tiny_sd3(t5=None):
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=16,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=32,
        caption_projection_dim=16,
        pooled_projection_dim=32,
    )
    vae = create_tiny_pipeline().vae
    vae.register_to_config(shift_factor=0.0)
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        text_encoder=create_tiny_clip(),
        tokenizer=create_letter_tokenizer(),
        text_encoder_2=create_tiny_clip(),
        tokenizer_2=create_letter_tokenizer(),
        text_encoder_3=t5,
        tokenizer_3=create_letter_tokenizer(),
    )


def evaluate_one_sample(pipeline, metric=None, prompt="a cat", **options):
    source = from_pipeline(pipeline, [prompt], num_inference_steps=1, **options)
    return ganeval.evaluate(source, [metric or BrightnessMetric()]).samples[0]


def record_output_dtypes(layer):
    dtypes = set()
    layer.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    return dtypes


def test_float32_vae_is_excluded_from_autocast():
    pipeline = create_tiny_pipeline()
    pipeline.text_encoder.bfloat16()
    vae_dtypes = record_output_dtypes(pipeline.vae.decoder.conv_in)
    unet_dtypes = record_output_dtypes(pipeline.unet.conv_in)
    assert evaluate_one_sample(pipeline).status == "ok"
    assert vae_dtypes == {torch.float32}
    assert unet_dtypes == {torch.bfloat16}
    assert not pipeline.vae.decoder._forward_pre_hooks
    assert not torch.is_autocast_enabled("cpu")


def test_vae_keeps_its_dtype_when_decoding_fails():
    pipeline = create_tiny_pipeline()
    pipeline.vae.bfloat16()

    def upcast_and_interrupt(*_):
        pipeline.vae.float()  # SDXL does this before decoding.
        raise KeyboardInterrupt

    pipeline.vae.decoder.register_forward_pre_hook(upcast_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        evaluate_one_sample(pipeline)
    assert pipeline.vae.dtype == torch.bfloat16
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("denoiser_dtype", [torch.bfloat16, torch.float32])
def test_t5_keeps_its_float32_layer(denoiser_dtype):
    pipeline = create_tiny_sd3(create_tiny_t5()).to(dtype=torch.bfloat16)
    pipeline.transformer.to(denoiser_dtype)
    float32_layer = pipeline.text_encoder_3.encoder.block[0].layer[1].DenseReluDense.wo.float()
    pipeline.text_encoder_3.encoder.final_layer_norm.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    layer_dtypes = record_output_dtypes(float32_layer)
    assert evaluate_one_sample(pipeline).status == "ok"
    assert layer_dtypes == {torch.float32}


def test_sd3_without_t5_has_token_limit_of_clip():
    prompt = "a cat " + "in a very long street " * 5 + "and a dog"
    sample = evaluate_one_sample(create_tiny_sd3(), ganeval.ConceptDistance(ConstantDetector()), prompt)
    assert sample.missing == ["cat"]
    assert "dog" in sample.unchecked


def test_scheduler_name_selects_flow_matching_class():
    pipeline = create_tiny_sd3()
    expected = evaluate_one_sample(pipeline).brightness
    assert evaluate_one_sample(pipeline, scheduler="euler").brightness == expected
    with pytest.raises(ValueError, match="noise schedule of the model's FlowMatchEulerDiscreteScheduler, got 'ddim'"):
        evaluate_one_sample(pipeline, scheduler="ddim")


def test_pipeline_with_signed_tensor_output_gives_correct_pixels():
    unet = diffusers.UNet2DConditionModel.from_config(
        create_tiny_pipeline().unet.config, in_channels=3, out_channels=6, cross_attention_dim=32
    )
    scheduler = diffusers.DDPMScheduler(variance_type="learned_range")
    pipeline = diffusers.IFPipeline(
        create_letter_tokenizer(), create_tiny_t5(), unet, scheduler, None, None, None, False
    )
    sample = evaluate_one_sample(pipeline, clean_caption=False)
    assert sample.note is None
    assert 100 < sample.brightness < 155  # The image is noise with a grey mean.


def test_offloaded_pipeline_is_scored_on_its_execution_device():
    pipeline = create_tiny_pipeline()
    expected = evaluate_one_sample(pipeline).brightness
    for module in (
        pipeline.vae,
        pipeline.text_encoder,
        pipeline.unet,
    ):  # As enable_sequential_cpu_offload does for a GPU.
        accelerate.cpu_offload(module, torch.device("cpu"))
    assert next(pipeline.unet.parameters()).device.type == "meta"
    metric = BrightnessMetric()
    devices = []
    metric.prepare = lambda _, device: devices.append(device.type)
    assert evaluate_one_sample(pipeline, metric).brightness == pytest.approx(expected, abs=0.01)
    assert devices == ["cpu"]


@pytest.mark.parametrize(
    ("tensor_name", "class_name"),
    [
        ("model.diffusion_model.joint_blocks.0.x_block.attn.qkv.weight", "StableDiffusion3Pipeline"),
        ("double_blocks.0.img_attn.qkv.weight", "FluxPipeline"),
        ("conditioner.embedders.1.model.ln_final.weight", "StableDiffusionXLPipeline"),
    ],
)
def test_single_file_pipeline_class_is_detected(tensor_name, class_name):
    safetensors.torch.save_file({tensor_name: torch.zeros(1)}, "model.safetensors")
    assert detect_pipeline_class_name("model.safetensors") == class_name
    assert hasattr(diffusers, class_name)


@pytest.mark.parametrize(("capability", "expected"), [((8, 0), torch.bfloat16), ((7, 5), torch.float32)])
def test_only_unets_are_loaded_in_float16(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert select_default_dtype(torch.device("cuda"), ["transformer"]) == expected
    assert select_default_dtype(torch.device("cuda"), ["unet"]) == torch.float16


def test_variant_and_dtype_are_applied():
    create_tiny_pipeline().save_pretrained("model", variant="fp16")
    Path("prompts.txt").write_text("a cat")
    main(shlex.split("generate model --prompts prompts.txt --steps 1 --out out --variant fp16 --dtype bfloat16"))
    assert Path("out/000000.png").exists()
    source = from_pipeline("model", ["a cat"], variant="fp16", dtype=torch.bfloat16)
    assert {module.dtype for module in source.modules} == {torch.bfloat16}


def create_tiny_sdxl():
    base = create_tiny_pipeline()
    unet = diffusers.UNet2DConditionModel.from_config(
        base.unet.config,
        cross_attention_dim=32,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=28,
    )
    return diffusers.StableDiffusionXLPipeline(
        base.vae,
        create_tiny_clip(),
        create_tiny_clip(),
        create_letter_tokenizer(),
        create_letter_tokenizer(),
        unet,
        base.scheduler,
    )


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_sdxl_on_mps_does_not_round_float32_vae(is_offloaded):
    pipeline = create_tiny_sdxl()
    for module in (pipeline.unet, pipeline.text_encoder, pipeline.text_encoder_2):
        module.bfloat16()
    if is_offloaded:
        accelerate.cpu_offload_with_hook(pipeline.vae, "cpu")
    weight = pipeline.vae.decoder.conv_in.weight
    weight.grad = torch.full_like(weight, 1 / 3)
    expected = copy.deepcopy(pipeline.vae.state_dict())
    decoder_dtypes = record_output_dtypes(pipeline.vae.decoder.conv_in)

    # The pipeline casts its VAE to the latents' dtype only where MPS is available.
    with pytest.MonkeyPatch.context() as patch:
        pipeline.unet.register_forward_hook(lambda *_: patch.setattr(torch.backends.mps, "is_available", lambda: True))
        pipeline.vae.decoder.register_forward_hook(lambda *_: patch.undo())
        sample = evaluate_one_sample(pipeline)

    assert sample.status == "ok"
    assert decoder_dtypes == {torch.bfloat16}
    torch.testing.assert_close(pipeline.vae.state_dict(), expected, rtol=0, atol=0)
    assert torch.equal(weight.grad, torch.full_like(weight, 1 / 3))


def test_processor_has_token_limit_of_its_tokenizer():
    processor = transformers.CLIPProcessor(
        transformers.CLIPImageProcessor(), create_letter_tokenizer(model_max_length=8)
    )
    assert count_encoded_characters([processor], "a cat and a dog", None) == len("a cat")
    assert count_encoded_characters([processor], "a cat", None) is None
