"""Reads and writes one delimited text file."""

import codecs
import csv
import dataclasses
import functools
import itertools
import re
from collections import Counter
from pathlib import Path
from typing import Final

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from poisonkit.data import limits
from poisonkit.data.flattening import make_printable
from poisonkit.data.formats.signatures import diagnose_content
from poisonkit.data.formats.tables.dialect import SAMPLE_BYTES, Dialect, detect_dialect, iterate_records
from poisonkit.errors import PoisonkitError

BLOCK_BYTES = 2**20
SUMMARY_LABEL = re.compile(r"\s*((grand )?totals?|sum|average|mean):?\s*", re.IGNORECASE)
WRITE_BATCH_ROWS = 10_000


def read_delimited(
    path: Path, encoding: str, decimal: str | None, previous: Dialect | None = None, as_text: bool = False
) -> tuple[pa.Table, Dialect]:
    """Return the rows that are not blank. `previous` is the dialect of another file, used if the header is the same.

    Columns have inferred types, or with `as_text` hold each cell as it is written.
    """
    byte_count = path.stat().st_size
    limits.require_at_most(byte_count, limits.MAX_BYTES, "bytes", path.name)
    limits.require_memory_for(2 * byte_count, path.name)
    with path.open("rb") as stream:
        sample = _decode_text(stream.read(SAMPLE_BYTES), encoding, path)
    if previous and sample.startswith(previous.preamble):
        dialect = previous
    else:
        dialect = dataclasses.replace(detect_dialect(sample, path, decimal), encoding=encoding)
    names = _parse_header(dialect.header, path.name)
    if byte_count > limits.MAX_ROWS * len(names):
        limits.require_at_most(_count_lines(path), limits.MAX_ROWS, "rows", path.name)
    if not sample[len(dialect.preamble) :].strip():
        raise PoisonkitError(f"{path.name} has a header and no rows. Export it again.")
    try:
        table = _parse_rows(path, dialect, names, as_text)
    except pa.ArrowInvalid:
        _require_closed_quotes(path, dialect)
        _require_equal_widths(path, dialect)
        raise
    if any(pa.types.is_binary(kind) for kind in table.schema.types):
        _decode_text(path.read_bytes(), encoding, path)
    text_columns = (column for column in table.itercolumns() if pa.types.is_string(column.type))
    if any(pc.any(pc.match_substring(column, dialect.line_terminator[-1])).as_py() for column in text_columns):
        _require_closed_quotes(path, dialect)
    table = _drop_blank_rows(table)
    _require_no_summary_row(table, path.name)
    return table, dialect


def write_delimited(table: pa.Table, path: Path, dialect: Dialect) -> None:
    """Write `table`, whose columns are text. The preamble is kept, but for a header whose columns have changed."""
    with path.open("w", encoding=dialect.encoding, newline="") as stream:
        quoting: Final = csv.QUOTE_ALL if dialect.quotes_all else csv.QUOTE_MINIMAL
        writer = csv.writer(
            stream, delimiter=dialect.delimiter, lineterminator=dialect.line_terminator, quoting=quoting
        )
        written_names = dict(zip(_parse_header(dialect.header, path.name), dialect.header, strict=True))
        if list(written_names) == table.column_names:
            stream.write(dialect.preamble)
        else:
            offsets = [int(dialect.preamble.startswith("\ufeff"))]
            offsets += [offset for _, offset, _ in iterate_records(dialect.preamble, dialect.delimiter)][:-1]
            stream.write(dialect.preamble[: offsets[-1]])
            writer.writerow(written_names.get(name, name) for name in table.column_names)
        for batch in table.to_batches(WRITE_BATCH_ROWS):
            writer.writerows(zip(*(column.to_pylist() for column in batch.columns), strict=True))


def find_line_number(path: Path, dialect: Dialect, row: int) -> int:
    """Return the line, counted from 1, of the row with index `row` in the result of `read_delimited`."""
    records = iterate_records(_decode_text(path.read_bytes(), dialect.encoding, path), dialect.delimiter)
    lines = (line for _, offset, line in records if offset > len(dialect.preamble))
    return next(itertools.islice(lines, row, None))


