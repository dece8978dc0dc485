"""The schema of report.json: conversions between report objects and JSON values.

Every key is a literal, so renaming a field does not change the file format.
"""

from typing import Any

from ganeval.reports.report_data import ReportData, ReportT
from ganeval.results import Detection, Edit, FailureRates, Finding, HowToCompare, Meaning, Picture, SampleField, Table
from ganeval.samples import Sample

JsonObject = dict[str, Any]
TYPE_KEY = "ganeval"  # Marks an encoded Edit or Detection among a sample's values.


def encode_report(report: ReportData) -> JsonObject:
    """Convert everything except pixels and heatmaps to JSON."""
    return {
        "scalars": report.scalars,
        "galleries": report.galleries,
        "settings": report.settings,
        "notes": report.notes,
        "heatmap_labels": report.heatmap_labels,
        "failures": report.failures,
        "seconds": report.seconds,
        "step": report.step,
        "headline": report.headline,
        "is_best": report.is_best,
        "subject": report.subject,
        "date": report.date,
        "metric_summaries": report.metric_summaries,
        "is_diagnosed": report.is_diagnosed,
        "tables": {tag: encode_table(table) for tag, table in report.tables.items()},
        "comparing": {name: _encode_comparison_options(options) for name, options in report.comparing.items()},
        "meanings": {tag: _encode_metadata(metadata) for tag, metadata in report.meanings.items()},
        "findings": list(map(encode_finding, report.findings)),
        "other_pictures": {tag: list(map(_encode_picture, group)) for tag, group in report.pictures.items()},
        "sample_fields": {key: _encode_sample_field(field) for key, field in report.sample_fields.items()},
        "samples": list(map(_encode_sample, report.samples)),
    }


def decode_report(stored: JsonObject, report_class: type[ReportT]) -> ReportT:
    """Build a report without pixels and heatmaps from JSON of the current format."""
    return report_class(
        scalars=stored["scalars"],
        galleries=stored["galleries"],
        settings=stored["settings"],
        notes=stored["notes"],
        heatmap_labels=stored["heatmap_labels"],
        failures=stored["failures"],
        seconds=stored["seconds"],
        step=stored["step"],
        headline=stored["headline"],
        is_best=stored["is_best"],
        subject=stored["subject"],
        date=stored["date"],
        metric_summaries=stored["metric_summaries"],
        is_diagnosed=stored["is_diagnosed"],
        tables={tag: _decode_table(table) for tag, table in stored["tables"].items()},
        comparing={name: _decode_comparison_options(options) for name, options in stored["comparing"].items()},
        meanings={tag: _decode_metadata(metadata) for tag, metadata in stored["meanings"].items()},
        findings=list(map(_decode_finding, stored["findings"])),
        pictures={tag: list(map(_decode_picture, group)) for tag, group in stored["other_pictures"].items()},
        sample_fields={key: _decode_sample_field(field) for key, field in stored["sample_fields"].items()},
        samples=list(map(_decode_sample, stored["samples"])),
    )


def encode_table(table: Table) -> JsonObject:
    return {
        "title": table.title,
        "columns": table.columns,
        "rows": table.rows,
        "note": table.note,
        "detail": table.detail,
        "percentages": table.percentages,
        "leads_to": table.leads_to,
    }


def _decode_table(stored: JsonObject) -> Table:
    return Table(
        title=stored["title"],
        columns=stored["columns"],
        rows=stored["rows"],
        note=stored.get("note", ""),
        detail=stored.get("detail", False),
        percentages=stored.get("percentages", []),
        leads_to=stored.get("leads_to"),
    )


def encode_finding(finding: Finding) -> JsonObject:
    return {
        "kind": finding.kind,
        "text": finding.text,
        "samples": finding.samples,
        "pictures": finding.pictures,
        "disqualifies": finding.disqualifies,
        "show_heatmaps": finding.show_heatmaps,
    }


def _decode_finding(stored: JsonObject) -> Finding:
    return Finding(
        kind=stored["kind"],
        text=stored["text"],
        samples=stored["samples"],
        pictures=stored.get("pictures"),
        disqualifies=stored.get("disqualifies", False),
        show_heatmaps=stored["show_heatmaps"],
    )


