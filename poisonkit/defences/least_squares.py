"""Gauss-Newton estimates of the states and actions that best fit a dynamics model, in its standardised units."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from poisonkit.audit.models.regression import DEGREES_OF_FREEDOM
from poisonkit.audit.models.scaling import Batch
from poisonkit.audit.models.transition import DynamicsModel
from poisonkit.audit.transitions import Transitions, gather_rows
from poisonkit.data.episodes import NO_ROW

GAUSS_NEWTON_STEPS = 4
MIN_PRIOR_VARIANCE = 0.02  # of a state's error


def solve_actions(data: Transitions, model: DynamicsModel, rows: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """Return the estimated actions at the row indices `rows`, their offsets and their variances."""
    batch, source_rows = model.features.build_batch(data, rows), data.source_rows[rows]
    scaler = model.features.scalers.by_field["actions"]
    low, high = (torch.from_numpy(scaler.scale_values(bound)) for bound in data.action_bounds)
    actions = recorded = batch["actions"].clamp(-3, 3)
    for _ in range(GAUSS_NEWTON_STEPS):
        errors, jacobian = _linearize_weighted(model, batch | {"actions": actions}, source_rows, ["actions"])
        step, factor = _solve_step(errors, jacobian, actions - recorded, torch.ones_like(actions))
        actions = (actions + step.nan_to_num()).clamp(torch.minimum(low, recorded), torch.maximum(high, recorded))
    return actions, actions - batch["actions"], _compute_variances(factor)


def solve_states(
    data: Transitions, model: DynamicsModel, segments: np.ndarray, with_actions: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the estimated states of `segments`, which have one length, their offsets and their variances."""
    rows = np.column_stack([data.preceding[segments[:, 0]], segments])  # one incoming transition, then the outgoing
    is_complete = torch.from_numpy(gather_rows(data.complete, rows, False))
    rows = np.where(rows == NO_ROW, segments[:, :1], rows)
    source_rows = data.source_rows[rows]
    batch = {name: values.nan_to_num() for name, values in model.features.build_batch(data, rows.ravel()).items()}
    by_segment = {name: values.unflatten(0, rows.shape) for name, values in batch.items()}  # views of `batch`
    states = by_segment["observations"][:, 1:]
    variables = [states, by_segment["actions"]] if with_actions else [states]
    recorded = [values.clone() for values in variables]

    # The start is the line between the fixed ends, since a rollout of the model can diverge at a contact.
    first, last = by_segment["observations"][:, :1], by_segment["next_observations"][:, -1:]
    first = torch.where(is_complete[:, :1, None], first, last)
    last = torch.where(is_complete[:, -1:, None], last, first)
    line = first + torch.linspace(0, 1, rows.shape[1] + 1)[1:-1, None] * model.features.subtract_states(last, first)
    states += model.features.subtract_states(line, states)

    for _ in range(GAUSS_NEWTON_STEPS):
        by_segment["next_observations"][:, :-1] = states
        errors, jacobian = _linearize_segments(model, batch, source_rows.ravel(), is_complete, with_actions)
        offsets = [current - initial for current, initial in zip(variables, recorded, strict=True)]
        # The prior variance follows the current offset, so a gross error does not bias the estimate.
        variances = _flatten_tensors(offset.square().mean(dim=2, keepdim=True).expand_as(offset) for offset in offsets)
        step, factor = _solve_step(errors, jacobian, _flatten_tensors(offsets), variances.clamp(min=MIN_PRIOR_VARIANCE))
        for values, part in zip(variables, step.split([offset[0].numel() for offset in offsets], dim=1), strict=True):
            values += part.nan_to_num().clamp(-1, 1).view_as(values)
    return states, states - recorded[0], _compute_variances(factor)[:, : states[0].numel()].view_as(states)


def _linearize_segments(
    model: DynamicsModel, batch: Batch, source_rows: np.ndarray, is_complete: Tensor, with_actions: bool
) -> tuple[Tensor, Tensor]:
    """Return each segment's errors as one vector, and their Jacobian for its states, then its actions."""
    fields = ["observations", "next_observations", "actions"][: 2 + with_actions]
    errors, jacobian_out, jacobian_in, *action_jacobians = (
        tensor.view(*is_complete.shape, tensor.shape[1], -1) * is_complete[..., None, None]
        for tensor in _linearize_weighted(model, batch, source_rows, fields)
    )
    step_count = is_complete.shape[1]
    # A state ends one step and starts the next; an action belongs to one step.
    jacobians = [_build_banded_matrix(step_count, {0: jacobian_in[:, :-1], -1: jacobian_out[:, 1:]})]
    jacobians += [_build_banded_matrix(step_count, {0: jacobian}) for jacobian in action_jacobians]
    return errors.flatten(1), torch.cat(jacobians, dim=2)


def _build_banded_matrix(step_count: int, diagonals: dict[int, Tensor]) -> Tensor:
    """For each segment, a block matrix from `diagonals`: by offset, blocks of (segments, variables, errors, width)."""
    segment_count, variable_count, error_count, width = diagonals[0].shape
    matrix = diagonals[0].new_zeros(segment_count, step_count, error_count, variable_count, width)
    for offset, blocks in diagonals.items():
        matrix.diagonal(offset, 1, 3).copy_(blocks.movedim(1, -1))
    return matrix.flatten(3).flatten(1, 2)


def _flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten(1) for tensor in tensors], dim=1)


def _linearize_weighted(model: DynamicsModel, batch: Batch, source_rows: np.ndarray, fields: list[str]) -> list[Tensor]:
    """Return the errors and their Jacobians, scaled by each row's Student-t weight."""
    errors, by_field = model.linearize_errors(batch, source_rows)
    errors, jacobians = errors.double(), [by_field[field].double() for field in fields]
    squares = errors.square().sum(dim=1, keepdim=True)
    weights = ((DEGREES_OF_FREEDOM + errors.shape[1]) / (DEGREES_OF_FREEDOM + squares)).sqrt()
    return [errors * weights, *(jacobian * weights[..., None] for jacobian in jacobians)]


def _solve_step(errors: Tensor, jacobian: Tensor, offsets: Tensor, prior_variances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the step that minimises `errors² + offsets² / prior_variances`, and the Hessian's Cholesky factor."""
    precision, hessian = 1 / prior_variances.double(), jacobian.mT @ jacobian
    hessian.diagonal(dim1=1, dim2=2).add_(precision)
    factor, status = torch.linalg.cholesky_ex(hessian)
    factor[status > 0] = torch.nan  # which makes the estimate undetermined
    step = -torch.cholesky_solve(jacobian.mT @ errors[..., None] + (precision * offsets)[..., None], factor)
    return step[..., 0].float(), factor


def _compute_variances(factor: Tensor) -> Tensor:
    identity = torch.eye(factor.shape[1], dtype=factor.dtype)
    return torch.linalg.solve_triangular(factor, identity, upper=False).square().sum(dim=1)
