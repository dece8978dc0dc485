"""Send one evaluation to TensorBoard, or to one of Accelerate's other trackers."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ganeval.reports.best_checkpoint import get_monitored_tag
from ganeval.reports.cards import CARD_HEIGHT, CARD_WIDTH, Card
from ganeval.reports.charts import History, render_fractions_chart, render_interval_chart
from ganeval.reports.edit_groups import group_edits
from ganeval.reports.figures import render_findings_card, render_grid_card, render_worst_card
from ganeval.reports.report_data import ReportData, find_values_by_type
from ganeval.reports.text import escape_markdown, format_markdown_findings, format_markdown_table
from ganeval.results import Edit, Table
from ganeval.samples import format_prompt

Dashboard = Mapping[str, Card | str]  # By TensorBoard tag, a card or the tag of a scalar to log again.

SUMMARY_GROUP = "_summary"  # TensorBoard sorts groups by name, and "_" precedes the lowercase letters.
DURATION_TAG = "time/evaluation_seconds"
HISTOGRAM_BIN_COUNT = 30
MAX_CAPTIONS_PER_GALLERY = 6
SINGLE_IMAGE_TRACKERS = ("aim", "clearml")  # These take one image for each tag. The others take a list.
WANDB_STEP_TAG = "ganeval/step"


def build_summary_group(report: ReportData, gallery_cards: Mapping[str, Card], history: History) -> Dashboard:
    """Build the group that TensorBoard shows first. The numbers in its tags set the order, and must not change."""
    entries: dict[str, Card | str] = {"1 findings": render_findings_card(report)}
    monitored_tag = get_monitored_tag(report)
    if monitored_tag and report.get_interval(monitored_tag):
        metadata = report.get_scalar_metadata(monitored_tag)
        entries[f"2 {monitored_tag}"] = render_interval_chart(
            history,
            monitored_tag,
            title=metadata.title if metadata and metadata.title else monitored_tag,
            description=report.get_description(monitored_tag),
            higher_is_better=report.is_higher_better(monitored_tag),
        )
    elif monitored_tag and monitored_tag in report.scalars:
        entries[f"2 {monitored_tag}"] = monitored_tag

    monitored_metric = monitored_tag and report.get_metric_name(monitored_tag)
    for metric_name in report.metrics:
        if f"{metric_name}/mean" in report.scalars and metric_name != monitored_metric:
            entries[f"3 {metric_name}/mean"] = f"{metric_name}/mean"
    for prefix, metadata in report.meanings.items():
        has_chart = prefix.endswith("/") and metadata.is_share and metadata.title
        if has_chart and any(tag.startswith(prefix) for tag in report.scalars):
            entries[f"4 {prefix.rstrip('/')}"] = render_fractions_chart(history, prefix, metadata.title, metadata.text)

    has_references = any(sample.reference_previews for sample in report.samples)
    for metric_name in report.metrics:
        first_tag = next((tag for tag in report.galleries if report.get_metric_name(tag) == metric_name), "")
        if first_tag in gallery_cards:
            entries[f"5 {first_tag}"] = gallery_cards[first_tag]
        elif has_references and metric_name == report.get_ranking_metric():
            entries[f"5 {metric_name}/worst"] = render_worst_card(report, metric_name)
    if samples := report.scored_samples:
        entries["6 samples"] = render_grid_card(samples)
    return {f"{SUMMARY_GROUP}/{name}": entry for name, entry in entries.items()}


def log_to_tensorboard(writer: Any, report: ReportData, dashboard: Dashboard, step: int) -> None:
    """Write and flush the events of one evaluation, through a SummaryWriter of PyTorch or tensorboardX."""
    for summary, description in _iterate_summaries(report, dashboard):
        (value,) = summary.value
        value.metadata.summary_description = escape_markdown(description)
        writer._get_file_writer().add_summary(_convert_summary(summary, writer), step)
    writer.flush()


def _convert_summary(summary: Any, writer: Any) -> Any:
    """Convert to tensorboardX's protocol buffer class if `writer` needs it. The wire format is the same."""
    if not any(base.__module__.startswith("tensorboardX") for base in type(writer).__mro__):
        return summary
    from tensorboardX.proto.summary_pb2 import Summary

    return Summary.FromString(summary.SerializeToString())


