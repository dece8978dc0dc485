"""The default cost model, extended with the answers of a judge, which is a visual question answering (VQA) model.

The answers add objects to the scene before the assignment is solved, and add edits afterwards. Boxes, counts,
positions and extra objects still come from the detector. The constants were tuned on human ratings of images for
TIFA's and ImagenHub's prompts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ganeval.csed.comparison import Comparison, SkillCheck, compute_rounded_cost, matches_prompt, record_wrong_attribute
from ganeval.csed.default_costs import MISSING_COST, DefaultCosts
from ganeval.csed.mismatch import Answers, find_mismatch
from ganeval.csed.prompts.schema import DetailQuestion, Entity, ParsedPrompt, QuestionSet, Target
from ganeval.results import Detection, Edit

COSTS_VERSION = 2  # Reports store it. Increment it when this module or `mismatch` gives other costs.
YES_THRESHOLD = 0.5
# The judge answers "yes" more often than human raters do, so it needs this probability to override the detector.
OVERRIDE_THRESHOLD = 0.9
# It is low, since these answers are the least reliable. It also applies where the detector and the judge disagree.
DETAIL_COST = 0.25
# A detail is rejected below the first probability, or below the second if the judge accepts the prompt as a whole.
REJECTION_THRESHOLD = 0.1
FIRM_REJECTION_THRESHOLD = 0.02

SKILL_BY_EDIT_KIND = {
    "attribute": "attributes",
    "replace": "attributes",
    "action": "actions",
    "relation": "relations",
    "setting": "scene",
    "style": "scene",
}


@dataclass(frozen=True)
class _EntityPrediction:
    """The detector's and the judge's predictions for one entity."""

    entity: Entity
    target: Target
    detection_count: int
    probability: float  # The judge's probability that the entity is present.
    has_undetected_instance: bool  # Whether the judge counts one more than the detector, yet fewer than requested.

    @property
    def is_confirmed_by_judge(self) -> bool:
        is_undetected = self.entity.target is not None and not self.detection_count
        threshold = OVERRIDE_THRESHOLD if is_undetected or self.entity.is_negated else YES_THRESHOLD
        return self.probability >= threshold

    @property
    def is_present(self) -> bool:
        return self.is_confirmed_by_judge or self.detection_count > 0

    @property
    def placeholder_count(self) -> int:
        """The number of detections that the judge's answer adds to the scene."""
        if not self.is_confirmed_by_judge:
            return 0
        if self.entity.is_negated:
            return 0 if self.entity.target else 1
        if self.detection_count and self.entity.count_question:  # Only the detector can accept a count.
            return int(self.has_undetected_instance)
        return max(0, self.target.count - self.detection_count)


class _Weighting(NamedTuple):
    """How one image's negative answers become costs."""

    is_prompt_accepted: bool
    scale: float  # Every question is a chance of a wrong answer, so each counts for less in a prompt of many entities.

    def is_rejected(self, probability: float) -> bool:
        return probability < (FIRM_REJECTION_THRESHOLD if self.is_prompt_accepted else REJECTION_THRESHOLD)

    def compute_rejection_cost(self, probability: float) -> float:
        """Interpolate from 0 at a probability of 0.5 to the scaled DETAIL_COST at a probability of 0."""
        return self.scale * DETAIL_COST * (1 - 2 * probability)


def compare_with_answers(
    costs: DefaultCosts, scene: Sequence[Detection], prompt: ParsedPrompt, question_set: QuestionSet, answers: Answers
) -> Comparison:
    """Compare `scene` with `prompt`, given the judge's answer to every question of `question_set`."""
    predictions = [_predict_entity(entity, scene, answers) for entity in question_set.entities]

    # The objects are scored by `costs`, on a scene and a prompt that include the judge's additions.
    extended_scene = list(scene)
    for prediction in predictions:
        extended_scene += [Detection(min(prediction.target.labels))] * prediction.placeholder_count
    comparison = costs.compare_scene(extended_scene, _extend_prompt(prompt, question_set, predictions))

    # A detail is scored only if all its entities are present.
    details = []
    for detail in question_set.details:
        if all(predictions[index].is_present for index in detail.entity_indices):
            details.append(detail)
    if comparison.cost is None and not (details or question_set.prompt_question):
        return comparison

    mismatch = find_mismatch(prompt, question_set, answers)
    is_prompt_accepted = question_set.prompt_question is not None and mismatch is None
    weighting = _Weighting(is_prompt_accepted, scale=1 / math.sqrt(max(1, len(predictions))))
    _score_details(comparison, details, answers, weighting)
    for prediction in predictions:
        if not prediction.entity.is_negated:
            _score_entity(comparison, prediction, weighting)

    if mismatch:
        _add_mismatch(comparison, mismatch)
    elif is_prompt_accepted and matches_prompt(comparison):
        comparison.edits = []  # Unmentioned objects in a correct image need no action. They remain in `extra`.
    comparison.cost = compute_rounded_cost(comparison.edits)
    return comparison


