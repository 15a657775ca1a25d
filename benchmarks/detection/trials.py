"""Trials, and the file that holds one JSON record for each finished trial."""

import json
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Trial = tuple[Record, Callable[[], Record]]  # a description, and the function that measures it


def read_records(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def select_records(records: Iterable[Record], **expected: object) -> list[Record]:
    return [record for record in records if expected.items() <= record["trial"].items()]


def run_trials(trials: Iterable[Trial], path: Path) -> None:
    """Append the records that `path` lacks. A trial that raises is recorded with its `error`, and counts as a miss."""
    finished = [record["trial"] for record in read_records(path)]
    path.parent.mkdir(parents=True, exist_ok=True)
    for description, measure in trials:
        if description in finished:
            continue
        try:
            record, seconds = measure_cpu_time(measure)
        except Exception as error:
            traceback.print_exc()
            record, seconds = {"error": f"{type(error).__name__}: {error}"}, 0
        with path.open("ab", buffering=0) as file:  # one write, so that several processes can share the file
            file.write(json.dumps({"trial": description, **record}).encode() + b"\n")
        outcome = record.get("error") or record.get("skipped") or record.get("miss") or record["verdict"]
        print(*description.values(), f"({seconds:.0f} s):", outcome, flush=True)


def measure_cpu_time(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*arguments, **keywords), round(time.process_time() - start, 2)
