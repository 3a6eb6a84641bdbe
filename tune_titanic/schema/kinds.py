"""Detection of a column's kind from a sample of its non-null cells."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tune_titanic.io.columns import is_temporal
from tune_titanic.schema.column_names import ID_NAME, NAME_OR_ADDRESS, PERSON_NAME, split_name
from tune_titanic.schema.dates import is_date_column
from tune_titanic.schema.numbers import DecimalMark, Numbers, parse_numbers
from tune_titanic.schema.schema import ColumnKind
from tune_titanic.schema.times import is_time_column
from tune_titanic.schema.units import detect_unit

_MAX_CATEGORY_NUMBERS = 10
"""A column with words and at most this many distinct numbers is only categorical."""
_MAX_WORD_FRACTION = 0.05
_MAX_STATUS_WORDS = 3
"""This many distinct words, such as `refused` or `pending`, may fill any fraction of a numeric or date column."""
_MIN_TEXTS, _MIN_WORDS, _MIN_WORDS_IN_NAMES = 50, 4, 10
_SAMPLE_CHARACTERS = 1000
_CODE = r"(?i)^([a-z]{1,3}-?\d[\d.]*[a-z]?|\d+-?[a-z]{1,2}\d*)$"
_MAX_EXACT_INTEGER = 2**53


def detect_kind(name: str, sample: pa.Array, decimal_mark: DecimalMark | None) -> tuple[ColumnKind, bool]:
    """Return the column's kind, and whether it may have a second value (see `Column.mixed`)."""
    if is_temporal(sample.type):
        return "time" if pa.types.is_duration(sample.type) else "date", False
    if not pa.types.is_string(sample.type):
        return ("date", False) if is_date_column(name, sample) else detect_number_kind(name, sample, decimal_mark)
    prefixes = pc.utf8_slice_codeunits(sample, 0, _SAMPLE_CHARACTERS)
    without_words = _remove_status_words(prefixes)
    if is_date_column(name, without_words):
        return "date", True
    if is_time_column(without_words):
        return "time", True
    return detect_number_kind(name, sample, decimal_mark)


def detect_number_kind(name: str, sample: pa.Array, decimal_mark: DecimalMark | None) -> tuple[ColumnKind, bool]:
    """Return what `detect_kind` does, for a `sample` that holds no dates or times."""
    is_string = pa.types.is_string(sample.type)
    if is_string and _is_prose(name, sample):
        return "text", False
    numbers, words = parse_numbers(name, sample, decimal_mark or ".")
    if len(words) and (unit := detect_unit(sample, decimal_mark or ".")):
        numbers, words = parse_numbers(name, sample, decimal_mark or ".", unit=unit)
    numbers = numbers[~np.isnan(numbers)]
    distinct, distinct_words = np.unique(numbers), words.unique()
    if (
        (ID_NAME.search(name) and not (distinct % 1).any())
        or _are_long_codes(sample, distinct)
        or (is_string and _are_padded_codes(sample))
        or (len(words) and len(distinct) <= _MAX_CATEGORY_NUMBERS)
    ):
        return "category", False
    if len(distinct_words) <= _MAX_STATUS_WORDS and len(distinct) > _MAX_CATEGORY_NUMBERS * _MAX_STATUS_WORDS:
        has_many_words = False
    else:
        has_many_words = len(words) > _MAX_WORD_FRACTION * len(sample)
    has_codes = pc.match_substring_regex(distinct_words, _CODE).true_count > 1 and 2 * len(distinct) <= len(numbers)
    return ("category", 2 * len(numbers) >= len(words)) if has_many_words or has_codes else ("number", True)


def _remove_status_words(sample: pa.Array) -> pa.Array:
    """Return `sample` without its cells that have no digit, if these are a few words among many distinct values."""
    has_digit = pc.match_substring_regex(sample, r"\d")
    words, others = sample.filter(pc.invert(has_digit)), sample.filter(has_digit)
    are_few = len(words.unique()) <= _MAX_STATUS_WORDS and len(others.unique()) > _MAX_CATEGORY_NUMBERS
    return others if len(words) and are_few else sample


def _is_prose(name: str, sample: pa.Array) -> bool:
    """Return whether `sample` has many different texts of several words."""
    if len(sample.unique()) < max(_MIN_TEXTS, 0.3 * len(sample)):
        return False
    if pc.mean(pc.binary_length(sample)).as_py() < 2 * _MIN_WORDS - 1:
        return False
    # Scripts without spaces have about two characters to a word.
    word_counts = pc.count_substring_regex(
        pc.utf8_slice_codeunits(sample, 0, _SAMPLE_CHARACTERS),
        r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{1,2}|\S*\pL\S*",
    )
    holds_names = PERSON_NAME.search(split_name(name)) or NAME_OR_ADDRESS.search(split_name(name))
    return bool(pc.mean(word_counts).as_py() >= (_MIN_WORDS_IN_NAMES if holds_names else _MIN_WORDS))


def _are_long_codes(sample: pa.Array, distinct: Numbers) -> bool:
    """Return whether the cells are integers that floats cannot tell apart, or long ones that repeat and are not round.

    `distinct` has the distinct values of `sample` as floats, in ascending order.
    """
    if not len(distinct) or (distinct % 1).any():
        return False
    if np.abs(distinct).max() >= _MAX_EXACT_INTEGER and not pa.types.is_floating(sample.type):
        digits = sample.unique().cast(pa.string())
        digits = digits.filter(pc.match_substring_regex(digits, r"^[+-]?\d+(\.0)?$"))
        are_round = pc.match_substring_regex(digits, r"000(\.0)?$").true_count == len(digits)
        return len(distinct) < 0.9 * len(digits) or (len(digits) <= len(sample) / 2 and not are_round)
    if len(distinct) > len(sample) / 2 or distinct[0] < 1e10:
        return False
    return len(f"{distinct[0]:.0f}") == len(f"{distinct[-1]:.0f}") and bool((distinct % 1000).any())


def _are_padded_codes(sample: pa.Array) -> bool:
    """Return whether `sample` has leading zeros and at most two distinct lengths, as postal codes do."""
    return bool(pc.match_substring_regex(sample, r"^0\d{2,}$").true_count and len(pc.utf8_length(sample).unique()) <= 2)
