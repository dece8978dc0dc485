"""Compose `Report.summary`: one sentence on how good the samples are, and one on what to fix first."""

from collections.abc import Sequence

from ganeval.results import Finding, Meaning

NO_FINDINGS_SENTENCE = "No check found a specific fault."
NO_CHECKS_SENTENCE = "Faults were not diagnosed, which needs real images, prompts or targets, and at least 16 samples."


def describe_scalar(tag: str, value: float, metadata: Meaning | None) -> str:
    """Return the clause of a metric that provides none."""
    metadata = metadata or Meaning("")
    number = f"{value:.0%}" if metadata.is_share else f"{value:.3g}"
    context = "higher is better" if metadata.higher_is_better else "lower is better"
    if metadata.of_real is not None:
        context += f"; real images score {metadata.of_real:.3g}"
    return f"the score “{metadata.title or tag}” is {number} ({context})"


def compose_summary(clauses: Sequence[str], findings: Sequence[Finding], *, is_diagnosed: bool) -> str:
    assessment = "; ".join(clauses) or "there are no scores"
    if findings:
        advice = f"Fix first: {findings[0].kind}."
    else:
        advice = NO_FINDINGS_SENTENCE if is_diagnosed else NO_CHECKS_SENTENCE
    return f"{assessment[0].upper()}{assessment[1:]}. {advice}"
