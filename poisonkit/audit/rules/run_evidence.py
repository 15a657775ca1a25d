"""Measures how a constant run begins and ends, and whether the dynamics contradict it."""

from dataclasses import dataclass

import numpy as np

from poisonkit.audit.columns import get_table
from poisonkit.audit.rules.constant_runs import ConstantRuns
from poisonkit.audit.rules.context import RuleContext
from poisonkit.audit.rules.runs import Runs

WINDOW_SIZE = 3  # steps on each side of a run
SAMPLE_COUNT = 7  # rows of a run, for its activity
MIN_JUMP_RATIO = 3


@dataclass(frozen=True)
class RunEvidence:
    """Each array has one entry per run."""

    errors: np.ndarray  # how much the dynamics contradict the column; about 1 if they do not
    adjacent_errors: np.ndarray  # the same just outside the run; 0 for a whole episode
    edge_errors: np.ndarray  # the smaller of those of the steps into and out of the run
    sensitivity: float  # the size of `errors` if the column is frozen while the system moves as usual
    is_fast: bool  # the column changes so much in each step that catching up is no jump
    has_entry_jump: np.ndarray
    has_exit_jump: np.ndarray  # a frozen sensor catches up in one step
    is_gradual: np.ndarray  # the column slows down before the run, and accelerates after it
    activity: np.ndarray  # the RMS step of the state; about 1 in ordinary motion


def collect_evidence(
    context: RuleContext, each: ConstantRuns, outlier_mask: np.ndarray, ignored_mask: np.ndarray
) -> RunEvidence:
    """In the rows of `ignored_mask`, another field explains the errors of the step model."""
    data, runs, profile = context.data, each.runs, context.profiles[each.field]
    inner = Runs(runs.starts, runs.stops - 1)
    rows = inner.list_rows()
    errors, sensitivity = context.compute_errors(each.field, each.column, rows)
    activity = np.ones(len(runs))
    if context.model:
        samples = (inner.starts[:, None] + inner.lengths[:, None] * np.arange(SAMPLE_COUNT) // SAMPLE_COUNT).ravel()
        steps = context.model.compute_steps(data.observations[samples], data.next_observations[samples])
        activity = np.median(np.sqrt(np.square(steps).mean(axis=1)).reshape(len(runs), -1), axis=1) * 1.5
        actions = data.actions[samples].reshape(len(runs), SAMPLE_COUNT, -1)
        if each.field == "observations":  # a state that ignores a changing command for a whole episode is not idle
            activity[each.is_whole_episode & np.any(actions != actions[:, :1], axis=(1, 2))] = 1
    errors[ignored_mask[rows]] = 0
    limit = 3 * max(sensitivity, 2)
    errors = np.sqrt(inner.compute_means(np.minimum(errors, limit) ** 2))

    values, episodes = get_table(data, each.field)[:, each.column], data.episodes.row_episodes
    values = np.where(np.isfinite(values), values, np.nan)  # subtracting two infinities would warn
    offsets = np.arange(WINDOW_SIZE + 2)
    sides = []
    for window in (runs.starts[:, None] - offsets, runs.stops[:, None] - 1 + offsets):
        clipped = window.clip(0, len(data) - 1)
        is_inside = (window == clipped) & (episodes[clipped] == episodes[runs.starts, None])
        sizes = np.abs(np.diff(values[clipped].astype(float), axis=1))
        if period := profile.period[each.column]:
            sizes = np.minimum(sizes, np.abs(sizes - period))
        sides.append(np.where(is_inside[:, 1:], sizes, np.nan))
    changes = np.abs(np.diff(values[:20_000].astype(float)))
    changes = changes[changes > 0]
    typical_step = np.median(changes) if len(changes) else profile.scale[each.column]
    is_fast = typical_step > 0.2 * profile.scale[each.column] and each.repeat_fraction < 0.01
    floor = max(typical_step, profile.resolution[each.column])
    entry_jump, exit_jump = (
        side[:, 0] > MIN_JUMP_RATIO * np.fmax(np.fmax.reduce(side[:, 1:], axis=1), floor) for side in sides
    )
    slow_step = max(0.15 * typical_step, 2.5 * profile.resolution[each.column])
    is_gradual = ~(np.fmax.reduce(sides[0][:, :2], axis=1) > slow_step) & ~(sides[1][:, 0] > 2 * floor + slow_step)
    is_settled = np.fmax.reduce(sides[0], axis=1) < 1e-4 * profile.scale[each.column]  # it came to rest by itself
    exit_jump &= ~is_settled & ~outlier_mask[runs.stops - 1]
    entry_jump &= ~outlier_mask[runs.starts - 1] | outlier_mask[runs.starts]
    is_gradual |= is_settled
    is_gradual &= ~each.is_whole_episode
    adjacent_errors = _measure_adjacent_errors(context, each)
    edge_errors = np.minimum(
        *(context.compute_errors(each.field, each.column, rows - 1)[0] for rows in (runs.starts, runs.stops))
    )
    return RunEvidence(
        errors, adjacent_errors, edge_errors, sensitivity, is_fast, entry_jump, exit_jump, is_gradual, activity
    )


def _measure_adjacent_errors(context: RuleContext, each: ConstantRuns) -> np.ndarray:
    runs, episodes, offsets = each.runs, context.data.episodes, np.arange(WINDOW_SIZE)
    rows = np.hstack([runs.starts[:, None] - 1 - offsets, runs.stops[:, None] + offsets])
    indices = episodes.row_episodes[runs.starts, None]
    is_inside = (rows >= episodes.starts[indices]) & (rows < episodes.stops[indices])
    errors = np.full(rows.shape, np.nan)
    errors[is_inside] = context.compute_errors(each.field, each.column, rows[is_inside])[0]
    errors[~is_inside.any(axis=1)] = 0
    return np.nanmedian(errors, axis=1)
