"""Build CSED's `Result` for samples that have prompts: its scalars, tables, gallery and metadata."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ganeval.csed.association_rules import build_global_tables, compute_mean_cost, sort_by_count
from ganeval.csed.comparison import Comparison, SkillCheck
from ganeval.csed.error_statistics import (
    ABSENT,
    MAX_CURVE_RANK,
    TOO_FEW,
    WRONG_ATTRIBUTE,
    ConceptCounts,
    CurveTracker,
    classify_errors,
    count_concept_errors,
    diagnose_missing_concepts,
    diagnose_wrong_counts,
    find_concepts_missing_in_several_prompts,
)
from ganeval.csed.predictors.inference import ImagePredictions
from ganeval.csed.summary import describe_prompt_fit
from ganeval.results import FailureRates, HowToCompare, Meaning, Result, SampleField, Table
from ganeval.samples import Sample
from ganeval.stats.significance import compute_wilson_interval

SKILLS = ("objects", "counts", "attributes", "relations", "actions", "scene")
# Concepts with fewer errors rank last: 1 miss in 1 image has the same lower bound as 9 in 23, but is weak evidence.
MIN_RANKED_ERROR_COUNT = 3
MIN_SEVERE_COST = 0.5  # The cost of a wrong colour. A sample below it has at worst a few extra objects.
MIN_SAMPLES_FOR_NOTE = 8
MIN_DIAGNOSED_SAMPLES = 16
MAX_LISTED_CONCEPTS = 1000  # In the tables of extra and of unchecked concepts.
GALLERY_SIZE = 12

TOP_MISSING_TITLE = "Top missing concepts"
RATE_COLUMNS = ["rate", "at least", "at most", "missed in real images"]
CURVE_METADATA = {
    "missing/": Meaning(
        "fraction of the samples expected to contain this concept in which it is missing; lower is better",
        "Miss rate by concept",
        is_share=True,
    ),
    "absent/": Meaning(
        "fraction of the samples that request this concept with no instance of it; lower is better", is_share=True
    ),
    "too_few/": Meaning("fraction of samples with too few instances of this concept; lower is better", is_share=True),
    "wrong_attribute/": Meaning(
        "fraction of samples in which this concept has a wrong attribute; lower is better", is_share=True
    ),
}
SCALAR_METADATA = CURVE_METADATA | {
    "mean": Meaning(
        "mean cost of the edits from the detected concepts to the prompt, where a missing object costs 1 and "
        "“match …” marks wording that the judge doubts; 0 is best",
        "Distance from the prompts (CSED)",
    ),
    "coverage": Meaning(
        "fraction of prompts with a checkable concept; higher is better", "Prompts checked", is_share=True
    ),
    "failing": Meaning("the samples with the highest cost, and their edits; fewer are better"),
    "skill/": Meaning("fraction of this skill's checks that the samples passed; higher is better", is_share=True),
}
ANSWERS_FIELD = SampleField("The judge's answers", "list")
SAMPLE_FIELDS = {"unchecked": SampleField("Not checked", "list"), "answers": ANSWERS_FIELD}
COMPARISON_OPTIONS = HowToCompare(
    tables={"thresholds": "Edits at each detection threshold"},
    rates=[FailureRates("Concepts missed", "concept", tested="asked", failed="missing")],
)


def build_prompt_result(
    metric_name: str,
    samples: Sequence[Sample],
    *,
    predictions: Sequence[ImagePredictions],
    comparisons_by_threshold: Mapping[float, Sequence[Comparison]],
    threshold: float,
    real_miss_rates: Mapping[str, float],
    curve_tracker: CurveTracker,
    settings: dict[str, Any],
) -> Result:
    """Summarise the comparisons at `threshold`. The other thresholds appear only in the paper's tables."""
    comparisons = comparisons_by_threshold[threshold]
    costs = [comparison.cost for comparison in comparisons]
    scalars = {"coverage": sum(cost is not None for cost in costs) / len(costs)}
    notes = []
    mean_cost = compute_mean_cost(comparisons)
    if mean_cost is None:
        notes.append("No prompt contains a concept in the detector's vocabulary, so CSED is undefined.")
    else:
        scalars["mean"] = mean_cost
    if len(predictions) >= MIN_SAMPLES_FOR_NOTE and not any(prediction.detections for prediction in predictions):
        notes.append(
            "The detector returned no detections for any image. Check that it suits these images, and check their "
            "value_range."
        )

    counts_by_concept = count_concept_errors(comparisons)
    recurring_concepts = find_concepts_missing_in_several_prompts(samples, comparisons)
    tables = {
        "top_missing": _build_missing_table(counts_by_concept, recurring_concepts, real_miss_rates),
        "wrong_attributes": _build_attribute_table(comparisons, counts_by_concept),
        "skills": _build_skill_table(comparisons),
        "extra": _build_concept_table(
            "Extra objects", "Detected, but not requested.", "extra", [comparison.extra for comparison in comparisons]
        ),
        "unchecked": _build_concept_table(
            "Unchecked concepts",
            "Requested, but neither the detector nor the judge can check them. They never count as missing.",
            "unchecked",
            [comparison.unchecked for comparison in comparisons],
        ),
    }
    tables |= build_global_tables(comparisons_by_threshold)

    for skill, _, _, accuracy, *_ in tables["skills"].rows:
        scalars[f"skill/{skill}"] = accuracy
    top_rows = tables["top_missing"].rows[:MAX_CURVE_RANK] + tables["wrong_attributes"].rows[:MAX_CURVE_RANK]
    scalars |= curve_tracker.compute_scalars([concept for concept, *_ in top_rows], counts_by_concept)

    values = [
        _build_sample_values(metric_name, comparison, prediction.filter_by_score(threshold))
        for comparison, prediction in zip(comparisons, predictions, strict=True)
    ]
    findings = diagnose_missing_concepts(samples, comparisons, real_miss_rates)
    findings += diagnose_wrong_counts(samples, comparisons)
    return Result(
        scalars,
        values=values,
        tables=tables,
        galleries={"failing": select_failing_samples(samples, costs)},
        settings=settings,
        notes=notes,
        meanings=SCALAR_METADATA,
        comparing=COMPARISON_OPTIONS,
        sample_fields=SAMPLE_FIELDS,
        findings=findings,
        summary=describe_prompt_fit(comparisons, tables["top_missing"], settings),
        is_diagnosed=sum(cost is not None for cost in costs) >= MIN_DIAGNOSED_SAMPLES,
    )


