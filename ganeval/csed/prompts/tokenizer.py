"""Split a prompt into tokens, without the markup that describes no image content, and check that it is English."""

import re
import unicodedata
from typing import NamedTuple

from ganeval.csed.taxonomy.morphology import FUNCTION_WORDS, WORD_LISTS, analyse_word
from ganeval.csed.taxonomy.wordnet import WordNet

PUNCTUATION = (",", ".")  # All punctuation is normalised to a clause boundary or a sentence boundary.
MIN_FOREIGN_FRACTION = 0.4  # From this fraction of foreign or unknown words, a prompt may be classed as not English.
# These two thresholds were tuned on DrawBench's misspelt prompts.
MIN_MISSPELT_COUNT = 4
MIN_MISSPELT_FRACTION = 0.3

_MARKUP_PATTERN = re.compile(
    r"""<[a-z]+:[^<>]{0,200}>                               # <lora:name:0.7>
      | \([^():]{0,200}:\s*(?:-[\d.]+|0(?:\.0*)?)\s*\)      # a weight of 0 or less: (dog:0), (dog:-1)
      | negative\ prompt:.*                                 # AUTOMATIC1111's negative prompt
      | depth\ of\ field                                    # "field" is not an object here
      | --(?!no\b)[a-z]+(?:\ [\d:.]+)?                      # --ar 16:9
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
# Quoted text is to be rendered as text, so its words are not objects.
_QUOTATION_PATTERN = re.compile(r""""[^"]{0,200}"|“[^”]{0,200}”|(?<!\w)['‘][^'’]{1,200}['’](?!\w)""")
_WEIGHT_PATTERN = re.compile(r"::?\s*-?\d+(?:\.\d+)?")  # As in (dog:1.2) and dog::2.
_TOKEN_PATTERN = re.compile(
    r"""\d+(?:,\d{3})*(?:\.\d+)?                # 1,000.5
      | [^\W\d_][^\W_]*(?:['’][^\W\d_]+)?       # dog, dog's, don't
      | ['’](?=\ )                              # the apostrophe of "dogs' bowls"
      | [,;:|.!?\n&+]                           # punctuation
      | (?<=\w)-(?=\w)                          # the hyphen of "blue-eyed"
    """,
    re.VERBOSE,
)
_SYMBOL_REPLACEMENTS = {"&": "and", "+": "and", "!": ".", "?": ".", "\n": ",", ";": ",", ":": ",", "|": ","}


class Token(NamedTuple):
    """A word, a numeral or a punctuation mark."""

    text: str  # Case-folded. Punctuation is "," or ".", and a possessive is "'s".
    end_offset: int  # The character offset of its end in the prompt.
    is_capitalised: bool = False
    is_hyphenated: bool = False  # Whether a hyphen joins it to the next token.


def _replace_with_comma(match: re.Match[str]) -> str:
    """Pad with spaces, which preserves the character offsets."""
    return ",".ljust(len(match[0]))


def _blank_markup(prompt: str) -> str:
    text = _MARKUP_PATTERN.sub(_replace_with_comma, prompt)
    return _WEIGHT_PATTERN.sub(lambda match: " " * len(match[0]), text)


def extract_plain_text(prompt: str, encoded_length: int | None = None) -> str:
    """Return the first `encoded_length` characters on one line, with their quotations but without markup."""
    text = re.sub(r"[()\[\]{}]", "", _blank_markup(prompt)[:encoded_length])
    clauses = (" ".join(clause.split()) for clause in re.split(r"[,\n]", text))
    return ", ".join(clause for clause in clauses if clause).strip(" .")


def tokenise_prompt(prompt: str) -> list[Token]:
    text = _QUOTATION_PATTERN.sub(_replace_with_comma, _blank_markup(prompt))

    # Capitalisation indicates a proper name only if some words are in lower case.
    has_lower_case_words = any(word.islower() for word in text.split())

    tokens: list[Token] = []
    for match in _TOKEN_PATTERN.finditer(text):
        surface_form = match[0]
        word = unicodedata.normalize("NFKC", surface_form).casefold().replace("’", "'")
        if word == "-":
            if tokens:
                tokens[-1] = tokens[-1]._replace(is_hyphenated=True)
            continue
        if tokens and tokens[-1].is_hyphenated and tokens[-1].text in WORD_LISTS["negations"]:
            word = f"{tokens.pop().text}-{word}"  # "No-nonsense" is one token, and not a negation.
        if word == "+" and text[match.start() - 1 : match.start()].isdecimal():  # "3+ dogs"
            tokens += [Token("or", match.end()), Token("more", match.end())]
            continue
        is_capitalised = has_lower_case_words and surface_form[0].isupper()
        for part in _split_contraction(word):
            if part:
                tokens.append(Token(_SYMBOL_REPLACEMENTS.get(part, part), match.end(), is_capitalised))
    return tokens


def _split_contraction(word: str) -> list[str]:
    """Keep only negations and possessives: every "n't" becomes "does not", and "they're" becomes "they"."""
    stem, apostrophe, suffix = word.partition("'")
    if suffix == "t":
        return ["does", "not"]
    if apostrophe and suffix in ("s", ""):
        return [stem, "'s"]
    return [stem]


def is_heavily_misspelt(tokens: list[Token], wordnet: WordNet) -> bool:
    """Return whether a sentence has so many unknown words that its known words may also be misspellings.

    A list of tags is exempt, because it has few function words.
    """
    words = [token.text for token in tokens if token.text.isalpha() and not token.is_capitalised]
    function_word_count = sum(word in FUNCTION_WORDS for word in words)
    if function_word_count < MIN_MISSPELT_COUNT:
        return False
    unknown_count = sum(_is_unknown_word(word, wordnet) for word in words)
    return unknown_count >= max(MIN_MISSPELT_COUNT, MIN_MISSPELT_FRACTION * len(words))


def is_english(tokens: list[Token], wordnet: WordNet) -> bool:
    """Return whether the tokens are English. French "car" and German "man" must not be parsed as English nouns."""
    words = [token.text for token in tokens if token.text.isalpha()]
    foreign_words = WORD_LISTS["foreign_function_words"]

    # Function words are usually sufficient. "A" is excluded, because many languages have it.
    foreign_count = sum(word in foreign_words for word in words)
    english_count = sum(word in FUNCTION_WORDS and word != "a" for word in words)
    if foreign_count <= english_count:
        return True

    # An English prompt may contain a name such as "Rio de Janeiro", so the content words are also considered.
    non_english_count = sum(word in foreign_words or _is_unknown_word(word, wordnet) for word in words)
    return non_english_count < MIN_FOREIGN_FRACTION * len(words)


def _is_unknown_word(word: str, wordnet: WordNet) -> bool:
    return word not in FUNCTION_WORDS and not analyse_word(word, wordnet).is_known
