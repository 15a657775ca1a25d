"""CPU seconds of `load` for a table of 1,000,000 rows and for directories of episode files, beside pyarrow's read."""

import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import poisonkit
from benchmarks.measure import Options
from poisonkit.progress import logger

ROW_COUNT = 1_000_000
FILE_COUNTS = (1_000, 10_000)
EPISODE_FILE_ROWS = 20
LIBRARY_FUNCTIONS = {
    "csv": (pyarrow.csv.read_csv, pyarrow.csv.write_csv),
    "parquet": (pyarrow.parquet.read_table, pyarrow.parquet.write_table),
}


def generate_table(row_count: int) -> pa.Table:
    """17 observations, 6 actions, a reward and a flag, in episodes of 1,000 rows."""
    rng, rows = np.random.default_rng(0), np.arange(row_count)
    names = [*(f"obs_{index}" for index in range(17)), *(f"action_{index}" for index in range(6)), "reward"]
    columns = {name: rng.normal(size=row_count).round(6) for name in names}
    return pa.table({"episode_id": rows // 1000, **columns, "terminated": rows % 1000 == 999})


def measure_cpu_seconds(function: Callable[[], object], repeats: int, reuse_memory: bool) -> float:
    """The median of `repeats` calls, summed over the threads of this process.

    Arrow keeps freed memory, which spares a repeated read the page faults of a first one, unless that is released.
    """
    durations = []
    for _ in range(repeats):
        if not reuse_memory:
            pa.default_memory_pool().release_unused()
        start = time.process_time()
        function()
        durations.append(time.process_time() - start)
    return statistics.median(durations)


def compare_reads(path: Path, format_name: str, repeats: int, reuse_memory: bool) -> dict[str, Any]:
    files, read_table = sorted(path.iterdir()) if path.is_dir() else [path], LIBRARY_FUNCTIONS[format_name][0]
    bare = measure_cpu_seconds(lambda: [read_table(file) for file in files], repeats, reuse_memory)
    seconds = measure_cpu_seconds(partial(poisonkit.load, path), repeats, reuse_memory)
    case = {"format": format_name, "files": len(files), "reuse_memory": reuse_memory}
    return case | {"cpu_seconds": seconds, "pyarrow_cpu_seconds": bare, "ratio": seconds / bare}


def run_benchmark(options: Options) -> Iterator[dict[str, Any]]:
    logger.setLevel(logging.ERROR)
    table = generate_table(ROW_COUNT)
    for format_name, (_, write_table) in LIBRARY_FUNCTIONS.items():
        with tempfile.TemporaryDirectory() as directory:
            write_table(table, path := Path(directory, f"log.{format_name}"))
            for reuse_memory in (False, True):
                yield {"rows": ROW_COUNT} | compare_reads(path, format_name, 5, reuse_memory)
        for file_count in FILE_COUNTS:
            with tempfile.TemporaryDirectory() as directory:
                for index in range(file_count):
                    episode = table.slice(index * EPISODE_FILE_ROWS, EPISODE_FILE_ROWS).drop_columns("episode_id")
                    write_table(episode, Path(directory, f"{index}.{format_name}"))
                yield {"rows": file_count * EPISODE_FILE_ROWS} | compare_reads(Path(directory), format_name, 1, False)
