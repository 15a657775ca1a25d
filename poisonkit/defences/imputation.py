"""Estimates the true value of a flagged state, action or reward from the audit's models."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from poisonkit.audit.models.transition import DynamicsModel, RewardModel
from poisonkit.audit.searches.categories import find_best_categories
from poisonkit.audit.transitions import Transitions, gather_rows, iterate_chunks, mask_rows
from poisonkit.defences.least_squares import solve_actions, solve_states

MAX_UNKNOWN_COUNT = 600  # in one segment of states
MAX_STANDARD_ERROR = 0.5  # in standard deviations
MIN_ERROR_RATIO = 4  # of the logged value's squared error to the estimate's, for a value to be rewritten
MIN_DETERMINED_FRACTION = 0.5  # of the flagged states, for any to be rewritten
MAX_SPIKE_FRACTION = 0.25  # of the columns
MAX_TRUE_OFFSET_RATIO = 0.25  # of a true state's squared offset to the median of the perturbed states


class Imputation(NamedTuple):
    rows: np.ndarray
    values: np.ndarray  # (rows, columns), in the data's units
    is_better: np.ndarray  # like `values`, bool: where the estimate is clearly better than the logged value
    is_determined: np.ndarray  # (rows,) bool: whether the row can stay, with its better values


def mask_true_states(data: Transitions, model: DynamicsModel, state_mask: np.ndarray) -> np.ndarray:
    """Return a mask of the states in `state_mask` that are there only because both their neighbours are perturbed.

    The ends of a segment contradict an unflagged state, so they show how far an estimate is from a perturbed value.
    """
    end_squares, inner_squares, inner_rows = [], [], []
    for segments in _iterate_segments(data, model, state_mask):
        if segments.shape[1] > 2:
            squares = solve_states(data, model, segments, with_actions=False)[1].square().sum(dim=2).numpy()
            end_squares.append(squares[:, [0, -1]].ravel())
            inner_squares.append(squares[:, 1:-1].ravel())
            inner_rows.append(segments[:, 1:-1].ravel())
    if not inner_rows:
        return np.zeros(len(data), bool)
    is_true = np.concatenate(inner_squares) < MAX_TRUE_OFFSET_RATIO * np.median(np.concatenate(end_squares))
    return mask_rows(np.concatenate(inner_rows)[is_true], len(data))


def estimate_states(
    data: Transitions, model: DynamicsModel, state_mask: np.ndarray, with_actions: bool
) -> Iterator[Imputation]:
    """Solve each segment of consecutive states in `state_mask` jointly, between the fixed states at its ends.

    If `with_actions`, the segment's actions are variables too, so that a perturbed action does not bias the states.
    """
    scaler, columns = model.features.scalers.by_field["observations"], model.features.states.columns
    results = []
    for segments in _iterate_segments(data, model, state_mask):
        states, offsets, variances = (each.flatten(0, 1) for each in solve_states(data, model, segments, with_actions))
        values, is_better = np.zeros((2, len(states), len(scaler.scale)))
        values[:, columns], is_better[:, columns] = states, _mask_better_values(offsets, variances)
        is_determined = _mask_determined(variances) & is_better.any(axis=1)
        results.append(Imputation(segments.ravel(), scaler.invert_scaling(values), is_better > 0, is_determined))
    # If most changes are within the model's error, the few estimates that seem better are mostly its largest errors.
    if results and np.concatenate([each.is_determined for each in results]).mean() >= MIN_DETERMINED_FRACTION:
        yield from results


def estimate_actions(data: Transitions, model: DynamicsModel, row_mask: np.ndarray) -> Iterator[Imputation]:
    features = model.features
    for rows in iterate_chunks(np.flatnonzero(row_mask), model.jacobian_chunk_size):
        if features.category_count:
            ratios, categories = (each.numpy()[:, None] for each in find_best_categories(data, model, rows))
            yield Imputation(rows, categories, ratios > MIN_ERROR_RATIO, np.ones(len(rows), bool))
        elif not data.schema.actions.category_count and features.actions.projection is None:
            actions, offsets, variances = solve_actions(data, model, rows)
            values = features.scalers.by_field["actions"].invert_scaling(actions.numpy())
            is_varying = ~features.scalers.by_field["actions"].is_constant
            is_better = np.zeros(values.shape, bool)
            is_better[:, is_varying] = _mask_better_values(offsets[:, is_varying], variances[:, is_varying])
            yield Imputation(rows, values, is_better, _mask_determined(variances[:, is_varying]))


def estimate_rewards(data: Transitions, model: RewardModel, row_mask: np.ndarray) -> Iterator[Imputation]:
    for rows in iterate_chunks(np.flatnonzero(row_mask)):
        batch = model.features.build_batch(data, rows)
        # The error of a reward of 0 is minus the prediction, independent of the recorded value.
        logged, batch["rewards"] = batch["rewards"], 0 * batch["rewards"]
        errors, scales = model.compute_unwhitened_errors(batch, data.source_rows[rows])
        rewards = model.features.scalers.by_field["rewards"].invert_scaling(-errors.numpy())
        is_better = _mask_better_values(logged + errors, scales.square()).numpy()
        yield Imputation(rows, rewards, is_better, _mask_determined(scales.square()))


def _mask_determined(variances: Tensor) -> np.ndarray:
    return (variances.mean(dim=-1) < MAX_STANDARD_ERROR**2).numpy()


def _mask_better_values(offsets: Tensor, variances: Tensor) -> Tensor:
    """Return where to write estimates that differ by `offsets` from the logged values. Columns are the last axis.

    If a few columns have nearly all of the error, the other columns are true.
    """
    squares = offsets.square()
    total = squares.sum(dim=-1, keepdim=True)
    is_large = (squares > MIN_ERROR_RATIO**2 * variances) & (squares > 0.01 * total)
    rest = ((squares - MIN_ERROR_RATIO * variances) * ~is_large).sum(dim=-1, keepdim=True)
    large_count = is_large.sum(dim=-1, keepdim=True)
    is_spike = (large_count > 0) & (large_count <= max(1, MAX_SPIKE_FRACTION * offsets.shape[-1])) & (rest <= 0)
    is_spike &= (squares * is_large).sum(dim=-1, keepdim=True) > 0.95 * total
    return (total > MIN_ERROR_RATIO * variances.sum(dim=-1, keepdim=True)) & (is_large | ~is_spike)


def _iterate_segments(data: Transitions, model: DynamicsModel, state_mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the consecutive states in `state_mask` that `model` can solve, as (segments, length) indices."""
    encoder, scaler = model.features.states, model.features.scalers.by_field["observations"]
    if encoder.projection is not None or len(encoder.columns) < np.sum(~scaler.is_constant):
        return  # the model does not predict every column
    segments = np.flatnonzero(state_mask & ~gather_rows(state_mask, data.preceding, False))[:, None]
    while len(segments) and segments.shape[1] * len(encoder.columns) <= MAX_UNKNOWN_COUNT:
        following = data.following[segments[:, -1]]
        continues = gather_rows(state_mask, following, False)
        yield from iterate_chunks(segments[~continues], max(1, model.jacobian_chunk_size // (segments.shape[1] + 1)))
        segments = np.column_stack([segments[continues], following[continues]])
