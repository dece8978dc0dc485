"""Evaluate image generators: locate artifacts in their samples (PD), and measure their prompt adherence (CSED)."""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ganeval.callback import Callback as Callback
    from ganeval.csed.metric import ConceptDistance as ConceptDistance
    from ganeval.csed.predictors.classifiers import fit_classifier as fit_classifier
    from ganeval.csed.predictors.classifiers import timm_classifier as timm_classifier
    from ganeval.csed.story_loss import score_stories as score_stories
    from ganeval.csed.story_loss import score_story as score_story
    from ganeval.csed.story_metric import StoryDistance as StoryDistance
    from ganeval.csed.taxonomy.hierarchy import Hierarchy as Hierarchy
    from ganeval.evaluation import evaluate as evaluate
    from ganeval.features.metric import FeatureDistance as FeatureDistance
    from ganeval.images.value_ranges import Normalised as Normalised
    from ganeval.pd.metric import PixelDistance as PixelDistance
    from ganeval.protocols import BaseDetector as BaseDetector
    from ganeval.protocols import BaseJudge as BaseJudge
    from ganeval.protocols import BaseMetric as BaseMetric
    from ganeval.protocols import BaseSource as BaseSource
    from ganeval.protocols import Detector as Detector
    from ganeval.protocols import Judge as Judge
    from ganeval.protocols import Metric as Metric
    from ganeval.protocols import Source as Source
    from ganeval.reconstruction.metric import ReconstructionError as ReconstructionError
    from ganeval.reports.comparison import compare_reports as compare_reports
    from ganeval.reports.report import Report as Report
    from ganeval.results import Detection as Detection
    from ganeval.results import Edit as Edit
    from ganeval.results import FailureRates as FailureRates
    from ganeval.results import Finding as Finding
    from ganeval.results import HowToCompare as HowToCompare
    from ganeval.results import Meaning as Meaning
    from ganeval.results import Picture as Picture
    from ganeval.results import Result as Result
    from ganeval.results import SampleField as SampleField
    from ganeval.results import Table as Table
    from ganeval.samples import Batch as Batch
    from ganeval.samples import Sample as Sample
    from ganeval.sources.image_sets import from_images as from_images
    from ganeval.sources.prompt_files import read_prompts as read_prompts
    from ganeval.sources.samplers import from_function as from_function
    from ganeval.sources.samplers import from_generator as from_generator
    from ganeval.sources.side_by_side import split_side_by_side as split_side_by_side
    from ganeval.sources.streams import from_stream as from_stream

__version__ = "0.3.0"

# Exports are imported on first use, so that `import ganeval` and `ganeval --help` do not wait for PyTorch.
_EXPORTS_BY_MODULE = {
    "callback": ["Callback"],
    "csed.metric": ["ConceptDistance"],
    "csed.predictors.classifiers": ["fit_classifier", "timm_classifier"],
    "csed.story_loss": ["score_stories", "score_story"],
    "csed.story_metric": ["StoryDistance"],
    "csed.taxonomy.hierarchy": ["Hierarchy"],
    "evaluation": ["evaluate"],
    "features.metric": ["FeatureDistance"],
    "images.value_ranges": ["Normalised"],
    "pd.metric": ["PixelDistance"],
    "protocols": ["BaseDetector", "BaseJudge", "BaseMetric", "BaseSource", "Detector", "Judge", "Metric", "Source"],
    "reconstruction.metric": ["ReconstructionError"],
    "reports.comparison": ["compare_reports"],
    "reports.report": ["Report"],
    "results": [
        "Detection",
        "Edit",
        "FailureRates",
        "Finding",
        "HowToCompare",
        "Meaning",
        "Picture",
        "Result",
        "SampleField",
        "Table",
    ],
    "samples": ["Batch", "Sample"],
    "sources.image_sets": ["from_images"],
    "sources.prompt_files": ["read_prompts"],
    "sources.samplers": ["from_function", "from_generator"],
    "sources.side_by_side": ["split_side_by_side"],
    "sources.streams": ["from_stream"],
}
__all__ = sorted(name for names in _EXPORTS_BY_MODULE.values() for name in names)


def __getattr__(name: str) -> Any:
    for module_name, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            random_state = random.getstate()  # Some libraries consume random numbers when they are imported.
            module = import_module(f"ganeval.{module_name}")
            random.setstate(random_state)
            globals()[name] = vars(module)[name]
            return globals()[name]
    raise AttributeError(f"module 'ganeval' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
