"""Pages of a stub metric's results, whose samples differ in size, boxes and text."""

from pathlib import Path

import numpy as np
import torch
from helpers import BrightnessMetric, evaluate_images

import ganeval
from ganeval import Detection, Edit
from ganeval.reports.html import render_report_page, save_comparison

PHONE_VIEWPORT = {"width": 390, "height": 800}
LAPTOP_VIEWPORT = {"width": 1280, "height": 720}
DESKTOP_VIEWPORT = {"width": 1920, "height": 1080}
VIEWPORTS = [PHONE_VIEWPORT, LAPTOP_VIEWPORT, DESKTOP_VIEWPORT]

SAMPLE_COUNT = 130  # More than two batches of cards.
IMAGE_SIZES = [(144, 144), (48, 240), (200, 100), (32, 32)]
FINDING_INDICES = [90, 3, 70, 5, 8, 1, 125]  # One more than a finding has cards.
MODEL_NAMES = ["base", "<b>tuned</b>", "outputs/experiment_0123/" + "checkpoint_00150000_" * 4]
PROMPTS = [
    "A red car.",
    "Two Cars on the street, " + "highly detailed, " * 40,
    "the car's wheel",
    "a carnivorous plant",
    "a carrot, and nobody cares",
    "three puppies beside boxes",
    "two women with knives in a café",
    "一只猫在睡觉",
    "a 🐕 on a bus",
]
CAR_INDICES = [0, 1, 2]


def create_detections(width, height):
    """Create equal boxes, boxes at and beyond the edges, and a label that is wider than the image."""
    return [
        *[Detection("dog", 0.9, (0, 0, width / 2, height / 2))] * 3,
        Detection("traffic light", 0.8, (width - 2, height - 2, width + 9, height + 9)),
        Detection("fire hydrant", 0.7, (width - 2, -5, width, 2)),
        Detection("very " * 14 + "long", 0.6, (width / 2, height * 0.7, width, height * 0.8)),
    ]


class StubMetric(BrightnessMetric):
    """Scores decrease with the index, so the default order is the sample order. Every other sample has boxes."""

    name = "stub"

    def summarise(self, samples, records):
        edits = [Edit("delete", source="cat", cost=0.25), *[Edit("insert", target="dog", cost=0.75)] * 2]
        values = []
        for sample in samples:
            height, width = sample.size
            detections = [] if sample.index % 2 else create_detections(width, height)
            values.append({"stub": 1000.0 - sample.index, "edits": edits, "detections": detections})
        heatmaps = [np.array([[0.0, 0.0, 1.0, 1.0]])] * len(samples)
        findings = [ganeval.Finding("blur", "The samples are blurred.", FINDING_INDICES)]
        return ganeval.Result({"mean": 1.0}, values, heatmaps, heatmap_label="error probability", findings=findings)


def create_stub_report():
    """Create a report of green images."""
    green = torch.tensor([20, 230, 20], dtype=torch.uint8).view(3, 1, 1)
    images = [green.repeat(1, *IMAGE_SIZES[index % len(IMAGE_SIZES)]) for index in range(SAMPLE_COUNT)]
    prompts = PROMPTS + [f"landscape {index}" for index in range(len(PROMPTS), SAMPLE_COUNT)]
    return evaluate_images(images, StubMetric(), prompts=prompts)


def write_report_page(report, directory="."):
    path = Path(directory, "report.html")
    path.write_text(render_report_page(report), "utf-8")
    return path


def write_comparison_page(report, directory="."):
    reports = dict.fromkeys(MODEL_NAMES, report)
    return save_comparison(reports, ganeval.compare_reports(reports), Path(directory))


# JavaScript expressions for both browsers.
COUNT_MISPLACED_LABELS = """(() => {
  const image = document.querySelector("dialog .image-container").getBoundingClientRect();
  const labels = [...document.querySelectorAll(".box-label")]
    .filter((label) => getComputedStyle(label).visibility === "visible")
    .map((label) => label.getBoundingClientRect());
  const getOverlapArea = (first, second) =>
    Math.max(0, Math.min(first.right, second.right) - Math.max(first.left, second.left)) *
    Math.max(0, Math.min(first.bottom, second.bottom) - Math.max(first.top, second.top));
  const isClipped = (label) => getOverlapArea(label, image) < 0.99 * label.width * label.height;
  const isCovered = (label) => labels.some((other) => other !== label && getOverlapArea(label, other) > 5);
  return labels.filter((label) => isClipped(label) || isCovered(label)).length;
})()"""
COUNT_OVERFLOWING_TABLES = """[...document.querySelectorAll(".tables .scrollable")]
  .filter((region) => region.scrollWidth > region.clientWidth).length"""
