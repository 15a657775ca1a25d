"""The two regression problems of the diagnosis: the change of state, and the reward."""

from abc import ABC, abstractmethod

import numpy as np

from poisonkit.audit.diagnosis.table import Sample, Table

MAX_INPUT_Z_SCORE = 1e3
MAX_TARGET_Z_SCORE = 1e9
MAX_CATEGORY_INPUTS = 64


class Problem(ABC):
    """Maps a sample to standardised inputs and targets. Its scales come from the rows of `sample`."""

    lag_field: str
    target_field: str

    def __init__(self, table: Table, sample: Sample) -> None:
        self.table = table
        category_count = table.data.schema.actions.category_count
        self._categories = np.arange(min(category_count or 0, MAX_CATEGORY_INPUTS))
        self.continuous_columns = table.list_columns("observations", *(() if category_count else ("actions",)))
        steps = np.abs(self.compute_steps(sample))
        self.step_scale = np.sqrt(np.square(np.minimum(steps, 3 * np.quantile(steps, 0.9, axis=0))).mean(axis=0))
        # A column that is constant within episodes, such as a goal, is an input but no target.
        self.moving_columns = np.flatnonzero(self.step_scale > 0)

    @property
    @abstractmethod
    def repairable_columns(self) -> np.ndarray: ...

    @property
    @abstractmethod
    def target_columns(self) -> np.ndarray: ...

    @property
    @abstractmethod
    def target_scale(self) -> np.ndarray: ...

    @abstractmethod
    def compute_raw_targets(self, sample: Sample) -> np.ndarray: ...

    @abstractmethod
    def mask_density_targets(self, sample: Sample, rows: np.ndarray) -> np.ndarray:
        """A repeated value has a probability, not a density, so a factor adds no log-determinant to it."""

    def compute_steps(self, sample: Sample) -> np.ndarray:
        observations = sample.values[..., : sample.next_observations.shape[-1]]
        return self.table.observation_profile.subtract_values(sample.next_observations, observations)

    def compute_targets(self, sample: Sample) -> np.ndarray:
        targets = self.compute_raw_targets(sample) / self.target_scale
        return targets.clip(-MAX_TARGET_Z_SCORE, MAX_TARGET_Z_SCORE).astype(np.float32)

    def compute_inputs(self, sample: Sample) -> np.ndarray:
        profile, columns = self.table.profile, self.continuous_columns
        inputs = (sample.values[..., columns] - profile.centre[columns]) / profile.scale[columns]
        parts = [inputs]
        if len(periodic := np.flatnonzero(profile.period[columns])):
            angles = sample.values[..., columns[periodic]] * (2 * np.pi / profile.period[columns[periodic]])
            inputs[..., periodic] = np.sqrt(2) * np.sin(angles)
            parts.append(np.sqrt(2) * np.cos(angles))
        if len(self._categories):
            parts.append(2.0 * (sample.values[..., self.table.list_columns("actions")] == self._categories))
        return _join_inputs(parts)


class DynamicsProblem(Problem):
    lag_field, target_field = "actions", "observations"

    @property
    def repairable_columns(self) -> np.ndarray:
        return self.continuous_columns

    @property
    def target_columns(self) -> np.ndarray:
        return self.moving_columns

    @property
    def target_scale(self) -> np.ndarray:
        return self.step_scale[self.moving_columns]

    def compute_raw_targets(self, sample: Sample) -> np.ndarray:
        return self.compute_steps(sample)[..., self.moving_columns]

    def mask_density_targets(self, sample: Sample, rows: np.ndarray) -> np.ndarray:
        return self.compute_raw_targets(sample) != 0


class RewardProblem(Problem):
    lag_field = target_field = "rewards"

    @property
    def repairable_columns(self) -> np.ndarray:
        return self.target_columns

    @property
    def target_columns(self) -> np.ndarray:
        return np.array([self.table.column_count - 1])

    @property
    def target_scale(self) -> np.ndarray:
        return self.table.profile.scale[-1:]

    def compute_raw_targets(self, sample: Sample) -> np.ndarray:
        return sample.values[..., -1:]

    def mask_density_targets(self, sample: Sample, rows: np.ndarray) -> np.ndarray:
        rewards = self.table.data.rewards
        is_repeated = (rewards[rows] == rewards[rows - 1]) | (rewards[rows] == rewards[(rows + 1) % len(rewards)])
        return ~is_repeated[:, None] & (not self.table.profile.is_integer[-1])

    def compute_inputs(self, sample: Sample) -> np.ndarray:
        steps = self.compute_steps(sample)[..., self.moving_columns] / self.step_scale[self.moving_columns]
        return _join_inputs([super().compute_inputs(sample), steps])


def _join_inputs(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts, axis=-1).clip(-MAX_INPUT_Z_SCORE, MAX_INPUT_Z_SCORE).astype(np.float32)
