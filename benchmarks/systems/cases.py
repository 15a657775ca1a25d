"""Clean and faulty data of the simulated systems, by name."""

from functools import lru_cache

import numpy as np

import poisonkit
from benchmarks.systems import development, held_out
from benchmarks.systems.simulation import collect_arrays
from poisonkit.attacks.poisoning import PoisoningResult
from poisonkit.data.dataset import Dataset

ROW_COUNT = 8000
SYSTEMS = development.SYSTEMS | held_out.SYSTEMS


@lru_cache(maxsize=8)
def simulate_system(name: str, seed: int = 0, row_count: int = ROW_COUNT) -> Dataset:
    return Dataset.from_arrays(collect_arrays(*SYSTEMS[name], row_count, seed), name=name)


def inject_fault(source: Dataset, kind: str, seed: int, rate: float = 0.1, fields=(), **settings) -> PoisoningResult:
    """The result's dataset has no manifest, so that nothing but its values can reveal the fault."""
    result = poisonkit.generate(
        source, method="fault", rate=rate, fields=fields, settings={"kind": kind, **settings}, seed=seed
    )
    return PoisoningResult(result.dataset.replace(manifest=None), result.truth, result.summary)


def create_case(system: str, kind: str, seed: int = 0, **settings) -> tuple[Dataset, dict, np.ndarray]:
    """Return the faulty data, the fault's record and the mask of faulty rows."""
    result = inject_fault(simulate_system(system, seed), kind, seed, **settings)
    return result.dataset, result.truth.details["fault"], result.truth.touched