def _predict_entity(entity: Entity, scene: Sequence[Detection], answers: Answers) -> _EntityPrediction:
    target = entity.target
    if target is None:  # An entity that the detector has no label for uses its name as its label.
        target = Target(entity.name, frozenset({entity.name}), int(not entity.is_negated), entity.is_negated)
    detection_count = sum(detection.label in target.labels for detection in scene)
    probability = max(answers[question] for question in entity.questions)
    next_count_question = entity.lower_count_questions.get(detection_count + 1)
    has_undetected_instance = next_count_question is not None and answers[next_count_question] >= OVERRIDE_THRESHOLD
    return _EntityPrediction(entity, target, detection_count, probability, has_undetected_instance)


def _extend_prompt(
    prompt: ParsedPrompt, question_set: QuestionSet, predictions: list[_EntityPrediction]
) -> ParsedPrompt:
    """Return a copy of `prompt` with a target for each entity that only the judge can check."""
    checked_by_judge = {name for entity in question_set.entities for name in entity.unchecked}
    checked_by_judge.update(detail.unchecked for detail in question_set.details if detail.unchecked)
    unchecked = [name for name in prompt.unchecked if name not in checked_by_judge]

    # The judge's counts are too inaccurate to use without detections.
    for prediction in predictions:
        if prediction.entity.count_question and prediction.is_present and not prediction.detection_count:
            unchecked.append(f"number of {prediction.entity.name}")

    new_targets = [prediction.target for prediction in predictions if prediction.entity.target is None]
    targets = prompt.required_targets + new_targets
    allowed_labels = prompt.allowed_labels.union(*(target.labels for target in prompt.optional_targets))
    return ParsedPrompt(targets, prompt.spatial_relations, unchecked=unchecked, allowed_labels=allowed_labels)


def _score_details(
    comparison: Comparison, details: list[DetailQuestion], answers: Answers, weighting: _Weighting
) -> None:
    """Add an edit for each rejected detail.

    The judge's answer about a colour overrides the pixel-based estimate, which then only names the actual colour.
    """
    names_with_colour = {detail.edit.on for detail in details if detail.is_colour}
    pixel_colour_edits = {(edit.on, edit.target): edit for edit in comparison.edits if edit.kind == "colour"}
    if names_with_colour:
        comparison.edits = [edit for edit in comparison.edits if edit.kind != "colour"]
        comparison.checks = [check for check in comparison.checks if check.skill != "attributes"]
        # An unchecked colour has the form "red on bus".
        comparison.unchecked = [
            entry for entry in comparison.unchecked if entry.partition(" on ")[2] not in names_with_colour
        ]
        comparison.wrong_attribute.clear()
        comparison.attribute_edits.clear()

    for detail in details:
        probability = answers[detail.question]
        is_confirmed = not weighting.is_rejected(probability)
        comparison.checks.append(SkillCheck(SKILL_BY_EDIT_KIND[detail.edit.kind], is_confirmed))
        if not is_confirmed:
            edit = pixel_colour_edits.get((detail.edit.on, detail.edit.target), detail.edit)
            edit = replace(edit, cost=weighting.compute_rejection_cost(probability))
            comparison.edits.append(edit)
            if detail.edit.kind == "attribute":
                record_wrong_attribute(comparison, detail.edit.on, edit)


def _score_entity(comparison: Comparison, prediction: _EntityPrediction, weighting: _Weighting) -> None:
    """Add an edit if the detector and the judge disagree, or discount an insertion that only the judge supports."""
    entity = prediction.entity
    if prediction.detection_count and weighting.is_rejected(prediction.probability):
        cost = weighting.compute_rejection_cost(prediction.probability)
        if entity.is_hyponym_of_label:  # For example, the detector finds a bird and the judge rejects "pelican".
            edit = Edit("replace", entity.name, entity.noun, cost)
            record_wrong_attribute(comparison, entity.name, edit)
        else:
            edit = Edit("redraw", target=entity.name, cost=cost)
        comparison.edits.append(edit)
    elif entity.target and prediction.placeholder_count and not weighting.is_prompt_accepted:
        # An undetected object is often malformed or cropped.
        comparison.edits.append(Edit("redraw", target=entity.name, cost=DETAIL_COST))
    elif not entity.target and not prediction.is_confirmed_by_judge:
        for index, edit in enumerate(comparison.edits):
            if edit.target == entity.name and edit.cost >= MISSING_COST:
                comparison.edits[index] = replace(edit, cost=weighting.scale * (edit.cost - prediction.probability))
                break


def _add_mismatch(comparison: Comparison, mismatch: Edit) -> None:
    """Missing objects explain a mismatch, so their edits share its cost. Otherwise it is an edit of its own."""
    indices = [
        index
        for index, edit in enumerate(comparison.edits)
        if edit.kind in ("insert", "replace") and edit.target in comparison.missing
    ]
    for index in indices:
        edit = comparison.edits[index]
        comparison.edits[index] = replace(edit, cost=edit.cost + mismatch.cost / len(indices))
    if not indices:
        comparison.edits.append(mismatch)
