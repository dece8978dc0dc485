"""Chunk a prompt's tokens into noun phrases, each with its head, modifiers, count and colours."""

from collections.abc import Container
from dataclasses import dataclass, field
from itertools import pairwise

from ganeval.csed.prompts.pos_tagger import Tagger, Term
from ganeval.csed.prompts.quantifiers import Quantifier, parse_quantifier
from ganeval.csed.prompts.tokenizer import PUNCTUATION, Token
from ganeval.csed.taxonomy.morphology import COLOURS, SET_SIZES, WORD_LISTS
from ganeval.csed.taxonomy.wordnet import ANIMAL, PERSON, PLANT, WordNet

SHADE_MODIFIERS = ("bright", "dark", "light")


@dataclass
class NounPhrase:
    """A head noun with its determiners and premodifiers."""

    head: str  # The lemma, which may be a compound.
    is_plural: bool
    end_offset: int  # The character offset of the end of the head in the prompt.
    preceding_words: list[str] = field(default_factory=list)  # The words and punctuation since the previous phrase.
    determiners: list[str] = field(default_factory=list)
    modifiers: list[str] = field(default_factory=list)  # Nouns among them are lemmatised.
    colours: list[str] = field(default_factory=list)  # Basic colour terms.
    min_count: int | None = None  # The number, or the minimum of a range or bound. None if there is no number.
    max_count: int | None = None  # None if there is no upper bound.
    is_proper_name: bool = False  # Whether the head is capitalised in the middle of a clause.
    is_hyphenated: bool = False  # Whether the head is only the first part of a word, as in "wrap-around".

    @property
    def is_indefinite(self) -> bool:
        return "a" in self.determiners or "an" in self.determiners

    @property
    def is_definite(self) -> bool:
        return "the" in self.determiners

    @property
    def is_bare(self) -> bool:
        """Whether it has neither a determiner nor a number."""
        return not self.determiners and self.min_count is None

    @property
    def has_additive_determiner(self) -> bool:
        return "another" in self.determiners or "other" in self.determiners


def find_noun_phrases(
    tokens: list[Token], wordnet: WordNet, known_nouns: Container[str]
) -> tuple[list[NounPhrase], list[str]]:
    """Return the noun phrases and the words after the last one. `known_nouns` take precedence over other analyses."""
    tagger = Tagger(tokens, wordnet, known_nouns)
    phrases: list[NounPhrase] = []
    preceding_words: list[str] = []
    index = 0
    while index < len(tokens):
        start_index = index
        quantifier, index = parse_quantifier(tagger, index)

        # Skip tokens that cannot start a chunk of modifiers and nouns.
        if (
            not tagger.is_content_word(index)
            or tagger.texts[index : index + 3] == ["half", "a", "dozen"]
            or (index == start_index and tagger.is_verb(index, preceding_words, has_subject=bool(phrases)))
        ):
            index = max(index, start_index + 1)
            preceding_words += tagger.texts[start_index:index]
            continue

        # A chunk is a noun phrase if it has a head. Its terms after the head precede the next phrase.
        chunk, index = _parse_chunk(tagger, index, quantifier.is_singular)
        phrase = _build_noun_phrase(tagger, chunk, preceding_words, quantifier)
        if phrase is None:
            preceding_words += tagger.texts[start_index:index]
        else:
            phrases.append(phrase)
            preceding_words = [term.lemma for term in chunk if tokens[term.last_index].end_offset > phrase.end_offset]
    return phrases, preceding_words


def _parse_chunk(tagger: Tagger, index: int, is_singular: bool) -> tuple[list[Term], int]:
    """Return the sequence of modifiers and nouns that starts at `index`, and the index of the next token."""
    chunk = []
    while True:
        term = tagger.match_term(index, is_singular)
        chunk.append(term)
        index = term.last_index + 1
        if term.lemma in ("couple", "few") or term.lemma in SET_SIZES:  # "a couple dogs"
            is_singular = False

        # Modifiers may be coordinated: "a black and white cat", "a small, fluffy dog"; but not "an orange and apples".
        conjunct_index = _skip_conjunction(tagger, index)
        if (
            conjunct_index > index
            and tagger.is_modifier(term.last_index, term.lemma)
            and tagger.is_content_word(conjunct_index)
            and tagger.is_modifier(conjunct_index, tagger.texts[conjunct_index])
        ):
            index = conjunct_index
            continue

        if not tagger.is_content_word(index):
            return chunk, index
        precedes_compound = not term.is_plural and tagger.starts_compound(index, is_singular)
        if not (precedes_compound or tagger.continues_phrase(index, term, is_singular)):
            return chunk, index


