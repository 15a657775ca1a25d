"""A robust linear model of the step from a state to the next, which gives the rules their context."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from poisonkit.audit.columns import ColumnProfiles, Profiles
from poisonkit.audit.transitions import Transitions, iterate_chunks, sample_rows

MIN_FIT_ROW_COUNT, MAX_FIT_ROW_COUNT = 40, 6000
MAX_BLOCK_SIZE = 128  # wider observations are modelled in blocks of columns, so that the cost stays linear
MAX_CATEGORY_COUNT = 16
MAX_INPUT = 30.0  # in column scales
MAX_RESIDUAL = 1e6
CORE_FRACTION = 0.55
MIN_INTEGER_COLUMN_COUNT = 3  # with fewer, one column of many levels is probably a state index
MIN_RELATIVE_NOISE = 0.01  # of a column's typical step


@dataclass(frozen=True)
class _Block:
    columns: np.ndarray  # of the observations
    coefficients: np.ndarray  # (features, columns)
    whitening: np.ndarray  # gives the residuals unit covariance
    noise: np.ndarray  # the RMS residual of each column


@dataclass(frozen=True)
class _Encoder:
    profiles: Profiles
    action_columns: np.ndarray  # for each action feature, the column that it encodes
    action_levels: np.ndarray  # for each action feature, the value that it indicates, or NaN for the scaled value

    @classmethod
    def from_actions(cls, actions: np.ndarray, profiles: Profiles) -> _Encoder:
        features = []
        for column in np.flatnonzero(~profiles["actions"].is_constant)[:MAX_BLOCK_SIZE]:
            levels = np.unique(actions[:, column])
            features += [(column, level) for level in (levels if len(levels) <= MAX_CATEGORY_COUNT else [np.nan])]
        columns, levels = np.reshape(features, (-1, 2)).T
        return cls(profiles, columns.astype(int), levels)

    def encode_actions(self, actions: np.ndarray) -> np.ndarray:
        scaled = self.profiles["actions"].scale_values(actions)[:, self.action_columns]
        return np.where(np.isnan(self.action_levels), scaled, actions[:, self.action_columns] == self.action_levels)

    def encode_inputs(self, states: np.ndarray, actions: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the action features, then those of the observation `columns`, then a constant."""
        profile, values = self.profiles["observations"], states[:, columns].astype(float)
        periods = profile.period[columns]
        with np.errstate(invalid="ignore", over="ignore"):
            angles = 2 * np.pi * values[:, periods > 0] / periods[periods > 0]
            scaled = (values - profile.centre[columns]) / profile.scale[columns]
            parts = [self.encode_actions(actions), scaled, np.sin(angles), np.cos(angles), np.ones(len(states))]
        inputs = np.column_stack(parts).clip(-MAX_INPUT, MAX_INPUT)
        return np.where(np.isnan(inputs), 0, inputs)


@dataclass(frozen=True)
class StepModel:
    """Predicts the steps of `columns`: the observation columns that move in many rows."""

    encoder: _Encoder
    blocks: list[_Block]
    columns: np.ndarray
    step_sizes: np.ndarray  # the typical step of each of `columns`, in column scales
    action_variances: np.ndarray  # of each action feature

    def compute_steps(self, states: np.ndarray, next_states: np.ndarray) -> np.ndarray:
        """Return the steps of `columns`, in units of `step_sizes`."""
        return (
            _scale_steps(states, next_states, self.encoder.profiles["observations"])[:, self.columns] / self.step_sizes
        )

    def compute_residuals(self, states: np.ndarray, actions: np.ndarray, next_states: np.ndarray) -> np.ndarray:
        """Return the prediction errors of `columns`, each in units of its RMS on the fitted rows."""
        steps = _scale_steps(states, next_states, self.encoder.profiles["observations"])
        residuals = [
            (steps[:, block.columns] - self.encoder.encode_inputs(states, actions, block.columns) @ block.coefficients)
            / block.noise
            for block in self.blocks
        ]
        return np.hstack(residuals).clip(-MAX_RESIDUAL, MAX_RESIDUAL)

    def compute_row_residuals(self, data: Transitions) -> np.ndarray:
        """Return `compute_residuals` of every row in float32, with 0 where the next state is unknown."""
        residuals = np.zeros((len(data), len(self.columns)), np.float32)
        is_known = data.finite & (data.has_next | ("next_observations" in data.schema.fields))
        for rows in iterate_chunks(np.flatnonzero(is_known), 2048):
            transitions = data.observations[rows], data.actions[rows], data.next_observations[rows]
            residuals[rows] = self.compute_residuals(*transitions)
        return residuals

    def _apply_whitening(self, residuals: np.ndarray) -> np.ndarray:
        parts = np.split(residuals, np.cumsum([len(block.columns) for block in self.blocks[:-1]], dtype=int), axis=1)
        return np.hstack([part * block.noise @ block.whitening for part, block in zip(parts, self.blocks, strict=True)])

    def compute_distances(self, residuals: np.ndarray) -> np.ndarray:
        """Return the RMS whitened residual of each row, which is about 1 for an ordinary step."""
        chunks = iterate_chunks(np.arange(len(residuals)))
        distances = [np.sqrt(np.square(self._apply_whitening(residuals[rows])).mean(axis=1)) for rows in chunks]
        return np.concatenate([np.zeros(0), *distances])

    def compute_unactuated_fractions(self, residuals: np.ndarray) -> np.ndarray:
        """Return the part of each whitened residual that no other action could cause; 1 if actions can cause any."""
        effects = np.hstack(
            [block.coefficients[: len(self.action_variances)] @ block.whitening for block in self.blocks]
        )
        _, strengths, directions = np.linalg.svd(np.sqrt(self.action_variances)[:, None] * effects, full_matrices=False)
        directions, whitened = directions[strengths > 1], self._apply_whitening(residuals)
        if len(directions) == len(self.columns):
            return np.ones(len(residuals))
        remainders = whitened - whitened @ directions.T @ directions
        return np.linalg.norm(remainders, axis=1) / np.maximum(np.linalg.norm(whitened, axis=1), 1e-9)

    def compute_projection(self, field: str, column: int) -> tuple[np.ndarray, float]:
        """Return a matrix that maps residuals to the errors that a wrong value in `column` causes, and its sensitivity.

        The errors have a norm of about 1 on ordinary rows, and of about the sensitivity if the column is frozen. The
        sensitivity is 0 if the model does not cover the column.
        """
        projections, sensitivity = [], 0.0
        for block in self.blocks:
            if field == "actions":
                features = np.flatnonzero(self.encoder.action_columns == column)
                effects = np.sqrt(self.action_variances[features, None]) * block.coefficients[features]
            else:
                is_column = (block.columns == column) & (field == "observations")
                effects = is_column[None] * self.step_sizes[self.columns == column].sum()
            whitened_effects = effects @ block.whitening
            sensitivity += np.square(whitened_effects).sum()
            projections.append(block.noise[:, None] * (block.whitening @ whitened_effects.T))
        return np.vstack(projections) / (np.sqrt(sensitivity) or 1), float(np.sqrt(sensitivity))


