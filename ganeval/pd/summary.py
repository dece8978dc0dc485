"""PD's clause of `Report.summary`. docs/measurements.md gives the method of the reference points."""

from ganeval.pd.diagnostics.findings import LARGE_SEPARATION
from ganeval.pd.evaluation import Evaluation
from ganeval.results import Estimate

SMALL_SEPARATION = 1.5
MIN_COMPARABLE_SAMPLE_COUNT = 100  # The separation of fewer samples is much lower than that of 256.
SEPARATION_REFERENCES = "real images score 0, a good CIFAR-10 diffusion model 1.1 and a DCGAN 1.8"
PRETRAINED_FLAG_REFERENCES = "34% of Stable Diffusion 1.4's, and 17% to 61% of real photos by subject"


def describe_separation(evaluation: Evaluation, sample_count: int) -> str:
    """Return "" if the real images show other subjects or are too few, since the separation then rates nothing."""
    separation = evaluation.separation
    if not (separation and evaluation.has_same_content and evaluation.is_diagnosed):
        return ""
    if any(finding.kind == "copies" for finding in evaluation.diagnosis.findings):
        return f"the samples copy real images, so their separation of {separation.value:.1f} overstates their quality"
    value = f"separation {separation.value:.1f}"
    if sample_count < MIN_COMPARABLE_SAMPLE_COUNT:
        value += f", an underestimate from {sample_count} samples"
    return f"the samples are {_describe_distance(separation)} the real images ({value}; {SEPARATION_REFERENCES})"


def _describe_distance(separation: Estimate) -> str:
    if separation.value >= LARGE_SEPARATION:
        return "far from"
    if separation.value >= SMALL_SEPARATION:
        return "clearly different from"
    return "close to" if separation.low > 0 else "not measurably different from"


def describe_flagged_fraction(fraction: float, false_positive_rate: float, *, is_adapted: bool) -> str:
    references = f"{false_positive_rate:.0%} of real images" if is_adapted else PRETRAINED_FLAG_REFERENCES
    return f"PD flags {fraction:.0%} of the samples for possible artifacts (it flags {references})"
