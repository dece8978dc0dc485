"""CSED's clause of `Report.summary`. docs/measurements.md gives the method of the reference points."""

from collections.abc import Mapping, Sequence
from typing import Any

from ganeval.csed.comparison import Comparison, matches_prompt
from ganeval.models.defaults import DEFAULT_DETECTOR, DEFAULT_JUDGE
from ganeval.results import Table

DEFAULT_MODEL_REFERENCES = "real photos score 73%, and Stable Diffusion 1.4 scores 37% on DrawBench"
MAX_CONCEPT_LENGTH = 40


def describe_prompt_fit(comparisons: Sequence[Comparison], missing_table: Table, settings: Mapping[str, Any]) -> str:
    scored = [comparison for comparison in comparisons if comparison.cost is not None]
    if not scored:
        return "CSED could check none of the prompts"
    if settings["rules"] == "paper":  # Nearly every image has edits under these rules, so only the mean is informative.
        return ""

    matching_fraction = sum(map(matches_prompt, scored)) / len(scored)
    has_default_models = settings["detector"] == DEFAULT_DETECTOR and settings.get("judge") == DEFAULT_JUDGE
    references = DEFAULT_MODEL_REFERENCES if has_default_models else "100% is best"
    clause = f"{matching_fraction:.0%} of the samples match their prompt ({references})"
    if missing_table.rows:
        concept = missing_table.rows[0][0]
        clause += f", and the top missing concept is “{concept[:MAX_CONCEPT_LENGTH]}”"
    return clause
