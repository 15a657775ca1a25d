"""Models of a transition's next state, reward and action, fitted on the audited data."""

import dataclasses

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from poisonkit.audit.detector import Case
from poisonkit.audit.models.base import TransitionModel
from poisonkit.audit.models.features import Features, fit_features
from poisonkit.audit.models.linear import (
    LINEAR_SAMPLE_SIZE,
    estimate_quantization_steps,
    fit_robust_linear,
    fit_trimmed_linear,
    sample_evenly,
)
from poisonkit.audit.models.regression import Regression
from poisonkit.audit.models.scaling import Batch, mask_safe_rows
from poisonkit.audit.steps import depends_on
from poisonkit.audit.transitions import iterate_chunks

MAX_JACOBIAN_ELEMENTS = 2**18  # in one chunk
REWARD_EFFORT, BEHAVIOUR_EFFORT = 0.35, 0.45  # relative to the dynamics


class DynamicsModel(TransitionModel):
    """Predicts the change of state from the state and the action.

    The less predictable half of the columns is the first block, and the other half is conditional on it. In a
    mechanical system, that predicts the positions from the velocities at both ends of the step.
    """

    @staticmethod
    def split_batch(features: Features, batch: Batch) -> tuple[Tensor, Tensor]:
        x = torch.cat([features.build_inputs(batch["observations"]), batch["actions"]], dim=1)
        return x, features.subtract_states(batch["next_observations"], batch["observations"])

    def linearize_errors(self, batch: Batch, source_rows: np.ndarray) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the errors over their scales, and by field their Jacobian as (rows, targets, columns)."""
        errors, scales = self.compute_errors(batch, source_rows)
        for_x, for_y = self._apply_folds(self.regression.compute_jacobians, batch, source_rows)
        for_x, for_y = for_x / scales[..., None], for_y[..., np.argsort(self.target_order)] / scales[..., None]
        input_count = for_x.shape[2] - batch["actions"].shape[1]
        for_states = self.features.convert_jacobian(batch["observations"], for_x[..., :input_count]) - for_y
        jacobians = {"observations": for_states, "actions": for_x[..., input_count:], "next_observations": for_y}
        return errors / scales, jacobians

    @property
    def jacobian_chunk_size(self) -> int:
        """The number of rows to linearise at once."""
        return min(MAX_JACOBIAN_ELEMENTS // len(self.target_order) ** 2, 2048)


class RewardModel(TransitionModel):
    """Predicts the reward from the rest of the transition."""

    @staticmethod
    def split_batch(features: Features, batch: Batch) -> tuple[Tensor, Tensor]:
        states = [features.build_inputs(batch[field]) for field in ("observations", "next_observations")]
        control_costs = batch["actions"].square()  # a term of most reward functions
        return torch.cat([*states, batch["actions"], batch["terminals"], control_costs], dim=1), batch["rewards"]


class BehaviourModel(TransitionModel):
    """Predicts the action from the state."""

    @staticmethod
    def split_batch(features: Features, batch: Batch) -> tuple[Tensor, Tensor]:
        return features.build_inputs(batch["observations"]), features.decode_actions(batch["actions"])


@depends_on(fit_features)
def fit_dynamics(case: Case, row_mask: np.ndarray | None = None, effort: float = 1) -> DynamicsModel:
    features, rows, x, y = _sample_training_data(case, DynamicsModel, row_mask, case.effort.sample)
    x_sample = sample_evenly(x)
    # QR pivoting selects next the column with the largest error, conditional on the columns before it.
    error_factor = np.linalg.inv(fit_trimmed_linear(x_sample, sample_evenly(y)).whitening)
    order = scipy.linalg.qr(error_factor, pivoting=True, mode="r")[1].astype(np.int64)
    y = np.ascontiguousarray(y[:, order])
    linear = fit_trimmed_linear(x_sample, sample_evenly(y))
    regression = Regression.from_linear(linear, y, 2, estimate_quantization_steps(x_sample[:, order]))
    return DynamicsModel(features, regression, order).fit_networks(case, rows, x, y, effort)


@depends_on(fit_features)
def fit_linear_dynamics(case: Case) -> DynamicsModel:
    """Much less accurate than `fit_dynamics`, but without the capacity to fit systematic perturbations."""
    features, _, x, y = _sample_training_data(case, DynamicsModel, None, LINEAR_SAMPLE_SIZE // 2)
    quantization = estimate_quantization_steps(x[:, : y.shape[1]])
    regression = Regression.from_linear(fit_robust_linear(x, y), y, 1, quantization)
    return DynamicsModel(features, regression, np.arange(y.shape[1]))


def fit_rewards(case: Case, row_mask: np.ndarray) -> RewardModel:
    features, rows, x, y = _sample_training_data(case, RewardModel, row_mask, case.effort.sample // 2)
    x_sample, y_sample, sampled_rows = sample_evenly(x), sample_evenly(y), sample_evenly(rows)
    linear = fit_robust_linear(x_sample, y_sample, core_fraction=0.5)  # negated rewards are as linear as true ones
    # The linear fit may be exact on most rows, which would make the network's targets too large to learn.
    typical_error = float(np.quantile(np.abs(linear.compute_residuals(x_sample, y_sample)), 0.6))
    divisor = max(1.0, typical_error, 0.01 * linear.whitening.item())
    linear = dataclasses.replace(linear, whitening=linear.whitening / divisor)
    regression = dataclasses.replace(Regression.from_linear(linear, y), warm_up=0)
    model = RewardModel(features, regression, np.zeros(1, np.int64)).fit_networks(case, rows, x, y, REWARD_EFFORT)
    # With one target, an underestimated scale is not averaged out, so the typical error is a lower bound on it.
    errors, _ = model.compute_errors(features.build_batch(case.data, sampled_rows), sampled_rows)
    min_scales = torch.maximum(model.regression.min_scales, 2 * errors.abs().quantile(0.4))
    return dataclasses.replace(model, regression=dataclasses.replace(model.regression, min_scales=min_scales))


@depends_on(fit_features)
def fit_behaviour(case: Case) -> BehaviourModel:
    features, rows, x, y = _sample_training_data(case, BehaviourModel, None, case.effort.sample // 2)
    regression = Regression.from_linear(fit_trimmed_linear(sample_evenly(x), sample_evenly(y)), y)
    return BehaviourModel(features, regression, np.arange(y.shape[1])).fit_networks(case, rows, x, y, BEHAVIOUR_EFFORT)


def _sample_training_data(
    case: Case, model_type: type[TransitionModel], row_mask: np.ndarray | None, max_count: int
) -> tuple[Features, np.ndarray, np.ndarray, np.ndarray]:
    """Return the features, and the indices, inputs and targets of a sample of the rows in `row_mask`."""
    features = case.fitted(fit_features)
    rows = case.sample_rows("training", mask_safe_rows(case) if row_mask is None else row_mask, max_count)
    parts = [model_type.split_batch(features, features.build_batch(case.data, chunk)) for chunk in iterate_chunks(rows)]
    x, y = (torch.cat(tensors).numpy() for tensors in zip(*parts, strict=True))
    return features, rows, x, y
