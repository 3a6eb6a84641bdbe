"""Date detection and parsing, and the numeric features of a date."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tune_titanic.exceptions import UserError
from tune_titanic.io.columns import is_period
from tune_titanic.io.normalization import is_missing_token, mask_strings
from tune_titanic.schema.categories import convert_to_text
from tune_titanic.schema.numbers import Numbers, is_isolated
from tune_titanic.schema.zones import convert_regional_times_to_utc, convert_to_utc, extract_offsets, split_zones

DATE_PARTS = ("days", "month", "day", "weekday", "hour")
_NUMERIC_DATE = r"^(?P<first>\d{1,2})[/.-](?P<second>\d{1,2})[/.-](?:\d{4}|\d{2})(?:$|[ T,])"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"(?i)^(\d{{4}}([/.-]\d\d?[/.-]\d\d?($|[ T])|-(0[1-9]|1[0-2])$)|\d\d?[/.-]\d\d?[/.-](\d{{4}}|\d\d)($|[ T,])"
    rf"|([a-z]+, )?(\d\d?[ -]{_MONTH}[ ,-]+\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}}))"
)
_BASIC_DATE = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)"
_BASIC_ISO_REWRITES = (
    (rf"{_BASIC_DATE}$", r"\1-\2-\3"),
    (rf"{_BASIC_DATE}[Tt _-]?(\d\d):?(\d\d):?(\d\d)($|\D)", r"\1-\2-\3T\4:\5:\6\7"),
    (rf"{_BASIC_DATE}[Tt _]?(\d\d):?(\d\d)($|\D)", r"\1-\2-\3T\4:\5\6"),
    (rf"{_BASIC_DATE}[Tt](\d\d)($|\D)", r"\1-\2-\3T\4:00\5"),
    (r"(T\d\d:\d\d:\d\d),(\d)", r"\1.\2"),
)
_MIN_BASIC_DATE = 19_000_101
_MIN_DIGIT_DATES = 5
"""Fewer distinct numbers could be valid dates by chance."""
_ISO_OFFSET = r"\d[T ]\d.*[Z+-]"
_UNIX_DATE = r"^[A-Z][a-z]{2} ([A-Z][a-z]{2}) +(\d\d?) (\d\d:\d\d:\d\d(?: \S+)?) (\d{4})$"
_TIME_WORD = r"(?i)[ap]\.?m\b|utc|gmt|z$"
_WORD_AFTER_TIME = r"\d(:\d\d|h| \d\d? ).*[A-Z]"
_VERSION = r"^(\d\.\d\d?|\d\d\.\d)\.\d\d$"
_VERSION_NAME = re.compile(r"version|firmware|build|(^|[^a-z])ver($|[^a-z])", re.IGNORECASE)
_SECONDS_PER_DAY = 86_400


def mask_missing_tokens(column: pa.Array) -> pa.Array:
    return mask_strings(column, is_missing_token(column))


def normalize_dates(text: pa.Array) -> pa.Array:
    """Rewrite basic ISO 8601 (20240301T1400) and Unix `date` output in forms that `_DATE` matches."""
    if pc.match_substring_regex(text, r"^\d{8}").true_count:
        for pattern, replacement in _BASIC_ISO_REWRITES:
            text = pc.replace_substring_regex(text, pattern, replacement)
    if pc.match_substring_regex(text, r"^[A-Z][a-z]{2} [A-Z]").true_count:
        text = pc.replace_substring_regex(text, _UNIX_DATE, r"\1 \2 \4 \3")
    return text


def convert_to_date_text(column: pa.Array) -> pa.Array:
    """Return `column` as text, with null for missing values. Integers such as 20240301.0 lose their fraction."""
    if pa.types.is_floating(column.type):
        column = pc.replace_substring_regex(convert_to_text(column), r"\.0$", "")
    return mask_missing_tokens(column.cast(pa.string()))


def is_date_column(name: str, sample: pa.Array) -> bool:
    """Return whether `sample`, from the column `name`, holds dates.

    Versions such as 1.2.10 and codes such as 20-45-17 match the pattern of dates, but not their range.
    """
    if not pa.types.is_string(sample.type):
        numbers = sample[:1].cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if not (numbers >= _MIN_BASIC_DATE).any():
            return False
    cells = convert_to_date_text(sample).drop_null()
    non_missing = normalize_dates(cells)
    date_count = pc.match_substring_regex(non_missing, _DATE).true_count
    if not date_count >= 0.95 * len(non_missing) > 0:
        return False
    if pc.utf8_is_digit(cells).true_count > len(cells) / 2:  # numbers, unless every one is a valid date
        distinct = non_missing.unique()
        return len(distinct) >= _MIN_DIGIT_DATES and not np.isnan(_parse_dates(distinct, None)).any()
    first, second = _extract_day_and_month(non_missing)
    impossible = (np.minimum(first, second) == 0) | (np.minimum(first, second) > 12) | (np.maximum(first, second) > 31)
    if pc.match_substring_regex(non_missing, _VERSION).true_count:
        return not (_VERSION_NAME.search(name) or impossible.any()) and first.max() > 12 and len(set(first)) > 6
    return bool(impossible.sum() <= 0.05 * len(non_missing))


def _extract_day_and_month(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the second number of each cell like 01/02/2024."""
    first, second = pc.extract_regex(text, _NUMERIC_DATE).drop_null().flatten()
    return first.cast(pa.int8()).to_numpy(), second.cast(pa.int8()).to_numpy()


