"""The values that metrics return and reports show.

Only the standard library is imported here, so that comparing text does not wait for PyTorch to load.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ganeval.samples import LazyArray, decode_preview

if TYPE_CHECKING:
    from PIL import Image
    from torch import Tensor


@dataclass(frozen=True)
class Detection:
    """One object that a detector found in an image.

    Attributes:
        label: An entry of the detector's vocabulary.
        score: The confidence, in [0, 1].
        box: (left, top, right, bottom) in pixels, or None if the detector does not localise objects.
        colours: Every colour name that is a valid description of the object.
    """

    label: str
    score: float = 1.0
    box: tuple[float, float, float, float] | None = None
    colours: tuple[str, ...] = ()


# Both tables are keyed by `Edit.kind`. An edit with no template prints as "source → target" or as "insert target".
EDIT_TEMPLATES = {
    "position": "move {on} {target}",
    "redraw": "redraw {target}",
    "attribute": "make {on} {target}",
    "action": "make {on} {target}",
    "relation": "put {on} {target}",
    "setting": "set it {target}",
    "style": "make it {target}",
    "phrase": "match “{target}”",
    "prompt": "match the whole prompt",
}
EDIT_CATEGORIES = {
    "insert": "missing object",
    "delete": "extra object",
    "replace": "wrong object",
    "redraw": "malformed object",
    "colour": "wrong attribute",
    "attribute": "wrong attribute",
    "position": "wrong relation",
    "relation": "wrong relation",
    "action": "wrong action",
    "setting": "wrong scene",
    "style": "wrong scene",
    "phrase": "prompt mismatch",
    "prompt": "prompt mismatch",
}


@dataclass(frozen=True, order=True)
class Edit:
    """One operation of the sequence that turns an image's content into its prompt's. `str(edit)` describes it.

    Attributes:
        kind: "insert", "delete", "replace", "colour", "position" or "diverged". A judge's edits can also be
            "redraw", "attribute", "action", "relation", "setting", "style", "phrase" or "prompt".
        source: What the image shows. It is empty for an insertion.
        target: What the prompt specifies. It is empty for a deletion.
        cost: The edit's non-negative contribution to the sample's score.
        on: The object whose attribute or position changes, if any.
    """

    kind: str
    source: str = ""
    target: str = ""
    cost: float = 0.0
    on: str = ""

    def __str__(self) -> str:
        if self.kind in EDIT_TEMPLATES:
            return EDIT_TEMPLATES[self.kind].format(on=self.on, target=self.target)
        if self.source and self.target:
            change = f"{self.source} → {self.target}"
        else:
            change = f"{self.kind} {self.source or self.target}".strip()
        return f"{change} on {self.on}" if self.on else change


@dataclass(frozen=True)
class Table:
    """A table in a report.

    Attributes:
        title: The table's heading.
        columns: The column names.
        rows: Lists of strings, numbers or None. Sort them by importance, because logs show only the first rows.
        note: An explanation to show with the table.
        detail: Whether short summaries omit the table.
        percentages: The columns that hold fractions, which are formatted as percentages. An entry may also be the
            first cell of a row.
        leads_to: The key of a list in `Sample.values`, or "prompt". In the HTML report, each row links to the samples
            whose list contains the row's first cell, or whose prompt equals it.
    """

    title: str
    columns: list[str]
    rows: list[list[Any]]
    note: str = ""
    detail: bool = False
    percentages: list[str] = field(default_factory=list)
    leads_to: str | None = None


@dataclass(frozen=True)
class Meaning:
    """The description and display options of a scalar.

    Attributes:
        text: One line that says what the scalar measures, and which direction is better.
        title: A display name.
        is_share: Whether the scalar is a fraction in [0, 1], which is formatted as a percentage.
        of_real: The scalar's value for real images, if it is known.
        detail: Whether summaries omit the scalar.
        higher_is_better: The scalar's direction. By default, whether `text` contains "higher is better".
        hides_tag: Whether text shows `title` in place of the scalar's tag, which would mislead.
    """

    text: str
    title: str = ""
    is_share: bool = False
    of_real: float | None = None
    detail: bool = False
    higher_is_better: bool | None = None
    hides_tag: bool = False

    def __post_init__(self) -> None:
        if self.higher_is_better is None:
            object.__setattr__(self, "higher_is_better", "higher is better" in self.text.lower())


# Reports list causes before their symptoms.
CAUSE_KINDS = (
    "diverged",
    "range",
    "copies",
    "repeats",
    "returns its input",
    "misalignment",
    "compression",
    "noise",
    "blur",
    "colour",
    "ignores conditioning",
)
# To a network, degraded images are alike and show no recognisable concept.
_DEGRADATION_KINDS = ("range", "compression", "noise", "blur")
CAUSES_BY_SYMPTOM = {
    "low variety": ("repeats", *_DEGRADATION_KINDS),
    "dropped modes": ("repeats", "colour", *_DEGRADATION_KINDS),
    "missing concept": ("diverged", *_DEGRADATION_KINDS),
    "wrong count": (),
    "local flaws": ("compression", "noise"),
    "unexplained difference": (),
}


@dataclass(frozen=True)
class Finding:
    """A diagnosed problem of the generator.

    Attributes:
        kind: One of the causes "diverged", "range", "copies", "repeats", "returns its input", "misalignment",
            "compression", "noise", "blur", "colour" and "ignores conditioning"; one of the symptoms "low variety",
            "dropped modes", "missing concept", "wrong count", "local flaws" and "unexplained difference"; or any
            string from a custom metric.
        text: The evidence and a suggested remedy.
        samples: The indices of the samples that show the problem, starting with the clearest.
        pictures: A key of `Result.pictures` or, in a report, of `Report.pictures`.
        disqualifies: Whether the evaluation can never be the best of a run, whatever its scores.
        show_heatmaps: Whether the HTML report shows `samples` with their heatmaps.
    """

    kind: str
    text: str
    samples: list[int] = field(default_factory=list)
    pictures: str | None = None
    disqualifies: bool = False
    show_heatmaps: bool = False

    def __str__(self) -> str:
        return f"{self.kind.capitalize()}: {self.text}"


@dataclass(frozen=True)
class Picture:
    """An image in a report that is not a sample, such as a real image.

    Attributes:
        caption: The text to show with the image. Images with the same caption form a group.
        preview: The bytes of a PNG or JPEG file, or None if the image is omitted.
        beside: The index of the sample to show it with, if any.
        real_name: The file name or index of a real image. Unless `include_real_images` is true, saved reports and
            remote trackers receive this name in place of `preview`.
    """

    caption: str
    preview: LazyArray | None = field(repr=False, compare=False)
    beside: int | None = None
    real_name: str | None = None

    @property
    def image(self) -> Image.Image | None:
        """The decoded preview, whose height and width are at most 256 pixels, or None if the image is omitted."""
        return None if self.preview is None else decode_preview(self.preview)


@dataclass(frozen=True)
class FailureRates:
    """Declares per-item failure rates, which `compare_reports` tests for differences between reports.

    Attributes:
        title: The table's heading, such as "Concepts missed". The reports' names are appended.
        item: The noun for one item, such as "concept".
        tested: The key in `Sample.values` of the list of items that the sample was tested on.
        failed: The key in `Sample.values` of the list of items that it failed.
    """

    title: str
    item: str
    tested: str
    failed: str


@dataclass(frozen=True)
class HowToCompare:
    """Declares how `compare_reports` treats a metric, in addition to tabulating its scalars.

    Attributes:
        equal_counts: The keys of scalars that depend on the sample count, and so compare only at equal counts.
        tables: The keys of tables to merge across reports, each with the merged table's title.
        rates: The failure rates to compare.
        untested: The keys of scalars that are tabulated, but do not make one model better than another.
    """

    equal_counts: list[str] = field(default_factory=list)
    tables: dict[str, str] = field(default_factory=dict)
    rates: list[FailureRates] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SampleField:
    """Declares how the HTML report shows one key of the per-sample `Result.values`.

    `Edit` and `Detection` values need no declaration.

    Attributes:
        title: The label of the value, such as "Not checked".
        role: "score" is a number by which samples can be sorted, and "list" is a list of strings. "fault" is a
            string, a boolean or None; samples that have one can be selected by `title`.
        higher_is_better: The direction of a score.
    """

    title: str
    role: Literal["score", "list", "fault"]
    higher_is_better: bool = False


class Estimate(NamedTuple):
    """A value with its 95% confidence interval.

    Attributes:
        value: The point estimate.
        low: The interval's lower bound.
        high: The interval's upper bound.
    """

    value: float
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class HeadlineInputs:
    """The inputs of a metric's headline scalar, which allow an earlier evaluation to be scored again.

    Attributes:
        tensors: CPU tensors with one row for each sample.
        settings: JSON data that identifies everything that the rows depend on, other than the samples.
        compute_headline: Scores any subset of the rows, including an earlier evaluation's, against the current real
            images.
        requires_same_prompts: Whether two evaluations compare only on the prompts that they have in common.
    """

    tensors: dict[str, Tensor]
    settings: Any
    compute_headline: Callable[[dict[str, Tensor]], Estimate]
    requires_same_prompts: bool = False


@dataclass(frozen=True)
class Result:
    """The output of one metric for one evaluation. Its keys are logged as `"<metric name>/<key>"`.

    Attributes:
        scalars: The numbers to log. `"<key>_low"` and `"<key>_high"` are the 95% confidence interval of `"<key>"`.
        values: One dict for each scored sample, or none at all. The sample's score has the metric's name as its key,
            and higher is worse.
        heatmaps: One array or tensor in [0, 1] for each scored sample, or none at all. Each has shape (H, W), at any
            resolution.
        tables: The tables to show. `Report.top_missing` reads the one with the key "top_missing".
        galleries: Lists of sample indices. The samples are shown with their heatmaps if there are any, or else with
            their boxes and edits. TensorBoard's summary includes the first gallery.
        settings: JSON data. Reports compare only if their settings are equal. The HTML report states the value of
            "real images" as the number of real images.
        notes: Warnings for the user.
        meanings: Descriptions of scalars, galleries and pictures, by key. Summaries start with the scalars that have
            one. A key that ends in "/" applies to all keys with that prefix; if it has a title and `is_share`, those
            scalars are plotted in one chart.
        heatmap_label: The label of the heatmaps' colour scale.
        comparing: How `compare_reports` treats the metric.
        findings: The diagnosed problems.
        pictures: Lists of images that are not samples.
        headline: The key of the scalar that selects the best evaluation of a run.
        sample_fields: Display declarations for the keys of `values`.
        headline_inputs: The inputs of the headline scalar, if an earlier evaluation can be scored again.
        summary: The metric's clause of `Report.summary`, which says how good the samples are against a reference
            point. It has no initial capital and no full stop. The default gives the headline or the mean.
        is_diagnosed: Whether the metric ran checks that could have produced findings.
        overrides_headline: Whether `headline` takes precedence over that of an earlier metric.
    """

    scalars: dict[str, float]
    values: list[dict[str, Any]] = field(default_factory=list)
    heatmaps: Sequence[Any] = ()
    tables: dict[str, Table] = field(default_factory=dict)
    galleries: dict[str, list[int]] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    meanings: Mapping[str, str | Meaning] = field(default_factory=dict)
    heatmap_label: str = "heat"
    comparing: HowToCompare = field(default_factory=HowToCompare)
    findings: list[Finding] = field(default_factory=list)
    pictures: dict[str, list[Picture]] = field(default_factory=dict)
    headline: str | None = None
    sample_fields: Mapping[str, SampleField] = field(default_factory=dict)
    headline_inputs: HeadlineInputs | None = field(default=None, repr=False, compare=False)
    summary: str = ""
    is_diagnosed: bool = False
    overrides_headline: bool = False
