"""Remove absolute paths, bulky metadata and the pixels of real images from reports, which are often shared."""

import itertools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

from ganeval.results import Picture

# A metadata file may contain embeddings or encoded images, which would dominate a report's size.
MAX_METADATA_COLUMNS = 100
MAX_METADATA_TEXT_LENGTH = 2000
MAX_METADATA_JSON_LENGTH = 500  # Of a list or an object.

_PATH_ROOT = r"(?:[A-Za-z]:)?[/\\]"
# A quoted path may contain spaces. An unquoted one must start a word, which excludes tags, relative paths and URLs.
_QUOTED_PATH = rf"""(?<=['"`“]){_PATH_ROOT}[^'"`”\n]+(?=['"`”])"""
_UNQUOTED_PATH = rf"""(?<![^\s(\[=]){_PATH_ROOT}[^\s'"]+"""
_ABSOLUTE_PATH = re.compile(f"{_QUOTED_PATH}|{_UNQUOTED_PATH}")


def shorten_path(path: str) -> str:
    """Return the last two components of an absolute path, and any other string unchanged."""
    if not re.match(_PATH_ROOT, path):
        return path
    components = PureWindowsPath(path).parts[1:]  # PureWindowsPath splits at both separators.
    return "/".join(components[-2:]) or path


def shorten_paths_in_text(text: str) -> str:
    """Apply `shorten_path` to each absolute path in a message."""
    return _ABSOLUTE_PATH.sub(lambda match: shorten_path(match[0]), text)


def shorten_paths_in_json(value: Any, shorten_string: Callable[[str], str] = shorten_path) -> Any:
    """Apply `shorten_string` to each string in a JSON value."""
    if isinstance(value, str):
        return shorten_string(value)
    if isinstance(value, list):
        return [shorten_paths_in_json(item, shorten_string) for item in value]
    if isinstance(value, dict):
        return {key: shorten_paths_in_json(item, shorten_string) for key, item in value.items()}
    return value


def shorten_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a sample's metadata to JSON data of bounded size, without absolute paths."""
    columns = itertools.islice(metadata.items(), MAX_METADATA_COLUMNS)
    return {str(name): _shorten_metadata_value(value) for name, value in columns}


def _shorten_metadata_value(value: Any) -> Any:
    # A custom source's values may be arrays, paths or dates.
    encoded = json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item))
    value = json.loads(encoded, parse_constant=lambda _: None)  # NaN and infinity are not JSON.
    if isinstance(value, list | dict) and len(encoded) > MAX_METADATA_JSON_LENGTH:
        return f"[{len(value):,} items omitted]"
    return shorten_paths_in_json(value, _shorten_metadata_text)


def _shorten_metadata_text(text: str) -> str:
    if len(text) > MAX_METADATA_TEXT_LENGTH:
        text = text[: MAX_METADATA_TEXT_LENGTH - 1] + "…"
    return shorten_paths_in_text(shorten_path(text))


def shorten_paths_in_picture(picture: Picture) -> Picture:
    caption = shorten_paths_in_text(shorten_path(picture.caption))
    return replace(picture, caption=caption, real_name=picture.real_name and shorten_path(picture.real_name))


def allows_references(include_real_images: bool | None) -> bool:
    """Whether inputs and targets are kept. Passing them to a source requests them, so None keeps them."""
    return include_real_images is None or bool(include_real_images)


def remove_real_pixels(picture: Picture) -> Picture:
    return picture if picture.real_name is None else replace(picture, preview=None)
