"""Parse one row of a prompt file in any format: separate its prompt, file name and metadata."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ganeval.samples import Prompt, Sample

# These field names are in order of precedence.
TEXT_KEYS = ("prompt", "prompts", "text", "caption", "captions")
FALLBACK_KEYS = ("description", "label", "class")
PROMPT_KEYS = (*TEXT_KEYS, *FALLBACK_KEYS)
FILE_KEYS = ("file_name", "filename", "file", "image", "image_path", "file_path", "image_name", "path")
GENEVAL_KEYS = ("prompt", "include", "exclude")

# The last noun of a compound name determines its meaning, so prompt_id is an id. Only these words may follow "prompt".
_TEXT_QUALIFIERS = frozenset(
    {*TEXT_KEYS, "txt", "str", "string", "content", "description", "en", "eng", "english", "positive", "pos", "raw"}
    | {"full", "long", "short", "clean", "cleaned", "original", "final", "input", "used", "v"}
)
_NEGATIVE_WORDS = frozenset({"negative", "neg", "uncond", "unconditional"})
# Before the noun, any word is accepted except these: revised_prompt is a prompt, and has_caption is not.
_NON_PROMPT_MODIFIERS = _NEGATIVE_WORDS | {"system", "ocr", "has", "is", "use", "n", "num", "no", "id", "enhance"}

# AUTOMATIC1111's "prompts from file" script has lines such as: --prompt "a dog" --steps 20
_PROMPT_OPTION = re.compile(r"""(?:^|\s)--prompt[ =]+(?:"(?P<double>[^"]*)"|'(?P<single>[^']*)'|(?P<unquoted>.*))""")
_MIDJOURNEY_COMMAND = re.compile(r"^/imagine\s+(?:prompt\s*:?)?", re.IGNORECASE)
_OPTION_START = re.compile(
    r"""
      (?:^|\s) --[a-z]\w* (?=\s|=|$)      # kohya's --n and --w, and Midjourney's --no and --ar
    | \s—(?:ar|no|v) \s                   # The same options, after an editor has joined the dashes
    | \bnegative[ _]prompt \s*:           # AUTOMATIC1111's negative prompt
    | ^Steps:\ \d+,                       # AUTOMATIC1111's settings
    """,
    re.VERBOSE | re.MULTILINE | re.IGNORECASE,
)


class NoPromptFieldError(ValueError):
    """A well-formed file or row has no unambiguous prompt field."""


class PromptRow(NamedTuple):
    file_name: str | None  # The image that the prompt belongs to, or None if the row does not specify it.
    prompt: Prompt
    # The other fields, under their names in the file. A read-only default could not be pickled with its source.
    metadata: Mapping[str, Any] = {}

    def create_sample(self, index: int) -> Sample:
        return Sample(index, self.prompt, metadata=dict(self.metadata))


EMPTY_ROW = PromptRow(None, None)


class PromptList(NamedTuple):
    rows: list[PromptRow]
    origin: str  # The file's path or a description, for error messages.
    kohya_prompts: list[Prompt] | None = None  # A .txt file's prompts as kohya indexes them. It skips different lines.


def create_rows(prompts: Iterable[Prompt] | None) -> list[PromptRow] | None:
    """Wrap prompts that have neither file names nor metadata. None stays None."""
    return None if prompts is None else [PromptRow(None, prompt) for prompt in prompts]


def list_prompts(rows: Iterable[PromptRow] | None) -> list[Prompt] | None:
    return None if rows is None else [row.prompt for row in rows]


def merge_rows(rows: Sequence[PromptRow]) -> PromptRow:
    """Merge rows with one prompt, any of which may be an image's. Only the metadata on which all agree is kept."""
    metadata = dict(rows[0].metadata)
    for row in rows[1:]:
        metadata = {name: value for name, value in metadata.items() if row.metadata.get(name) == value}
    return rows[0]._replace(metadata=metadata)