def fit_step_model(data: Transitions, profiles: Profiles, row_mask: np.ndarray) -> StepModel | None:
    """Fit on the complete rows in `row_mask`. Return None if they are too few, or if no column moves."""
    rows = sample_rows(row_mask & data.complete, MAX_FIT_ROW_COUNT, np.random.default_rng(0))
    if len(rows) < MIN_FIT_ROW_COUNT:
        return None
    states, actions, profile = data.observations[rows], data.actions[rows], profiles["observations"]
    steps = _scale_steps(states, data.next_observations[rows], profile)
    resolutions = profile.resolution / profile.scale
    is_fine_grid = (resolutions > 0) & (resolutions < 0.1)
    columns = np.flatnonzero(((steps != 0).mean(axis=0) >= np.where(is_fine_grid, 0.05, 0.3)) & ~profile.is_constant)
    is_counted = is_fine_grid[columns].sum() > (len(columns) < MIN_INTEGER_COLUMN_COUNT)
    is_tabular = (profile.is_integer | profile.is_constant).all() and not is_counted
    if not len(columns) or is_tabular:
        return None
    step_sizes = np.maximum(np.quantile(np.abs(steps), 0.8, axis=0) / 1.28, np.maximum(resolutions, 1e-6))
    noise_floors = np.maximum(MIN_RELATIVE_NOISE * step_sizes, resolutions / 2)
    encoder, blocks = _Encoder.from_actions(actions, profiles), []
    block_size = min(MAX_BLOCK_SIZE, len(rows) // 20)
    for part in np.array_split(columns, -(-len(columns) // block_size)):
        blocks.append(
            _fit_block(part, encoder.encode_inputs(states, actions, part), steps[:, part], noise_floors[part])
        )
    action_variances = encoder.encode_actions(actions).clip(-3, 3).var(axis=0)
    return StepModel(encoder, blocks, columns, step_sizes[columns], action_variances)


def _scale_steps(states: np.ndarray, next_states: np.ndarray, profile: ColumnProfiles) -> np.ndarray:
    with np.errstate(over="ignore"):
        steps = (profile.subtract_values(next_states, states) / profile.scale).clip(-MAX_RESIDUAL, MAX_RESIDUAL)
    return np.where(np.isnan(steps), 0, steps)


def _fit_block(columns: np.ndarray, inputs: np.ndarray, steps: np.ndarray, noise_floors: np.ndarray) -> _Block:
    """Concentration steps find the majority of rows that agree; reweighting steps then add those near them."""
    distances = np.abs(steps / noise_floors).mean(axis=1)
    inliers = distances <= np.quantile(distances, 0.9)
    for cutoff in (1, 1, 1, 3, 3, 3):
        x, y = inputs[inliers], steps[inliers]
        coefficients = np.linalg.solve(x.T @ x + 1e-6 * len(x) * np.eye(x.shape[1]), x.T @ y)
        residuals = steps - inputs @ coefficients
        errors = residuals[inliers]
        covariance = errors.T @ errors / max(len(x) - x.shape[1], len(x) / 4)
        covariance += np.diag(noise_floors**2 + 1e-3 * covariance.diagonal())
        whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
        distances = np.linalg.norm(residuals @ whitening, axis=1)
        inliers = distances <= cutoff * max(np.quantile(distances, CORE_FRACTION), (cutoff > 1) * 1.0)
    return _Block(columns, coefficients, whitening, np.sqrt(covariance.diagonal()))
