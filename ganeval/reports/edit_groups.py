"""Group a sample's equal edits for display."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ganeval.reports.text import format_item_counts
from ganeval.results import Edit


class EditGroup(NamedTuple):
    text: str  # Includes the count, as in "insert dog ×2".
    cost: float  # The total of the group.


def group_edits(edits: Sequence[Edit]) -> list[EditGroup]:
    """Group the edits that have the same text, in descending order of total cost."""
    costs_by_text: dict[str, float] = defaultdict(float)
    for edit in edits:
        costs_by_text[str(edit)] += edit.cost
    groups = map(EditGroup, format_item_counts(edits), costs_by_text.values())
    return sorted(groups, key=lambda group: -group.cost)