def parse_row(record: Any) -> PromptRow:
    """Parse a prompt (a string or a list), or a dict of named fields."""
    if isinstance(record, str | list):
        return PromptRow(None, _parse_prompt_value("prompt", record))
    if not isinstance(record, dict):
        raise ValueError(f"a row must be a string, a list or an object, got {record!r}.")

    fields = {normalise_key(name): value for name, value in record.items()}
    file_key = next((key for key in FILE_KEYS if fields.get(key)), None)
    file_name = str(fields[file_key]).strip() if file_key else None

    # A GenEval row lists the expected objects beside the text, so the prompt keeps those fields.
    if isinstance(fields.get("include"), list):
        prompt = {key: fields[key] for key in GENEVAL_KEYS if key in fields}
        return PromptRow(file_name, prompt, _select_metadata(record, (file_key, *GENEVAL_KEYS)))

    fallback_key = next((key for key in FALLBACK_KEYS if key in fields), None)
    prompt_key = find_text_key(tuple(fields)) or fallback_key
    if prompt_key is None:
        raise NoPromptFieldError(f"expected a field named one of {', '.join(PROMPT_KEYS)}, got {list(record)}.")
    prompt = _parse_prompt_value(prompt_key, fields[prompt_key])
    return PromptRow(file_name, prompt, _select_metadata(record, (file_key, prompt_key)))


def _select_metadata(record: dict[str, Any], used_keys: tuple[str | None, ...]) -> dict[str, Any]:
    """Return the other named fields. An empty file_name is omitted too, since written rows have their own."""
    omitted_keys = (*used_keys, "file_name", "")
    return {name: value for name, value in record.items() if normalise_key(name) not in omitted_keys}


def extract_positive_prompt(text: str) -> str:
    """Remove the negative prompt and the options that trainers and front ends write around a prompt."""
    text = text.strip()
    if option := _PROMPT_OPTION.search(text):
        text = option["double"] or option["single"] or option["unquoted"] or ""
    text = _MIDJOURNEY_COMMAND.sub("", text)
    return _OPTION_START.split(text, maxsplit=1)[0].strip()


@lru_cache(maxsize=4096)  # Every row of a file has the same keys.
def normalise_key(name: str) -> str:
    """Convert a field name to snake case: "File Name", "file-name" and "fileName" all become "file_name"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", " ", name).lower().split()
    return "_".join(words)


def is_negative_key(key: str) -> bool:
    return not _NEGATIVE_WORDS.isdisjoint(_split_key(key))


def is_text_key(key: str, *, allow_any_modifier: bool = True) -> bool:
    """Return whether a field contains prompt text: prompt, prompt_text or revised_prompt, but not prompt_id."""
    words = _split_key(key)
    noun_index = next((index for index, word in enumerate(words) if word in TEXT_KEYS), None)
    if noun_index is None or not _NON_PROMPT_MODIFIERS.isdisjoint(words):
        return False
    return _TEXT_QUALIFIERS.issuperset(words[noun_index:] if allow_any_modifier else words)


@lru_cache(maxsize=256)  # Every row of a file has the same keys.
def find_text_key(keys: tuple[str, ...]) -> str | None:
    """Return the key of the prompt text. Simple names take precedence over compound names, and a tie is an error."""
    for noun in TEXT_KEYS:
        if noun in keys:
            return noun
    text_keys = [key for key in keys if is_text_key(key)]
    for noun in TEXT_KEYS:
        candidates = [key for key in text_keys if noun in _split_key(key)]
        preferred_candidates = [key for key in candidates if is_text_key(key, allow_any_modifier=False)]
        candidates = preferred_candidates or candidates
        if len(candidates) > 1:
            raise NoPromptFieldError(
                f"the prompt could be in {candidates[0]!r} or {candidates[1]!r}. Rename one to 'prompt'."
            )
        if candidates:
            return candidates[0]
    return None


def _split_key(key: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", key)


def _parse_prompt_value(key: str, value: Any) -> Prompt:
    # Several captions are alternatives, so the first is sufficient. Any other list is one structured prompt.
    if isinstance(value, list) and "caption" in key:
        value = value[0] if value else ""
    if value is None or isinstance(value, list | dict):
        return value
    return extract_positive_prompt(str(value))
