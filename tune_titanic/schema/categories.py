"""Categorical columns: dictionary encoding, normalization and lookup of categories."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_titanic.io.normalization import MISSING_MARKERS

MISSING = ""
"""The category of a missing value."""
MAX_TEXT_CHARACTERS = 500_000
"""A longer text is truncated to its first and last `MAX_TEXT_CHARACTERS // 2` characters."""
_INTEGER_FLOAT_PATTERN = re.compile(r"(-?\d+)\.0")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?(e[+-]\d+)?", re.IGNORECASE)
_INTERVAL = re.compile(r"(?:[(\[]|\{'left': )([-\d.]+), (?:'right': )?([-\d.]+)[)\]}]")
_MAX_EXACT_INTEGER = 2**53
"""Integers below this are exact as floats."""
_BOOLEAN_VALUES = {"true": "1.0", "false": "0.0", "yes": "1.0", "no": "0.0"}


@dataclass(frozen=True)
class Categories:
    """A dictionary-encoded column: the distinct `categories`, and each row's index into them in `codes`."""

    categories: list[str]
    codes: NDArray[np.int32]

    def __getitem__(self, rows: Any) -> Self:
        """Select `rows`. Unused categories are dropped, unless there are 8 or more rows per category."""
        codes = self.codes[rows]
        if len(self.categories) <= len(codes) // 8:
            return type(self)(self.categories, codes)
        used_codes, codes = np.unique(codes, return_inverse=True)
        return type(self)([self.categories[index] for index in used_codes.tolist()], codes.astype(np.int32))

    def get_missing_mask(self) -> NDArray[np.bool_]:
        """Return whether each category, not each row, is `MISSING`."""
        return np.array([category == MISSING for category in self.categories], bool)

    def count_rows(self) -> NDArray[np.intp]:
        return np.bincount(self.codes, minlength=len(self.categories))

    def list_present_categories(self) -> list[str]:
        return [category for category, count in zip(self.categories, self.count_rows(), strict=True) if count]

    def rename_categories(self, rename: Callable[[str], str]) -> "Categories":
        """Apply `rename` to each category, and merge those that get the same name."""
        index: dict[str, int] = {}
        new_codes = np.array([index.setdefault(rename(category), len(index)) for category in self.categories], np.int32)
        return Categories(list(index), new_codes[self.codes] if len(index) < len(self.categories) else self.codes)

    def to_array(self) -> NDArray[np.object_]:
        return np.array(self.categories, object)[self.codes]


class Texts(Categories):
    """A column of free text. Its categories are the distinct texts."""


def convert_temporal_column(column: pa.Array) -> pa.Array:
    """Convert a `column` to be parsed as numbers or categories: durations to integer seconds, periods to ordinals."""
    arrow_type = column.type
    if pa.types.is_duration(arrow_type):
        return column.cast(pa.duration("s"), safe=False).cast(pa.int64())
    if pa.types.is_timestamp(arrow_type):
        return column.cast(pa.timestamp("s"))
    return column.storage if isinstance(arrow_type, pa.BaseExtensionType) else column


def convert_to_text(column: pa.Array) -> pa.Array:
    """Convert `column` to strings, formatting typed values as Python does."""
    if pa.types.is_boolean(column.type):
        return pc.if_else(column, "True", "False")
    if pa.types.is_floating(column.type):
        numbers = column.to_numpy(zero_copy_only=False)
        is_integer = (np.abs(numbers) < _MAX_EXACT_INTEGER) & (numbers == np.floor(numbers))
        digits = pa.array(np.where(is_integer, numbers, 0).astype(np.int64)).cast(pa.string())
        others = pa.array(numbers, from_pandas=True).cast(pa.string())
        return pc.if_else(pa.array(is_integer), pc.binary_join_element_wise(digits, ".0", ""), others)
    return convert_temporal_column(column).cast(pa.string())


def encode_raw_categories(column: pa.Array) -> Categories:
    encoded = convert_temporal_column(column).dictionary_encode(null_encoding="encode")
    categories = [category or MISSING for category in convert_to_text(encoded.dictionary).to_pylist()]
    return Categories(categories, encoded.indices.to_numpy())


def is_na_a_category(categories: Sequence[str], *, check_other_markers: bool) -> bool:
    """Return whether `NA` is a value, such as Namibia, and not a missing value.

    It is if the other `categories` are short upper-case codes or, with `check_other_markers`, if they include another
    missing-value marker.
    """
    others = [category for category in categories if category and category not in MISSING_MARKERS]
    if "NA" not in categories or not others:
        return False
    among_codes = all(re.fullmatch("[A-Z]{2,5}", category) for category in others) and not {"YES", "TRUE"} & set(others)
    return among_codes or (check_other_markers and len(categories) > len(others) + 1)


def normalize_category(category: str, keep_na: bool) -> str:
    """Return one spelling for all missing values, for `3` and `3.0`, and for composed and decomposed accents.

    With `keep_na`, the `category` `NA` is not a missing value.
    """
    if category in MISSING_MARKERS and not (keep_na and category == "NA"):
        return MISSING
    match = _INTEGER_FLOAT_PATTERN.fullmatch(category)
    return match[1] if match else unicodedata.normalize("NFC", category)


def convert_to_categories(column: pa.Array, keep_na: bool = False) -> Categories:
    return encode_raw_categories(column).rename_categories(lambda category: normalize_category(category, keep_na))


def _compute_canonical_form(category: str) -> str:
    """Return the key that all spellings of `category` have in common."""
    category = unicodedata.normalize("NFKC", category)
    if _NUMBER.fullmatch(category) and abs(number := float(category.replace(",", "."))) < _MAX_EXACT_INTEGER:
        return repr(number)
    if bounds := _INTERVAL.fullmatch(category):
        return f"({_compute_canonical_form(bounds[1])}, {_compute_canonical_form(bounds[2])})"
    return _BOOLEAN_VALUES.get(category.casefold(), category.casefold())


def list_spelling_variants(category: str) -> set[str]:
    """Return the common spellings of `category`, all of which `CategoryIndex` matches."""
    canonical = _compute_canonical_form(category)
    words = {
        category,
        unicodedata.normalize("NFD", category),
        *(word for word in _BOOLEAN_VALUES if _BOOLEAN_VALUES[word] == canonical),
    }
    if _NUMBER.fullmatch(canonical):
        words |= {canonical, canonical.replace(".", ","), canonical.removesuffix(".0")}
    return {
        variant for word in words for variant in (word, word.lower(), word.upper(), word.title(), word.capitalize())
    }


class CategoryIndex:
    """A lookup of categories among `known_categories`.

    Without an exact match it tries other spellings: `7` for `007`, `TRUE` for `True`.
    """

    def __init__(self, known_categories: Sequence[str]) -> None:
        self._index_by_category = {category: index for index, category in enumerate(known_categories)}
        self._index_by_canonical_form = {
            _compute_canonical_form(category): index for category, index in reversed(self._index_by_category.items())
        }
        self._unseen_index = len(known_categories)

    def __call__(self, column: Categories) -> NDArray[np.int32]:
        """Return the category index of each row of `column`, or `len(known_categories)` for an unseen category."""
        indices = [
            self._index_by_category[category]
            if category in self._index_by_category
            else self._index_by_canonical_form.get(_compute_canonical_form(category), self._unseen_index)
            for category in column.categories
        ]
        return np.array(indices, np.int32)[column.codes]
