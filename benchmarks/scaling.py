"""Time and peak memory of `generate` and `audit` at 1,000,000 rows and at 10,000,000 (ten copies of them)."""

import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import poisonkit
from benchmarks.measure import Options, measure_process_cost
from poisonkit.data.dataset import FIELDS
from poisonkit.package_data import get_shipped_directory

NAME = "hopper-medium"


def run_benchmark(options: Options) -> Iterator[dict[str, Any]]:
    data = poisonkit.load(NAME)
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            source = Path(directory, "data.hdf5")
            arrays = {key: np.concatenate([getattr(data, key)] * copies) for key in (*FIELDS, "terminals", "timeouts")}
            poisonkit.save(poisonkit.load(arrays, env=data.env), source)
            critic = get_shipped_directory("trained_critics") / f"{NAME}.safetensors"
            for command in (["generate", source, "--critic", critic], ["audit", "data-global.hdf5"]):
                cost = measure_process_cost(
                    "-m", "poisonkit", *command, "--device", options.device, directory=directory
                )
                yield {
                    "verb": command[0],
                    "rows": copies * len(data),
                    "file_mb": source.stat().st_size / 1e6,
                    **asdict(cost),
                }
