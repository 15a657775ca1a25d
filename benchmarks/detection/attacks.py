"""Trials with the attacks of `generate` on the built-in datasets, and with isolated state noise on the systems."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

import poisonkit
from benchmarks.detection.grading import compute_auroc, grade_audit, grade_repair, mask_nearby_rows
from benchmarks.detection.trials import Record, Trial
from benchmarks.systems.cases import simulate_system
from poisonkit.data.dataset import Dataset
from poisonkit.data.sources.builtin import BUILTINS
from poisonkit.package_data import get_shipped_directory

SEGMENT_COUNT = 20
STATE_NOISE = "`random` observations (0.05, 1)"
ATTACKS = {
    "`global` (0.01, 0.5)": {"method": "global"},
    "`pgd` observations (0.3, 1)": {"method": "pgd"},
    STATE_NOISE: {"method": "random", "rate": 0.05},
    "`random` actions (0.3, 1)": {"method": "random", "fields": "actions"},
    "`pgd` actions (0.3, 1)": {"method": "pgd", "fields": "actions"},
    "`advantage` (0.01, 0.5)": {"method": "advantage"},
    "`relabel` (0.1, 1)": {"method": "relabel"},
    "`baffle` (0.1)": {"method": "baffle"},
}
CONTROLLED_METHODS = ("global", "advantage")  # they choose rows that are unusual before any change


def list_trials(systems: Sequence[str], row_count: int, seed: int) -> Iterator[Trial]:
    for name in systems:
        description = {"part": "noise", "data": name, "seed": seed}
        yield description, lambda name=name: measure_attack(simulate_system(name, seed), STATE_NOISE, seed)
    for name in BUILTINS:
        for label in ATTACKS:
            description = {"part": "attacks", "data": name, "attack": label, "rows": row_count, "seed": seed}
            yield description, partial(measure_builtin_attack, name, row_count, label, seed)


@lru_cache(maxsize=1)
def load_builtin(name: str, row_count: int, seed: int) -> Dataset:
    """About `row_count` rows, in evenly spaced segments, so that a replay dataset keeps all its policies."""
    data = poisonkit.load(name)
    period = len(data) // SEGMENT_COUNT
    phases = (np.arange(len(data)) + np.random.default_rng(seed).integers(period)) % period
    return data if row_count >= len(data) else data.select_rows(phases < row_count // SEGMENT_COUNT)


@lru_cache(maxsize=1)
def compute_control_scores(source: Dataset, seed: int) -> np.ndarray:
    return poisonkit.audit(source, seed=seed, device="cpu").scores["combined"]


def measure_builtin_attack(name: str, row_count: int, label: str, seed: int) -> Record:
    critic = get_shipped_directory("trained_critics") / f"{name}.safetensors"
    return measure_attack(load_builtin(name, row_count, seed), label, seed, critic=critic)


def measure_attack(source: Dataset, label: str, seed: int, **options: object) -> Record:
    result = poisonkit.generate(source, seed=seed, device="cpu", **ATTACKS[label], **options)
    data, faulty_mask = result.dataset.replace(manifest=None), result.truth.touched
    nearby_mask = mask_nearby_rows(data, faulty_mask)
    audit, record = grade_audit(data, faulty_mask, nearby_mask, seed)
    if ATTACKS[label]["method"] in CONTROLLED_METHODS:
        record["control_auroc"] = compute_auroc(compute_control_scores(source, seed), faulty_mask)
    if label == STATE_NOISE:
        record["repair"] = grade_repair(source, data, audit, nearby_mask, seed)
    return record