def _skip_conjunction(tagger: Tagger, index: int) -> int:
    if tagger.texts[index : index + 2] == [",", "and"]:
        return index + 2
    if tagger.texts[index] in (",", "and", "or"):
        return index + 1
    return index


def _build_noun_phrase(
    tagger: Tagger, chunk: list[Term], preceding_words: list[str], quantifier: Quantifier
) -> NounPhrase | None:
    """Take the chunk's last noun as the head. Return None if it has no noun, as in "is red" or "fast asleep"."""
    for head_index in reversed(range(_count_terms_before_image_nouns(tagger, chunk))):
        head = chunk[head_index]
        if not _is_noun(tagger, head, chunk, preceding_words, quantifier):
            continue
        token = tagger.tokens[head.last_index]
        starts_clause = head.last_index == 0 or tagger.texts[head.last_index - 1] in PUNCTUATION
        return NounPhrase(
            head=head.lemma,
            is_plural=head.is_plural,
            end_offset=token.end_offset,
            preceding_words=preceding_words,
            determiners=quantifier.determiners,
            modifiers=[term.lemma for term in chunk[:head_index]],
            colours=_find_head_colours(tagger, chunk[: head_index + 1]),
            min_count=quantifier.min_count,
            max_count=quantifier.max_count,
            is_proper_name=token.is_capitalised and not starts_clause,
            is_hyphenated=token.is_hyphenated,
        )
    return None


def _count_terms_before_image_nouns(tagger: Tagger, chunk: list[Term]) -> int:
    """Exclude the words that name the image if they follow its subject, as in "man mugshot photo"."""
    count = len(chunk)
    while count and chunk[count - 1].lemma in WORD_LISTS["image_nouns"]:
        count -= 1
    if count in (0, len(chunk)):
        return len(chunk)
    # An artefact is often the camera or the location instead, as in "drone photo" and "studio portrait".
    subject = chunk[count - 1]
    is_organism = tagger.wordnet.get_primary_category(subject.lemma) in (ANIMAL, PERSON, PLANT)
    is_subject = is_organism or subject.lemma in tagger.known_nouns
    word = tagger.analyse_token(subject.last_index)
    is_style = subject.lemma in WORD_LISTS["style_tags"] or subject.lemma in COLOURS
    return count if is_subject and word.noun_weight > word.adjective_weight and not is_style else len(chunk)


def _is_noun(tagger: Tagger, term: Term, chunk: list[Term], preceding_words: list[str], quantifier: Quantifier) -> bool:
    is_quantified = bool(quantifier.determiners or quantifier.min_count or term.is_plural)
    if term.lemma in COLOURS and not term.is_plural:
        return term.lemma in tagger.known_nouns and _is_colour_word_noun(term, chunk, preceding_words, is_quantified)

    word = tagger.analyse_token(term.last_index)
    if term.lemma in tagger.known_nouns or " " in term.lemma or not word.is_known:
        return True
    return word.noun_weight > 0 and (is_quantified or word.noun_weight >= word.adjective_weight)


def _is_colour_word_noun(term: Term, chunk: list[Term], preceding_words: list[str], is_quantified: bool) -> bool:
    """Return True for "an orange" and "apple and orange", and False for "bright orange" and "dressed in orange"."""
    if is_quantified and term == chunk[-1]:
        return True
    other_lemmas = [other_term.lemma for other_term in chunk if other_term.lemma != term.lemma]
    if any(lemma in COLOURS or lemma in SHADE_MODIFIERS for lemma in other_lemmas):
        return False
    follows_colour_cue = preceding_words[-1:] in (["in"], ["of"], ["colored"], ["painted"])
    follows_copula = not WORD_LISTS["copulas"].isdisjoint(preceding_words[-2:])
    return is_quantified or not (follows_colour_cue or follows_copula)


def _find_head_colours(tagger: Tagger, terms: list[Term]) -> list[str]:
    """Return the colours that modify the head, which is the last of `terms`."""
    colours = []
    for term, next_term in pairwise(terms):
        if term.lemma in COLOURS and not _forms_colour_compound(tagger, term.lemma, next_term, next_term == terms[-1]):
            colours.append(COLOURS[term.lemma])
    return colours


def _forms_colour_compound(tagger: Tagger, colour: str, term: Term, is_head: bool) -> bool:
    """Return whether the colour and the next term are one lexical unit, as in "blue-eyed" or "golden retriever"."""
    word = tagger.analyse_token(term.last_index)
    if not is_head and word.verb_suffix == "ed" and word.verb_lemma not in ("color", "colour", "paint", "stuff"):
        return True
    is_compound = bool(tagger.wordnet.get_entry(f"{colour} {term.lemma}").sense_counts)
    return is_compound and term.lemma not in tagger.known_nouns
