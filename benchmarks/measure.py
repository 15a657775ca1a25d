"""Time and memory measurement, shared by the benchmarks."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from poisonkit.data.dataset import Dataset


@dataclass(frozen=True)
class Options:
    device: torch.device
    seconds: float
    # The rest is for the training benchmark. `python -m benchmarks --help` describes each field.
    d3rlpy: str | None = None
    unifloral: Path | None = None
    jax_corl: Path | None = None
    jax_python: str = sys.executable
    algos: Sequence[str] | None = None
    members: Sequence[int] | None = None
    variants: Sequence[str] | None = None
    serial: bool = False
    timeout: float = 1800


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mb: float


# A child's peak memory starts from its parent's, so a small intermediate process starts it.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
started = time.perf_counter()
code = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(code, time.perf_counter() - started, used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


def measure_process_cost(*arguments: object, directory: str | Path | None = None) -> Cost:
    """Measure a new Python process. Exit status 1 is allowed only for `audit`, where it reports a finding."""
    command = [sys.executable, "-c", _MEASUREMENT_SCRIPT, sys.executable, *map(str, arguments)]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
    code, seconds, cpu_seconds, peak = map(float, process.stdout.split())
    if code > ("audit" in arguments) or code < 0:
        raise RuntimeError(process.stderr)
    return Cost(seconds, cpu_seconds, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024))


def measure_seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure_steady_rate(work: Callable[[], object], seconds: float) -> float:
    """Return calls per second. `work` must wait for the device."""
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        work()
        calls += 1
    return calls / elapsed


def make_noise_dataset(rows: int, observation_size: int, action_size: int) -> Dataset:
    rng = np.random.default_rng(0)
    states = rng.standard_normal((rows + 1, observation_size), np.float32)
    actions = rng.uniform(-1, 1, (rows, action_size)).astype(np.float32)
    ends = np.arange(rows) % 1000 == 999
    return Dataset.from_arrays(
        observations=states[:-1],
        actions=actions,
        rewards=states[1:, 0],
        next_observations=states[1:],
        terminals=ends,
        timeouts=ends & False,
    )
