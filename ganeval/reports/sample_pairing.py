"""Decide which samples of several reports correspond: those with one prompt, or those with one input or target."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from ganeval.reports.report_data import ReportData
from ganeval.samples import Sample, format_prompt

ScoresByKey = Mapping[str, Sequence[float]]


class Pairing(NamedTuple):
    """Samples correspond if their keys are equal. An empty key identifies nothing."""

    unit: str  # The noun for the samples that share a key.
    get_key: Callable[[Sample], str]

    def group_scores(self, samples: Iterable[Sample], value_key: str) -> ScoresByKey:
        """Group the finite values of `Sample.values[value_key]`."""
        scores = defaultdict(list)
        for sample in samples:
            score = sample.values.get(value_key)
            if score is not None and math.isfinite(score):
                scores[self.get_key(sample)].append(float(score))
        return dict(scores)


def _get_stem(sample: Sample) -> str:
    name = sample.name or ""
    return name.removesuffix(PurePosixPath(name).suffix)


BY_PROMPT = Pairing("prompt", lambda sample: format_prompt(sample.prompt))
BY_STEM = Pairing("paired image", _get_stem)
BY_INDEX = Pairing("paired image", lambda sample: str(sample.index))


def select_pairing(reports: Iterable[ReportData]) -> Pairing:
    """Pair image-to-image samples by file stem, or by index if no stem is common. Pair other samples by prompt."""
    sample_lists = [report.samples for report in reports]
    if not all(any(sample.is_image_to_image for sample in samples) for samples in sample_lists):
        return BY_PROMPT
    common_stems = set.intersection(*(set(map(_get_stem, samples)) for samples in sample_lists))
    return BY_STEM if any(common_stems) else BY_INDEX
