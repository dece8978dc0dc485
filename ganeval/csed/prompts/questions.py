"""Generate the judge's questions about a prompt's entities, attributes, setting and style.

`relation_questions` generates those about actions and relations. The patterns were tuned on the even rows of FACTUAL's
development captions, and on TIFA's and DrawBench's prompts.
"""

from collections.abc import Mapping

from ganeval.csed.prompts.match_questions import add_match_questions
from ganeval.csed.prompts.noun_phrases import SHADE_MODIFIERS
from ganeval.csed.prompts.referents import find_noun_adjunct
from ganeval.csed.prompts.relation_questions import RelationQuestionBuilder
from ganeval.csed.prompts.schema import DetailQuestion, Entity, MentionRole, ParsedPrompt, QuestionSet, ResolvedMention
from ganeval.csed.taxonomy.morphology import (
    COLOURS,
    WORD_LISTS,
    analyse_word,
    format_numeral,
    get_last_word,
    has_plural_suffix,
    pluralise_noun,
)
from ganeval.csed.taxonomy.vocabulary import GENERIC_WORDS, LabelMatch, Vocabulary
from ganeval.csed.taxonomy.wordnet import BODY, CONCRETE_CATEGORIES, LOCATION, PHENOMENON, SHAPE, SUBSTANCE, WordNet
from ganeval.results import Edit

DEPICTABLE_CATEGORIES = CONCRETE_CATEGORIES | {BODY, LOCATION, PHENOMENON, SHAPE, SUBSTANCE}
MAX_SENSES = 3  # The number of a noun's senses that are considered.
MIN_NOUN_LENGTH = 3  # WordNet lists every letter, and most pairs of letters, as a noun.
# These limits bound the judge's work for one image. Requirements beyond them remain unchecked.
MAX_ENTITIES = 24
MAX_DETAILS = 40
MAX_JUDGED_COUNT = 3

_NON_ATTRIBUTE_WORDS = frozenset(
    {*COLOURS, *WORD_LISTS["style_terms"], *WORD_LISTS["degree_adverbs"], *WORD_LISTS["non_visual_words"]}
)


def build_question_set(
    parsed: ParsedPrompt, vocabulary: Vocabulary, canonical_names: Mapping[str, str] | None = None
) -> QuestionSet:
    """Generate a prompt's questions. `canonical_names` renames entities without a target, and changes no question."""
    question_set = QuestionSet()
    relation_builder = RelationQuestionBuilder(question_set, vocabulary.hierarchy.lexicon, parsed.spatial_relations)
    for mention in parsed.mentions:
        is_asserted = mention.role is MentionRole.ASSERTED
        if mention.role is MentionRole.MEDIUM:
            medium = _add_article(mention.noun)
            question_set.details.append(DetailQuestion(f"is this {medium}?", Edit("style", target=medium)))
        elif is_asserted and mention.noun in WORD_LISTS["time_nouns"]:
            relation_builder.finish_clause(mention.preceding_words)
            edit = Edit("setting", target=f"at {mention.noun}")
            detail = DetailQuestion(f"is it {mention.noun}?", edit, unchecked=mention.unchecked_name)
            question_set.details.append(detail)
        else:
            entity_index = _add_entity(question_set, mention, vocabulary, canonical_names or {})
            if entity_index is not None and is_asserted and not parsed.is_definition:
                _add_attribute_questions(question_set, mention, entity_index, vocabulary)
            relation_builder.add_mention(mention, entity_index if is_asserted else None)
    relation_builder.finish_clause(parsed.trailing_words)

    question_set.details = list(dict.fromkeys(question_set.details))[:MAX_DETAILS]
    add_match_questions(question_set, parsed, vocabulary.hierarchy.lexicon)
    return question_set


def format_presence_question(noun: str, is_plural: bool) -> str:
    if is_plural or has_plural_suffix(noun):
        return f"are there {pluralise_noun(noun)}?"
    return f"is there {_add_article(noun)}?"