def _iterate_summaries(report: ReportData, dashboard: Dashboard) -> Iterator[tuple[Any, str]]:
    """Yield each Summary protocol buffer with its description."""
    from tensorboard.compat.proto import summary_pb2
    from torch.utils.tensorboard import summary as torch_summary

    def set_plugin(summary: Any, plugin_name: str, data_class: int) -> Any:
        """Set the metadata without which TensorBoard's fast loader drops the description."""
        summary.value[0].metadata.plugin_data.plugin_name = plugin_name
        summary.value[0].metadata.data_class = data_class
        return summary

    def create_scalar_summary(tag: str, value: float) -> Any:
        return set_plugin(torch_summary.scalar(tag, value), "scalars", summary_pb2.DATA_CLASS_SCALAR)

    def create_image_summary(tag: str, card: Card) -> Any:
        image = summary_pb2.Summary.Image(
            height=CARD_HEIGHT, width=CARD_WIDTH, colorspace=3, encoded_image_string=card.jpeg_bytes
        )
        summary = summary_pb2.Summary(value=[summary_pb2.Summary.Value(tag=tag, image=image)])
        return set_plugin(summary, "images", summary_pb2.DATA_CLASS_BLOB_SEQUENCE)

    for tag, value in report.scalars.items():
        yield create_scalar_summary(tag, value), report.get_description(tag)
    yield create_scalar_summary(DURATION_TAG, report.seconds), "The duration of the evaluation; lower is better"

    for tag, entry in dashboard.items():
        if isinstance(entry, str):
            yield create_scalar_summary(tag, report.scalars[entry]), report.get_description(entry)
        else:
            yield create_image_summary(tag, entry), entry.description

    for metric_name in report.metrics:
        scores = np.array([sample.values.get(metric_name) for sample in report.samples], float)  # None becomes NaN.
        scores = scores[np.isfinite(scores)]
        if len(scores):
            histogram = torch_summary.histogram(f"{metric_name}/histogram", scores, HISTOGRAM_BIN_COUNT)
            direction = "higher" if report.is_higher_better(f"{metric_name}/mean") else "lower"
            description = f"The per-sample scores; {direction} is better"
            yield set_plugin(histogram, "histograms", summary_pb2.DATA_CLASS_TENSOR), description

    for tag, markdown, description in _iterate_texts(report):
        yield torch_summary.text(tag, markdown), description


def _iterate_texts(report: ReportData) -> Iterator[tuple[str, str, str]]:
    """Yield the tag, the Markdown and the description of each entry of the Text tab."""
    yield f"{SUMMARY_GROUP}/findings", format_markdown_findings(report), "The summary and the findings; none is best"
    for tag, table in report.tables.items():
        if not table.detail:
            yield tag, format_markdown_table(table), table.title
        elif table.rows:  # A separate group keeps detail tables from hiding the main ones.
            yield f"details/{tag}", format_markdown_table(table), table.title
    captions = _build_caption_table(report)
    if captions.rows:
        yield "samples/captions", format_markdown_table(captions, max_rows=len(captions.rows)), captions.title
    if report.notes:
        notes = "\n\n".join(map(escape_markdown, report.notes))
        yield "samples/notes", notes, "Warnings about this evaluation; none is best"


def _build_caption_table(report: ReportData) -> Table:
    """Tabulate the captions, which a card may truncate or have no font for. The browser uses its own fonts."""
    samples_by_index = {sample.index: sample for sample in report.samples}
    galleries = [*report.galleries.values(), [sample.index for sample in report.scored_samples]]
    indices = dict.fromkeys(index for gallery in galleries for index in gallery[:MAX_CAPTIONS_PER_GALLERY])
    rows = []
    for index in indices:
        sample = samples_by_index[index]
        if sample.prompt is not None:
            edit_groups = group_edits(find_values_by_type(sample, Edit))
            edits = ", ".join(f"{text} ({cost:.2f})" for text, cost in edit_groups)
            rows.append([sample.label, format_prompt(sample.prompt), edits or None])
    return Table("Full prompts and edits of the logged images", ["sample", "prompt", "edits"], rows)


def log_to_tracker(tracker: Any, scalars: dict[str, float], cards: Mapping[str, Card], step: int) -> None:
    """Log to an Accelerate tracker other than TensorBoard. They differ in how they take tags, images and steps."""
    tracker_step: int | None = step
    if tracker.name == "wandb":
        # W&B drops a step that is below its internal counter, so `step` is also logged as the charts' x-axis value.
        run = tracker.tracker
        for tag in scalars:
            run.define_metric(tag, step_metric=WANDB_STEP_TAG)
        scalars = scalars | {WANDB_STEP_TAG: step}
        tracker_step = None if run.settings.mode == "shared" else max(step, run.step)  # A shared run has no step.
    if tracker.name == "mlflow":
        scalars = {_sanitise_mlflow_name(tag): value for tag, value in scalars.items()}
    tracker.log(scalars, step=tracker_step)

    if cards:
        _log_images(tracker, {tag: np.asarray(card.image) for tag, card in cards.items()}, tracker_step)


def _sanitise_mlflow_name(tag: str) -> str:
    """Make `tag` a normalised relative path of allowed characters, since one invalid name fails a whole MLflow call."""
    components = [re.sub(r"[^\w.\- ]", "_", component).rstrip(". ") for component in tag.split("/")]
    return "/".join(component or "_" for component in components)


def _log_images(tracker: Any, images: dict[str, np.ndarray], step: int | None) -> None:
    """Log images, through the client library for MLflow, Comet, DVCLive and Trackio, which lack `log_images`."""
    if tracker.name in SINGLE_IMAGE_TRACKERS:
        tracker.log_images(images, step=step)
    elif hasattr(tracker, "log_images"):
        tracker.log_images({tag: [image] for tag, image in images.items()}, step=step)
    elif tracker.name == "mlflow":
        import mlflow

        for tag, image in images.items():
            mlflow.log_image(image, artifact_file=f"{_sanitise_mlflow_name(tag)}/{step}.png")
    elif tracker.name == "comet_ml":
        for tag, image in images.items():
            tracker.tracker.log_image(image, name=tag, step=step)
    elif tracker.name == "dvclive":
        for tag, image in images.items():
            tracker.tracker.log_image(f"{tag}/{step}.png", image)
    elif tracker.name == "trackio":
        import trackio

        tracker.log({tag: trackio.Image(image) for tag, image in images.items()}, step=step)
