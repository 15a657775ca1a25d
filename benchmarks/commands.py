"""Each verb through the command line and the Python API, on a small input of an untuned shape and on a built-in."""

import tempfile
from collections.abc import Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import poisonkit
from benchmarks.measure import Options, make_noise_dataset, measure_process_cost, measure_seconds
from poisonkit.data.dataset import Dataset
from poisonkit.data.sources.collection import collect_transitions
from poisonkit.package_data import get_shipped_directory

LARGE = "walker2d-medium"
STUDY = """
datasets = ["{}"]
env = "Walker2d-v5"
seeds = 2
steps = 200
suites = []
attacks = [{{ method = "random" }}]
victims = [{{ algo = "iql" }}]
"""


def _iterate_cases() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The verb, its input and its options. The inputs are written to the working directory."""
    poisonkit.save(make_noise_dataset(5_000, 40, 12), "noise.hdf5")
    walks = collect_transitions("Walker2d-v5", 5_000, replay=False, description="Collecting")
    poisonkit.save(Dataset.from_arrays(walks), "walker.hdf5")
    verbs = {"generate": {"method": "random"}, "pretrain": {"steps": 200}, "train": {"steps": 200, "seeds": 1}}
    for verb, settings in (verbs | {"audit": {}}).items():
        yield from ((verb, source, settings) for source in ("noise.hdf5", LARGE))
    for source in ("walker.hdf5", LARGE):
        stem = Path(source).stem
        poisonkit.generate(source, method="random", rate=0.01, out=f"{stem}-poisoned.hdf5")
        Path(f"{stem}.toml").write_text(STUDY.format(source))
        yield "clean", f"{stem}-poisoned.hdf5", {}
        yield "study", f"{stem}.toml", {}
    yield "surface", str(get_shipped_directory("trained_critics") / f"{LARGE}.safetensors"), {"grid": 5}


def run_benchmark(options: Options) -> Iterator[dict[str, Any]]:
    yield {"verb": "--help", "source": None, "cli_seconds": measure_process_cost("-m", "poisonkit", "--help").seconds}
    poisonkit.train(
        make_noise_dataset(1_000, 3, 1), steps=2, seeds=1
    )  # the API's figures are without PyTorch's start-up
    rows = []
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for verb, source, settings in _iterate_cases():
            device = {} if verb == "surface" else {"device": str(options.device)}
            flags = [part for key, value in (settings | device).items() for part in (f"--{key}", value)]
            cli = measure_process_cost("-m", "poisonkit", verb, source, *flags)
            fresh = {"out": f"{source}-again"} if verb == "study" else {}
            api = measure_seconds(partial(getattr(poisonkit, verb), source, **settings, **device, **fresh))
            rows.append({"verb": verb, "source": Path(source).name, "cli_seconds": cli.seconds, "api_seconds": api})
    yield from rows
