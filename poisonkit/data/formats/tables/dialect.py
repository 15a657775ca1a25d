"""Finds the delimiter, header row and decimal mark of a delimited text file, from its first lines."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from poisonkit.data.formats.signatures import diagnose_content
from poisonkit.errors import PoisonkitError

DELIMITERS = (",", ";", "\t", "|")
SAMPLE_BYTES = 2**20
SAMPLE_RECORDS = 100
BOM = "\ufeff"
DECIMAL_COMMA = r"^\s*[-+]?\d*,\d+([eE][-+]?\d+)?\s*$"
_DECIMAL_POINT = r"\s*[-+]?\d*\.\d+([eE][-+]?\d+)?\s*"
_THOUSANDS = r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*"
_VALUE = re.compile(r"\s*([-+]?[\d.,]*\d[.]?(e[-+]?\d+)?|[-+]?inf|nan|true|false|\[[^a-df-z]*\])\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    header: tuple[str, ...]  # the names as written
    preamble: str  # all text before the first data row: a BOM, title rows and the header
    decimal: str | None = "."  # None if no sampled number has a fraction
    line_terminator: str = "\n"
    quotes_all: bool = False
    encoding: str = "utf-8"


def detect_dialect(sample: str, path: Path, decimal: str | None = None) -> Dialect:
    """The delimiter is the one that yields the most numbers, and the header is the first row with the most text."""
    samples = {delimiter: _sample_records(sample, delimiter) for delimiter in DELIMITERS}
    delimiter = max(DELIMITERS, key=lambda delimiter: _score_records(samples[delimiter]))
    if not (records := samples[delimiter]):
        raise diagnose_content(path, "has no columns separated by commas, semicolons or tabs. Export it as CSV.")
    index = max(range(len(records)), key=lambda index: _count_text_cells(records[index][0]))
    header, offset = records[index]
    if 2 * _count_text_cells(header) <= sum(map(bool, header)):
        raise diagnose_content(
            path, f"has no header row with a name for each of its {len(header)} columns. Add one above the data."
        )
    cells = (cell for record, _ in records[index + 1 :] for cell in record)
    line_end = re.search(r"(\r\n|\r|\n)\Z", sample[:offset])
    first_line = sample[offset:].partition("\n")[0]
    return Dialect(
        delimiter,
        tuple(header),
        sample[:offset],
        decimal or detect_decimal(cells, path.name),
        line_end[0] if line_end else "\n",
        first_line.count(f'"{delimiter}"') == len(header) - 1,
    )


def detect_decimal(cells: Iterable[str], name: str) -> str | None:
    """Return the decimal mark of most `cells`. Raises if every comma could also separate thousands."""
    distinct = list(dict.fromkeys(cells))
    with_comma = [cell for cell in distinct if re.match(DECIMAL_COMMA, cell)]
    point_count = sum(bool(re.fullmatch(_DECIMAL_POINT, cell)) for cell in distinct)
    if point_count >= len(with_comma):
        return "." if point_count else None
    if all(re.fullmatch(_THOUSANDS, cell) for cell in with_comma):
        raise PoisonkitError(
            f"{name} has numbers such as {with_comma[0]!r}, whose comma may be a decimal mark or separate thousands. "
            "Give --set format.decimal=, if it is a decimal mark, or else export the numbers without separators."
        )
    return ","


def iterate_records(text: str, delimiter: str, strict: bool = False) -> Iterator[tuple[list[str], int, int]]:
    """Yield the cells of each record that is not blank, the offset of its end in `text`, and its last line number."""
    stream = io.StringIO(text, newline="")
    stream.seek(text.startswith(BOM))
    reader = csv.reader(stream, delimiter=delimiter, strict=strict)
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield cells, stream.tell(), reader.line_num


def is_value(cell: str) -> bool:
    """Return whether `cell` is a number, a boolean or a list of numbers."""
    return _VALUE.fullmatch(cell) is not None


def _sample_records(sample: str, delimiter: str) -> list[tuple[list[str], int]]:
    """Return the first records that have the most common number of cells, if that is two or more."""
    records: list[tuple[list[str], int]] = []
    with contextlib.suppress(csv.Error):  # a cell is too long for the csv module
        for cells, offset, _ in itertools.islice(iterate_records(sample, delimiter), SAMPLE_RECORDS):
            records.append((cells, offset))
    widths = Counter(len(cells) for cells, _ in records)
    width = max(widths, key=lambda width: widths[width] * width, default=0)
    if records and all(not cells[-1] for cells, _ in records if len(cells) == width):
        first_cells, offset = records[0]  # a logger may end each line but the header with a delimiter
        records[0] = first_cells + [""] * (len(first_cells) == width - 1), offset
    return [(cells, offset) for cells, offset in records if len(cells) == width > 1]


def _score_records(records: list[tuple[list[str], int]]) -> float:
    cells = [cell for record, _ in records for cell in record]
    return (sum(map(is_value, cells)) + 0.5) ** 2 / len(cells) if cells else 0


def _count_text_cells(cells: list[str]) -> int:
    return sum(bool(cell.strip()) and not is_value(cell) for cell in cells)
