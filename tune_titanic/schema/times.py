"""Parsing of durations and times of day. A time of day is the time since midnight."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tune_titanic.schema.categories import convert_to_text
from tune_titanic.schema.dates import mask_missing_tokens
from tune_titanic.schema.numbers import Numbers

_TIME = (
    r"(?i)^(?:(?P<days>-?\d+) days?,? ?\+?)?"
    r"(?:(?P<minus>-?)(?P<hours>\d{1,4}):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?"
    r"(?:[ \x{202f}]?(?P<half>[ap])\.?m\.?)?)?$"
)
_SECONDS_PER_UNIT = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def is_time_column(sample: pa.Array) -> bool:
    non_missing = mask_missing_tokens(sample).drop_null()
    return bool(pc.match_substring_regex(non_missing, _TIME).true_count >= 0.95 * len(non_missing) > 0)


def parse_times(column: pa.Array) -> tuple[Numbers, pa.Array]:
    """Return `column` in seconds, and its unparsable cells. Missing and unparsable cells are NaN."""
    if pa.types.is_duration(column.type):
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return ticks / _TICKS_PER_SECOND[column.type.unit], pa.array([], pa.string())
    text = mask_missing_tokens(convert_to_text(column))
    encoded = text.dictionary_encode()
    parts = pc.extract_regex(encoded.dictionary, _TIME)

    def parse_component(part: str) -> Numbers:
        digits = parts.field(part)
        return pc.if_else(pc.equal(digits, ""), "0", digits).cast(pa.float64()).to_numpy(zero_copy_only=False)

    def match_component(part: str, value: str) -> Numbers:
        return pc.equal(pc.utf8_lower(parts.field(part)), value).to_numpy(zero_copy_only=False).astype(float)

    seconds = sum(parse_component(part) * unit_seconds for part, unit_seconds in _SECONDS_PER_UNIT.items())
    half_days = match_component("half", "p") - (parse_component("hours") == 12) * (1 - match_component("half", ""))
    seconds = (seconds + half_days * 43_200) * (1 - 2 * match_component("minus", "-"))
    is_unparsable = parts.is_null()
    values = pa.array(np.asarray(seconds), mask=is_unparsable.to_numpy(zero_copy_only=False)).take(encoded.indices)
    return values.to_numpy(zero_copy_only=False), text.filter(is_unparsable.take(encoded.indices))
