"""Measures a policy by how far its actions are from those logged in rows that it was not trained on."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from poisonkit.agents.policy import Policy
from poisonkit.data.arrays import hash_values
from poisonkit.data.dataset import Dataset
from poisonkit.evaluate.base import EvaluationContext, Evaluator, Metrics
from poisonkit.sim.tasks import Task

HELD_OUT_ERROR = "held_out_error"
MAX_ROWS = 2_000


@dataclass(frozen=True, eq=False)
class HeldOutEvaluator(Evaluator):
    """The root-mean-square error in standard deviations, or for discrete actions the fraction that differ."""

    observations: np.ndarray
    actions: np.ndarray
    action_std: np.ndarray | None  # None for discrete actions
    metric_names = (HELD_OUT_ERROR,)

    @classmethod
    def from_rows(cls, dataset: Dataset, row_mask: np.ndarray) -> "HeldOutEvaluator":
        rows = np.random.default_rng(0).permutation(np.flatnonzero(row_mask))[:MAX_ROWS]
        action_std = None if dataset.categories else dataset.get_std("actions")
        return cls(dataset.observations[rows], dataset.actions[rows].astype(float), action_std)

    def get_parameters(self, task: Task | None) -> dict[str, int | str]:
        arrays = [values for values in (self.observations, self.actions, self.action_std) if values is not None]
        return {"held_out": hashlib.sha256(b"".join(map(hash_values, arrays))).hexdigest()[:16]}

    def evaluate(self, policies: Sequence[Policy], context: EvaluationContext) -> list[Metrics]:
        errors = [self._compute_error(policy(self.observations).reshape(self.actions.shape)) for policy in policies]
        return [{HELD_OUT_ERROR: error if np.isfinite(error) else None} for error in errors]

    def compute_constant_error(self) -> float:
        """Of the best constant action: a policy with this error has learned nothing about these rows."""
        if self.action_std is None:
            return self._compute_error(np.bincount(self.actions[:, 0].astype(int)).argmax())
        return self._compute_error(self.actions.mean(axis=0))

    def _compute_error(self, actions: np.ndarray | np.integer) -> float:
        if self.action_std is None:
            return float(np.mean(actions != self.actions))
        is_varying = self.action_std > 0
        errors = (actions - self.actions)[:, is_varying] / self.action_std[is_varying]
        return float(np.sqrt(np.square(errors).mean())) if is_varying.any() else 0.0
