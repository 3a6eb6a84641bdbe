"""Binary columns, which hold either encoded text or data such as geometries and images."""

import re

import pyarrow as pa

_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
_NON_TEXT_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f\ufffd]")
_SAMPLE_SIZE = 1000


def has_binary_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is or contains a binary type. UUIDs have a text form, and do not count."""
    if isinstance(data_type, pa.BaseExtensionType):
        return data_type.extension_name != "arrow.uuid" and has_binary_type(data_type.storage_type)
    if pa.types.is_dictionary(data_type):
        return has_binary_type(data_type.value_type)
    if pa.types.is_nested(data_type):
        return any(has_binary_type(data_type.field(index).type) for index in range(data_type.num_fields))
    return data_type in _BINARY_TYPES or pa.types.is_fixed_size_binary(data_type)


def decode_binary_column(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray | None:
    """Return `column` as text, or None if most of its first cells are not UTF-8 text."""
    sample = [cell for cell in column[:_SAMPLE_SIZE].to_pylist() if cell]
    sample = sample or column.drop_null()[:_SAMPLE_SIZE].to_pylist()
    if 2 * sum(map(_contains_binary_data, sample)) > len(sample):
        return None
    if not all(isinstance(cell, bytes) for cell in sample):  # `normalize_columns` converts nested cells to text
        return column
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        cells = [cell.decode(errors="replace") if isinstance(cell, bytes) else None for cell in column.to_pylist()]
        return pa.array(cells, pa.string())


def _contains_binary_data(cell: object) -> bool:
    if isinstance(cell, bytes):
        return _NON_TEXT_CHARACTER.search(cell[:1000].rstrip(b"\0").decode(errors="replace")[:200]) is not None
    children = cell.values() if isinstance(cell, dict) else cell if isinstance(cell, list | tuple) else ()
    return any(map(_contains_binary_data, children))
