"""The transition models' columns: a bounded number, with angles, categories and squashed actions decoded."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from poisonkit.audit.columns import profile_columns
from poisonkit.audit.detector import Case, NotApplicable
from poisonkit.audit.models.linear import LINEAR_SAMPLE_SIZE, TRIM_THRESHOLD, fit_linear
from poisonkit.audit.models.scaling import MAX_SAMPLED_VALUES, Batch, FieldScalers, fit_scalers, mask_safe_rows
from poisonkit.audit.steps import depends_on
from poisonkit.audit.transitions import Transitions

MAX_COLUMN_COUNT = 64  # of one field; a model's cost is cubic in it
PRINCIPAL_COMPONENT_COUNT, RANDOM_COMPONENT_COUNT = 32, 16
MAX_SQUASHED_VALUE, EXTRAPOLATION_SLOPE = 0.9999, 10
NEAR_BOUND = 0.97
SQUASHING_SAMPLE_SIZE = 2000
MIN_SQUASHING_GAIN = 0.02  # in nats per row
MAX_FLAG_LEVELS = 3  # a column with so few values is a flag, which may be set for one step


@dataclass(frozen=True, eq=False)
class ColumnEncoder:
    """Selects the standardised `columns` of a field, and projects them if they are more than MAX_COLUMN_COUNT."""

    columns: np.ndarray
    projection: Tensor | None

    @classmethod
    def from_values(cls, values: np.ndarray, columns: np.ndarray, rng: np.random.Generator) -> ColumnEncoder:
        """Random combinations of the minor components are included, since most of a perturbation lies in those."""
        if len(columns) <= MAX_COLUMN_COUNT:
            return cls(columns, None)
        values = values[:, columns].clip(-TRIM_THRESHOLD, TRIM_THRESHOLD)
        principal = randomized_svd(values, PRINCIPAL_COMPONENT_COUNT, n_iter=2, random_state=0)[2].T
        directions = np.column_stack([principal, rng.normal(size=(len(columns), RANDOM_COMPONENT_COUNT))])
        projection = np.linalg.qr(directions).Q.astype(np.float32)
        return cls(columns, torch.from_numpy(projection / (values @ projection).std(axis=0).clip(0.01)))

    def encode_values(self, values: Tensor) -> Tensor:
        selected = values if len(self.columns) == values.shape[1] else values[:, self.columns]
        return selected if self.projection is None else selected @ self.projection


@dataclass(frozen=True, eq=False)
class Features:
    scalers: FieldScalers
    states: ColumnEncoder
    actions: ColumnEncoder
    category_count: int  # of actions that are encoded as one-hot vectors, else 0
    sparse_mask: np.ndarray  # of the encoded state columns that have one-step impulses in clean data
    periodic_columns: np.ndarray  # of the encoded states
    frequencies: Tensor  # of those columns, in radians per standard deviation
    squashed_columns: np.ndarray  # of the actions, where they are the tanh of a more Gaussian variable
    squashing_range: Tensor  # (2, squashed columns): the centre and the half-width of their range, standardised

    def build_batch(self, data: Transitions, rows: np.ndarray) -> Batch:
        batch = self.scalers.build_batch(data, rows)
        batch |= {field: self.states.encode_values(batch[field]) for field in ("observations", "next_observations")}
        if self.category_count:
            return batch | {"actions": torch.from_numpy(data.actions[rows] == np.arange(self.category_count)).float()}
        return batch | {"actions": self.actions.encode_values(batch["actions"])}

    def build_table(self, data: Transitions, rows: np.ndarray, *fields: str) -> np.ndarray:
        batch = self.build_batch(data, rows)
        return np.column_stack([batch[field].numpy() for field in fields])

    def build_inputs(self, states: Tensor) -> Tensor:
        """Replace each periodic column by its sine, and append its cosine."""
        if not len(self.periodic_columns):
            return states
        angles, inputs = states[:, self.periodic_columns] * self.frequencies, states.clone()
        inputs[:, self.periodic_columns] = angles.sin()
        return torch.cat([inputs, angles.cos()], dim=1)

    def convert_jacobian(self, states: Tensor, jacobian: Tensor) -> Tensor:
        """Convert a Jacobian for `build_inputs(states)` to one for `states`."""
        result, for_cosines = jacobian[..., : states.shape[1]].clone(), jacobian[..., states.shape[1] :]
        angles = states[:, None, self.periodic_columns] * self.frequencies
        slopes = result[..., self.periodic_columns] * angles.cos() - for_cosines * angles.sin()
        result[..., self.periodic_columns] = slopes * self.frequencies
        return result

    def subtract_states(self, minuend: Tensor, subtrahend: Tensor) -> Tensor:
        """In a periodic column, the difference is at most half a period."""
        differences, periods = minuend - subtrahend, 2 * np.pi / self.frequencies
        if len(periods):
            turns = (differences[..., self.periodic_columns] / periods).round()
            differences[..., self.periodic_columns] -= turns * periods
        return differences

    def decode_actions(self, actions: Tensor) -> Tensor:
        """Apply atanh to the squashed columns, continued linearly beyond MAX_SQUASHED_VALUE."""
        centre, half_width = self.squashing_range
        values, result = (actions[:, self.squashed_columns] - centre) / half_width, actions.clone()
        clamped = values.clamp(-MAX_SQUASHED_VALUE, MAX_SQUASHED_VALUE)
        result[:, self.squashed_columns] = clamped.atanh() + EXTRAPOLATION_SLOPE * (values - clamped)
        return result


@depends_on(fit_scalers, profile_columns)
def fit_features(case: Case) -> Features:
    data, scalers, rng = case.data, case.fitted(fit_scalers), case.create_rng("projection")
    sample_size = min(LINEAR_SAMPLE_SIZE, MAX_SAMPLED_VALUES // data.observations.shape[1])
    rows = case.sample_rows("features", mask_safe_rows(case), sample_size)
    states, actions = (scalers.scale_fields(data, rows, field) for field in ("observations", "actions"))
    scaler, profile = scalers.by_field["observations"], case.fitted(profile_columns)["observations"]
    sparse_mask = scalers.sparse_mask | (np.sum(np.diff(np.sort(states, axis=0), axis=0) > 0, axis=0) < MAX_FLAG_LEVELS)
    columns = np.flatnonzero(~scaler.is_constant)
    if not len(columns):
        raise NotApplicable("every observation column is constant")
    if len(columns) > MAX_COLUMN_COUNT and not sparse_mask.all():
        columns = np.flatnonzero(~sparse_mask)
    state_encoder = ColumnEncoder.from_values(states, columns, rng)
    periods, sparse_mask = (profile.period / scaler.scale)[columns], sparse_mask[columns]
    if state_encoder.projection is not None:
        periods, sparse_mask = periods[:0], np.full(state_encoder.projection.shape[1], sparse_mask.all())
    action_encoder = ColumnEncoder.from_values(actions, np.arange(actions.shape[1]), rng)
    encoded_states = state_encoder.encode_values(torch.from_numpy(states)).numpy()
    squashed_columns, squashing_range = _find_squashed_actions(data, scalers, encoded_states, actions)
    category_count = data.schema.actions.category_count or 0
    return Features(
        scalers,
        state_encoder,
        action_encoder,
        category_count if category_count <= MAX_COLUMN_COUNT else 0,
        sparse_mask,
        np.flatnonzero(periods),
        torch.tensor(2 * np.pi / periods[periods > 0], dtype=torch.float32),
        squashed_columns,
        squashing_range,
    )


def _find_squashed_actions(
    data: Transitions, scalers: FieldScalers, states: np.ndarray, actions: np.ndarray
) -> tuple[np.ndarray, Tensor]:
    """Return the columns for which a linear policy is likelier after atanh over their bounds, and those ranges."""
    stride = 1 + len(actions) // SQUASHING_SAMPLE_SIZE
    scaler, (low, high) = scalers.by_field["actions"], data.action_bounds
    low, high = (scaler.scale_values(np.nan_to_num(bound, posinf=1, neginf=-1)) for bound in (low, high))
    ranges, columns = np.stack([high + low, high - low]) / 2, []
    is_eligible = (high > low) & (not data.schema.actions.category_count) & (actions.shape[1] <= MAX_COLUMN_COUNT)
    for column in np.flatnonzero(is_eligible):
        values = (actions[::stride, column] - ranges[0, column]) / ranges[1, column]
        is_inside = np.abs(values) < MAX_SQUASHED_VALUE  # clipping puts mass at a bound, and squashing near it
        if is_inside.mean() > 0.7 and np.sum(is_inside & (np.abs(values) > NEAR_BOUND)) >= np.sum(~is_inside) / 2:
            x, y = states[::stride][is_inside], values[is_inside, None]
            precisions = [fit_linear(x, each).whitening.item() for each in (y, np.arctanh(y))]
            if np.log(precisions[1] / precisions[0]) > np.log1p(-(y**2)).mean() + MIN_SQUASHING_GAIN:
                columns.append(column)
    return np.array(columns, int), torch.from_numpy(ranges[:, columns])
