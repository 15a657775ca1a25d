"""Robust estimates that several detectors share."""

import numpy as np

TAIL_SIZE = 20
DATASETS_PER_FALSE_ALARM = 20


def estimate_spread(values: np.ndarray) -> float:
    """Return the standard deviation that the median absolute deviation implies."""
    return 1.4826 * float(np.median(np.abs(values - np.median(values))))


def estimate_tail_limit(scores: np.ndarray) -> float:
    """Return the score that an exponential tail through the largest `scores` rarely exceeds; 0 if they are too few."""
    tail = np.sort(scores)[-TAIL_SIZE:]
    if len(tail) < TAIL_SIZE:
        return 0.0
    return float(tail[0] + np.mean(tail - tail[0]) * np.log(DATASETS_PER_FALSE_ALARM * TAIL_SIZE))


def select_evenly(values: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced rows of `values`."""
    return values if len(values) <= max_count else values[np.arange(max_count) * len(values) // max_count]