def _format_count_question(noun: str, count: int) -> str:
    return f"are there {format_numeral(count)} {pluralise_noun(noun)}?"


def _add_article(noun: str) -> str:
    if has_plural_suffix(noun) or get_last_word(noun) in WORD_LISTS["mass_nouns"]:
        return noun
    return f"an {noun}" if noun[0] in "aeiou" else f"a {noun}"


def _add_entity(
    question_set: QuestionSet, mention: ResolvedMention, vocabulary: Vocabulary, canonical_names: Mapping[str, str]
) -> int | None:
    """Add or update the mention's entity, and return its index. Return None if the judge cannot check it."""
    if mention.role not in (MentionRole.ASSERTED, MentionRole.NEGATED):
        return None
    if mention.target is None and not _is_depictable(mention, vocabulary):
        return None
    wordnet = vocabulary.hierarchy.lexicon
    phrase = mention.phrase
    noun = _build_entity_noun(mention, wordnet)
    is_plural = phrase.is_plural and mention.noun == phrase.head
    is_negated = mention.role is MentionRole.NEGATED
    question = format_presence_question(noun, is_plural)
    unchecked = [mention.unchecked_name] if mention.unchecked_name else []

    # Merge the second alternative of a disjunction, or a coreferent mention, into the earlier entity.
    entities = question_set.entities
    if entities and mention.preceding_words == ["or"] and not is_negated:
        entity = entities[-1]
        entity.questions.append(question)
        entity.name = entity.target.name if entity.target else f"{entity.name} or {noun}"
        entity.unchecked += unchecked
        return len(entities) - 1
    for index in reversed(range(len(entities))):
        if _refers_to_entity(mention, noun, entities[index]):
            entities[index].unchecked += unchecked
            return index

    if len(entities) >= MAX_ENTITIES:
        return None
    entity_index = len(entities)
    match = vocabulary.match_labels(mention.noun, phrase.is_plural or phrase.is_indefinite)
    if mention.target:
        name = mention.target.name
    else:
        name = _choose_entity_name(mention, noun, is_plural, match, wordnet)
        name = canonical_names.get(name, name)

    questions = [question]
    if noun != mention.noun and not is_negated:
        # A judge may answer yes for "panda" and no for "baby panda". That is a replacement, not a missing object.
        questions.append(format_presence_question(mention.noun, is_plural))
        question_set.details.append(DetailQuestion(question, Edit("replace", mention.noun, noun), (entity_index,)))
    count_question = None
    lower_count_questions = {}
    if phrase.min_count is not None and phrase.min_count > 1:
        count_question = _format_count_question(noun, phrase.min_count)
        if mention.target:
            lower_counts = range(2, min(phrase.min_count, MAX_JUDGED_COUNT + 1))
            lower_count_questions = {count: _format_count_question(noun, count) for count in lower_counts}

    entity = Entity(
        name=name,
        noun=noun,
        questions=questions,
        target=mention.target,
        labels=match.labels,
        is_plural=is_plural,
        is_negated=is_negated,
        is_hyponym_of_label=name != noun and not vocabulary.is_hyponym(name, mention.noun),
        unchecked=unchecked,
        count_question=count_question,
        lower_count_questions=lower_count_questions,
    )
    entities.append(entity)
    return entity_index


def _is_depictable(mention: ResolvedMention, vocabulary: Vocabulary) -> bool:
    """Return whether an image can show the referent. A judge recognises common nouns, but not proper names."""
    phrase = mention.phrase
    noun = mention.noun
    if phrase.is_hyphenated:
        return False
    if vocabulary.match_labels(noun).labels or get_last_word(noun) in WORD_LISTS["depictable_nouns"]:
        return True
    if len(noun) < MIN_NOUN_LENGTH or noun in GENERIC_WORDS or noun in WORD_LISTS["style_terms"]:
        return False
    if phrase.is_proper_name and not phrase.is_indefinite:
        return False

    wordnet = vocabulary.hierarchy.lexicon
    synsets = [wordnet.get_synset(sense) for sense in wordnet.get_entry(noun).sense_counts][:MAX_SENSES]
    categories = [synset.category for synset in synsets if not synset.is_instance]
    if categories and categories[0] in DEPICTABLE_CATEGORIES:
        return True
    # If its most frequent sense is abstract, it must be used as a count noun.
    is_count_noun = phrase.is_plural or bool(phrase.determiners)
    return is_count_noun and not DEPICTABLE_CATEGORIES.isdisjoint(categories)


