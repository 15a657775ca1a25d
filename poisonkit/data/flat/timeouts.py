"""Infers timeouts in data that stores next states but no flag for them.

A timeout leaves a break: `s'[t] != s[t+1]`. So does a change to one transition, and calling every break a timeout
would hide that from the audit. A break therefore counts only if something else marks it as a reset.
"""

import numpy as np

from poisonkit.data.episodes import EpisodeIndex, find_breaks

MAX_BREAK_FRACTION = 0.95  # above this fraction of rows with a break, the rows count as shuffled
SAMPLE_ROWS = 20_000
MAX_HORIZONS = 5000


def infer_timeouts(states: np.ndarray, next_states: np.ndarray, terminals: np.ndarray) -> np.ndarray | None:
    """Return a mask of timeouts, or None if the rows are not in the order of their episodes."""
    broken = find_breaks(states, next_states) & ~terminals
    timeouts = np.zeros(len(states), bool)
    if not broken.any():
        return timeouts
    if broken.sum() > max(2, MAX_BREAK_FRACTION * (~terminals[:-1]).sum()):
        return None
    # A time limit counts from the last terminal; a collector's epoch counts from the first row.
    for boundaries in (terminals, np.zeros_like(terminals)):
        timeouts |= _find_periodic_breaks(broken, boundaries)
    with np.errstate(all="ignore"):  # non-finite rows compare as False, and stay breaks
        timeouts |= _find_large_jumps(states, next_states, broken, terminals)
        timeouts |= _find_resets_to_initial_states(states, broken & ~timeouts, terminals | timeouts)
    return timeouts


def _find_periodic_breaks(broken: np.ndarray, boundaries: np.ndarray) -> np.ndarray:
    """Return the breaks at every multiple of one horizon after a boundary, if that is significant at 1%."""
    episodes = EpisodeIndex.from_end_mask(boundaries)
    starts, lengths = episodes.starts, episodes.lengths
    longest = np.argmax(lengths)
    horizons = np.flatnonzero(broken[starts[longest] :][: lengths[longest]])[:MAX_HORIZONS] + 1
    found, break_fraction = np.zeros_like(broken), broken.mean()
    for horizon in horizons.tolist():
        counts = (lengths - 1) // horizon
        multiples = np.arange(1, counts.sum() + 1) - np.repeat(np.cumsum(counts) - counts, counts)
        rows = np.repeat(starts, counts) + multiples * horizon - 1
        matching_rows = rows[broken[rows]]
        if len(matching_rows) >= 0.98 * len(rows) and break_fraction ** len(matching_rows) * len(horizons) < 0.01:
            found[matching_rows] = True
            break
    return found


def _find_large_jumps(
    states: np.ndarray, next_states: np.ndarray, broken: np.ndarray, terminals: np.ndarray
) -> np.ndarray:
    """Return the breaks at which all four pairs of states exceed a step: one changed state affects only two."""
    intact = _sample_rows(np.flatnonzero(~broken & ~np.roll(broken, 1) & ~terminals))
    steps = next_states[intact].astype(float) - states[intact]
    steps = steps[np.isfinite(steps).all(axis=1)]
    found = np.zeros_like(broken)
    if not len(steps):
        return found
    scale = np.abs(steps).mean(axis=0)
    max_step_size = np.quantile(_compute_scaled_norm(steps, scale), 0.999)
    for rows in _split_rows(broken):
        pairs = (next_states, states), (states, states), (next_states, next_states), (states, next_states)
        found[rows] = (
            np.min([_compute_scaled_norm(a[rows] - b[rows + 1], scale) for a, b in pairs], axis=0) > max_step_size
        )
    return found


def _find_resets_to_initial_states(states: np.ndarray, broken: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the breaks that lead into the region of initial states, if that holds under 10% of all states."""
    first_states = states[_sample_rows(EpisodeIndex.from_end_mask(ends).starts)]
    found = np.zeros_like(broken)
    if len(first_states) < 3:
        return found
    sampled_states = states[_sample_rows(np.arange(len(states)))].astype(float)
    centre, scale = np.median(first_states, axis=0), np.nanstd(sampled_states, axis=0)
    radius = 3 * np.median(_compute_scaled_norm(first_states - centre, scale))
    if np.mean(_compute_scaled_norm(sampled_states - centre, scale) <= radius) < 0.1:
        for rows in _split_rows(broken):
            found[rows] = _compute_scaled_norm(states[rows + 1] - centre, scale) <= radius
    return found


def _compute_scaled_norm(differences: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return np.linalg.norm(differences / np.where(scale > 0, scale, np.inf), axis=1)


def _sample_rows(rows: np.ndarray) -> np.ndarray:
    return rows if len(rows) <= SAMPLE_ROWS else np.random.default_rng(0).choice(rows, SAMPLE_ROWS)


def _split_rows(mask: np.ndarray) -> list[np.ndarray]:
    return np.array_split(np.flatnonzero(mask), mask.sum() // SAMPLE_ROWS + 1)
