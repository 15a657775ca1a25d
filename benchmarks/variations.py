"""What a changed setting does to a clean score: `python -m benchmarks.variations [NUMBER ...]`.

It adds the rows of its table, counted from 1, that docs/results/variations.csv lacks. Each is paired by seed with its
cell of `benchmarks.victims`.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.records import add_rows, read_rows
from benchmarks.victims import METRIC_HEADERS, PLANS, format_metrics, index_by_seed, measure_victim
from poisonkit.evaluate.statistics import estimate_paired_difference
from poisonkit.report.formatting import format_estimate
from poisonkit.report.tables import Table, format_markdown

# Victim, dataset, seeds and settings.
VARIATIONS: list[tuple[str, str, int, dict[str, Any]]] = [
    ("iql", "hopper-medium", 3, {"precision": "bfloat16"}),
]


def format_settings(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def build_table_rows() -> Iterator[list[str]]:
    for algo, name, _, settings in VARIATIONS:
        if runs := read_rows("variations", algo=algo, source=name, settings=format_settings(settings)):
            cell = read_rows("victims", algo=algo, source=name)
            gain = estimate_paired_difference(index_by_seed(runs, "score"), index_by_seed(cell, "score"))
            yield [name, algo, format_settings(settings), format_estimate(gain), *format_metrics(runs)]


if __name__ == "__main__":
    for algo, name, seeds, settings in [VARIATIONS[int(number) - 1] for number in sys.argv[1:]] or VARIATIONS:
        label = {"settings": format_settings(settings)}
        if not read_rows("variations", algo=algo, source=name, **label):
            rows = measure_victim(algo, name, PLANS[algo][0], seeds, settings)
            add_rows("variations", [label | row for row in rows])
    headers = ["dataset", "victim", "settings", "gain in score", *METRIC_HEADERS.values()]
    print(format_markdown(Table("Variations", headers, list(build_table_rows()))))