def _build_entity_noun(mention: ResolvedMention, wordnet: WordNet) -> str:
    """Return the noun with its noun adjunct, as in "corn field", unless the adjunct is a material."""
    if mention.noun != mention.phrase.head or mention.target:
        return mention.noun
    adjunct = find_noun_adjunct(mention.phrase, wordnet)
    if adjunct is None or adjunct in WORD_LISTS["materials"]:
        return mention.noun
    return f"{adjunct} {mention.noun}"


def _refers_to_entity(mention: ResolvedMention, noun: str, entity: Entity) -> bool:
    if mention.target or entity.target:
        return mention.target is entity.target
    if entity.is_negated != (mention.role is MentionRole.NEGATED):
        return False
    has_same_head = get_last_word(entity.noun) == get_last_word(noun)
    return entity.noun == noun or (has_same_head and mention.phrase.is_definite)


def _choose_entity_name(
    mention: ResolvedMention, noun: str, is_plural: bool, match: LabelMatch, wordnet: WordNet
) -> str:
    """Choose the name in edits and tables for an entity without a target."""
    if is_plural and wordnet.get_entry(pluralise_noun(noun)).sense_counts:
        return pluralise_noun(noun)  # "Glasses" and "pants" are separate lemmas.
    if noun == mention.noun and match.labels and not match.is_partial:
        return match.name
    return noun


def _add_attribute_questions(
    question_set: QuestionSet, mention: ResolvedMention, entity_index: int, vocabulary: Vocabulary
) -> None:
    """Add a question for each modifier. All colours form one attribute: a "black and white cat" is not black."""
    entity = question_set.entities[entity_index]
    phrase = mention.phrase
    is_person = "person" in entity.labels or vocabulary.is_hyponym(mention.noun, "person")
    colours = mention.target.colours if mention.target and not phrase.modifiers else phrase.colours
    colour = " and ".join(dict.fromkeys(colours))
    attributes = [colour] if colour and not is_person else []  # The colour of a person is never scored.

    for index, modifier in enumerate(phrase.modifiers):
        is_shade = bool(colour) and modifier in SHADE_MODIFIERS
        if is_shade or modifier == mention.noun or modifier in entity.noun.split():
            continue
        follows_colour = index > 0 and phrase.modifiers[index - 1] in COLOURS
        if _is_visual_attribute(modifier, follows_colour, vocabulary.hierarchy.lexicon):
            attributes.append(modifier)

    for attribute in attributes:
        # The question is not "is the book red?", because the image may also contain a blue book.
        question = format_presence_question(f"{attribute} {entity.noun}", phrase.is_plural)
        edit = Edit("attribute", target=attribute, on=entity.name)
        question_set.details.append(DetailQuestion(question, edit, (entity_index,), is_colour=attribute == colour))


def _is_visual_attribute(modifier: str, follows_colour: bool, wordnet: WordNet) -> bool:
    """Return whether the modifier is a material, an adjective or a participle that the judge can check."""
    analysis = analyse_word(modifier, wordnet)
    if modifier in _NON_ATTRIBUTE_WORDS or analysis.verb_lemma in WORD_LISTS["non_visual_words"]:
        return False
    if modifier in WORD_LISTS["materials"]:
        return True
    if analysis.verb_suffix == "ed" and follows_colour:
        return False  # "Blue-eyed" and "red-painted" describe the colour.
    can_be_adjective = wordnet.get_entry(modifier).adjective_count is not None
    return (can_be_adjective and analysis.adjective_weight >= analysis.noun_weight) or analysis.is_participle
