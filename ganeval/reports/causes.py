"""Order a report's findings, and link each symptom to a cause that can produce it."""

from collections.abc import Sequence
from dataclasses import replace

from ganeval.results import CAUSE_KINDS, CAUSES_BY_SYMPTOM, Finding

MIN_OVERLAP = 2 / 3  # The fraction of a symptom's samples that must show the cause.
_APPEARANCE_KINDS = frozenset({"compression", "noise", "blur", "colour"})
_ORDERED_KINDS = (*CAUSE_KINDS, *CAUSES_BY_SYMPTOM)


def merge_findings(findings: Sequence[Finding], new_findings: Sequence[Finding]) -> list[Finding]:
    """Sort both by kind. A defect of the samples' appearance that two metrics detect is listed once."""
    known_kinds = _APPEARANCE_KINDS.intersection(finding.kind for finding in findings)
    distinct_findings = [finding for finding in new_findings if finding.kind not in known_kinds]
    return sorted([*findings, *distinct_findings], key=_get_rank)


def _get_rank(finding: Finding) -> int:
    return _ORDERED_KINDS.index(finding.kind) if finding.kind in _ORDERED_KINDS else len(_ORDERED_KINDS)


def add_cause(finding: Finding, findings: Sequence[Finding], scored_indices: Sequence[int]) -> Finding:
    """Return `finding`, with the first of `findings` that can explain it named in its text."""
    # A finding without samples, such as a dropped mode, describes all of them.
    indices = set(finding.samples or scored_indices)
    for cause in findings:
        if cause.kind not in CAUSES_BY_SYMPTOM.get(finding.kind, ()):
            continue
        overlap = len(indices.intersection(cause.samples)) / len(indices)
        if overlap >= MIN_OVERLAP:
            suffix = f"{overlap:.0%} of these samples show “{cause.kind}”, which can cause this; fix that first."
            return replace(finding, text=f"{finding.text} {suffix}")
    return finding
