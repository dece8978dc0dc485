"""A vision-language chat model as a judge. The image is encoded once, and the questions reuse its key-value cache."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ganeval.csed.predictors.transformers_loading import hash_configuration
from ganeval.csed.prompts.match_questions import QUESTION_PREFIX
from ganeval.images.transforms import tensor_to_pil
from ganeval.models.frozen_model import FrozenModel
from ganeval.protocols import BaseJudge

# Chat models agree better with human ratings on this wording, and BLIP on the original one.
MATCH_QUESTION = 'Does this image match the description "{}"?'
INSTRUCTION = " Answer yes or no."
QUESTION_BATCH_SIZE = 16  # Each question holds a copy of the image's key-value cache.
MAX_IMAGE_SIZE = 768  # Qwen-VL has one token for every 28×28 px, so its cost grows with the image.
_PLACEHOLDER = "QUESTION"  # Marks where the question goes in the chat template.


class ChatJudge(FrozenModel, BaseJudge):
    def __init__(self, model: Any, processor: Any, name: str, precision: str) -> None:
        self.name = name
        self._processor = processor
        self._tokenizer = processor.tokenizer
        # In 16 bits, the rotary frequencies would differ from those that the model was trained with.
        rotary_embeddings = nn.ModuleList(module for module in model.modules() if "Rotary" in type(module).__name__)
        super().__init__(model, precision, float32_module=rotary_embeddings)
        if "do_image_splitting" in vars(processor.image_processor):
            processor.image_processor.do_image_splitting = False  # It would encode 17 tiles, at 17 times the cost.

        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _PLACEHOLDER + INSTRUCTION}]}
        template = processor.apply_chat_template([message], add_generation_prompt=True)
        self._prefix, self._suffix = template.split(_PLACEHOLDER)
        self._yes_ids = self._find_token_ids("yes")
        self._no_ids = self._find_token_ids("no")
        self._configuration_hash = hash_configuration(model, processor.image_processor)

    @property
    def fingerprint(self) -> list[str]:
        return [
            *super().fingerprint,
            self._configuration_hash,
            self._prefix,
            self._suffix,
            MATCH_QUESTION,
            str(MAX_IMAGE_SIZE),
        ]

    @torch.no_grad()
    def __call__(self, image: Tensor, questions: Sequence[str]) -> list[float]:
        pil_image = tensor_to_pil(image)
        pil_image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
        inputs = self._processor(text=self._prefix, images=[pil_image], return_tensors="pt")
        output = self.network(**inputs.to(self.device, self.dtype), use_cache=True, logits_to_keep=1)
        probabilities = []
        for start in range(0, len(questions), QUESTION_BATCH_SIZE):
            key_value_cache = copy.deepcopy(output.past_key_values)
            probabilities += self._answer_batch(key_value_cache, questions[start : start + QUESTION_BATCH_SIZE])
        return probabilities

    def _find_token_ids(self, word: str) -> list[int]:
        """Find the single tokens that spell `word`, with or without a capital letter and a leading space."""
        spellings = [space + form for space in ("", " ") for form in (word, word.title())]
        encodings = self._tokenizer(spellings, add_special_tokens=False)["input_ids"]
        return sorted({token_ids[0] for token_ids in encodings if len(token_ids) == 1})

    def _compute_position_ids(self, input_ids: Tensor, prefix_length: int) -> Tensor | None:
        """Return Qwen-VL's multi-axis positions, which advance by less than one for each image token, or else None."""
        offset = vars(self.network.base_model).get("rope_deltas")  # The prefix's forward pass sets it.
        if offset is None:
            return None
        position_ids: Tensor = prefix_length + offset + torch.arange(input_ids.shape[1], device=input_ids.device)
        return position_ids.expand(3, *input_ids.shape)

    def _answer_batch(self, key_value_cache: Any, questions: Sequence[str]) -> list[float]:
        # A prompt's words are tokenised as plain text, even if they spell one of the model's special tokens.
        texts = list(map(_reword_question, questions))
        question_ids = self._tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        suffix_ids = self._tokenizer(self._suffix, add_special_tokens=False)["input_ids"]
        sequences = [torch.tensor(token_ids + suffix_ids) for token_ids in question_ids]

        # Right padding cannot affect the answer's first token. Logits are computed only where some sequence ends.
        input_ids = pad_sequence(sequences, batch_first=True, padding_value=suffix_ids[-1]).to(self.device)
        end_indices = torch.tensor([len(sequence) - 1 for sequence in sequences])
        unique_end_indices, inverse_indices = end_indices.unique(return_inverse=True)
        key_value_cache.batch_repeat_interleave(len(sequences))
        # transformers is renaming this parameter, and would ignore the old name among a model's **kwargs.
        parameters = inspect.signature(self.network.forward).parameters
        cache_parameter = "cache" if "cache" in parameters else "past_key_values"
        output = self.network(
            input_ids=input_ids,
            position_ids=self._compute_position_ids(input_ids, key_value_cache.get_seq_length()),
            logits_to_keep=unique_end_indices.to(input_ids.device),
            **{cache_parameter: key_value_cache},
        )
        logits = output.logits.cpu()[torch.arange(len(sequences)), inverse_indices].float()
        log_odds = logits[:, self._yes_ids].logsumexp(1) - logits[:, self._no_ids].logsumexp(1)
        return list(log_odds.sigmoid().tolist())


def _reword_question(question: str) -> str:
    if question.startswith(QUESTION_PREFIX):
        return MATCH_QUESTION.format(question.removeprefix(QUESTION_PREFIX).removesuffix("?"))
    return question[0].upper() + question[1:]
