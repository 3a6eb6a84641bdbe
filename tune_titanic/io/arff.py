"""Dense ARFF files, tokenized as Weka does. SciPy's reader supports neither strings nor non-ASCII characters."""

import re
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tune_titanic.exceptions import UserError
from tune_titanic.io.columns import add_named_columns, normalize_columns
from tune_titanic.io.request import ReadRequest
from tune_titanic.io.table import Table

_TOKEN = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|%.*|[{}]|[^ \t,%{}]+""")
_DATA_KEYWORD = re.compile(r"^[ \t]*@data\b.*", re.IGNORECASE | re.MULTILINE)
_ESCAPE = re.compile(r"\\(u[0-9a-cA-C][0-9a-fA-F]{3}|.)")
_ESCAPED_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t"}
_DATE_FIELD = re.compile(r"'([^']*)'|([A-Za-z])\2*")
_STRPTIME_DIRECTIVES = {
    pattern: f"%{directive}"
    for directive, patterns in {
        "Y": "y yyyy",
        "y": "yy",
        "m": "M MM",
        "b": "MMM",
        "B": "MMMM",
        "d": "d dd",
        "j": "D DDD",
        "a": "E EEE",
        "A": "EEEE",
        "H": "H HH",
        "I": "h hh",
        "p": "a",
        "M": "m mm",
        "S": "s ss",
        "f": "SSS",
    }.items()
    for pattern in patterns.split()
}
"""The `strptime` directive for each pattern of Java's `SimpleDateFormat`."""


def is_arff(data: bytes) -> bool:
    return re.match(rb"(?i)(?:\s*+%[^\r\n]*+)*+\s*@relation\b", data) is not None


def read_arff(data: bytes, request: ReadRequest) -> Table:
    header, *body = _DATA_KEYWORD.split(data.decode().replace("\r", "\n"), maxsplit=1)
    declarations = [_tokenize_line(line) for line in header.split("\n")]
    attributes = [tokens[1:] for tokens in declarations if len(tokens) > 2 and tokens[0].lower() == "@attribute"]
    lines = [line for line in map(str.strip, "".join(body).split("\n")) if line[:1] not in ("", "%")]
    if not attributes or not body or any(line.startswith("{") for line in lines):
        raise UserError(f"{request.source} is a sparse or incomplete ARFF file. Save it as dense ARFF or as CSV.")
    request.check_size(len(lines), len(attributes))

    table = Table({}, len(lines), request.source, ",")
    rows, has_weights = [], False
    for line in lines:
        row = line.split(",")  # fast path without the tokenizer
        if len(row) != len(attributes) or "%" in line or "{" in line or "\t" in line:
            row = _tokenize_line(line)
            if row[-3::2] == ["{", "}"]:
                row, has_weights = row[:-3], True
        if len(row) != len(attributes):
            raise UserError(
                f"{request.source} has {len(attributes)} attributes, but this row has {len(row)} cells: "
                f"{line[:120]!r}. Correct or remove it."
            )
        rows.append(row)
    columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(len(attributes))]
    columns = [_decode_column(column) for column in columns]
    normalize_columns(columns)
    for index, (name, attribute_type, *arguments) in enumerate(attributes):
        if attribute_type == "{":
            table.categorical.add(_decode_token(name).strip())
        elif attribute_type.lower() == "date" and arguments:
            columns[index] = _parse_dates(columns[index], _decode_token(arguments[0]))
    if has_weights and not request.training_info:
        table.add_note(
            "instance weights in braces are ignored. To use them, add a column and pass its name as `row_weights`."
        )
    return add_named_columns([_decode_token(name) for name, *_ in attributes], columns, table)


def _tokenize_line(line: str) -> list[str]:
    """Return the tokens before any comment. Quoted tokens keep their quotes."""
    tokens = _TOKEN.findall(line)
    return tokens[:-1] if tokens and tokens[-1].startswith("%") else tokens


def _decode_token(token: str) -> str:
    if len(token) < 2 or token[0] not in "'\"" or token[-1] != token[0]:
        return token
    return _ESCAPE.sub(_decode_escape_sequence, token[1:-1]) if "\\" in token else token[1:-1]


def _decode_escape_sequence(match: re.Match[str]) -> str:
    return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _ESCAPED_CHARACTERS.get(match[1], match[1])


def _decode_column(column: pa.Array) -> pa.Array:
    column = pc.utf8_trim_whitespace(column)
    if not pc.match_substring_regex(column, "^['\"]").true_count:
        return column
    encoded = column.dictionary_encode()
    return pa.array(map(_decode_token, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _parse_dates(column: pa.Array, java_format: str) -> pa.Array:
    """Return timestamps, or `column` for date inference if the format has no year, has a zone, or does not match."""
    with suppress(KeyError, ValueError, re.error):
        date_format = _DATE_FIELD.sub(
            lambda field: _STRPTIME_DIRECTIVES[field[0]] if field[2] else field[1], java_format.replace("%", "%%")
        )
        if "%y" in date_format.lower():
            cells = column.to_pandas()
            dates = pd.to_datetime(cells.mask(cells == "?"), format=date_format)
            return pa.array(dates).cast(pa.timestamp("s"), safe=False)
    return column
