"""Finds a logger that repeats one whole state and then catches up. It needs no order of the rows."""

import numpy as np

from poisonkit.audit.rules.context import RuleContext
from poisonkit.data.arrays import find_differing_states, hash_rows

MIN_REPEAT_COUNT = 3
MIN_EXIT_DISTANCE = 5  # of the step that leaves the state, under the step model
MIN_STALL_DISTANCE = 3
MAX_RARE_FRACTION = 0.005


def find_stalled_rows(context: RuleContext) -> np.ndarray:
    """Return the rows whose observation is a stalled state."""
    data, distances = context.data, context.distances
    is_still = data.complete & ~find_differing_states(data.observations, data.next_observations)
    if context.model is None or is_still.sum() < MIN_REPEAT_COUNT:
        return np.zeros(0, int)
    states = np.unique(hash_rows(data.observations), return_inverse=True)[1]
    counts = np.bincount(states, is_still)
    stall_distances = np.bincount(states, is_still * distances) / np.maximum(counts, 1)
    exit_mask = data.complete & ~is_still
    exit_counts, exit_distances = np.bincount(states, exit_mask), np.bincount(states, exit_mask * distances)
    # A system at rest leaves its state in an ordinary step, and may do so many times.
    is_stalled = (counts >= MIN_REPEAT_COUNT) & (exit_counts == 1)
    is_stalled &= exit_distances > np.maximum(MIN_EXIT_DISTANCE, 2 * stall_distances)
    # Rest before a missing boundary also ends in a jump, but the dynamics predict it, and other episodes have it.
    is_rest_rare = np.sum(is_still & ~is_stalled[states]) < MAX_RARE_FRACTION * len(data)
    is_stalled &= (stall_distances > MIN_STALL_DISTANCE) | (is_rest_rare and is_stalled[states].mean() < 0.05)
    return np.flatnonzero(is_stalled[states])
