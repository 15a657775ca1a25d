"""A warm `generate` against its floor: import torch, read the file, one critic pass over it, write the file."""

import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

import poisonkit
from benchmarks.measure import Options, measure_process_cost
from poisonkit.package_data import get_shipped_directory

NAME, REPEATS = "walker2d-medium", 3
IMPORTS = "import poisonkit.cli.main, poisonkit.api.generate"
BASELINE_SCRIPT = """
import sys, h5py, torch, safetensors.torch
source, critic, device = sys.argv[1:]
with h5py.File(source) as file:
    arrays = {key: file[key][:] for key in file}
w = safetensors.torch.load_file(critic, device)

def net(name, copy, x):
    for layer in (0, 2, 4):
        x = torch.addmm(w[f"{name}.{layer + 1}"][copy], x.relu_() if layer else x, w[f"{name}.{layer}"][copy])
    return x

size = 2048 if device == "cpu" else 262144
inputs = [torch.from_numpy(arrays[key]).split(size) for key in ("observations", "actions", "next_observations")]
for s, a, s2 in zip(*inputs):
    sa = torch.cat([s, a], 1).to(device)
    (net("v", 0, s2.to(device)) - net("q", 0, sa) - net("q", 1, sa)).cpu()
with h5py.File("floor.hdf5", "w") as file:
    file.update(arrays)
"""


def run_benchmark(options: Options) -> Iterator[dict[str, Any]]:
    path = poisonkit.load(NAME).path
    command = f"-m poisonkit generate --method global --budget 0.5 {NAME} --force --device {options.device}".split()
    floor = (
        "-c",
        BASELINE_SCRIPT,
        path,
        get_shipped_directory("trained_critics") / f"{NAME}.safetensors",
        options.device,
    )
    with tempfile.TemporaryDirectory() as directory:
        pairs = [
            (measure_process_cost(*command, directory=directory), measure_process_cost(*floor, directory=directory))
            for _ in range(REPEATS)
        ]
    ours, least = (statistics.median(cost.seconds for cost in costs) for costs in zip(*pairs, strict=True))
    imports = measure_process_cost("-c", IMPORTS)
    memory, size = max(cost.peak_mb for cost, _ in pairs) - imports.peak_mb, path.stat().st_size / 1e6
    yield {
        "seconds": ours,
        "floor_seconds": least,
        "times_floor": ours / least,
        "import_seconds": imports.seconds,
        "mb_beyond_imports": memory,
        "times_dataset": memory / size,
    }
