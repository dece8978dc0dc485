"""Comparisons pair image-to-image samples by file stem or index."""

import pytest
from reference_fixtures import SAMPLE_COUNT, create_image_to_image_report

import ganeval

NAMES = [f"{index}.png" for index in range(SAMPLE_COUNT)]


def get_table(comparison, title):
    return next(table for table in comparison if table.title == title)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"names": [f"{index}_tuned.png" for index in range(SAMPLE_COUNT)]},
        {"prompts": ["a photo"] * SAMPLE_COUNT},
        {"include_real_images": False},
    ],
)
def test_small_consistent_difference_is_significant(options):
    create_image_to_image_report(names=NAMES).save("base")
    reports = {"base": ganeval.Report.load("base"), "tuned": create_image_to_image_report(-1, **options)}
    comparison = ganeval.compare_reports(reports)
    rows = get_table(comparison, "Differences from base").rows
    assert [row[1] for row in rows] == ["error/absolute", "error/similarity"]
    assert [row[-2:] for row in rows] == [["20 paired images", "better"]] * 2
    assert comparison.summary.startswith("tuned is better than base on “Absolute error”")


def test_common_stems_take_precedence_over_indices():
    reversed_names = [name.replace(".png", ".jpg") for name in reversed(NAMES)]
    reports = {
        "base": create_image_to_image_report(names=NAMES),
        "tuned": create_image_to_image_report(names=reversed_names),
    }
    wins = get_table(ganeval.compare_reports(reports), "Wins by paired image")
    assert wins.rows[0][-3:] == [10, 0, 10]
