"""Generate the questions that quote the prompt: one for all of it, and one for each of its noun phrases.

They cover what the questions about single entities and details cannot express.
"""

from ganeval.csed.prompts.noun_phrases import NounPhrase
from ganeval.csed.prompts.schema import MentionRole, ParsedPrompt, QuestionSet
from ganeval.csed.prompts.tokenizer import tokenise_prompt
from ganeval.csed.taxonomy.morphology import COLOURS, FUNCTION_WORDS, WORD_LISTS, format_numeral, pluralise_noun
from ganeval.csed.taxonomy.wordnet import CONCRETE_CATEGORIES, WordNet

QUESTION_PREFIX = "does this picture show "
MAX_QUESTION_WORDS = 40
MAX_PHRASES = 8
_NON_SUBJECT_WORDS = FUNCTION_WORDS.union(COLOURS, WORD_LISTS["style_terms"], WORD_LISTS["non_visual_words"])


def add_match_questions(question_set: QuestionSet, parsed: ParsedPrompt, wordnet: WordNet) -> None:
    """Add the questions to a `question_set` that has its entities and details, unless the answers mean nothing."""
    if not parsed.encoded_text:
        return
    if not (question_set.entities or question_set.details or _has_known_noun(parsed, wordnet)):
        return  # No answer is correct for a prompt of nonsense words.
    # A judge responds to the nouns and ignores negation, so it would reward the objects that the prompt excludes.
    if any(mention.role is MentionRole.NEGATED for mention in parsed.mentions):
        return

    question_set.prompt_question = _format_question(parsed.encoded_text)
    phrases = [mention.phrase for mention in parsed.mentions if mention.role is MentionRole.ASSERTED]
    for text in map(_format_phrase, phrases[:MAX_PHRASES]):
        question_set.phrase_questions[text] = _format_question(text)


def _has_known_noun(parsed: ParsedPrompt, wordnet: WordNet) -> bool:
    if not parsed.mentions:  # "lighthouse photo"
        words = {token.text for token in tokenise_prompt(parsed.encoded_text)} - _NON_SUBJECT_WORDS
        return any(wordnet.get_primary_category(word) in CONCRETE_CATEGORIES for word in words)
    literal_nouns = [mention.noun for mention in parsed.mentions if mention.role is not MentionRole.FIGURATIVE]
    return any(wordnet.get_entry(noun).sense_counts for noun in literal_nouns)


def _format_question(text: str) -> str:
    quoted_text = " ".join(text.lower().split()[:MAX_QUESTION_WORDS]).rstrip(",.?!")
    return f"{QUESTION_PREFIX}{quoted_text}?"


def _format_phrase(phrase: NounPhrase) -> str:
    """Return the phrase with its determiners, its exact count and its modifiers, as in "two brown horses"."""
    words = list(phrase.determiners)
    if phrase.min_count and phrase.min_count == phrase.max_count:
        words.append(format_numeral(phrase.min_count))
    head = pluralise_noun(phrase.head) if phrase.is_plural else phrase.head
    return " ".join([*words, *phrase.modifiers, head])
