"""Collects a system's episodes into arrays."""

from collections.abc import Callable, Iterator
from itertools import islice, pairwise

import numpy as np

# Yields (observation, action, reward) for each step. To terminate, it yields the final observation with action None.
System = Callable[[np.random.Generator], Iterator[tuple]]


def collect_arrays(system: System, max_steps: int, row_count: int, seed: int) -> dict[str, np.ndarray]:
    """Return whole episodes with at least `row_count` rows. Rewards that are None are not stored."""
    rng, rows = np.random.default_rng(seed), []
    while len(rows) < row_count:
        steps = list(islice(system(rng), max_steps + 1))
        for index, (step, following) in enumerate(pairwise(steps), 1):
            is_terminal = following[1] is None
            rows.append((*step, following[0], is_terminal, index == max_steps and not is_terminal))
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    arrays = {key: np.array(column) for key, column in zip(keys, zip(*rows, strict=True), strict=True)}
    return {
        key: values.astype(np.float32) if values.dtype == float else values
        for key, values in arrays.items()
        if values.dtype != object
    }


def quantise_values(values: np.ndarray, resolution: float | np.ndarray) -> np.ndarray:
    return np.round(np.asarray(values) / resolution) * resolution + 0.0
