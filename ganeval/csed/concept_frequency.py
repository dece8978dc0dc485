"""CSED without prompts: each concept should be as frequent in the samples as in the real images."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ganeval.csed.error_statistics import ABSENT, MAX_CONCEPTS_IN_FINDINGS, MAX_CURVE_RANK, ConceptCounts, CurveTracker
from ganeval.csed.predictors.confidence import compute_min_score
from ganeval.csed.predictors.inference import ImagePredictions, ImageQuery
from ganeval.csed.prompts.questions import format_presence_question
from ganeval.csed.results import ANSWERS_FIELD, CURVE_METADATA, MIN_DIAGNOSED_SAMPLES, RATE_COLUMNS, TOP_MISSING_TITLE
from ganeval.csed.scoring import Scorer
from ganeval.csed.vqa_costs import YES_THRESHOLD
from ganeval.results import Edit, Estimate, Finding, HeadlineInputs, Meaning, Result, Table
from ganeval.stats.significance import compute_wilson_interval, is_significantly_rarer

if TYPE_CHECKING:
    from torch import Tensor

MAX_CONCEPTS = 200
MIN_DROPPED_RATE = 0.6  # A concept is dropped if its frequency is lower than in the real images by this fraction.
SCALAR_METADATA = CURVE_METADATA | {
    "mean": Meaning(
        "insertions per sample that would make every concept as frequent as in the real images; lower is better",
        "Missing concepts (CSED)",
    )
}


class ConceptExtractor:
    """Finds the concepts in an image without a prompt: the detector's labels, or the `concepts` the judge confirms."""

    def __init__(self, concepts: Sequence[str] | None, scorer: Scorer, threshold: float, exclusive: bool) -> None:
        self.question_by_concept: dict[str, str] = {}
        if concepts is not None:
            _check_concepts(concepts)
            for concept in map(str.strip, concepts):
                self.question_by_concept[concept] = format_presence_question(concept.lower(), is_plural=False)
        self.uses_judge = concepts is not None
        self.uses_classifier = exclusive and not self.uses_judge
        self.query = ImageQuery(nouns=[], coloured_labels=[], questions=list(self.question_by_concept.values()))
        self.min_score = compute_min_score(threshold, exclusive)
        self._scorer = scorer

    def extract_concepts(self, predictions: ImagePredictions) -> set[str]:
        if not self.uses_judge:
            scene = self._scorer.build_scene(predictions.detections, self.min_score)
            return {detection.label for detection in scene}
        questions = self.question_by_concept.items()
        return {concept for concept, question in questions if predictions.answers.get(question, 0) >= YES_THRESHOLD}


def _check_concepts(concepts: Sequence[str]) -> None:
    is_word_list = not isinstance(concepts, str) and all(isinstance(word, str) and word.strip() for word in concepts)
    if not is_word_list or not 0 < len(concepts) <= MAX_CONCEPTS:
        raise ValueError(
            f"concepts must be a list of 1 to {MAX_CONCEPTS} non-empty strings, such as ['glasses', 'hat'], "
            f"got {concepts!r:.100}."
        )


@dataclass(frozen=True)
class _ConceptFrequency:
    """A concept is in `count` of `sample_total` samples, and in `real_count` of `real_total` real images."""

    concept: str
    count: int
    sample_total: int
    real_count: int
    real_total: int

    @property
    def sample_fraction(self) -> float:
        return self.count / self.sample_total

    @property
    def real_fraction(self) -> float:
        return self.real_count / self.real_total

    @property
    def expected_count(self) -> int:
        return round(self.real_fraction * self.sample_total)

    @property
    def deficit(self) -> int:
        """The number of samples that are missing the concept. It is negative if the concept is too frequent."""
        return self.expected_count - self.count

    @property
    def miss_rate(self) -> float:
        return 1 - self.sample_fraction / self.real_fraction

    @property
    def miss_rate_interval(self) -> tuple[float, float]:
        """The 95% interval. Given the sum of both counts, `count` is binomial, and its odds give the rate ratio."""
        bounds = compute_wilson_interval(self.count, self.count + self.real_count)
        min_ratio, max_ratio = (bound / (1 - bound) * self.real_total / self.sample_total for bound in bounds)
        return max(0.0, 1 - max_ratio), 1 - min_ratio

    def __str__(self) -> str:
        return f"{self.concept}: {self.real_fraction:.0%} of real images, {self.sample_fraction:.0%} of samples"


