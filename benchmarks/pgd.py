"""The default PGD schedule against 100 small steps, on the same rows and critic."""

import time
from collections.abc import Iterator
from typing import Any

import poisonkit
from benchmarks.measure import Options

# Rows attacked. The timing that counts is the first; the others check the drop in Q on every task and field.
CASES = [("walker2d-medium", "observations", 300_000)]
CASES += [
    (f"{task}-medium-replay", field, 10_000)
    for task in ("halfcheetah", "hopper", "walker2d")
    for field in ("observations", "actions")
]
SCHEDULES = {"default": {}, "plain": {"pgd_steps": 100, "pgd_step_size": 0.01}}


def run_benchmark(options: Options) -> Iterator[dict[str, Any]]:
    for name, field, rows in CASES:
        data = poisonkit.load(name)
        row: dict[str, Any] = {"dataset": name, "field": field, "rows": rows}
        for schedule, settings in SCHEDULES.items():
            started = time.perf_counter()
            attack = {"method": "pgd", "fields": field, "rate": rows / len(data), "settings": settings}
            effect = poisonkit.generate(data, **attack, device=str(options.device)).summary["critic"]
            row[f"{schedule}_seconds"] = time.perf_counter() - started
            row[f"{schedule}_fall_in_q"] = effect["q_before"] - effect["q_after"]
        yield row
