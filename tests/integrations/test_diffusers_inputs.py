"""from_pipeline with tiny image-to-image pipelines."""

import diffusers
import pytest
import torch
from helpers import create_tiny_pipeline

from ganeval.integrations.diffusers import from_pipeline

IMAGES = torch.randint(0, 256, (2, 4, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def create_pipeline(name):
    components = create_tiny_pipeline().components
    unet = components["unet"]
    if name == "ControlNet":
        controlnet = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 8))
        for parameter in controlnet.parameters():  # Its output layers start at zero.
            parameter.data.normal_(0, 0.3)
        components["controlnet"] = controlnet
    elif name == "InstructPix2Pix":
        components["unet"] = type(unet).from_config(unet.config, in_channels=8)
    elif name == "Upscale":
        components["unet"] = type(unet).from_config(unet.config, in_channels=7)
        components["low_res_scheduler"] = diffusers.DDPMScheduler()
        components["vae"].register_to_config(scaling_factor=0.08333)
        del components["image_encoder"]
        return diffusers.StableDiffusionUpscalePipeline(**components)
    return getattr(diffusers, f"StableDiffusion{name}Pipeline")(**components, requires_safety_checker=False)


@pytest.mark.parametrize("name", ["Img2Img", "ControlNet", "InstructPix2Pix", "Upscale", "Inpaint"])
def test_output_depends_on_its_input_and_not_on_batch(name):
    pipeline = create_pipeline(name)
    source = from_pipeline(pipeline, ["a cat"], inputs=IMAGES, num_inference_steps=2)
    swapped_source = from_pipeline(pipeline, ["a cat"], inputs=IMAGES.flip(0), num_inference_steps=2)
    batch = source.draw([0, 1])
    image = source.draw([1]).images[0]
    assert source.size == 2
    assert torch.equal(batch.inputs[1], IMAGES[1, :3])
    assert (batch.images[1].int() - image).abs().max() <= 1
    assert not torch.equal(swapped_source.draw([1]).images[0], image)


def test_text_to_image_model_is_loaded_as_img2img_with_row_prompts(tiny_pipeline_directory):
    rows = [{"conditioning_image": IMAGES[0, :3], "image": IMAGES[1, :3] / 127.5 - 1, "text": "a dog"}]
    source = from_pipeline(tiny_pipeline_directory, inputs=rows, target_range=(-1, 1), num_inference_steps=2)
    batch = source.draw([0])
    assert batch.samples[0].prompt == "a dog"
    assert torch.equal(batch.targets[0], IMAGES[1, :3])


def test_pipeline_without_text_receives_tensor():
    blocks = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DModel(
        in_channels=6, down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), **blocks
    )
    pipeline = diffusers.LDMSuperResolutionPipeline(diffusers.VQModel(**blocks), unet, diffusers.DDIMScheduler())
    batch = from_pipeline(pipeline, inputs=IMAGES[:, :3], num_inference_steps=2).draw([0, 1])
    assert [sample.size for sample in batch.samples] == [(32, 32)] * 2


def test_mismatched_inputs_raise():
    with pytest.raises(ValueError, match="image parameter, got StableDiffusionPipeline"):
        from_pipeline(create_tiny_pipeline(), ["a cat"], inputs=IMAGES)
    with pytest.raises(ValueError, match="one for each of the 2 inputs, got 3"):
        from_pipeline(create_pipeline("Img2Img"), ["a", "b", "c"], inputs=IMAGES)
    with pytest.raises(ValueError, match="4 channels"):
        from_pipeline(create_pipeline("Inpaint"), ["a cat"], inputs=IMAGES[:, :3]).draw([0])