def select_failing_samples(samples: Sequence[Sample], costs: Sequence[float | None]) -> list[int]:
    """Return the indices of the GALLERY_SIZE samples with the highest costs, preferring distinct prompts."""
    failures = [(sample, cost) for sample, cost in zip(samples, costs, strict=True) if cost]
    failures.sort(key=lambda failure: -failure[1])

    # Severe errors precede minor ones. Within each, every prompt's worst sample precedes any prompt's second worst.
    prompt_counts = Counter[str]()
    sort_keys = {}
    for sample, cost in failures:
        prompt = repr(sample.prompt)
        is_minor = cost < MIN_SEVERE_COST
        sort_keys[sample.index] = (is_minor, prompt_counts[prompt])
        prompt_counts[prompt] += 1
    return sorted(sort_keys, key=lambda index: sort_keys[index])[:GALLERY_SIZE]


def _build_sample_values(metric_name: str, comparison: Comparison, prediction: ImagePredictions) -> dict[str, Any]:
    errors = classify_errors(comparison)
    return {
        metric_name: comparison.cost,
        "edits": comparison.edits,
        "asked": comparison.asked,
        "missing": comparison.missing,
        "absent": errors[ABSENT],
        "too_few": errors[TOO_FEW],
        "wrong_attribute": errors[WRONG_ATTRIBUTE],
        "extra": comparison.extra,
        "unchecked": comparison.unchecked,
        "detections": prediction.detections,
        "answers": prediction.format_answers(),
    }


def _compute_sort_key(error_count: int, image_count: int) -> tuple[bool, float, int]:
    """Rank by the rate's lower bound. By the rate itself, 1 error in 1 image would rank above 90 in 100."""
    lower_bound, _ = compute_wilson_interval(error_count, image_count)
    return error_count < MIN_RANKED_ERROR_COUNT, -lower_bound, -error_count


