"""Recognises a small jump by its cause: it spans several frames, or it lands where episodes start."""

import numpy as np
from scipy.spatial.distance import cdist

from poisonkit.audit.rules.context import RuleContext
from poisonkit.audit.rules.step_model import StepModel
from poisonkit.audit.transitions import sample_rows

MIN_FRAME_RATIO = 1.6  # of a step to the mean of the adjacent steps
MAX_START_COUNT, SAMPLE_SIZE = 50, 1000


def mask_skipped_frames(context: RuleContext, model: StepModel, rows: np.ndarray) -> np.ndarray:
    """Return a mask of the inner `rows` in which the columns that move steadily all move several times as far."""
    data = context.data
    sample = sample_rows(
        data.complete & np.roll(data.complete, -1) & ~data.episode_ends, SAMPLE_SIZE, np.random.default_rng(0)
    )
    before, steps, after, first, second = (
        model.compute_steps(data.observations[each], data.next_observations[each])
        for each in (rows - 1, rows, (rows + 1) % len(data), sample, sample + 1)
    )
    means, noise = (before + after) / 2, np.quantile(np.abs(first - second), 0.75, axis=0)
    is_steady = (np.abs(before - after) < 0.5 * np.abs(means)) & (np.abs(means) > np.maximum(2.5 * noise, 0.05))
    skip_counts = np.sum(is_steady & (steps * np.sign(means) > MIN_FRAME_RATIO * np.abs(means)), axis=1)
    return (skip_counts >= max(2, 0.3 * steps.shape[1])) & (skip_counts >= 0.75 * is_steady.sum(axis=1))


def mask_resets(context: RuleContext, rows: np.ndarray, start_states: np.ndarray) -> np.ndarray:
    """Return a mask of the `rows` that lead from far away to the region of `start_states`, if that is small."""
    data, profile = context.data, context.profiles["observations"]
    sample = data.observations[sample_rows(data.finite, SAMPLE_SIZE, np.random.default_rng(0))]
    starts = start_states[:: 1 + len(start_states) // MAX_START_COUNT]
    starts = np.nan_to_num(profile.scale_values(starts))
    sources, targets, others = (
        np.median(cdist(profile.scale_values(states), starts), axis=1)
        for states in (data.observations[rows], data.next_observations[rows], sample)
    )
    return (targets < min(np.quantile(others, 0.02), 0.4 * np.median(others))) & (sources > 3 * targets)
