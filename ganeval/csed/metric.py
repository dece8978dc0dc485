"""ConceptDistance: the minimum cost of the edits from an image's detected concepts to its prompt.

`compare` needs neither PyTorch nor a download, so the modules that process images are imported lazily.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ganeval.adapters import adapt_source
from ganeval.csed.comparison import Comparison
from ganeval.csed.concept_frequency import ConceptExtractor, build_frequency_result
from ganeval.csed.default_costs import DefaultCosts
from ganeval.csed.error_statistics import CurveTracker, count_concept_errors, diagnose_conditioning
from ganeval.csed.paper_costs import PaperCosts
from ganeval.csed.predictors.confidence import (
    SOFTMAX_COUNT_CONFIDENCE,
    check_confidence,
    check_threshold,
    list_reported_thresholds,
    resolve_threshold,
)
from ganeval.csed.predictors.inference import ImagePredictions, Predictor
from ganeval.csed.prompts.parser import parse_prompt
from ganeval.csed.results import build_prompt_result
from ganeval.csed.scoring import Scorer
from ganeval.csed.taxonomy.hierarchy import Hierarchy
from ganeval.csed.taxonomy.vocabulary import COCO_LABELS, Vocabulary
from ganeval.csed.vqa_costs import COSTS_VERSION
from ganeval.models.defaults import DEFAULT_DETECTOR, DEFAULT_JUDGE
from ganeval.protocols import DEFAULT_THRESHOLD, BaseMetric, BaseSource, Source
from ganeval.results import Detection, Result
from ganeval.samples import Batch, Prompt, Sample

if TYPE_CHECKING:
    import torch

    from ganeval.csed.real_predictions import RealPredictions

MAX_VALIDATED_PROMPTS = 2**13  # These are parsed before an evaluation, so that an invalid one fails early.


class ConceptDistance(BaseMetric):
    """Concept set edit distance (CSED): the minimum cost of the edits from an image's concepts to its prompt.

    Lower is better. Under the default rules, a missing object costs 1, and a wrong colour or position 0.5.

    Args:
        detector: The Hub name or directory of a transformers detection model; a YOLO name, `.pt` file or object; or
            any `Detector`, such as the result of `fit_classifier`. Defaults to "facebook/detr-resnet-50".
        judge: The model that answers yes-or-no questions about the rest of the prompt: the Hub name or directory of
            a BLIP or chat model, any `Judge`, a list of these, whose answers are combined, or None. "auto" selects
            "Salesforce/blip-vqa-base" if `detector`, `rules` and `hierarchy` have their defaults or `concepts` is
            given, and otherwise None.
        threshold: The minimum confidence of a detection, in [0, 1]. None selects the detector's `default_threshold`.
        rules: "default" penalises only errors that can be checked. "paper" makes every noun a target, and uses path
            lengths in the hierarchy as costs.
        real: Real images, as a source or anything that `from_images` accepts. If the samples have prompts, the real
            images need prompts too, and give the detector's miss rates. Otherwise they give each concept's expected
            frequency.
        concepts: 1 to 200 words whose frequencies the judge compares between the samples and `real`. Prompts and the
            detector are then ignored.
        hierarchy: A `Hierarchy` or the path of its JSON file. Defaults to WordNet.
        precision: The built-in models' arithmetic: "auto" allows reduced precision, and "float32" does not.
        name: The prefix of the metric's tags, and the key of each sample's score.

    Attributes:
        threshold: The resolved minimum confidence.
        rules: "default" or "paper".
        hierarchy: The resolved hierarchy.

    Raises:
        ValueError: If an argument is out of range, if `concepts` lacks `real` or a judge, or if `rules="paper"` is
            combined with a judge.
        TypeError: If `detector` is neither a model name nor a `Detector`.
        OSError: If a detector other than the default cannot be loaded. The default is loaded by `prepare`.
    """

    def __init__(
        self,
        detector: Any = DEFAULT_DETECTOR,
        *,
        judge: Any = "auto",
        threshold: float | None = None,
        rules: str = "default",
        real: Any = None,
        concepts: Sequence[str] | None = None,
        hierarchy: Hierarchy | str | os.PathLike[str] | None = None,
        precision: str = "auto",
        name: str = "csed",
    ) -> None:
        if rules not in ("default", "paper"):
            raise ValueError(f"rules must be 'default' or 'paper', got {rules!r}.")
        if threshold is not None:
            check_threshold("threshold", threshold)
        if judge == "auto":
            uses_defaults = detector == DEFAULT_DETECTOR and rules == "default" and hierarchy is None
            judge = DEFAULT_JUDGE if uses_defaults or concepts is not None else None
        if concepts is not None and (judge is None or real is None):
            missing_argument = "judge" if judge is None else "real"
            raise ValueError(f"concepts requires a judge and real images, got {missing_argument}=None.")
        if judge is not None and rules == "paper":
            raise ValueError(f"rules='paper' requires judge=None and no concepts, got judge={judge!r:.100}.")
        self.name = name
        self.rules = rules
        self.hierarchy = Hierarchy.from_argument(hierarchy, Hierarchy.wordnet)
        self._has_judge = judge is not None
        self._real_images = real
        self._predictor = Predictor(detector, _list_judges(judge), precision)

        # The default detector's attributes are known, so its weights are not loaded until there are images.
        if detector == DEFAULT_DETECTOR:
            self.vocabulary = Vocabulary(COCO_LABELS, self.hierarchy, {}, open_vocabulary=False)
            exclusive = False
            count_confidence = SOFTMAX_COUNT_CONFIDENCE
            default_threshold = DEFAULT_THRESHOLD
        else:
            model = self._predictor.detector_runner.detector
            self.vocabulary = Vocabulary(model.vocabulary, self.hierarchy, model.senses, model.open_vocabulary)
            exclusive = model.exclusive
            count_confidence = model.count_confidence
            default_threshold = model.default_threshold

        self.threshold = resolve_threshold(threshold, default_threshold)
        self._reported_thresholds = list_reported_thresholds(self.threshold, default_threshold)
        if concepts is None:
            self._predictor.enable_detector(min_threshold=self._reported_thresholds[0])

        costs: DefaultCosts | PaperCosts
        if rules == "paper":
            costs = PaperCosts(self.vocabulary)
        else:
            costs = DefaultCosts(self.vocabulary, exclusive, count_confidence)
        self._scorer = Scorer(self.vocabulary, costs, self._has_judge)
        self._extractor = ConceptExtractor(concepts, self._scorer, self.threshold, exclusive)
        self._curve_tracker = CurveTracker()

    def compare(self, seen: Iterable[Detection | str], prompt: Prompt) -> Comparison:
        """Compare a list of objects with a prompt, without an image or a judge.

        Args:
            seen: Detections, or labels such as "dog" and "red bus". Detections below `threshold` are ignored.
            prompt: Text, a class name, a list of concepts, a mapping from concept to count, or a GenEval row.

        Returns:
            The cost, the edits, and the requested, missing, extra and unchecked concepts.

        Raises:
            TypeError: If `seen` is a string.
            ValueError: If a confidence is NaN, `seen` has more than 10,000 objects, or `prompt` is invalid.
        """
        if isinstance(seen, str):
            raise TypeError(f"seen must be a list of labels or detections, and precedes prompt; got {seen!r}.")
        detections = list(seen)
        for detection in detections:
            if not isinstance(detection, str):
                check_confidence(detection.score)
        scene = self._scorer.build_scene(detections, self.threshold)
        return self._scorer.costs.compare_scene(scene, parse_prompt(prompt, self.vocabulary))

    def prepare(self, source: Source, device: torch.device) -> None:
        """Validate the set-up, and load the models that this evaluation uses.

        Args:
            source: The source that is about to be evaluated.
            device: The device on which to compute.

        Raises:
            ValueError: If there are neither prompts nor real images, a prompt is invalid, the source's classes cannot
                be checked, or the source has prompts and the real images have none.
            OSError: If a model cannot be loaded.
        """
        source = adapt_source(source)
        uses_prompts = source.has_prompts and not self._extractor.uses_judge
        if uses_prompts:
            self._check_prompts(source)
        else:
            self._require_real_predictions()

        if not self._extractor.uses_judge:
            self._predictor.detector_runner.move_model(device)
        if self._has_judge and (uses_prompts or self._extractor.uses_judge):
            self._predictor.judge_ensemble.move_models(device)

    def finish(self) -> None:
        """Move the judge to the CPU. It is large, so it is on the GPU only during an evaluation."""
        self._predictor.offload_judge()

    def offload(self) -> None:
        """Move the detector to the CPU."""
        self._predictor.offload_detector()

    def measure(self, batch: Batch) -> list[ImagePredictions]:
        """Run the detector and the judge.

        Args:
            batch: Samples and their uint8 RGB images of shape (3, H, W).

        Returns:
            The detections and the judge's answers for each image.

        Raises:
            ValueError: If an image is smaller than the detector's `min_size`, or a model's output is invalid.
        """
        if self._extractor.uses_judge:
            queries = [self._extractor.query] * len(batch)
        else:
            queries = [self._scorer.build_query(sample) for sample in batch.samples]
        return self._predictor.predict_batch(batch, queries)

    def rehearse(self, samples: list[Sample], records: list[ImagePredictions]) -> Result | None:
        """Replace `summarise` in a callback's dry run, so that the selection of logged concepts does not change.

        Args:
            samples: A few samples, repeated up to the evaluation's count.
            records: The value that `measure` returned for each sample.

        Returns:
            A result to validate, or None if the samples are compared with real images.
        """
        if self._is_frequency_mode(samples):
            self._require_real_predictions().extract_concepts()
            return None
        comparisons_by_threshold = self._compare_samples(samples, records)
        return self._summarise_comparisons(samples, records, comparisons_by_threshold, {}, CurveTracker())

    def summarise(self, samples: list[Sample], records: list[ImagePredictions]) -> Result:
        """Compare the predictions with the prompts or, without prompts, with the real images' concept frequencies.

        Args:
            samples: All scored samples, in index order.
            records: The value that `measure` returned for each sample.

        Returns:
            The scalars, such as "mean" and "coverage", the per-sample values, the tables and the findings.

        Raises:
            ValueError: If real images are the reference and none of them is usable.
        """
        if self._is_frequency_mode(samples):
            return self._summarise_frequencies(samples, records)
        comparisons_by_threshold = self._compare_samples(samples, records)
        miss_rates = self._compute_real_miss_rates(comparisons_by_threshold[self.threshold])
        return self._summarise_comparisons(samples, records, comparisons_by_threshold, miss_rates, self._curve_tracker)

    @cached_property
    def _real_predictions(self) -> RealPredictions | None:
        from ganeval.csed.real_predictions import RealPredictions
        from ganeval.sources.image_sets import to_source

        if self._real_images is None:
            return None
        source = to_source(self._real_images)
        return RealPredictions(source, self._predictor, self._scorer, self._extractor, self.threshold)

    def _require_real_predictions(self) -> RealPredictions:
        """Return the real images' predictions, or raise if they cannot replace prompts as the reference."""
        if self._real_predictions is None:
            raise ValueError(
                "ConceptDistance requires prompts or real images, got neither. Pass prompts= or classes= to the "
                "source, or put a metadata.jsonl in its directory. For an unconditional generator, pass real=, whose "
                "concept frequencies are then the reference."
            )
        if self.vocabulary.open_vocabulary and not self._extractor.uses_judge:
            raise ValueError(
                "An open-vocabulary detector requires prompts, but the source has none. Pass concepts=['hat', ...]."
            )
        return self._real_predictions

    def _check_prompts(self, source: BaseSource) -> None:
        for prompt in (source.prompts or ())[:MAX_VALIDATED_PROMPTS]:
            parse_prompt(prompt, self.vocabulary)
        if source.classes and self.rules == "default":
            self._scorer.check_classes(source.classes)
        if self._real_predictions is not None and not self._real_predictions.source.has_prompts:
            raise ValueError("real must have prompts or labels to measure the detector's miss rates, but it has none.")

    def _is_frequency_mode(self, samples: Sequence[Sample]) -> bool:
        return self._extractor.uses_judge or all(sample.prompt is None for sample in samples)

    def _extract_concepts(self, samples: list[Sample], predictions: list[ImagePredictions]) -> list[set[str]]:
        return [
            self._extractor.extract_concepts(prediction) if sample.status == "ok" else set()
            for sample, prediction in zip(samples, predictions, strict=True)
        ]

    def _summarise_frequencies(self, samples: list[Sample], predictions: list[ImagePredictions]) -> Result:
        real_concepts = self._require_real_predictions().extract_concepts()
        if not real_concepts:
            raise ValueError("real must contain a usable image, but every image is black, NaN or unreadable.")
        settings: dict[str, Any]
        if self._extractor.uses_judge:
            concepts = sorted(self._extractor.question_by_concept)
            settings = {"judge": self._predictor.judge_ensemble.name, "concepts": concepts}
        else:
            settings = {"detector": self._predictor.detector_runner.detector.name, "threshold": self.threshold}
        sample_concepts = self._extract_concepts(samples, predictions)
        predictions = [prediction.filter_by_score(self._extractor.min_score) for prediction in predictions]
        return build_frequency_result(predictions, sample_concepts, real_concepts, self._curve_tracker, settings)

    def _compare_samples(
        self, samples: list[Sample], predictions: list[ImagePredictions]
    ) -> dict[float, Sequence[Comparison]]:
        """Return the samples' comparisons at each reported threshold."""
        canonical_names = self._scorer.select_canonical_names(samples)
        comparisons_by_sample = [
            self._scorer.compare_sample(sample, prediction, self._reported_thresholds, canonical_names)
            for sample, prediction in zip(samples, predictions, strict=True)
        ]
        transposed = zip(*comparisons_by_sample, strict=True)
        return dict(zip(self._reported_thresholds, transposed, strict=True))

    def _compute_real_miss_rates(self, comparisons: Sequence[Comparison]) -> dict[str, float]:
        """Return the detector's declared miss rates, overridden by those measured for the missing concepts."""
        declared_rates = self._predictor.detector_runner.detector.miss_rates
        rates = dict(declared_rates(self.threshold) if callable(declared_rates) else declared_rates)
        if self._real_predictions is not None:
            counts_by_concept = count_concept_errors(comparisons)
            missing_concepts = {concept for concept, counts in counts_by_concept.items() if counts.missing_count}
            rates |= self._real_predictions.compute_miss_rates(missing_concepts)
        return rates

    def _summarise_comparisons(
        self,
        samples: list[Sample],
        predictions: list[ImagePredictions],
        comparisons_by_threshold: Mapping[float, Sequence[Comparison]],
        real_miss_rates: Mapping[str, float],
        curve_tracker: CurveTracker,
    ) -> Result:
        settings = {
            "threshold": self.threshold,
            "rules": self.rules,
            "hierarchy": self.hierarchy.name,
            "detector": self._predictor.detector_runner.detector.name,
        }
        if self._has_judge:
            settings["judge"] = self._predictor.judge_ensemble.name
            settings["judge costs"] = COSTS_VERSION
        result = build_prompt_result(
            self.name,
            samples,
            predictions=predictions,
            comparisons_by_threshold=comparisons_by_threshold,
            threshold=self.threshold,
            real_miss_rates=real_miss_rates,
            curve_tracker=curve_tracker,
            settings=settings,
        )
        # An open-vocabulary detector is queried only for the prompt's nouns, so it cannot detect the wrong class.
        if self.rules == "default" and not self.vocabulary.open_vocabulary:
            expected_labels = [self._scorer.find_primary_labels(sample) for sample in samples]
            findings = diagnose_conditioning(samples, expected_labels, self._extract_concepts(samples, predictions))
            if findings:  # Every concept is then missing, so the other findings are redundant.
                return replace(result, findings=findings)
        return result


def _list_judges(judge: Any) -> list[Any]:
    if not isinstance(judge, list | tuple):
        return [] if judge is None else [judge]
    if not judge or None in judge:
        raise ValueError(f"A list for judge must have at least one judge and no None, got {judge!r:.100}.")
    return [DEFAULT_JUDGE if item == "auto" else item for item in judge]
