"""Scores how much a step resembles a jump, by a linear discriminant between real steps and steps that skip rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from poisonkit.audit.rules.context import RuleContext
from poisonkit.audit.rules.step_model import StepModel
from poisonkit.audit.transitions import iterate_chunks, sample_rows

SAMPLE_SIZE = 6000
MIN_STEP_COUNT = 60
MAX_COLUMN_COUNT = 96  # the slowest ones, which reveal a jump best
MIN_POSITION_CORRELATION = 0.85
STEP_MARGIN = 1.3  # one dropped frame doubles a step
SKIP_COUNTS = (2, 4, 8, 16)
SYNTHETIC_COUNT = 300  # for each skip count, and for random pairs of rows


@dataclass(frozen=True)
class _Features:
    """Describes a step beside the steps before and after it."""

    context: RuleContext
    model: StepModel
    columns: np.ndarray  # indices into `model.columns`
    smoothing: np.ndarray  # the weight with which adjacent residuals predict a residual

    def compute_features(
        self, rows: np.ndarray, targets: np.ndarray, previous_rows: np.ndarray, following_rows: np.ndarray
    ) -> np.ndarray:
        """For steps from `rows` to the states `targets`: residuals, excess steps, and two whitened distances."""
        data, model, context = self.context.data, self.model, self.context
        residuals = model.compute_residuals(data.observations[rows], data.actions[rows], targets)
        adjacent = context.residuals[previous_rows] + context.residuals[following_rows]
        errors = np.abs(residuals[:, self.columns] - self.smoothing * adjacent[:, self.columns])
        steps = model.compute_steps(data.observations[rows], targets)[:, self.columns]
        before, after = (
            model.compute_steps(data.observations[each], data.next_observations[each])[:, self.columns]
            for each in (previous_rows, following_rows)
        )
        # An impact changes a velocity, but moves a position no further than the adjacent steps do.
        high, low = np.maximum(np.maximum(before, after), 0), np.minimum(np.minimum(before, after), 0)
        excess = np.maximum(np.maximum(steps - STEP_MARGIN * high, STEP_MARGIN * low - steps), 0)
        adjacent_distances = np.maximum(context.distances[previous_rows], context.distances[following_rows])
        return np.column_stack([errors, excess, model.compute_distances(residuals), adjacent_distances])


@dataclass(frozen=True)
class JumpScorer:
    features: _Features
    scales: np.ndarray
    weights: np.ndarray
    offset: float  # scores are 0 at the median real step, and about 1 at the 95th percentile
    typical_jump_score: float
    is_position: np.ndarray  # by column: another column is its velocity
    excess_limits: np.ndarray  # by column; infinite for one in which a jump often shows no excess step

    def score_steps(
        self, rows: np.ndarray, targets: np.ndarray, previous_rows: np.ndarray, following_rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the score of each step, and its excess step in each column, in units of its ordinary size."""
        features = self.features.compute_features(rows, targets, previous_rows, following_rows)
        size = len(self.excess_limits)
        return np.log1p(features / self.scales) @ self.weights - self.offset, features[:, size : 2 * size]

    def score_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply `score_steps` to the logged steps of `rows`."""
        data = self.features.context.data
        return self.score_steps(rows, data.next_observations[rows], *find_adjacent_rows(self.features.context, rows))

    def compute_scores(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(self.score_rows(chunk)[0] for chunk in iterate_chunks(rows, 2048))])


def find_adjacent_rows(context: RuleContext, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the previous and the following linked row. If one is missing, the other takes its role."""
    data = context.data
    previous, following = rows - 1, (rows + 1) % len(data)
    has_previous = data.following[previous] == rows
    has_following = (data.following[rows] == following) & data.has_next[following]
    previous = np.where(has_previous, previous, np.where(has_following, following, rows))
    return previous, np.where(has_following, following, previous)


