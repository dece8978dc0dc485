"""Error counts for each concept across the images, and the findings that they support.

The findings' thresholds have a margin over the values of held-out real CIFAR-10 and Fashion-MNIST images.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ganeval.csed.comparison import Comparison, SkillCheck
from ganeval.results import Finding
from ganeval.samples import Sample
from ganeval.stats.significance import compute_wilson_interval, is_significantly_above

# The error types. They are also keys of a sample's values, and prefixes of logged tags.
ABSENT = "absent"
TOO_FEW = "too_few"
WRONG_ATTRIBUTE = "wrong_attribute"

MAX_CURVES = 20  # The maximum number of concepts whose error rates are logged over a run.
MAX_CURVE_RANK = 5  # A concept's rates are logged from the first time that it is among this many top rows of a table.
MAX_CONCEPTS_IN_FINDINGS = 5

MIN_CONDITIONED_SAMPLES = 32
MAX_CHANCE_ACCURACY = 0.7  # Above this, the prompts are too similar for the conditioning to be tested.
MIN_RECOGNISED_FRACTION = 0.3  # Below this, the samples are unrecognisable, so the conditioning is not the cause.
MIN_NORMALISED_ACCURACY = 0.25  # On a scale from 0 at chance to 1 if every recognised sample is correct.

DEFAULT_MISS_RATE = 0.1  # The detector's assumed miss rate on real images, where it is unknown.
MISS_RATE_MARGIN = 0.05
MIN_ABSENT_FRACTION = 0.4  # A fraction of the images in which the detector would have detected the concept.
MIN_WRONG_COUNT_FRACTION = 0.35


@dataclass
class ConceptCounts:
    """The number of images that request one concept, and the number that have each error type for it."""

    expected_count: int
    error_counts: Counter[str]

    @property
    def missing_count(self) -> int:
        return self.error_counts[ABSENT] + self.error_counts[TOO_FEW]

    @property
    def miss_rate(self) -> float:
        return self.missing_count / self.expected_count


def classify_errors(comparison: Comparison) -> dict[str, list[str]]:
    """List the concepts that have each error type in one image."""
    expected_counts = Counter(comparison.asked)
    missing_counts = Counter(comparison.missing)
    return {
        ABSENT: [concept for concept, count in missing_counts.items() if count >= expected_counts[concept]],
        TOO_FEW: [concept for concept, count in missing_counts.items() if count < expected_counts[concept]],
        WRONG_ATTRIBUTE: list(dict.fromkeys(comparison.wrong_attribute)),
    }


def count_concept_errors(comparisons: Iterable[Comparison]) -> dict[str, ConceptCounts]:
    expected_counts = Counter[str]()
    error_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for comparison in comparisons:
        expected_counts.update({*comparison.asked, *comparison.wrong_attribute})
        for error_type, concepts in classify_errors(comparison).items():
            for concept in concepts:
                error_counts[concept][error_type] += 1
    return {
        concept: ConceptCounts(expected_counts[concept], error_counts[concept]) for concept in sorted(expected_counts)
    }


def find_concepts_missing_in_several_prompts(samples: Sequence[Sample], comparisons: Sequence[Comparison]) -> set[str]:
    """These rank first. The images of one prompt share its wording, which may be the reason for all their errors."""
    pairs: set[tuple[str, str]] = set()
    for sample, comparison in zip(samples, comparisons, strict=True):
        pairs.update((concept, repr(sample.prompt)) for concept in comparison.missing)
    prompt_counts = Counter(concept for concept, _ in pairs)
    return {concept for concept, prompt_count in prompt_counts.items() if prompt_count > 1}


class CurveTracker:
    """Selects the concepts and error types whose rates are logged. A tag that was logged once stays selected."""

    def __init__(self) -> None:
        self._error_types_by_concept: dict[str, set[str]] = {}

    def compute_scalars(
        self, top_concepts: Sequence[str], counts_by_concept: Mapping[str, ConceptCounts]
    ) -> dict[str, float]:
        """Start tracking `top_concepts`, and return the error rates of all tracked concepts by tag."""
        for concept in top_concepts:
            if len(self._error_types_by_concept) < MAX_CURVES:
                self._error_types_by_concept.setdefault(concept, set())

        scalars = {}
        for concept, error_types in self._error_types_by_concept.items():
            if concept not in counts_by_concept:
                continue
            counts = counts_by_concept[concept]
            scalars[f"missing/{concept}"] = counts.miss_rate
            if counts.error_counts[TOO_FEW]:  # Until then, "absent" would duplicate "missing".
                error_types.update((ABSENT, TOO_FEW))
            if counts.error_counts[WRONG_ATTRIBUTE]:
                error_types.add(WRONG_ATTRIBUTE)
            for error_type in sorted(error_types):
                scalars[f"{error_type}/{concept}"] = counts.error_counts[error_type] / counts.expected_count
        return scalars


def diagnose_conditioning(
    samples: Sequence[Sample], expected_labels: Sequence[frozenset[str]], detected_labels: Sequence[set[str]]
) -> list[Finding]:
    """Report a generator whose accuracy is near chance, which is the accuracy with randomly permuted prompts.

    Args:
        samples: The scored samples.
        expected_labels: For each sample, the labels of which any one satisfies its prompt.
        detected_labels: For each sample, the labels detected in it.
    """
    checkable_indices = [index for index, labels in enumerate(expected_labels) if labels]
    checkable_count = len(checkable_indices)
    if checkable_count < MIN_CONDITIONED_SAMPLES:
        return []
    scene_counts = Counter(frozenset(labels) for labels in detected_labels)

    def compute_detected_fraction(labels: frozenset[str]) -> float:
        return sum(count for scene, count in scene_counts.items() if scene & labels) / len(detected_labels)

    prompt_counts = Counter(expected_labels[index] for index in checkable_indices)
    chance_count = sum(count * compute_detected_fraction(labels) for labels, count in prompt_counts.items())
    chance_accuracy = chance_count / checkable_count
    recognised_fraction = compute_detected_fraction(frozenset[str]().union(*prompt_counts))
    if chance_accuracy > MAX_CHANCE_ACCURACY or recognised_fraction < MIN_RECOGNISED_FRACTION:
        return []

    incorrect_indices = [index for index in checkable_indices if not expected_labels[index] & detected_labels[index]]
    correct_count = checkable_count - len(incorrect_indices)
    _, accuracy_upper_bound = compute_wilson_interval(correct_count, checkable_count)
    if accuracy_upper_bound > chance_accuracy + MIN_NORMALISED_ACCURACY * (recognised_fraction - chance_accuracy):
        return []
    text = (
        f"Only {correct_count / checkable_count:.0%} of the samples match their prompt, and chance level is "
        f"{chance_accuracy:.0%}. Check that labels stay paired with their images in training, that both networks "
        "receive them, and that the classes are listed in label order."
    )
    return [Finding("ignores conditioning", text, [samples[index].index for index in incorrect_indices])]


def diagnose_missing_concepts(
    samples: Sequence[Sample], comparisons: Sequence[Comparison], real_miss_rates: Mapping[str, float]
) -> list[Finding]:
    """Report the concepts that are absent far more often than the detector's miss rate on real images explains."""
    counts_by_concept = count_concept_errors(comparisons)
    rate_lower_bounds = {}
    for concept, counts in counts_by_concept.items():
        absent_count = counts.error_counts[ABSENT]
        allowed_rate = min(1, real_miss_rates.get(concept, DEFAULT_MISS_RATE) + MISS_RATE_MARGIN)
        is_frequent = absent_count / counts.expected_count >= allowed_rate + MIN_ABSENT_FRACTION * (1 - allowed_rate)
        if is_frequent and is_significantly_above(absent_count, counts.expected_count, allowed_rate):
            rate_lower_bounds[concept], _ = compute_wilson_interval(absent_count, counts.expected_count)

    findings = []
    recurring_concepts = find_concepts_missing_in_several_prompts(samples, comparisons)
    ranked_concepts = sorted(
        rate_lower_bounds, key=lambda concept: (concept not in recurring_concepts, -rate_lower_bounds[concept])
    )
    for concept in ranked_concepts[:MAX_CONCEPTS_IN_FINDINGS]:
        counts = counts_by_concept[concept]
        absent_count = counts.error_counts[ABSENT]
        text = f"“{concept}” is missing in {absent_count} of the {counts.expected_count} samples that request it"
        if concept in real_miss_rates:
            text += f", compared with {real_miss_rates[concept]:.0%} of real images"
        if counts.error_counts[TOO_FEW]:
            text += f". Another {counts.error_counts[TOO_FEW]} have too few instances"
        text += ". Check that the training data contains it under that name, and sample it more often."

        pairs = zip(samples, comparisons, strict=True)
        indices = [sample.index for sample, comparison in pairs if concept in classify_errors(comparison)[ABSENT]]
        findings.append(Finding("missing concept", text, indices))
    return findings


def diagnose_wrong_counts(samples: Sequence[Sample], comparisons: Sequence[Comparison]) -> list[Finding]:
    """Report a generator that often produces the requested object in the wrong number."""
    checked_count = 0
    incorrect_indices = []
    for sample, comparison in zip(samples, comparisons, strict=True):
        if any(check.skill == "counts" for check in comparison.checks):
            checked_count += 1
        if SkillCheck("counts", passed=False) in comparison.checks:
            incorrect_indices.append(sample.index)

    incorrect_count = len(incorrect_indices)
    if incorrect_count < max(1, MIN_WRONG_COUNT_FRACTION * checked_count):
        return []
    if not is_significantly_above(incorrect_count, checked_count, DEFAULT_MISS_RATE + MISS_RATE_MARGIN):
        return []
    text = (
        f"In {incorrect_count} of the {checked_count} samples whose prompt specifies a count, the object is present "
        "but the count is wrong. Train on captions that state counts, or sample again where this happens."
    )
    return [Finding("wrong count", text, incorrect_indices)]
