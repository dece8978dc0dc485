"""Read prompts from text, CSV, TSV, JSON Lines, JSON, TOML and COCO caption files, and from PNG metadata."""

import csv
import json
import os
import re
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ganeval.samples import Prompt
from ganeval.sources.file_listing import check_limit, get_suffix, is_image_name
from ganeval.sources.image_files import read_png_text
from ganeval.sources.prompt_rows import (
    NoPromptFieldError,
    PromptList,
    PromptRow,
    create_rows,
    extract_positive_prompt,
    find_text_key,
    is_negative_key,
    normalise_key,
    parse_row,
)
from ganeval.sources.prompt_tables import is_text_header, parse_csv, parse_tsv

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_PROMPT_FILE_BYTES = 2**28
MAX_PROBED_IMAGES = 200  # At most this many files are opened to determine whether any has an embedded prompt.

_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_COMMENT_LINE = re.compile(r"#(?!\d+\s)")  # "#1girl" is a comment, and "#1 dad" is a prompt.
# AUTOMATIC1111's text may also start with a bracket, as in "{red|blue} car", but not with a quoted key.
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*(?:"[^"]*"\s*:|\}\s*$)')


def read_prompts(path: str | os.PathLike[str]) -> list[Prompt]:
    """Read a prompt file.

    Blank rows, comments, negative prompts and generation options such as `--n cat` are removed.

    Args:
        path: A `.txt`, `.csv`, `.tsv`, `.jsonl`, `.json` or `.toml` file in UTF-8 or UTF-16, of at most 256 MiB.

    Returns:
        The prompts in file order. A prompt is a string, or a list or dict for structured rows such as GenEval's.

    Raises:
        OSError: If the file cannot be opened.
        ValueError: If the file has another suffix or encoding, is too large or malformed, or contains no prompts.
    """
    return [row.prompt for row in read_rows(Path(path))]


def to_prompt_rows(prompts: Any) -> list[PromptRow] | None:
    """Convert a sequence of prompts, or the path of a prompt file, to rows of JSON values. None stays None."""
    if prompts is None:
        return None
    if isinstance(prompts, str) and not os.path.isfile(prompts):
        raise ValueError(
            f"prompts must be a sequence or the path of an existing file, got {prompts[:200]!r}. "
            "For a single prompt, pass a list of one."
        )
    if isinstance(prompts, str | os.PathLike):
        return read_rows(Path(prompts))

    items = list(prompts)
    if not items:
        raise ValueError("prompts must be None or contain at least one prompt, got an empty sequence.")
    # The round trip converts tuples, NumPy values and tensors to the values that a saved report would load.
    try:
        encoded = json.dumps(items, default=lambda value: value.tolist())
    except AttributeError as error:
        raise TypeError(
            f"prompts must contain strings, lists or dicts, got {type(error.obj).__name__}. "
            "Pass a file's path without a list."
        ) from error
    return create_rows(json.loads(encoded))


def load_prompt_list(prompts: Any) -> PromptList:
    """Load the rows of a prompt file, or of a sequence of prompts."""
    if not isinstance(prompts, str | os.PathLike):
        return PromptList(to_prompt_rows(prompts) or [], "the prompt list")
    path = Path(prompts)
    rows = read_rows(path)
    kohya_prompts = _parse_kohya_lines(read_text(path)) if path.suffix.lower() == ".txt" else None
    return PromptList(rows, str(path), kohya_prompts)


