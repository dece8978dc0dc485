"""Metadata in saved reports, samples.csv and `to_pandas`."""

import csv
import json
import sys
from pathlib import Path

import pytest
from helpers import BrightnessMetric, ConstantDetector, evaluate_images

import ganeval


def evaluate_rows(real, rows, *metrics):
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return evaluate_images(real[: len(rows)], BrightnessMetric(), *metrics, prompts="prompts.jsonl")


def read_samples_csv(report):
    report.save("out")
    with Path("out/samples.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_data_frame_has_scores_and_metadata(real):
    rows = [{"prompt": "a dog", "category": "pets", "rating": 4}, {"prompt": "a cat", "category": "pets"}]
    report = evaluate_rows(real, rows, ganeval.ConceptDistance(ConstantDetector("cat")))
    data_frame = report.to_pandas()
    assert list(data_frame.columns) == list(read_samples_csv(report)[0])
    assert data_frame.groupby("category")["csed"].mean()["pets"] == pytest.approx(report.scalars["csed/mean"])
    assert data_frame["rating"].sum() == 4
    assert data_frame["edits"][0] == [str(edit) for edit in report.samples[0].edits]
    assert data_frame["detections"][0] == ["cat"]
    assert ganeval.Report.load("out").to_pandas().equals(data_frame)


def test_colliding_columns_are_prefixed(real):
    row = {"prompt": "a dog", "index": 7, "brightness": "low", "metadata/index": 8}
    report = evaluate_rows(real, [row])
    (record,) = report.to_pandas().to_dict("records")
    assert record["index"] == 0
    assert record["brightness"] == report.scalars["brightness/mean"]
    assert record["metadata/index"] == 7
    assert record["metadata/brightness"] == "low"
    assert record["metadata/metadata/index"] == 8


def test_csv_escapes_formulas_and_encodes_nested_values(real):
    row = {"prompt": "a dog", "=name": "@SUM(A1)", "offset": "-1.5", "sum": "-1+2", "tags": ["=a", {"b": "猫"}]}
    (record,) = read_samples_csv(evaluate_rows(real, [row]))
    assert record["'=name"] == "'@SUM(A1)"
    assert record["offset"] == "-1.5"
    assert record["sum"] == "'-1+2"
    assert json.loads(record["tags"]) == row["tags"]


def test_report_metadata_is_bounded_json_without_absolute_paths(real):
    row = {
        "prompt": "a dog",
        "model": "/home/alice/my models/sd/unet.bin",
        "run": {"command": ["python /home/alice/code/train.py"]},
        "embedding": [0.5] * 768,
        "encoded": "A" * 100_000,
        "score": float("nan"),
    }
    report = evaluate_rows(real, [row | {f"feature {index}": index for index in range(200)}])
    report.save("out")
    metadata = report.samples[0].metadata
    assert metadata["model"] == "sd/unet.bin"
    assert metadata["run"] == {"command": ["python code/train.py"]}
    assert metadata["embedding"] == "[768 items omitted]"
    assert metadata["encoded"] == "A" * 1999 + "…"
    assert metadata["score"] is None
    assert len(metadata) == 100
    assert ganeval.Report.load("out") == report


def test_metric_measures_with_complete_metadata(real):
    lengths = []
    metric = BrightnessMetric(lambda batch: lengths.append(len(batch.samples[0].metadata["embedding"])))
    metric.name = "probe"
    evaluate_rows(real, [{"prompt": "a dog", "embedding": [0.5] * 768}], metric)
    assert lengths == [768]


def test_missing_pandas_is_explained(real, monkeypatch):
    report = evaluate_images(real[:1], BrightnessMetric())
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        report.to_pandas()
