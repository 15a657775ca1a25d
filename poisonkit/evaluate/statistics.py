"""Means over training seeds, with confidence intervals that keep their coverage at few seeds."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np
from scipy.special import stdtrit

CONFIDENCE_LEVEL = 0.95


class Estimate(TypedDict):
    mean: float | None
    low: float | None  # None with fewer than two seeds
    high: float | None
    seeds: int  # in the mean
    left_out: int  # seeds with a run that diverged


def estimate_mean(values: Sequence[float | None]) -> Estimate:
    """Student's t interval. A bootstrap over three to five seeds has far less than its nominal coverage."""
    finite = np.array([value for value in values if value is not None], float)
    mean = float(finite.mean()) if len(finite) else None
    low = high = None
    if mean is not None and len(finite) > 1:
        half_width = float(
            stdtrit(len(finite) - 1, (1 + CONFIDENCE_LEVEL) / 2) * finite.std(ddof=1) / np.sqrt(len(finite))
        )
        low, high = mean - half_width, mean + half_width
    return Estimate(mean=mean, low=low, high=high, seeds=len(finite), left_out=len(values) - len(finite))


def estimate_paired_difference(first: Mapping[int, float | None], second: Mapping[int, float | None]) -> Estimate:
    """Of `first` minus `second`, seed by seed."""
    pairs = [(value, second[seed]) for seed, value in first.items() if seed in second]
    return estimate_mean([None if a is None or b is None else a - b for a, b in pairs])