def read_rows(path: Path) -> list[PromptRow]:
    """Read each prompt, with its image's file name if the format has one."""
    parsers: dict[str, Callable[[str], list[PromptRow]]] = {
        ".txt": _parse_text,
        ".csv": parse_csv,
        ".tsv": parse_tsv,
        ".jsonl": _parse_json_lines,
        ".json": _parse_json,
        ".toml": _parse_toml,
    }
    parser = parsers.get(path.suffix.lower())
    if parser is None:
        raise ValueError(f"The suffix of a prompt file must be one of {', '.join(parsers)}, got {path}.")

    # The parsers receive only text, so the path is added to their errors here.
    text = read_text(path)
    try:
        rows = parser(text)
    except csv.Error as error:
        raise ValueError(f"{path} has unbalanced quotes ({error}). Double a quote inside a quoted prompt.") from error
    except NoPromptFieldError as error:
        raise NoPromptFieldError(f"{path}: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if not rows:
        raise ValueError(f"{path} contains no prompts.")
    return rows


def check_prompt_file_size(name: str | Path, byte_count: int) -> None:
    """Raise ValueError if a file of prompts or labels is larger than MAX_PROMPT_FILE_BYTES."""
    check_limit(name, byte_count, "bytes of prompts or labels", MAX_PROMPT_FILE_BYTES)


def read_text(path: Path) -> str:
    """Read a file in UTF-8, or in the UTF-16 that Excel and PowerShell write."""
    check_prompt_file_size(path, path.stat().st_size)
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    try:
        text = path.read_text(encoding=encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it contains NUL bytes. Save it as UTF-8.")
    # Prompts that were copied from a web page or a chat may include code fences and no-break spaces.
    return _CODE_FENCE.sub("", text).replace("\N{NO-BREAK SPACE}", " ")


def read_embedded_prompts(root: Path | zipfile.Path, names: Sequence[str]) -> list[str | None] | None:
    """Read the prompt in each PNG's `parameters` chunk. Return None if no probed file has one."""
    # Opening every file of a large training set would be slow, so an evenly spaced subset is probed first.
    stride = 1 + len(names) // MAX_PROBED_IMAGES
    if not any(_read_embedded_prompt(root / name) for name in names[::stride]):
        return None
    return [_read_embedded_prompt(root / name) for name in names]


def _read_embedded_prompt(path: Path | zipfile.Path) -> str | None:
    """Parse AUTOMATIC1111's text, or the JSON that Fooocus, SwarmUI and others write."""
    text = read_png_text(path).get("parameters") if get_suffix(path.name) == ".png" else None
    if text is None:
        return None
    if not _JSON_START.match(text):
        return extract_positive_prompt(text)
    try:
        return _find_nested_prompt(json.loads(text))
    except (ValueError, RecursionError):
        return None


def _find_nested_prompt(content: Any) -> str | None:
    """Return the prompt field of a JSON object, or else of the first nested object that has one."""
    if isinstance(content, dict):
        fields = {normalise_key(name): value for name, value in content.items()}
        string_keys = tuple(key for key, value in fields.items() if isinstance(value, str))
        if text_key := find_text_key(string_keys):
            return str(fields[text_key]).strip()
        content = [value for key, value in fields.items() if not is_negative_key(key)]
    if not isinstance(content, list):
        return None
    return next((prompt for prompt in map(_find_nested_prompt, content) if prompt is not None), None)


def _parse_text(text: str) -> list[PromptRow]:
    """Parse one prompt per line, or the tab-separated table that Excel saves as .txt."""
    lines = _split_prompt_lines(text)
    if _is_table(lines):
        return parse_tsv(text)
    prompts = [extract_positive_prompt(line) for line in lines]
    return [PromptRow(None, prompt) for prompt in prompts if prompt]


def _parse_kohya_lines(text: str) -> list[Prompt] | None:
    """Index lines as kohya does: it skips only blank lines and those with # in the first column."""
    if _is_table(_split_prompt_lines(text)):
        return None
    return [extract_positive_prompt(line) for line in text.split("\n") if line.strip() and not line.startswith("#")]


def _split_prompt_lines(text: str) -> list[str]:
    lines = [line.strip() for line in text.split("\n")]
    return [line for line in lines if line and not _COMMENT_LINE.match(line)]


def _is_table(lines: list[str]) -> bool:
    has_header = bool(lines) and is_text_header(lines[0])
    return has_header or 2 * sum("\t" in line for line in lines) > len(lines)


def _parse_toml(text: str) -> list[PromptRow]:
    """Parse kohya's format: defaults under [prompt], and a [[prompt.subset]] table for each prompt."""
    content = tomllib.loads(text)
    try:
        defaults = content["prompt"]
        subsets = defaults.pop("subset")
        records = [defaults | subset for subset in subsets]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError("expected kohya's format, with a [[prompt.subset]] table for each prompt.") from error
    rows = []
    for record in json.loads(json.dumps(records, default=str)):  # TOML has dates, and metadata must be JSON data.
        row = parse_row(record.pop("prompt", ""))
        rows.append(row._replace(metadata=record))
    return rows


def _parse_json_lines(text: str) -> list[PromptRow]:
    rows: list[PromptRow] = []
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            rows.append(parse_row(json.loads(line)))
        except ValueError as error:
            # If the first row has no prompt, the file contains other data. If a later row has none, it is malformed.
            if isinstance(error, NoPromptFieldError) and not rows:
                raise NoPromptFieldError(f"line {line_number}: {error}") from error
            raise ValueError(f"line {line_number}: {error}") from error
    return rows


def _parse_json(text: str) -> list[PromptRow]:
    content = json.loads(text)
    if isinstance(content, list):
        return [parse_row(record) for record in content]
    if not isinstance(content, dict):
        raise ValueError(
            "expected a list of prompts, COCO captions, or a mapping from file name to prompt, "
            f"got {type(content).__name__}."
        )
    if "annotations" in content:
        return _parse_coco_captions(content)
    if list_key := _find_prompt_list_key(content):
        return [parse_row(record) for record in content[list_key]]
    return [parse_row(record)._replace(file_name=file_name) for file_name, record in content.items()]


def _find_prompt_list_key(content: dict[str, Any]) -> str | None:
    """Return "prompts" or the key of the only list, unless it names an image. Other keys may be metadata."""
    list_keys = [key for key, value in content.items() if isinstance(value, list)]
    if "prompts" in list_keys:
        return "prompts"
    if len(list_keys) != 1 or list_keys[0].isdecimal() or is_image_name(list_keys[0]):
        return None
    return list_keys[0]


def _parse_coco_captions(content: dict[str, Any]) -> list[PromptRow]:
    """Return the first of each image's five captions, as the CSED paper does."""
    first_captions: dict[Any, str] = {}
    try:
        file_names = {image["id"]: image["file_name"] for image in content.get("images", [])}
        for annotation in content["annotations"]:
            caption = annotation["caption"] or ""
            first_captions.setdefault(annotation["image_id"], caption.strip())
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"expected COCO annotations with image_id and caption, got {error!r}.") from error
    # Without a file name, the image id is matched against the number in an image's name.
    return [PromptRow(file_names.get(image_id, str(image_id)), caption) for image_id, caption in first_captions.items()]
