"""Convert a prompt's noun phrases to targets, with their counts, colours and spatial relations.

The patterns and their window sizes were tuned on COCO val2017's captions.
"""

from itertools import zip_longest

from ganeval.csed.prompts.mentions import (
    Mention,
    contains_negation,
    find_spatial_relation,
    get_first_clause,
    get_last_clause,
    is_figurative,
    is_negated,
)
from ganeval.csed.prompts.noun_phrases import SHADE_MODIFIERS, NounPhrase
from ganeval.csed.prompts.prompt_forms import is_definition, is_style_tag, is_tag_list
from ganeval.csed.prompts.referents import (
    SEARCH_WINDOW,
    find_allowed_labels,
    find_noun_adjunct,
    find_referent,
    is_non_referring,
    resolve_coreference,
    resolve_quantity,
)
from ganeval.csed.prompts.schema import MentionRole, ParsedPrompt, ResolvedMention, SpatialRelation, Target
from ganeval.csed.taxonomy.morphology import COLOURS, WORD_LISTS, analyse_word, get_last_word
from ganeval.csed.taxonomy.vocabulary import CONTEXT_CUES, LabelMatch, Vocabulary

COPULA_WINDOW = 3  # In "the bus is red", the copula must be within this many words after the noun.
COLOUR_WINDOW = 4  # The colours must be within this many words after the copula.
_COLOUR_QUALIFIERS = (*SHADE_MODIFIERS, "painted", "colored", "all")
_SURFACE_PREPOSITIONS = frozenset({"on", "onto", "atop", "at", "over", "across"})
_MODAL_VERBS = frozenset({"can", "could", "would", "may", "might"})


