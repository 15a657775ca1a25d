"""The change of each row's action that best explains its transition."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from poisonkit.audit.models.features import Features
from poisonkit.audit.models.linear import fit_trimmed_linear, sample_evenly
from poisonkit.audit.models.scaling import Batch
from poisonkit.audit.models.transition import DynamicsModel
from poisonkit.audit.transitions import Transitions, gather_rows

RANGE_TOLERANCE = 0.3  # in standard deviations


class Corrections(NamedTuple):
    perturbations: Tensor  # the logged action less the estimated one, in standard deviations
    gains: Tensor  # the log of the factor by which the correction lowers the squared error
    joint_gains: Tensor  # the same, relative to the best correction of a single column
    remaining_norms: Tensor  # the RMS error after the correction


def compute_corrections(model: DynamicsModel, batch: Batch, source_rows: np.ndarray) -> Corrections:
    errors, jacobians = model.linearize_errors(batch, source_rows)
    errors, jacobian = errors.double(), jacobians["actions"].double()
    gradient = (jacobian.mT @ errors[..., None])[..., 0]
    hessian = jacobian.mT @ jacobian + torch.eye(gradient.shape[1])
    perturbations = torch.linalg.solve(hessian, gradient[..., None])[..., 0]
    total, noise_floor = errors.square().sum(dim=1), errors.shape[1] + 8
    remaining = (total - (gradient * perturbations).sum(dim=1)).clamp(min=0)
    single = (total - (gradient.square() / hessian.diagonal(dim1=1, dim2=2)).amax(dim=1)).clamp(min=0)
    gains, joint_gains = (((each + noise_floor) / (remaining + noise_floor)).log() for each in (total, single))
    return Corrections(perturbations.float(), gains, joint_gains, (remaining / errors.shape[1]).sqrt())


class ActionSmoother:
    """A linear prediction of an action from its state and the adjacent actions, fitted on the rows in `row_mask`."""

    def __init__(self, data: Transitions, features: Features, row_mask: np.ndarray) -> None:
        self._data, self._features = data, features
        rows = sample_evenly(np.flatnonzero(row_mask))
        actions = features.build_table(data, rows, "actions")
        self._fit = fit_trimmed_linear(self._build_context(rows), actions)
        self._range = actions.min(axis=0) - RANGE_TOLERANCE, actions.max(axis=0) + RANGE_TOLERANCE

    def compute_gains(self, rows: np.ndarray, perturbations: Tensor) -> np.ndarray:
        """Return the log of the factor by which removing `perturbations` lowers the prediction's squared error."""
        context, actions = self._build_context(rows), self._features.build_table(self._data, rows, "actions")
        logged, corrected = (
            self._fit.compute_squared_distances(context, each) + actions.shape[1] + 1
            for each in (actions, actions - perturbations.numpy())
        )
        return np.log(logged / corrected)

    def mask_feasible_rows(self, rows: np.ndarray, perturbations: Tensor) -> np.ndarray:
        """Return a mask of the `rows` whose corrected action lies in the range of the logged ones."""
        corrected = self._features.build_table(self._data, rows, "actions") - perturbations.numpy()
        return ((corrected >= self._range[0]) & (corrected <= self._range[1])).all(axis=1)

    def _build_context(self, rows: np.ndarray) -> np.ndarray:
        data, parts = self._data, [self._features.build_table(self._data, rows, "observations")]
        for links in data.preceding, data.following:
            is_known = gather_rows(data.finite, links[rows], False)
            parts.append(
                self._features.build_table(data, np.where(is_known, links[rows], rows), "actions") * is_known[:, None]
            )
        return np.hstack(parts)
