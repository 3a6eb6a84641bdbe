"""Units, currencies and percent signs that are written beside numbers."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_titanic.io.normalization import (
    DecimalMark,
    is_missing_token,
    normalize_number_text,
    parse_normalized_numbers,
)

_NUMBER = r"[+\-\x{2212}]?(?:\d(?:[\d.,' ]*\d)?|\.\d+)"
_SUFFIX = r"""[\pL°/"\p{Sc}][\pL°/.\p{Sc}]*(?:\^?[23]|/100 ?km)?(?: (?:[a-z]+|[A-Z][A-Za-z]?)\.?)?"""
_CURRENCY = (
    r"[A-Za-z]{0,3}\p{Sc}|Rs\.?|Rp\.?|RM|[Kk]r\.?|zł|AED|ARS|AUD|BRL|CAD|CHF|CLP|CNY|CZK|DKK|EGP|EUR|GBP|HKD|HUF"
    r"|IDR|ILS|INR|JPY|KES|KRW|MXN|MYR|NGN|NOK|NZD|PKR|PLN|RMB|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_UNIT_PATTERNS = (
    rf"^{_NUMBER} ?(?P<unit>{_SUFFIX})$",
    rf"^[-+(]?(?P<unit>{_CURRENCY}) ?{_NUMBER}\)?$",
    # Any other prefix needs a fraction or a thousands separator: "shop 12" and "V10" are categories.
    r"^(?P<unit>[A-Za-z]{1,10}\.?) -?\d+(?:[.,]\d+)+$",
)
_SYMBOL = r"[\p{Sc}%]"
_OTHER_UNIT = "other unit"
_CASE_SENSITIVE_UNIT = re.compile(r"[mM][A-Z][a-z]?|[kKMGT][bB](ps|/s)?")
"""Units whose letter case matters, such as mW and MW, or Mb and MB."""
_MIN_UNIT_COUNT = 3
_MIN_UNIT_FRACTION = 0.8
"""The minimum fraction of the cells with any unit that must have the most frequent one."""
_MAX_MEDIAN_RATIO = 3


def detect_unit(sample: pa.Array, decimal_mark: DecimalMark) -> str | None:
    """Return the unit that most non-missing cells of the text `sample` have, if there is one."""
    cells = sample.filter(pc.invert(is_missing_token(sample)))
    # The unit patterns take milliseconds to compile, which adds up in a wide table.
    candidates = cells.filter(pc.match_substring_regex(cells, r"\d"))
    if pc.match_substring_regex(candidates, r"[^\d.,+%e -]").true_count < _MIN_UNIT_COUNT:
        return None
    cells = pc.utf8_normalize(cells, "NFKC")
    units = pc.coalesce(*(pc.struct_field(pc.extract_regex(cells, pattern), "unit") for pattern in _UNIT_PATTERNS))
    counts = Counter(units.drop_null().to_pylist())
    if counts.total() < _MIN_UNIT_COUNT:
        return None
    unit = counts.most_common(1)[0][0]
    if _is_currency_symbol(unit):
        is_only_symbol = pc.match_substring_regex(pc.replace_substring(cells, unit, ""), _SYMBOL).true_count == 0
        return unit if is_only_symbol else None
    plain, stripped = (
        np.abs(parse_normalized_numbers(normalize_number_text(text), decimal_mark).to_numpy(zero_copy_only=False))
        for text in (cells, remove_unit(cells, unit))
    )
    has_unit = pc.match_substring_regex(cells, _get_unit_pattern(unit)).to_numpy(zero_copy_only=False)
    with_unit, without_unit = stripped[has_unit & (stripped > 0)], plain[plain > 0]
    if has_unit.sum() < max(len(cells) / 2, _MIN_UNIT_FRACTION * counts.total(), _MIN_UNIT_COUNT):
        return None
    # In ["950", "1.2k"], the cells without the unit are on another scale.
    may_differ = len(with_unit) and len(without_unit) > 0.02 * len(cells)
    if may_differ and abs(np.log(np.median(with_unit) / np.median(without_unit))) > np.log(_MAX_MEDIAN_RATIO):
        return None
    return unit


def remove_unit(text: pa.Array, unit: str) -> pa.Array:
    """Return `text` without `unit`. Cells with another unit, currency or a percent sign remain unparsable."""
    if _is_currency_symbol(unit):  # fast path: `normalize_number_text` removes the symbol itself
        has_other_symbol = pc.match_substring_regex(text, rf"[^\P{{Sc}}{unit}]|%")
        if not has_other_symbol.true_count:
            return text
    stripped = pc.replace_substring_regex(
        pc.utf8_normalize(text, "NFKC"), _get_unit_pattern(unit), r"\1", max_replacements=1
    )
    return pc.if_else(pc.match_substring_regex(stripped, _SYMBOL), _OTHER_UNIT, stripped)


def _is_currency_symbol(unit: str) -> bool:
    return len(unit) == 1 and bool(pc.match_substring_regex(unit, _SYMBOL).as_py())


def _get_unit_pattern(unit: str) -> str:
    """Return a pattern for `unit` as a prefix or suffix, in singular or plural. Group 1 is a sign before a prefix."""
    if _CASE_SENSITIVE_UNIT.fullmatch(unit):
        pattern = rf"\Q{unit}\E"
    else:
        stem = unit.removesuffix(".")
        stem = stem.removesuffix("s") if len(stem) > 2 else stem
        pattern = rf"(?i:\Q{stem}\E{'s?' if len(stem) > 1 else ''}\.?)"
    prefix = pattern.replace(r"\.?)", r"\.?)" if unit.endswith(".") else ")")  # "USD.5" keeps its decimal point
    return rf"^([-+(]?){prefix} ?| ?{pattern}$"


def get_percent_factor(numbers: NDArray[np.float64], trained_with_sign: bool, magnitudes: tuple[float, float]) -> float:
    """Return the factor that converts `numbers` to the scale of the training column.

    `numbers` come from the cells in the other notation: without a percent sign if `trained_with_sign`, and otherwise
    with one. A plain number may be a fraction (0.15) or percentage points (15). The training column's range of
    non-zero `magnitudes` tells which.
    """
    (low, high), absolute_values = magnitudes, np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])
    if not len(absolute_values):
        return 1.0
    if not trained_with_sign and high <= 1:
        return 0.01
    converted = 100.0 if trained_with_sign else 0.01
    factors = (converted, 1.0) if trained_with_sign and absolute_values.max() <= 1 < high else (1.0, converted)

    def measure_excess(factor: float) -> float:
        """Return the mean distance from the training range, on a logarithmic scale."""
        return float(np.abs(np.log(absolute_values * factor / np.clip(absolute_values * factor, low, high))).mean())

    return min(factors, key=measure_excess)
