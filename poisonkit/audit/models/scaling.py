"""Standardisation: every detector measures in standard deviations of the audited data."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from poisonkit.audit.detector import MIN_ROW_COUNT, Case
from poisonkit.audit.diagnosis.detectors import find_consistent_rows
from poisonkit.audit.models.linear import LINEAR_SAMPLE_SIZE, fit_trimmed_linear
from poisonkit.audit.steps import depends_on
from poisonkit.audit.transitions import Transitions
from poisonkit.data.dataset import FIELDS
from poisonkit.data.rounding import FLOAT32_TOLERANCE, is_rounding_error

MAX_Z_SCORE = 1e3  # standardised values are clipped to this, to prevent overflow
MAX_SAMPLED_VALUES = 4_000_000
MAX_LINEAR_COLUMNS = 64  # of the states, in the fit that tests for clipped actions
MAX_MAGNITUDE = 1e100  # in the data's units, so that a variance fits float64
DEFAULT_ACTION_LIMIT = 1.0
MIN_UNCLIPPED_FRACTION = 0.1  # of an action column, for DEFAULT_ACTION_LIMIT to be plausible in its units

STATE_ACTION_FIELDS = ("observations", "actions")
STATE_ACTION_REWARD_FIELDS = (*STATE_ACTION_FIELDS, "rewards")

Batch = dict[str, Tensor]  # the standardised FIELDS, and "terminals"


@dataclass(frozen=True)
class Scaler:
    """Standardises columns. A constant one has no unit: its constant maps to 0, and any other value to 1 or -1."""

    centre: np.ndarray
    scale: np.ndarray  # 1 where `is_constant`
    is_constant: np.ndarray

    @classmethod
    def from_values(cls, values: np.ndarray) -> Scaler:
        """Use the mean and standard deviation of `values`, after clipping outliers."""
        values = values.astype(float).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        is_constant = _mask_equal_columns(values.min(axis=0), values.max(axis=0), values)
        low, high = np.quantile(values, [0.05, 0.95], axis=0)
        margin = np.where(_mask_equal_columns(low, high, values), np.inf, 10 * (high - low))
        values = values.clip(low - margin, high + margin)
        centre = np.where(is_constant, np.median(values, axis=0), values.mean(axis=0))
        return cls(centre, np.where(is_constant, 1.0, values.std(axis=0)), is_constant)

    def fit_rare_values(self, arrays: Sequence[np.ndarray], row_mask: np.ndarray) -> Scaler:
        """Scale a column that was constant in the fitted sample by its largest deviation in `row_mask` of `arrays`."""
        scale, is_constant = self.scale.flatten(), self.is_constant.flatten()
        for index in np.flatnonzero(is_constant):
            column = np.concatenate([values.reshape(len(values), -1)[row_mask, index] for values in arrays])
            if not is_rounding_error(column.min(), column.max(), column):
                deviations = np.abs(column.astype(float) - self.centre.flat[index])
                scale[index], is_constant[index] = min(deviations.max(), MAX_MAGNITUDE), False
        return Scaler(self.centre, scale.reshape(self.scale.shape), is_constant.reshape(self.scale.shape))

    def scale_values(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            scaled = (values - self.centre) / self.scale
        if self.is_constant.any():
            differs = np.abs(scaled) > FLOAT32_TOLERANCE * np.maximum(np.abs(self.centre), 1)
            scaled = np.where(self.is_constant, np.sign(scaled) * differs, scaled)
        return scaled.clip(-MAX_Z_SCORE, MAX_Z_SCORE).astype(np.float32)

    def invert_scaling(self, values: np.ndarray) -> np.ndarray:
        return values * np.where(self.is_constant, 0, self.scale) + self.centre


@dataclass(frozen=True)
class FieldScalers:
    by_field: dict[str, Scaler]
    sparse_mask: np.ndarray  # of the observation columns that are mostly constant, such as contact forces
    action_limits: tuple[np.ndarray, np.ndarray]  # low and high, beyond which an action saturates

    def scale_fields(self, data: Transitions, rows: np.ndarray, *fields: str) -> np.ndarray:
        """Return the standardised columns of `fields` at the row indices `rows`, concatenated."""
        return np.column_stack([self.by_field[field].scale_values(getattr(data, field)[rows]) for field in fields])

    def build_batch(self, data: Transitions, rows: np.ndarray) -> Batch:
        batch = {field: torch.from_numpy(self.scale_fields(data, rows, field)) for field in FIELDS}
        applied_actions = data.actions[rows].clip(*self.action_limits)
        batch["actions"] = torch.from_numpy(self.by_field["actions"].scale_values(applied_actions))
        return batch | {"terminals": torch.from_numpy(data.terminals[rows, None]).float()}


def mask_safe_rows(case: Case) -> np.ndarray:
    """Return a mask of the rows to fit and to test: those without another defect, or all if too few are left."""
    safe_mask = case.fitted(find_consistent_rows)
    return (
        case.data.valid & safe_mask[case.data.source_rows] if safe_mask.sum() >= MIN_ROW_COUNT else case.data.complete
    )


@depends_on(find_consistent_rows)
def fit_scalers(case: Case) -> FieldScalers:
    data = case.data
    row_mask = mask_safe_rows(case) | data.finite & ~data.has_next
    rows = case.sample_rows(
        "units", row_mask, min(LINEAR_SAMPLE_SIZE, MAX_SAMPLED_VALUES // data.observations.shape[1])
    )
    by_field = {}
    for field in STATE_ACTION_REWARD_FIELDS:
        arrays = [getattr(data, name) for name in FIELDS if name.endswith(field)]
        by_field[field] = Scaler.from_values(arrays[0][rows]).fit_rare_values(arrays, data.finite)
    states, actions = data.observations[rows], data.actions[rows]
    is_median = states == np.quantile(states, 0.5, axis=0, method="lower")
    sparse_mask = (is_median.mean(axis=0) >= 0.5) | by_field["observations"].is_constant
    infinity = np.full(actions.shape[1], np.inf)
    scalers = FieldScalers(
        by_field | {"next_observations": by_field["observations"]}, sparse_mask, (-infinity, infinity)
    )
    # Many loggers store an action before the task clips it. If so, the clipped one predicts the next state better.
    is_plausible = np.mean(np.abs(actions) < DEFAULT_ACTION_LIMIT, axis=0) >= MIN_UNCLIPPED_FRACTION
    default_limit = np.where(is_plausible, DEFAULT_ACTION_LIMIT, np.inf)

    def compute_precision(low: np.ndarray, high: np.ndarray) -> float:
        batch = dataclasses.replace(scalers, action_limits=(low, high)).build_batch(
            data, rows[:: 1 + len(rows) // 3000]
        )
        return _compute_log_precision(batch)

    for low, high in (
        () if data.schema.actions.category_count else (data.action_bounds, (-default_limit, default_limit))
    ):
        if np.any((actions < low) | (actions > high)):
            # If wider limits predict better still, clipping at these would discard information.
            margin = np.where(np.isfinite(high - low), 0.5 * (high - low), 0)
            alternatives = (-infinity, infinity), (low - margin, high + margin)
            if compute_precision(low, high) > max(compute_precision(*limits) for limits in alternatives):
                return dataclasses.replace(scalers, action_limits=(low, high))
    return scalers


def _compute_log_precision(batch: Batch) -> float:
    """Return the log-determinant of the whitening of a linear dynamics model. Higher is a better fit."""
    stride = 1 + batch["observations"].shape[1] // MAX_LINEAR_COLUMNS
    x, y = torch.cat([batch["observations"][:, ::stride], batch["actions"]], dim=1), batch["next_observations"]
    return float(np.log(fit_trimmed_linear(x.numpy(), y[:, ::stride].numpy()).whitening.diagonal()).sum())


def _mask_equal_columns(low: np.ndarray, high: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return a mask of the columns of `values` in which `low` and `high` differ by rounding error at most."""
    columns = zip(np.ravel(low), np.ravel(high), values.reshape(len(values), -1).T, strict=True)
    return np.reshape([is_rounding_error(*column) for column in columns], values.shape[1:])
