"""The Qwen-VL architectures, with tiny random weights and a byte-level tokenizer."""

import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from ganeval.csed.predictors.runners import JudgeRunner
from ganeval.images.conversion import pil_to_tensor

pytestmark = pytest.mark.slow
QUESTIONS = ["Is there a person?", "Is there a giraffe in this picture?", "Is it night?"]
VISION_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
CHAT_TEMPLATE = "user: <|vision_start|><|image_pad|><|vision_end|>{{ messages[0]['content'][1]['text'] }}\nassistant: "
VISION_SIZES = {"hidden_size": 16, "out_hidden_size": 32, "intermediate_size": 16}
VISION_CONFIGS = {
    "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
    "qwen2_5_vl": VISION_SIZES | {"fullatt_block_indexes": [0]},
    "qwen3_vl": VISION_SIZES | {"patch_size": 14, "deepstack_visual_indexes": [0]},
}


def create_tokenizer():
    merges = [("y", "e"), ("ye", "s"), ("n", "o")]
    tokens = [*sorted(ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = transformers.Qwen2Tokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=merges)
    tokenizer.add_tokens(VISION_TOKENS, special_tokens=True)
    return tokenizer


def create_model(model_type, tokenizer):
    start_id, image_id, end_id, video_id = tokenizer.convert_tokens_to_ids(VISION_TOKENS)
    text_config = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "initializer_range": 0.3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]},
    }
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text_config,
        vision_config=VISION_CONFIGS[model_type] | {"depth": 1, "num_heads": 2},
        vision_start_token_id=start_id,
        vision_end_token_id=end_id,
        image_token_id=image_id,
        video_token_id=video_id,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize(
    ("model_type", "processor_class"),
    [("qwen2_vl", "Qwen2VLProcessor"), ("qwen2_5_vl", "Qwen2_5_VLProcessor"), ("qwen3_vl", "Qwen3VLProcessor")],
)
def test_cached_answers_equal_those_of_full_forward_pass(photo, model_type, processor_class):
    tokenizer = create_tokenizer()
    model = create_model(model_type, tokenizer)
    processor = getattr(transformers, processor_class)(
        image_processor=transformers.Qwen2VLImageProcessor(),
        video_processor=transformers.Qwen2VLVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=CHAT_TEMPLATE,
    )
    model.save_pretrained("judge")
    processor.save_pretrained("judge")
    yes_id, no_id = tokenizer.convert_tokens_to_ids(["yes", "no"])

    def compute_probability(image, question):
        content = [{"type": "image"}, {"type": "text", "text": f"{question} Answer yes or no."}]
        text = processor.apply_chat_template([{"role": "user", "content": content}])
        logits = model(**processor(text=text, images=[image], return_tensors="pt")).logits[0, -1]
        return (logits[yes_id] - logits[no_id]).sigmoid().item()

    runner = JudgeRunner("judge", "float32")
    for image in (photo.reduce(3), photo.reduce(6)):  # The second image has another offset of its positions.
        expected = {question: compute_probability(image, question) for question in QUESTIONS}
        assert runner([pil_to_tensor(image)], [QUESTIONS]) == [pytest.approx(expected, abs=1e-4)]

    (reduced_precision_answers,) = JudgeRunner("judge", "auto")([pil_to_tensor(image)], [QUESTIONS])
    assert reduced_precision_answers == pytest.approx(expected, abs=0.1)
