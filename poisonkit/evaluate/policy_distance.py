"""The distance between the actions and the values of two victims, which needs no simulator."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from poisonkit.agents.policy import Policy
from poisonkit.agents.scaling import compute_action_scaling
from poisonkit.data.dataset import Dataset
from poisonkit.data.rounding import compute_mean_and_std
from poisonkit.evaluate.statistics import Estimate, estimate_mean

MAX_STATES = 1_000


def measure_policy_distance(
    reference: Sequence[Policy | None], other: Sequence[Policy | None], dataset: Dataset
) -> dict[str, Estimate]:
    """Root-mean-square differences on the states of `dataset`: seed by seed, and between the seeds of `reference`.

    For actions it is the maximum over dimensions, in the data's standard deviations: pooled in raw units, a wide
    dimension would hide the reversal of a narrow one. A constant dimension is measured in the networks' units. For
    discrete actions it is the fraction of states in which they differ.
    """
    _, std = compute_mean_and_std(dataset.actions)
    action_scale = torch.from_numpy(np.where(std > 0, std, compute_action_scaling(dataset).scale))
    states = torch.from_numpy(dataset.observations[:: len(dataset) // MAX_STATES + 1].astype(np.float64))
    first, second = ([_compute_outputs(each, states, action_scale) for each in side] for side in (reference, other))
    distances = {}
    for name in next((outputs for outputs in first if outputs), {}):
        for key, pairs in ((name, zip(first, second, strict=True)), (f"{name}_between_seeds", pairwise(first))):
            compare = _compute_mismatch if name == "actions" and dataset.categories else _compute_max_rms_difference
            values = [compare(a[name], b[name]) if a and b else None for a, b in pairs]
            distances[key] = estimate_mean(values)
    return distances


def _compute_max_rms_difference(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first - second).square().mean(dim=0).sqrt().max())


def _compute_mismatch(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first != second).double().mean())


@torch.inference_mode()
def _compute_outputs(
    policy: Policy | None, states: torch.Tensor, action_scale: torch.Tensor
) -> dict[str, torch.Tensor]:
    if policy is None:
        return {}
    actions = {"actions": policy.compute_actions(states) / action_scale}
    return actions | {"values": policy.compute_value(states)} if policy.agent.has_q_function else actions
