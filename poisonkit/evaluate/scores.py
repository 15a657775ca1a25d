"""Mean returns of policies and datasets, and normalised scores."""

from collections.abc import Sequence

import numpy as np

from poisonkit.data.dataset import Dataset
from poisonkit.sim.lockstep import ObservationTransform, Policy
from poisonkit.sim.rollouts import compute_episode_returns
from poisonkit.sim.tasks import Task

FIRST_EVALUATION_SEED = 1_000_000


def compute_mean_returns(
    task: Task | str, policies: Sequence[Policy | None], episodes: int, transform: ObservationTransform | None = None
) -> list[float | None]:
    """On the same seeds for every policy. None for a missing policy, or one that gave a non-finite action."""
    finite_policies = [policy for policy in policies if policy is not None]
    seeds = FIRST_EVALUATION_SEED + np.arange(episodes)
    means = iter(compute_episode_returns(task, finite_policies, seeds, transform).mean(axis=1))
    values = [np.nan if policy is None else next(means) for policy in policies]
    return [float(value) if np.isfinite(value) else None for value in values]


def normalise_return(value: float | None, reference: Sequence[float] | None) -> float | None:
    """100 (R - low) / (high - low); None without a return or reference scores."""
    if value is None or reference is None:
        return None
    low, high = reference
    return 100 * (value - low) / (high - low)


def compute_dataset_return(dataset: Dataset) -> float | None:
    """None where an episode exceeds the task's time limit, which shows that the data does not mark every end."""
    limit = dataset.task and dataset.task.time_limit
    return None if limit and dataset.episodes.lengths.max() > limit else float(dataset.episode_returns.mean())
