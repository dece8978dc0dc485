"""Select a detector or a judge, manage its device, run it on images, and validate its outputs."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ganeval.adapters import adapt_detector, adapt_judge, is_movable
from ganeval.csed.predictors.blip_vqa import BlipJudge
from ganeval.csed.predictors.chat_vqa import ChatJudge
from ganeval.csed.predictors.colour_naming import name_colours
from ganeval.csed.predictors.confidence import check_confidence
from ganeval.csed.predictors.object_detectors import load_detector
from ganeval.csed.predictors.transformers_loading import format_model_name, import_transformers, load_pretrained_model
from ganeval.images.transforms import map_batches_by_shape
from ganeval.models.loading import get_shared_model, resolve_model_path
from ganeval.protocols import BaseDetector, BaseJudge, Detector
from ganeval.results import Detection
from ganeval.runtime.devices import check_precision, get_parameter_device, get_scoring_device
from ganeval.runtime.isolation import prepare_for_sampling

MIN_TRANSFORMERS_VERSION_FOR_CHAT = Version("5")
# At 1, combined answers would be no more confident than single ones. It was tuned on ImagenHub's ratings.
CORRELATION_EXPONENT = 0.8
MIN_PROBABILITY = 1e-4  # It keeps the log-odds of a custom judge's 0 or 1 finite.

RawDetections = Sequence[Detection | str]


class _ModelRunner:
    """A user's nn.Module may be part of their training, so it is never moved, and its mode is restored."""

    def __init__(self, model: Any, adapter: BaseDetector | BaseJudge) -> None:
        self._model = model
        self._user_modules = [model] if isinstance(model, torch.nn.Module) else []
        self._to_device = adapter.to if is_movable(adapter) else None
        self._device: torch.device | None = None  # It is known only after `move` has moved the model.

    @property
    def fingerprint(self) -> list[Any] | None:
        """The model's part of a cache key. It is None for a custom model, whose outputs may change at any time."""
        is_builtin = type(self._model).__module__.startswith("ganeval.")
        return [self._model.name, self._model.fingerprint] if is_builtin else None

    def move_model(self, device: torch.device | str) -> None:
        if self._to_device and not self._user_modules:
            self._device = get_scoring_device(device)
            self._to_device(self._device)

    def _to_model_device(self, images: Tensor) -> Tensor:
        return images.to(get_parameter_device(self._user_modules) or self._device or images.device)


class DetectorRunner(_ModelRunner):
    def __init__(self, detector: Any, precision: str) -> None:
        model = _resolve_detector(detector, check_precision(precision))
        self.detector = adapt_detector(model)
        super().__init__(model, self.detector)

    def __call__(
        self,
        images: Sequence[Tensor],
        min_score: float,
        nouns: Sequence[list[str]] | None = None,
        coloured_labels: Sequence[set[str]] | None = None,
    ) -> list[list[Detection]]:
        """Return each image's detections with a confidence of at least `min_score`.

        For each image, `nouns` has the queries of an open-vocabulary detector, and `coloured_labels` has the labels
        whose detections need colour names.
        """
        detector = self.detector
        min_image_size = min(min(image.shape[1:]) for image in images)
        if min_image_size < detector.min_size:
            raise ValueError(
                f"{detector.name} requires images of at least {detector.min_size} px, got {min_image_size} px. "
                "Use ConceptDistance(ganeval.fit_classifier(real)), which supports any image size."
            )
        with prepare_for_sampling(self._user_modules):
            if detector.open_vocabulary:
                pairs = zip(images, nouns or [[]] * len(images), strict=True)
                outputs = [self._detect_nouns(image, image_nouns) for image, image_nouns in pairs]
            else:
                outputs = map_batches_by_shape(images, self._detect_batch)
        detections_by_image = [_convert_detections(output, min_score) for output in outputs]
        if coloured_labels is None:
            return detections_by_image
        return [
            _add_colours(image, detections, labels)
            for image, detections, labels in zip(images, detections_by_image, coloured_labels, strict=True)
        ]

    def _detect_nouns(self, image: Tensor, nouns: list[str]) -> RawDetections:
        if not nouns:
            return []
        return self.detector(self._to_model_device(image[None]), nouns)[0]  # type: ignore[call-arg]

    def _detect_batch(self, images: Tensor) -> Sequence[RawDetections]:
        outputs = self.detector(self._to_model_device(images))
        if len(outputs) != len(images) or any(isinstance(output, str | Detection) for output in outputs):
            raise ValueError(
                f"detector must return a list of detections for each of its {len(images)} images, got {outputs!r:.200}."
            )
        return outputs


def _resolve_detector(detector: Any, precision: str) -> Detector:
    """Load the one detector that a name selects. There is no fallback, because scores depend on the detector."""
    is_name = isinstance(detector, str | os.PathLike)
    is_yolo = _is_yolo_name(os.fspath(detector)) if is_name else type(detector).__module__.startswith("ultralytics.")
    if is_yolo:
        from ganeval.integrations.ultralytics import YoloDetector

        return YoloDetector(detector, precision=precision)
    if is_name:
        return get_shared_model(load_detector, os.fspath(detector), precision)
    return detector


def _is_yolo_name(name: str) -> bool:
    is_published_name = re.fullmatch(r"yolo(v?\d|e-)[\w.-]*", name.lower()) and not os.path.isdir(name)
    return name.lower().endswith(".pt") or bool(is_published_name)


