"""Escaping the cells that a spreadsheet could run as a command, a function or a reference to other data.

All patterns are RE2, and ignore case.
"""

import pyarrow as pa
import pyarrow.compute as pc

_INVISIBLE = r"[\s\p{Cc}\p{Cf}\p{Z}]"
_FORMULA_PREFIX = rf"^{_INVISIBLE}*[=+\-@\x{{ff1d}}\x{{ff0b}}\x{{ff0d}}\x{{ff20}}]"
_CELL = r"(?:\$?(?:[a-z]{1,2}|[a-w][a-z]{2}|x[a-e][a-z]|xf[a-d])\$?0*[1-9]\d{0,6}|r\d+c\d*|rc\d+)"
_OPERAND = rf"(?:{_CELL}|\d+(?:e[+-]?\d+)?|true|false)"
_OPERATOR = r"[-+/=][-+]*"

_TOKEN = r"^[-+][\w+/=-]*$"
"""The alphabets of base64 and base64url, in which nothing but a cell reference can be expressed."""
_REFERENCE_EXPRESSION = rf"^[-+=]+(?:{_OPERAND}{_OPERATOR})*{_CELL}(?:{_OPERATOR}{_OPERAND})*$"
"""A token that evaluates to other cells' data. Any further name in it would be undefined, and yield only an error."""
_ACTIVE_SYNTAX = "|".join(
    (
        r"^=.*[^-+=@/\s]",  # an explicit formula
        r"\|",  # DDE: cmd|'/c calc'!A0
        r"\pL[\pL\pN_.]*\s*\(",  # a function call
        r"!\s*[$\pL\pN_]|'\s*#|\[.*\]",  # a sheet, a file or a structured reference
        rf"(?:^|\W){_CELL}\b",
        r"\b[a-z]{1,3}\s*:\s*\$?[a-z]{1,3}\b",  # a range of columns
        r"\d\s*:\s*(?:\$\d+|\d|\d{3,})\b",  # a range of rows, unless it is a time or an offset such as +05:30
    )
)


def escape_formulas(cells: pa.Array) -> tuple[pa.Array, int]:
    """Return the non-null strings `cells` with `'` before each active formula, and the number of those."""
    has_prefix = pc.match_substring_regex(cells, _FORMULA_PREFIX)
    if not has_prefix.true_count:
        return cells, 0
    is_active = pc.replace_with_mask(has_prefix, has_prefix, _detect_active_formulas(cells.filter(has_prefix)))
    return pc.if_else(is_active, pc.binary_join_element_wise("'", cells, ""), cells), is_active.true_count


def _detect_active_formulas(cells: pa.Array) -> pa.Array:
    """Return a mask of the `cells` that a spreadsheet could execute.

    Spreadsheets read full-width characters as ASCII and skip control characters, so those are normalized first.
    """
    cells = pc.utf8_normalize(cells, "NFKC")
    cells = pc.replace_substring_regex(cells, rf"^{_INVISIBLE}+|[\x00-\x08\x0b\x0c\x0e-\x1f\p{{Cf}}]", "")

    def compute_match_mask(pattern: str) -> pa.Array:
        return pc.match_substring_regex(cells, f"(?is){pattern}")

    return pc.if_else(
        compute_match_mask(_TOKEN), compute_match_mask(_REFERENCE_EXPRESSION), compute_match_mask(_ACTIVE_SYNTAX)
    )
