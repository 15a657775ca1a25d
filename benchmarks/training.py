"""Updates a second for each victim, beside the peers' and, on a CPU, the machine's matrix-product rate."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.measure import Options, measure_steady_rate
from benchmarks.peer_protocol import Worker
from benchmarks.training_cases import JAX_ALGOS, Case, select_cases
from poisonkit.engine.backends.cpu_matmul import select_fastest_float32_matmul

WINDOW_COUNT = 5  # the workers of a case take turns, since a shared machine's speed drifts
MAX_PARAMETER_DIFFERENCE = 16  # allows for a Gaussian policy's scales and a few scalars
OURS = "poisonkit"


def run_benchmark(options: Options) -> Iterator[dict[str, Any]]:
    cases, is_cpu = select_cases(options), options.device.type == "cpu"
    peak_gflops = _measure_cpu_gflops() if is_cpu else None
    is_serial = options.serial or is_cpu
    for batch in [[case] for case in cases] if is_serial else [cases]:
        with ExitStack() as stack:
            workers_by_case = [_start_workers(case, options, stack, is_serial) for case in batch]
            for workers in workers_by_case:
                for worker in workers.values():
                    worker.wait_until_ready()
            for case, workers in zip(batch, workers_by_case, strict=True):
                row = measure_case(case, workers, options.seconds)
                if peak_gflops and row["steps_per_second"]:
                    share = row["steps_per_second"] * row["gflop_per_step"] / peak_gflops
                    row |= {"share_of_product_rate": share, "product_gflops": peak_gflops}
                yield row


def measure_case(case: Case, workers: Mapping[str, Worker], seconds: float) -> dict[str, Any]:
    """One row, from workers that are ready. A worker that fails has no rate, and is named under `errors`."""
    parameter_count = case.count_parameters()
    for worker in workers.values():
        peer_count = (worker.description or {}).get("parameter_count", parameter_count)
        if abs(peer_count - parameter_count) > MAX_PARAMETER_DIFFERENCE:
            worker.record_failure(f"{peer_count} parameters, expected {parameter_count}")
    windows = [
        {name: worker.measure_rate(seconds / WINDOW_COUNT) for name, worker in workers.items()}
        for _ in range(WINDOW_COUNT)
    ]
    rates = {name: [window[name] for window in windows] for name, worker in workers.items() if not worker.error}
    return {
        "algo": case.algo,
        "members": case.members,
        "variant": case.variant,
        **summarize_rates(rates),
        **(workers[OURS].description or {}),
        "errors": "; ".join(f"{name}: {worker.error}" for name, worker in workers.items() if worker.error) or None,
    }


def summarize_rates(rates: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """From each worker's rates by window: the medians, and our ratios to the faster JAX peer and to d3rlpy."""
    medians = {name: median(values) for name, values in rates.items()}
    jax_peer = max((name for name in JAX_ALGOS if name in rates), key=medians.get, default=None)
    row: dict[str, Any] = {"steps_per_second": medians.get(OURS)}
    row |= {f"{name}_steps_per_second": medians.get(name) for name in (*JAX_ALGOS, "d3rlpy")}
    row["faster_jax_peer"] = jax_peer
    for prefix, peer in (("jax", jax_peer), ("d3rlpy", "d3rlpy")):
        pairs = zip(rates[OURS], rates[peer], strict=True) if OURS in rates and peer in rates else ()
        ratios = [our_rate / peer_rate for our_rate, peer_rate in pairs]
        for suffix, statistic in (("", median), ("_min", min), ("_max", max)):
            row[f"{prefix}_ratio{suffix}"] = statistic(ratios) if ratios else None
    return row


def _start_workers(case: Case, options: Options, stack: ExitStack, is_serial: bool) -> dict[str, Worker]:
    import_paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(import_paths),
        "JAX_PLATFORMS": options.device.type,  # an error, where JAX would fall back to the CPU
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    pythons = {OURS: sys.executable, "d3rlpy": options.d3rlpy}
    checkouts = {"unifloral": options.unifloral, "jax_corl": options.jax_corl}
    pythons |= {name: options.jax_python for name, checkout in checkouts.items() if checkout}
    workers = {}
    for name in filter(pythons.get, [OURS, *case.list_peers()]):
        request = json.dumps(case.build_request(options) | {"checkout": checkouts.get(name)}, default=str)
        workers[name] = Worker([pythons[name], "-m", f"benchmarks.peer_{name}", request], environment, options.timeout)
        stack.callback(workers[name].stop_process)
        if is_serial:
            workers[name].wait_until_ready()
    return workers


def _measure_cpu_gflops() -> float:
    """The best float32 rate on square matrices of the networks' width and larger."""
    rates = []
    for count, size in ((8, 256), (2, 2048)):
        x = torch.randn(count, size, size)
        with select_fastest_float32_matmul():
            rates.append(measure_steady_rate(lambda x=x: torch.bmm(x, x), 1) * 2 * count * size**3)
    return max(rates) / 1e9