def detect_day_first(
    name: str, column: pa.Array, training_day_first: bool | None = None, enforce_format: bool = False
) -> bool | None:
    """Return whether the day comes first in the dates of `column` that look like 01/02/2024.

    Unambiguous dates override `training_day_first`, unless `enforce_format` is set. Isolated dates in the other order,
    and invalid dates, are ignored.
    """
    if not pa.types.is_string(column.type):
        return training_day_first
    distinct = column.unique()
    dates = distinct.filter(pc.match_substring_regex(distinct, _NUMERIC_DATE))
    first, second = _extract_day_and_month(dates)
    valid = (np.minimum(first, second) > 0) & (np.minimum(first, second) <= 12) & (np.maximum(first, second) <= 31)
    if not valid.any():
        return training_day_first
    ambiguous = dates.filter(pa.array(valid & (first <= 12) & (second <= 12) & (first != second)))
    day_count, month_count = int((valid & (first > 12)).sum()), int((valid & (second > 12)).sum())
    minority_count = min(day_count, month_count)
    if not day_count and not month_count:
        if training_day_first is not None or "." in dates[0].as_py()[:3] or (enforce_format and not len(ambiguous)):
            return training_day_first is not False
    elif not len(ambiguous) or not minority_count or is_isolated(minority_count, len(dates)):
        day_first = day_count > month_count if day_count != month_count else training_day_first
        if enforce_format and training_day_first not in (None, day_first) and len(ambiguous):
            raise UserError(
                f"Column {name!r} had the {'day' if training_day_first else 'month'} first in training and has it "
                f"second here, so {ambiguous[0].as_py()!r} could be either date. "
                "Write the dates as in training, or as YYYY-MM-DD."
            )
        if day_first is not None or not len(ambiguous):
            return day_first
    if (
        enforce_format
        and training_day_first is None
        and is_isolated(pc.is_in(column, ambiguous).true_count, len(column))
    ):
        return None
    raise UserError(
        f"In column {name!r}, dates like {(ambiguous or dates)[0].as_py()!r} could have the day or the month first. "
        "Write them as YYYY-MM-DD."
    )


def parse_epoch_seconds(
    name: str, column: pa.Array, day_first: bool | None, zone: str | None
) -> tuple[Numbers, pa.Array]:
    """Return the seconds since 1970 in UTC, and the unparsable cells. Missing and unparsable cells are NaN."""
    if is_period(column.type):
        column = pa.array(pd.Series(column.to_pandas()).dt.start_time.astype("datetime64[s]"))
    if pa.types.is_timestamp(column.type):
        seconds = column.cast(pa.int64()).cast(pa.float64()).to_numpy(zero_copy_only=False)
        is_zoned = np.full(len(column), bool(column.type.tz))
        is_shifted = np.full(len(column), column.type.tz not in (None, "UTC", "+00:00"))
        return convert_to_utc(name, seconds, is_zoned, is_shifted, zone), pa.array([], pa.string())
    text = convert_to_date_text(column)
    encoded = text.dictionary_encode()
    dates, regions = split_zones(normalize_dates(encoded.dictionary))
    seconds = convert_regional_times_to_utc(_parse_dates(dates, day_first), regions)
    if pc.match_substring(dates, ":").true_count or zone not in (None, "UTC"):
        zones = pc.coalesce(regions, extract_offsets(dates))
        is_zoned = zones.is_valid().to_numpy(zero_copy_only=False)
        is_shifted = pc.not_equal(zones, "+00:00").fill_null(False).to_numpy(zero_copy_only=False)
        row_counts = np.bincount(encoded.indices.drop_null().to_numpy(), minlength=len(dates))
        seconds = convert_to_utc(name, seconds, is_zoned, is_shifted, zone, row_counts)
    values = pa.array(seconds).take(encoded.indices).to_numpy(zero_copy_only=False)
    return values, text.filter(pa.array(np.isnan(seconds)).take(encoded.indices))


