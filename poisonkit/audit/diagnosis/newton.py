"""Gauss-Newton steps on the factors and offsets of a transform."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from poisonkit.audit.diagnosis.model import DEGREES_OF_FREEDOM, MAX_BATCH_ROWS, Model, sum_squares
from poisonkit.audit.diagnosis.table import Sample, Transform

DIFFERENCE_STEP = 0.02
MAX_ITERATIONS = 8
MIN_IMPROVEMENT = 0.01  # nats per row
STEP_LENGTHS = (0.3, 1.0, 2.0, 5.0)  # the Student-t cost is concave far from its minimum, where steps are too short


class Linearization:
    """The cost's gradient and Hessian in two parameters per column: a stretch about its mean, and a shift."""

    def __init__(
        self, model: Model, sample: Sample, rows: np.ndarray, transform: Transform, columns: np.ndarray
    ) -> None:
        self._transform, self._columns = transform, columns
        repaired = transform.apply_to(sample)
        self._means = repaired.values[:, columns].mean(axis=0)
        self._scales = model.problem.table.profile.scale[columns]
        errors = model.compute_errors(repaired, rows)
        basis = np.eye(2 * len(columns))
        variations = [self._apply_step(DIFFERENCE_STEP * direction) for direction in basis]
        batch_size = max(1, MAX_BATCH_ROWS // len(rows))
        varied = np.concatenate(
            [
                model.compute_errors(
                    Transform.stack_candidates(variations[start : start + batch_size]).apply_to(sample), rows
                )
                for start in range(0, len(variations), batch_size)
            ]
        )
        roots = np.sqrt((DEGREES_OF_FREEDOM + errors.shape[1]) / (DEGREES_OF_FREEDOM + sum_squares(errors)) / len(rows))
        jacobian = ((varied - errors) * (roots[:, None] / DIFFERENCE_STEP)).reshape(len(basis), -1)
        determinant_weights = np.zeros(len(transform.gains))
        determinant_weights[model.problem.target_columns] = model.problem.mask_density_targets(repaired, rows).mean(
            axis=0
        )
        determinant_weights = np.append(determinant_weights[columns], np.zeros(len(columns)))
        self._gradient = jacobian @ (errors * roots[:, None]).ravel() - determinant_weights
        self._hessian = jacobian @ jacobian.T + np.diag(determinant_weights)

    def propose_steps(
        self, indices: np.ndarray, has_gain: np.ndarray, has_shift: np.ndarray, lengths: Sequence[float]
    ) -> list[Transform]:
        """Change the gains, the shifts or both, of the columns at `indices`."""
        count = len(self._columns)
        stretches, shifts = (np.eye(2 * count)[offset + indices] for offset in (0, count))
        # A gain alone scales about 0, which also moves the mean.
        stretches = stretches + shifts * (~has_shift * (self._means / self._scales)[indices])[:, None]
        directions = np.concatenate([stretches[has_gain], shifts[has_shift]])
        hessian = directions @ self._hessian @ directions.T
        step = -np.linalg.lstsq(hessian, directions @ self._gradient, rcond=1e-9)[0] @ directions
        is_unshifted = np.isin(np.arange(count), indices[~has_shift])
        return [self._apply_step(length * step, is_unshifted) for length in lengths]

    def _apply_step(self, step: np.ndarray, is_unshifted: np.ndarray | bool = False) -> Transform:
        stretches, shifts = step.reshape(2, -1)
        gains = np.where(np.abs(1 + stretches) < 0.02, 0.02, 1 + stretches)
        shifts = np.where(is_unshifted, 0, shifts * self._scales - (gains - 1) * self._means)
        return self._transform.append_affine(self._columns, gains, shifts)


def refine_transform(model: Model, sample: Sample, rows: np.ndarray, transform: Transform) -> tuple[Transform, float]:
    """Optimise the gains other than 1 and the shifts other than 0. Return the result and its mean cost."""
    columns, cost = transform.affine_columns, model.compute_candidate_costs(sample, rows, [transform])[0]
    modes = np.arange(len(columns)), transform.gains[columns] != 1, transform.shifts[columns] != 0
    for _ in range(MAX_ITERATIONS if len(columns) else 0):
        candidates = Linearization(model, sample, rows, transform, columns).propose_steps(*modes, STEP_LENGTHS)
        costs = model.compute_candidate_costs(sample, rows, candidates)
        improvement = cost - costs.min()
        if improvement > 0:
            transform, cost = candidates[costs.argmin()], costs.min()
        if improvement < MIN_IMPROVEMENT:
            break
    return transform, float(cost)