def _build_missing_table(
    counts_by_concept: Mapping[str, ConceptCounts], recurring_concepts: set[str], real_miss_rates: Mapping[str, float]
) -> Table:
    rows: list[list[Any]] = []
    for concept, counts in counts_by_concept.items():
        if counts.missing_count:
            interval = compute_wilson_interval(counts.missing_count, counts.expected_count)
            rates = [counts.miss_rate, *interval, real_miss_rates.get(concept)]
            error_counts = [counts.error_counts[ABSENT], counts.error_counts[TOO_FEW]]
            rows.append([concept, counts.missing_count, counts.expected_count, *rates, *error_counts])
    rows.sort(key=lambda row: _compute_sort_key(error_count=row[1], image_count=row[2]))
    rows.sort(key=lambda row: row[0] not in recurring_concepts)

    note = (
        "Counts are numbers of images. “Missing” is “absent” plus “too few”. “At least” and “at most” bound the rate's "
        "95% interval. Rows are sorted by its lower bound, but a concept that is missing for only one prompt, or in "
        "only one or two images, comes later. "
    )
    if real_miss_rates:
        note += "Detection may be easier or harder in real images than in samples."
    else:
        note += "Some misses are errors of the detector or the judge, so inspect the images."
    columns = ["concept", "missing", "asked", *RATE_COLUMNS, "absent", "too few"]
    return Table(TOP_MISSING_TITLE, columns, rows, note, percentages=list(RATE_COLUMNS), leads_to="missing")


def _build_attribute_table(comparisons: Iterable[Comparison], counts_by_concept: Mapping[str, ConceptCounts]) -> Table:
    edit_counts_by_concept: dict[str, Counter[str]] = defaultdict(Counter)
    for comparison in comparisons:
        for concept, edit in zip(comparison.wrong_attribute, comparison.attribute_edits, strict=True):
            edit_counts_by_concept[concept][str(edit)] += 1

    rows: list[list[Any]] = []
    for concept, edit_counts in edit_counts_by_concept.items():
        counts = counts_by_concept[concept]
        most_frequent_edit = sort_by_count(edit_counts)[0]
        rows.append([concept, counts.error_counts[WRONG_ATTRIBUTE], counts.expected_count, most_frequent_edit])
    rows.sort(key=lambda row: _compute_sort_key(error_count=row[1], image_count=row[2]))

    columns = ["concept", "wrong", "asked", "commonest edit"]
    note = "Counts are numbers of images that contain the object with the wrong colour, material, size, state or type."
    return Table("Wrong attributes", columns, rows, note, detail=not rows, leads_to="wrong_attribute")


def _build_skill_table(comparisons: Iterable[Comparison]) -> Table:
    check_counts = Counter(check for comparison in comparisons for check in comparison.checks)
    rows = []
    for skill in SKILLS:
        passed_count = check_counts[SkillCheck(skill, passed=True)]
        total_count = passed_count + check_counts[SkillCheck(skill, passed=False)]
        if total_count:
            interval = compute_wilson_interval(passed_count, total_count)
            rows.append([skill, passed_count, total_count, passed_count / total_count, *interval])

    percentages = ["accuracy", "at least", "at most"]
    columns = ["skill", "right", "checked", *percentages]
    note = "A count or a detail is checked only if its objects are present. “Scene” covers the style and the time."
    return Table("Accuracy by skill", columns, rows, note, detail=len(rows) < 2, percentages=percentages)


def _build_concept_table(title: str, note: str, values_key: str, concepts_by_image: Sequence[list[str]]) -> Table:
    """Count the images that list each concept. `values_key` is the key of these lists in a sample's values."""
    image_counts = Counter(concept for concepts in concepts_by_image for concept in set(concepts))
    rows = []
    for concept in sort_by_count(image_counts)[:MAX_LISTED_CONCEPTS]:
        rows.append([concept, image_counts[concept], image_counts[concept] / len(concepts_by_image)])
    columns = ["concept", "images", "share"]
    return Table(title, columns, rows, note, detail=True, percentages=["share"], leads_to=values_key)
