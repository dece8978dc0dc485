"""`ganeval filter`: copy the images with a low PD, and their captions, to a new directory. The input is only read."""

import csv
import io
import shutil
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

import ganeval
from ganeval.cli.generation import format_metadata_line
from ganeval.evaluation import check_positive_integer
from ganeval.images.transforms import encode_image
from ganeval.pd.inference import ImagePrediction, resolve_max_pd
from ganeval.pd.metric import PixelDistance
from ganeval.reports.sample_table import format_csv_cell
from ganeval.runtime.serialization import write_atomically
from ganeval.samples import Status
from ganeval.sources.directories import ImageDirectory
from ganeval.sources.file_listing import normalise_name, remove_suffix
from ganeval.sources.image_sets import ImageSet
from ganeval.sources.pairing import pair_rows
from ganeval.sources.prompt_files import load_prompt_list
from ganeval.sources.prompt_rows import PromptRow

DECISIONS_FILE_NAME = "decisions.csv"


class _ScoredImage(NamedTuple):
    """All that is kept of an image after its batch."""

    name: str
    status: Status
    score: float
    mask_name: str | None


def filter_directory(args: Namespace) -> None:
    output_directory = Path(args.out).expanduser()
    mask_directory = Path(args.masks).expanduser() if args.masks else None
    keep_count = None if args.keep is None else check_positive_integer("--keep", args.keep)

    # Everything that can be refused is refused before the first image is scored or written.
    directory = ImageDirectory(Path(args.directory).expanduser())
    _check_output_directories(directory.root, output_directory, mask_directory)
    rows = _read_prompt_rows(directory, args.prompts)
    source = ImageSet(directory.names, None, args.value_range, directory.root)
    metric = ganeval.PixelDistance(args.real, value_range=args.value_range, weights=args.pd)
    predictions = metric.iterate_predictions(source, device=args.device)
    needs_threshold = keep_count is None or mask_directory is not None
    max_pd = resolve_max_pd(metric.detector, args.max_pd) if needs_threshold else 1.0
    output_directory.mkdir(parents=True, exist_ok=True)

    progress_bar = tqdm(predictions, total=source.size, desc="Scoring", unit="image")
    images = _score_images(progress_bar, directory.names, metric, max_pd, mask_directory)
    is_kept = _select_images(images, keep_count, max_pd)

    kept_indices = np.flatnonzero(is_kept).tolist()
    _copy_images(directory, [directory.names[index] for index in kept_indices], output_directory, link=args.link)
    if rows is not None and kept_indices:
        lines = [format_metadata_line(directory.names[index], rows[index]) for index in kept_indices]
        write_atomically(output_directory / "metadata.jsonl", "".join(lines).encode())
    # It is written last, so that a directory without it is known to be incomplete.
    write_atomically(output_directory / DECISIONS_FILE_NAME, _format_decisions(images, is_kept))
    _print_summary(images, len(kept_indices), output_directory, mask_directory)


def _check_output_directories(input_directory: Path, output_directory: Path, mask_directory: Path | None) -> None:
    directories = {"DIR": input_directory}
    for option, directory in (("--out", output_directory), ("--masks", mask_directory)):
        if directory is None:
            continue
        for other_option, other_directory in directories.items():
            if directory.resolve().is_relative_to(other_directory.resolve()):
                raise ValueError(f"{option} must be outside {other_option}, {other_directory}, got {directory}.")
            if other_directory.resolve().is_relative_to(directory.resolve()):
                raise ValueError(f"{option} must not contain {other_option}, {other_directory}, got {directory}.")
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise ValueError(f"{option} must be a new or empty directory, got {directory}, which is not.")
        directories[option] = directory


def _read_prompt_rows(directory: ImageDirectory, prompt_file: str | None) -> list[PromptRow] | None:
    """Read the prompts and metadata that would be lost by copying each image's own files."""
    if prompt_file:
        return pair_rows(directory.root, directory.names, load_prompt_list(prompt_file))
    return directory.read_metadata()


def _score_images(
    predictions: Iterable[ImagePrediction],
    names: Sequence[str],
    metric: PixelDistance,
    max_pd: float,
    mask_directory: Path | None,
) -> list[_ScoredImage]:
    """Score the images, and write the flagged ones' masks as they come."""
    stem_counts = Counter(normalise_name(remove_suffix(name)) for name in names)
    images = []
    for name, prediction in zip(names, predictions, strict=True):
        status = prediction.sample.status
        mask_name = None
        if mask_directory and status == "ok" and prediction.score > max_pd:
            stem = remove_suffix(name)
            mask_name = f"{stem}.png" if stem_counts[normalise_name(stem)] == 1 else f"{name}.png"
            mask = prediction.compute_mask(max_pd, metric.detector.mask_level)
            write_atomically(mask_directory / mask_name, encode_image(Image.fromarray(mask).convert("L"), "PNG"))
        images.append(_ScoredImage(name, status, prediction.score, mask_name))
    return images


def _select_images(images: Sequence[_ScoredImage], keep_count: int | None, max_pd: float) -> np.ndarray:
    """Return whether each image is kept. A black, diverged or unreadable one never is."""
    scores = np.array([image.score if image.status == "ok" else np.inf for image in images])
    if keep_count is None:
        return scores <= max_pd
    ranks = scores.argsort(kind="stable").argsort()
    return np.asarray((ranks < keep_count) & np.isfinite(scores))


def _copy_images(directory: ImageDirectory, names: Sequence[str], output_directory: Path, *, link: bool) -> None:
    """Copy or link the images. Captions are always copied, since users edit them in place."""
    for name in tqdm(names, desc="Linking" if link else "Copying", unit="image"):
        destination = output_directory / name
        destination.parent.mkdir(parents=True, exist_ok=True)
        if link:
            destination.symlink_to((directory.root / name).resolve())
        else:
            shutil.copyfile(directory.root / name, destination)
    for name in directory.list_companion_files(names):
        shutil.copyfile(directory.root / name, output_directory / name)


def _format_decisions(images: Sequence[_ScoredImage], is_kept: np.ndarray) -> bytes:
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["file", "decision", "pd", "status", "mask"])
    for image, is_image_kept in zip(images, is_kept, strict=True):
        decision = "kept" if is_image_kept else "rejected"
        score = image.score if image.status == "ok" else None
        writer.writerow(map(format_csv_cell, [image.name, decision, score, image.status, image.mask_name]))
    return buffer.getvalue().encode("utf-8-sig", "replace")


def _print_summary(
    images: Sequence[_ScoredImage], kept_count: int, output_directory: Path, mask_directory: Path | None
) -> None:
    print(f"Kept {kept_count} of {len(images)} images in {output_directory}.")
    for status, count in Counter(image.status for image in images if image.status != "ok").items():
        print(f"Rejected {count} with the status {status!r}.")
    if mask_directory:
        print(f"Wrote {sum(image.mask_name is not None for image in images)} masks to {mask_directory}.")
    print(f"{output_directory / DECISIONS_FILE_NAME} lists every image's PD.")
