"""Time zones. Dates are learned in UTC, so times without a zone must be localized."""

from functools import cache
from zoneinfo import available_timezones

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_titanic.exceptions import UserError
from tune_titanic.schema.numbers import Numbers

MULTIPLE_ZONES = "several"
"""The zone of a column whose times have different offsets."""
_ABBREVIATIONS_BY_OFFSET = {
    "-11:00": "SST",
    "-10:00": "HST",
    "-09:00": "AKST HDT",
    "-08:00": "PST AKDT",
    "-07:00": "MST PDT",
    "-06:00": "CST MDT",
    "-05:00": "EST CDT COT PET",
    "-04:00": "AST EDT CLT VET",
    "-03:30": "NST",
    "-03:00": "ADT ART BRT CLST UYT",
    "-02:30": "NDT",
    "-02:00": "BRST",
    "+00:00": "UT WET",
    "+01:00": "BST CET MET MEZ WAT WEST",
    "+02:00": "CAT CEST EET MEST MESZ SAST",
    "+03:00": "EAT EEST IDT MSK TRT",
    "+03:30": "IRST",
    "+04:00": "GST",
    "+05:00": "PKT",
    "+05:30": "IST",
    "+05:45": "NPT",
    "+07:00": "ICT WIB",
    "+08:00": "AWST HKT MYT PHT SGT WITA",
    "+09:00": "JST KST WIT",
    "+09:30": "ACST",
    "+10:00": "AEST",
    "+10:30": "ACDT",
    "+11:00": "AEDT",
    "+12:00": "NZST",
    "+13:00": "NZDT",
}
_OFFSETS = {name: offset for offset, names in _ABBREVIATIONS_BY_OFFSET.items() for name in names.split()}
_AMBIGUOUS_ABBREVIATIONS = frozenset(["AST", "BST", "CDT", "CST", "GST", "IST", "SST"])
_REGIONS = {"ET": "America/New_York", "CT": "America/Chicago", "MT": "America/Denver", "PT": "America/Los_Angeles"}
_TIME = r":\d\d(?:\.\d+)?(?: ?[AaPp]\.?[Mm]\.?)?"
_OFFSET = r"(?i):\d\d(?:\.\d+)?(?: ?[ap]m)? ?(?P<offset>(?:z|utc|gmt)|(?:utc|gmt)?[+-]\d\d(?::?\d\d)?)$"
_ZONE_NAME = rf"^(?P<date>.*{_TIME}) ?[(\[]?(?P<zone>[A-Za-z]{{2,5}}|[A-Z][a-z]+/[\w/+-]+)[)\]]?$"
_NAME_AFTER_OFFSET = rf"({_TIME} ?)(?:GMT)?([+-]\d\d:?\d\d|Z)(?: [A-Za-z]{{2,5}}| ?\(.*\)|\[.*\])$"
_NOT_ZONE_NAMES = pa.array(["AM", "PM", "AMZ", "PMZ", "UTC", "GMT"])


def extract_offsets(text: pa.Array) -> pa.Array:
    """Return each cell's offset from UTC as `+09:00`, or null if it has none."""
    offsets = pc.utf8_lower(pc.struct_field(pc.extract_regex(text, _OFFSET), "offset"))
    for pattern, replacement in (("^[a-z]+$", "+00"), ("[a-z:]", ""), (r"^(...)$", r"\100"), (r"^(...)", r"\1:")):
        offsets = pc.replace_substring_regex(offsets, pattern, replacement, max_replacements=4)
    return offsets


