"""Select and wrap the text of the findings card. A finding ends with its advice, so it is never truncated."""

from collections.abc import Sequence
from typing import NamedTuple

from ganeval.reports.fonts import wrap_text
from ganeval.reports.report_data import ReportData
from ganeval.results import Finding

MAX_FOOTER_LINES = 2


class Paragraph(NamedTuple):
    lines: list[str]
    heading_length: int = 0  # The number of leading characters to highlight.


def lay_out_findings(report: ReportData, width: float, max_lines: int) -> list[Paragraph]:
    """Return the summary, the leading findings that fit in full, and a footer that names the other findings."""
    paragraphs = [Paragraph(wrap_text(report.summary, width, max_lines - MAX_FOOTER_LINES))]
    remaining_lines = max_lines - _count_lines(paragraphs)
    for index, finding in enumerate(report.findings):
        # With one line more than is available, truncated text never appears to fit.
        paragraph = Paragraph(wrap_text(str(finding), width, remaining_lines + 1), len(finding.kind) + len(":"))
        next_footer = _lay_out_footer(report.findings[index + 1 :], width)
        if _count_lines([paragraph, *next_footer]) > remaining_lines:
            return paragraphs + _lay_out_footer(report.findings[index:], width)
        paragraphs.append(paragraph)
        remaining_lines -= len(paragraph.lines)
    return paragraphs


def _lay_out_footer(omitted_findings: Sequence[Finding], width: float) -> list[Paragraph]:
    if not omitted_findings:
        return []
    heading = f"{len(omitted_findings)} more in the Text tab:"
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in omitted_findings))
    return [Paragraph(wrap_text(f"{heading} {kinds}", width, MAX_FOOTER_LINES), len(heading))]


def _count_lines(paragraphs: Sequence[Paragraph]) -> int:
    return sum(len(paragraph.lines) for paragraph in paragraphs)
