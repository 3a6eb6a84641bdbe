"""Encoding detection and conversion of text files to UTF-8."""

import codecs
from collections.abc import Iterable, Iterator

import chardet

from tune_titanic.exceptions import UserError
from tune_titanic.io.request import ReadRequest
from tune_titanic.io.table import Table

_UNICODE_ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
)
_CODE_PAGES = (
    "cp1252",
    "cp1251",
    "koi8-r",
    "cp1253",
    "cp1255",
    "cp1256",
    "cp874",
    "gb18030",
    "cp932",
    "euc_jp",
    "cp949",
)
"""Big5 and other Latin code pages are omitted: chardet reports them for Windows-1252 files with few accents."""


def convert_to_utf8(blocks: Iterable[bytes], request: ReadRequest) -> Iterator[tuple[bytes, str | None]]:
    """Yield each of the `blocks` as UTF-8, with the file's encoding, or None while that is ASCII or Unicode.

    An incomplete character at the end of a truncated file is dropped.
    """
    training_encoding = request.training_info.encoding if request.training_info else None
    encoding, decoder = "ascii", codecs.getincrementaldecoder("ascii")()
    try:
        for block_index, data in enumerate(blocks):
            if not block_index or (encoding == "ascii" and not data.isascii()):
                encoding = request.options.encoding or detect_encoding(data, training_encoding) or ""
                if not encoding:
                    raise LookupError(
                        "it is not a text table in a known encoding, nor Excel, Parquet, Feather or Stata"
                    )
                "".encode(encoding)  # raises LookupError for a non-text codec
                decoder = codecs.getincrementaldecoder(encoding)()
            text = data if encoding == "ascii" and data.isascii() else decoder.decode(data).encode()
            is_unicode = codecs.lookup(encoding).name.startswith(("ascii", "utf"))
            yield text.removeprefix(codecs.BOM_UTF8), None if is_unicode else encoding
    except (LookupError, UnicodeError) as error:
        raise UserError(f"{request.source} cannot be decoded ({error}). Pass its encoding as `encoding`.") from error


def record_encoding(table: Table, encoding: str | None, request: ReadRequest) -> Table:
    table.encoding = encoding
    if encoding and not request.options.encoding:
        table.add_note(f"read as {encoding}. If characters are decoded incorrectly, pass `encoding`.")
    return table


def detect_encoding(data: bytes, training_encoding: str | None) -> str | None:
    return chardet.detect(
        data,
        max_bytes=chardet.DEFAULT_MAX_BYTES if data.isascii() else len(data),  # non-ASCII bytes may occur late
        compat_names=False,
        include_encodings=_UNICODE_ENCODINGS + ((training_encoding,) if training_encoding else _CODE_PAGES),
        no_match_encoding=training_encoding,
    )["encoding"]
