"""Linear-Gaussian fits that tolerate a majority of outliers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.stats import chi2

from poisonkit.audit.statistics import select_evenly

LINEAR_SAMPLE_SIZE = 10_000  # rows; sufficient for every fit in this module
CORE_FRACTION = 0.2  # perturbing 30% of each of three fields leaves 24% of transitions unchanged
CONCENTRATION_STEPS = 8
MIN_ERROR_STD = 2e-4  # in standard deviations of the data
TRIM_THRESHOLD = 20  # in standard deviations of the data


@dataclass(frozen=True)
class LinearFit:
    """`(y - x @ coefficients - offset) @ whitening` has unit covariance on the fitted rows.

    `whitening` is triangular: each column gives the error of one target, conditional on the targets before it.
    """

    coefficients: np.ndarray
    offset: np.ndarray
    whitening: np.ndarray

    def compute_residuals(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (y - x @ self.coefficients - self.offset) @ self.whitening

    def compute_squared_distances(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the squared Mahalanobis distance of each row."""
        residuals = self.compute_residuals(x, y)
        return np.einsum("ij,ij->i", residuals, residuals)


def fit_linear(x: np.ndarray, y: np.ndarray) -> LinearFit:
    """Regress `y` on `x`, which may have no columns, by least squares with a full error covariance."""
    x_mean, y_mean = x.mean(axis=0, dtype=float), y.mean(axis=0, dtype=float)
    x, y = x - x_mean, y - y_mean
    coefficients = np.linalg.solve(x.T @ x / len(x) + 1e-6 * np.eye(x.shape[1]), x.T @ y / len(x))
    errors = y - x @ coefficients
    covariance = errors.T @ errors / len(x) + MIN_ERROR_STD**2 * np.eye(y.shape[1])
    return LinearFit(coefficients, y_mean - x_mean @ coefficients, np.linalg.inv(np.linalg.cholesky(covariance)).T)


def fit_robust_linear(x: np.ndarray, y: np.ndarray, core_fraction: float = CORE_FRACTION) -> LinearFit:
    """Concentration steps (Rousseeuw and Van Driessen 1999) select the `core_fraction` of rows that agree best.

    Reweighting steps then add every row within a fixed Mahalanobis distance of the current fit.
    """
    fit = fit_linear(x, y)
    core_size = min(len(y), max(round(core_fraction * len(y)), 5 * (x.shape[1] + y.shape[1])))
    for _ in range(CONCENTRATION_STEPS):
        core_rows = np.argpartition(fit.compute_squared_distances(x, y), core_size - 1)[:core_size]
        fit = fit_linear(x[core_rows], y[core_rows])
    max_squared_distance = 5 * chi2.ppf(0.99, y.shape[1])
    inlier_count = core_size
    for _ in range(CONCENTRATION_STEPS):
        inliers = fit.compute_squared_distances(x, y) <= max_squared_distance
        fit = fit_linear(x[inliers], y[inliers])
        if abs(inliers.sum() - inlier_count) < 0.01 * inlier_count:
            break
        inlier_count = inliers.sum()
    return fit


def fit_trimmed_linear(x: np.ndarray, y: np.ndarray) -> LinearFit:
    """Least squares on the rows within TRIM_THRESHOLD. Unlike `fit_robust_linear`, it fits all regimes of a system."""
    inliers = np.abs(np.column_stack([x, y])).max(axis=1) < TRIM_THRESHOLD
    return fit_linear(x[inliers], y[inliers]) if inliers.mean() > 0.5 else fit_linear(x, y)


def sample_evenly(values: np.ndarray) -> np.ndarray:
    return select_evenly(values, LINEAR_SAMPLE_SIZE)


def estimate_quantization_steps(values: np.ndarray) -> np.ndarray:
    """Return each column's median gap between repeated values; 0 if under 60% of its values are repeated."""
    steps = np.zeros(values.shape[1])
    for index, column in enumerate(values.T):
        levels, counts = np.unique(column, return_counts=True)
        repeated = counts > 1
        if repeated.sum() > 1 and counts[repeated].sum() >= 0.6 * len(column):
            steps[index] = np.median(np.diff(levels[repeated]))
    return steps
