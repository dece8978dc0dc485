"""Parse a prompt in any supported format into a `ParsedPrompt`."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from ganeval.csed.prompts.mentions import SPATIAL_RELATIONS
from ganeval.csed.prompts.noun_phrases import NounPhrase, find_noun_phrases
from ganeval.csed.prompts.schema import MentionRole, ParsedPrompt, ResolvedMention, SpatialRelation, Target
from ganeval.csed.prompts.target_extraction import TargetExtractor
from ganeval.csed.prompts.tokenizer import extract_plain_text, is_english, is_heavily_misspelt, tokenise_prompt
from ganeval.csed.taxonomy.morphology import COLOURS, analyse_word
from ganeval.csed.taxonomy.vocabulary import Vocabulary, normalise_label

# These two limits bound the time and memory for one prompt.
MAX_PROMPT_CHARACTERS = 20_000
MAX_OBJECTS = 1000
EXCERPT_LENGTH = 80  # A prompt that cannot be parsed is listed as unchecked, truncated to this many characters.


def parse_prompt(prompt: Any, vocabulary: Vocabulary, encoded_length: int | None = None) -> ParsedPrompt:
    """Parse text, a class name, a list of concepts, a mapping from concept to count, a GenEval row, or None.

    `encoded_length` is the number of characters that the text encoder read, or None if it read the whole text. The
    result may be cached, and must not be mutated.
    """
    if isinstance(prompt, str):
        return _parse_text_cached(prompt, vocabulary, encoded_length)

    parsed = ParsedPrompt()
    if isinstance(prompt, Mapping) and "include" in prompt:
        _add_geneval_row(prompt, vocabulary, parsed)
        parsed.encoded_text = extract_plain_text(str(prompt.get("prompt", "")))
    elif isinstance(prompt, Mapping) and all(isinstance(count, int) and count >= 0 for count in prompt.values()):
        for concept, count in prompt.items():
            _add_concept(concept, vocabulary, parsed, count, overrides_count=True)
    elif isinstance(prompt, Sequence) and all(isinstance(concept, str) for concept in prompt):
        for concept in prompt:
            _add_concept(concept, vocabulary, parsed, 1, overrides_count=False)
    elif prompt is not None:
        raise TypeError(
            "prompt must be a string, a list of concepts, a mapping from concept to a count of at least 0, "
            f"or a GenEval row, got {prompt!r:.200}."
        )
    _check_object_count(parsed, prompt)
    return parsed


def _check_object_count(parsed: ParsedPrompt, prompt: Any) -> None:
    object_count = sum(target.count for target in parsed.required_targets)
    if object_count > MAX_OBJECTS:
        raise ValueError(
            f"prompt requires {object_count:,} objects, over the limit of {MAX_OBJECTS:,}: {prompt!r:.100}"
        )


@lru_cache(2**14)
def _parse_text_cached(prompt: str, vocabulary: Vocabulary, encoded_length: int | None) -> ParsedPrompt:
    parsed = _parse_text(prompt, vocabulary, encoded_length)
    _check_object_count(parsed, prompt)
    return parsed


def _parse_text(prompt: str, vocabulary: Vocabulary, encoded_length: int | None) -> ParsedPrompt:
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"prompt has {len(prompt):,} characters, over the limit of {MAX_PROMPT_CHARACTERS:,}.")

    # A class name is matched as a whole, without parsing.
    name = normalise_label(prompt)
    if name in vocabulary.labels_by_name:
        match = vocabulary.match_labels(name)
        target = Target(match.name, match.labels, noun=name)
        phrase = NounPhrase(head=name, is_plural=False, end_offset=len(prompt))
        mention = ResolvedMention(phrase, name, MentionRole.ASSERTED, [], target)
        return ParsedPrompt([target], nouns=[name], mentions=[mention])

    wordnet = vocabulary.hierarchy.lexicon
    tokens = tokenise_prompt(prompt)
    excerpt = prompt.strip()[:EXCERPT_LENGTH]
    if not is_english(tokens, wordnet) or is_heavily_misspelt(tokens, wordnet):
        return ParsedPrompt(unchecked=[excerpt])

    phrases, trailing_words = find_noun_phrases(tokens, wordnet, vocabulary.known_nouns)
    words = [token.text for token in tokens]
    parsed = TargetExtractor(phrases, words, vocabulary, encoded_length).extract_targets(trailing_words)
    parsed.encoded_text = extract_plain_text(prompt, encoded_length)

    # Any word may permit a label: "surfing" permits a surfboard, and "tennis" a tennis racket.
    for token in tokens:
        analysis = analyse_word(token.text, wordnet)
        parsed.allowed_labels |= vocabulary.find_associated_labels(analysis.lemma)
        parsed.allowed_labels |= vocabulary.find_associated_labels(analysis.verb_lemma)

    # A prompt without any requirement must still appear in the report.
    if excerpt and not (parsed.required_targets or parsed.optional_targets or parsed.unchecked):
        parsed.unchecked.append(excerpt)
    return parsed


def _add_concept(
    concept: str, vocabulary: Vocabulary, parsed: ParsedPrompt, count: int, *, overrides_count: bool
) -> Target | None:
    """Add one item of a structured prompt to `parsed`, and return its last target, if any.

    With `overrides_count`, `count` is exact and replaces any number in the text of `concept`.
    """
    if count > MAX_OBJECTS:
        raise ValueError(f"The count of {concept!r} in prompt is {count:,}, over the limit of {MAX_OBJECTS:,} objects.")
    parsed_concept = _parse_text_cached(concept, vocabulary, None)
    parsed.unchecked += parsed_concept.unchecked
    parsed.nouns += parsed_concept.nouns * count
    parsed.allowed_labels |= parsed_concept.allowed_labels
    parsed.optional_targets += parsed_concept.optional_targets

    # The cached targets must not be mutated, so they are copied.
    target = None
    copies_by_id = {}
    for cached in parsed_concept.required_targets:
        target = Target(cached.name, cached.labels, cached.count, cached.is_exact, cached.colours, cached.noun)
        if overrides_count:
            target.count = count
            target.is_exact = True
        else:
            target.count_slack = cached.count_slack
        parsed.required_targets.append(target)
        copies_by_id[id(cached)] = target

    # Each item starts a new sentence.
    for index, mention in enumerate(parsed_concept.mentions):
        preceding_words = mention.preceding_words if index else ["."]
        mention_target = copies_by_id.get(id(mention.target))
        parsed.mentions.append(mention._replace(preceding_words=preceding_words, target=mention_target))
    return target


def _add_geneval_row(row: Mapping[str, Any], vocabulary: Vocabulary, parsed: ParsedPrompt) -> None:
    try:
        # GenEval's counts are minimums. It encodes "exactly two" by including two and excluding three.
        excluded_counts = {item["class"]: item["count"] for item in row.get("exclude", [])}
        targets = []
        for item in row["include"]:
            count = item.get("count", 1)
            target = _add_concept(item["class"], vocabulary, parsed, count, overrides_count=True)
            targets.append(target)
            if target is None:
                continue
            target.is_exact = excluded_counts.get(item["class"]) == count + 1
            if colour := item.get("color"):
                target.colours = (COLOURS.get(colour, colour),)

        # The value of "position" is a spatial relation and the index of another item.
        for item, target in zip(row["include"], targets, strict=True):
            if target is None or not item.get("position"):
                continue
            relation = item["position"][0]
            landmark = targets[item["position"][1]]
            if landmark is not None:
                parsed.spatial_relations.append(SpatialRelation(target, SPATIAL_RELATIONS[f" {relation} "], landmark))
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(
            f"A prompt with the key 'include' must be a valid GenEval row, got {row!r:.200} ({error!r})."
        ) from error
