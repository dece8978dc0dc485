"""Run the detector and the judge on a batch. Each model, and PyTorch with it, is loaded on first use."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ganeval.csed.predictors.confidence import compute_min_score
from ganeval.results import Detection
from ganeval.samples import Batch

if TYPE_CHECKING:
    from ganeval.csed.predictors.runners import DetectorRunner, JudgeEnsemble


class ImageQuery(NamedTuple):
    """The models' inputs for one image, other than its pixels."""

    nouns: list[str]  # The text queries of an open-vocabulary detector.
    coloured_labels: list[str]  # The labels whose detections need colour names.
    questions: list[str]  # The questions for the judge.


class ImagePredictions(NamedTuple):
    """The models' outputs for one image."""

    detections: list[Detection]
    answers: dict[str, float]  # The probability of "yes" for each question. It is empty without a judge.

    def filter_by_score(self, min_score: float) -> ImagePredictions:
        detections = [detection for detection in self.detections if detection.score >= min_score]
        return ImagePredictions(detections, self.answers)

    def format_answers(self) -> list[str]:
        return [f"{question} {probability:.0%}" for question, probability in self.answers.items()]


class Predictor:
    """Holds a metric's detector and judge. Until `enable_detector` is called, only the judge runs."""

    def __init__(self, detector: Any, judges: Sequence[Any], precision: str) -> None:
        self._detector = detector
        self._judges = judges
        self._precision = precision
        self._min_threshold: float | None = None

    @cached_property
    def detector_runner(self) -> DetectorRunner:
        from ganeval.csed.predictors.runners import DetectorRunner

        return DetectorRunner(self._detector, self._precision)

    @cached_property
    def judge_ensemble(self) -> JudgeEnsemble:
        from ganeval.csed.predictors.runners import JudgeEnsemble

        return JudgeEnsemble(self._judges, self._precision)

    def enable_detector(self, min_threshold: float) -> None:
        """Set the lowest reported threshold, which is known only after the detector's attributes have been read."""
        self._min_threshold = min_threshold

    def offload_detector(self) -> None:
        if "detector_runner" in vars(self):  # Accessing the property would load the model.
            self.detector_runner.move_model("cpu")

    def offload_judge(self) -> None:
        if "judge_ensemble" in vars(self):
            self.judge_ensemble.offload_models()

    def predict_batch(self, batch: Batch, queries: Sequence[ImageQuery]) -> list[ImagePredictions]:
        detections_by_image = self._detect_objects(batch, queries)
        answers_by_index = self._answer_questions(batch, queries)
        return [
            ImagePredictions(detections, answers_by_index.get(index, {}))
            for index, detections in enumerate(detections_by_image)
        ]

    def build_fingerprint(self, queries: Sequence[ImageQuery]) -> dict[str, Any] | None:
        """Return all that `predict_batch` depends on besides the pixels, or None if it uses a custom model."""
        models = {}
        if self._min_threshold is not None:
            models["detector"] = self.detector_runner.fingerprint
        if any(query.questions for query in queries):
            models["judge"] = self.judge_ensemble.fingerprint
        if None in models.values():
            return None
        serialised_queries = [
            {"nouns": query.nouns, "coloured_labels": query.coloured_labels, "questions": query.questions}
            for query in queries
        ]
        return {"models": models, "queries": serialised_queries, "min_threshold": self._min_threshold}

    def _detect_objects(self, batch: Batch, queries: Sequence[ImageQuery]) -> list[list[Detection]]:
        """Run the detector once, at the lowest reported threshold."""
        if self._min_threshold is None:
            return [[] for _ in queries]
        runner = self.detector_runner
        nouns = [query.nouns for query in queries]
        coloured_labels = [set(query.coloured_labels) for query in queries]
        min_score = compute_min_score(self._min_threshold, runner.detector.exclusive)
        return runner(batch.images, min_score, nouns, coloured_labels)

    def _answer_questions(self, batch: Batch, queries: Sequence[ImageQuery]) -> dict[int, dict[str, float]]:
        """Return the answers by index in the batch, for the valid images that have questions."""
        indices = [
            index for index, sample in enumerate(batch.samples) if sample.status == "ok" and queries[index].questions
        ]
        if not indices:
            return {}
        images = [batch.images[index] for index in indices]
        questions = [queries[index].questions for index in indices]
        return dict(zip(indices, self.judge_ensemble(images, questions), strict=True))
