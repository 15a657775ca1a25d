"""Converts between the text of table cells and numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
_FORMULA = r"^([=@\t\r]|[-+].*[^\d.eE+-])"
_BOOLEANS = {"true": "1", "false": "0", "yes": "1", "no": "0"}


class InvalidCellError(Exception):
    def __init__(self, row: int) -> None:
        self.row = row


def is_text_type(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return is_text_type(kind.value_type)
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def trim_cells(column: pa.ChunkedArray) -> pa.Array:
    """Return the text without surrounding whitespace, and null where nothing is left."""
    text = pc.utf8_trim_whitespace(column.cast(pa.large_string())).combine_chunks()
    return pc.if_else(pc.equal(text, ""), None, text)


def parse_cells(column: pa.ChunkedArray, decimal: str | None) -> pa.Array:
    """Return text cells as float64, or as lists if they are written like `[1, 2]`. Raises InvalidCellError."""
    text = trim_cells(column)
    if not pc.all(pc.starts_with(text, "[")).as_py():
        return _parse_numbers(text, decimal)
    lists = pc.split_pattern_regex(pc.utf8_trim(text, "[] \n"), r"[\[\]\s,]+")
    try:
        return pa.LargeListArray.from_arrays(
            lists.offsets.cast(pa.int64()), _parse_numbers(lists.values, "."), mask=lists.is_null()
        )
    except InvalidCellError as error:
        raise InvalidCellError(pc.list_parent_indices(lists)[error.row].as_py()) from None


def format_cells(values: np.ndarray, decimal: str | None = ".") -> pa.Array:
    """Return the shortest text that reads back as the same float64. A matrix gives one list for each row."""
    text = pa.array(values.astype(float).reshape(-1), from_pandas=values.ndim == 1).cast(pa.string())
    if values.ndim > 1:
        lists = pa.FixedSizeListArray.from_arrays(text, values.shape[1]).cast(pa.list_(pa.string()))
        return pc.binary_join_element_wise("[", pc.binary_join(lists, ", "), "]", "")
    return pc.replace_substring(text, ".", ",") if decimal == "," else text


def format_flags(flags: np.ndarray, column: pa.Array) -> pa.Array:
    """Return `flags` in the spelling of the text `column`: 1 and 0, or a word in the same letter case."""
    sample = next(iter(column.drop_null()[:1].to_pylist()), "0").strip()
    words = ("no", "yes") if sample.lower() in ("no", "yes") else ("false", "true") if sample.isalpha() else ("0", "1")
    convert = str.upper if sample.isupper() else str.title if sample.istitle() else str
    return pa.array(list(map(convert, words))).take(flags.astype(int))


def escape_formulas(text: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray | pa.Array:
    """Prefix an apostrophe to each cell that a spreadsheet would evaluate."""
    text = text.cast(pa.string())
    return pc.if_else(pc.match_substring_regex(text, _FORMULA), pc.binary_join_element_wise("'", text, ""), text)


def _parse_numbers(text: pa.Array, decimal: str | None) -> pa.Array:
    # Separators of thousands are unambiguous in a number that also has a decimal mark.
    mark, separator = (",", r"[. \x{a0}\x{202f}]") if decimal == "," else (r"\.", r"[, \x{a0}\x{202f}]")
    is_grouped = pc.match_substring_regex(text, rf"^-?\d{{1,3}}({separator}\d{{3}})+{mark}\d+$")
    if pc.any(is_grouped).as_py():
        text = pc.if_else(is_grouped, pc.replace_substring_regex(text, separator, ""), text)
    if decimal == ",":  # a point may then separate thousands, so it is invalid
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    indices = pc.index_in(pc.utf8_lower(text), pa.array(list(_BOOLEANS), text.type))
    text = pc.coalesce(pa.array(list(_BOOLEANS.values()), text.type).take(indices), text)
    if (row := pc.index(pc.match_substring_regex(text, _NUMBER), False).as_py()) >= 0:
        raise InvalidCellError(row)
    return text.cast(pa.float64())