def _encode_metadata(metadata: Meaning) -> JsonObject:
    return {
        "text": metadata.text,
        "title": metadata.title,
        "is_share": metadata.is_share,
        "of_real": metadata.of_real,
        "detail": metadata.detail,
        "higher_is_better": metadata.higher_is_better,
        "hides_tag": metadata.hides_tag,
    }


def _decode_metadata(stored: JsonObject) -> Meaning:
    return Meaning(
        text=stored["text"],
        title=stored.get("title", ""),
        is_share=stored.get("is_share", False),
        of_real=stored.get("of_real"),
        detail=stored.get("detail", False),
        higher_is_better=stored.get("higher_is_better"),
        hides_tag=stored.get("hides_tag", False),
    )


def _encode_comparison_options(options: HowToCompare) -> JsonObject:
    rates = [
        {"title": rate.title, "item": rate.item, "tested": rate.tested, "failed": rate.failed} for rate in options.rates
    ]
    return {
        "equal_counts": options.equal_counts,
        "tables": options.tables,
        "rates": rates,
        "untested": options.untested,
    }


def _decode_comparison_options(stored: JsonObject) -> HowToCompare:
    rates = [
        FailureRates(title=rate["title"], item=rate["item"], tested=rate["tested"], failed=rate["failed"])
        for rate in stored.get("rates", [])
    ]
    return HowToCompare(
        equal_counts=stored.get("equal_counts", []),
        tables=stored.get("tables", {}),
        rates=rates,
        untested=stored.get("untested", []),
    )


def _encode_picture(picture: Picture) -> JsonObject:
    return {"caption": picture.caption, "beside": picture.beside, "real_name": picture.real_name}


def _decode_picture(stored: JsonObject) -> Picture:
    return Picture(caption=stored["caption"], preview=None, beside=stored["beside"], real_name=stored.get("real_name"))


def _encode_sample_field(field: SampleField) -> JsonObject:
    return {"title": field.title, "role": field.role, "higher_is_better": field.higher_is_better}


def _decode_sample_field(stored: JsonObject) -> SampleField:
    return SampleField(title=stored["title"], role=stored["role"], higher_is_better=stored["higher_is_better"])


def _encode_sample(sample: Sample) -> JsonObject:
    return {
        "index": sample.index,
        "prompt": sample.prompt,
        "status": sample.status,
        "name": sample.name,
        "note": sample.note,
        "read_length": sample.encoded_length,
        "size": sample.size,
        "values": {key: _encode_value(value) for key, value in sample.values.items()},
        "metadata": sample.metadata,
        "is_image_to_image": sample.is_image_to_image,
    }


def _decode_sample(stored: JsonObject) -> Sample:
    return Sample(
        index=stored["index"],
        prompt=stored["prompt"],
        status=stored["status"],
        name=stored["name"],
        note=stored["note"],
        encoded_length=stored["read_length"],
        size=tuple(stored["size"]),
        values={key: _decode_value(value) for key, value in stored["values"].items()},
        metadata=stored["metadata"],
        is_image_to_image=stored["is_image_to_image"],
    )


def _encode_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_encode_value, value))
    if isinstance(value, Edit):
        return {
            TYPE_KEY: "edit",
            "kind": value.kind,
            "source": value.source,
            "target": value.target,
            "cost": value.cost,
            "on": value.on,
        }
    if isinstance(value, Detection):
        return {
            TYPE_KEY: "detection",
            "label": value.label,
            "score": value.score,
            "box": value.box,
            "colours": value.colours,
        }
    return value


def _decode_value(stored: Any) -> Any:
    if isinstance(stored, list):
        return list(map(_decode_value, stored))
    type_name = stored.get(TYPE_KEY) if isinstance(stored, dict) else None
    if type_name == "edit":
        return Edit(
            kind=stored["kind"], source=stored["source"], target=stored["target"], cost=stored["cost"], on=stored["on"]
        )
    if type_name == "detection":
        box = tuple(stored["box"]) if stored["box"] else None
        return Detection(label=stored["label"], score=stored["score"], box=box, colours=tuple(stored["colours"]))
    return stored
