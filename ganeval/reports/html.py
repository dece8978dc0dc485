"""Render a report, or a comparison of reports, as one self-contained HTML page."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import jinja2

from ganeval.reports import gallery
from ganeval.reports.annotations import load_heatmap_palette
from ganeval.reports.comparison import ReportComparison
from ganeval.reports.comparison_rows import build_comparison_data
from ganeval.reports.data_urls import encode_preview_url
from ganeval.reports.report_data import ReportData
from ganeval.reports.text import format_cell, format_table_cells, list_key_scalars
from ganeval.results import Finding, Table
from ganeval.runtime.serialization import write_atomically

MAX_PAGE_BYTES = 27_000_000
COMPARISON_MARKER = b'<meta name="generator" content="ganeval">'


class _TableView(NamedTuple):
    table: Table
    header: list[str]
    rows: list[tuple[list[str], str | None]]  # The cells of each row, and its link.
    text_columns: set[int]  # The indices of the columns to left-align.


class _PictureGroup(NamedTuple):
    caption: str
    image_urls: list[str]
    omitted_names: list[str]  # The real images whose pixels are not included.


def render_report_page(report: ReportData, max_bytes: int = MAX_PAGE_BYTES) -> str:
    selections = gallery.build_selections(report)
    data = gallery.build_gallery_data(report, selections, max_bytes)
    table_views = []
    for tag, table in report.tables.items():
        names = [f"{tag}/{row[0]}" for row in table.rows[: gallery.MAX_TABLE_ROWS]]
        links = ["#" + urlencode({"show": name}) if name in selections else None for name in names]
        table_views.append(_build_table_view(table, links))
    return _render_template(
        "report.html",
        report=report,
        summary=report.summary,
        findings=[(finding, _group_unpaired_pictures(report, finding)) for finding in report.findings],
        key_scalars=list_key_scalars(report),
        table_views=table_views,
        filter_options={name: selection for name, selection in selections.items() if selection.is_filter_option},
        sort_options=_build_sort_options(report, data["scoreTitles"]),
        data=data,
    )


def save_comparison(reports: Mapping[str, ReportData], comparison: ReportComparison, output_path: Path) -> Path:
    """Write the tables and each prompt's samples side by side, and return the file's path.

    `output_path` is an .html file, or a directory for comparison.html. Only an earlier comparison is overwritten.
    """
    path = output_path if output_path.suffix.lower() == ".html" else output_path / "comparison.html"
    if path.exists() and COMPARISON_MARKER not in path.read_bytes()[:1000]:
        raise FileExistsError(f"{path} is not a ganeval comparison, and was not overwritten. Choose another path.")
    shared_reports = {name: report.prepare_for_sharing() for name, report in reports.items()}
    page = _render_template(
        "comparison.html",
        reports=reports,
        summary=comparison.summary,
        table_views=[_build_table_view(table) for table in comparison],
        data=build_comparison_data(shared_reports, MAX_PAGE_BYTES),
    )
    write_atomically(path, page.encode("utf-8", "replace"))
    return path


def _render_template(name: str, **context: Any) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("ganeval.reports", "templates"), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    gradient_colours = ",".join(f"#{colour.tobytes().hex()}" for colour in load_heatmap_palette()[::17])
    return environment.get_template(name).render(format_cell=format_cell, gradient_colours=gradient_colours, **context)


def _build_table_view(table: Table, links: Sequence[str | None] = ()) -> _TableView:
    header, *rows = format_table_cells(table, gallery.MAX_TABLE_ROWS, max_length=200) or [[]]
    text_columns = {index for row in rows for index, cell in enumerate(row) if cell[:1].isalpha()}
    return _TableView(table, header, list(zip(rows, links or [None] * len(rows), strict=False)), text_columns)


def _build_sort_options(report: ReportData, score_titles: Mapping[str, str]) -> dict[str, str]:
    """Return the label of each sort order, by its value: "+key" for ascending and "-key" for descending."""
    ranking_metric = report.get_ranking_metric()
    options = {}
    for key in sorted(score_titles, key=lambda key: key != ranking_metric):  # The first option is the default.
        title = score_titles[key]
        if key in report.metrics:
            worst_sign, best_sign = "+-" if report.is_higher_better(f"{key}/mean") else "-+"
            options[worst_sign + key] = f"{title}, worst first"
            options[best_sign + key] = f"{title}, best first"
        else:
            for sign in "-+" if report.sample_fields[key].higher_is_better else "+-":
                options[sign + key] = f"{title}, {'highest' if sign == '-' else 'lowest'} first"
    return options


def _group_unpaired_pictures(report: ReportData, finding: Finding) -> list[_PictureGroup]:
    pictures = [picture for picture in report.pictures.get(finding.pictures or "", []) if picture.beside is None]
    groups = []
    for caption, group_pictures in groupby(pictures, lambda picture: picture.caption):
        group = _PictureGroup(caption, [], [])
        for picture in group_pictures:
            if picture.preview is not None:
                group.image_urls.append(encode_preview_url(picture.preview, gallery.THUMBNAIL_SIZE))
            elif picture.real_name:
                group.omitted_names.append(picture.real_name)
        groups.append(group)
    return groups
