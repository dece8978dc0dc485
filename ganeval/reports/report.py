"""The public report class, which adds saving, loading and display to `ReportData`."""

import html
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ganeval.reports.html import render_report_page
from ganeval.reports.report_data import ReportData
from ganeval.reports.sample_table import build_sample_columns
from ganeval.reports.serialization import load_report, save_report
from ganeval.reports.text import format_report
from ganeval.runtime.serialization import PathLike

if TYPE_CHECKING:
    import pandas

MAX_NOTEBOOK_PAGE_BYTES = 3_000_000  # A notebook stores the page inside its .ipynb file.


class Report(ReportData):
    """The results of one evaluation, as `evaluate` and `Callback` return them.

    `print(report)` gives a text summary, and a notebook displays the HTML page. The attributes and the query methods
    are inherited from `ReportData`.
    """

    def save(self, folder: PathLike, *, include_real_images: bool | None = None) -> None:
        """Write report.json, samples.csv, report.html and the image files, replacing an earlier report.

        Only the main process writes.

        Args:
            folder: The output directory, which is created if necessary.
            include_real_images: True stores the pixels of all real images that the report has. False stores none, not
                even inputs and targets. The default, None, uses the `include_real_images` attribute.

        Raises:
            FileExistsError: If `folder` contains a file of the same name that is not part of a ganeval report.
            NotADirectoryError: If `folder` is a file.
        """
        if self.is_main_process:
            report = self.prepare_for_sharing(include_real_images)
            save_report(report, Path(folder), render_report_page(report))

    @classmethod
    def load(cls, folder: PathLike) -> "Report":
        """Load a report that this or an earlier release saved.

        Args:
            folder: The directory that was passed to `save`, or the path of its report.json.

        Returns:
            The report. Its `include_real_images` is true, so saving it again preserves any stored real images.

        Raises:
            FileNotFoundError: If report.json or one of its image files does not exist.
            ValueError: If a file is corrupt, or has a newer format than this release reads.
        """
        report = load_report(Path(folder), cls)
        report.include_real_images = True
        return report

    def to_pandas(self) -> "pandas.DataFrame":
        """Tabulate the samples, with the columns of samples.csv.

        Returns:
            One row for each sample. The columns are `index`, `file`, `prompt`, `status`, the keys of `Sample.values`,
            and the keys of `Sample.metadata`, which get the prefix "metadata/" if their name is taken. Edits and
            detections are lists of strings.

        Raises:
            ImportError: If pandas is not installed.
        """
        try:
            import pandas
        except ImportError as error:
            raise ImportError("to_pandas requires pandas. Run pip install pandas.") from error
        return pandas.DataFrame(build_sample_columns(self.samples))

    def copy_for_other_ranks(self) -> "Report":
        """Copy the report without its images and heatmaps, which stay on the main process.

        Returns:
            A report whose `save` does nothing.
        """
        samples = [replace(sample, preview=None, stored_heatmaps={}, reference_previews={}) for sample in self.samples]
        return replace(self, samples=samples, pictures={}, is_main_process=False)

    def __str__(self) -> str:
        return format_report(self)

    def __repr__(self) -> str:
        return f"<Report of {len(self.samples)} samples: {self.scalars}>"

    def _repr_html_(self) -> str:
        page = html.escape(render_report_page(self.prepare_for_sharing(), MAX_NOTEBOOK_PAGE_BYTES))
        return f'<iframe srcdoc="{page}" sandbox="allow-scripts" style="width:100%;height:640px;border:0"></iframe>'
