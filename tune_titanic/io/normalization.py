"""Normalization of column names, missing-value markers and number formats."""

import re
import unicodedata
from typing import Literal, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

DecimalMark: TypeAlias = Literal[".", ","]

MISSING_MARKERS = frozenset(["?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "NaT", r"\N", ".."])
MISSING_TOKENS = frozenset(
    {mark.lower() for mark in MISSING_MARKERS}
    | {"-", "--", "\u2013", "\u2014", ".", "none", "missing", "unknown", "n.a.", "inf", "-inf", "infinity", "-infinity"}
    | {"...", "\u2026", "---", ":", "n.a", "n.d.", "n/d", "k.a.", "(na)", "not available", "not applicable"}
    | {"#spill!", "#calc!", "#wert!", "#n/d", "#n/b"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "#nv"}
)
"""The lower-case tokens that denote a missing value in a numeric or date column."""
WHITESPACE = " \t\r\n\xa0\u200b\u202f\u3000\ufeff\x1a"
_MISSING_TOKEN_ARRAY = pa.array(sorted(MISSING_TOKENS))
_TUPLE_PUNCTUATION = re.compile(r"^\('?|'?, '?|'?\)$")
_NUMBER_PATTERNS: dict[DecimalMark, str] = {
    ".": r"^[+-]?((\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?|\.\d+)(e[+-]?\d+)?$",
    ",": r"^[+-]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)(e[+-]?\d+)?$",
}
_NUMBER_REWRITES = (
    (r"\x{2212}", "-"),
    (r" *[\p{Sc}%] *|^'", ""),
    (r"[ '\x{2019}](\d{3})", r"\1"),
    (r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2"),
    ("^true$", "1"),
    ("^false$", "0"),
)


def normalize_name(name: str) -> str:
    """Return the canonical form of `name`, equal for `Age`, `age ` and `# age`, or `('age', 'max')` and `age max`."""
    if name.startswith("(") and name.endswith(")"):
        name = _TUPLE_PUNCTUATION.sub(" ", name)
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removeprefix("# ")


def mask_strings(text: pa.Array, is_masked: pa.Array) -> pa.Array:
    """Return `text` with null where `is_masked` is true.

    With a null scalar, `if_else` in older versions of pyarrow corrupts a sliced string array, so copy `text` first.
    """
    return pc.if_else(is_masked, pa.scalar(None, text.type), pa.concat_arrays([text]))


def is_missing_token(text: pa.Array) -> pa.Array:
    return pc.is_in(pc.utf8_lower(text), _MISSING_TOKEN_ARRAY)


def normalize_number_text(text: pa.Array) -> pa.Array:
    """Return `text` in lower case with a leading minus sign, without currency signs, `%` or grouping spaces."""
    text = pc.utf8_lower(pc.utf8_normalize(text, "NFKC"))
    for pattern, replacement in _NUMBER_REWRITES:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def infer_decimal_mark(normalized_text: pa.Array) -> DecimalMark | None:
    """Return the decimal mark that most unambiguous cells of `normalized_text` have, or None on a tie."""
    matches_point, matches_comma = (
        pc.match_substring_regex(normalized_text, pattern) for pattern in _NUMBER_PATTERNS.values()
    )
    balance = pc.and_not(matches_point, matches_comma).true_count - pc.and_not(matches_comma, matches_point).true_count
    return None if balance == 0 else "." if balance > 0 else ","


def parse_normalized_numbers(normalized_text: pa.Array, mark: DecimalMark) -> pa.Array:
    """Parse `normalized_text` as float64. A cell that is not a number with the decimal mark `mark` becomes null."""
    digits = pc.replace_substring(pc.replace_substring(normalized_text, "." if mark == "," else ",", ""), ",", ".")
    is_parsable = pc.match_substring_regex(normalized_text, _NUMBER_PATTERNS[mark])
    return pc.if_else(is_parsable, digits, pa.scalar(None, pa.string())).cast(pa.float64())