class TargetExtractor:
    """A single left-to-right pass over a prompt's noun phrases.

    `words` has every token of the prompt. `encoded_length` is the number of characters that the text encoder read, or
    None if it read the whole prompt.
    """

    def __init__(
        self, phrases: list[NounPhrase], words: list[str], vocabulary: Vocabulary, encoded_length: int | None
    ) -> None:
        self._phrases = phrases
        self._vocabulary = vocabulary
        self._wordnet = vocabulary.hierarchy.lexicon
        self._read_length = encoded_length
        self._phrase_words = {word for phrase in phrases for word in (*phrase.head.split(), *phrase.modifiers)}
        self._parsed = ParsedPrompt(nouns=[phrase.head for phrase in phrases])
        self._is_tag_list = is_tag_list(words)
        self._parsed.is_definition = is_definition(phrases, words, vocabulary)
        if self._parsed.is_definition:  # Any detected object may be the defined one, or one of its parts.
            self._parsed.allowed_labels.update(vocabulary.labels)

        # This state is carried from one mention to the next.
        self._sentence_index = 0
        self._is_negated = False
        self._is_figurative = False
        self._previous_target: Target | None = None  # None if the previous mention cannot be checked.
        self._previous_head = ""  # The previous mention's head, even if it has no target.
        self._is_previous_plural = False
        self._targets_by_direction: dict[str, Target] = {}  # The targets "on the left" and "on the right".

    def extract_targets(self, trailing_words: list[str]) -> ParsedPrompt:
        """Run the pass. `trailing_words` are the words after the last noun phrase."""
        preceding_words: list[str] = []
        partitive: NounPhrase | None = None
        for phrase, next_phrase in zip_longest(self._phrases, self._phrases[1:]):
            preceding_words += phrase.preceding_words
            following_words = next_phrase.preceding_words if next_phrase else trailing_words

            # A non-referring phrase becomes part of the context of the next phrase, which it may quantify.
            precedes_of = following_words[:1] == ["of"]
            if is_non_referring(phrase, self._vocabulary, has_of_complement=precedes_of and next_phrase is not None):
                partitive = phrase if precedes_of and phrase.head not in WORD_LISTS["style_terms"] else None
                self._add_medium(phrase, preceding_words)
                preceding_words += [*phrase.modifiers, phrase.head]
                continue

            # The words between two mentions hold the predicate of the first and the scope of the second.
            self._apply_predicate(preceding_words)
            clause_words = get_last_clause(preceding_words)
            mention = Mention(phrase, preceding_words, clause_words, following_words, partitive, next_phrase)
            self._sentence_index += preceding_words.count(".")
            self._is_negated = is_negated(mention, self._is_negated, self._wordnet)
            self._is_figurative = is_figurative(mention, self._is_figurative, self._wordnet)
            self._add_mention(mention)

            self._previous_head = phrase.head
            self._is_previous_plural = phrase.is_plural
            preceding_words = []
            partitive = None
        self._parsed.trailing_words = preceding_words + trailing_words
        self._apply_predicate(self._parsed.trailing_words)

        left_target = self._targets_by_direction.get("left")
        right_target = self._targets_by_direction.get("right")
        if left_target and right_target and left_target is not right_target:
            self._parsed.spatial_relations.append(SpatialRelation(left_target, "left of", right_target))
        return self._parsed

    def _add_medium(self, phrase: NounPhrase, preceding_words: list[str]) -> None:
        """Record a non-referring phrase if it names the image's medium, such as "a sketch"."""
        if get_last_word(phrase.head) not in WORD_LISTS["media"] or self._is_truncated(phrase):
            return
        role = MentionRole.UNCERTAIN if contains_negation(get_last_clause(preceding_words)) else MentionRole.MEDIUM
        self._parsed.mentions.append(ResolvedMention(phrase, phrase.head, role, []))

    def _apply_predicate(self, words: list[str]) -> None:
        """Apply a predicate such as "is red" or "on the left" to the previous target."""
        target = self._previous_target
        if target is None:
            return
        clause_words = get_first_clause(words)

        colours = _find_predicate_colours(clause_words)
        if colours and not self._is_person(target):
            target.colours = colours

        for direction in ("left", "right"):
            if direction in clause_words:
                index = clause_words.index(direction)
                if clause_words[index - 1] == "on" and "of" not in clause_words[index:]:
                    self._targets_by_direction[direction] = target

    def _add_mention(self, mention: Mention) -> None:
        phrase = mention.phrase
        noun, match = find_referent(phrase, self._vocabulary)
        self._parsed.allowed_labels |= find_allowed_labels(phrase, self._vocabulary)

        role = MentionRole.NEGATED if self._is_negated else MentionRole.ASSERTED
        target = None
        unchecked_name = None
        if self._is_predicate_nominal(mention, match):
            self._parsed.allowed_labels |= match.labels
            target = self._previous_target
        elif self._is_figurative:
            self._parsed.allowed_labels |= match.labels
            role = MentionRole.FIGURATIVE
        elif self._is_uncertain(mention):
            self._parsed.allowed_labels |= match.labels
            role = MentionRole.UNCERTAIN
            unchecked_name = self._add_unchecked_name(phrase, noun, match)
        elif not match.labels:
            unchecked_name = self._add_unchecked_name(phrase, noun, match)
        else:
            target = self._add_target(mention, noun, match)
        self._previous_target = target
        resolved_mention = ResolvedMention(phrase, noun, role, mention.preceding_words, target, unchecked_name)
        self._parsed.mentions.append(resolved_mention)

    def _add_unchecked_name(self, phrase: NounPhrase, noun: str, match: LabelMatch) -> str:
        """List the referent as unchecked, and return its name. A noun adjunct is part of it, as in "dog park"."""
        if match.labels:
            name = match.name
        else:
            adjunct = find_noun_adjunct(phrase, self._wordnet)
            name = f"{adjunct} {noun}" if adjunct else noun
        is_coreferent = phrase.is_definite and name in self._parsed.unchecked[-SEARCH_WINDOW:]
        if not is_coreferent:
            self._parsed.unchecked.append(name)
        return name

    def _add_target(self, mention: Mention, noun: str, match: LabelMatch) -> Target | None:
        """Add or update the mention's target and return it. Return None if the target is optional."""
        parsed = self._parsed
        previous_target = self._previous_target
        quantity = resolve_quantity(mention, noun, self._is_negated, self._vocabulary)
        if quantity.unchecked_count:
            parsed.unchecked.append(f"{quantity.unchecked_count} of {noun}")

        # The detector may miss these in a correct image: a close-up of an object on a table shows no table.
        follows_preposition = not _SURFACE_PREPOSITIONS.isdisjoint(mention.preceding_words[-3:])
        is_supporting_surface = follows_preposition and noun in WORD_LISTS["surface_nouns"]
        if quantity.count and (match.is_partial or is_supporting_surface):
            if all(optional_target.noun != noun for optional_target in parsed.optional_targets):
                parsed.optional_targets.append(Target(match.name, match.labels, noun=noun))
            return None

        # "A cat or a dog" is one target, which either label satisfies.
        if previous_target and mention.preceding_words == ["or"] and not self._is_negated:
            previous_target.name = f"{previous_target.name} or {match.name}"
            previous_target.labels |= match.labels
            return previous_target

        target = Target(
            name=match.name,
            labels=match.labels,
            count=quantity.count,
            is_exact=quantity.is_exact,
            noun=noun,
            sentence_index=self._sentence_index,
            count_slack=quantity.count_slack,
            is_part_only=self._is_part_only(mention, noun),
        )
        if mention.phrase.colours and not self._is_person(target):  # The colour of a person is never scored.
            target.colours = tuple(dict.fromkeys(mention.phrase.colours))

        # "A dog ... the dog" is one dog.
        if antecedent := resolve_coreference(target, mention, parsed.required_targets, self._vocabulary):
            target = antecedent
        else:
            parsed.required_targets.append(target)

        # A spatial relation needs two distinct targets that are both in the image.
        if previous_target and previous_target is not target and previous_target.count and target.count:
            relation = find_spatial_relation(mention)
            if relation:
                parsed.spatial_relations.append(SpatialRelation(previous_target, relation, target))
        return target

    def _is_person(self, target: Target) -> bool:
        return "person" in target.labels or self._vocabulary.is_hyponym(target.noun, "person")

    def _is_truncated(self, phrase: NounPhrase) -> bool:
        return self._read_length is not None and phrase.end_offset > self._read_length

    def _is_part_only(self, mention: Mention, noun: str) -> bool:
        """Return whether only a part is mentioned, as in "an oven door", "a cat's face" and "the face of a cat"."""
        head = mention.phrase.head
        if noun != head:
            return head not in WORD_LISTS["style_terms"] and head not in WORD_LISTS["collective_nouns"]
        if mention.possessed_phrase:
            return True
        return mention.preceding_words == ["of"] and self._vocabulary.is_part(self._previous_head)

    def _is_predicate_nominal(self, mention: Mention, match: LabelMatch) -> bool:
        """Return whether the mention renames the previous target, as "a dog" does in "the animal is a dog"."""
        if self._previous_target is None or match.labels.isdisjoint(self._previous_target.labels):
            return False
        words = mention.preceding_words
        return bool(words) and words[-1] in WORD_LISTS["copulas"] and "there" not in words

    def _is_uncertain(self, mention: Mention) -> bool:
        """Return whether a correct image might omit the referent, or show another sense of the noun."""
        vocabulary = self._vocabulary
        phrase = mention.phrase
        clause_words = mention.clause_words
        next_words = mention.following_words[:1]

        # The text encoder did not read this far.
        if self._is_truncated(phrase):
            return True

        # A definition lists parts and purposes, and a list of tags has themes.
        if self._parsed.is_definition and phrase is not self._phrases[0]:
            return True
        if self._is_tag_list and is_style_tag(mention, vocabulary):
            return True

        # "A child's bedroom" does not require a child, but "a bear's face" requires a bear.
        if mention.possessed_phrase and not vocabulary.is_part(mention.possessed_phrase.head):
            return True

        # "not looking at a cat"
        if not self._is_negated and contains_negation(clause_words) and "only" not in clause_words:
            return True

        # "a giraffe and her baby"
        if phrase.head in WORD_LISTS["kinship_nouns"] and not {"her", "its", "their"}.isdisjoint(phrase.determiners):
            return self._previous_target is not None and not self._is_person(self._previous_target)

        # Without a cue, a word such as "mouse" has the label's sense only if the prompt has no other content.
        if phrase.head in CONTEXT_CUES and CONTEXT_CUES[phrase.head].isdisjoint(self._phrase_words):
            entity_count = sum(other.head not in WORD_LISTS["style_terms"] for other in self._phrases[:SEARCH_WINDOW])
            return entity_count > 1 or any(analyse_word(word, self._wordnet).verb_weight for word in next_words)

        # "a seat for one person" and "where a cat can sleep"
        if clause_words[-1:] == ["for"] or not _MODAL_VERBS.isdisjoint(next_words):
            return True

        # "a statue of a horse"
        if clause_words == ["of"] and self._previous_head in WORD_LISTS["representation_nouns"]:
            return True

        # "The beak of birds" is a generic reference.
        is_generic = phrase.is_plural and phrase.is_bare and clause_words == ["of"]
        if is_generic and not self._is_previous_plural and vocabulary.is_body_part(self._previous_head):
            return True

        # "Duke of Lauenburg" is a title, which may belong to an animal.
        precedes_name = next_words == ["of"] and mention.next_phrase is not None and mention.next_phrase.is_proper_name
        if precedes_name and phrase.is_bare and not phrase.is_plural and vocabulary.is_hyponym(phrase.head, "person"):
            return True

        # "Batman and Robin", but not "a Dalmatian"
        is_unknown_name = phrase.is_proper_name and phrase.head not in vocabulary.known_nouns
        if is_unknown_name and not (phrase.is_plural or phrase.min_count):
            return not phrase.is_indefinite

        # "waiting to hit the ball"
        follows_infinitive = (
            clause_words[-2:-1] == ["to"] and analyse_word(clause_words[-1], self._wordnet).verb_weight > 0
        )
        return follows_infinitive and phrase.determiners == ["the"]


def _find_predicate_colours(clause_words: list[str]) -> tuple[str, ...]:
    """Return the basic colours in a predicate such as "is bright red and white"."""
    for index, verb in enumerate(clause_words[:COPULA_WINDOW]):
        if verb in WORD_LISTS["copulas"] or verb == "painted":
            complement = clause_words[index + 1 : index + 1 + COLOUR_WINDOW]
            words = [word for word in complement if word not in _COLOUR_QUALIFIERS]
            if not words or words[0] not in COLOURS:
                return ()
            return tuple(dict.fromkeys(COLOURS[word] for word in words if word in COLOURS))
    return ()