def _decode_text(data: bytes, encoding: str, path: Path) -> str:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(data)
    except UnicodeError as error:
        raise diagnose_content(
            path,
            f"is not text in {encoding} ({error}). Save it as UTF-8, or give its encoding, as in "
            '--set format.encoding=cp1252 (in a study, format.encoding = "cp1252").',
        ) from None


@functools.lru_cache(maxsize=1)
def _list_names(header: tuple[str, ...]) -> list[str]:
    return [make_printable(" ".join(cell.split())) or f"column {index + 1}" for index, cell in enumerate(header)]


def _parse_header(header: tuple[str, ...], name: str) -> list[str]:
    limits.require_at_most(len(header), limits.MAX_KEYS, "columns", name)
    names = _list_names(header)
    if len(set(names)) < len(names):
        raise PoisonkitError(f"{name} has two columns named {Counter(names).most_common(1)[0][0]!r}. Rename one.")
    return names


def _parse_rows(path: Path, dialect: Dialect, names: list[str], as_text: bool) -> pa.Table:
    with pa.OSFile(str(path)) as stream:
        is_large = stream.size() > BLOCK_BYTES
        source = stream
        if codecs.lookup(dialect.encoding).name != "utf-8":
            source = pa.BufferReader(stream.read().decode(dialect.encoding).encode())
        source.seek(len(dialect.preamble.encode()))
        return pyarrow.csv.read_csv(
            source,
            pyarrow.csv.ReadOptions(column_names=names, use_threads=is_large, block_size=BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(f' \t"{dialect.delimiter}') else "skip",
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()) if as_text else None,
                null_values=[""],
                strings_can_be_null=True,
                decimal_point=dialect.decimal or ".",
            ),
        )


def _require_closed_quotes(path: Path, dialect: Dialect) -> None:
    """pyarrow reads everything after an unclosed quote as one cell, which would lose the following rows."""
    text, line_count = _decode_text(path.read_bytes(), dialect.encoding, path), 0
    try:
        for *_, line_count in iterate_records(text, dialect.delimiter, strict=True):  # noqa: B007
            pass
    except csv.Error as error:
        raise PoisonkitError(
            f"{path.name} has an unclosed quote after line {line_count} ({error}). Close or remove it."
        ) from None


def _require_equal_widths(path: Path, dialect: Dialect) -> None:
    records = iterate_records(_decode_text(path.read_bytes(), dialect.encoding, path), dialect.delimiter)
    for cells, offset, line in records:
        if offset > len(dialect.preamble) and len(cells) != len(dialect.header):
            raise PoisonkitError(
                f"{path.name} has {len(cells)} cells on line {line} and {len(dialect.header)} in its header, so it is "
                "truncated or inconsistent. Correct or remove that line."
            )


def _drop_blank_rows(table: pa.Table) -> pa.Table:
    if any(not column.null_count and not pa.types.is_string(column.type) for column in table.itercolumns()):
        return table
    is_blank = pa.scalar(True)
    for column in table.itercolumns():
        is_text = pa.types.is_string(column.type)
        is_blank = pc.and_(is_blank, pc.utf8_is_space(column).fill_null(True) if is_text else column.is_null())
        if not pc.any(is_blank).as_py():
            return table
    return table.filter(pc.invert(is_blank))


def _require_no_summary_row(table: pa.Table, name: str) -> None:
    for column in (table[field.name] for field in table.schema if pa.types.is_string(field.type) and len(table) > 1):
        previous, last = column[-2:].to_pylist()
        if last != previous and SUMMARY_LABEL.fullmatch(last or ""):
            raise PoisonkitError(f"The last row of {name} is labelled {last!r}, so it is no transition. Remove it.")


def _count_lines(path: Path) -> int:
    """Stops counting once the count exceeds MAX_ROWS."""
    count = 0
    with path.open("rb") as stream:
        while count <= limits.MAX_ROWS and (block := stream.read(BLOCK_BYTES)):
            count += block.count(b"\n")
    return count
