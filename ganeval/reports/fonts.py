"""Measure, wrap and draw text in any script, using Matplotlib's DejaVu Sans with the system's fonts as fallbacks."""

import functools
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from itertools import groupby

from PIL import Image, ImageDraw, ImageFont
from PIL.ImageFont import FreeTypeFont

from ganeval.reports.text import format_cell

FONT_SIZE = 23
MAX_TEXT_LENGTH = 2000  # More characters than a card can show.
EMOJI_BITMAP_SIZE = 109  # The only size in which Noto Color Emoji loads.
# The default font is used for Latin, Greek, Cyrillic and common symbols, and a fallback font for everything else.
FALLBACK_CHARACTER = re.compile(r"[^\u0000-\u04ff\u1e00-\u1eff\u2010-\u203a\u2190-\u22ff]")
FALLBACK_SEGMENT = re.compile(rf"((?:{FALLBACK_CHARACTER.pattern}| )+)")


def measure_text_width(text: str) -> float:
    return sum(map(_measure_character_width, text))


def wrap_text(text: str, width: float, max_lines: int = 1) -> list[str]:
    """Split text into lines of at most `width` pixels, at spaces if possible. An ellipsis marks truncation."""
    remainder = _replace_missing_glyphs(format_cell(text, MAX_TEXT_LENGTH))
    lines: list[str] = []
    while measure_text_width(remainder) > width:
        if len(lines) + 1 == max_lines:
            end = _count_fitting_characters(remainder, width - measure_text_width("…"))
            return [*lines, remainder[:end].rstrip() + "…"]
        end = _count_fitting_characters(remainder, width)
        space_index = remainder.rfind(" ", 1, end + 1)
        if space_index > 0:
            end = space_index
        lines.append(remainder[:end])
        remainder = remainder[end:].lstrip()
    return [*lines, remainder] if remainder else lines


def draw_text_line(image: Image.Image, left: float, top: float, text: str, colour: str) -> None:
    """Draw one line, which must come from `wrap_text` unless the default font covers it."""
    draw = ImageDraw.Draw(image)
    for font, run in _split_into_font_runs(text):
        width = font.getlength(run)
        if font.size == FONT_SIZE:
            is_fallback = font is not _load_default_font()
            draw.text((left, top + FONT_SIZE), run, colour, font, anchor="ls", embedded_color=is_fallback)
        elif width:  # A bitmap font is drawn at its native size and then downscaled.
            bitmap = Image.new("RGB", (round(width), round(1.2 * font.size)), "white")
            ImageDraw.Draw(bitmap).text((0, 0), run, colour, font, embedded_color=True)
            bitmap.thumbnail((bitmap.width, round(1.2 * FONT_SIZE)))
            image.paste(bitmap, (round(left), round(top)))
        left += width * FONT_SIZE / font.size


def _count_fitting_characters(text: str, width: float) -> int:
    """Return the length of the longest prefix that fits `width`, but at least 1."""
    prefix_width = 0.0
    for index, character in enumerate(text):
        prefix_width += _measure_character_width(character)
        if prefix_width > width:
            return max(1, index)
    return len(text)


@functools.lru_cache(2**12)
def _measure_character_width(character: str) -> float:
    if unicodedata.category(character) == "Mn":  # A combining mark has no advance width.
        return 0
    font = _select_font(character)
    return font.getlength(character) * FONT_SIZE / font.size


def _replace_missing_glyphs(text: str) -> str:
    """Replace each symbol that no font has by its Unicode name, and each run of such letters by an ellipsis."""

    def replace_character(match: re.Match[str]) -> str:
        character = match[0]
        if _find_fallback_font(character):
            return character
        is_symbol = unicodedata.category(character) == "So"
        return f"[{unicodedata.name(character, 'symbol').lower()}]" if is_symbol else "…"

    text = text.replace("\ufe0f", "")  # The emoji variation selector has no glyph.
    return re.sub("…+", "…", FALLBACK_CHARACTER.sub(replace_character, text))


def _split_into_font_runs(text: str) -> Iterator[tuple[FreeTypeFont, str]]:
    """Yield runs that are each drawn in one call, so that their letters are shaped together.

    Spaces stay inside a run, which preserves the word order of right-to-left scripts.
    """
    segments = FALLBACK_SEGMENT.split(text) if FALLBACK_CHARACTER.search(text) else [text]
    for segment in filter(None, segments):
        segment_font = _select_font(segment.lstrip(" ")[:1])
        if segment_font is _load_default_font():
            yield segment_font, segment
            continue
        for font, characters in groupby(segment, functools.partial(_select_font_in_segment, segment_font)):
            yield font, "".join(characters)


def _select_font(character: str) -> FreeTypeFont:
    fallback_font = _find_fallback_font(character) if FALLBACK_CHARACTER.match(character) else None
    return fallback_font or _load_default_font()


def _select_font_in_segment(segment_font: FreeTypeFont, character: str) -> FreeTypeFont:
    if ord(character) in _load_code_points(str(segment_font.path)):
        return segment_font
    return _find_fallback_font(character) or _load_default_font()


@functools.cache
def _load_default_font() -> FreeTypeFont:
    path = files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(str(path), FONT_SIZE, layout_engine=ImageFont.Layout.BASIC)


@functools.lru_cache(2**12)
def _find_fallback_font(character: str) -> FreeTypeFont | None:
    for path in _list_system_fonts():
        if ord(character) in _load_code_points(path) and (font := _load_font(path)):
            return font
    return None


@functools.cache
def _list_system_fonts() -> list[str]:
    """List the paths of the system's fonts, regular sans-serif ones first."""
    from matplotlib.font_manager import findSystemFonts

    def get_sort_key(path: str) -> tuple[bool, bool, str]:
        is_styled = bool(re.search("bold|italic|oblique|mono", path.lower()))
        is_sans_serif = bool(re.search("sans|emoji", path.lower()))
        return is_styled, not is_sans_serif, path

    return sorted(findSystemFonts(), key=get_sort_key)


@functools.cache
def _load_code_points(path: str) -> frozenset[int]:
    from fontTools.ttLib import TTFont, TTLibError

    with suppress(OSError, TTLibError, KeyError), TTFont(path, fontNumber=0, lazy=True) as font:
        return frozenset(font.getBestCmap() or ())
    return frozenset()


@functools.cache
def _load_font(path: str) -> FreeTypeFont | None:
    for size in (FONT_SIZE, EMOJI_BITMAP_SIZE):
        with suppress(OSError):
            return ImageFont.truetype(path, size)
    return None
