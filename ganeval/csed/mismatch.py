"""Convert the judge's doubt about a prompt's wording into an edit, if the doubt is more than good images get.

The constants were tuned on human ratings of images for TIFA's and ImagenHub's prompts.
"""

import math
from collections.abc import Mapping
from statistics import fmean

from ganeval.csed.prompts.schema import ParsedPrompt, QuestionSet
from ganeval.results import Edit

TOLERATED_DOUBT = 0.25  # That of a 90% probability of "yes".
# A judge doubts a long text even if the image is correct, so the tolerance grows with the logarithm of its length.
LONG_PROMPT_WORDS = 12
LONG_PROMPT_TOLERANCE = 0.04
COUNT_WEIGHT = 0.2
COST_PER_DOUBT = 6.0
MAX_MISMATCH_COST = 0.9  # It is less than the cost of a missing object.

Answers = Mapping[str, float]  # The probability of "yes" for each question.


def find_mismatch(prompt: ParsedPrompt, question_set: QuestionSet, answers: Answers) -> Edit | None:
    """Return the edit that names the most doubted wording, or None if the judge accepts the prompt or was not asked."""
    if question_set.prompt_question is None:
        return None
    prompt_doubt = _compute_doubt(answers[question_set.prompt_question])
    doubt_by_phrase = {text: _compute_doubt(answers[query]) for text, query in question_set.phrase_questions.items()}

    # Means do not grow with the number of questions.
    doubt = (prompt_doubt + fmean(doubt_by_phrase.values() or [prompt_doubt])) / 2
    count_questions = [entity.count_question for entity in question_set.entities if entity.count_question]
    if count_questions:
        doubt += COUNT_WEIGHT * fmean(_compute_doubt(answers[question]) for question in count_questions)
    length_ratio = max(1, len(prompt.encoded_text.split()) / LONG_PROMPT_WORDS)
    excess_doubt = round(doubt - TOLERATED_DOUBT - LONG_PROMPT_TOLERANCE * math.log(length_ratio), 6)
    if excess_doubt <= 0:
        return None

    cost = MAX_MISMATCH_COST * math.tanh(COST_PER_DOUBT * excess_doubt / MAX_MISMATCH_COST)
    phrase = max(doubt_by_phrase, key=doubt_by_phrase.__getitem__, default=None)
    if phrase and doubt_by_phrase[phrase] > TOLERATED_DOUBT:
        return Edit("phrase", target=phrase, cost=cost)
    return Edit("prompt", cost=cost)


def _compute_doubt(yes_probability: float) -> float:
    """Return the probability of "no" with halved log-odds, since a judge is overconfident relative to human raters."""
    yes_weight = math.sqrt(yes_probability)
    no_weight = math.sqrt(1 - yes_probability)
    return no_weight / (yes_weight + no_weight)
