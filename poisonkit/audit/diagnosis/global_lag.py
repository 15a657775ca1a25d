"""Whether the actions or the rewards of the whole dataset belong to other rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from poisonkit.audit.diagnosis.model import FOLD_COUNT, Model
from poisonkit.audit.diagnosis.ridge import Features, fit_folds, predict_folds
from poisonkit.audit.diagnosis.table import SHORT_LAGS, Sample

MAX_ROW_COUNT = 4000
MIN_ROW_COUNT = 150
BLOCK_SIZE = 8  # adjacent rows
COSINE_COUNT = 96
MIN_GAIN = 0.25  # nats per row and target
MIN_ERROR_VARIANCE = 1e-5
MIN_POLICY_VARIANCE = 1e-2


class GlobalLag(NamedTuple):
    lag: int  # positive if the values are late
    error_ratio: float  # of the logged order to the shifted one


def find_global_lag(
    model: Model, rows: np.ndarray, fit_shifted_model: Callable[[int], Model], rng: np.random.Generator
) -> GlobalLag | None:
    """Compare small models that are each fitted with one lag, on those of `rows` that are far from a gap."""
    problem, data = model.problem, model.problem.table.data
    margin = max(SHORT_LAGS)
    rows = rows[(rows >= margin) & (rows < len(data) - margin)]
    rows = rows[(data.following[rows[:, None] + np.arange(-margin, margin)] >= 0).all(axis=1)]
    blocks = np.arange(len(rows)) // BLOCK_SIZE
    rows = rows[np.isin(blocks, rng.permutation(len(rows) // BLOCK_SIZE + 1)[: MAX_ROW_COUNT // BLOCK_SIZE])]
    if len(rows) < MIN_ROW_COUNT or len(np.unique(model.folds[rows])) < 2:
        return None

    def compute_cost(inputs: np.ndarray, targets: np.ndarray, min_variance: float = MIN_ERROR_VARIANCE) -> float:
        """Return the held-out cost per row. Every call with equally many inputs uses the same features."""
        features = Features.draw_features(inputs.shape[1], COSINE_COUNT, np.random.default_rng(0))
        expanded, targets = (
            features.expand_inputs(inputs.clip(-10, 10)),
            (targets - np.median(targets, axis=0)).clip(-10, 10),
        )
        coefficients = fit_folds(
            expanded,
            targets,
            np.ones(len(rows)),
            model.folds[rows],
            FOLD_COUNT,
            features.list_penalties(expanded.shape[1]),
        )
        errors = targets - predict_folds(expanded, coefficients, model.folds[rows]).astype(float)
        return _compute_error_cost(errors, rows, min_variance)

    samples = {lag: model.gather_sample(rows, lag) for lag in (0, *SHORT_LAGS)}
    costs = {
        lag: compute_cost(problem.compute_inputs(each), problem.compute_targets(each)) for lag, each in samples.items()
    }
    lag = min(costs, key=costs.__getitem__)
    gain = costs[0] - costs[lag]
    if problem.target_field == "rewards" and lag == -1:
        # A reward of the next state is, one row later, a simpler function of the state.
        logged_sample, state_count = samples[0], samples[0].next_observations.shape[1]
        values = np.hstack([logged_sample.next_observations, logged_sample.values[:, state_count:]])
        inputs = problem.compute_inputs(Sample(values, logged_sample.values[:, :state_count]))
        if compute_cost(inputs, problem.compute_targets(logged_sample)) < costs[lag] + gain / 2:
            return None
    if problem.target_field == "rewards" and gain > MIN_GAIN:
        # A shifted reward may only be easier for a small model to fit, so two full models decide.
        fits = model, fit_shifted_model(lag)
        logged, shifted = (fit.compute_raw_errors(fit.gather_sample(rows), rows).clip(-10, 10) for fit in fits)
        gain = min(costs[0], _compute_error_cost(logged, rows)) - min(costs[lag], _compute_error_cost(shifted, rows))
    if gain < MIN_GAIN * len(problem.target_columns):
        return None
    if problem.lag_field == "actions" and lag > 0 and costs[0] - costs[1] > gain / 4:
        # Under feedback, a later action reveals the next state too, but it depends on its own state alone.
        table = problem.table
        later = table.profile.scale_values(table.gather_sample(rows + lag).values).astype(np.float32)
        states, actions = (later[:, table.list_columns(field)] for field in ("observations", "actions"))
        steps = problem.compute_targets(table.gather_sample(rows + lag - 1))
        own, both = (compute_cost(each, actions, MIN_POLICY_VARIANCE) for each in (states, np.hstack([states, steps])))
        if own - both < max(MIN_GAIN, gain / 10):
            return None
    return GlobalLag(lag, float(np.exp(gain / len(problem.target_columns))))


def _compute_error_cost(errors: np.ndarray, rows: np.ndarray, min_variance: float = MIN_ERROR_VARIANCE) -> float:
    # A smooth bias of the model would hide a lag of smooth values, so the previous error's part is subtracted.
    is_linked = np.diff(rows) == 1
    previous, errors = errors[:-1][is_linked], errors[1:][is_linked]
    errors = errors - previous * (errors * previous).sum(axis=0) / (np.square(previous).sum(axis=0) + 1e-12)
    errors = errors + np.random.default_rng(0).normal(0, min_variance**0.5, errors.shape)  # a floor for both terms
    factor = np.linalg.cholesky(errors.T @ errors / len(errors))
    mean_squares = np.square(errors @ np.linalg.inv(factor).T).mean(axis=1)
    # The second term credits a fit that is exact in most rows, where a few large errors dominate the covariance.
    return np.log(factor.diagonal()).sum() + len(factor) / 2 * np.log(mean_squares + 0.05).mean()