def _parse_dates(dates: pa.Array, day_first: bool | None) -> Numbers:
    """Return `dates` as seconds since 1970.

    The year is moved first, so that the fast ISO parser reads nearly all cells and guesses no order of day and month. A
    date that is valid in only one order is read in that order. The others are NaN if `day_first` is None.
    """
    text = dates
    if pc.match_substring_regex(dates, _NUMERIC_DATE).true_count:
        for pattern, replacement in (
            (r"^(\d\d?[/.-]\d\d?[/.-])([0-6]\d)($|[ T,])", r"\120\2\3"),
            (r"^(\d\d?[/.-]\d\d?[/.-])(\d\d)($|[ T,])", r"\119\2\3"),
            (r"^(1[3-9]|[23]\d)[/.-](\d\d?)[/.-](\d{4})", r"\3-\2-\1"),
            (r"^(\d\d?)[/.-](1[3-9]|[23]\d)[/.-](\d{4})", r"\3-\1-\2"),
            *(
                [(f"^(0?{number})[/.-]0?{number}[/.-](\\d{{4}})", r"\2-\1-\1") for number in range(1, 13)]
                if day_first is None
                else []
            ),
            (r"^(\d\d?)[/.-](\d\d?)[/.-](\d{4})", {True: r"\3-\2-\1", False: r"\3-\1-\2", None: "?"}[day_first]),
        ):
            if pc.match_substring_regex(text, pattern).true_count:  # matching is much faster than replacing
                text = pc.replace_substring_regex(text, pattern, replacement)
    text = pc.if_else(pc.and_not(pc.match_substring_regex(dates, _DATE), pc.starts_with(text, "?")), text, "")
    seconds = _convert_timestamps(text, "ISO8601")
    if (is_unparsed := np.isnan(seconds)).any():
        unparsed = text.filter(pa.array(is_unparsed))
        # pandas would warn about what it takes for an unknown zone, and warning filters are global.
        has_unknown_zone = pc.match_substring_regex(
            pc.replace_substring_regex(unparsed, _TIME_WORD, ""), _WORD_AFTER_TIME
        )
        seconds[is_unparsed] = _convert_timestamps(pc.if_else(has_unknown_zone, "", unparsed), "mixed")
    return seconds


def _convert_timestamps(text: pa.Array, date_format: str) -> Numbers:
    has_offset = pc.match_substring_regex(text, _ISO_OFFSET).fill_null(False)
    if 0 < has_offset.true_count < len(text):  # pandas 2 would apply the previous cell's offset to a time without one
        seconds = np.empty(len(text))
        for mask in (has_offset, pc.invert(has_offset)):
            seconds[mask.to_numpy(zero_copy_only=False)] = _convert_timestamps(text.filter(mask), date_format)
        return seconds
    timestamps = pd.to_datetime(text.to_numpy(zero_copy_only=False), format=date_format, utc=True, errors="coerce")
    return (timestamps.tz_localize(None).to_numpy("datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def extract_date_parts(name: str, seconds: Numbers) -> dict[str, Numbers]:
    days = np.floor(seconds / _SECONDS_PER_DAY)
    dates = np.nan_to_num(days).astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    nan_where_missing = days * 0
    parts = (
        seconds / _SECONDS_PER_DAY,
        months.astype(int) % 12 + 1 + nan_where_missing,
        (dates - months).astype(int) + 1 + nan_where_missing,
        (days + 3) % 7,
        (seconds - days * _SECONDS_PER_DAY) / 3600,
    )
    return {f"{name}:{part}": values for part, values in zip(DATE_PARTS, parts, strict=True)}
