"""General-purpose outlier checks. Each returns a score and a flag for every row, and flags NaN and Inf."""

import numpy as np
from sklearn.ensemble import IsolationForest

from poisonkit.data.dataset import Dataset

OUTER_FENCE = 3  # Tukey's, in interquartile ranges beyond the quartiles
NON_FINITE_VALUE = 1e30


def check_ranges(data: Dataset, seed: int) -> tuple[np.ndarray, np.ndarray]:
    values = _stack_columns(data.observations, data.actions, data.rewards, data.next_observations)
    low, high = np.quantile(values, [0.25, 0.75], axis=0)
    distances = np.maximum(low - values, values - high) / np.where(high > low, high - low, np.inf)
    scores = np.where(values == NON_FINITE_VALUE, NON_FINITE_VALUE, distances).max(axis=1)
    return scores, scores > OUTER_FENCE


def run_isolation_forest(data: Dataset, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """scikit-learn's defaults. It also sees each state's change, which reveals jumps."""
    with np.errstate(invalid="ignore"):
        values = _stack_columns(
            data.observations, data.actions, data.rewards, data.next_observations - data.observations
        )
    scores = -IsolationForest(random_state=seed).fit(values).decision_function(values)
    scores[(values == NON_FINITE_VALUE).any(axis=1)] = 1
    return scores, scores > 0


def _stack_columns(*arrays: np.ndarray) -> np.ndarray:
    values = np.column_stack(arrays).astype(float)
    return np.where(np.isfinite(values), values, NON_FINITE_VALUE)


BASELINES = {"range check": check_ranges, "Isolation Forest": run_isolation_forest}
