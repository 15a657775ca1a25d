"""The CSV files in docs/results, to which long measurements add rows as they finish."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

import filelock

from poisonkit.data.sources.cache import get_cache_root
from poisonkit.report.spreadsheets import write_csv

RESULTS = Path("docs/results")


def read_rows(name: str, /, **where: object) -> list[dict[str, str]]:
    path = RESULTS / f"{name}.csv"
    rows = csv.DictReader(path.read_text().splitlines()) if path.exists() else ()
    return [row for row in rows if all(row[key] == str(value) for key, value in where.items())]


def add_rows(name: str, rows: Sequence[Mapping[str, object]]) -> None:
    with filelock.FileLock(get_cache_root() / "benchmarks" / f"{name}.lock"):
        # Left as text, a negative number would be escaped as a formula.
        kept = [{key: float(text) if text[:1] == "-" else text for key, text in row.items()} for row in read_rows(name)]
        write_csv(RESULTS / f"{name}.csv", [*kept, *rows])
