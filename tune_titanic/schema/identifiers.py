"""Detection of identifier columns."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tune_titanic.schema.categories import Categories
from tune_titanic.schema.column_names import ID_NAME, QUANTITY_NAME, SERIAL_NAME, TIME_NAME, split_name
from tune_titanic.schema.numbers import Numbers

ID_REASON = "an id"
ROW_NUMBER_REASON = "a row number"
UNIQUE_TEXTS_REASON = "names or short texts that differ in nearly every row; pass `text` to learn from them"
_SAMPLE_SIZE = 2000
_MIN_SHARED_COUNT = 3
_MIN_FREQUENT_COUNT, _MIN_FREQUENT_FRACTION = 5, 0.01


def classify_unique_categories(name: str, values: Categories) -> str | None:
    """Return the reason to exclude `values` as row identifiers, or None if they repeat enough to be learned from."""
    counts = values.count_rows()[~values.get_missing_mask()]
    if counts.sum() < 0.5 * len(values.codes) or len(counts) < 0.9 * counts.sum():
        return None
    if ID_NAME.search(name) or (counts.max() == 1 and not any(" " in category for category in values.categories[:100])):
        return ROW_NUMBER_REASON if name.startswith("Unnamed: ") else ID_REASON
    return UNIQUE_TEXTS_REASON


def has_frequent_category(values: Categories) -> bool:
    return bool(
        values.count_rows()[~values.get_missing_mask()].max()
        >= max(_MIN_FREQUENT_COUNT, _MIN_FREQUENT_FRACTION * len(values.codes))
    )


def has_shared_words(sample: pa.Array) -> bool:
    """Return whether at least 20% of the texts in `sample` have a word that occurs in some others, but not all."""
    texts = pc.utf8_lower(sample.unique())
    # Scripts without spaces are compared by character.
    spaced = pc.replace_substring_regex(texts, r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])", r" \1 ")
    tokens = pc.split_pattern_regex(spaced, r"[^\pL\pN]+")
    pairs = pa.table({"word": tokens.flatten(), "text": pc.list_parent_indices(tokens)})
    pairs = pairs.filter(pc.match_substring_regex(pairs["word"], r"^(\pL{3,}|[^\x00-\x{7ff}]+)$"))
    pairs = pairs.group_by(["word", "text"], use_threads=False).aggregate([])
    codes = pairs["word"].combine_chunks().dictionary_encode().indices.to_numpy()
    counts = np.bincount(codes)[codes]
    is_shared = (counts >= _MIN_SHARED_COUNT) & (counts <= len(texts) - _MIN_SHARED_COUNT)
    return len(np.unique(pairs["text"].to_numpy()[is_shared])) >= 0.2 * len(texts)


def can_be_serial_numbers(name: str, values: Numbers) -> bool:
    """Return whether `values` are distinct integers that are too dense to be independent measurements."""
    head, words = values[:_SAMPLE_SIZE], split_name(name)
    if (head % 1 != 0).any() or len(np.unique(head)) < len(head) or len(np.unique(values)) < len(values):
        return False
    if (TIME_NAME.search(words) or QUANTITY_NAME.search(words)) and not name.startswith("Unnamed: "):
        return False
    is_dense = len(values) ** 2 > 20 * (np.ptp(values) + 1) and np.ptp(values) < 20 * len(values)
    return bool(name.startswith("Unnamed: ") or is_dense or (np.diff(values) == 1).all())


def classify_serial_numbers(name: str, values: Numbers) -> str | None:
    """Return the reason to exclude possible serial numbers, or None unless `name` or `values` confirm them."""
    if name.startswith("Unnamed: "):
        return ROW_NUMBER_REASON
    is_row_counter = values[0] in (0, 1) and (np.diff(values) == 1).all()
    return ID_REASON if is_row_counter or SERIAL_NAME.search(split_name(name)) else None
