"""Recognise two forms of prompt whose nouns need not be objects in the image: definitions and lists of tags."""

from collections.abc import Sequence

from ganeval.csed.prompts.mentions import Mention
from ganeval.csed.prompts.noun_phrases import NounPhrase
from ganeval.csed.prompts.referents import find_noun_adjunct
from ganeval.csed.prompts.tokenizer import PUNCTUATION
from ganeval.csed.taxonomy.morphology import WORD_LISTS, get_last_word
from ganeval.csed.taxonomy.vocabulary import Vocabulary
from ganeval.csed.taxonomy.wordnet import BODY, CONCRETE_CATEGORIES, load_data

# They are padded with spaces to match only whole words.
DEFINITION_MARKERS = tuple(f" {marker} " for marker in load_data("word_lists")["definition_markers"].split("|"))
MIN_TAG_LIST_COMMAS = 3
MIN_CONCRETE_FRACTION = 0.75  # Of a tag's occurrences in WordNet's corpus.
_OBJECT_CATEGORIES = CONCRETE_CATEGORIES | {BODY}


def is_definition(phrases: Sequence[NounPhrase], words: Sequence[str], vocabulary: Vocabulary) -> bool:
    """Return whether the prompt defines an object by a general noun and its parts or purpose, without naming it."""
    if not phrases or not phrases[0].is_indefinite or phrases[0].preceding_words:
        return False
    genus = get_last_word(phrases[0].head)
    is_technical = genus in WORD_LISTS["technical_genus_nouns"]
    if not is_technical and genus not in WORD_LISTS["genus_nouns"]:
        return False
    text = f" {' '.join(words)} "
    if any(marker in text for marker in DEFINITION_MARKERS):
        return True

    # "an instrument with keys" and "a tool for cutting paper"; but not "a machine with a cat" or "a seat with a pillow"
    if not is_technical or len(phrases) < 2:
        return False
    connecting_words = [word for word in phrases[1].preceding_words if word not in PUNCTUATION]
    if connecting_words == ["with"]:
        return not vocabulary.match_labels(phrases[1].head).labels
    if connecting_words[:1] in (["that"], ["which"]):  # "An espresso machine that makes coffee" names its object.
        return not find_noun_adjunct(phrases[0], vocabulary.hierarchy.lexicon)
    return connecting_words[:1] == ["for"]


def is_tag_list(words: Sequence[str]) -> bool:
    return words.count(",") >= MIN_TAG_LIST_COMMAS


def is_style_tag(mention: Mention, vocabulary: Vocabulary) -> bool:
    """Return whether a mention in a list of tags sets a theme or a mood, as "architecture" and "soft light" do."""
    phrase = mention.phrase
    starts_tag = mention.preceding_words[-1:] == [","]
    ends_tag = not mention.following_words or mention.following_words[0] in PUNCTUATION
    is_enumerated = mention.following_words[:2] == [",", "and"]  # "hands, feet, and ears"
    if is_enumerated or not (phrase.is_bare and starts_tag and ends_tag):
        return False
    if phrase.head in WORD_LISTS["style_tags"]:
        return True
    if vocabulary.match_labels(phrase.head).labels or phrase.head in WORD_LISTS["depictable_nouns"]:
        return False

    wordnet = vocabulary.hierarchy.lexicon
    sense_counts = wordnet.get_entry(phrase.head).sense_counts
    concrete_count = 0
    for sense, count in sense_counts.items():
        if wordnet.get_synset(sense).category in _OBJECT_CATEGORIES:
            concrete_count += count
    return concrete_count < MIN_CONCRETE_FRACTION * sum(sense_counts.values())
