"""Whole commands on a GPU: `audit` and `generate` beside the same machine's CPU, and the overhead of a long `train`."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import poisonkit
from benchmarks.measure import Options, measure_process_cost, measure_seconds

DATASET = "walker2d-medium"
TRAINING_STEPS = 1_000_000
CALLS = {
    "generate global": partial(poisonkit.generate, method="global"),
    "generate pgd": partial(poisonkit.generate, method="pgd"),
    "audit": poisonkit.audit,
}


def run_benchmark(options: Options) -> Iterator[dict[str, Any]]:
    if options.device.type != "cuda":
        return
    with tempfile.TemporaryDirectory() as directory:
        poisoned = Path(directory, "poisoned.hdf5")
        poisonkit.generate(DATASET, method="global", out=poisoned)
        for name, call in CALLS.items():
            # Each call gets a new Dataset, which has cached no hash or statistic. The first GPU call compiles kernels.
            source = poisoned if name == "audit" else DATASET
            devices = {"first_gpu": options.device, "gpu": options.device, "cpu": "cpu"}
            yield {"command": name} | {
                f"{label}_seconds": measure_seconds(partial(call, poisonkit.load(source), device=str(device)))
                for label, device in devices.items()
            }
        train = "-m", "poisonkit", "train", poisoned, "--seeds", 5, "--device", options.device, "--out"
        cold = measure_process_cost(*train, Path(directory, "cold"), "--steps", 5_000)
        warm = measure_process_cost(*train, Path(directory, "warm"), "--steps", TRAINING_STEPS)
        summary = json.loads(Path(directory, "warm", "summary.json").read_text())
        update_seconds = TRAINING_STEPS * len(summary["runs"]) / summary["steps_per_second"]
        yield {"command": "train 5,000 steps", "first_gpu_seconds": cold.seconds}
        yield {"command": "train 1,000,000 steps", "gpu_seconds": warm.seconds, "update_seconds": update_seconds}