def _convert_detections(raw_detections: RawDetections, min_score: float) -> list[Detection]:
    """Filter by `min_score`, and convert to Python floats, which can be sent between processes and saved."""
    detections = []
    for detection in raw_detections:
        if isinstance(detection, str):
            detections.append(Detection(detection))
            continue
        check_confidence(detection.score)
        if detection.score >= min_score:
            box: Any = None if detection.box is None else tuple(map(float, detection.box))
            detections.append(Detection(detection.label, float(detection.score), box, tuple(detection.colours)))
    return detections


def _add_colours(image: Tensor, detections: list[Detection], labels: set[str]) -> list[Detection]:
    """Name the colours of the detections that have one of `labels`, a box, and no colours yet."""
    box_by_index = {
        index: detection.box
        for index, detection in enumerate(detections)
        if detection.box and detection.label in labels and not detection.colours
    }
    if not box_by_index:
        return detections
    coloured_detections = list(detections)
    for index, colours in zip(box_by_index, name_colours(image, list(box_by_index.values())), strict=True):
        coloured_detections[index] = replace(detections[index], colours=colours)
    return coloured_detections


class JudgeRunner(_ModelRunner):
    def __init__(self, judge: Any, precision: str) -> None:
        if isinstance(judge, str | os.PathLike):
            judge = get_shared_model(load_judge, os.fspath(judge), precision)
        self.judge = adapt_judge(judge)
        super().__init__(judge, self.judge)

    def offload_model(self) -> None:
        if isinstance(self._model, BlipJudge | ChatJudge):
            self._model.offload_to_cpu()
        else:
            self.move_model("cpu")

    def __call__(self, images: Sequence[Tensor], questions: Sequence[Sequence[str]]) -> list[dict[str, float]]:
        """Return the probability of "yes" for each question about each image. Every image must have a question."""
        with prepare_for_sampling(self._user_modules):
            if isinstance(self._model, BlipJudge):
                probabilities = self._model.answer_questions(images, questions)
            else:
                probabilities = [self._answer_questions(*pair) for pair in zip(images, questions, strict=True)]
        return [self._build_answers(*pair) for pair in zip(questions, probabilities, strict=True)]

    def _answer_questions(self, image: Tensor, questions: Sequence[str]) -> list[float]:
        return [float(probability) for probability in self.judge(self._to_model_device(image), questions)]

    def _build_answers(self, questions: Sequence[str], probabilities: list[float]) -> dict[str, float]:
        if len(probabilities) != len(questions) or not all(0 <= probability <= 1 for probability in probabilities):
            raise ValueError(
                f"judge must return a probability for each of its {len(questions)} questions, but {self.judge.name} "
                f"returned {probabilities!r:.200}. For NaN, try precision='float32'."
            )
        return dict(zip(questions, probabilities, strict=True))


class JudgeEnsemble:
    """One or more judges, each of which answers every question."""

    def __init__(self, judges: Sequence[Any], precision: str) -> None:
        self._runners = [JudgeRunner(judge, precision) for judge in judges]
        self.name = " + ".join(sorted(runner.judge.name for runner in self._runners))

    @property
    def fingerprint(self) -> list[Any] | None:
        fingerprints = [runner.fingerprint for runner in self._runners]
        return None if None in fingerprints else fingerprints

    def move_models(self, device: torch.device) -> None:
        for runner in self._runners:
            runner.move_model(device)

    def offload_models(self) -> None:
        for runner in self._runners:
            runner.offload_model()

    def __call__(self, images: Sequence[Tensor], questions: Sequence[Sequence[str]]) -> list[dict[str, float]]:
        """Return the combined probability of "yes" for each question about each image."""
        answers_by_judge = [runner(images, questions) for runner in self._runners]
        return [_combine_answers(answers) for answers in zip(*answers_by_judge, strict=True)]


def _combine_answers(answers_by_judge: Sequence[dict[str, float]]) -> dict[str, float]:
    """Add the log-odds, with a discount for the errors that the judges share."""
    if len(answers_by_judge) == 1:
        return answers_by_judge[0]
    probabilities = torch.tensor([list(answers.values()) for answers in answers_by_judge], dtype=torch.float64)
    log_odds = probabilities.logit(MIN_PROBABILITY).sum(0) / len(answers_by_judge) ** CORRELATION_EXPONENT
    return dict(zip(answers_by_judge[0], log_odds.sigmoid().tolist(), strict=True))


def load_judge(name: str, precision: str) -> BlipJudge | ChatJudge:
    """Load a BLIP question-answering model or a vision-language chat model, from the Hub or from a directory."""
    with import_transformers(name) as transformers:
        path = resolve_model_path(name)
        is_blip = transformers.AutoConfig.from_pretrained(path).model_type == "blip"
        if not is_blip and Version(transformers.__version__) < MIN_TRANSFORMERS_VERSION_FOR_CHAT:
            raise ImportError(
                f"judge={name!r} is not a BLIP model, so it requires transformers "
                f"{MIN_TRANSFORMERS_VERSION_FOR_CHAT} or later, got {transformers.__version__}."
            )
        model_class = transformers.BlipForQuestionAnswering if is_blip else transformers.AutoModelForImageTextToText
        model = load_pretrained_model(model_class, path)
        processor = transformers.AutoProcessor.from_pretrained(path)
        judge_class = BlipJudge if is_blip else ChatJudge
        return judge_class(model, processor, format_model_name(model, name), precision)
