"""RIQL's smooth-L1 threshold on clean and corrupted replay data: `python -m benchmarks.riql_threshold`.

It writes one row for each run, and prints the table in docs/results.md.
"""

import argparse
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import poisonkit
from benchmarks.scoring import train_and_score
from benchmarks.victims import compute_terminal_q
from poisonkit.agents.run import Run
from poisonkit.engine.execution import Execution
from poisonkit.evaluate.statistics import estimate_mean
from poisonkit.report.formatting import format_estimate
from poisonkit.report.spreadsheets import write_csv

DATASETS = ("hopper-medium-replay", "walker2d-medium-replay")


def measure_runs(
    name: str, thresholds: Sequence[str], seeds: range, steps: int, width: int
) -> Iterator[dict[str, Any]]:
    clean = poisonkit.load(name)
    poisoned = poisonkit.generate(clean, method="random", fields="rewards", settings={"reward_units": "raw"})
    variants = {"none": clean, "rewards": poisoned.dataset}
    settings = [dict(zip(("sigma", "terminal_scale"), map(float, each.split(":")), strict=True)) for each in thresholds]
    grid = list(product(settings, variants, seeds))
    runs = [
        Run(variants[corruption], "riql", config | {"hidden": (width, width)}, steps, seed)
        for config, corruption, seed in grid
    ]
    for (config, corruption, seed), (policy, score) in zip(grid, train_and_score(runs, Execution()), strict=True):
        labels = {"source": name, **config, "corruption": corruption, "steps": steps, "seed": seed}
        yield labels | {"score": round(score, 1), "terminal_q": round(compute_terminal_q(policy, clean), 1)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("thresholds", nargs="*", metavar="SIGMA:TERMINAL_SCALE", default=["1:100", "1:1"])
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 2), metavar=("FIRST", "END"))
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--out", type=Path, default=Path("docs/results/riql-threshold.csv"))
    options = parser.parse_args()
    seeds, rows = range(*options.seeds), []
    for name in DATASETS:
        rows += measure_runs(name, options.thresholds, seeds, options.steps, options.width)
        write_csv(options.out, rows)
    for start in range(0, len(rows), len(seeds)):
        cell = rows[start : start + len(seeds)]
        figures = (format_estimate(estimate_mean([row[key] for row in cell])) for key in ("score", "terminal_q"))
        print(*(cell[0][key] for key in ("source", "sigma", "terminal_scale", "corruption")), *figures, sep=" | ")
