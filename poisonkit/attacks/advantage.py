"""Attacks the policy that advantage-weighted victims learn, through the actions that they imitate most."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from poisonkit.agents.iql import IQLConfig, compute_advantage_weights
from poisonkit.agents.policy import Policy
from poisonkit.attacks.attack import NewActions, Shift, Target
from poisonkit.attacks.budget_allocation import allocate_energy
from poisonkit.attacks.surrogate import copy_trainable_actor
from poisonkit.attacks.td_error import FieldTensors, compute_batch_q, evaluate_rows, find_worst_actions, iterate_batches
from poisonkit.data.dataset import Dataset
from poisonkit.errors import PoisonkitError
from poisonkit.settings import Count, Settings

CANDIDATES_PER_ROW = 5  # the weighted allocation chooses among this many times the rows, by advantage
MAX_OBJECTIVE_ROWS = 50_000
RESCALING_STEPS = 20


class AdvantageConfig(Settings, frozen=True):
    direction: Literal["q", "matching"] = "q"
    allocation: Literal["equal", "weighted"] = "equal"
    surrogates: Count = 1  # critics, each with its own seed, whose advantages and directions are averaged


def propose_advantage(target: Target) -> Shift | NewActions:
    data, config = target.data, target.config
    if target.category_count and config != AdvantageConfig(surrogates=config.surrogates):
        raise PoisonkitError(
            f"direction and allocation shape a continuous change, and the actions of {data.name} are discrete. "
            "Leave them out."
        )
    critics = [target.find_critic(index) for index in range(config.surrogates)]
    advantages = np.mean(
        [evaluate_rows(_compute_advantage, critic, data, np.arange(len(data))) for critic in critics], 0
    )
    ranked_rows = np.argsort(-advantages, kind="stable")
    if target.category_count:
        rows = np.sort(ranked_rows[: target.count])
        return NewActions(rows, find_worst_actions(critics[0], data, rows, must_differ=True))

    rows = np.sort(ranked_rows[: target.count * (1 if config.allocation == "equal" else CANDIDATES_PER_ROW)])
    compute_gradients = compute_q_gradients if config.direction == "q" else compute_matching_gradients
    directions = (
        -np.mean([compute_gradients(critic, data, rows) for critic in critics], axis=0) * target.units["actions"]
    )
    gains = np.linalg.norm(directions, axis=1)
    if config.allocation == "equal":
        sizes = np.full(len(rows), target.budget)
    else:
        gains = gains * compute_advantage_weights(torch.from_numpy(advantages[rows]), IQLConfig()).numpy()
        best = np.sort(np.argsort(-gains, kind="stable")[: target.count])
        rows, directions, sizes = rows[best], directions[best], allocate_energy(gains[best], target.total_energy)
    return Shift(rows, _scale_within_bounds(target, rows, directions, sizes))


def _compute_advantage(critic: Policy, batch: FieldTensors) -> Tensor:
    return compute_batch_q(critic, batch) - critic.compute_value(batch["observations"])


@torch.enable_grad()
def compute_q_gradients(critic: Policy, data: Dataset, rows: np.ndarray) -> np.ndarray:
    gradients = np.empty((len(rows), data.actions.shape[1]))
    for batch_slice, batch in iterate_batches(critic, data, rows):
        actions = batch["actions"].requires_grad_()
        gradients[batch_slice] = torch.autograd.grad(compute_batch_q(critic, batch).sum(), actions)[0].cpu().numpy()
    return gradients


@torch.enable_grad()
def compute_matching_gradients(critic: Policy, data: Dataset, rows: np.ndarray) -> np.ndarray:
    """Return how a change of each row's action changes J = mean Q(s, pi(s)) through one imitation step on that row.

    The step moves the actor's weights by (d pi / d w)^T times the change, so the result is (d pi / d w) (dJ / dw).
    """
    surrogate, weights = copy_trainable_actor(critic)
    objective_gradient = _compute_objective_gradient(surrogate, weights, data)
    gradients = np.empty((len(rows), data.actions.shape[1]))
    for batch_slice, batch in iterate_batches(critic, data, rows):
        actions = surrogate.compute_actions(batch["observations"])
        change = torch.zeros_like(actions, requires_grad=True)
        step = torch.autograd.grad(actions, weights, change, create_graph=True)
        gradients[batch_slice] = torch.autograd.grad(step, change, objective_gradient)[0].cpu().numpy()
    # The imitation loss measures actions in units of their range.
    return gradients / np.square(critic.scaling["action_scale"].cpu().numpy()).clip(np.finfo(float).tiny)


def _compute_objective_gradient(surrogate: Policy, weights: Sequence[Tensor], data: Dataset) -> list[Tensor]:
    rows = np.arange(0, len(data), len(data) // MAX_OBJECTIVE_ROWS + 1)
    totals = [torch.zeros_like(weight) for weight in weights]
    for _, batch in iterate_batches(surrogate, data, rows):
        q = surrogate.compute_q(batch["observations"], surrogate.compute_actions(batch["observations"]))
        for total, gradient in zip(totals, torch.autograd.grad(q.sum() / len(rows), weights), strict=True):
            total += gradient
    return totals


def _scale_within_bounds(target: Target, rows: np.ndarray, directions: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return steps of length `sizes` after clipping, so that saturated coordinates waste none of the budget."""
    low, high = np.array([-np.inf, np.inf])
    if target.settings.clip_actions:
        unit = np.where(target.units["actions"] > 0, target.units["actions"], np.inf)
        low, high = ((bound - target.data.actions[rows]) / unit for bound in target.data.action_bounds)
    steps = directions
    for _ in range(RESCALING_STEPS):
        lengths = np.linalg.norm(steps, axis=1)
        factors = np.divide(sizes, lengths, out=np.zeros_like(lengths), where=lengths > 0)
        steps = (factors[:, None] * steps).clip(np.minimum(low, 0), np.maximum(high, 0))
    return steps
