"""Save a source's samples in a directory that `from_images` reads. Generation resumes, and overwrites no image."""

import hashlib
import json
import os
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from ganeval.images.transforms import encode_image, tensor_to_pil
from ganeval.integrations._diffusers_scheduler_names import parse_scheduler_name
from ganeval.protocols import BaseSource
from ganeval.runtime.devices import AdaptiveBatchSize
from ganeval.runtime.serialization import FORMAT_VERSION, hash_json, load_json, save_json, write_atomically
from ganeval.samples import Batch, Sample
from ganeval.sources.batching import iterate_batches, warn_of_unreadable_images
from ganeval.sources.file_listing import normalise_name, remove_suffix
from ganeval.sources.image_files import PNG_KEY
from ganeval.sources.image_sets import ImageSet
from ganeval.sources.prompt_rows import PromptRow, list_prompts, normalise_key

MANIFEST_FILE_NAME = "generation.json"
MANIFEST_FILE_TYPE = "generation"
VISIBILITY_TIMEOUT_SECONDS = 60.0  # NFS clients cache the absence of a file for up to this long.


class OutputNames:
    """Names each sample's file by its index, or by its input's stem so that the two can be paired again."""

    def __init__(self, input_names: Sequence[str] | None = None) -> None:
        # A zip member's name may be absolute.
        self._stems = [remove_suffix(name).lstrip("/") for name in input_names or ()]
        for stem, count in Counter(map(normalise_name, self._stems)).items():
            if count > 1:
                raise ValueError(f"--inputs must have one file for each stem, got {count} for {stem!r}.")

    def format_name(self, index: int) -> str:
        if not self._stems:
            return f"{index:06d}.png"
        repeat_index, input_index = divmod(index, len(self._stems))
        directory = f"repeat-{repeat_index}/" if repeat_index else ""
        return f"{directory}{self._stems[input_index]}.png"


def build_settings(args: Namespace, rows: Sequence[PromptRow] | None) -> dict[str, Any]:
    """Collect everything that determines the images. The manifest stores these keys under "recipe"."""
    return {
        "num_inference_steps": args.num_inference_steps,
        "guidance_scale": args.guidance_scale,
        "strength": args.strength,
        "side_by_side": args.side_by_side,
        "negative_prompt": args.negative_prompt,
        "height": args.height,
        "width": args.width,
        "scheduler": None if args.scheduler is None else str(parse_scheduler_name(args.scheduler)),
        "config": args.config,
        "seed": args.seed,
        "dtype": args.dtype,
        "variant": args.variant,
        "model": os.path.abspath(args.model) if os.path.exists(args.model) else args.model,
        "prompts": hashlib.sha256(json.dumps(list_prompts(rows)).encode()).hexdigest(),
    }


def check_output_directory(directory: Path, settings: dict[str, Any]) -> None:
    """Raise unless `directory` is new, is empty, or was generated with the same settings. Nothing is written."""
    manifest_path = directory / MANIFEST_FILE_NAME
    if manifest_path.exists():
        stored_settings = load_json(manifest_path, MANIFEST_FILE_TYPE)["recipe"]
        changed_keys = [key for key, value in settings.items() if stored_settings.get(key) != value]
        if changed_keys:
            raise ValueError(
                f"{directory} was generated with different settings ({', '.join(changed_keys)}). Repeat the settings "
                f"in its {MANIFEST_FILE_NAME}, or pass a new directory as --out."
            )
    elif directory.exists() and any(not path.name.startswith(".") for path in directory.iterdir()):
        raise ValueError(f"--out must be a new, empty or resumable directory, but {directory} contains other files.")


