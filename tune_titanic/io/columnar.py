"""Parquet and Feather readers, which check the expanded size before they materialize text."""

import io
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tune_titanic.io.frames import from_arrow
from tune_titanic.io.limits import CHUNK_BYTES, check_expansion
from tune_titanic.io.normalization import normalize_name
from tune_titanic.io.request import ReadRequest
from tune_titanic.io.table import Table

_FRAME_MAGIC_NUMBERS = (0xFD2FB528, 0x184D2204)
"""The first four bytes of a Zstandard and an LZ4 frame."""
_BYTES_PER_NESTED_VALUE = 32
_BATCH_ROWS = 1 << 20


def read_parquet(data: bytes, request: ReadRequest) -> Table:
    (table,) = iter_parquet_chunks(pa.BufferReader(data), request)
    return table


def iter_parquet_chunks(stream: IO[bytes], request: ReadRequest) -> Iterator[Table]:
    """Yield the Parquet file `stream` as one table, or in chunks if `request.is_chunked`."""
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream)
    metadata, declared_schema = file.metadata, file.schema_arrow
    request.check_size(metadata.num_rows, len(declared_schema))
    bytes_by_group, text_paths = np.zeros(metadata.num_row_groups), []
    batch_row_count = _compute_chunk_row_count(declared_schema) if request.is_chunked else _BATCH_ROWS
    for index in range(metadata.num_columns):
        leaf = file.schema.column(index)
        chunks = [metadata.row_group(group).column(index) for group in range(metadata.num_row_groups)]
        value_bytes = max(leaf.length, 0) + (_BYTES_PER_NESTED_VALUE if leaf.max_repetition_level else 0)
        bytes_by_group += [chunk.total_uncompressed_size + chunk.num_values * value_bytes for chunk in chunks]
        if any(encoding.startswith("DELTA") for chunk in chunks for encoding in chunk.encodings):
            # Delta-encoded text cannot be read as a dictionary, so it is measured in small batches.
            batch_row_count = 1024 if leaf.physical_type == "BYTE_ARRAY" else batch_row_count
        elif leaf.physical_type == "BYTE_ARRAY":
            text_paths.append(leaf.path)
    check_expansion(
        request.source, bytes_by_group.max(initial=0) if request.is_chunked else bytes_by_group.sum(), request.max_bytes
    )

    # Dictionary encoding lets repeated text be measured before it is copied into each row.
    file = pyarrow.parquet.ParquetFile(stream, read_dictionary=text_paths, buffer_size=1 << 16, pre_buffer=False)
    batches = (batch for group in range(len(bytes_by_group)) for batch in file.iter_batches(batch_row_count, [group]))
    for table in _iter_tables(batches, file.schema_arrow, request):
        table.categorical &= {field.name for field in declared_schema if pa.types.is_dictionary(field.type)}
        yield table


def read_feather(data: bytes, request: ReadRequest) -> Table:
    (table,) = iter_feather_chunks(io.BytesIO(data), request)
    return table


def iter_feather_chunks(stream: IO[bytes], request: ReadRequest) -> Iterator[Table]:
    """Return an iterator over the Feather file `stream`: one table, or chunks if `request.is_chunked`."""
    is_version_1 = stream.read(4) == b"FEA1"
    stream.seek(0)
    if is_version_1:  # uncompressed, and not an Arrow IPC file
        contents = _read_feather_version_1(stream)
        return _iter_tables(
            iter(contents.to_batches(_compute_chunk_row_count(contents.schema))), contents.schema, request
        )
    lengths: list[int] = []
    block = b""
    while new_bytes := stream.read(CHUNK_BYTES):
        block = block[-8:] + new_bytes  # a length may end one block, and its buffer start the next
        # Each compressed buffer is 8-byte aligned and starts with its uncompressed length. Arrow has no API for it.
        words = np.frombuffer(block, "<i8", len(block) // 8)
        candidates = words[:-1][np.isin(words[1:].view("<u4")[::2], _FRAME_MAGIC_NUMBERS)]
        lengths += candidates[(candidates > 0) & (candidates < 1 << 44)].tolist()
    stream.seek(0)
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stream)
    resident_lengths = sorted(lengths)[-3 * len(reader.schema) :] if request.is_chunked else lengths
    check_expansion(request.source, sum(resident_lengths), request.max_bytes)

    def iter_batches() -> Iterator[pa.RecordBatch]:
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            batch.validate(full=True)
            row_count = _compute_chunk_row_count(batch.schema)
            yield from (batch[start : start + row_count] for start in range(0, len(batch), row_count))

    return _iter_tables(iter_batches(), reader.schema, request)


def _read_feather_version_1(stream: IO[bytes]) -> pa.Table:
    """Read `stream` with the private class behind `pyarrow.feather.read_table`.

    Since pyarrow 25 that function emits a `DeprecationWarning` for version 1, and warning filters are process-wide.
    The import is local so that no other format depends on the private module.
    """
    from pyarrow._feather import FeatherReader

    contents = FeatherReader(stream, use_memory_map=False, use_threads=True).read()
    contents.validate(full=True)
    return contents


def _compute_chunk_row_count(schema: pa.Schema) -> int:
    return max(1, CHUNK_BYTES // (8 * max(len(schema), 8)))


def _iter_tables(batches: Iterator[pa.RecordBatch], schema: pa.Schema, request: ReadRequest) -> Iterator[Table]:
    pending_batches, row_count, byte_count, row_offset = list[pa.RecordBatch](), 0, 0, 0
    required_names = request.expected_names | {
        normalize_name(request.training_info.id_column or "") if request.training_info else ""
    }
    for batch in batches:
        if request.is_chunked and (2 * row_count > _compute_chunk_row_count(schema) or byte_count > CHUNK_BYTES):
            yield from_arrow(pa.Table.from_batches(pending_batches, schema), request.source, required_names, row_offset)
            pending_batches, row_count, byte_count, row_offset = [], 0, 0, row_offset + row_count
        row_count, byte_count = row_count + len(batch), byte_count + sum(map(_count_text_bytes, batch.columns))
        request.check_size(row_count, len(schema))
        check_expansion(request.source, byte_count, request.max_bytes)
        pending_batches.append(batch)
    yield from_arrow(pa.Table.from_batches(pending_batches, schema), request.source, required_names, row_offset)


def _count_text_bytes(column: pa.Array) -> int:
    """Return the size of the text in `column` after dictionary decoding, in bytes."""
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        lengths = _get_text_lengths(column.dictionary)
        return 0 if lengths is None else int(lengths[column.indices.drop_null().to_numpy()].sum())
    if pa.types.is_struct(data_type):
        return sum(map(_count_text_bytes, column.flatten()))
    if isinstance(data_type, pa.BaseExtensionType):
        return _count_text_bytes(column.storage)
    if pa.types.is_nested(data_type) and hasattr(column, "values"):
        return _BYTES_PER_NESTED_VALUE * len(column.values) + _count_text_bytes(column.values)
    lengths = _get_text_lengths(column)
    return 0 if lengths is None else int(lengths.sum())


def _get_text_lengths(column: pa.Array) -> np.ndarray | None:
    """Return the byte length of each cell, or None unless `column` has a string or binary type."""
    if column.type in (pa.string_view(), pa.binary_view()):
        return np.frombuffer(column.buffers()[1] or b"", np.int32)[4 * column.offset :: 4][: len(column)]
    if column.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return pc.binary_length(column).fill_null(0).to_numpy()
    return None
