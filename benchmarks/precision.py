"""What float16 operands change on a GPU, in scores and in gradients: `python -m benchmarks.precision`."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import poisonkit
from benchmarks.scoring import train_and_score
from poisonkit.agents.run import Run
from poisonkit.engine.backends.selection import create_backend
from poisonkit.engine.execution import Execution, find_device
from poisonkit.engine.networks import Network
from poisonkit.evaluate.statistics import estimate_mean, estimate_paired_difference
from poisonkit.report.formatting import format_estimate
from poisonkit.report.spreadsheets import write_csv

# HalfCheetah's scores vary little between seeds, so they show a small shift. Walker2d's episodes can terminate.
DATASETS = ("halfcheetah-medium-replay", "walker2d-medium-replay")
# The backend's precision, and PyTorch's setting for float32 products.
MODES = {"float16": ("float16", "highest"), "tf32": ("float32", "high"), "float32": ("float32", "highest")}


def measure_gradient_errors(network: Network) -> dict[str, float]:
    """By mode, the largest relative error of a gradient tensor, for 256 normal inputs and a normal output gradient."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(1, 256, network.weights[0].shape[1], generator=generator)
    output_gradient = torch.randn(network.copies, 256, network.weights[-1].shape[2], generator=generator)

    def compute_gradients(precision: str, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        x, *weights = leaves = [each.to(find_device(), dtype).requires_grad_() for each in (inputs, *network.weights)]
        outputs = network.with_weights(weights).with_backend(create_backend(precision))(x)
        return torch.autograd.grad(outputs, leaves, output_gradient.to(outputs))

    expected, errors = compute_gradients("float32", torch.float64), {}
    for mode, (precision, matmul_precision) in MODES.items():
        torch.set_float32_matmul_precision(matmul_precision)
        pairs = zip(compute_gradients(precision, torch.float32), expected, strict=True)
        errors[f"{mode}_gradient_error"] = max(float((x - y).norm() / y.norm()) for x, y in pairs)
    return errors


def measure_runs(name: str, seeds: int, steps: int) -> Iterator[dict[str, Any]]:
    data = poisonkit.load(name)
    runs = [Run(data, "iql", {}, steps, seed) for seed in range(seeds)]
    rounded, exact = (train_and_score(runs, Execution(precision)) for precision in ("float16", "float32"))
    for seed, ((policy, float16_score), (_, float32_score)) in enumerate(zip(rounded, exact, strict=True)):
        row = {"source": name, "steps": steps, "seed": seed, "float16": float16_score, "float32": float32_score}
        yield row | measure_gradient_errors(policy.networks["q"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--out", type=Path, default=Path("docs/results/precision.csv"))
    options = parser.parse_args()
    rows = []
    for name in DATASETS:
        runs = list(measure_runs(name, options.seeds, options.steps))
        write_csv(options.out, rows := rows + runs)
        scores = [{run["seed"]: run[precision] for run in runs} for precision in ("float16", "float32")]
        estimates = *(estimate_mean(list(each.values())) for each in scores), estimate_paired_difference(*scores)
        errors = (f"{mode} {max(run[f'{mode}_gradient_error'] for run in runs):.1e}" for mode in MODES)
        print(name, *map(format_estimate, estimates), *errors, sep=" | ")
