"""The result of comparing one image's detections with its prompt."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ganeval.results import Edit


class SkillCheck(NamedTuple):
    """The result of checking one requirement of a prompt.

    Attributes:
        skill: "objects", "counts", "attributes", "relations", "actions" or "scene".
        passed: Whether the image meets the requirement.
    """

    skill: str
    passed: bool


@dataclass
class Comparison:
    """The minimum-cost edits from detected objects to a prompt, as `ConceptDistance.compare` returns them.

    The lists of names have one entry for each instance, so "two dogs" gives `["dog", "dog"]`. A name is the
    detector's label where there is one.

    Attributes:
        cost: The total cost of `edits`, 0 or more; lower is better. Under the default rules, a missing object
            costs 1. None if the prompt has no checkable concept.
        edits: The edits that turn the detected objects into the requested ones.
        asked: The requested objects that could be checked.
        missing: The entries of `asked` that were not detected. Colour and position errors are only in `edits`.
        extra: The detected objects that were not requested, or that exceed an exact count.
        unchecked: The requested concepts that could not be checked. They have no cost, and are never missing.
        wrong_attribute: The objects that are present with a wrong attribute.
        attribute_edits: The edit that corrects each entry of `wrong_attribute`.
        checks: The result of each checked requirement, from which the accuracy by skill is computed.
    """

    cost: float | None = None
    edits: list[Edit] = field(default_factory=list)
    asked: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    wrong_attribute: list[str] = field(default_factory=list, repr=False)
    attribute_edits: list[Edit] = field(default_factory=list, repr=False)
    checks: list[SkillCheck] = field(default_factory=list, repr=False)


def record_wrong_attribute(comparison: Comparison, name: str, edit: Edit) -> None:
    """Record that the object `name` has a wrong attribute, which `edit` corrects."""
    comparison.wrong_attribute.append(name)
    comparison.attribute_edits.append(edit)


def compute_rounded_cost(edits: list[Edit]) -> float:
    """Sum the costs and round them, so that equivalent scenes tie despite floating-point error."""
    return round(math.fsum(edit.cost for edit in edits), 9)


def matches_prompt(comparison: Comparison) -> bool:
    """Return whether the edits at most delete objects that the prompt neither counts nor excludes."""
    return all(edit.kind == "delete" for edit in comparison.edits) and all(check.passed for check in comparison.checks)
