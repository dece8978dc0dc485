"""Parse prompts in CSV and TSV files, whose delimiter is unknown and whose header may follow a title."""

import csv
import io
import re
from collections import Counter
from typing import Any, NamedTuple

from ganeval.sources.file_listing import check_limit
from ganeval.sources.prompt_rows import (
    FALLBACK_KEYS,
    FILE_KEYS,
    PROMPT_KEYS,
    TEXT_KEYS,
    NoPromptFieldError,
    PromptRow,
    is_text_key,
    normalise_key,
    parse_row,
)

DELIMITERS = "\t;,|"
MAX_HEADER_LINE_NUMBER = 20
MAX_TITLE_DISTANCE = 3  # A header is at most this many lines below its title.


class _Header(NamedTuple):
    columns: list[str]  # The names after `normalise_key`.
    field_names: list[str]  # The names as they are written, made unique.
    delimiter: str
    line_number: int  # It is 1-based.


def parse_csv(text: str, quoting: Any = csv.QUOTE_MINIMAL) -> list[PromptRow]:
    lines = text.split("\n")
    header = _find_header([line[: csv.field_size_limit()] for line in lines[:MAX_HEADER_LINE_NUMBER]])

    known_columns = [column for column in header.columns if column in FALLBACK_KEYS + FILE_KEYS or is_text_key(column)]
    if len(known_columns) != len(set(known_columns)):
        raise ValueError(f"the header names a column twice: {header.columns}.")

    body = "\n".join(lines[header.line_number :])
    try:
        return _parse_body(body, header, quoting)
    except csv.Error:
        _check_cell_lengths(body, header)
        raise


def parse_tsv(text: str) -> list[PromptRow]:
    try:
        return parse_csv(text)
    except csv.Error:  # Published TSV files treat quotes as ordinary characters.
        return parse_csv(text, csv.QUOTE_NONE)


def is_text_header(cell: str) -> bool:
    """Return whether a cell can only be the name of a prompt column, as prompt_text is. "long text" may be a prompt."""
    key = normalise_key(cell)
    is_compound_identifier = len(cell.split()) == 1 and re.fullmatch(r"[a-z]+(?:_[a-z]+)+", key) is not None
    return key in TEXT_KEYS or (is_compound_identifier and is_text_key(key, allow_any_modifier=False))


def _find_header(lines: list[str]) -> _Header:
    """Find the first line in which one of DELIMITERS separates a prompt column."""
    for line_number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS:
            cells = _split_line(line, delimiter)
            if not _has_prompt_column(cells):
                continue
            if len(cells) > 1 or _is_single_column_header(line, following_lines=lines[line_number:]):
                columns = [normalise_key(cell) for cell in cells]
                return _Header(columns, _number_repeated_names(cells), delimiter, line_number)
    raise NoPromptFieldError(
        f"there is no header with a column named one of {', '.join(PROMPT_KEYS)}. "
        "For one prompt per line without a header, use a .txt file without tabs."
    )


def _number_repeated_names(cells: list[str]) -> list[str]:
    """Rename the second "tag" to "tag.1", as pandas does."""
    names = []
    counts: Counter[str] = Counter()
    for name in map(str.strip, cells):
        names.append(f"{name}.{counts[name]}" if name and counts[name] else name)
        counts[name] += 1
    return names


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _has_prompt_column(cells: list[str]) -> bool:
    if any(is_text_header(cell) or normalise_key(cell) in FALLBACK_KEYS for cell in cells):
        return True
    for cell in cells:
        key = normalise_key(cell)
        is_numbered = key.rstrip("0123456789_") in TEXT_KEYS  # "prompt 1" may be a prompt.
        # With spaces, an unknown modifier suggests a title, such as "My prompts, spring".
        if len(cells) > 1 and not is_numbered and is_text_key(key, allow_any_modifier=" " not in cell):
            return True
    return False


def _is_single_column_header(line: str, following_lines: list[str]) -> bool:
    """Return whether a line such as "Prompts" is the header, as opposed to a title above the header."""
    if any(delimiter in line for delimiter in DELIMITERS):
        return False
    return not any(map(_has_text_header, following_lines[:MAX_TITLE_DISTANCE]))


def _has_text_header(line: str) -> bool:
    for delimiter in DELIMITERS:
        cells = _split_line(line, delimiter)
        is_prose = delimiter == "," and ", " in line and len(cells[0].split()) > 1  # As in "a poster, text, logo".
        if not is_prose and any(map(is_text_header, cells)):
            return True
    return False


def _parse_body(body: str, header: _Header, quoting: Any) -> list[PromptRow]:
    reader = csv.reader(
        io.StringIO(body), delimiter=header.delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    column_count = len(header.columns)
    rows = []
    for cells in reader:
        is_repeated_header = [normalise_key(cell) for cell in cells] == header.columns  # Concatenated files have these.
        if _are_blank(cells) or is_repeated_header:
            continue
        if not _are_blank(cells[column_count:]):
            raise ValueError(
                f"line {header.line_number + reader.line_num} has {len(cells)} cells, but the header has "
                f"{column_count}. Put quotes around a prompt that contains {header.delimiter!r}."
            )

        # The last columns of a short row are empty.
        record = dict.fromkeys(header.field_names, "")
        record.update(zip(header.field_names, map(str.strip, cells), strict=False))
        rows.append(parse_row(record))
    return rows


def _check_cell_lengths(body: str, header: _Header) -> None:
    """Report an oversized cell. The csv module's error omits the length, and its process-wide limit must not change."""
    max_length = csv.field_size_limit()
    for cell in re.finditer(rf'(?:"[^"]*")+|[^{re.escape(header.delimiter)}\n]+', body):
        length = len(cell[0].strip('"'))
        if length > max_length:  # Counting the lines for every cell would take quadratic time.
            line_number = header.line_number + 1 + body.count("\n", 0, cell.start())
            check_limit(f"a cell in line {line_number}", length, "characters", max_length)


def _are_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)