def _extract_zone_names(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the cells without a trailing zone abbreviation or IANA name, and that name or null."""
    if not pc.match_substring_regex(text, r"[A-Za-z][A-Za-z)\]]$").true_count:
        return text, pa.nulls(len(text), pa.string())
    text = pc.replace_substring_regex(text, _NAME_AFTER_OFFSET, r"\1\2")
    dates, names = pc.extract_regex(text, _ZONE_NAME).flatten()
    names = pc.if_else(pc.is_in(pc.utf8_upper(names), _NOT_ZONE_NAMES), pa.scalar(None, pa.string()), names)
    return pc.if_else(names.is_valid(), dates, text), names


@cache
def _list_regions() -> dict[str, str]:
    return {name: name for name in available_timezones() if "/" in name} | _REGIONS


def split_zones(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the cells with offsets in place of zone abbreviations, and each cell's IANA zone or null.

    An unknown abbreviation is removed, which leaves a time without a zone.
    """
    dates, names = _extract_zone_names(text)
    if names.null_count == len(names):
        return dates, names
    encoded = names.dictionary_encode()
    distinct = encoded.dictionary.to_pylist()
    offsets = pa.array([_OFFSETS.get(name.upper(), "") for name in distinct]).take(encoded.indices).fill_null("")
    regions = pa.array([_list_regions().get(name) for name in distinct], pa.string()).take(encoded.indices)
    return pc.binary_join_element_wise(dates, offsets, ""), regions


def describe_abbreviations(text: pa.Array) -> list[str]:
    """Return a clause for each ambiguous or unknown zone abbreviation that at least three cells of `text` have."""
    counts = _extract_zone_names(text)[1].drop_null().value_counts().to_pylist()
    names = sorted({entry["values"] for entry in counts if entry["counts"] >= 3})
    return [
        f"the ambiguous time zone {name!r} is read as UTC{_OFFSETS[name.upper()]}"
        if name.upper() in _AMBIGUOUS_ABBREVIATIONS
        else f"the unknown time zone {name!r} is ignored"
        for name in names
        if name.upper() in _AMBIGUOUS_ABBREVIATIONS or (name.upper() not in _OFFSETS and name not in _list_regions())
    ]


def detect_zone(column: pa.Array) -> str | None:
    """Return the zone of a training column of timestamps or normalized text, if it has one."""
    if not pa.types.is_string(column.type):
        return getattr(column.type, "tz", None)
    dates, regions = split_zones(column)
    zones = pc.coalesce(regions, extract_offsets(dates)).drop_null().unique().to_pylist()
    return MULTIPLE_ZONES if len(zones) > 1 else next(iter(zones), None)


def _convert_local_to_utc(seconds: Numbers, zone: str) -> NDArray[np.int64]:
    timestamps = pd.DatetimeIndex(seconds.astype("datetime64[s]"))
    return (
        timestamps.tz_localize(zone, ambiguous=np.ones(len(timestamps), bool), nonexistent="shift_forward")
        .as_unit("s")
        .asi8
    )


def convert_regional_times_to_utc(seconds: Numbers, regions: pa.Array) -> Numbers:
    """Convert the local times that have an IANA zone in `regions` to UTC, in place."""
    for region in regions.drop_null().unique().to_pylist():
        rows = pc.equal(regions, region).fill_null(False).to_numpy(zero_copy_only=False) & ~np.isnan(seconds)
        seconds[rows] = _convert_local_to_utc(seconds[rows], region)
    return seconds


def convert_to_utc(
    name: str,
    seconds: Numbers,
    is_zoned: NDArray[np.bool_],
    is_shifted: NDArray[np.bool_],
    zone: str | None,
    row_counts: NDArray[np.intp] | None = None,
) -> Numbers:
    """Return `seconds` with the times that are not `is_zoned` localized to the training table's `zone`.

    `is_shifted` marks times in a zone other than UTC. Times that cannot be compared with the training table's become
    NaN, or raise an error if they are most of the rows. `row_counts` has the number of rows with each time.
    """
    is_parsed = ~np.isnan(seconds)
    is_local = ~is_zoned & is_parsed
    if zone in (None, MULTIPLE_ZONES):
        is_invalid = is_shifted & is_parsed if zone is None else is_local
        weights = np.ones(len(seconds)) if row_counts is None else row_counts
        if 2 * weights[is_invalid].sum() <= weights[is_parsed].sum():
            return np.where(is_invalid, np.nan, seconds)
        raise UserError(
            f"The times in column {name!r} have a time zone, and those in the training table had none. "
            "Convert them to the training table's local time and remove the zone."
            if zone is None
            else f"Times in column {name!r} have no time zone, and those in the training table had several offsets. "
            "Add the offset to each, as in 2024-03-01 14:00+01:00."
        )
    if zone in ("UTC", "+00:00") or not is_local.any():
        return seconds
    seconds = seconds.copy()
    seconds[is_local] = _convert_local_to_utc(seconds[is_local], str(zone))
    return seconds