def build_frequency_result(
    predictions: Sequence[ImagePredictions],
    concepts_by_sample: Sequence[set[str]],
    concepts_by_real_image: Sequence[set[str]],
    curve_tracker: CurveTracker,
    settings: dict[str, Any],
) -> Result:
    sample_total = len(concepts_by_sample)
    real_total = len(concepts_by_real_image)
    counts = Counter(concept for concepts in concepts_by_sample for concept in concepts)
    real_counts = Counter(concept for concepts in concepts_by_real_image for concept in concepts)
    frequencies = [
        _ConceptFrequency(concept, counts[concept], sample_total, real_counts[concept], real_total)
        for concept in sorted(counts | real_counts)
    ]
    underrepresented = [frequency for frequency in frequencies if frequency.deficit > 0]
    underrepresented.sort(key=lambda frequency: (-frequency.miss_rate_interval[0], -frequency.deficit))

    counts_by_concept = {}
    for frequency in frequencies:
        if frequency.expected_count:
            error_counts = Counter({ABSENT: max(0, frequency.deficit)})
            counts_by_concept[frequency.concept] = ConceptCounts(frequency.expected_count, error_counts)
    top_concepts = [frequency.concept for frequency in underrepresented[:MAX_CURVE_RANK]]
    scalars = {"mean": _compute_mean_deficit(counts, sample_total, real_counts, real_total)}
    scalars |= curve_tracker.compute_scalars(top_concepts, counts_by_concept)

    values = [
        {"shown": sorted(concepts), "detections": prediction.detections, "answers": prediction.format_answers()}
        for concepts, prediction in zip(concepts_by_sample, predictions, strict=True)
    ]
    return Result(
        scalars,
        values=values,
        tables={
            "top_missing": _build_missing_table(underrepresented),
            "frequent_edits": _build_edit_table(frequencies),
        },
        settings=settings | {"target": f"{real_total} real images"},
        notes=[] if real_counts else ["No concept was detected in any real image, so none can be missing."],
        meanings=SCALAR_METADATA,
        sample_fields={"answers": ANSWERS_FIELD},
        findings=_diagnose_dropped_modes(underrepresented),
        headline_inputs=_build_headline_inputs(concepts_by_sample, real_counts, real_total, settings),
        is_diagnosed=sample_total >= MIN_DIAGNOSED_SAMPLES,
    )


def _compute_mean_deficit(counts: Counter[Any], sample_total: int, real_counts: Counter[Any], real_total: int) -> float:
    """Return the insertions per sample that would make every concept as frequent as in the real images."""
    return math.fsum(
        max(0, real_count / real_total - counts[concept] / sample_total) for concept, real_count in real_counts.items()
    )


def _build_headline_inputs(
    concepts_by_sample: Sequence[set[str]], real_counts: Counter[str], real_total: int, settings: dict[str, Any]
) -> HeadlineInputs:
    import torch  # These imports are lazy, because `ConceptDistance.compare` must not load PyTorch.
    from torch.nn.utils.rnn import pad_sequence

    from ganeval.runtime.serialization import hash_json

    real_counts_by_hash = Counter({hash_json(concept): count for concept, count in real_counts.items()})

    def compute_headline(tensors: dict[str, "Tensor"]) -> Estimate:
        rows = tensors["concept_hashes"]
        counts = Counter(rows.flatten().tolist())
        return Estimate(_compute_mean_deficit(counts, len(rows), real_counts_by_hash, real_total))

    hashes = [torch.tensor(list(map(hash_json, concepts)), dtype=torch.long) for concepts in concepts_by_sample]
    return HeadlineInputs({"concept_hashes": pad_sequence(hashes, batch_first=True)}, settings, compute_headline)


def _build_missing_table(underrepresented: Sequence[_ConceptFrequency]) -> Table:
    rows = []
    for frequency in underrepresented:
        rates = [frequency.miss_rate, *frequency.miss_rate_interval, None]
        fractions = [frequency.real_fraction, frequency.sample_fraction]
        rows.append([frequency.concept, frequency.deficit, frequency.expected_count, *rates, *fractions])

    percentages = [*RATE_COLUMNS, "real images", "samples"]
    note = (
        "“Expected” is the number of samples that would contain the concept at its frequency in the real images. "
        "“At least” and “at most” bound the rate's 95% interval. Rows are sorted by its lower bound; where that is 0, "
        "the difference may be sampling noise."
    )
    columns = ["concept", "missing", "expected", *percentages]
    return Table(TOP_MISSING_TITLE, columns, rows, note, percentages=percentages)


def _build_edit_table(frequencies: Sequence[_ConceptFrequency]) -> Table:
    rows: list[list[Any]] = []
    for frequency in frequencies:
        if frequency.deficit > 0:
            rows.append([str(Edit("insert", target=frequency.concept)), frequency.deficit])
        elif frequency.deficit < 0:
            rows.append([str(Edit("delete", source=frequency.concept)), -frequency.deficit])
    rows.sort(key=lambda row: -row[1])
    return Table("Edits that would match the real images", ["edit", "samples"], rows, detail=True)


def _diagnose_dropped_modes(underrepresented: Sequence[_ConceptFrequency]) -> list[Finding]:
    dropped = [frequency for frequency in underrepresented if _is_dropped(frequency)]
    if not dropped:
        return []
    details = "; ".join(str(frequency) for frequency in dropped[:MAX_CONCEPTS_IN_FINDINGS])
    if len(dropped) > MAX_CONCEPTS_IN_FINDINGS:
        details += f"; and {len(dropped) - MAX_CONCEPTS_IN_FINDINGS} more"
    text = (
        f"The generator rarely produces some concepts ({details}). Check that its training data contains them, then "
        "try larger batches or class labels."
    )
    return [Finding("dropped modes", text)]


def _is_dropped(frequency: _ConceptFrequency) -> bool:
    if frequency.miss_rate < MIN_DROPPED_RATE:
        return False
    return is_significantly_rarer(frequency.count, frequency.sample_total, frequency.real_count, frequency.real_total)
