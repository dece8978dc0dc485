"""The parser's two outputs: a `ParsedPrompt` of targets for the detector, and a `QuestionSet` for the judge."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from ganeval.csed.prompts.noun_phrases import NounPhrase
from ganeval.results import Detection, Edit


@dataclass
class Target:
    """An object class that the image must contain, or must not contain if `count` is 0."""

    name: str  # The name in edits and tables.
    labels: frozenset[str]  # Any of these detector labels satisfies the target.
    count: int = 1
    is_exact: bool = False  # If false, `count` is a minimum.
    colours: tuple[str, ...] = ()  # Any of these colours satisfies the target.
    noun: str = ""  # The noun in the prompt.
    sentence_index: int = 0  # The sentence that first mentions it.
    count_slack: int = 0  # The maximum minus the minimum of an exact range: 2 for "two to four".
    is_part_only: bool = False  # Whether only a part of it has been mentioned, as in "a cat face".

    def accepts_detection(self, detection: Detection) -> bool:
        """Return whether the detection has a matching label, and a matching or unknown colour."""
        if detection.label not in self.labels:
            return False
        if not (self.colours and detection.colours):
            return True
        return any(colour in detection.colours for colour in self.colours)


class SpatialRelation(NamedTuple):
    """A relation between two targets. In "a cat left of a dog", the cat is the subject and the dog the landmark."""

    subject: Target
    relation: str  # "left of", "right of", "above", "below", "over" or "under".
    landmark: Target


class MentionRole(enum.Enum):
    """What a mention implies about the image."""

    ASSERTED = enum.auto()  # The image must show the referent.
    NEGATED = enum.auto()  # The image must not show it: "without a hat".
    UNCERTAIN = enum.auto()  # A correct image might not show it.
    FIGURATIVE = enum.auto()  # It is an artist, a material or a simile.
    MEDIUM = enum.auto()  # It is the image itself: "a sketch of".


class ResolvedMention(NamedTuple):
    """The interpretation of one noun phrase, from which the judge's questions are generated."""

    phrase: NounPhrase
    noun: str  # The word of the phrase that names the referent.
    role: MentionRole
    preceding_words: list[str]  # The words since the previous mention.
    target: Target | None = None  # None unless the detector checks the referent.
    unchecked_name: str | None = None  # Its entry in `ParsedPrompt.unchecked`, if it has one.


@dataclass
class ParsedPrompt:
    """A prompt's requirements, in terms of the detector's labels. The targets are the paper's concept set T."""

    required_targets: list[Target] = field(default_factory=list)
    spatial_relations: list[SpatialRelation] = field(default_factory=list)
    optional_targets: list[Target] = field(default_factory=list)  # They count if detected, and are otherwise unchecked.
    unchecked: list[str] = field(default_factory=list)  # Requirements that the detector or parser cannot check.
    allowed_labels: set[str] = field(default_factory=set)  # The prompt may refer to these, so they are not extra.
    nouns: list[str] = field(default_factory=list)  # The head of every noun phrase, for the paper's rules.
    mentions: list[ResolvedMention] = field(default_factory=list)
    trailing_words: list[str] = field(default_factory=list)  # The words after the last mention.
    encoded_text: str = ""  # The plain text that the text encoder read, if in English.
    is_definition: bool = False  # Whether it describes an object without naming it.


@dataclass
class Entity:
    """An object whose presence the judge checks."""

    name: str  # The name in edits and tables.
    noun: str  # The noun in the prompt.
    questions: list[str]  # It is present if any of these is answered yes: "a cat or a dog" has two.
    target: Target | None = None  # None unless the detector also checks it.
    labels: frozenset[str] = frozenset()  # The detector labels that may denote it, even if it has no target.
    is_plural: bool = False
    is_negated: bool = False
    is_hyponym_of_label: bool = False  # Whether `noun` is more specific than the label, as "woman" is than "person".
    unchecked: list[str] = field(default_factory=list)  # The entries of `ParsedPrompt.unchecked` that it covers.
    count_question: str | None = None  # None unless the prompt gives a count above 1.
    lower_count_questions: dict[int, str] = field(default_factory=dict)  # By count, from 2 to one less than that.


@dataclass(frozen=True)
class DetailQuestion:
    """A question about an attribute, an action, a relation, the setting or the style."""

    question: str
    edit: Edit  # The edit if the answer is no.
    entity_indices: tuple[int, ...] = ()  # If one of these entities is missing, the question is not scored.
    is_colour: bool = False
    unchecked: str | None = None  # The entry of `ParsedPrompt.unchecked` that it covers.


@dataclass
class QuestionSet:
    """The yes-or-no questions that the judge answers for one prompt."""

    entities: list[Entity] = field(default_factory=list)
    details: list[DetailQuestion] = field(default_factory=list)
    prompt_question: str | None = None  # The question about the whole prompt.
    phrase_questions: dict[str, str] = field(default_factory=dict)  # By noun phrase. They accompany `prompt_question`.

    @property
    def questions(self) -> list[str]:
        """All questions, without duplicates."""
        questions = [question for entity in self.entities for question in entity.questions]
        questions += [entity.count_question for entity in self.entities if entity.count_question]
        questions += [question for entity in self.entities for question in entity.lower_count_questions.values()]
        questions += [detail.question for detail in self.details]
        questions += self.phrase_questions.values()
        if self.prompt_question:
            questions.append(self.prompt_question)
        return list(dict.fromkeys(questions))