def fit_jump_scorer(context: RuleContext, row_mask: np.ndarray) -> JumpScorer | None:
    """Fit on the steps in `row_mask`. Return None if they are too few."""
    data, model, rng = context.data, context.model, np.random.default_rng(0)
    row_mask = row_mask & data.complete
    is_inner = row_mask & ~data.episode_ends & np.roll(row_mask & ~data.episode_ends, 1) & np.roll(row_mask, -1)
    rows = sample_rows(is_inner, SAMPLE_SIZE, rng)
    if model is None or len(rows) < MIN_STEP_COUNT:
        return None
    columns = np.sort(np.argsort(model.step_sizes, kind="stable")[:MAX_COLUMN_COUNT])
    residuals, adjacent = context.residuals[rows], context.residuals[rows - 1] + context.residuals[rows + 1]
    slopes = np.median(np.sign(adjacent) * residuals, axis=0) / np.maximum(np.median(np.abs(adjacent), axis=0), 1e-9)
    features = _Features(context, model, columns, slopes.clip(0, 0.5)[columns])
    real = features.compute_features(rows, data.next_observations[rows], rows - 1, rows + 1)

    sources = rng.choice(rows, (len(SKIP_COUNTS) + 1, SYNTHETIC_COUNT))
    targets = np.vstack([sources[:-1] + 1 + np.array(SKIP_COUNTS)[:, None], rng.choice(rows, SYNTHETIC_COUNT)])
    targets = np.minimum(targets, len(data) - 1)
    is_usable = row_mask[targets]
    sources, targets = sources[is_usable], targets[is_usable]
    synthetic = features.compute_features(sources, data.observations[targets], sources - 1, targets)

    # The second pass leaves out the real steps that resemble the synthetic ones, and their neighbours.
    scales = np.maximum(1.3 * np.quantile(real, 0.8, axis=0), 0.1)
    real_logs, synthetic_logs = np.log1p(real / scales), np.log1p(synthetic / scales)
    is_inlier = np.ones(len(rows), bool)
    for _ in range(3):
        covariance = np.cov(real_logs[is_inlier].T)
        covariance += np.diag(0.05 * covariance.diagonal() + 1e-3)
        weights = np.linalg.solve(covariance, synthetic_logs.mean(axis=0) - real_logs[is_inlier].mean(axis=0))
        scores = real_logs @ weights
        median, high = np.quantile(scores, [0.5, 0.85])
        jump_score = np.median(synthetic_logs @ weights)
        cutoff = median + max(4 * (high - median), 0.5 * (jump_score - median))
        is_inlier = ~np.isin(rows, rows[scores > cutoff, None] + np.arange(-1, 2))
    unit = max(np.quantile(scores[is_inlier], 0.95) - median, 1e-9)
    excess = slice(len(columns), 2 * len(columns))
    limits = np.maximum(np.quantile(real[is_inlier, excess], 0.97, axis=0), 0.1)
    excess_rates = np.mean(synthetic[:, excess] > limits, axis=0)
    is_reliable = excess_rates >= min(0.5, np.median(excess_rates))
    return JumpScorer(
        features,
        scales,
        weights / unit,
        median / unit,
        (jump_score - median) / unit,
        _find_positions(context, model, rows[is_inlier], columns) & is_reliable,
        np.where(is_reliable, limits, np.inf),
    )


def _find_positions(context: RuleContext, model: StepModel, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return a mask of the `columns` whose step is proportional to another column."""
    data, profile = context.data, context.profiles["observations"]
    steps = model.compute_steps(data.observations[rows], data.next_observations[rows])[:, columns].clip(-5, 5)
    levels = (profile.scale_values(data.observations[rows]) + profile.scale_values(data.next_observations[rows])) / 2
    levels = levels[:, model.columns].clip(-5, 5)
    steps, levels = ((each - each.mean(axis=0)) / np.maximum(each.std(axis=0), 1e-9) for each in (steps, levels))
    correlations = np.abs(steps.T @ levels) / len(rows)
    correlations[np.arange(len(columns)), columns] = 0
    best, partners = correlations.max(axis=1), correlations.argmax(axis=1)
    # The velocity of an oscillator also changes in proportion to its position, but less exactly.
    partner_best = np.zeros(len(model.columns))
    partner_best[columns] = best
    return (best > MIN_POSITION_CORRELATION) & (best > partner_best[partners])
