"""Format reports as plain text and as Markdown. User-supplied text is never interpreted as markup."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from ganeval.reports.report_data import ReportData
from ganeval.results import Meaning, Table

LINE_WIDTH = 110
MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*_{}\[\]<>()#+!|&~@:$=-]|(?<=www)\.")


class FormattedScalar(NamedTuple):
    tag: str
    label: str  # The tag, or the title if the tag would mislead.
    title: str
    value: str
    context: str  # The scalar's interval, and its value on real images.
    description: str


def format_number(value: float, as_percentage: bool = False) -> str:
    """Format to about three significant digits, without rounding a nonzero value to 0."""
    if not as_percentage:
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    percentage = 100 * value
    if 0 < abs(percentage) < 0.05:
        return f"{percentage:.1g}%"
    if 0 < abs(percentage) < 1 or 99 < percentage < 100:
        return f"{percentage:.1f}%"
    return f"{percentage:.0f}%"


def format_cell(value: Any, max_length: int = 80, as_percentage: bool = False) -> str:
    """Format any value as one line without control characters."""
    if value is None:
        return "–"
    if isinstance(value, float):
        return format_number(value, as_percentage)
    text = "".join(character if character.isprintable() else " " for character in str(value)[: max_length + 1])
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def format_table_cells(table: Table, max_rows: int, max_length: int) -> list[list[str]]:
    """Format the header and the first `max_rows` rows, omitting columns that contain only None."""
    rows = table.rows[:max_rows]
    columns = []
    for index, column_name in enumerate(table.columns):
        values = [row[index] if index < len(row) else None for row in rows]
        if index > 0 and rows and all(value is None for value in values):
            continue
        cells = [format_cell(column_name, max_length)]
        for row, value in zip(rows, values, strict=True):
            as_percentage = column_name in table.percentages or row[0] in table.percentages
            cells.append(format_cell(value, max_length, as_percentage))
        columns.append(cells)
    return [list(row) for row in zip(*columns, strict=True)]


def format_item_counts(items: Iterable[object]) -> list[str]:
    """Format each distinct item with its count, such as "insert dog ×2", in order of first occurrence."""
    counts = Counter(str(item) for item in items)
    return [text if count == 1 else f"{text} ×{count}" for text, count in counts.items()]


def escape_markdown(text: str) -> str:
    """Escape with character references, because TensorBoard honours a backslash only before some characters."""
    return MARKDOWN_SPECIAL_CHARACTERS.sub(lambda match: f"&#{ord(match[0])};", text)


def format_markdown_table(table: Table, max_rows: int = 20) -> str:
    def format_row(cells: list[str]) -> str:
        return "| " + " | ".join(map(escape_markdown, cells)) + " |"

    header, *rows = format_table_cells(table, max_rows, max_length=200) or [[]]
    lines = [format_row(header), "|" + "---|" * len(header), *map(format_row, rows)]
    paragraphs = [f"**{escape_markdown(table.title)}**", "\n".join(lines) if table.rows else "None."]
    if len(table.rows) > max_rows:
        paragraphs.append(f"And {len(table.rows) - max_rows} more.")
    if table.note:
        paragraphs.append(escape_markdown(table.note))
    return "\n\n".join(paragraphs)


def format_markdown_findings(report: ReportData) -> str:
    paragraphs = [
        f"**{escape_markdown(finding.kind.capitalize())}.** {escape_markdown(format_cell(finding.text, 1000))}"
        for finding in report.findings
    ]
    return "\n\n".join([escape_markdown(format_cell(report.summary, 1000)), *paragraphs])


def format_text_table(table: Table, max_rows: int = 10) -> str:
    rows = format_table_cells(table, max_rows, max_length=48)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def format_row(cells: list[str]) -> str:
        label = cells[0].ljust(widths[0])
        values = [cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True)]
        return "  " + "  ".join([label, *values])

    lines = [table.title]
    lines += map(format_row, rows) if table.rows else ["  None."]
    if len(table.rows) > max_rows:
        lines.append(f"  … and {len(table.rows) - max_rows} more")
    lines += textwrap.wrap(table.note, LINE_WIDTH, initial_indent="  ", subsequent_indent="  ")
    return "\n".join(lines)


def list_key_scalars(report: ReportData) -> list[FormattedScalar]:
    """List the scalars of a summary: those that have metadata, and then the other nonzero top-level ones."""
    tags = [tag for tag in report.meanings if tag in report.scalars]
    for tag, value in report.scalars.items():
        if tag not in report.meanings and value and tag.count("/") == 1:
            tags.append(tag)

    scalars = []
    for tag in tags:
        metadata = report.get_scalar_metadata(tag) or Meaning("")
        if metadata.detail:
            continue
        context = []
        if interval := report.get_interval(tag):
            low, high = (format_number(bound, metadata.is_share) for bound in interval)
            context.append(f"95% interval {low} to {high}")
        if metadata.of_real is not None:
            context.append(f"real images score {format_number(metadata.of_real, metadata.is_share)}")
        value_text = format_number(report.scalars[tag], metadata.is_share)
        title = metadata.title or tag
        label = title if metadata.hides_tag else tag
        scalars.append(FormattedScalar(tag, label, title, value_text, "; ".join(context), metadata.text))
    return scalars


def format_report(report: ReportData) -> str:
    """Format the summary that `print(report)` shows."""
    finding_lines = [_wrap_paragraph(str(finding), f"{rank}. ", 3) for rank, finding in enumerate(report.findings, 1)]
    scalar_lines = []
    scalars = list_key_scalars(report)
    label_width = max((len(scalar.label) for scalar in scalars), default=0)
    for scalar in scalars:
        description = f"{scalar.description} ({scalar.context})" if scalar.context else scalar.description
        prefix = f"  {scalar.label:<{label_width}} {scalar.value:>8}  "
        scalar_lines.append(_wrap_paragraph(description, prefix, len(prefix)) or prefix.rstrip())
    paragraphs = [
        _wrap_paragraph(report.summary, "", 0),
        "\n".join(finding_lines),
        f"Scored {len(report.scored_samples)} of {len(report.samples)} images in {report.seconds:.1f} s.",
        "\n".join(scalar_lines),
    ]
    paragraphs += [format_text_table(table) for table in report.tables.values() if not table.detail]

    # Text cannot show heatmaps, so it lists the samples whose heatmaps to inspect.
    for metric_name in report.heatmap_labels:
        worst_samples = ", ".join(
            f"{format_cell(sample.label)} ({format_number(sample.values[metric_name])})"
            for sample in report.worst(metric_name, 5)
        )
        if worst_samples:
            paragraphs.append(f"Worst by {metric_name.upper()}: {worst_samples}")
    paragraphs += [f"Note: {format_cell(note, 600)}" for note in report.notes]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def _wrap_paragraph(text: str, prefix: str, indent: int) -> str:
    return textwrap.fill(format_cell(text, 1000), LINE_WIDTH, initial_indent=prefix, subsequent_indent=" " * indent)