def write_manifest(
    directory: Path,
    settings: dict[str, Any],
    rows: Sequence[PromptRow] | None,
    sample_count: int,
    file_names: OutputNames,
) -> None:
    """Write the settings and all prompts before any image, so that the directory can be scored at any time."""
    manifest_path = directory / MANIFEST_FILE_NAME
    stored = load_json(manifest_path, MANIFEST_FILE_TYPE) if manifest_path.exists() else {"count": 0}
    total_count = max(sample_count, stored["count"])

    # Metadata does not determine the images, so a resumed run may add or correct it.
    row_metadata = [dict(row.metadata) for row in rows or ()]
    metadata_hash = hash_json(row_metadata) if any(row_metadata) else None
    save_json(manifest_path, MANIFEST_FILE_TYPE, {"recipe": settings, "count": total_count, "metadata": metadata_hash})

    metadata_path = directory / "metadata.jsonl"
    is_outdated = total_count > stored["count"] or metadata_hash != stored.get("metadata")
    if rows and (is_outdated or not metadata_path.exists()):
        lines = []
        for index in range(total_count):
            lines.append(format_metadata_line(file_names.format_name(index), rows[index % len(rows)]))
        write_atomically(metadata_path, "".join(lines).encode())


def check_directory_is_shared(directory: Path) -> None:
    """Raise unless this process can read the manifest that the main process wrote."""
    manifest_path = directory / MANIFEST_FILE_NAME
    deadline = time.monotonic() + VISIBILITY_TIMEOUT_SECONDS
    while not manifest_path.exists():
        if time.monotonic() > deadline:
            raise OSError(
                "--out must be on a file system that all processes share, but this process cannot find "
                f"{manifest_path}, which the main process wrote."
            )
        time.sleep(0.5)


def format_metadata_line(file_name: str, row: PromptRow) -> str:
    is_geneval_row = isinstance(row.prompt, dict) and "include" in row.prompt
    # When the line is read, a column with one of these names would take precedence over "text", but not over "prompt".
    has_competing_column = any(normalise_key(name) in ("prompts", "text") for name in row.metadata)
    prompt_key = "prompt" if has_competing_column else "text"
    prompt_fields = row.prompt if is_geneval_row else {prompt_key: row.prompt}
    return json.dumps({**prompt_fields, **row.metadata, "file_name": file_name}) + "\n"


class DiskBackedSource(BaseSource):
    """Reads samples from a directory. A sample without a file is first generated by `source` and saved."""

    live = True

    def __init__(
        self, source: BaseSource, rows: Sequence[PromptRow] | None, directory: Path, size: int, file_names: OutputNames
    ) -> None:
        self.size = size
        self.prompts = source.prompts
        self.modules = source.modules
        self.name = source.name
        self.device = source.device
        self.batch_size = source.batch_size
        self.classes = source.classes
        self._source = source
        self._rows = rows
        self._format_file_name = file_names.format_name
        self._directory = directory
        self._sampling_batch_size = AdaptiveBatchSize(source.batch_size)

    def generate_missing_files(self, indices: Sequence[int]) -> None:
        missing_indices = [index for index in indices if not (self._directory / self._format_file_name(index)).exists()]
        for batch in iterate_batches(self._source, missing_indices, self._sampling_batch_size, check_range=False):
            warn_of_unreadable_images(batch.filter_by_status("unreadable").samples)
            generated_batch = batch.filter_by_status("ok", "diverged", "blank")
            with ThreadPoolExecutor() as pool:
                list(pool.map(self._save_image, generated_batch.samples, generated_batch.images))

    def _save_image(self, sample: Sample, image: Tensor) -> None:
        # The pixels alone do not distinguish a diverged sample from one that a safety checker replaced.
        metadata = {"format": FORMAT_VERSION, "diverged": sample.status == "diverged", "read": sample.encoded_length}
        png_info = PngInfo()
        png_info.add_text(PNG_KEY, json.dumps(metadata))
        png_bytes = encode_image(tensor_to_pil(image), "PNG", pnginfo=png_info)
        write_atomically(self._directory / self._format_file_name(sample.index), png_bytes)

    def draw(self, indices: Sequence[int]) -> Batch:
        self.generate_missing_files(indices)
        rows = [self._rows[index % len(self._rows)] for index in indices] if self._rows else None
        file_names = [self._format_file_name(index) for index in indices]
        batch = ImageSet(file_names, rows, None, self._directory).draw(range(len(indices)))
        for sample, index in zip(batch.samples, indices, strict=True):
            sample.index = index
        return batch
